"""Action distributions against SciPy, with and without masks."""

import itertools

import numpy as np
import pytest
import tensorflow as tf
import tensorflow_probability as tfp
import tree
from gymnasium import spaces
from probes import assert_identical, box, differ
from scipy import integrate, special, stats

import tfrl


def policy_for(action_space, policy_class="VPGPolicy"):
    return getattr(tfrl, policy_class)(box(1), action_space, {"seed": 0, "model": {"fcnet_hiddens": []}})


def rows(values, count):
    return np.repeat(np.float32([values]), count, 0)


DISCRETE = {
    "Discrete": (spaces.Discrete(3), [0, 1, 2], lambda logits, a: special.softmax(logits)[a]),
    "MultiDiscrete": (
        spaces.MultiDiscrete([2, 3]),
        list(itertools.product(range(2), range(3))),
        lambda logits, a: special.softmax(logits[:2])[a[0]] * special.softmax(logits[2:])[a[1]],
    ),
    "MultiBinary": (
        spaces.MultiBinary(3),
        list(itertools.product(range(2), repeat=3)),
        lambda logits, a: stats.bernoulli.pmf(a, special.expit(logits)).prod(),
    ),
}


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("name", DISCRETE)
def test_discrete_distributions(name, masked):
    space, outcomes, probability = DISCRETE[name]
    width, policy = 5 if name == "MultiDiscrete" else 3, policy_for(space)
    logits, others = np.float32([[0.5, -0.5, 2, 0, 1], [-1, 1, 0, 0.5, 0]])[:, :width]
    allowed = np.arange(width) != 2 if masked else np.ones(width, bool)
    p, q = (
        np.array([probability(np.where(allowed, each, -np.inf), outcome) for outcome in outcomes], float)
        for each in (logits, others)
    )

    def make(inputs, count):
        return policy.distribution(rows(inputs, count), rows(allowed, count) if masked else None)

    np.testing.assert_allclose(np.exp(make(logits, len(p)).logp(np.int32(outcomes))), p, atol=1e-6)
    dist = make(logits, 1)
    np.testing.assert_allclose(dist.entropy(), [stats.entropy(p)], atol=1e-5)
    np.testing.assert_allclose(dist.kl(make(others, 1)), [stats.entropy(p, q)], atol=1e-5)
    np.testing.assert_array_equal(dist.mode(), [outcomes[p.argmax()]])
    draws = make(logits, 20_000).sample().numpy().reshape(20_000, -1)
    shares = np.array([(draws == outcome).all(1).mean() for outcome in outcomes])
    np.testing.assert_allclose(shares, p, atol=0.02)
    assert not shares[p == 0].any()


@pytest.mark.parametrize("name", DISCRETE)
def test_masked_choices_get_no_gradient_and_the_rest_a_finite_one(name):
    space, width = DISCRETE[name][0], 5 if name == "MultiDiscrete" else 3
    logits, mask = tf.Variable(rows(np.linspace(-1, 2, width), 1)), rows(np.arange(width) != 2, 1)
    policy = policy_for(space)
    with tf.GradientTape() as tape:
        dist = policy.distribution(logits, mask)
        total = 10 * dist.entropy() + dist.logp(dist.mode()) + policy.distribution(0 * mask, mask).kl(dist)
    gradient = tape.gradient(total, logits).numpy()[0]
    assert np.isfinite(gradient).all()
    assert (gradient != 0).tolist() == (mask[0] != 0).tolist()


def test_gaussian():
    policy, (mean, std) = policy_for(box(2)), np.array([[0.5, -2], [0.5, 2]])
    dist = policy.distribution(rows([*mean, *np.log(std)], 20_000))
    draws = dist.sample().numpy()
    np.testing.assert_allclose([draws.mean(0), draws.std(0)], [mean, std], atol=0.07)
    assert abs(np.corrcoef(draws.T)[0, 1]) < 0.04
    np.testing.assert_allclose(dist.logp(draws), stats.norm.logpdf(draws, mean, std).sum(1), atol=1e-4)
    np.testing.assert_allclose(dist.entropy(), stats.norm.entropy(mean, std).sum(), atol=1e-5)
    kl = (-np.log(std) + (std**2 + mean**2) / 2 - 0.5).sum()
    np.testing.assert_allclose(dist.kl(policy.distribution(rows([0] * 4, 20_000))), kl, atol=1e-5)
    np.testing.assert_allclose(dist.mode()[0], mean)


