"""Environments of dm_env and TF-Agents: what they become, and that they work wherever an environment does."""

import collections
import os
import pickle
import subprocess
import sys
import types

import dm_env
import gymnasium
import numpy as np
import pytest
import tensorflow as tf
import tree
from dm_env import specs
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import check_env
from ray_support import runner_pids
from time_step_envs import FLOAT, INT, BoundedSpec, Corridor, Scripted, Shelf, Spec, Wrapper

import tfrl
from tfrl.envs import TimeStepEnv
from tfrl.envs.classic_control import CartPole
from tfrl.envs.making import TensorEnvs, fixed_num_envs, make_envs
from tfrl.spaces.masks import has_mask

Pair = collections.namedtuple("Pair", "right left")
FLAGS = specs.BoundedArray((3,), np.float32, 0, 1)
NUMBER = specs.Array((), float)
SMALL = {"compile": "graph", "model": {"fcnet_hiddens": [16]}, "seed": 0}


@pytest.mark.parametrize(
    ("spec", "as_observation", "as_action"),
    [
        (specs.DiscreteArray(500), Discrete(500), None),
        (specs.BoundedArray((), np.int8, -100, -98), Discrete(3, start=-100), None),
        (specs.BoundedArray((), np.int8, -128, 127), Box(-128, 127, (), np.int8), Discrete(256, start=-128)),
        (specs.BoundedArray((1,), np.int32, 2, 5), Box(2, 5, (1,), np.int32), Discrete(4, start=2)),
        (
            specs.BoundedArray((2, 2), np.int16, [-1, 2], 4),
            Box(np.array([[-1, 2]] * 2), 4, (2, 2), np.int16),
            MultiDiscrete([[6, 3]] * 2, start=[[-1, 2]] * 2),
        ),
        (specs.BoundedArray((), np.float64, -2, 3), Box(-2, 3, (), np.float64), None),
        (specs.BoundedArray((2, 2), np.float32, [[0], [1]], 2), Box(np.float32([[0, 0], [1, 1]]), 2), None),
        (specs.Array((2,), np.float32), Box(-np.inf, np.inf, (2,)), None),
        (specs.BoundedArray((2,), np.float32, 0, np.finfo(np.float32).max), Box(0, np.inf, (2,)), None),
        (specs.Array((), bool), Discrete(2), None),
        (specs.Array((4,), bool), MultiBinary(4), None),
        (specs.Array((5, 5, 2), bool), Box(0, 1, (5, 5, 2), np.uint8), MultiBinary((5, 5, 2))),
    ],
    ids=str,
)
def test_a_spec_becomes_a_space_and_its_actions_fit_the_spec(spec, as_observation, as_action):
    inner = Scripted(spec, spec, np.full(spec.shape, getattr(spec, "minimum", 0), spec.dtype))
    env = TimeStepEnv(inner)
    assert env.observation_space == as_observation
    assert env.action_space == (as_observation if as_action is None else as_action)
    assert env.reset(seed=0)[0] in env.observation_space
    env.action_space.seed(0)
    for action in [env.action_space.sample() for _ in range(20)]:
        env.step(action)
        np.testing.assert_array_equal(spec.validate(inner.actions[-1]).ravel(), np.ravel(action))


def nested():
    spec = collections.OrderedDict(
        z=Pair(specs.DiscreteArray(2), specs.BoundedArray((), np.float32, 5, 6)),
        a=[specs.BoundedArray((2,), np.int8, 1, 2), (specs.Array((), bool),)],
    )
    return Scripted(spec, spec, {"a": [[1, 2], (True,)], "z": Pair(1, 5.5)})


