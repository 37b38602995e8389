"""DQN with a head for each part of an action, and SAC on `Discrete`: losses against NumPy, and masks."""

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, TINY, AnySpaces, Counter, box, transitions
from scipy.special import log_softmax

import tfrl
from tfrl import nests

EAGER = RAW | {"model": TINY, "compile": "eager", "seed": 0, "gamma": 0.9}
PARTS = spaces.MultiDiscrete([2, 3, 4], start=[0, -1, 5])
NEST = spaces.Dict({"a": spaces.Discrete(2), "b": spaces.Tuple([spaces.MultiDiscrete([[3], [4]], start=[[-1], [5]])])})
HEADS = [slice(0, 2), slice(2, 5), slice(5, 9)]


def masked_rows(action_space, size, always):
    space = spaces.Dict({"x": box(2), "action_mask": spaces.MultiBinary(size)})
    rows = transitions(space, action_space) | {"weights": np.linspace(0.1, 1, 16, dtype=np.float32)}
    for name in ("obs", "new_obs"):
        rows[name]["action_mask"][:, always] = 1
    return space, rows


def shaken(policy):
    for seed, model in enumerate((policy.model, policy.target_model)):
        model.set_weights([np.random.default_rng(seed).normal(size=each.shape) for each in model.get_weights()])
    return policy


@pytest.mark.parametrize("action_space", [PARTS, NEST], ids=["MultiDiscrete", "nest"])
def test_an_action_is_worth_the_mean_of_its_heads(action_space):
    space, rows = masked_rows(action_space, 9, [0, 2, 5])
    policy, each = shaken(tfrl.DQNPolicy(space, action_space, EAGER | {"huber_threshold": None})), np.arange(16)
    taken = np.column_stack([leaf.reshape(16, -1) for leaf in nests.flatten(rows["actions"])]) - [0, -1, 5]
    now, later = policy.scores(rows["obs"]), policy.scores(rows["new_obs"])
    target = policy.target_model({"x": tf.constant(rows["new_obs"]["x"])}).numpy()
    best = [np.where(rows["new_obs"]["action_mask"], later, -np.inf)[:, head].argmax(1) for head in HEADS]
    future = np.mean([target[:, head][each, choice] for head, choice in zip(HEADS, best, strict=True)], 0)
    errors = np.mean([now[:, head][each, choice] for head, choice in zip(HEADS, taken.T, strict=True)], 0)
    errors -= rows["rewards"] + 0.9 * future * ~rows["terminateds"]
    # Dueling: each head's advantages are centred on the one value of the state.
    np.testing.assert_allclose([now[:, head].mean(1) for head in HEADS], [now[:, :2].mean(1)] * 3, atol=1e-4)
    actions = policy.compute_actions(rows["new_obs"], explore=False)[0]
    chosen = np.column_stack([leaf.reshape(16, -1) for leaf in nests.flatten(actions)]) - [0, -1, 5]
    np.testing.assert_array_equal(chosen.T, best)
    result = policy.learn_on_batch(rows)
    np.testing.assert_allclose(result["td_error"], errors, atol=1e-4)
    assert result["learner_stats"]["total_loss"] == pytest.approx(np.mean(rows["weights"] * errors**2 / 2), rel=1e-4)


