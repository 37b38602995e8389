"""DQN, DDPG, TD3 and SAC around their losses: delays, targets, replay ratios, inputs and refusals."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import RAW, TINY, AnySpaces, Counter, assert_identical, box, differ, transitions

import tfrl

pytestmark = pytest.mark.slow

SMALL = {"model": TINY, "seed": 0, "replay_capacity": 200, "min_sample_timesteps_per_reporting": 0}


def values(*groups):
    return [variable.numpy() for group in groups for variable in group]


@pytest.mark.parametrize("compile", ["eager", "auto"])
def test_td3_moves_its_actor_and_targets_on_every_second_update(compile):
    policy = tfrl.TD3Policy(box(3), box(1), {"model": TINY, "policy_delay": 2, "compile": compile, "seed": 0})
    model, batch = policy.model, transitions(box(3), box(1))
    groups = [model.critic_variables, model.actor_variables, policy.optimizers["actor"].variables]
    groups.append(policy.target_model.weights)
    moved = []
    for _ in range(10):
        before = [values(group) for group in groups]
        policy.learn_on_batch(batch)
        moved.append([differ(values(group), old) for group, old in zip(groups, before, strict=True)])
    assert moved == [[True, False, False, False], [True, True, True, True]] * 5
    assert [int(policy.optimizers[name].iterations) for name in ("critic", "actor")] == [10, 5]


def test_a_run_of_updates_equals_those_updates_one_by_one():
    config = RAW | {
        "model": TINY,
        "compile": "graph",
        "seed": 0,
    }  # A bare policy takes statistics from its first batch.
    together, apart = (tfrl.TD3Policy(box(3), box(1), config) for _ in range(2))
    batch = tfrl.SampleBatch(transitions(box(3), box(1), 12))
    errors = together.learn_on_batch(batch, minibatch_size=4, shuffle=False)["td_error"]
    parts = [apart.learn_on_batch(batch.rows(slice(start, start + 4)))["td_error"] for start in (0, 4, 8)]
    np.testing.assert_allclose(errors, np.concatenate(parts), atol=1e-5)
    for name, array in together.get_state().items():
        np.testing.assert_allclose(array, apart.get_state()[name], atol=1e-5, err_msg=name)


@pytest.mark.parametrize("name", ["TD3Policy", "SACPolicy"])
def test_asking_for_td_errors_changes_nothing(name):
    policy = getattr(tfrl, name)(box(3), box(1), {"model": TINY, "compile": "eager"})
    before = policy.get_state()
    assert policy.compute_td_error(transitions(box(3), box(1), 5)).shape == (5,)
    assert_identical(policy.get_state(), before)


@pytest.mark.parametrize(("target", "direction"), [(5.0, 1), (-50.0, -1)])
def test_the_temperature_moves_towards_the_target_entropy(target, direction):
    config = {"model": TINY, "compile": "eager", "target_entropy": target, "alpha_lr": 0.1, "seed": 0}
    policy, batch = tfrl.SACPolicy(box(3), box(1), config), transitions(box(3), box(1))
    first, second = (policy.learn_on_batch(batch)["learner_stats"]["alpha"] for _ in range(2))
    assert np.log(second / first) == pytest.approx(0.1 * direction, rel=0.01)


class Tally:
    """Learns nothing, and keeps the rows that it is given."""

    def setup(self):
        self.batches, self.calls = [], 0

    def learn_on_batch(self, batch, **settings):
        self.calls += 1
        return super().learn_on_batch(batch, **settings)

    def update(self, batch):
        self.batches.append(batch)
        return {}


TallyPolicy = tfrl.build_tf_policy(
    "TallyPolicy", make_model=lambda *_: keras.Sequential([keras.layers.Dense(2)]), mixins=[Tally]
)


@pytest.mark.parametrize(
    ("intensity", "num_envs", "fragment", "updates"),
    [(4, 1, 1, 60), (1, 1, 4, 15), (0.2, 2, 3, 3), (2.6, 3, 2, 39), (1 / 3, 1, 4, 5), (8, 1, 6, 120)],
)
def test_training_intensity_is_exact(intensity, num_envs, fragment, updates):
    sizes = {"num_envs": num_envs, "rollout_fragment_length": fragment, "train_batch_size": 4}
    dqn = tfrl.DQN(
        Counter, policy_class=TallyPolicy, training_intensity=intensity, learning_starts=12, compile="eager", **sizes
    )
    assert not dqn.learn(12, progress=False).policy.batches
    dqn.learn(60, progress=False)
    assert [len(batch["rewards"]) for batch in dqn.policy.batches] == [4] * updates
    assert dqn.policy.calls <= 60 // (num_envs * fragment)


def test_the_count_of_updates_is_reported():
    dqn = tfrl.DQN(Counter(), learning_starts=0, training_intensity=2, train_batch_size=4, compile="eager", **SMALL)
    dqn.learn(8, progress=False)
    assert dqn.metrics.peek(("learners", "num_updates_lifetime")) == 4


@pytest.mark.parametrize("mode", AutoresetMode)
def test_n_step_rows_stop_at_a_truncation_and_bootstrap_from_it(mode):
    env = SyncVectorEnv([lambda: Counter([2], rewards=[1, 2], end="truncated")], autoreset_mode=mode)
    dqn = tfrl.DQN(env, n_step=3, gamma=0.9, dueling=False, compile="eager", **SMALL, **RAW).learn(8, progress=False)
    rows = dqn.replay.rows()
    assert rows["obs"][:, 0].tolist() == [0, 1] * 4
    assert rows["new_obs"][:, 0].tolist() == [2] * 8
    for model, bias in ((dqn.policy.model, 0), (dqn.policy.target_model, 5)):
        model.set_weights([*map(np.zeros_like, model.get_weights()[:-1]), np.full(2, bias)])
    np.testing.assert_allclose(abs(dqn.policy.compute_td_error(rows)), [6.85, 6.5] * 4, atol=1e-5)


def test_the_target_network_moves_by_steps_sampled():
    settings = {"rollout_fragment_length": 2, "num_envs": 2, "learning_starts": 0, "train_batch_size": 8, "n_step": 1}
    dqn = tfrl.DQN(Counter, target_network_update_freq=12, training_intensity=4, compile="graph", **settings, **SMALL)
    equal = []
    for _ in range(6):
        dqn.train()
        equal.append(not differ(dqn.policy.target_model.get_weights(), dqn.policy.model.get_weights()))
    assert equal == [False, False, True] * 2


def test_prioritised_replay_takes_its_priorities_from_the_errors():
    settings = {"prioritized_replay": True, "prioritized_replay_alpha": 1.0, "prioritized_replay_beta": 1.0}
    policy_class = tfrl.DQNPolicy.with_updates(stats_fn=lambda _, batch: {"least": tf.reduce_min(batch["weights"])})
    env = Counter([4], rewards=[1, 1, 2, 4])
    dqn = tfrl.DQN(
        env, policy_class=policy_class, learning_starts=0, lr=0.0, gamma=0.0, train_batch_size=512,
        training_intensity=128, compile="eager", n_step=1, rollout_fragment_length=4, **settings, **SMALL, **RAW,
    )  # fmt: skip
    dqn.policy.model.set_weights([np.zeros_like(each) for each in dqn.policy.model.get_weights()])
    dqn.train()
    np.testing.assert_allclose(dqn.replay.probabilities(), [0.125, 0.125, 0.25, 0.5], atol=1e-5)
    assert dqn.train()["learners"]["least"] == pytest.approx(0.25, abs=1e-5)


IMAGE = box(8, 8, 2, low=0, high=255, dtype=np.uint8)


@pytest.mark.parametrize("name", ["DQN", "DDPG", "TD3", "SAC"])
@pytest.mark.parametrize("nested", [False, True], ids=["image", "nest"])
def test_images_and_nests(name, nested):
    parts = {"image": IMAGE, "more": spaces.Tuple([box(2, dtype=np.float64), spaces.Discrete(3, start=1)])}
    action_space = box(2, 1, low=10, high=20, dtype=np.float64)
    if name == "DQN":
        action_space, parts["action_mask"] = spaces.Discrete(3, start=-1), spaces.MultiBinary(3)
    algorithm = getattr(tfrl, name)(
        lambda: AnySpaces(spaces.Dict(parts) if nested else IMAGE, action_space),
        **SMALL | {"model": {"conv_filters": [[4, 3, 2]]} | (TINY if nested else {})},
        num_envs=2,
        rollout_fragment_length=4,
        n_step=2,
        learning_starts=0,
        train_batch_size=16,
        training_intensity=4,
        prioritized_replay=nested,
        normalize_observations=nested,
        normalize_rewards=nested,
        compile="auto" if (name, nested) in (("DQN", True), ("DDPG", False)) else "eager",
    )
    before = algorithm.policy.model.get_weights()
    assert algorithm.train()["learners"]["num_updates"] == 2
    assert all(differ(old, new) for old, new in zip(before, algorithm.policy.model.get_weights(), strict=True))
    stored = algorithm.replay.rows()["obs"]
    assert (stored["image"] if nested else stored).dtype == np.uint8


@pytest.mark.parametrize(
    ("name", "action_space", "settings", "error", "message"),
    [
        ("DQN", box(1), {}, tfrl.UnsupportedSpaceError, "SAC"),
        ("SAC", spaces.MultiDiscrete([2, 2]), {}, tfrl.UnsupportedSpaceError, "DQN"),
        ("TD3", box(1, low=-np.inf, high=np.inf), {}, tfrl.UnsupportedSpaceError, "bounds"),
        ("SAC", box(1, low=0, high=np.inf), {}, tfrl.UnsupportedSpaceError, "bounds"),
        ("DDPG", spaces.Discrete(2), {}, tfrl.UnsupportedSpaceError, "DQN"),
        ("DQN", spaces.Discrete(2), {"replay_capacity": 10**13}, tfrl.ConfigError, "GB|GiB|TB|TiB"),
    ],
)
def test_an_unsupported_combination_is_refused_when_built(name, action_space, settings, error, message):
    with pytest.raises(error, match=message):
        getattr(tfrl, name)(Counter(action_space=action_space), **settings)