def test_nests_keep_their_structure_both_ways():
    env = TimeStepEnv(inner := nested())
    assert env.action_space == Dict(
        z=Dict(right=Discrete(2), left=Box(5, 6, ())),
        a=Tuple([MultiDiscrete([2, 2], start=[1, 1]), Tuple([Discrete(2)])]),
    )
    obs = env.reset()[0]
    assert obs in env.observation_space and (obs["z"], obs["a"][1]) == ({"right": 1, "left": 5.5}, (1,))
    env.step(obs)
    tree.assert_same_structure(inner.action_spec(), inner.actions[0], check_types=True)
    assert inner.actions[0]["z"] == Pair(right=1, left=5.5) and type(inner.actions[0]["a"]) is list


@pytest.mark.parametrize(("discount", "flags"), [(0.0, (True, False)), (1.0, (False, True)), (0.5, (False, True))])
def test_the_last_discount_tells_a_termination_from_a_truncation(discount, flags):
    env = TimeStepEnv(Corridor(2, discount))
    env.reset()
    assert [env.step(3)[2:4] for _ in range(2)] == [(False, False), flags]


def test_observations_outlive_the_buffer_that_the_environment_reuses():
    env = TimeStepEnv(Corridor())
    seen = [env.reset()[0], env.step(3)[0], env.step(3)[0]]
    assert [obs[0] for obs in seen] == [0, 1, 2]


def test_gymnasium_accepts_it_and_it_can_be_pickled():
    env = pickle.loads(pickle.dumps(TimeStepEnv(Corridor())))
    check_env(env, skip_render_check=True)
    assert env.length == 3


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"discount": 0.9}, "multiply gamma by 0.9.*ignore_discount=True"),
        ({"discount": 0.0}, "end the episode there"),
        ({"discount": None, "step_type": dm_env.StepType.LAST}, "one discount from 0 to 1"),
        ({"discount": np.nan, "step_type": dm_env.StepType.LAST}, "one discount from 0 to 1"),
        ({"discount": np.ones(2)}, "one discount from 0 to 1"),
        ({"reward": None}, "needs a reward"),
        ({"reward": {"profit": 1.0, "risk": 2.0}}, "must be one number.*constraints"),
        ({"reward": np.ones(2), "step_type": np.ones(2)}, "must be one number"),
        ({"step_type": dm_env.StepType.FIRST, "reward": None}, "began a new episode"),
        ({"step_type": 7}, "must return one TimeStep"),
    ],
)
def test_a_step_that_would_be_learned_wrongly_is_refused(fields, cause):
    env = TimeStepEnv(Scripted(**fields))
    env.reset()
    with pytest.raises(tfrl.DataError, match=cause):
        env.step(0)


def test_a_discount_can_be_left_to_gamma():
    env = TimeStepEnv(Scripted(discount=0.9), ignore_discount=True)
    env.reset()
    assert env.step(0)[1:4] == (1.0, False, False)


@pytest.mark.parametrize(
    ("env", "error", "cause"),
    [
        (Scripted({"name": specs.StringArray(())}), tfrl.UnsupportedSpaceError, r"observation\['name'\].*numbers"),
        (Scripted(None, specs.Array((), np.int8)), tfrl.UnsupportedSpaceError, "a minimum and a maximum"),
        (Scripted(None, BoundedSpec((), INT, 0, 2**31 - 1)), tfrl.UnsupportedSpaceError, "use floats"),
        (Scripted(None, tf.TensorSpec((), tf.int32)), tfrl.ConfigError, "TFPyEnvironment.*TensorEnv"),
        (Shelf(batch_size=4), tfrl.ConfigError, "num_envs=4"),
        (Shelf("mask"), tfrl.ConfigError, "action_mask='mask'"),
        (Scripted((NUMBER, Spec((3,), INT))), tfrl.ConfigError, "action_mask=1"),
        (Scripted({"legal_moves": FLAGS, "valid_moves": FLAGS}), tfrl.ConfigError, "looks like an action mask"),
    ],
)
def test_an_environment_that_cannot_be_honoured_is_refused(env, error, cause):
    with pytest.raises(error, match=cause):
        make_envs(tfrl.Config(env=env), 1, False)


