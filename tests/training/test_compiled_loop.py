"""The off-policy loop in one compiled call does what the ordinary loop does."""

import numpy as np
import psutil
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import TINY, TINY_LSTM, assert_identical, box, differ, transitions

import tfrl
from tfrl import nests
from tfrl.callbacks import Callback
from tfrl.data.returns import n_step_rows
from tfrl.graph import seeds
from tfrl.replay.adders import NStepAdder
from tfrl.runners.device_replay import DeviceReplay
from tfrl.training.compiled_loop import CompiledTrainer

SMALL = {"model": TINY, "seed": 0, "compile": "graph", "num_envs": 2, "rollout_fragment_length": 3, "n_step": 3}
SMALL |= {"train_batch_size": 4, "training_intensity": 1.5, "learning_starts": 10, "replay_capacity": 50}
SMALL |= {"min_sample_timesteps_per_reporting": 40}


class Corridor(tfrl.envs.TensorEnv):
    """Episodes end by chance or by time. After 10 steps, observations and rewards are multiplied by `factors`."""

    max_episode_steps = 5

    def __init__(self, is_discrete=True, factors=(1.0, 1.0)):
        parts = {"x": box(2, low=-9, high=9, dtype=np.float64), "place": spaces.Discrete(6)}
        self.observation_space = spaces.Dict(parts | ({"action_mask": spaces.MultiBinary(3)} if is_discrete else {}))
        self.action_space, self.factors = spaces.Discrete(3) if is_discrete else box(1), factors

    def observe(self, place, seed, factor=1.0):
        obs = {"x": tf.cast(factor * tf.random.stateless_normal([place.shape[0], 2], seed, alg="philox"), tf.float64)}
        obs |= {"place": place, "action_mask": tf.one_hot(place % 3, 3, 0, 1)}
        return {name: tf.cast(obs[name], space.dtype) for name, space in self.observation_space.items()}

    def reset(self, num_envs, seed):
        return tf.zeros([num_envs], tf.int32), self.observe(tf.zeros([num_envs], tf.int32), seed)

    def step(self, place, actions, seed):
        of_obs, of_rewards = (tf.where(seed[1] > 10, each, 1.0) for each in self.factors)
        luck = tf.random.stateless_uniform([place.shape[0]], seed, alg="philox")
        rewards = 100 * of_rewards * (luck + tf.cast(tf.reshape(actions, [-1]), tf.float32))
        return place + 1, self.observe(place + 1, seed, of_obs), rewards, luck < 0.2


