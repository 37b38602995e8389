"""`hindsight=True` in the algorithms: with each kind of environment, with other features, and refusals."""

import functools

import gymnasium
import numpy as np
import pytest
from goal_envs import Trail, assert_relabelled
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from probes import TINY, TINY_LSTM, Counter, assert_identical, box

import tfrl
from tfrl import nests
from tfrl.config import resolve

pytestmark = pytest.mark.medium

SMALL = {"model": TINY, "seed": 0, "compile": "eager", "hindsight": True, "min_sample_timesteps_per_reporting": 0}
SMALL |= {"replay_capacity": 23, "rollout_fragment_length": 4, "train_batch_size": 8, "training_intensity": 0.5}
BOXED = functools.partial(Trail, action_space=box(1))


@pytest.mark.parametrize(("name", "env"), [("DQN", Trail), ("TD3", BOXED), ("SAC", BOXED)])
def test_a_loss_gets_relabelled_rows_from_a_replay_that_has_wrapped(name, env):
    seen = []
    policy_class = getattr(tfrl, f"{name}Policy").with_updates(stats_fn=lambda _, batch: seen.append(batch.raw) or {})
    settings = {"num_envs": 2, "n_step": 2, "prioritized_replay": True, "learning_starts": 16}
    settings |= {"normalize_observations": True, "normalize_rewards": True, "policy_class": policy_class}
    algorithm = getattr(tfrl, name)(env, **SMALL | settings).learn(48, progress=False)
    assert len(seen) == 2 and algorithm.replay.num_added == 40
    for rows in seen:
        assert_relabelled(nests.map_leaves(np.asarray, rows), 2)
    assert len(set(algorithm.replay.probabilities())) > 1


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (lambda: gymnasium.wrappers.RecordEpisodeStatistics(Trail()), {"hindsight": "final"}),
        *((lambda mode=mode: SyncVectorEnv([Trail] * 2, autoreset_mode=mode), {}) for mode in AutoresetMode),
        pytest.param(lambda: AsyncVectorEnv([Trail], context="spawn"), {}, marks=pytest.mark.slow),
        pytest.param(Trail, {"gym_env_vectorize_mode": "async", "num_envs": 2}, marks=pytest.mark.slow),
    ],
)
def test_each_kind_of_environment(make, settings):
    with tfrl.DQN(make, **SMALL | settings) as dqn:
        rows = dqn.learn(24, progress=False).replay.sample(99)
    assert_relabelled(rows)
    assert set(rows["obs"]["desired_goal"][:, 1]) >= {5, 99} and (3 in rows["obs"]["desired_goal"][:, 1]) != (
        "hindsight" in settings
    )


def test_both_goals_share_the_normalisers_statistics():
    """The real goal never varies here, so its own statistics would clip every other one."""
    dqn = tfrl.DQN(Trail, **SMALL, normalize_observations=True).learn(20, progress=False)
    goals = np.float32([[0, 1], [0, 5]])
    seen = dqn.policy.codec.encode_obs({"achieved_goal": goals, "desired_goal": goals})
    steps = [0, 1, 2, 3, 4, *[99] * 5]
    for key in seen:
        np.testing.assert_allclose(seen[key][:, 1], (goals[:, 1] - np.mean(steps)) / np.std(steps), rtol=1e-5)


def test_resuming_keeps_episodes_and_draws(tmp_path):
    dqn = tfrl.DQN(Trail, **SMALL).learn(40, progress=False)
    dqn.save(tmp_path / "whole")
    assert_identical(dict(tfrl.load(tmp_path / "whole", Trail).replay.sample(30)), dict(dqn.replay.sample(30)))
    dqn.learn(4, progress=False).save(tmp_path / "cut")
    resumed = tfrl.load(tmp_path / "cut", Trail, gamma=0.5, n_step=3, replay_capacity=12, hindsight_share=1.0)
    assert resumed.replay.rows()["steps_left"].tolist() == [2, 1, 0, 4, 3, 2, 1, 0, 3, 2, 1, 0]
    assert_relabelled(resumed.learn(8, progress=False).replay.sample(99), 3, 0.5)


@pytest.mark.parametrize("was_on", [False, True])
def test_a_resumed_run_cannot_turn_it_on_or_off(was_on, tmp_path):
    tfrl.TD3(BOXED, **SMALL | {"hindsight": was_on}).learn(8, progress=False).save(tmp_path)
    with pytest.raises(tfrl.CheckpointError, match="whole episodes.*hindsight"):
        tfrl.load(tmp_path, BOXED, hindsight=not was_on)


def test_logged_episodes_are_relabelled_too():
    data = tfrl.Dataset.record(tfrl.DQN(Trail, **SMALL).policy, Trail, steps=15)
    dqn = tfrl.DQN(Trail, data=data, **SMALL | {"n_step": 2, "exploration_config": {"type": "RE3", "memory_size": 9}})
    assert len(dqn.replay) == 15
    assert_relabelled(dqn.learn(8, progress=False).replay.sample(99), 2)


class Pictured(gymnasium.ObservationWrapper):
    def __init__(self):
        super().__init__(Trail())
        more = {"image": spaces.Box(0, 255, (36, 36, 1), np.uint8), "action_mask": spaces.MultiBinary(2)}
        self.observation_space = spaces.Dict(self.env.observation_space.spaces | more)

    def observation(self, obs):
        return obs | {"image": np.full((36, 36, 1), obs["achieved_goal"][1], np.uint8), "action_mask": np.int8([0, 1])}


