"""Builders and a slow reference that the bandit tests share."""

import numpy as np
import pytest
from gymnasium import spaces

import tfrl

UCB, TS = "UpperConfidenceBound", "ThompsonSampling"
quiet = pytest.mark.filterwarnings("ignore:.*regret")


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def bandit(obs_space, arms, kind=UCB, *, start=0, model=None, floor=0.0, compile="eager", **exploration):
    """Eager by default: most tests call each function once, and tracing would be most of their time."""
    config = {
        "seed": 0,
        "exploration_config": {"type": kind, **exploration},
        "model": model or {},
        "probability_floor": floor,
        "compile": compile,
    }
    return tfrl.BanditTFPolicy(obs_space, spaces.Discrete(arms, start=start), config)


def learn(policy, obs, actions, rewards, **columns):
    return policy.learn_on_batch(tfrl.SampleBatch(obs=obs, actions=actions, rewards=rewards, **columns))


def after_99_rewards(kind, **settings):
    """Arm 0 has the posterior N(0.99, 0.01), and arm 1 still N(0, 1)."""
    policy = bandit(box(1), 2, kind, model={"intercept": False}, alpha=1, **settings)
    learn(policy, np.ones((99, 1)), np.zeros(99, int), np.ones(99))
    return policy


def with_one(x):
    return np.concatenate([x, np.ones((*x.shape[:-1], 1))], -1)


def ridge(x, rewards, weights, lambda_=1.0):
    """(theta, R with R^T R = A), by QR, which stays accurate where A is ill-conditioned."""
    scale = np.sqrt(weights)[:, None]
    prior = np.sqrt(lambda_) * np.eye(x.shape[1], x.shape[1] + 1)
    factor = np.linalg.qr(np.vstack([scale * np.column_stack([x, rewards]), prior]), "r")[: x.shape[1]]
    return np.linalg.solve(factor[:, :-1], factor[:, -1]), factor[:, :-1]


def mean_and_width(x, fitted):
    theta, factor = fitted
    return x @ theta, np.linalg.norm(x @ np.linalg.inv(factor), axis=-1)


def same_state(first, second):
    return first.keys() == second.keys() and all(np.array_equal(first[name], second[name]) for name in first)