class Drawn(tfrl.OffPolicyTrainer):
    """Whose ordinary steps learn from the rows that compiled ones would draw."""

    def build_replay(self):
        updates = self.policy.parts.learner.num_updates

        class Same(DeviceReplay):
            def sample(self, num_rows, beta=0.0):
                draws = [self.draw(4, tf.constant(self.position), updates + each) for each in range(num_rows // 4)]
                return nests.map_leaves(lambda *leaves: np.concatenate(leaves), *draws)

        seed = seeds.derive(self.config.seed, 4)
        return Same(self.config.replay_capacity, seed, self.policy.parts.device.scope)


class DrawnAndCompiled(Drawn, CompiledTrainer):
    pass


def with_trainer(name, trainer_class):
    return type(f"Other{name}", (getattr(tfrl, name),), {"trainer_class": trainer_class})


def assert_close(first, second):
    for (path, mine), theirs in zip(
        nests.with_paths(dict(first)), nests.flatten({key: second[key] for key in first}), strict=True
    ):
        np.testing.assert_allclose(mine, theirs, rtol=2e-3, atol=2e-4, err_msg=str(path))


@pytest.mark.parametrize("n", [1, 2, 4])
def test_n_step_rows_are_those_of_the_adder(n):
    rng, adder = np.random.default_rng(n), NStepAdder(n, 0.9)
    steps = {name: rng.random((9, 5)) < 0.15 for name in ("terminateds", "truncateds")}
    steps |= {"rewards": rng.normal(size=(9, 5)).astype("f"), "new_obs": {"x": rng.normal(size=(9, 5, 2))}}
    live = np.arange(9)[:, None] >= rng.integers(3, size=5)
    rows, is_whole = n_step_rows(nests.map_leaves(tf.constant, steps), tf.constant(live), n, 0.9)
    assert_identical(
        nests.map_leaves(lambda leaf: leaf.numpy()[is_whole], rows), adder.push(steps | {"loss_mask": live})
    )
    assert_identical(adder.padded_tail(nests.map_leaves(lambda leaf: leaf[:1], steps))[1], (live & ~is_whole)[10 - n :])


def test_a_device_replay_holds_and_saves_what_a_buffer_does():
    space = spaces.Dict(
        a=box(2, dtype=np.float64), b=box(1, low=0, high=2**62, dtype=np.int64), c=spaces.MultiBinary(2)
    )
    host, device = tfrl.ReplayBuffer(7, seed=0), DeviceReplay(7, 0, lambda: tf.device("CPU"))
    for seed, count in enumerate((3, 9, 2)):
        for replay in (host, device):
            replay.add(transitions(space, box(1), count, seed))
    rows, is_kept = transitions(space, box(1), 12, 9), np.arange(12) % 4 > 0
    host.add(nests.map_leaves(lambda leaf: leaf[is_kept], rows))
    assert device.count(int(device.store(rows, tf.constant(is_kept), tf.constant(device.position)))) == 9
    assert_identical(device.get_state(), host.get_state())
    assert_identical(device.sample(5), host.sample(5))
    drawn = nests.map_leaves(np.asarray, device.draw(7000, tf.constant(device.position), 3))
    np.testing.assert_allclose(np.bincount(drawn["row_ids"] - 16) / 7000, 1 / 7, atol=0.015)
    assert_identical(drawn["obs"], host.rows(drawn["row_ids"] - 16)["obs"])
    (smaller := DeviceReplay(4, 0, lambda: tf.device("CPU"))).set_state(host.get_state())
    assert_identical(smaller.rows(), host.rows(slice(3, None)))


@pytest.mark.medium
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("DQN", {"target_network_update_freq": 16, "clip_rewards": 150.0}),
        (
            "DQN",
            {"n_step": 5, "learning_starts": 0, "num_envs": 1, "rollout_fragment_length": 1, "training_intensity": 4},
        ),
        ("TD3", {"n_step": 1, "normalize_rewards": True, "exploration_config": {"random_timesteps": 12}}),
        pytest.param("DDPG", {"exploration_config": {"type": "RE3", "embeds_dim": 4}}, marks=pytest.mark.slow),
        pytest.param("SAC", {"cut_last_sample": True}, marks=pytest.mark.slow),
        pytest.param("FlashSAC", {}, marks=pytest.mark.slow),
    ],
)
def test_given_the_same_rows_it_makes_the_same_updates(name, settings):
    kinds = with_trainer(name, DrawnAndCompiled), with_trainer(name, Drawn)
    runs = [kind(Corridor(name == "DQN"), **SMALL | settings) for kind in kinds]
    first = runs[0].policy.get_weights()
    for run in runs:
        run.learn(50, progress=False)
    compiled, plain = (run.train() for run in runs)
    assert "sample_and_learn" in compiled["timers"] and "sample_and_learn" not in plain["timers"]
    assert differ(first, runs[0].policy.get_weights())
    assert_close(*(run.policy.get_state() for run in runs))
    assert_close(*(run.replay.rows() for run in runs))
    for key in ("learners", "env_runners", "replay"):
        assert compiled[key].keys() == plain[key].keys()
        # Some statistics are read once for each run of updates, and a run's weight differs where one is absent.
        assert compiled[key] == pytest.approx(plain[key], rel=0.2 if key == "learners" else 1e-4, abs=1e-3)


