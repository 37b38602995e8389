"""`tfrl train`, `evaluate` and `export`, called in this process wherever that shows the same."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
import types
from pathlib import Path

import imageio_ffmpeg
import pytest
from PIL import Image

import tfrl
from tfrl import registry
from tfrl.cli import autosave, main
from tfrl.storage import atomic, checkpoint
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import locate, read_bytes
from tfrl.training import presets

pytestmark = pytest.mark.slow

MATCH = "cli_envs:Match-v0"
SMALL = "--compile graph --seed 0 --num-envs 1 --rollout-fragment-length 16 --num-epochs 1 --model.fcnet-hiddens 4"


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained") / "run"
    assert main(shlex.split(f"train ppo CartPole-v1 {SMALL} --total-steps 32 --out {folder}")) == 0
    return folder


@pytest.fixture
def run(trained, tmp_path):
    """A finished run in ./run."""
    return Path(shutil.copytree(trained, tmp_path / "run"))


@pytest.fixture
def config_of(cli, monkeypatch):
    """The config with which a command line would start its algorithm."""

    class Started(Exception):
        pass

    def stop(self, config):
        raise Started(config)

    def config_of(line):
        with monkeypatch.context() as patch, pytest.raises(Started) as started:
            patch.setattr(tfrl.Algorithm, "__init__", stop)
            cli(f"train {line}")
        return started.value.args[0]

    return config_of


def saved_steps(folder="run"):
    return checkpoint.read_manifest(Path(folder, "checkpoint"))["counters"]["env_steps"]


def logged_steps(folder="run"):
    lines = Path(folder, "metrics.jsonl").read_text().splitlines()
    return [json.loads(line)["env_runners"]["num_env_steps_sampled_lifetime"] for line in lines]


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


# Flags.


def test_help_needs_no_tensorflow():
    script = (
        "import sys; from tfrl.cli import main\n"
        "for line in ('--help', 'train --help', 'evaluate -h', 'export -h', 'plot -h'): assert not main(line.split())\n"
        "assert 'tensorflow' not in sys.modules"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "--keep-best" in done.stdout


@pytest.mark.parametrize("name", registry.ALGORITHMS)
def test_every_field_of_every_algorithm_has_a_flag_with_help(cli, name):
    printed = "".join(cli(f"train {name} --help").split())
    for field, option in getattr(tfrl, name).get_default_config().options.items():
        assert f"--{field.rstrip('_').replace('_', '-')}" in printed
        assert field in ("env", "policy_class") or "".join(option.help.split()) in printed


@pytest.mark.parametrize("spelling", ["apex-dqn", "apex_dqn", "APEXDQN", "Ape-X-DQN"])
def test_an_algorithm_may_be_spelt_in_any_case(cli, spelling):
    assert "config fields of ApexDQN" in cli(f"train {spelling} -h")


@pytest.mark.parametrize(
    ("flags", "field", "value"),
    [
        ("--lr 1e-2", "lr", 0.01),
        ("--lr=0.5 --lr=0.25", "lr", 0.25),
        ("--lr '[[0, 1e-3], [1e5, 0]]'", "lr", [[0, 0.001], [100_000, 0]]),
        ("--lr [[0, 1], [10, 0]]", "lr", [[0, 1], [10, 0]]),
        ("--total_steps 1e6", "total_steps", 1_000_000),
        ("--lambda 0.5", "lambda_", 0.5),
        ("--lambda_ 0.5", "lambda_", 0.5),
        ("--sgd-minibatch-size 32", "minibatch_size", 32),
        ("--grad-clip none", "grad_clip", None),
        ("--normalize-observations", "normalize_observations", True),
        ("--normalize-observations 1", "normalize_observations", True),
        ("--standardize_advantages False", "standardize_advantages", False),
        ("--no-standardize-advantages", "standardize_advantages", False),
        ("--clip-rewards 2", "clip_rewards", 2.0),
        ("--log-dir 2024", "log_dir", "2024"),
        ("--model.use_lstm", "model.use_lstm", True),
        ("--model.log-std-init -1e-1", "model.log_std_init", -0.1),
        ("--model.fcnet-hiddens 8 4", "model.fcnet_hiddens", [8, 4]),
        ("--model.fcnet_hiddens 8,4", "model.fcnet_hiddens", [8, 4]),
        ("""--model '{"fcnet_hiddens": [8], "use_lstm": true}'""", "model.fcnet_hiddens", [8]),
        ("--model.max-seq-len 3 --model '{max_seq_len: 5}'", "model.max_seq_len", 3),
        ("--exploration-config.beta 0.5 --exploration-config.type RE3", "exploration_config.beta", 0.5),
        ("--env-config.max-episode-steps 9", "env_config.max_episode_steps", 9),
    ],
)
def test_a_flag_sets_its_field_before_or_after_the_names(config_of, flags, field, value):
    for line in (f"ppo CartPole-v1 {flags}", f"{flags} ppo CartPole-v1"):
        got = config_of(line)
        for key in field.split("."):
            got = got[key]
        assert got == value


def test_a_switch_that_also_takes_words(config_of):
    assert config_of("--hindsight dqn CartPole-v1")["hindsight"] is True
    assert config_of("--hindsight final dqn CartPole-v1")["hindsight"] == "final"


def test_flags_beat_the_file_which_beats_the_preset(config_of):
    text = "env: CartPole-v1\nlr: 1e-2\nnum-epochs: 3\nmodel.use_lstm: true\nenv_config:\n  a: 1\n  b: 2\n"
    Path("c.yaml").write_text(text, encoding="utf-8-sig", newline="\r\n")
    config = config_of("ppo --config c.yaml --num-sgd-iter 5 --model.max-seq-len 3 --env-config.b 3")
    preset = presets.get_preset(tfrl.PPO, "CartPole-v1")
    assert preset["lambda_"] != tfrl.PPOConfig().lambda_
    assert (config.lambda_, config.lr, config.num_epochs) == (preset["lambda_"], 0.01, 5)
    assert (config.model["use_lstm"], config.model["max_seq_len"], config.env_config) == (True, 3, {"a": 1, "b": 3})
    assert config_of("ppo CartPole-v1 --no-preset").lambda_ == tfrl.PPOConfig().lambda_
    borrowed = config_of("ppo Acrobot-v1 --preset CartPole-v1")
    assert (borrowed.env, borrowed.lambda_) == ("Acrobot-v1", preset["lambda_"])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("trian", "Did you mean 'train'"),
        ("train", "name an algorithm"),
        ("train pppo CartPole-v1", "Did you mean 'ppo'"),
        ("train CartPole-v1 ppo", "algorithm comes first"),
        ("train ppo", "Name an environment"),
        ("train ppo CartPol-v1", "Unknown environment"),
        ("train dqn Pendulum-v1", "needs a Discrete action space"),
        ("train ppo CartPole-v1 --gama 0.9", "Did you mean 'gamma'"),
        ("train ppo CartPole-v1 --resum", "Did you mean --resume"),
        ("train ppo CartPole-v1 --use-lstm", "Did you mean --model.use-lstm"),
        ("train ppo CartPole-v1 --model.use-lstn", "Did you mean 'use_lstm'"),
        ("train ppo CartPole-v1 --num-gpus 1", "CUDA_VISIBLE_DEVICES"),
        ("train ppo CartPole-v1 --gamma 2", "at most 1"),
        ("train ppo CartPole-v1 --lr fast", "lr must be a finite number"),
        ("train ppo CartPole-v1 --lr", "--lr needs a value"),
        ("train ppo CartPole-v1 --lr [[0,", "--lr is not valid YAML"),
        ("train ppo CartPole-v1 --normalize-rewards maybe", "maybe"),
        ("train ppo CartPole-v1 --config absent.yaml", "Could not read absent.yaml"),
        ("train ppo CartPole-v1 --preset CartPole", "Did you mean 'CartPole-v1'"),
        ("train ppo CartPole-v1 --policy-class absent:Policy", "Could not find the policy class"),
        ("train ppo CartPole-v1 --keep-best", "needs --eval-every"),
        ("train ppo CartPole-v1 --eval-every 0", "at least 1"),
        ("train ppo CartPole-v1 --out new --resume", "no checkpoint to resume"),
        ("train ppo CartPole-v1 --out run", "--resume, replace it with --overwrite"),
        ("train ppo CartPole-v1 --out new --log-dir run", "run already holds a run"),
        ("train ppo CartPole-v1 --out run/metrics.jsonl", "is a file"),
        ("train ppo CartPole-v1 --out run/checkpoint", "part of a run"),
        ("train ppo CartPol-v1 --out run --overwrite", "Unknown environment"),
        ("train dqn CartPole-v1 --out run --resume", "holds PPO on CartPole-v1"),
        ("train ppo Acrobot-v1 --out run --resume", "holds PPO on CartPole-v1"),
        ("evaluate absent", "does not exist"),
        ("evaluate run --episodes 0", "at least 1"),
        ("evaluate run --episode 3", "Did you mean '--episodes'"),
        ("evaluate run --env Acrobot-v1", "observation_space of Acrobot-v1"),
        ("evaluate run --video clip.txt", ".mp4, .webm or .gif"),
        ("export run --format pickle", "onnx"),
        ("export run run", "left alone"),
    ],
)
def test_a_mistake_gets_one_line_and_costs_nothing(run, tmp_path, monkeypatch, capsys, line, cause):
    monkeypatch.chdir(tmp_path)
    before = contents(tmp_path)
    assert main(shlex.split(line)) in (1, 2)
    (message,) = capsys.readouterr().err.splitlines()
    assert cause in message
    assert contents(tmp_path) == before


# Runs.


def test_a_run_resumes_where_it_was_moved_and_can_be_replaced(cli, run):
    assert (run / "saved_model" / "saved_model.pb").exists()
    with (run / "metrics.jsonl").open("a") as log:
        log.write('{"half a li')
    printed = cli("train PPO --out run --resume --total-steps 64 --lr 0.125")
    assert "at step 32" in printed
    assert saved_steps() == 64
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[3])
    assert (last["env_runners"]["num_env_steps_sampled_lifetime"], last["learners"]["lr"]) == (48, 0.125)

    (run / "notes.txt").write_text("mine")
    printed = cli(f"train ppo CartPole-v1 {SMALL} --total-steps 16 --out run --overwrite")
    assert "the preset CartPole-v1" in printed
    assert (saved_steps(), logged_steps(), len(list(run.glob("events.*")))) == (16, [16], 1)
    assert (run / "notes.txt").read_text() == "mine"
    assert printed.partition("Final evaluation: ")[2].splitlines()[0] in cli("evaluate run")


@pytest.mark.parametrize(
    "line",
    [
        "dqn --learning-starts 8 --train-batch-size 4 --training-intensity 1",
        "sac --learning-starts 99 --env-config.continuous true --model.fcnet-hiddens 4",
        "linucb",
    ],
)
def test_each_family_trains_and_evaluates(cli, line):
    printed = cli(f"train {line} {MATCH} --total-steps 16 --compile graph --eval-episodes 2")
    assert "no preset" in printed
    (folder,) = Path("runs").iterdir()
    assert saved_steps(folder) >= 16
    assert printed.partition("Final evaluation: ")[2].splitlines()[0] in cli(f"evaluate {folder} --episodes 2")


def test_evaluation_keeps_the_best_and_stops_early(cli):
    flags = "--lr 0.1 --total-steps 9999 --eval-every 32 --eval-episodes 2 --keep-best --stop-at-return 4"
    printed = cli(f"train ppo {MATCH} {SMALL} {flags} --out run")
    assert "Stopped early" in printed
    assert f"Evaluation at step {saved_steps()}: 4.0" in printed
    assert "mean return 4.0" in cli("evaluate run/best")
    assert "run/best_saved_model" in cli("export run/best")


def test_a_policy_class_of_the_users_is_named_on_the_command_line(cli):
    Path("my_policies.py").write_text(
        "import tfrl\nMine = tfrl.VPGPolicy.with_updates(name='Mine', get_default_config=lambda: {'spice': 1.0})\n"
    )
    mine = "--policy-class my_policies:Mine"
    cli(f"train vpg {MATCH} {mine} --spice 2 --total-steps 0 --compile graph --eval-episodes 0 --out run")
    assert checkpoint.read_manifest("run/checkpoint")["config"]["spice"] == 2
    assert "Pass --policy-class MODULE:Mine" in cli("evaluate run", status=1)
    assert "over 1 episodes" in cli(f"evaluate run {mine} --episodes 1")


def test_a_nan_from_the_environment_ends_the_run_with_its_training_saved(cli):
    printed = cli(f"train ppo {MATCH} {SMALL} --env-config '{{at: 38, nan: true}}' --out run", status=1)
    assert "nan" in printed.splitlines()[-1].lower()
    assert saved_steps() == 32


def test_an_exception_saves_and_says_how_to_resume(cli, capsys):
    line = f"train ppo {MATCH} {SMALL} --total-steps 48 --env-config '{{at: 38, fail: true}}' --eval-episodes 1"
    with pytest.raises(RuntimeError, match="the arm fell off"):
        cli(f"{line} --out 'my run'")
    assert saved_steps("my run") == 32
    command = capsys.readouterr().out.partition("To resume: tfrl ")[2].strip()
    assert "over 1 episodes" in cli(command) and saved_steps("my run") == 48


def test_a_checkpoint_is_written_every_few_minutes_by_default(cli, monkeypatch):
    saves, minutes = [], iter(range(0, 1000, 2))
    monkeypatch.setattr(autosave, "time", types.SimpleNamespace(monotonic=lambda: 60 * next(minutes)))
    save = tfrl.Algorithm.save
    monkeypatch.setattr(tfrl.Algorithm, "save", lambda self, path: saves.append(self.env_steps) or save(self, path))
    monkeypatch.setattr(tfrl.Algorithm, "export", lambda *_: None)
    cli(f"train ppo {MATCH} {SMALL} --total-steps 80 --eval-episodes 0 --out run")
    assert saves == [32, 64, 80]


def test_a_last_save_that_fails_goes_to_a_temporary_folder(cli, monkeypatch, tmp_path):
    def write_elsewhere(path, *arguments, write=checkpoint.write):
        if path.parent == Path("run"):
            raise WriteError("No space left.")
        write(path, *arguments)

    monkeypatch.setattr(checkpoint, "write", write_elsewhere)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    printed = cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --out run", 1)
    (rescued,) = tmp_path.glob("tfrl-run-*")
    assert saved_steps(rescued) == 16 and f"--out {rescued} --resume" in printed and "No space left" in printed


def test_overwriting_a_run_keeps_the_users_files_in_it(cli, run):
    mine = [run / name for name in ("checkpoint/notes", "saved_model/assets.extra/labels", "events.out.tfevents.1.me")]
    for file in mine:
        file.write_text("mine")
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --eval-episodes 0 --out run --overwrite")
    assert [file.read_text() for file in mine] == ["mine"] * 3 and saved_steps() == 16


def test_every_command_works_on_a_remote_file_system(cli, tmp_path):
    run = f"ram://{tmp_path.name}"
    atomic.replace_file(locate(f"{run}/c.json"), b'{\n\t"total_steps":\t16\n}')
    cli(f"train ppo {MATCH} {SMALL} --config {run}/c.json --eval-episodes 0 --out {run}")
    assert "at step 16" in cli(f"train ppo {MATCH} --out {run} --resume --total-steps 32 --eval-episodes 0")
    assert "mean length 2" in cli(f"evaluate {run} --episodes 1 --max-episode-steps 2")
    cli(f"plot {run} --out {run}/curves.png")
    assert read_bytes(locate(f"{run}/curves.png"), 4) == b"\x89PNG" and not os.listdir()
    assert "nowhere://" in cli("evaluate nowhere://run", 2)


# Signals.


@pytest.mark.parametrize(
    ("settings", "status", "steps"),
    [
        ("signals: [SIGTERM]", 143, 32),
        ("signals: [SIGINT, SIGINT], hang: true", 130, 16),
        ("signals: [SIGHUP], hang: true", 129, 16),
    ],
    ids=["the-step-finishes", "a-second-abandons-it", "so-does-a-long-wait"],
)
def test_a_signal_saves_before_the_exit(cli, monkeypatch, request, settings, status, steps):
    inherited = signal.signal(signal.SIGHUP, signal.SIG_DFL)  # Under nohup it is ignored, which tfrl respects.
    request.addfinalizer(lambda: signal.signal(signal.SIGHUP, inherited))
    monkeypatch.setattr(autosave, "_PATIENCE_S", 0.1 if "SIGHUP" in settings else 600)
    before = signal.getsignal(signal.SIGINT)
    printed = cli(f"train ppo {MATCH} {SMALL} --env-config '{{at: 20, {settings}}}' --out run", status)
    assert f"To resume: tfrl train ppo {MATCH} --out run --resume" in printed
    assert saved_steps() == steps
    assert signal.getsignal(signal.SIGINT) is before


def test_signals_during_the_save_do_not_spoil_it(cli, monkeypatch):
    write = checkpoint.write

    def write_while_interrupted(*arguments):
        for _ in range(3):
            signal.raise_signal(signal.SIGINT)
        write(*arguments)

    monkeypatch.setattr(checkpoint, "write", write_while_interrupted)
    cli(f"train ppo {MATCH} {SMALL} --total-steps 16 --out run", 130)
    assert saved_steps() == 16


def test_ctrl_c_at_a_terminal_saves_a_run_with_subprocess_environments_quietly(tmp_path):
    settings = "'{at: 20, signals: [SIGINT], to_group: true}'"
    line = f"train ppo {MATCH} {SMALL} --gym-env-vectorize-mode async --env-config {settings} --out {tmp_path}"
    done = subprocess.run(
        [sys.executable, "-m", "tfrl", *shlex.split(line)],
        cwd=Path(__file__).parents[1] / "support",
        env={name: value for name, value in os.environ.items() if name != "TF_CPP_MIN_LOG_LEVEL"},
        capture_output=True,
        text=True,
        start_new_session=True,
        timeout=600,
    )
    assert done.returncode == 130, done.stderr
    assert saved_steps(tmp_path) == 32
    assert [line for line in done.stderr.splitlines() if line and not line.startswith(("PPO ", "Stopping"))] == []


# Evaluating and exporting.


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
