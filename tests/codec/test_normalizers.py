"""Centred rewards, against a slow reference and against exact values of small Markov chains."""

import numpy as np
import pytest
import tensorflow as tf

from tfrl.codec.normalizers import RewardCentering
from tfrl.graph.variables import Variables

GAMMA = float(np.float32(0.9))


def counted(*pieces, gamma=GAMMA):
    centering = RewardCentering(gamma, Variables().add)
    for rewards, ends, *mask in pieces:
        batch = {"rewards": np.float32(rewards), "terminateds": ends, "loss_mask": mask[0] if mask else ends | True}
        centering.observe({name: tf.constant(column) for name, column in batch.items()}, tf.zeros([1]))
    return centering


def reference(rewards, ends, gamma=GAMMA):
    """(offset, scale), step by step."""
    discounts = [0.0 if end else gamma for end in ends]
    offset = sum(rewards) / sum(1 - each for each in discounts)
    centred = [reward - offset * (1 - each) for reward, each in zip(rewards, discounts, strict=True)]
    horizon = min(1 / max(1 - np.mean(np.square(discounts)), 1e-9), 1000)
    return offset, max(np.std(centred) * horizon**0.5, np.abs(centred).max() / 10)


@pytest.mark.parametrize("gamma", [0.0, GAMMA, 1.0])
@pytest.mark.parametrize("unit", [1e-6, 1.0, 1e6])
def test_the_units_are_those_of_the_reference_however_the_steps_arrive(gamma, unit):
    rng = np.random.default_rng(0)
    rewards, ends = np.float32(unit * rng.normal(-5, 1, 300)).astype(float), rng.random(300) < 0.05
    is_real = rng.random(300) < 0.8
    pieces = [
        (np.where(is_real, rewards, 1e9)[each], ends[each], is_real[each])
        for each in np.split(rng.permutation(300), [1, 3, 100])
    ]
    centering = counted(*pieces, gamma=gamma)
    expected = reference(rewards[is_real], ends[is_real], gamma)
    np.testing.assert_allclose([centering.offset(), centering.scale()], expected, rtol=1e-5)


@pytest.mark.parametrize("seed", range(3))
def test_every_value_of_a_chain_that_terminates_moves_by_the_same_map(seed):
    rng = np.random.default_rng(seed)
    moves = rng.dirichlet(np.ones(6), 5)  # [state, next state]; the last column ends the episode.
    rewards, ends = np.float32(rng.normal(100, 30, (5, 6))), np.tile(np.arange(6) == 5, (5, 1))
    centering = counted((rewards.ravel(), ends.ravel()))

    def values(rewards):
        return np.linalg.solve(np.eye(5) - GAMMA * moves[:, :5], (moves * rewards).sum(1))

    centred = centering(tf.constant(rewards), {"terminateds": ends}).numpy()
    np.testing.assert_allclose(values(centred) * centering.scale() + centering.offset(), values(rewards), rtol=1e-5)
    np.testing.assert_allclose(centering.restored(centred, {"terminateds": ends}), rewards, rtol=1e-5)


def test_a_sum_of_several_steps_is_centred_as_its_steps_are():
    rewards, ends = np.float32([3, -1, 7, 2]), np.array([False, False, False, True])
    centering, powers = counted((rewards, ends)), GAMMA ** np.arange(4)
    steps = centering(tf.constant(rewards), {"terminateds": ends}).numpy()
    for n in (3, 4):
        row = {"discounts": np.float32([GAMMA**n]), "terminateds": ends[n - 1 : n]}
        summed = centering(np.float32([powers[:n] @ rewards[:n]]), row)
        np.testing.assert_allclose(summed, [powers[:n] @ steps[:n]], atol=1e-5)


@pytest.mark.parametrize("level", [0.0, -1e-4, 1e4])
def test_rewards_that_are_all_alike_become_0_and_the_first_other_one_is_bounded(level):
    going_on = np.zeros(100_000, bool)
    flat = counted((np.full(100_000, level), going_on))
    assert flat.is_flat()
    np.testing.assert_allclose(flat(np.float32([level]), {}), 0, atol=1e-9)
    prize = np.float32([level + (abs(level) or 1)])
    later = counted((np.full(100_000, level), going_on), (prize, going_on[:1]))
    assert not later.is_flat()
    np.testing.assert_allclose(later(prize, {}), 10, rtol=1e-4)


def test_before_any_step_rewards_pass_unchanged():
    centering = counted()
    assert not centering.is_flat()
    np.testing.assert_array_equal(centering(np.float32([3, -2e4]), {"terminateds": [True, False]}), [3, -2e4])