@pytest.mark.parametrize("target_entropy", ["auto", 0.9])
def test_sacs_losses_are_means_over_the_allowed_actions(target_entropy):
    space, rows = masked_rows(spaces.Discrete(4), 4, 0)
    rows["new_obs"]["action_mask"][1] = 0  # A terminal observation may allow nothing.
    settings = {"initial_alpha": 0.5, "target_entropy": target_entropy}
    policy = shaken(tfrl.SACPolicy(space, spaces.Discrete(4), EAGER | settings))

    def soft_values(critics, name):
        obs, mask = {"x": tf.constant(rows[name]["x"])}, rows[name]["action_mask"]
        logs, q_values = log_softmax(np.where(mask, policy.model(obs), -1e9), 1), np.array(critics.q_values(obs, None))
        entropy = -(np.exp(logs) * logs).sum(1)
        return (np.exp(logs) * q_values.min(0)).sum(1) + 0.5 * entropy, entropy, q_values

    values, entropy, q_values = soft_values(policy.model, "obs")
    targets = rows["rewards"] + 0.9 * ~rows["terminateds"] * soft_values(policy.target_model, "new_obs")[0]
    errors, most = q_values[:, np.arange(16), rows["actions"]] - targets, np.log(rows["obs"]["action_mask"].sum(1))
    wanted = 0.4 * most if target_entropy == "auto" else np.minimum(most, 0.9)
    gradients, result = policy.compute_gradients(rows)
    stats = result["learner_stats"]
    assert stats["critic_loss"] == pytest.approx((rows["weights"] * errors**2).mean(1).sum(), rel=1e-4)
    assert (stats["actor_loss"], stats["entropy"]) == pytest.approx((-values.mean(), entropy.mean()), rel=1e-4)
    assert gradients["alpha"][0] == pytest.approx(entropy.mean() - wanted.mean(), abs=1e-5)
    assert all(np.isfinite(each).all() for each in nests.flatten(gradients))


@pytest.mark.medium
def test_a_discrete_actor_is_cloned_by_its_likelihood():
    sac = tfrl.SAC(Counter, **EAGER)
    rows = transitions(sac.policy.observation_space, sac.policy.action_space)
    clone = tfrl.BC.into(sac, tfrl.Dataset.record(None, Counter, 9), compile="eager").policy
    expected = -sac.policy.compute_log_likelihoods(rows["actions"], rows["obs"]).mean()
    assert clone.learn_on_batch(rows)["learner_stats"]["total_loss"] == pytest.approx(expected, rel=1e-5)


def test_an_entropy_that_no_policy_can_have_is_refused():
    for target in (-1.0, 0.7):
        with pytest.raises(tfrl.ConfigError, match="target_entropy must be from 0 to 0.693"):
            tfrl.SACPolicy(box(1), spaces.Discrete(2), {"target_entropy": target})


@pytest.mark.slow
@pytest.mark.parametrize(("name", "action_space", "size"), [("DQN", NEST, 9), ("SAC", spaces.Discrete(3, start=2), 3)])
def test_training_and_exports_keep_to_the_mask(name, action_space, size, tmp_path):
    space, rows = masked_rows(action_space, size, [0, 2, -1])
    settings = {"learning_starts": 8, "train_batch_size": 8, "rollout_fragment_length": 16, "n_step": 2}
    algorithm = getattr(tfrl, name)(lambda: AnySpaces(space, action_space), **EAGER | settings | {"compile": "auto"})
    algorithm.learn(48, progress=False).export(tmp_path)  # The environment refuses a masked action.
    served = tf.saved_model.load(str(tmp_path))
    out = served.signatures["serving_default"](**{f"obs_{key}": tf.constant(each) for key, each in rows["obs"].items()})
    actions = nests.flatten(algorithm.policy.compute_actions(rows["obs"], explore=False)[0])
    for found, expected in zip((out[key] for key in sorted(out)), actions, strict=True):
        np.testing.assert_array_equal(found, expected)


class Matching(gymnasium.Env):
    """Shows an action, and pays for each part of the answer that is the same."""

    def __init__(self, space):
        self.observation_space = self.action_space = space

    def reset(self, *, seed=None, options=None):
        if seed is not None:
            self.observation_space.seed(seed)
        self.shown = self.observation_space.sample()
        return self.shown, {}

    def step(self, action):
        return self.shown, float(np.mean(action == self.shown)), True, False, {}


@pytest.mark.slow
@pytest.mark.parametrize(("name", "space"), [("DQN", PARTS), ("SAC", spaces.Discrete(4))])
def test_the_best_action_is_learned(name, space):
    settings = {"model": {"fcnet_hiddens": [32]}, "lr": 0.01, "rollout_fragment_length": 20, "learning_starts": 200}
    algorithm = getattr(tfrl, name)(
        lambda: Matching(space), seed=0, training_intensity=32, train_batch_size=64, **settings
    )
    assert algorithm.learn(1000, progress=False).evaluate(30).mean_return == 1