@pytest.mark.parametrize(
    ("spec", "observation", "key", "rest"),
    [
        ({"x": NUMBER, "legal_actions": FLAGS}, {"x": 7, "legal_actions": [0, 1, 1]}, None, {"x": 7}),
        ({"x": NUMBER, "ok": FLAGS}, {"x": 7, "ok": [0, 1, 1]}, "ok", {"x": 7}),
        ({"x": NUMBER, "action_mask": FLAGS}, {"x": 7, "action_mask": [0, 1, 1]}, None, {"x": 7}),
        (Pair(FLAGS, NUMBER), Pair([0, 1, 1], 7), "right", {"left": 7}),
        ((FLAGS, NUMBER), ([0, 1, 1], 7), 0, {"observation": 7}),
        ([NUMBER, FLAGS, NUMBER], [7, [0, 1, 1], 8], 1, {"observation": (7, 8)}),
    ],
)
def test_a_mask_gets_the_name_that_policies_obey(spec, observation, key, rest):
    env = TimeStepEnv(Scripted(spec, None, observation), action_mask=key)
    assert (obs := env.reset()[0]) in env.observation_space
    assert obs.pop("action_mask").tolist() == [0, 1, 1] and obs == rest


def test_what_is_no_mask_stays_as_it_is_and_a_wrong_mask_is_refused():
    assert "mask" in TimeStepEnv(Shelf("mask"), action_mask=False).reset()[0]
    assert isinstance(TimeStepEnv(Scripted((NUMBER, specs.Array((3,), float)))).observation_space, Tuple)
    for key, cause in (("maks", "Did you mean 'mask'"), ("left", "each of the 3"), (True, "no such part")):
        with pytest.raises(tfrl.ConfigError, match=cause):
            TimeStepEnv(Shelf("mask"), action_mask=key)
    listed = Scripted({"x": NUMBER, "legal_moves": Spec((3,), INT)}, None, {"x": 0, "legal_moves": [0, 2, -1]})
    with pytest.raises(tfrl.DataError, match="action_mask=False"):
        TimeStepEnv(listed).reset()


@pytest.mark.parametrize(
    ("spec", "advice"),
    [
        ({"x": NUMBER, "constraint": FLAGS}, "action_mask='constraint'"),
        ({"x": NUMBER, "can_play": specs.Array((3,), bool)}, "action_mask='can_play'"),
        ({"x": NUMBER, "open": Spec((3,), INT)}, "action_mask='open'"),
        ({"state": {"x": NUMBER, "ok": FLAGS}}, "move it to the top"),
        ((NUMBER, {"action_mask": Spec((3,), FLOAT)}), "move it to the top"),
    ],
)
def test_a_mask_under_any_name_and_at_any_depth_is_refused_until_it_is_explained(spec, advice):
    with pytest.raises(tfrl.ConfigError, match=f"{advice}.*action_mask=False"):
        TimeStepEnv(Scripted(spec))
    assert "action_mask" not in TimeStepEnv(Scripted(spec), action_mask=False).observation_space.spaces


@pytest.mark.parametrize(
    "spec",
    [
        FLAGS,
        {"cell": FLAGS},
        {"x": NUMBER, "cell": specs.Array((4,), bool)},
        {"x": NUMBER, "stock": BoundedSpec((3,), INT, 0, 9), "position": Spec((3,), FLOAT)},
        {"global": FLAGS, "per_arm": BoundedSpec((3, 1), FLOAT, 0, 1)},
    ],
)
def test_what_cannot_be_a_mask_is_taken_as_it_is(spec):
    assert not has_mask(TimeStepEnv(Scripted(spec)).observation_space)


def test_an_episode_does_not_start_with_the_info_of_the_last():
    env = TimeStepEnv(Shelf())
    env.reset()
    assert [env.step(1)[-1] for _ in range(2)] == [{"sold": 1}] * 2 and env.reset()[1] == {}


