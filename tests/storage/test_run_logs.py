"""A `log_dir` holds one run whose steps only rise, and nothing that was there is lost."""

import itertools
import re
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import numpy as np
import pytest
from logs_support import event_steps, line_steps, lines
from probes import TINY, Counter

import tfrl
from tfrl import migrations
from tfrl.callbacks import Evaluate
from tfrl.cli import plot
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import files_in, read_bytes
from tfrl.storage.run_logs import Position
from tfrl.training import reporting
from tfrl.training.reporting import LogFolder


@pytest.fixture(autouse=True)
def without_hurry(monkeypatch):
    """However busy the machine is, an upload that can finish is waited for."""
    monkeypatch.setattr(reporting, "_SHORT_WAIT_S", 600)
    monkeypatch.setattr(reporting, "_LONG_WAIT_S", 600)
    monkeypatch.setattr("os.fsync", lambda descriptor: None)


class Run:
    """Uses a `LogFolder` as an algorithm does. Each iteration takes 10 steps, and logs `tag` as its return."""

    def __init__(self, folder, tag, state=None, saves=True):
        self.log, self.tag, self.tags = LogFolder(str(folder), f"run{tag}", saves), tag, []
        self.run_id = f"run{tag}" if state is None else state.get("run_id")
        if state is not None:
            self.tags = list(state["tags"])
            self.log.resume(state, Position(len(self.tags), 10 * len(self.tags)))

    def train(self, iterations, flush=True):
        for _ in range(iterations):
            self.log.start()
            self.tags.append(self.tag)
            runners = {"num_env_steps_sampled_lifetime": 10 * len(self.tags), "episode_return_mean": self.tag}
            self.log.write({"training_iteration": len(self.tags), "env_runners": runners}, 10 * len(self.tags))
        if flush:
            self.log.flush()
        return self

    def state(self):
        own = {"iteration": len(self.tags), "tags": list(self.tags)}
        return own | {"run_id": self.run_id, "log_session": self.log.saved_session()}

    def save(self, folder=None):
        manifest = {"algorithm": {"name": "PPO"}, "config": {"env": "Task"}, "counters": self.state()}
        manifest |= {"policy": {"name": "PPOPolicy"}, "revision": migrations.REVISION}
        checkpoint.write(folder or self.log.checkpoint_folder(), manifest, {"weights": np.ones(1)})
        return self

    def close(self):
        self.log.close()
        return self


def saved(folder):
    with checkpoint.opened(folder) as (manifest, _):
        return manifest["counters"]


def histories(root):
    """The tags in each log, by its folder. The steps of each rise, and its events have the same."""
    found = {}
    for folder in (root, *(each for each in root.iterdir() if (each / "metrics.jsonl").exists())):
        tags = [line["env_runners"]["episode_return_mean"] for line in lines(folder)]
        assert line_steps(folder) == event_steps(folder) == [*range(10, 10 * len(tags) + 1, 10)]
        found["" if folder == root else folder.name] = tags
    return found


def contents(folder):
    return {name: read_bytes(folder / name) for name in files_in(folder)}


def test_a_second_run_moves_the_first_aside_with_its_checkpoints(root, caplog):
    users = {"notes.txt": b"mine", "metrics.jsonl.gz": b"mine", "checkpoint/manifest.json.bak": b"mine"}
    users |= {"keras/events.out.tfevents.1.me": b"", "events.out.tfevents.1.me": b""}
    Run(root, 1).train(3).save().save(root / "best").save(root / "seed-1").close()
    for name, content in users.items():
        atomic.replace_file(root / name, content)
    Run(root, 2).train(2).save().close()
    Run(root, 3, saves=False).train(1).close()
    assert histories(root) == {"": [3], "earlier-1": [1, 1, 1], "earlier-2": [2, 2]}
    names = ("earlier-1/checkpoint", "earlier-1/best", "seed-1", "earlier-2/checkpoint")
    assert [saved(root / name)["tags"] for name in names] == [[1, 1, 1]] * 3 + [[2, 2]]
    assert users.items() <= contents(root).items()
    assert not any((root / name / "manifest.json").exists() for name in ("checkpoint", "best"))
    assert "logs and checkpoint/ and best/" in caplog.text and "to earlier-2" in caplog.text


def test_a_run_that_does_not_train_changes_nothing(root):
    state = Run(root, 1).train(1).state()
    before = contents(root)
    Run(root, 2).close()
    Run(root, 3, state).close()
    assert contents(root) == before


def test_a_resumed_run_goes_on_in_the_same_logs(root):
    Run(root, 1).train(2).save().close()
    Run(root, 2, saved(root / "checkpoint")).train(1).save().close()
    Run(root, 3, saved(root / "checkpoint")).train(1).close()
    assert histories(root) == {"": [1, 1, 2, 3]}


def test_a_resume_after_a_kill_sets_aside_the_steps_that_it_repeats(root):
    Run(root, 1).train(2).save().train(2).save(root / "best").close()
    for tag in (2, 3):  # The second is killed before its first checkpoint.
        Run(root, tag, saved(root / "checkpoint")).train(1).close()
    assert histories(root) == {"": [1, 1, 3], "superseded-1": [1, 1, 1, 1], "superseded-2": [1, 1, 2]}
    assert saved(root / "best")["iteration"] == 4