def test_images_and_masks_follow_their_steps():
    settings = {"n_step": 3, "learning_starts": 0, "model": TINY | {"conv_filters": [[1, 9, 9]]}}
    dqn = tfrl.DQN(Pictured, **SMALL | settings).learn(16, progress=False)
    assert_relabelled(rows := dqn.replay.sample(50), 3)
    np.testing.assert_array_equal(rows["new_obs"]["image"][:, 7, 7, 0], rows["new_obs"]["achieved_goal"][:, 1])
    assert dqn.metrics.peek(("learners", "num_updates_lifetime")) == 1 and rows["actions"].all()


def without(name):
    return type("Lacking", (Trail,), {name: None})


class Unlike(Trail):
    def __init__(self):
        super().__init__()
        self.observation_space = spaces.Dict({"achieved_goal": box(2), "desired_goal": box(3)})


@pytest.mark.parametrize(
    ("env", "settings", "message"),
    [
        (Counter, {}, "achieved_goal"),
        (without("compute_reward"), {}, "compute_reward"),
        (Unlike, {}, "must be alike"),
        (Trail, {"model": TINY_LSTM}, "hindsight.*recurrent"),
        (Trail, {"hindsight": "futur"}, "Did you mean 'future'"),
    ],
)
def test_refusals(env, settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.DQN(env, **SMALL | settings)


def test_hindsight_raises_the_learning_rate_that_nobody_chose():
    given = ({"hindsight": True}, {"hindsight": False}, {"hindsight": True, "lr": 3e-4})
    assert [resolve(tfrl.SACConfig(**fields)).lr for fields in given] == [1e-3, 7e-4, 3e-4]


def test_a_share_without_hindsight_warns():
    with pytest.warns(UserWarning, match="hindsight_share has no effect"):
        tfrl.DQNConfig(hindsight_share=0.5).validate()


@pytest.mark.slow
def test_flipping_bits_is_learned_with_hindsight_alone():
    settings = {"env_config": {"bits": 8}, "seed": 0, "model": {"fcnet_hiddens": [64]}, "lr": 3e-3, "gamma": 0.9}
    settings |= {"num_envs": 8, "target_network_update_freq": 200, "exploration_config": {"epsilon_timesteps": 2000}}
    settings |= {"rollout_fragment_length": 16}
    returns = [
        tfrl.DQN("tfrl/BitFlipping-v0", hindsight=is_on, **settings)
        .learn(6000, progress=False)
        .evaluate(50)
        .mean_return
        for is_on in (True, False)
    ]
    assert returns[0] > -3.6 and returns[1] < -6  # Perfect play averages -3.


def sparse(achieved_goal, desired_goal):
    return -1.0 * (achieved_goal != desired_goal).any(-1)


def drawn(env, steps=20, **settings):
    settings |= {"learning_starts": 10**6, "min_sample_timesteps_per_reporting": 0, "rollout_fragment_length": steps}
    with tfrl.DQN(env, hindsight=True, model=TINY, seed=0, compile="eager", **settings) as dqn:
        return dqn.learn(steps, progress=False).replay.sample(200), dqn


@pytest.mark.parametrize(
    "reward",
    [
        lambda achieved, desired, info: -float(np.linalg.norm(achieved - desired) > 0) - info.get("cost", 0),
        lambda achieved, desired, info: sparse(achieved, desired) - 0.5 * ("cost" in info),
    ],
)
def test_a_function_that_only_seems_to_take_batches_is_called_row_by_row(reward):
    rows, _ = drawn(type("Own", (Trail,), {"compute_reward": staticmethod(reward), "info": lambda _: {"cost": 0.5}}))
    assert (
        rows["rewards"].tolist()
        == (sparse(*map(rows["new_obs"].get, ("achieved_goal", "desired_goal"))) - 0.5).tolist()
    )


def test_drawing_does_not_move_the_environments_goal():
    class Restless(Trail):
        def compute_terminated(self, achieved_goal, desired_goal, info):
            self.reached_at += 1
            return super().compute_terminated(achieved_goal, desired_goal, info)

    assert drawn(Restless)[1].env_runner_group.call_envs("reached_at") == [99]


def test_n_steps_are_refused_where_a_goal_ends_an_episode_unannounced():
    silent = type("Silent", (Trail,), {"compute_terminated": None})
    drawn(functools.partial(silent, end="terminated"), n_step=3)  # A fall owes nothing to the goal.
    with pytest.raises(tfrl.ConfigError, match="no compute_terminated.*n_step=1"):
        drawn(functools.partial(silent, reached_at=3), n_step=3)


def flat_cost(self, goal, *_):
    return 0 * goal[..., 1] - 1


@pytest.mark.parametrize(
    ("method", "message"),
    [
        ({"compute_terminated": lambda self, goal, *_: goal[..., 1] == 2}, "did not end its episode"),
        ({"compute_reward": flat_cost, "compute_terminated": None}, "the same for every goal"),
    ],
)
def test_goal_functions_that_do_not_follow_the_goal_are_refused(method, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        drawn(type("Own", (Trail,), method), 1000 if "compute_reward" in method else 20)


def test_a_flat_cost_is_enough_where_a_goal_ends_the_episode():
    rows = drawn(type("Own", (Trail,), {"compute_reward": flat_cost}), 1000)[0]
    is_reached = (rows["new_obs"]["achieved_goal"] == rows["new_obs"]["desired_goal"]).all(1)
    assert is_reached.any() and rows["terminateds"].tolist() == is_reached.tolist()
