"""Saves and exports under failing file operations, under each other, on a disk, on ram:// and on object stores."""

import builtins
import contextlib
import errno
import io
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import tensorflow as tf
from object_store import ObjectStore
from probes import assert_identical
from savers import arrays_of, save_in_step

import tfrl
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import files_in, locate, read_bytes

LOCAL_CALLS = ["open", "mkdir", "rename", "replace", "unlink", "rmdir", "link", "fsync", "listdir", "scandir", "chmod"]
REMOTE_CALLS = ["GFile", "makedirs", "rename", "remove", "listdir", "stat"]
USERS = {"notes.txt": b"mine", "assets.extra/labels": b"a b", "variables/readme": b"mine too"}
USERS |= {"graph.bak": b"begins as one of tfrl's does"}


@pytest.fixture(autouse=True)
def without_waiting_for_the_disk(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)


class Faults:
    """Fails the `at`th file operation, and if `lasting` all after it, as if the process had been killed there."""

    def __init__(self, at, lasting, rng):
        self.count, self._at, self._lasting, self._rng = 0, at, lasting, rng

    def fail_or(self, function, make_error):
        def call(*args, **kwargs):
            self.count += 1
            if self.count == self._at or (self._lasting and self.count > self._at):
                raise make_error()
            return function(*args, **kwargs)

        return call

    @contextlib.contextmanager
    def applied(self):
        def local():
            code = int(self._rng.choice([errno.ENOSPC, errno.EIO, errno.EACCES, 0]))
            return OSError(code, os.strerror(code)) if code else KeyboardInterrupt()

        def remote():
            return tf.errors.UnavailableError(None, None, "The store is away.")

        calls = [(os, name, local) for name in LOCAL_CALLS] + [(io, "open", local), (builtins, "open", local)]
        calls += [(atomic, "_exchange", local)]
        calls += [(tf.io.gfile.GFile, name, remote) for name in ("write", "read", "close")]
        calls += [(tf.io.gfile, name, remote) for name in REMOTE_CALLS]
        if ObjectStore.installed is not None:  # Each request, so that a rename may fail between its two halves.
            calls = [(ObjectStore.installed, "before", remote)]
        with pytest.MonkeyPatch.context() as patch:
            for owner, name, make_error in calls:
                patch.setattr(owner, name, self.fail_or(getattr(owner, name), make_error))
            yield


def each_fault(act, lasting):
    """Runs `act(number)` with each of its operations failing in turn. Yields (number, whether it claimed success)."""
    rng = np.random.default_rng(13)
    for number in range(1, 500):
        faults = Faults(number, lasting, rng)
        try:
            with faults.applied():
                act(number)
        except (tfrl.CheckpointError, KeyboardInterrupt):
            yield number, False
        else:
            yield number, True
        if faults.count < number:
            assert number > 10
            return
    pytest.fail("The operations never end.")


def saved_number(folder):
    with checkpoint.opened(folder) as (manifest, archive):
        assert_identical({name: archive.whole(name) for name in archive.names}, arrays_of(manifest["number"]))
    return manifest["number"]


def save(folder, number):
    checkpoint.write(folder, {"number": number}, arrays_of(number))


def contents(folder):
    return {name: read_bytes(folder / name) for name in files_in(folder) if not name.startswith(".tfrl-")}


def fill(folder, given):
    for name, content in given.items():
        atomic.replace_file(folder / name, content)
    return folder


@pytest.mark.parametrize("lasting", [False, True], ids=["once", "for-good"])
def test_each_operation_of_a_save_fails_in_turn(root, lasting):
    save(root, 0)
    fill(root, USERS)
    outcomes = set()
    for number, succeeded in each_fault(lambda number: save(root, number), lasting):
        assert saved_number(root) in ((number,) if succeeded else (0, number))
        outcomes.add(saved_number(root) == number)
        if ObjectStore.installed is not None:
            ObjectStore.installed.wait_a_day()  # Only then do drafts count as abandoned.
        save(root, 0)
        assert len(contents(root)) == len(USERS) + 2 and USERS.items() <= contents(root).items()
    assert outcomes == {False, True}


