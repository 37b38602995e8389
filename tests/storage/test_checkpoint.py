"""A checkpoint folder under damage, a full disk and sudden death. None of this needs TensorFlow."""

import json
import os
import resource
import signal
import subprocess
import sys

import numpy as np
import pytest
from probes import assert_identical

from tfrl import CheckpointError
from tfrl.storage import checkpoint

ARRAYS = {"policy/weights": np.arange(6, dtype=np.float32).reshape(2, 3), "count": np.array(2**40)}


def read(path):
    manifest = checkpoint.read_manifest(path)
    return manifest["number"], checkpoint.read_arrays(path, manifest)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.fixture
def folder(tmp_path):
    checkpoint.write(tmp_path / "run" / "checkpoint", {"number": 1}, ARRAYS)
    return tmp_path / "run" / "checkpoint"


def test_a_save_replaces_the_last_and_leaves_nothing_behind(folder):
    assert_identical(read(folder), (1, ARRAYS))
    (folder / "notes.txt").write_text("mine")
    checkpoint.write(folder, {"number": 2}, {"other": np.ones(1)})
    assert_identical(read(folder), (2, {"other": np.ones(1)}))
    assert sorted(file.suffix for file in folder.iterdir()) == [".json", ".npz", ".txt"]
    assert os.listdir(folder.parent) == ["checkpoint"]


def flip_a_bit(data):
    middle = data.index(b'"number"') + 10 if data.startswith(b"{") else len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 2]) + data[middle + 1 :]


@pytest.mark.parametrize("pattern", ["*.json", "*.npz"])
@pytest.mark.parametrize(
    "damage",
    [lambda data: data[: len(data) // 2], lambda data: data[:-1], lambda _: b"", flip_a_bit, lambda _: b"\xff[]", None],
    ids=["halved", "a byte short", "emptied", "altered", "replaced", "removed"],
)
def test_damage_is_detected(folder, pattern, damage):
    (file,) = folder.glob(pattern)
    if damage is None:
        file.unlink()
    else:
        file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(CheckpointError, match=file.name):
        read(folder)


@pytest.mark.parametrize("pattern", ["*.json", "*.npz"])
def test_a_damaged_checkpoint_can_be_saved_over(folder, pattern):
    next(folder.glob(pattern)).unlink()
    checkpoint.write(folder, {"number": 2}, ARRAYS)
    assert read(folder)[0] == 2


def test_a_newer_format_is_refused(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"format_version": manifest["format_version"] + 1}))
    with pytest.raises(CheckpointError, match="newer"):
        read(folder)


@pytest.mark.parametrize(
    ("make_text", "message"),
    [
        (lambda: "[" * 200_000 + "]" * 200_000, "nested"),
        (lambda: '{"a":' * 100 + "1" + "}" * 100, "nested"),
        (lambda: " " * checkpoint.MAX_MANIFEST_BYTES + "{}", "size limit"),
        (lambda: "[]", "not a tfrl checkpoint"),
        (lambda: "9" * 10_000, "damaged"),
    ],
)
def test_a_manifest_past_the_limits_is_refused(folder, make_text, message):
    (folder / "manifest.json").write_text(make_text())
    with pytest.raises(CheckpointError, match=message):
        read(folder)


def test_brackets_in_text_are_not_nesting(folder):
    text = '\\"' + "[{" * 100 + "\\"
    checkpoint.write(folder, {"number": text, "more": text}, {})
    assert read(folder) == (text, {})


def test_what_could_not_be_read_back_is_not_written(folder):
    before = contents(folder)
    with pytest.raises(CheckpointError, match="nested"):
        checkpoint.write(folder, {"number": json.loads("[" * 100 + "]" * 100)}, ARRAYS)
    with pytest.raises(ValueError, match="pickle"):
        checkpoint.write(folder, {"number": 2}, {"objects": np.array([{}])})
    assert contents(folder) == before


def test_a_wrong_path_says_so(folder):
    with pytest.raises(CheckpointError, match="does not exist"):
        read(folder / "nothing")
    with pytest.raises(CheckpointError, match="Did you mean .*checkpoint"):
        read(folder.parent)


@pytest.mark.parametrize("name", ["thesis.txt", "manifest.json", "arrays.npz"])
def test_a_foreign_folder_or_file_is_left_alone(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for path in (tmp_path, tmp_path / name):
        with pytest.raises(CheckpointError, match="not a tfrl checkpoint"):
            checkpoint.write(path, {}, ARRAYS)
    assert contents(tmp_path) == {name: b"{}"}


@pytest.mark.parametrize(
    ("manifest", "arrays"),
    [({}, {"large": np.zeros(10_000)}), ({"large": "x" * 10_000}, {})],
    ids=["arrays", "manifest"],
)
def test_a_full_disk_leaves_the_last_checkpoint_whole(folder, manifest, arrays):
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))  # The kernel now refuses longer writes.
    try:
        for path in (folder, folder.parent / "first"):
            with pytest.raises(CheckpointError, match="Could not save"):
                checkpoint.write(path, manifest, arrays)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before
    assert os.listdir(folder.parent) == ["checkpoint"]


# Forks a saver for each line that it reads, so that fifty of them cost one start of Python.
KILLER = """
import itertools, os, signal, sys, time
import numpy as np
from tfrl.storage import checkpoint

for line in sys.stdin:
    ready, tell = os.pipe()
    if (saver := os.fork()) == 0:
        for number in itertools.count(checkpoint.read_manifest(sys.argv[1])["number"] + 1):
            checkpoint.write(sys.argv[1], {"number": number}, {name: np.full(20_000, number) for name in "ab"})
            os.write(tell, b"!")
    os.close(tell)
    os.read(ready, 1)
    time.sleep(float(line))
    os.kill(saver, signal.SIGKILL)
    print(os.waitstatus_to_exitcode(os.waitpid(saver, 0)[1]), flush=True)
"""


@pytest.mark.medium
def test_killing_a_saver_at_50_random_moments_always_leaves_a_whole_checkpoint(tmp_path):
    checkpoint.write(tmp_path, {"number": 0}, {name: np.zeros(20_000) for name in "ab"})
    numbers, interrupted = [], 0
    command = [sys.executable, "-c", KILLER, tmp_path]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as killer:
        for delay in np.random.default_rng(0).uniform(0, 0.03, 50):
            print(delay, file=killer.stdin, flush=True)
            assert int(killer.stdout.readline()) == -signal.SIGKILL
            number, arrays = read(tmp_path)
            assert_identical(arrays, {name: np.full(20_000, number) for name in "ab"})
            numbers.append(number)
            interrupted += len(os.listdir(tmp_path)) > 2
    assert numbers == sorted(set(numbers))
    assert interrupted > 0
    checkpoint.write(tmp_path, {"number": 0}, {})
    assert len(os.listdir(tmp_path)) == 2
