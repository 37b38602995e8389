"""`tfrl evaluate` and `tfrl export`."""

import sys
from pathlib import Path

import imageio_ffmpeg
import pytest
from cli_support import contents
from PIL import Image

import tfrl
from tfrl.storage import checkpoint

pytestmark = pytest.mark.slow


def test_evaluation_reads_the_policy_alone_and_follows_its_seed(cli, run, monkeypatch):
    before = contents(run)
    monkeypatch.setattr(tfrl.Algorithm, "__init__", None)  # That is what would bring replay, Ray and logs.
    first = cli("evaluate run/checkpoint --episodes 7 --seed 3")
    assert "over 7 episodes" in first
    assert cli("evaluate run --episodes 7 --seed 3") == first != cli("evaluate run --episodes 7 --seed 400")
    assert contents(run) == before


def test_a_module_that_only_the_checkpoint_names_is_not_imported(cli, run):
    Path("stranger.py").write_text("")
    manifest = checkpoint.read_manifest(run / "checkpoint")
    arrays = checkpoint.read_arrays(run / "checkpoint", manifest)
    manifest["config"]["env"] = "stranger:CartPole-v1"
    checkpoint.write(run / "checkpoint", manifest, arrays)
    assert "pass --env 'stranger:CartPole-v1'" in cli("evaluate run", status=1)
    assert "stranger" not in sys.modules
    assert "mean return" in cli("evaluate run --env stranger:CartPole-v1")


def test_a_video_has_a_frame_for_each_step_of_the_episode(cli, run):
    printed = cli("evaluate run --episodes 1 --video clips/one.mp4")
    frames = imageio_ffmpeg.read_frames("clips/one.mp4")
    assert next(frames)["size"] == (600, 400)
    steps = len(list(frames))
    assert f"mean return {steps}.0 " in printed
    cli("evaluate run --episodes 1 --video one.gif")
    with Image.open("one.gif") as image:
        assert 1 < image.n_frames <= steps  # Frames that are alike are merged.


@pytest.mark.parametrize(
    ("arguments", "file"),
    [
        ("run models/1", "models/1/saved_model.pb"),
        ("run/checkpoint --format onnx", "run/model.onnx"),
        ("run --out edge.tflite", "edge.tflite"),
    ],
)
def test_export_writes_where_it_says(cli, run, arguments, file):
    assert f"Wrote {file.removesuffix('/saved_model.pb')}," in cli(f"export {arguments}")
    assert Path(file).stat().st_size > 0
