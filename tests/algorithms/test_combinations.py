"""Recurrence, masks, nests and normalisation, alone and together."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from probes import RAW, TINY, TINY_LSTM, AnySpaces, Counter, assert_identical, box, differ

import tfrl

pytestmark = pytest.mark.slow

NESTED_OBS = spaces.Dict(
    position=box(2, low=90, high=110),
    more=spaces.Tuple([spaces.Discrete(3, start=-1), spaces.Dict(bits=spaces.MultiBinary(2))]),
)
CHOICE = spaces.Discrete(3, start=-1)
NESTED_ACTIONS = spaces.Dict(
    a=CHOICE,
    b=spaces.Tuple([box(2, low=10, high=20), spaces.MultiDiscrete([2, 2], start=[5, -1])]),
    c=spaces.MultiBinary(2),
)


def env_maker(masked, nested_obs, nested_actions):
    observation_space = NESTED_OBS if nested_obs else box(2, low=90, high=110)
    if masked:
        mask = spaces.MultiBinary(9 if nested_actions else 3)
        observation_space = spaces.Dict(seen=observation_space, action_mask=mask)
    return lambda: AnySpaces(observation_space, NESTED_ACTIONS if nested_actions else CHOICE)


def assert_on_policy(ppo, batch):
    """The loss finds the probabilities and values that acting recorded, and reaches every variable."""
    gradients, result = ppo.policy.compute_gradients(batch)
    stats = result["learner_stats"]
    assert stats["clip_fraction"] == 0
    assert stats["vf_loss"] == pytest.approx(np.mean(batch["advantages"] ** 2), rel=1e-3)
    assert all(np.isfinite(each).all() and each.any() for each in gradients)


def sharpen(policy):
    """A new policy is nearly uniform, and would give the same probabilities whatever it was shown."""
    rng = np.random.default_rng(0)
    policy.model.set_weights([rng.normal(0, 0.4, each.shape) for each in policy.model.get_weights()])


# Half of all combinations, among which any four features take all their values.
FEATURES = [each for each in itertools.product([0, 1], repeat=5) if sum(each) % 2]


@pytest.mark.parametrize(("lstm", "masked", "nested_obs", "nested_actions", "normalize"), FEATURES)
def test_ppo_features_combine(lstm, masked, nested_obs, nested_actions, normalize):
    ppo = tfrl.PPO(
        env_maker(masked, nested_obs, nested_actions),
        model=(TINY_LSTM if lstm else TINY) | {"fcnet_activation": "softsign"},
        normalize_observations=bool(normalize),
        normalize_rewards=bool(normalize),
        num_envs=3,
        rollout_fragment_length=5,
        num_epochs=1,
        minibatch_size=8,
        clip_param=1e-4,
        kl_coeff=0.1,
        entropy_coeff=0.01,
        compile="eager",
        seed=0,
    )
    assert ppo.train()["learners"]["num_skipped_updates"] == 0
    sharpen(ppo.policy)
    assert_on_policy(ppo, ppo.env_runner_group.sample())


def test_everything_at_once_compiles_and_is_restored(tmp_path):
    make_env = env_maker(True, True, True)
    settings = {"normalize_observations": True, "normalize_rewards": True, "model": TINY_LSTM, "seed": 0}
    sizes = {"num_envs": 3, "rollout_fragment_length": 7, "num_epochs": 1, "minibatch_size": 8}
    ppo = tfrl.PPO(make_env, lr=0.0, clip_param=1e-4, **settings, **sizes)
    sharpen(ppo.policy)
    for _ in range(3):
        stats = ppo.train()["learners"]
        assert (stats["clip_fraction"], stats["count"]) == (0, 21)
        assert stats["grad_norm"] > 0
    ppo.save(tmp_path)
    assert_identical(tfrl.load_policy(tmp_path).get_state(), ppo.policy.get_state())


@pytest.mark.parametrize("mode", AutoresetMode)
def test_recurrent_state_restarts_with_each_episode(mode):
    env = SyncVectorEnv([env_maker(True, False, False)] * 2, autoreset_mode=mode)
    ppo = tfrl.PPO(env, model=TINY_LSTM, normalize_observations=True, clip_param=1e-4, compile="eager", seed=0)
    sharpen(ppo.policy)
    assert_on_policy(ppo, ppo.env_runner_group.sample(num_steps=24))
    counter = tfrl.PPO(SyncVectorEnv([Counter], autoreset_mode=mode), model=TINY_LSTM, compile="eager")
    sharpen(counter.policy)
    batch = tfrl.SampleBatch.concat([counter.env_runner_group.sample(num_steps=2) for _ in range(4)])
    for part in batch["state_in"]:
        assert part.any(1).tolist() == [False, True, True, False, True, True, False, True]
        assert_identical(part[:5], part[3:])


class OwnLSTM(tfrl.RLModule):
    """A recurrent model as a user would write it, on Keras's own layer."""

    def __init__(self):
        super().__init__()
        self.lstm = keras.layers.LSTM(4, return_sequences=True, return_state=True)
        self.logits, self.value = keras.layers.Dense(2), keras.layers.Dense(1)

    def get_initial_state(self):
        return [np.full(4, 0.5, np.float32), np.zeros(4, np.float32)]

    def forward_train(self, batch):
        features, *state = self.lstm(batch["obs"], initial_state=batch["state_in"])
        out = {"action_dist_inputs": self.logits(features), "vf_preds": self.value(features)[..., 0]}
        return out | {"state_out": state}

    def forward_exploration(self, batch):
        out = self.forward_train({"obs": batch["obs"][:, None], "state_in": batch["state_in"]})
        return out | {name: out[name][:, 0] for name in ("action_dist_inputs", "vf_preds")}