def test_a_mask_in_the_info_is_refused_since_the_first_action_would_have_none():
    inner = Scripted()
    inner.get_info = lambda: {"action_mask": np.array([1, 0, 0])}
    assert "action_mask" in TimeStepEnv(inner, action_mask=False).step(0)[-1]
    with pytest.raises(tfrl.DataError, match="Move the mask into the observation"):
        TimeStepEnv(inner).step(0)


def test_a_tensor_environment_may_keep_its_specs():
    class Ported(CartPole):
        observation_spec = action_spec = staticmethod(lambda: tf.TensorSpec((), tf.int32))

    for env in (Ported, Ported()):
        assert fixed_num_envs(env) is None and isinstance(make_envs(tfrl.Config(env=env), 4, False), TensorEnvs)


def test_arms_with_features_become_items_and_their_count_a_mask():
    spec = {"global": Spec((1,), FLOAT), "per_arm": Spec((3, 2), FLOAT), "num_actions": BoundedSpec((), INT, 1, 3)}
    inner = Scripted(spec, None, {"global": [1], "per_arm": np.eye(3, 2), "num_actions": 2}, discount=0, step_type=2)
    obs = TimeStepEnv(inner).reset()[0]
    assert sorted(obs) == ["action_mask", "global", "item"] and obs["action_mask"].tolist() == [1, 1, 0]
    with tfrl.LinTS(inner, seed=0) as bandit:
        bandit.learn(30, progress=False)
    assert set(inner.actions) == {0, 1}


@pytest.mark.parametrize("batch_size", [None, 1])
def test_info_seed_and_render_reach_the_environment(batch_size):
    env = TimeStepEnv(Shelf(batch_size=batch_size))
    assert env.reset(seed=2**32 + 5)[1] == {} and env.seeded == 5
    obs, *rest = env.step(1)
    assert obs in env.observation_space and rest == [1.0, False, False, {"sold": 1.0}]
    assert np.shape(rest[-1]["sold"]) == () and env.render().shape == (8, 8, 3)


def test_an_environment_that_cannot_be_seeded_says_so_once():
    env = TimeStepEnv(Wrapper(Shelf()))
    with pytest.warns(UserWarning, match="no seed method") as caught:
        assert [env.reset(seed=seed)[1] for seed in (0, 1)] == [{}, {}]
    assert len(caught) == 1
    with pytest.raises(NotImplementedError):
        env.render()


def test_the_task_of_dm_control_is_seeded():
    inner = Scripted()
    inner.seed, inner.task = None, types.SimpleNamespace(random=np.random.RandomState())
    TimeStepEnv(inner).reset(seed=3)
    assert inner.task.random.rand() == np.random.RandomState(3).rand()


@pytest.mark.filterwarnings("ignore:.*no seed method")
def test_attributes_are_read_and_set_beneath_all_wrappers():
    envs = make_envs(tfrl.Config(env=lambda: gymnasium.wrappers.TimeLimit(TimeStepEnv(Wrapper(Shelf())), 5)), 2, False)
    envs.call("set_wrapper_attr", "price", 4.0)
    envs.reset(0)
    assert envs.call("price") == list(envs.step(np.array([1, 1])).rewards) == [4.0, 4.0]


def test_only_what_tfrl_made_is_closed_and_one_object_is_not_stepped_twice():
    own, made = Corridor(), []
    make_envs(tfrl.Config(env=own), 1, False).close()
    make_envs(tfrl.Config(env=lambda: made.append(Corridor()) or made[-1]), 2, False).close()
    assert [env.is_closed for env in (own, *made)] == [False, True, True]
    with pytest.raises(tfrl.ConfigError, match="same object twice"):
        make_envs(tfrl.Config(env=lambda: own), 2, False)


