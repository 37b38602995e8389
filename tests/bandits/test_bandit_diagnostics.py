"""Warnings of tiny features and of outliers, and the reward range that bounds those."""

import warnings

import numpy as np
import pytest
from bandit_support import (
    LinearTask,
    bandit,
    box,
    learn,
    linear_regret,
    quiet,
)

import tfrl
from tfrl.bandits.diagnostics import OutlierDetector

pytestmark = quiet
slow = pytest.mark.slow


@slow
def test_features_too_small_for_the_penalty_warn():
    for scale, lambda_ in ((0.01, 1), (1e-9, None)):
        with pytest.warns(UserWarning, match="small scale.*penalty.*from_logs"):
            linear_regret(days=1, scale=scale, config={"model": {"lambda_": lambda_}})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*small scale")
        learn(bandit(box(300), 2), np.eye(300), np.zeros(300, int), np.ones(300))
        learn(bandit(box(1), 2, model={"lambda_": 1e-4}), np.full((300, 1), 0.01), np.zeros(300, int), np.ones(300))


@slow
def test_an_outlier_warns_and_a_reward_range_bounds_it():
    with pytest.warns(UserWarning, match="100000 is an outlier.*reward_range"):
        linear_regret(days=3, offset=10, outlier=1e5)
    task, policy = LinearTask(0, offset=10, outlier=1e5), bandit(box(5), 10, config={"reward_range": (0, 20)})
    task.play(policy, 10)
    assert task.play(policy, 4) < 2


@pytest.mark.parametrize(
    ("batches", "count"),
    [
        ([[0] * 5000, [0, 1], [1]], 0),
        ([[0, 5] * 100, [-35]], 0),
        ([[1000] * 200, [1001]], 0),
        ([[9, 11] * 100, [-1e4], [10], [-1e4]], 2),
        ([[1e4], [9, 11] * 100, [10]], 1),
        ([[10] * 200 + [1e5] * 3], 1),
    ],
)
def test_what_counts_as_an_outlier(batches, count):
    watch = OutlierDetector()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for rewards in batches:
            watch.check(np.array(rewards, float))
    assert len(caught) == count


@pytest.mark.parametrize("given", [(1, 1), (2, 1), (0, 1, 2), 5, (0, np.nan)])
def test_a_senseless_reward_range_is_refused(given):
    with pytest.raises(tfrl.ConfigError, match="reward_range"):
        tfrl.LinUCBConfig(reward_range=given)
