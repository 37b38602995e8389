"""A checkpoint folder under damage, a full disk and sudden death. None of this needs TensorFlow."""

import hashlib
import io
import json
import os
import resource
import signal
import subprocess
import sys
import tracemalloc
import zipfile

import numpy as np
import pytest
from probes import assert_identical

from tfrl import CheckpointError
from tfrl.storage import archive, checkpoint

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


def test_nesting_is_not_hidden_by_an_encoding(folder):
    (folder / "manifest.json").write_text('["\\"",' + "[" * 200_000, encoding="utf-16-le")
    with pytest.raises(CheckpointError, match="damaged"):
        read(folder)


def npy(shape, dtype="<f4", data=b""):
    header = f"{{'descr': '{dtype}', 'fortran_order': False, 'shape': {shape}}}\n".encode()
    return b"\x93NUMPY\x01\x00" + len(header).to_bytes(2, "little") + header + data


def zipped(content, method=zipfile.ZIP_STORED, claimed=None):
    with zipfile.ZipFile(file := io.BytesIO(), "w", method) as packed:
        packed.writestr("a.npy", content)
        if claimed is not None:
            packed.filelist[0].file_size = packed.filelist[0].compress_size = len(content) + claimed
    return file.getvalue()


@pytest.mark.parametrize(
    "content",
    [
        pytest.param(zipped(npy((10**6, 10**6))), id="terabytes"),
        pytest.param(zipped(npy((10**8,), data=bytes(8))), id="would fit in memory"),
        pytest.param(zipped(npy((10**8,)), claimed=4 * 10**8), id="the zip agrees"),
        pytest.param(zipped(npy((1,), "<U100000000")), id="one huge item"),
        pytest.param(zipped(npy((10**12, 0))), id="empty rows"),
        pytest.param(zipped(npy((-2, -1), data=bytes(8))), id="negative"),
        pytest.param(zipped(npy((1,), "|O", bytes(8))), id="objects"),
        pytest.param(zipped(npy((10**6,), data=bytes(4 * 10**6)), zipfile.ZIP_DEFLATED), id="compressed"),
        pytest.param(zipped(npy("(" * 4000)), id="nested header"),
        pytest.param(b"no zip", id="no zip"),
    ],
)
def test_an_archive_that_declares_what_it_lacks_is_refused_before_anything_is_allocated(folder, monkeypatch, content):
    monkeypatch.setattr(
        archive, "write", lambda stream, _: stream.write(content) and hashlib.sha256(content).hexdigest()
    )
    checkpoint.write(folder, {}, {})
    tracemalloc.start()
    try:
        with pytest.raises(CheckpointError, match=r"damaged: arrays-\w+.npz"), checkpoint.opened(folder):
            pass
        assert tracemalloc.get_traced_memory()[1] < 3e6
    finally:
        tracemalloc.stop()


def test_arrays_of_every_layout_read_back(folder):
    grid = np.arange(6.0).reshape(2, 3)
    arrays = {"turned": grid.T, "none": grid[:0], "thin": grid[:, :0], "text": np.array(["é", ""]), "one": np.array("")}
    checkpoint.write(folder, {"number": 1}, arrays)
    assert_identical(read(folder)[1], arrays)
    np.savez(file := io.BytesIO(), **arrays)  # As the first release wrote them: `turned` in Fortran's order.
    assert_identical({name: archive.Archive(file).whole(name) for name in arrays}, arrays)
    assert_identical(archive.Archive(file).lazy("turned")[1:], grid.T[1:])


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