@pytest.mark.slow
def test_an_iteration_is_one_call_under_xla_and_checkpoints_pass_both_ways(tmp_path, monkeypatch):
    dqn = tfrl.DQN("tfrl/CartPole-v1", **SMALL | {"compile": "xla"}).learn(400, progress=False)
    calls, run = [], dqn.policy.parts.compiler.run
    monkeypatch.setattr(
        dqn.policy.parts.compiler, "run", lambda key, *args, **more: calls.append(key) or run(key, *args, **more)
    )
    assert dqn.train()["env_runners"]["num_env_steps_sampled"] == 42
    assert [key[0] for key in calls if key != "commit"] == ["loop"]
    dqn.save(tmp_path / "compiled")
    plain = tfrl.load(tmp_path / "compiled", "CartPole-v1", compile="graph", keep_replay=True)
    assert type(plain.replay) is tfrl.ReplayBuffer
    assert_identical(plain.policy.get_state(), dqn.policy.get_state())
    plain.learn(12, progress=False).save(tmp_path / "plain")
    again = tfrl.load(tmp_path / "plain", "tfrl/CartPole-v1", keep_replay=True)
    assert again.replay.num_added == again.env_steps == dqn.env_steps + 12
    assert_identical(again.replay.rows(slice(-20, -10)), tfrl.load(tmp_path / "plain").replay.rows(slice(-20, -10)))
    assert "sample_and_learn" in again.train()["timers"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("factors", "message"),
    [((np.nan, 1.0), "observation"), ((1e30, 1.0), "too large"), ((1.0, np.inf), "reward"), ((1.0, 1e20), "too large")],
)
def test_a_bad_fragment_is_named_and_leaves_nothing_behind(factors, message):
    dqn = tfrl.DQN(Corridor(factors=factors), **SMALL)
    with pytest.raises(tfrl.DataError, match=message):
        dqn.train()
    sound = tfrl.DQN(Corridor(), **SMALL).learn(18, progress=False)
    assert dqn.env_steps == 18
    assert_identical(dqn.policy.get_state(), sound.policy.get_state())
    assert_identical(dqn.replay.rows(), sound.replay.rows())


@pytest.mark.parametrize(
    "settings", [{"prioritized_replay": True}, {"model": TINY_LSTM}, {"compile": "eager"}, {"replay_capacity": 10**7}]
)
def test_what_it_cannot_take_gets_an_ordinary_replay(settings):
    assert not isinstance(tfrl.DQN(Corridor(), **SMALL | settings).replay, DeviceReplay)


@pytest.mark.medium
@pytest.mark.slow
def test_a_device_replay_takes_its_memory_as_it_fills():
    def grown_by(capacity):
        before = psutil.Process().memory_info().rss
        dqn = tfrl.DQN("tfrl/CartPole-v1", **SMALL | {"compile": "auto", "replay_capacity": capacity})
        dqn.train()
        return dqn.replay, psutil.Process().memory_info().rss - before

    grown_by(50)  # The compiler takes its own memory once.
    replay, growth = grown_by(8_000_000)
    assert isinstance(replay, DeviceReplay) and growth < replay._table.nbytes / 2


def test_callbacks_and_a_training_step_of_a_users_still_see_each_sample():
    seen = []

    class Episodes(Callback):
        def on_episode_end(self, algorithm, episode):
            seen.append(algorithm.env_steps)

    class Samples(Callback):
        def on_sample(self, algorithm, fragment):
            seen.append(algorithm.env_steps)

    dqn = tfrl.DQN(Corridor(), **SMALL | {"rollout_fragment_length": 5})  # An episode ends in each fragment.
    dqn.learn(30, callbacks=Episodes(), progress=False).learn(30, callbacks=Samples(), progress=False)
    dqn.training_step = lambda: dqn.trainer.step() or seen.append(dqn.env_steps)
    dqn.learn(30, progress=False)
    assert sorted(set(seen)) == list(range(10, 100, 10))
    assert len(dqn.replay) == 50 and 90 - 4 <= dqn.replay.num_added <= 90