@pytest.mark.parametrize("saves", [False, True])
def test_a_resume_from_an_earlier_checkpoint_never_overwrites_a_later_one(root, saves):
    Run(root, 1).train(1).save(root / "best").train(2).save().close()
    Run(root, 2, saved(root / "best"), saves).train(3).close()
    later = saved(root / ("superseded-1/checkpoint" if saves else "checkpoint"))
    Run(root, 3, later).train(1).close()
    assert histories(root) == {"": [1, 1, 1, 3], "superseded-1": [1, 1, 1], "superseded-2": [1, 2, 2, 2]}


def test_runs_that_are_alive_at_once_keep_apart(root):
    first, second = Run(root, 1).train(1), Run(root, 2).train(1)
    for run in (first, second, first):
        run.train(1).save()
    first.close(), second.close()
    assert histories(root) == {"": [2, 2], "earlier-1": [1, 1, 1]}
    assert [saved(root / name)["tags"] for name in ("checkpoint", "earlier-1/checkpoint")] == [[2, 2], [1, 1, 1]]


def test_runs_that_start_at_once_on_a_disk_keep_apart(tmp_path):
    threads = [threading.Thread(target=lambda tag=tag: Run(tmp_path, tag).train(20).close()) for tag in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert sorted(histories(tmp_path).values()) == [[tag] * 20 for tag in range(4)]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("root", ["local", "gcs"], indirect=True)
def test_in_any_order_of_starts_and_resumes_each_run_has_its_own_history(root, seed):
    rng, tags = np.random.default_rng(seed), itertools.count()
    runs = [Run(root, next(tags))]
    states = [runs[0].state()]
    for _ in range(25):
        if (choice := rng.random()) < 0.3:
            runs.append(Run(root, next(tags), states[rng.integers(len(states))] if choice < 0.22 else None))
        states.append(runs[rng.integers(len(runs))].train(rng.integers(1, 3)).state())
    [run.close() for run in runs]
    found, real = list(histories(root).values()), [state["tags"] for state in states]
    assert all(history in real for history in found)
    assert all(any(history[: len(each)] == each for history in found) for each in real)


def test_the_logs_of_a_release_that_named_no_sessions_go_on_or_move(tmp_path):
    for folder in (tmp_path / "resumed", tmp_path / "again"):
        Run(folder, 1).train(2).close()
        (folder / "tfrl-run.txt").unlink()
        next(folder.glob("events.*")).rename(folder / "events.out.tfevents.1.host.1.0.v2")
    Run(tmp_path / "resumed", 2, {"tags": [1, 1]}).train(1).close()
    Run(tmp_path / "again", 2).train(1).close()
    assert histories(tmp_path / "resumed") == {"": [1, 1, 2]}
    assert histories(tmp_path / "again") == {"": [2], "earlier-1": [1, 1]}


def test_a_run_that_had_no_log_dir_keeps_its_checkpoint_but_joins_no_other_logs(tmp_path):
    state = {"run_id": "run0", "log_session": None, "iteration": 1, "tags": [0]}
    checkpoint.write(tmp_path / "checkpoint", {"counters": state}, {})
    Run(tmp_path, 1, state).train(1).close()
    assert saved(tmp_path / "checkpoint") == state
    Run(tmp_path, 2, state | {"run_id": "another"}).train(1).close()
    assert saved(tmp_path / "earlier-1/checkpoint") == state
    assert line_steps(tmp_path) == line_steps(tmp_path / "earlier-1") == [20]


def test_a_plot_draws_an_earlier_run_apart_and_a_resumed_one_once(root):
    Run(root, 1).train(2).save().close()
    Run(root, 2).train(1).save().train(2).close()
    Run(root, 3, saved(root / "checkpoint")).train(1).close()
    groups = plot.group_runs(plot.find_logs([root]))["Task"]
    values = {
        label: [plot.read_curve(log, plot._RETURN).values.tolist() for log in logs] for label, logs in groups.items()
    }
    assert values == {"PPO": [[2, 3]], str(root / "earlier-1"): [[1, 1]]}
    assert len(plot.find_logs([root / "superseded-2"])) == 1


# On an object store.


@pytest.mark.medium
def test_uploads_grow_in_step_with_the_run_and_stay_off_the_training_thread(store):
    run = Run(store.root / "run", 1)
    for _ in range(150):  # As a loop of short calls of `learn` does.
        run.train(2)
    assert len(lines(store.root / "run")) > 200
    assert plot.read_curve(store.root / "run/metrics.jsonl", plot._RETURN).steps[-1] == 3000
    run.close()
    assert histories(store.root / "run") == {"": [1] * 300}
    assert sum(store.uploaded.values()) < 7 * sum(map(len, store.objects.values()))
    assert store.uploaded[threading.current_thread()] == 0 and not any(".part" in key for key in store.objects)


def test_a_run_that_was_killed_between_merges_resumes_with_all_its_lines(store, monkeypatch):
    monkeypatch.setattr(reporting, "_FLUSH_BUDGET", 1)
    killed = Run(store.root, 1).train(2).train(1).train(1)
    assert len(lines(store.root)) < 4
    Run(store.root, 2, killed.state()).train(1).close()
    assert histories(store.root) == {"": [1, 1, 1, 1, 2]}
    killed.close()


def test_a_store_that_hangs_stalls_no_training_and_loses_no_line(store, monkeypatch):
    run, is_back, hung = Run(store.root, 1).train(1), threading.Event(), []
    store.before = lambda *_: hung.append(threading.current_thread()) or is_back.wait(600)
    with monkeypatch.context() as patch:
        patch.setattr(reporting, "_SHORT_WAIT_S", 0.01), patch.setattr(reporting, "_LONG_WAIT_S", 0.01)
        run.train(5).train(5)
        with pytest.raises(atomic.WriteError, match="does not answer"):
            run.save()
    assert threading.current_thread() not in hung
    is_back.set()
    run.close()
    assert histories(store.root) == {"": [1] * 11}


def test_a_checkpoint_that_was_saved_before_the_logs_could_begin_stays_and_resumes(store):
    run = Run(store.root, 1)
    store.before = lambda verb, key: "tfrl-run" in key and store.away()
    with pytest.warns(RuntimeWarning, match="away"):
        run.train(2).save(store.root / "checkpoint")
    store.before = lambda *_: None
    run.close()
    Run(store.root, 2, saved(store.root / "checkpoint")).train(1).close()
    assert histories(store.root) == {"": [1, 1, 2]}


def test_lines_that_the_store_never_takes_are_kept_on_the_disk(store, monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    run = Run(store.root, 1).train(1)
    store.before = store.away
    with pytest.warns(RuntimeWarning, match="The store is away") as caught:
        run.train(2).train(1).close()
    assert len(caught) == 2
    assert len(Path(re.search(r"are in (.*)\.", str(caught[1].message))[1]).read_text().splitlines()) == 3


NEVER_CLOSES = """
import atexit
from tfrl.storage.paths import locate, read_bytes
from tfrl.training.reporting import LogFolder

atexit.register(lambda: print(len(read_bytes(locate("ram://run/metrics.jsonl")).splitlines())))
log = LogFolder("ram://run")
for step in range(1, 50):
    log.write({"training_iteration": step}, step)
"""


@pytest.mark.slow
def test_a_program_that_never_closes_uploads_its_last_lines_as_it_exits():
    assert subprocess.check_output([sys.executable, "-c", NEVER_CLOSES], text=True).split() == ["49"]


@pytest.mark.slow
@pytest.mark.parametrize("is_resumed", [False, True], ids=["second run", "resumed"])
def test_each_request_of_a_takeover_fails_in_turn(store, is_resumed):
    first = Run(store.root, 1).train(1)
    state = first.state() if is_resumed else None
    first.train(1).save().close()
    before = dict(store.objects)
    for failing in itertools.count():
        store.objects, requests = dict(before), itertools.count()
        store.wait(60)
        run = Run(store.root, 2, state)
        store.before = lambda *_, requests=requests, failing=failing: next(requests) == failing and store.away()
        with warnings.catch_warnings(action="ignore"):
            run.train(1).train(1)
        store.before = lambda *_: None
        run.close()
        (_, own), (aside, moved) = histories(store.root).items()
        assert (own, moved) == ([1] * is_resumed + [2, 2], [1, 1])
        assert saved(store.root / aside / "checkpoint")["tags"] == [1, 1]
        if next(requests) <= failing:
            break
    assert failing > 50


# With an algorithm.


class Stroll(tfrl.Algorithm):
    """Samples one episode of three steps in each iteration."""

    policy_class = tfrl.VPGPolicy

    def training_step(self):
        self.env_runner_group.sample(num_episodes=1)


@pytest.mark.parametrize("root", ["local", "gcs"], indirect=True)
def test_an_algorithm_that_runs_again_and_then_goes_back(root):
    for steps in (9, 12):
        with Stroll(Counter, model=TINY, compile="eager", log_dir=str(root), checkpoint_every=6) as algorithm:
            algorithm.learn(steps, callbacks=Evaluate(3, 1, best_path=str(root / "best")), progress=False)
    with tfrl.load(root / "best", Counter) as resumed:
        resumed.learn(3, progress=False)
        early = resumed.get_state()
        resumed.learn(3, progress=False).set_state(early)
        resumed.learn(6, progress=False)
    wanted = {"earlier-1": [3, 6, 9], "superseded-2": [3, 6, 9, 12], "superseded-3": [3, 6, 9], "": [3, 6, 9, 12]}
    assert {name: line_steps(root / name) for name in wanted} == wanted
    assert {name: event_steps(root / name) for name in wanted} == wanted
    steps = {"earlier-1/checkpoint": 6, "earlier-1/best": 3, "superseded-2/checkpoint": 12, "checkpoint": 12, "best": 3}
    assert {name: saved(root / name)["env_steps"] for name in steps} == steps