def model(number):
    shards = {f"variables/data-{index}": b"%d" % number for index in range(1 + number % 2)}
    return {"graph": b"%d" % number, "variables/index": b"%d" % number, **shards}


def own_files(folder):
    return {name for name in model(1) if (folder / name).exists()}


@pytest.fixture
def publish(tmp_path):
    sources = [fill(tmp_path / f"source{number}", model(number)) for number in range(4)]
    return lambda folder, number: atomic.replace_files(sources[number], folder, "graph", own_files)


@pytest.mark.medium
@pytest.mark.parametrize(
    "root", ["local", *(pytest.param(kind, marks=pytest.mark.slow) for kind in ("ram", "gcs", "s3"))], indirect=True
)
@pytest.mark.parametrize("lasting", [False, True], ids=["once", "for-good"])
@pytest.mark.parametrize("earlier", [{}, model(1) | USERS], ids=["first", "again"])
def test_each_operation_of_an_export_fails_in_turn(root, publish, earlier, lasting):
    new = model(2) | (USERS if earlier else {})
    fill(root / "1/model", earlier)
    for number, succeeded in each_fault(lambda number: publish(root / f"{number}/model", 2), lasting):
        folder = root / f"{number}/model"
        found = contents(folder) if folder.exists() else {}
        if lasting and not isinstance(root, Path) and found not in (earlier, new):
            # Without a rename of folders there is a moment with no model. Nothing is lost, or can be mistaken for one.
            assert "graph" not in found and not succeeded
            staged = [name for name in files_in(folder.parent) if "/old/" in name]
            kept = {name.split("/old/")[-1]: read_bytes(folder.parent / name) for name in staged}
            assert earlier.items() <= (found | kept).items()
        else:
            assert found == new if succeeded else found in (earlier, new)
        publish(folder, 2)
        assert contents(folder) == new
        fill(root / f"{number + 1}/model", earlier)


def test_a_folder_that_cannot_be_swapped_is_replaced_file_by_file(tmp_path, publish, monkeypatch):
    monkeypatch.setattr(atomic, "_exchange", lambda *_: False)
    fill(tmp_path / "1/model", model(1) | USERS)
    for number, succeeded in each_fault(lambda number: publish(tmp_path / f"{number}/model", 2), lasting=False):
        assert contents(tmp_path / f"{number}/model") in [model(2) | USERS] + [model(1) | USERS] * (not succeeded)
        fill(tmp_path / f"{number + 1}/model", model(1) | USERS)


def test_an_export_that_arrives_during_another_leaves_no_mix(tmp_path, publish, monkeypatch):
    folder, link_all, others = fill(tmp_path / "model", model(0) | USERS), atomic._link_all, []

    def overtaken(*args):
        if not others:
            others.append(threading.Thread(target=publish, args=(folder, 1)))
            others[0].start()
            others[0].join(0.3)  # Time enough to finish, unless it waits for its turn.
        link_all(*args)

    monkeypatch.setattr(atomic, "_link_all", overtaken)
    publish(folder, 2)
    others[0].join()
    assert contents(folder) == model(1) | USERS


def test_a_watcher_never_sees_half_a_model_while_two_export(tmp_path, publish):
    folder, seen, done = fill(tmp_path / "parent" / "model", model(0) | USERS), [], threading.Event()

    def watch():
        while not done.is_set():
            descriptor = os.open(folder, os.O_RDONLY)
            names = set(os.listdir(descriptor))
            if os.path.samestat(os.fstat(descriptor), folder.stat()):  # Otherwise it has been swapped out since.
                seen.append(names)
            os.close(descriptor)

    with ThreadPoolExecutor(3) as pool:
        watcher = pool.submit(watch)
        try:
            for _ in range(20):
                list(pool.map(publish, [folder] * 2, [1, 2]))
                assert contents(folder) in (model(1) | USERS, model(2) | USERS)
        finally:
            done.set()
        watcher.result()
    assert seen and all(names == {"graph", "graph.bak", "variables", "notes.txt", "assets.extra"} for names in seen)
    assert os.listdir(folder.parent) == ["model"]