def test_a_squashed_gaussian_is_a_density_and_survives_saturation():
    policy, grid = policy_for(box(1), "SACPolicy"), np.linspace(-1, 1, 4001, dtype=np.float32)
    density = np.exp(policy.distribution(rows([0.3, -0.5], len(grid))).logp(grid[:, None]))
    assert integrate.trapezoid(density, grid) == pytest.approx(1, abs=1e-3)
    actions, logp = policy.distribution(rows([30, -3], 2000)).sample_and_logp()
    assert (actions.numpy() == 1).all()
    assert np.mean(logp) == pytest.approx(-stats.norm.entropy(0, np.exp(-3)) + 60 - np.log(4), abs=0.1)


def test_a_nest_is_the_product_of_independent_parts():
    choice = spaces.Discrete(2)
    space = spaces.Dict([("z", choice), ("a", spaces.Tuple([box(1), choice, spaces.Tuple([choice, box(1)])]))])
    dist = policy_for(space).distribution(rows([0] * 10, 10_000))
    draws = dist.sample()
    assert set(draws) == {"a", "z"}
    columns = np.array([np.ravel(leaf) for leaf in tree.flatten(draws)])
    np.testing.assert_allclose(np.corrcoef(columns), np.eye(5), atol=0.05)
    expected = stats.norm.logpdf(columns[[0, 3]]).sum(0) - 3 * np.log(2)
    np.testing.assert_allclose(dist.logp(draws), expected, atol=1e-4)
    np.testing.assert_allclose(dist.entropy(), 2 * stats.norm.entropy() + 3 * np.log(2), atol=1e-5)
    np.testing.assert_allclose(dist.kl(dist), 0, atol=1e-6)


def test_draws_differ_unless_they_are_given_one_seed():
    dist = policy_for(box(1)).distribution(rows([0, 0], 8))
    assert differ(dist.sample(), dist.sample())
    assert_identical(dist.sample(3), dist.sample(3))


def test_sequences_keep_both_leading_axes():
    dist = policy_for(spaces.MultiDiscrete([2, 3])).distribution(tf.zeros([4, 6, 5]), tf.ones([4, 6, 5]))
    assert dist.sample().shape == (4, 6, 2)
    assert dist.logp(dist.sample()).shape == dist.entropy().shape == dist.kl(dist).shape == (4, 6)


tfd = tfp.distributions
IN_TFP = [
    ("VPGPolicy", spaces.Discrete(4), tfd.Categorical),
    ("VPGPolicy", box(2), lambda inputs: tfd.Independent(tfd.Normal(inputs[:, :2], tf.exp(inputs[:, 2:])), 1)),
    ("TD3Policy", box(4), lambda inputs: tfd.Independent(tfd.Deterministic(inputs), 1)),
]


@pytest.mark.parametrize(("name", "space", "in_tfp"), IN_TFP, ids=["categorical", "gaussian", "deterministic"])
def test_a_distribution_agrees_with_tensorflow_probability(name, space, in_tfp):
    policy, rng = policy_for(space, name), np.random.default_rng(0)
    inputs = tf.constant(rng.normal(size=(2, 5, 4)), tf.float32)

    def results(is_ours):
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            first, second = (policy.distribution(each) for each in inputs)
            wrapped = [tfrl.ActionDistribution(in_tfp(each)) for each in inputs]
            actions = tf.stop_gradient(first.sample(3))
            if not is_ours:
                first, second = wrapped
            found = [
                first.logp(actions),
                first.entropy(),
                first.kl(second),
                first.kl(wrapped[1]),
                wrapped[0].kl(second),
            ]
        return [*found, first.mode(), tape.gradient(found, inputs, unconnected_gradients="zero")]

    for ours, theirs in zip(results(True), results(False), strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5)


def test_logits_of_minus_infinity_give_finite_values_and_gradients():
    logits = tf.constant([[0.0, -np.inf, 1.0]])
    with tf.GradientTape() as tape:
        tape.watch(logits)
        dist = policy_for(spaces.Discrete(3)).distribution(logits)
        found = [dist.entropy(), dist.kl(dist)]
    np.testing.assert_allclose(found, [[stats.entropy(special.softmax([0, 1]))], [0]], atol=1e-6)
    assert np.isfinite(tape.gradient(found, logits)).all()
