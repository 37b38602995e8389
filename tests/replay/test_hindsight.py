"""Hindsight replay in NumPy alone: where goals come from, and what they do to rewards and ends."""

import functools

import numpy as np
import pytest
from goal_envs import Trail, assert_relabelled

import tfrl
from tfrl import nests
from tfrl.replay.goals import Goals
from tfrl.replay.hindsight import LONGEST_EPISODE, EpisodeAdder, HindsightReplay, Relabelling, relabelled


def fragments(envs, lengths, seed=0, gaps=0.0):
    """Fragments of these lengths. A share `gaps` of their steps is padding, at which an environment waits."""
    rng, now = np.random.default_rng(seed), [env.reset(seed=seed + index)[0] for index, env in enumerate(envs)]
    for length in lengths:
        steps, infos = [], []
        for _ in range(length):
            for index, env in enumerate(envs):
                obs, is_real = now[index], rng.random() >= gaps
                new_obs, reward, terminated, truncated, info = env.step(0) if is_real else (obs, 7.0, True, True, {})
                now[index] = env.reset()[0] if is_real and (terminated or truncated) else new_obs
                flags = {"terminateds": terminated, "truncateds": truncated, "loss_mask": is_real}
                steps.append({"obs": obs, "new_obs": new_obs, "rewards": np.float32(reward), **flags})
                infos.append(info)
        rows = nests.map_leaves(lambda *leaves: np.array(leaves), *steps) | {"infos": np.array(infos, object)}
        yield nests.map_leaves(lambda leaf: leaf.reshape(-1, len(envs), *leaf.shape[1:]), rows)


def filled(envs, lengths=(40,), rule="future", share=0.8, n_step=1, capacity=1000, clip=None, gaps=0.0, **settings):
    goals = Goals(envs[0].compute_reward, envs[0].compute_terminated, clip)
    finish = functools.partial(relabelled, goals, 0.9)
    replay, episodes = (
        HindsightReplay(Relabelling(rule, share, n_step), finish, capacity, seed=0, **settings),
        EpisodeAdder(goals),
    )
    for fragment in fragments(envs, lengths, gaps=gaps):
        fragment["rewards"] = fragment["rewards"].clip(-clip, clip) if clip else fragment["rewards"]
        if rows := episodes.push(fragment):
            replay.add(rows)
    return replay


def steps_of(rows, name="obs", key="achieved_goal"):
    return rows[name][key][:, 1].astype(int)


@pytest.mark.parametrize("capacity", [3, 13, 1000])
@pytest.mark.parametrize("n_step", [1, 3, 7])
def test_rows_are_what_their_goals_would_have_made_them(capacity, n_step):
    replay = filled([Trail() for _ in range(3)], [1, 7, 2, 30, 1, 4], n_step=n_step, capacity=capacity, gaps=0.3)
    assert replay.num_added > 50
    assert_relabelled(replay.sample(300), n_step, 0.9)


@pytest.mark.parametrize("alpha", [0.0, 1.0])
def test_each_later_step_is_as_likely_a_goal(alpha):
    replay = filled([Trail()], [5], alpha=alpha)
    replay.update_priorities(np.arange(5), np.array([1, 4, 1, 1, 1]))
    rows = replay.sample(20_000, 1.0)
    is_second = steps_of(rows) == 1
    goals = steps_of(rows, key="desired_goal")[is_second]
    np.testing.assert_allclose([np.mean(goals == each) for each in (2, 3, 4, 5, 99)], 0.2, atol=0.02)
    assert is_second.mean() == pytest.approx(0.5 if alpha else 0.2, abs=0.02)
    if alpha:
        np.testing.assert_allclose(rows["weights"], np.where(is_second, 0.25, 1), atol=1e-5)


def test_the_final_rule_and_the_share():
    assert set(steps_of(filled([Trail()], rule="final", share=1).sample(50), key="desired_goal")) == {5}
    assert set(steps_of(filled([Trail()], share=0).sample(50), key="desired_goal")) == {99}


def test_drawing_leaves_the_stored_rows_alone():
    replay = filled([Trail()])
    replay.sample(200)
    assert set(steps_of(replay.rows(), key="desired_goal")) == {99} and replay.rows()["rewards"].max() == -94


def test_an_end_by_the_real_goal_is_undone_and_any_other_stays():
    def ends(env):
        goals = Goals(env.compute_reward, env.compute_terminated, None)
        replay, episodes = HindsightReplay(Relabelling("final", 1, 1), None, 9), EpisodeAdder(goals)
        replay.add(episodes.push(next(fragments([env], [5]))))
        drawn = replay.sample(50)
        drawn["hindsight"]["goals"][:, 1] = 50  # Never reached.
        rows = relabelled(goals, 0.9, drawn)
        return set(steps_of(rows, "new_obs")[rows["terminateds"]])

    assert (ends(Trail(reached_at=5)), ends(Trail(end="terminated"))) == (set(), {5})