@pytest.mark.parametrize(
    ("own", "compile"), [(False, "eager"), (False, "xla"), (True, "eager"), (True, "auto")], ids=str
)
def test_the_first_ratio_is_one_on_every_step_of_episodes_of_7_and_3(own, compile):
    policy_class = tfrl.PPOPolicy.with_updates(make_model=lambda *_: OwnLSTM()) if own else tfrl.PPOPolicy
    model = {"max_seq_len": 4} if own else TINY_LSTM
    env = Counter([7, 3], end="truncated")
    ppo = tfrl.PPO(env, policy_class=policy_class, model=model, clip_param=1e-5, compile=compile, seed=0, **RAW)
    sharpen(ppo.policy)
    batch, before = ppo.env_runner_group.sample(num_steps=10), ppo.policy.model.get_weights()
    stats = ppo.policy.learn_on_batch(batch)["learner_stats"]
    assert (stats["clip_fraction"], stats["count"]) == (0, 10)
    assert stats["vf_loss"] == pytest.approx(np.mean(batch["advantages"] ** 2), rel=1e-4)
    assert all(differ(old, new) for old, new in zip(before, ppo.policy.model.get_weights(), strict=True))


def test_a_recurrent_loss_sees_padded_sequences_and_padding_does_not_move_it():
    seen = []
    policy_class = tfrl.PPOPolicy.with_updates(stats_fn=lambda policy, batch: seen.append(batch) or {})
    ppo = tfrl.PPO(Counter([7, 3]), policy_class=policy_class, model=TINY_LSTM, compile="eager", seed=0)
    sharpen(ppo.policy)
    expected = ppo.policy.compute_gradients(ppo.env_runner_group.sample(num_steps=10))
    sequences = tf.nest.map_structure(np.array, dict(seen[0]))
    mask = sequences["loss_mask"]
    assert mask.sum(1).tolist() == [4, 3, 3]
    assert sequences["obs"][mask][:, 0].tolist() == [*range(7), *range(3)]
    for name in ("obs", "advantages", "value_targets", "action_logp", "vf_preds"):
        sequences[name][~mask] = 77
    assert_identical(ppo.policy.compute_gradients(sequences), expected)


def test_a_truncated_recurrent_episode_bootstraps_with_its_own_memory():
    ppo = tfrl.PPO(Counter([2], end="truncated"), model=TINY_LSTM, gamma=0.5, compile="eager", seed=0, **RAW)
    sharpen(ppo.policy)
    state = ppo.policy.get_initial_state()
    for step in range(3):
        _, state, extra = ppo.policy.compute_single_action([step], state)
    targets = ppo.env_runner_group.sample(num_steps=4)["value_targets"]
    np.testing.assert_allclose(targets[1::2], 1 + 0.5 * extra["vf_preds"], atol=1e-5)


