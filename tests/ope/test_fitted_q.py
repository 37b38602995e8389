"""`ope.fitted_q` against dynamic programming."""

import keras
import numpy as np
import pytest
from gymnasium import spaces
from logged import random_rows
from probes import assert_identical, box

import tfrl
from tfrl import Dataset
from tfrl.ope import fitted_q

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::UserWarning")]

STATES, ACTIONS, GAMMA = 5, 2, 0.9
_rng = np.random.default_rng(0)
MOVES, PAY = _rng.dirichlet(np.ones(STATES), (STATES, ACTIONS)), _rng.uniform(0, 2, (STATES, ACTIONS))
LAST = STATES - 1  # Reaching it terminates.
SPACES = spaces.Discrete(STATES), spaces.Discrete(ACTIONS)


def table_policy(logits):
    policy_class = tfrl.build_tf_policy(
        "Table", make_model=lambda *_: keras.Sequential([keras.layers.Dense(ACTIONS, use_bias=False)])
    )
    policy = policy_class(*SPACES, {"seed": 0, "compile": "graph"})
    policy.model.set_weights([np.asarray(logits, np.float32)])
    return policy


def logs(episodes, behaviour=0.5, seed=0):
    """From state 0, cut after six steps. `behaviour` is the chance of action 1."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(episodes):
        state = 0
        for step in range(6):
            action = int(rng.random() < behaviour)
            after = rng.choice(STATES, p=MOVES[state, action])
            rows.append((state, action, PAY[state, action], after, after == LAST, step == 5))
            if (state := after) == LAST:
                break
    names = ("obs", "actions", "rewards", "new_obs", "terminateds", "truncateds")
    return Dataset(dict(zip(names, map(np.array, zip(*rows, strict=True)), strict=True)), *SPACES)


def true_value(chances, moves=MOVES):
    onward = np.einsum("sa,sat->st", chances, moves)[:LAST, :LAST]
    return np.linalg.solve(np.eye(LAST) - GAMMA * onward, (chances * PAY).sum(1)[:LAST])[0]


def counted_moves(data):
    rows, counts = data.transitions(), np.zeros_like(MOVES)
    np.add.at(counts, (rows["obs"], rows["actions"], rows["new_obs"]), 1)
    return counts / np.maximum(counts.sum(-1, keepdims=True), 1)


@pytest.fixture(scope="module")
def data():
    return logs(10_000)


@pytest.mark.parametrize("explore", [False, True])
def test_it_matches_dynamic_programming_and_leaves_the_policy_alone(data, explore):
    policy = table_policy(-PAY)
    before, found = policy.get_state(), fitted_q(policy, data, GAMMA, explore=explore, steps=300)
    chances = np.exp(-PAY) / np.exp(-PAY).sum(1, keepdims=True) if explore else np.eye(ACTIONS)[PAY.argmin(1)]
    assert found.value == pytest.approx(true_value(chances), rel=0.02)
    assert found.value == pytest.approx(true_value(chances, counted_moves(data)), rel=0.01 if explore else 1e-3)
    assert (found.warnings, found.episodes) == ([], 10_000)
    assert_identical(policy.get_state(), before)


def test_the_interval_is_as_wide_as_estimates_from_other_logs_are_spread():
    chances = np.eye(ACTIONS)[PAY.argmax(1)]
    spread = np.std([true_value(chances, counted_moves(logs(150, seed=seed))) for seed in range(1, 80)])
    found = fitted_q(table_policy(PAY), logs(150), GAMMA, steps=150, confidence=0.9)
    assert found.low < found.value < found.high
    assert found.high - found.low == pytest.approx(2 * 1.645 * spread, rel=0.4)


def test_it_warns_when_the_policy_leaves_the_data():
    with pytest.warns(UserWarning, match="leaves the data"):
        found = fitted_q(table_policy([[0, 1]] * STATES), logs(300, behaviour=0), GAMMA, steps=150)
    assert "leaves the data" in str(found)


def endless(episodes):
    rows = random_rows(box(1), box(1), 10 * episodes, 10)
    ends = rows["terminateds"] | rows["truncateds"]
    rows |= {"rewards": np.where(ends, 0.0, 1.0), "terminateds": np.zeros_like(ends), "truncateds": ends}
    return tfrl.IQLPolicy(box(1), box(1), {"seed": 0, "model": {"fcnet_hiddens": [4]}}), Dataset(rows, box(1), box(1))


def test_values_go_on_beyond_a_time_limit():
    found = fitted_q(*endless(100), gamma=0.9, steps=150)
    assert (found.value, found.warnings) == (pytest.approx(10, rel=0.01), [])


def test_it_warns_of_values_that_cannot_settle_and_of_few_episodes():
    found = fitted_q(*endless(10), gamma=1, steps=150)
    assert "not settled" in found.warnings[0]
    assert "only 10 episodes" in found.warnings[-1]
    assert (found.low, found.high) == (-np.inf, np.inf)


def test_bounds_that_were_guessed_from_other_logs_may_be_passed_a_little():
    """One step, which pays the action."""
    rows = random_rows(box(1), box(1), 500) | {"obs": np.zeros((500, 1)), "terminateds": np.ones(500, bool)}
    rows["rewards"] = rows["actions"][:, 0]
    policy = tfrl.IQLPolicy(box(1), box(1, low=-0.7, high=0.9), {"seed": 0, "model": {"fcnet_hiddens": [4]}})
    action = policy.compute_actions([[0.0]], explore=False)[0].item()
    assert fitted_q(policy, Dataset(rows), steps=100).value == pytest.approx(action, abs=0.005)
    with pytest.raises(tfrl.DataError, match="does not fit the policy"):
        fitted_q(policy, Dataset(rows | {"actions": 2 * rows["actions"]}))


def test_refusals(data):
    policy = table_policy(PAY)
    with pytest.raises(tfrl.ConfigError, match="gamma"):
        fitted_q(policy, data, 1.5)
    with pytest.raises(tfrl.DataError, match="action_space"):
        fitted_q(policy, endless(2)[1])