@pytest.mark.medium
def test_subprocesses_play_the_same_seeded_episodes_as_this_process():
    def play(subprocesses):
        envs = make_envs(tfrl.Config(env="time_step_envs:Corridor", env_config={"last_discount": 1}), 2, subprocesses)
        envs.reset(0)
        steps = [envs.step(np.array([3, 4])) for _ in range(12)]
        envs.close()
        return np.array([[*step.new_obs.T, step.rewards, step.truncateds] for step in steps])

    np.testing.assert_array_equal(played := play(False), play(True))
    assert played[:, 3].sum() == 8 and (played[:, 1, 0] != played[:, 1, 1]).any()


@pytest.mark.medium
def test_neither_package_is_imported():
    script = "import sys, tfrl.envs.making; assert not {'dm_env', 'tf_agents', 'tensorflow'} & set(sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0


@pytest.mark.medium
def test_ppo_learns_resumes_and_exports(tmp_path):
    with tfrl.PPO(Corridor, num_envs=4, rollout_fragment_length=32, lr=0.01, **SMALL) as ppo:
        assert ppo.learn(1500, progress=False).evaluate().mean_return == 3
        ppo.save(tmp_path / "checkpoint")
        ppo.export(tmp_path / "model")
    serve = tf.saved_model.load(tmp_path / "model").signatures["serving_default"]
    assert serve(obs=tf.constant([[0.0, 0], [0, 1]]))["actions"].numpy().tolist() == [3, 4]
    with tfrl.load(tmp_path / "checkpoint", env=Corridor(5)) as resumed:
        assert (resumed.config.num_envs, resumed.evaluate(2).lengths) == (1, [5, 5])


@pytest.mark.slow
def test_ppo_learns_and_resumes_on_a_ray_runner(tmp_path):
    settings = {"num_env_runners": 1, "num_envs": 4, "rollout_fragment_length": 32, "lr": 0.01, **SMALL}
    with tfrl.PPO(Corridor, env_config={"length": 5}, **settings) as ppo:
        assert ppo.learn(1500, progress=False).evaluate().mean_return == 5
        ppo.save(tmp_path / "checkpoint")
        with tfrl.load(tmp_path / "checkpoint", env=Corridor) as resumed:  # It shares the Ray that is running.
            assert runner_pids(resumed) not in ([], [os.getpid()])
            played = resumed.train()["env_runners"]
            assert resumed.env_steps > ppo.env_steps
    assert played["episode_len_mean"] == 5 and played["episode_return_mean"] > 3.5  # Chance earns 2.5.


@pytest.mark.medium
def test_dqn_obeys_the_mask_of_an_object_and_sees_its_info():
    with tfrl.DQN(Shelf(batch_size=1), learning_starts=32, lr=0.01, constraints={"sold": 2.0}, **SMALL) as dqn:
        played = dqn.learn(300, progress=False).evaluate(2)
    assert (played.mean_return, played.info_means) == (2, {"sold": 1})


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "make"),
    [
        ("PPO", nested),
        ("SAC", lambda: Scripted(specs.Array((), np.int32), specs.BoundedArray((), np.float64, 5, 6), 3)),
    ],
)
def test_a_policys_actions_fit_odd_specs(name, make):
    sizes = {"learning_starts": 8, "train_batch_size": 4} if name == "SAC" else {"num_epochs": 1}
    with getattr(tfrl, name)(env := make(), rollout_fragment_length=8, **sizes, **SMALL) as algorithm:
        algorithm.learn(24, progress=False)
    assert len(env.actions) == 24
    for action in env.actions:
        tree.map_structure(lambda spec, value: spec.validate(value), env.action_spec(), action)


@pytest.mark.medium
def test_a_recording_keeps_truncations_and_final_observations():
    rows = tfrl.Dataset.record(None, lambda: Corridor(3, 1.0), 6, seed=0).transitions()
    assert rows["new_obs"][:, 0].tolist() == [1, 2, 3] * 2 and set(rows["actions"]) <= {3, 4}
    assert rows["truncateds"].tolist() == [False, False, True] * 2 and not rows["terminateds"].any()