def test_recurrent_minibatches_hold_every_step_once():
    seen = []

    def spy(policy, batch):
        seen.extend(batch["rewards"].numpy()[batch["loss_mask"].numpy()])
        return {}

    policy_class = tfrl.PPOPolicy.with_updates(stats_fn=spy)
    maker = env_maker(False, False, False)
    ppo = tfrl.PPO(maker, policy_class=policy_class, model=TINY_LSTM, num_envs=3, compile="eager", seed=0, **RAW)
    batch = ppo.env_runner_group.sample(num_steps=21)
    assert ppo.policy.learn_on_batch(batch, minibatch_size=13)["learner_stats"]["num_updates"] > 1
    assert sorted(seen) == sorted(batch["rewards"])


def test_vpg_takes_every_feature_too():
    settings = {"model": TINY_LSTM, "normalize_observations": True, "num_envs": 2, "compile": "eager"}
    vpg = tfrl.VPG(env_maker(True, True, True), num_episodes_per_train_batch=3, seed=0, **settings)
    before = vpg.policy.model.get_weights()
    assert vpg.train()["env_runners"]["num_episodes"] == 3
    assert all(differ(old, new) for old, new in zip(before, vpg.policy.model.get_weights(), strict=True))


@pytest.mark.parametrize(
    ("observation_space", "action_space"),
    [
        (box(3, dtype=np.float64), box(2, dtype=np.float64, low=0.1, high=0.3)),
        (box(3, low=0, high=255, dtype=np.uint8), box(2, low=0, high=9, dtype=np.uint8)),
        (box(3, low=-np.inf, high=np.inf), box(2, low=-np.inf, high=np.inf)),
        (box(), box()),
        (box(2, 3), box(2, 2, low=0, high=np.inf)),
        (box(2, low=-5, high=5, dtype=np.int64), box(1, low=3, high=3)),
        (spaces.MultiDiscrete([[2, 3], [4, 2]]), spaces.MultiDiscrete([[2, 3], [4, 2]])),
        (spaces.MultiBinary([2, 2]), spaces.MultiBinary([2, 2])),
        (spaces.Discrete(1), spaces.Discrete(1)),
        (spaces.Tuple([box(), spaces.Discrete(2)]), spaces.Tuple([box(), spaces.Discrete(2)])),
    ],
    ids=["float64", "uint8", "unbounded", "scalar", "matrix", "int", "multi", "binary", "one", "tuple"],
)
def test_odd_but_legal_spaces_train(observation_space, action_space):
    sizes = {"num_envs": 2, "rollout_fragment_length": 5, "num_epochs": 1, "minibatch_size": 9}
    settings = {"model": TINY, "lr": 0.0, "clip_param": 1e-4, "compile": "eager", "seed": 0}
    ppo = tfrl.PPO(lambda: AnySpaces(observation_space, action_space), **sizes, **settings)
    sharpen(ppo.policy)
    stats = ppo.train()["learners"]
    assert (stats["num_updates"], stats["num_skipped_updates"], stats["clip_fraction"]) == (2, 0, 0)
    assert ppo.policy.compute_single_action(observation_space.sample(), explore=False)[0] in action_space


def test_all_compile_modes_learn_the_same():
    sizes = {"num_envs": 2, "rollout_fragment_length": 8, "model": TINY, "seed": 0, "lr": 0.01}
    source = tfrl.PPO("CartPole-v1", compile="eager", **sizes)
    batch, weights = source.env_runner_group.sample(), []
    for mode in ("eager", "graph", "auto", "xla"):
        policy = tfrl.PPOPolicy(source.policy.observation_space, source.policy.action_space, sizes | {"compile": mode})
        # Random draws may differ with and without XLA.
        policy.learn_on_batch(batch, num_epochs=2, minibatch_size=8, shuffle=False)
        weights.append(np.concatenate([each.ravel() for each in policy.model.get_weights()]))
    assert differ(weights[0], np.concatenate([each.ravel() for each in source.policy.model.get_weights()]))
    for other in weights[1:]:
        np.testing.assert_allclose(other, weights[0], atol=1e-4)