@pytest.mark.parametrize("is_abstract", [False, True])
def test_without_compute_terminated_the_recorded_ends_stay(is_abstract):
    def abstract(*_):
        raise NotImplementedError

    env = Trail(end="terminated")
    env.compute_terminated = abstract if is_abstract else None
    rows = filled([env]).sample(100)
    np.testing.assert_array_equal(rows["terminateds"], steps_of(rows) == 4)


class OneAtATime(Trail):
    """As in Gymnasium-Robotics' mazes, a batch gets one answer; or it fails."""

    def compute_reward(self, achieved_goal, desired_goal, info):
        return -abs(float(achieved_goal[1] - desired_goal[1]))

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(np.linalg.norm(achieved_goal - desired_goal) < 0.5)


def test_functions_that_are_not_vectorised_are_called_row_by_row():
    replay = filled([OneAtATime()], n_step=2)
    for count in (1, 2, 100):
        assert_relabelled(replay.sample(count), 2, 0.9)


def test_new_rewards_are_clipped_as_real_ones_were():
    assert set(filled([Trail()], clip=1.5).sample(200)["rewards"]) == {0, -1, -1.5}


class Costly(Trail):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def info(self):
        # Whole at first, a fraction later; and a key that only some steps have.
        return {"cost": self.steps / 2 if self.steps > 1 else 0, "name": "x"} | (
            {"bump": True} if self.steps == 3 else {}
        )

    def compute_reward(self, achieved_goal, desired_goal, info):
        return super().compute_reward(achieved_goal, desired_goal, info) - self.read(info)


def by_row(info):
    return info["cost"] + info.get("bump", 0) if isinstance(info, dict) else np.array(list(map(by_row, info)))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("read", [by_row, lambda info: info["cost"] + info.get("bump", 0)], ids=["rows", "columns"])
def test_compute_reward_gets_the_infos_that_it_reads(read):
    replay = filled([Costly(read)], [1] * 20)
    rows = replay.sample(100)
    step, goal = steps_of(rows, "new_obs"), steps_of(rows, key="desired_goal")
    np.testing.assert_allclose(rows["rewards"], step - goal - (step > 1) * step / 2 - (step == 3))
    assert set(replay.rows()["goal_infos"]) == {"cost", "bump"} and "goal_infos" not in filled([Trail()]).rows()


def test_an_info_that_cannot_be_kept_is_named():
    with pytest.raises(tfrl.DataError, match=r"info\['name'\].*numbers"):
        filled([Costly(lambda info: np.size(info["name"]) * 0)])
    env = Costly(lambda info: 0)
    replay = filled([env])
    env.read = lambda info: info.get("cost", 0)
    with pytest.raises(tfrl.DataError, match=r"info\['cost'\].*not stored"):
        replay.sample(9)


def test_rewards_that_compute_reward_does_not_give_are_refused():
    env = Trail()
    fragment = next(fragments([env], [5]))
    with pytest.raises(tfrl.ConfigError, match="earned -196, but .* gives -98"):
        EpisodeAdder(Goals(env.compute_reward, None, None)).push(fragment | {"rewards": 2 * fragment["rewards"]})


def test_a_reward_that_is_no_number_is_refused():
    for answer, message in ((np.nan, "NaN"), (None, "one number"), ([1, 2, 3], "one number")):
        with pytest.raises(tfrl.DataError, match=message):
            EpisodeAdder(Goals(lambda *_, answer=answer: answer, None, None)).push(next(fragments([Trail()], [5])))


def test_an_unfinished_episode_waits_and_an_endless_one_is_cut():
    env = Trail([10**6], reached_at=10**5)
    episodes = EpisodeAdder(Goals(env.compute_reward, None, None))
    first, second = fragments([env], [3, LONGEST_EPISODE])
    assert episodes.push(first) is None and episodes.waiting()["steps_left"].tolist() == [2, 1, 0]
    assert episodes.push(second)["steps_left"].tolist() == list(range(LONGEST_EPISODE))[::-1]
    assert len(episodes.flush()["rewards"]) == 3 and episodes.waiting() is None


def test_loose_rows_are_refused():
    with pytest.raises(tfrl.DataError, match="hindsight.*data="):
        filled([Trail()]).add({"rewards": np.zeros(2)})
