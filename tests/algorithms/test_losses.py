"""Each loss, and its gradient, against a slow float64 reference on linear models."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from probes import RAW, box, samples, transitions
from scipy import special, stats

import tfrl

OBS, CHOICES, BOX = box(3), spaces.Discrete(3), box(2)
ROWS, GAMMA = 12, 0.9
LINEAR = RAW | {"compile": "eager", "seed": 0, "gamma": GAMMA, "model": {"fcnet_hiddens": []}}


def randomize(model, seed):
    rng = np.random.default_rng(seed)
    model.set_weights([rng.normal(0, 0.5, each.shape) for each in model.get_weights()])


def values_of(variables):
    return [each.numpy().astype(float) for each in variables]


def linear(weights, inputs):
    return inputs @ weights[0] + weights[1]


def assert_matches(value, gradients, reference, weights):
    """`reference(weights)` has this value, and these gradients by central differences."""
    assert value == pytest.approx(reference(weights), rel=1e-4, abs=1e-5)
    for gradient, array in zip(gradients, weights, strict=True):
        expected = np.zeros_like(array)
        for index in np.ndindex(array.shape):
            for sign in (1, -1):
                array[index] += sign * 1e-6
                expected[index] += sign * reference(weights) / 2e-6
                array[index] -= sign * 1e-6
        np.testing.assert_allclose(gradient, expected, rtol=2e-3, atol=5e-5)


class LinearActorCritic(tfrl.RLModule):
    def __init__(self, width):
        super().__init__()
        self.actor, self.critic = keras.layers.Dense(width), keras.layers.Dense(1)

    def forward_train(self, batch):
        return {"action_dist_inputs": self.actor(batch["obs"]), "vf_preds": self.critic(batch["obs"])}


def logp_entropy_kl(space, inputs, actions, old_inputs):
    if space == CHOICES:
        new, old = special.log_softmax(inputs, -1), special.log_softmax(old_inputs, -1)
        return new[np.arange(ROWS), actions], -(np.exp(new) * new).sum(-1), (np.exp(old) * (old - new)).sum(-1)
    (mean, log_std), (old_mean, old_log_std) = np.split(inputs, 2, -1), np.split(old_inputs, 2, -1)
    normal = stats.norm(mean, np.exp(log_std))
    kl = log_std - old_log_std + (np.exp(2 * old_log_std) + (old_mean - mean) ** 2) / (2 * normal.var()) - 0.5
    return normal.logpdf(actions).sum(-1), normal.entropy().sum(-1), kl.sum(-1)


@pytest.mark.parametrize("space", [CHOICES, BOX], ids=["discrete", "box"])
@pytest.mark.parametrize(
    "settings",
    [{}, {"entropy_coeff": 0.3, "kl_coeff": 0.7, "vf_clip_param": 0.2, "standardize_advantages": False}],
    ids=["plain", "every term"],
)
def test_ppo(space, settings):
    width, rng = 3 if space == CHOICES else 4, np.random.default_rng(0)
    policy_class = tfrl.PPOPolicy.with_updates(make_model=lambda *_: LinearActorCritic(width))
    config = {"compile": "eager", "clip_param": 0.2, "vf_loss_coeff": 0.4} | settings
    policy = policy_class(OBS, space, config)
    randomize(policy.model, 1)
    weights, batch = values_of(policy.model.trainable_variables), transitions(OBS, space, ROWS)
    draws = batch["actions"]
    if space == BOX:  # The loss must judge the draw, not what clipping left of it.
        draws = batch["sampled_actions"] = 2 * draws
        batch["actions"] = draws.clip(-1, 1)
    old = batch["action_dist_inputs"] = linear(weights, batch["obs"]) + rng.normal(0, 0.3, (ROWS, width))
    batch["action_logp"] = logp_entropy_kl(space, old, draws, old)[0]
    batch |= {name: rng.normal(size=ROWS) for name in ("advantages", "value_targets", "vf_preds")}
    terms = {}

    def reference(weights):
        logp, entropy, kl = logp_entropy_kl(space, linear(weights, batch["obs"]), draws, old)
        ratio, gains, targets = np.exp(logp - batch["action_logp"]), batch["advantages"], batch["value_targets"]
        if not settings:
            gains = (gains - gains.mean()) / gains.std()
        values = linear(weights[2:], batch["obs"])[:, 0]
        errors = (values - targets) ** 2
        if settings:
            clipped = values.clip(batch["vf_preds"] - 0.2, batch["vf_preds"] + 0.2)
            errors = np.maximum(errors, (clipped - targets) ** 2)
        terms.update(
            policy_loss=-np.minimum(ratio * gains, ratio.clip(0.8, 1.2) * gains).mean(),
            vf_loss=errors.mean(),
            entropy=entropy.mean(),
            clip_fraction=(abs(ratio - 1) > 0.2).mean(),
            approx_kl=(ratio - 1 - np.log(ratio)).mean(),
            vf_explained_var=1 - (targets - values).var() / targets.var(),
        )
        extra = 0.7 * kl.mean() - 0.3 * entropy.mean() if settings else 0
        return terms["policy_loss"] + 0.4 * terms["vf_loss"] + extra

    gradients, result = policy.compute_gradients(batch)
    found = result["learner_stats"]
    assert_matches(found["total_loss"], gradients, reference, weights)
    assert 0 < terms["clip_fraction"] < 1
    assert {name: found[name] for name in terms} == pytest.approx(terms, rel=1e-3, abs=1e-5)


@pytest.mark.parametrize("standardize", [False, True])
def test_vpg(standardize):
    policy = tfrl.VPGPolicy(OBS, CHOICES, LINEAR | {"standardize_returns": standardize})
    randomize(policy.model, 1)
    batch = transitions(OBS, CHOICES, ROWS)
    returns, later = np.zeros(ROWS), 0.0
    for step in reversed(range(ROWS)):
        ended = batch["terminateds"][step] or batch["truncateds"][step]
        later = returns[step] = batch["rewards"][step] + (0 if ended else GAMMA * later)
    if standardize:
        returns = (returns - returns.mean()) / returns.std()

    def reference(weights):
        logp = special.log_softmax(linear(weights, batch["obs"]), -1)
        return -(logp[np.arange(ROWS), batch["actions"]] * returns).mean()

    gradients, result = policy.compute_gradients(policy.postprocess_trajectory(batch))
    weights = values_of(policy.model.trainable_variables)
    assert_matches(result["learner_stats"]["total_loss"], gradients, reference, weights)


def replayed(observation_space, action_space):
    rng = np.random.default_rng(3)
    batch = transitions(observation_space, action_space, ROWS)
    return batch | {"weights": rng.uniform(0.2, 1, ROWS), "discounts": GAMMA ** rng.integers(1, 4, ROWS)}


def targets_of(batch, next_values):
    return batch["rewards"] + batch["discounts"] * ~batch["terminateds"] * next_values


@pytest.mark.parametrize("double", [False, True], ids=["single", "double"])
@pytest.mark.parametrize(("dueling", "huber", "masked"), [(False, None, False), (True, 1.0, True)])
def test_dqn(double, dueling, huber, masked):
    space = spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(3)) if masked else OBS
    config = LINEAR | {"double_q": double, "dueling": dueling, "huber_threshold": huber}
    policy = tfrl.DQNPolicy(space, CHOICES, config)
    randomize(policy.model, 1)
    randomize(policy.target_model, 2)
    batch, rows = replayed(space, CHOICES), np.arange(ROWS)
    obs, new_obs, allowed = batch["obs"], batch["new_obs"], True
    if masked:
        obs["action_mask"][:] = 1
        allowed = new_obs["action_mask"]
        allowed[rows, rows % 3] = 1
        allowed[batch["terminateds"]] = 0  # A finished game has no legal move.
        obs, new_obs = obs["x"], new_obs["x"]

    def q_values(weights, obs):
        q = linear(weights, obs)
        return q - q.mean(-1, keepdims=True) + linear(weights[2:], obs) if dueling else q

    weights = values_of(policy.model.trainable_variables)
    next_q = q_values(values_of(policy.target_model.trainable_variables), new_obs)
    best = np.where(allowed, q_values(weights, new_obs) if double else next_q, -np.inf).argmax(-1)
    targets = targets_of(batch, next_q[rows, best])

    def errors(weights):
        return abs(q_values(weights, obs)[rows, batch["actions"]] - targets)

    def reference(weights):
        size = errors(weights)
        return (batch["weights"] * (special.huber(huber, size) if huber else size**2 / 2)).mean()

    gradients, result = policy.compute_gradients(batch)
    assert errors(weights).min() < 1 < errors(weights).max()
    assert_matches(result["learner_stats"]["total_loss"], gradients, reference, weights)
    np.testing.assert_allclose(abs(policy.compute_td_error(batch)), errors(weights), atol=1e-5)


def critics(weights, obs, actions):
    inputs = np.concatenate([obs, actions], -1)
    return np.array([linear(weights[i:], inputs)[:, 0] for i in range(0, len(weights), 2)])


def actor_and_critics(policy_class, action_space, **settings):
    policy = policy_class(OBS, action_space, LINEAR | settings)
    randomize(policy.model, 1)
    randomize(policy.target_model, 2)
    models = (policy.model, policy.target_model)
    return policy, *(values_of(part) for m in models for part in (m.actor_variables, m.critic_variables))


@pytest.mark.parametrize(
    ("policy_class", "settings"),
    [("DDPGPolicy", {}), ("TD3Policy", {"smooth_target_policy": False})],
    ids=["DDPG", "TD3"],
)
def test_deterministic_actor_and_critics(policy_class, settings):
    space = box(2, low=10, high=20)
    policy, actor, critic, old_actor, old_critic = actor_and_critics(getattr(tfrl, policy_class), space, **settings)
    assert len(critic) == (4 if settings else 2)
    batch = replayed(OBS, space)
    obs, new_obs, taken = batch["obs"], batch["new_obs"], (batch["actions"] - 15) / 5
    targets = targets_of(batch, critics(old_critic, new_obs, np.tanh(linear(old_actor, new_obs))).min(0))
    gradients, result = policy.compute_gradients(batch)
    found = result["learner_stats"]

    def critic_loss(weights):
        return (batch["weights"] * (critics(weights, obs, taken) - targets) ** 2).mean(1).sum()

    def actor_loss(weights):
        return -critics(critic, obs, np.tanh(linear(weights, obs)))[0].mean()

    assert_matches(found["critic_loss"], gradients["critic"], critic_loss, critic)
    assert_matches(found["actor_loss"], gradients["actor"], actor_loss, actor)
    errors = abs(critics(critic, obs, taken) - targets).mean(0)
    np.testing.assert_allclose(abs(policy.compute_td_error(batch)), errors, atol=1e-5)


@pytest.mark.parametrize(("centre", "low", "high"), [(0.0, -0.3, 0.3), (0.9, 0.6, 1.0)])
def test_td3_smooths_its_target_with_clipped_noise(centre, low, high):
    settings = {"target_noise": 0.2, "target_noise_clip": 0.3, "gamma": 1.0}
    policy = tfrl.TD3Policy(OBS, box(1), LINEAR | settings)
    for model in (policy.model, policy.target_model):
        model.set_weights([np.zeros_like(each) for each in model.get_weights()])
    policy.target_model.actor_variables[1].assign([np.arctanh(centre)])
    for kernel in policy.target_model.critic_variables[::2]:
        kernel.assign([[0], [0], [0], [1]])  # Q(s, a) = a, so each row's error shows its target action.
    obs = samples(OBS, 1).repeat(4000, 0)
    batch = {"obs": obs, "new_obs": obs, "actions": np.zeros((4000, 1)), "rewards": np.full(4000, 5.0)}
    actions = abs(policy.compute_td_error(batch | {"terminateds": np.zeros(4000, bool)})) - 5
    assert (actions.min(), actions.max()) == pytest.approx((low, high), abs=1e-5)
    assert np.quantile(actions, stats.norm.cdf(-1)) == pytest.approx(centre - 0.2, abs=0.025)


def test_sac():
    policy, actor, critic, _, old_critic = actor_and_critics(tfrl.SACPolicy, BOX, initial_alpha=0.3)
    batch, state = replayed(OBS, BOX), policy.get_state()
    obs, new_obs = batch["obs"], batch["new_obs"]
    # Each loss draws once from the policy's stream, in this order.
    standard = policy.distribution(np.zeros((ROWS, 4), np.float32))
    noise = {name: np.arctanh(standard.sample().numpy().astype(float)) for name in policy.optimizers}
    policy.set_state(state)

    def draw(weights, obs, loss):
        mean, log_std = np.split(linear(weights, obs), 2, -1)
        before = mean + np.exp(log_std) * noise[loss]
        logp = stats.norm.logpdf(before, mean, np.exp(log_std)) - np.log(1 - np.tanh(before) ** 2)
        return np.tanh(before), logp.sum(-1)

    next_actions, next_logp = draw(actor, new_obs, "critic")
    targets = targets_of(batch, critics(old_critic, new_obs, next_actions).min(0) - 0.3 * next_logp)

    def critic_loss(weights):
        return (batch["weights"] * (critics(weights, obs, batch["actions"]) - targets) ** 2).mean(1).sum()

    def actor_loss(weights):
        actions, logp = draw(weights, obs, "actor")
        return (0.3 * logp - critics(critic, obs, actions).min(0)).mean()

    def alpha_loss(weights):
        return -weights[0] * (draw(actor, obs, "alpha")[1].mean() - 2)

    gradients, result = policy.compute_gradients(batch)
    found = result["learner_stats"]
    assert_matches(found["critic_loss"], gradients["critic"], critic_loss, critic)
    assert_matches(found["actor_loss"], gradients["actor"], actor_loss, actor)
    assert_matches(found["alpha_loss"], gradients["alpha"], alpha_loss, [np.array(np.log(0.3))])


def test_the_default_critic_keeps_rising_to_a_huge_target():
    policy = tfrl.PPOPolicy(OBS, CHOICES, {"compile": "graph", "seed": 0})
    obs = np.ones((8, 3), np.float32)
    actions, _, extra = policy.compute_actions(obs)
    batch = extra | {"obs": obs, "actions": actions, "advantages": np.zeros(8), "value_targets": np.full(8, 1e3)}
    values = []
    for _ in range(4):
        values.append(float(policy.model.compute_values({"obs": obs})[0]))
        assert policy.learn_on_batch(batch, num_epochs=10)["learner_stats"]["grad_norm"] > 0
    assert (np.diff(values) > 0.05).all()


# Learning from data.


@pytest.mark.parametrize("space", [CHOICES, BOX], ids=["discrete", "box"])
def test_bc(space):
    policy_class = tfrl.BCPolicy.with_updates(make_model=lambda *_: LinearActorCritic(3 if space == CHOICES else 4))
    policy = policy_class(OBS, space, {"compile": "eager", "normalize_observations": False})
    randomize(policy.model, 1)
    weights, batch = values_of(policy.model.trainable_variables), transitions(OBS, space, ROWS)

    def reference(weights):
        inputs = linear(weights, batch["obs"])
        return -logp_entropy_kl(space, inputs, batch["actions"], inputs)[0].mean()

    gradients, result = policy.compute_gradients(batch)
    assert_matches(result["learner_stats"]["total_loss"], gradients, reference, weights)


def shrinkage(weights, q_values, targets):
    noise = ((q_values - targets) ** 2).mean()
    return noise * min(noise / targets.var(), 1) * sum((each**2).sum() for each in weights if each.ndim > 1)


@pytest.mark.parametrize("spread", [0.0, 0.1, 10.0], ids=["constant", "mostly luck", "mostly explained"])
def test_shrinkage(spread):
    rng = np.random.default_rng(0)
    weights, targets = [rng.normal(size=(3, 2)), rng.normal(size=2)], 5 + spread * rng.normal(size=ROWS)
    q_values = targets + rng.normal(size=(2, ROWS))
    variables, inputs = [keras.Variable(each, dtype="float32") for each in weights], tf.constant(q_values, tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        found = tfrl.losses.shrinkage(variables, inputs, tf.constant(targets, tf.float32), {})
    kernel, bias, through_errors = tape.gradient(found, [*variables, inputs])
    with np.errstate(divide="ignore"):
        assert_matches(float(found), [kernel], lambda weights: shrinkage(weights, q_values, targets), weights[:1])
    assert bias is through_errors is None
    assert tfrl.losses.shrinkage(variables, tf.ones([2, ROWS]), tf.ones(ROWS), {}) == 0


@pytest.mark.parametrize(
    ("standardize", "baseline", "strength"), [(False, "value", 0.0), (True, "value", 0.0), (True, "actor", 0.2)]
)
def test_iql(standardize, baseline, strength):
    settings = {"expectile": 0.8, "advantage_coeff": 3.0, "max_weight": 2.0, "standardize_advantages": standardize}
    settings |= {"advantage_baseline": baseline, "critic_shrinkage": strength}
    policy, actor, critic, _, old_critic = actor_and_critics(tfrl.IQLPolicy, box(2, low=10, high=20), **settings, **RAW)
    value, batch = values_of(policy.model.value_variables), replayed(OBS, policy.action_space)
    obs, actions = batch["obs"], (batch["actions"].astype(float) - 15) / 5
    logged = critics(old_critic, obs, actions).min(0)
    value[1] += np.quantile(logged - linear(value, obs)[:, 0], 0.3)  # Advantages lie unevenly on each side of 0.
    policy.model.value_variables[1].assign(value[1])
    own = critics(old_critic, obs, np.tanh(linear(actor, obs))).min(0)
    gains = logged - (own if baseline == "actor" else linear(value, obs)[:, 0])
    shares = np.exp(3 * ((gains - gains.mean()) / gains.std() if standardize else gains))
    assert shares.min() < 1 < 2 < shares.max()
    targets, fitted = targets_of(batch, linear(value, batch["new_obs"])[:, 0]), critics(critic, obs, actions)

    def actor_loss(weights):
        return (shares.clip(0, 2) * ((np.tanh(linear(weights, obs)) - actions) ** 2).sum(1)).mean()

    def value_loss(weights):
        errors = logged - linear(weights, obs)[:, 0]
        return (abs(0.8 - (errors < 0)) * errors**2).mean()

    def critic_loss(weights):
        errors = (batch["weights"] * (critics(weights, obs, actions) - targets) ** 2).mean(1).sum()
        return errors + strength * shrinkage(weights, fitted, targets)

    gradients, result = policy.compute_gradients(batch)
    for name, reference, weights in (
        ("actor", actor_loss, actor),
        ("value", value_loss, value),
        ("critic", critic_loss, critic),
    ):
        assert_matches(result["learner_stats"][f"{name}_loss"], gradients[name], reference, weights)


@pytest.mark.parametrize("is_cloned", [False, True], ids=["untrained", "cloned"])
@pytest.mark.parametrize("settings", [{"alpha": 2.5}, {"reach": 0.4, "critic_bc_coeff": 0.3}], ids=["paper", "ours"])
def test_td3bc(settings, is_cloned):
    policy, actor, critic, old_actor, old_critic = actor_and_critics(
        tfrl.TD3BCPolicy, BOX, target_noise=0.0, **settings, **RAW
    )
    batch = replayed(OBS, BOX) | {"new_actions": samples(BOX, ROWS, 9), "has_new_action": np.arange(ROWS) % 3 > 0}
    if is_cloned:  # The actor then explains most of the actions' variance.
        batch["actions"] = (0.7 * np.tanh(linear(actor, batch["obs"])) + 0.3 * batch["actions"]).astype(np.float32)
    obs, actions = batch["obs"], batch["actions"]
    ahead = np.tanh(linear(old_actor, batch["new_obs"]))
    penalty = batch["has_new_action"] * ((ahead - batch["new_actions"]) ** 2).sum(1)
    next_q = critics(old_critic, batch["new_obs"], ahead).min(0) - settings.get("critic_bc_coeff", 0) * penalty
    targets, chosen = targets_of(batch, next_q), np.tanh(linear(actor, obs))
    if "alpha" in settings:
        weight = 2.5 / abs(critics(critic, obs, chosen)[0]).mean()
    else:  # A linear critic's slopes are its weights on the actions.
        error = ((chosen - actions) ** 2).mean()
        weight = 0.4 * min(error / actions.var(0).mean(), 1) ** 2 * np.sqrt(error / (critic[0][3:] ** 2).mean())

    def actor_loss(weights):
        chosen = np.tanh(linear(weights, obs))
        return ((chosen - actions) ** 2).mean() - weight * critics(critic, obs, chosen)[0].mean()

    def critic_loss(weights):
        return (batch["weights"] * (critics(weights, obs, actions) - targets) ** 2).mean(1).sum()

    gradients, result = policy.compute_gradients(batch)
    for name, reference, weights in (("actor", actor_loss, actor), ("critic", critic_loss, critic)):
        assert_matches(result["learner_stats"][f"{name}_loss"], gradients[name], reference, weights)


def test_td3bc_smooths_its_target_within_the_clip():
    """With no reward and a critic that gives its first action, a TD error is the noise on that action."""
    policy, *_ = actor_and_critics(tfrl.TD3BCPolicy, box(1), target_noise=0.3, target_noise_clip=0.4, **RAW)
    for model in (policy.model, policy.target_model):
        model.set_weights([0 * each for each in model.get_weights()])
    for kernel in policy.target_model.critic_variables[::2]:
        kernel.assign([[0], [0], [0], [1]])
    batch = transitions(OBS, box(1), 2000) | {"rewards": np.zeros(2000), "terminateds": np.zeros(2000, bool)}
    sizes = policy.compute_td_error(batch) / GAMMA
    assert (np.median(sizes), sizes.max()) == (pytest.approx(0.3 * 0.6745, rel=0.07), pytest.approx(0.4))


@pytest.mark.parametrize(("huber", "temperature", "strength"), [(None, 1.0, 0.0), (1.0, 0.5, 0.0), (None, 0.5, 0.3)])
def test_cql(huber, temperature, strength):
    space, rows = spaces.Dict(x=OBS, action_mask=spaces.MultiBinary(3)), np.arange(ROWS)
    settings = {"dueling": False, "alpha": 0.7, "huber_threshold": huber, "temperature": temperature}
    policy = tfrl.CQLPolicy(space, CHOICES, LINEAR | settings | {"critic_shrinkage": strength})
    randomize(policy.model, 1)
    randomize(policy.target_model, 2)
    batch, weights = replayed(space, CHOICES), values_of(policy.model.trainable_variables)
    del batch["weights"]
    obs, new_obs, actions = batch["obs"], batch["new_obs"], batch["actions"]
    obs["action_mask"][rows, actions] = new_obs["action_mask"][rows, rows % 3] = 1
    best = np.where(new_obs["action_mask"], linear(weights, new_obs["x"]), -np.inf).argmax(1)
    targets = targets_of(batch, linear(values_of(policy.target_model.trainable_variables), new_obs["x"])[rows, best])
    fitted = linear(weights, obs["x"])[None, rows, actions]

    def reference(weights):
        decay = strength * shrinkage(weights, fitted, targets) / (2 * temperature**2)
        q = linear(weights, obs["x"]) / temperature
        errors = q[rows, actions] - targets / temperature
        penalties = special.logsumexp(q, 1, obs["action_mask"]) - q[rows, actions]
        return ((special.huber(huber, errors) if huber else errors**2 / 2) + 0.7 * penalties).mean() + decay

    gradients, result = policy.compute_gradients(batch)
    assert_matches(result["learner_stats"]["total_loss"], gradients, reference, weights)
