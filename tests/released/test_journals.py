"""The folders of `Live` in journal format 1 open whole, and go on where they were killed.

Running this file, with PYTHONPATH=tests/support, writes those that are missing. It overwrites nothing.
"""

import shutil
from pathlib import Path

import numpy as np
import pytest
from live_support import Clock, dqn, shop, stored_rows

import tfrl

FOLDER = Path(__file__).parents[1] / "checkpoints" / "journal-1"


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
    for name, write in {"episodes": write_episodes, "slates": write_slates}.items():
        if not (FOLDER / name).exists():
            write(FOLDER / name)
            (FOLDER / name / "lock").unlink()