def test_an_export_can_be_read_by_whoever_can_read_any_new_folder(tmp_path, publish):
    (tmp_path / "source1").chmod(0o700)
    (tmp_path / "plain").mkdir()
    publish(tmp_path / "model", 1)
    assert (tmp_path / "model").stat().st_mode == (tmp_path / "plain").stat().st_mode


def test_a_file_that_arrives_during_an_export_is_kept(tmp_path, publish, monkeypatch):
    folder, exchange = fill(tmp_path / "model", model(1) | USERS), atomic._exchange
    late = {"late/news": b"new", "notes.txt": b"rewritten"}
    monkeypatch.setattr(atomic, "_exchange", lambda *both: fill(folder, late) and exchange(*both))
    publish(folder, 2)
    assert contents(folder) == model(2) | USERS | late


def test_what_a_killed_export_left_goes_once_it_is_old(tmp_path, publish):
    folder = fill(tmp_path / "parent" / "model", model(1))
    young, old = (fill(folder.with_name(f".model.tfrl-{digit * 16}"), model(3)) for digit in "01")
    os.utime(old, (0, 0))
    publish(folder, 2)
    assert (young.exists(), old.exists()) == (True, False)


@pytest.mark.slow
def test_two_processes_save_at_once_40_times_under_a_reader(tmp_path):
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(3, timeout=120)
    save(tmp_path, 0)
    savers = [context.Process(target=save_in_step, args=(tmp_path, first, barrier, 40)) for first in (100, 200)]
    for saver in savers:
        saver.start()
    for turn in range(40):
        barrier.wait()
        while barrier.n_waiting < 2 and not barrier.broken:
            saved_number(tmp_path)
        barrier.wait()
        assert saved_number(tmp_path) in (100 + turn, 200 + turn)
        assert len(os.listdir(tmp_path)) == 2
    for saver in savers:
        saver.join()
    assert [saver.exitcode for saver in savers] == [0, 0]


def test_threads_save_and_load_at_once(root):
    save(root, 0)

    def work(first):
        for number in range(first, first + 15):
            save(root, number)
            saved_number(root)

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, [100, 200, 300]))
    assert saved_number(root) in (114, 214, 314) and len(contents(root)) == 2


def test_an_open_checkpoint_outlives_the_next_save(root):
    save(root, 1)
    with checkpoint.opened(root) as (_, archive):
        lazy = archive.lazy("a")
        save(root, 2)
        assert_identical(lazy[5:9], arrays_of(1)["a"][5:9])


def test_a_folder_that_is_removed_during_a_save_is_an_error(tmp_path, monkeypatch):
    save(tmp_path, 1)
    monkeypatch.setattr(atomic, "sync_folder", lambda folder: [file.unlink() for file in folder.iterdir()])
    with pytest.raises(tfrl.CheckpointError, match="Could not save"):
        save(tmp_path, 2)


def test_a_neighbour_with_a_longer_name_is_not_in_the_folder(root):
    save(root / "run2", 2)
    save(root / "run", 1)
    checkpoint.remove(root / "run")
    assert not (root / "run").exists() and saved_number(root / "run2") == 2


def save_padded(folder, number, size):
    checkpoint.write(folder, {"number": number, "padding": "x" * size}, arrays_of(number))


def each_moment(store, prepare, interloper, act):
    """Calls `act` again and again, while another process runs `interloper` before each of its requests in turn."""
    for moment in range(1, 500):
        store.objects.clear()
        store.wait(60)
        prepare()
        faults = Faults(moment, False, None)

        def before(*_, faults=faults, moment=moment):
            faults.count += 1
            if faults.count == moment:
                with store.as_another_process():
                    interloper()

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(store, "before", before)
            result = act()
        if faults.count < moment:
            return
        yield result


