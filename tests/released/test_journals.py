"""The folders of `Live` in each journal format open whole, and go on where they were killed.

Running this file, with PYTHONPATH=tests/support, writes those of the present format that are missing.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from live_support import Clock, dqn, shop, stored_rows

import tfrl

FOLDER = Path(__file__).parents[1] / "checkpoints" / "journal-1"
SECOND = FOLDER.with_name("journal-2")


def write_episodes(folder):
    """The checkpoint holds steps that wait for a sum. The queue goes beyond it, and the reward of step 6 is pending."""
    live = tfrl.Live(dqn(gamma=1.0, replay_capacity=100), folder, clock=Clock())
    for step in range(9):
        live.record([0, step], step % 3, episode="store-7", action_prob=0.5, id=step)
        if step != 6:
            live.reward(step, step)
        if step in (3, 8):
            live.learn()
        if step == 3:
            live._learning._save()
    live._learning._resources.close()


def write_slates(folder):
    """One slate has been learned, and the other's wait is not over."""
    with tfrl.Live(bandit := shop(), folder, wait=10, clock=(clock := Clock())) as live:
        bandit.add_arm("cap")
        for id in ("a", "b"):
            clock.now += 10
            live.record({"country": "xx", "age": 30}, ["cap", "hat"], action_prob=[0.5, 0.25], id=id)
            live.reward(id, [1, 0])
            live.learn()


def write_costs(folder):
    """Two steps have been learned, the third has its reward and cost, and those of the fourth are pending."""
    with tfrl.Live(dqn(gamma=1.0, n_step=2, replay_capacity=100, constraints={"kg": 1.0}), folder) as live:
        for step in range(4):
            live.record([0, step], step % 3, episode="store-7", id=step)
        live.reward([0, 1], [0, 1], {"kg": [1, 2]})
        live.learn()
        live.reward(2, 2, {"kg": 4})


def test_costs(tmp_path):
    folder = shutil.copytree(SECOND / "costs", tmp_path / "live")
    with tfrl.Live(learner := tfrl.load(folder / "checkpoint"), folder) as live:
        np.testing.assert_equal(live.log()["cost_kg"].tolist(), [1, 2, 4, np.nan])
        live.reward(3, 3, {"kg": 8})
        live.end("store-7", [0, 4], terminated=True)
        assert live.learn()["num_learned_lifetime"] == 4
    rows = learner.replay.rows()
    assert dict(zip(rows["obs"][:, 1], rows["costs"]["kg"], strict=True)) == {0: 3, 1: 6, 2: 12, 3: 8}


def test_episodes(tmp_path):
    folder = shutil.copytree(FOLDER / "episodes", tmp_path / "live")
    with tfrl.Live(learner := tfrl.load(folder / "checkpoint"), folder, clock=Clock()) as live:
        log = live.log()
        assert log["action"].tolist() == [0, 1, 2] * 3 and log["obs_1"].tolist() == log["id"].tolist() == [*range(9)]
        np.testing.assert_equal(log["reward"].tolist(), [0, 1, 2, 3, 4, 5, np.nan, 7, 8])
        live.reward(6, 6)
        live.reward(live.act([0, 9], episode="store-7").id, 9)
        live.end("store-7", [0, 10])
        result = live.learn()
    assert (result["num_learned_lifetime"], result["env_runners"]["episode_return_mean"]) == (10, 45)
    sums = {step: row[1] for (_, step), row in stored_rows(learner.replay).items()}
    assert sums == {step: sum(range(step, min(step + 3, 10))) for step in range(10)}


@pytest.mark.medium
def test_slates(tmp_path):
    folder = shutil.copytree(FOLDER / "slates", tmp_path / "live")
    with tfrl.Live(bandit := tfrl.load_policy(folder / "checkpoint"), folder, wait=10) as live:
        rows = live.log()[["id", "country", "age", "item", "prob", "click"]].to_numpy().tolist()
        assert rows == [[id, "xx", 30, *slot] for id in "ab" for slot in (["cap", 0.5, 1], ["hat", 0.25, 0])]
        assert live.learn()["num_learned_lifetime"] == 2
    assert bandit.model.ridge.tallies.numpy()[:, 0].sum() == 304


if __name__ == "__main__":
    for name, write in {"costs": write_costs}.items():
        if not (SECOND / name).exists():
            write(SECOND / name)
            (SECOND / name / "lock").unlink()
