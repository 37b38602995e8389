"""Builders and a slow reference that the bandit tests share."""

import numpy as np
import pytest
from gymnasium import spaces

import tfrl

UCB, TS = "UpperConfidenceBound", "ThompsonSampling"
quiet = pytest.mark.filterwarnings("ignore:.*regret")


def box(*shape):
    return spaces.Box(-np.inf, np.inf, shape, np.float64)


def bandit(obs_space, arms, kind=UCB, *, start=0, model=None, floor=0.0, compile="eager", config=None, **exploration):
    """Eager by default: most tests call each function once, and tracing would be most of their time."""
    usual = {
        "seed": 0,
        "exploration_config": {"type": kind, **exploration},
        "model": model or {},
        "probability_floor": floor,
        "compile": compile,
    }
    return tfrl.BanditTFPolicy(obs_space, spaces.Discrete(arms, start=start), usual | (config or {}))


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


class LinearTask:
    """10 arms, 5 standard normal features, standard normal weights and noise. An `outlier` comes on the second day."""

    def __init__(self, seed, offset=0.0, scale=1.0, outlier=None):
        self.rng, self.offset, self.scale, self.outlier, self.day = (
            np.random.default_rng(seed),
            offset,
            scale,
            outlier,
            0,
        )
        self.redraw()

    def redraw(self):
        self.weights = self.rng.normal(size=(5, 10))

    def requests(self, rows=500):
        x = self.rng.normal(size=(rows, 5))
        return self.scale * x, x @ self.weights + self.offset

    def play(self, policy, days):
        """The regret over some days of 500 requests, as a percentage of uniform choice's."""
        lost = np.zeros(2)
        for _ in range(days):
            (x, means), self.day = self.requests(), self.day + 1
            arms = policy.compute_actions(x)[0]
            rewards = (earned := means[np.arange(500), arms]) + self.rng.normal(size=500)
            if self.outlier and self.day == 2:
                rewards[7] = self.outlier
            learn(policy, x, arms, rewards)
            lost += means.max(1).sum() - np.array([earned.sum(), means.mean(1).sum()])
        return 100 * lost[0] / lost[1]


def linear_regret(kind=UCB, seed=0, days=10, config=None, **task):
    return LinearTask(seed, **task).play(bandit(box(5), 10, kind, config=config), days)