@pytest.mark.parametrize("sizes", [(900, 1), (1, 900), (700_000, 600_000)], ids=["shrinks", "grows", "large"])
@pytest.mark.parametrize("has_looked", [False, True], ids=["at once", "after a look"])
def test_a_load_gets_one_whole_save_whenever_another_process_saves(store, sizes, has_looked):
    folder = store.root / "run"

    def prepare():
        with store.as_another_process():
            save_padded(folder, 1, sizes[0])
        assert not has_looked or tf.io.gfile.exists(f"{folder}/manifest.json")

    def load():
        start = store.waited
        return saved_number(folder), store.waited - start

    results = list(each_moment(store, prepare, lambda: save_padded(folder, 2, sizes[1]), load))
    assert len(results) >= 2 and {number for number, _ in results} == {2}
    assert has_looked or not any(waited for _, waited in results)


def test_a_save_leaves_one_whole_checkpoint_whenever_another_process_saves(store):
    folder, found = store.root / "run", set()
    for _ in each_moment(store, lambda: save_padded(folder, 0, 900), lambda: save(folder, 1), lambda: save(folder, 2)):
        found.add(saved_number(folder))
    assert found == {1, 2}


@pytest.mark.medium
def test_an_export_leaves_no_mix_whenever_another_process_exports(store, publish, monkeypatch):
    monkeypatch.setattr(atomic, "_move_lock", contextlib.nullcontext())  # Each process has its own.
    folder, found = store.root / "model", []
    for _ in each_moment(store, lambda: publish(folder, 1), lambda: publish(folder, 0), lambda: publish(folder, 2)):
        found.append(contents(folder))
    assert len(found) > 20 and all(each in (model(0), model(2)) for each in found)


def test_a_server_sees_no_new_version_until_all_of_it_is_uploaded(store, publish):
    seen = []

    def look(verb, key):
        version = {each.removeprefix("models/2/") for each in store.objects if each.startswith("models/2/")}
        seen.append((verb == "put" and not key.endswith("/"), version))

    store.before = look
    publish(store.root / "models/2", 1)
    assert [version for is_upload, version in seen if is_upload] == [set()] * len(model(1))
    assert all(version >= model(1).keys() for _, version in seen if "graph" in version)
    assert all(key.startswith("models/2/") for key in store.objects.keys() - {"models/"})


@pytest.mark.parametrize("root", ["ram", "gcs", "s3"], indirect=True)
def test_a_bucket_itself_can_be_the_folder(root, publish):
    for number in (1, 2):
        publish(root.parent, number)
    assert contents(root.parent) == model(2)
    with pytest.raises(tfrl.CheckpointError, match="no manifest.json"):
        saved_number(root.parent)


def test_an_export_is_not_taken_for_a_damaged_checkpoint(tmp_path):
    (tmp_path / "saved_model.pb").touch()
    with pytest.raises(tfrl.CheckpointError, match="it is an export"):
        tfrl.load(tmp_path)


def test_a_passing_error_never_makes_a_foreign_folder_seem_free(store):
    folder = fill(store.root / "theirs", {"manifest.json": b"{}"})
    for at in range(1, 12):
        store.wait(60)
        with Faults(at, False, None).applied(), pytest.raises(tfrl.CheckpointError):
            save(folder, 1)
        assert contents(folder) == {"manifest.json": b"{}"}


def test_a_removed_checkpoint_leaves_a_users_files_and_room_for_the_next(root):
    for users in ({}, USERS):
        save(root, 1)
        fill(root, users)
        checkpoint.remove(root)
        assert not (root / checkpoint.MANIFEST).exists()
        save(root, 2)
        assert saved_number(root) == 2 and users.items() <= contents(root).items()


@pytest.mark.parametrize("path", ["nowhere://bucket/x", Path("nowhere://bucket/x")], ids=["text", "Path"])
def test_an_unknown_scheme_is_an_error(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="nowhere://"):
        save(path, 1)
    assert not os.listdir()


def test_paths_are_read_as_meant(tmp_path):
    assert locate(f"file://{tmp_path}/a") == tmp_path / "a"
    assert locate("C:/runs") == Path("C:/runs") and locate("run:1/a") == Path("run:1/a")
    assert str(locate(Path("ram://a") / "b")) == str(locate("ram://a/b/")) == "ram://a/b"
