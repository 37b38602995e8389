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


def test_a_table_is_exact_though_the_policy_stays_where_the_logs_seldom_are():
    """Action 1 leads to state 1 and stays there, which pays 1 a step. One logged episode in 500 goes that way."""
    actions = np.repeat(np.arange(2000) % 500 == 0, 2).astype(int)
    is_last = np.arange(4000) % 2 == 1
    rows = {"obs": actions * is_last, "actions": actions, "rewards": actions * is_last, "new_obs": actions}
    data = Dataset(rows | {"terminateds": actions == 0, "truncateds": is_last}, *SPACES)
    found = fitted_q(table_policy([[0, 1]] * STATES), data, GAMMA, steps=50)
    assert found.value == pytest.approx(GAMMA / (1 - GAMMA), rel=1e-3)


@pytest.mark.parametrize("horizon", [1, 4, 30])
@pytest.mark.parametrize("gamma", [GAMMA, 1.0])
def test_a_horizon_counts_so_many_steps(gamma, horizon):
    data, chosen, values = logs(300), PAY.argmin(1), np.zeros(STATES)
    moves, pay = counted_moves(data)[range(STATES), chosen], PAY.min(1)
    for _ in range(horizon):
        values = np.append((pay + gamma * moves @ values)[:LAST], 0)
    found = fitted_q(lambda obs: chosen[obs], data, gamma, horizon=horizon, steps=50)
    assert found.value == pytest.approx(values[0], rel=1e-3)


def test_a_function_that_draws_is_averaged_over(data):
    rng = np.random.default_rng(0)
    found = fitted_q(lambda obs: (rng.random(len(obs)) < 0.8).astype(int), data, GAMMA, steps=50)
    assert found.low < true_value(np.tile([0.2, 0.8], (STATES, 1))) < found.high < found.low + 0.3


def test_the_units_of_rewards_do_not_matter():
    rows = dict(logs(150).transitions())
    plain, scaled = (
        fitted_q(lambda obs: obs % 2, Dataset(rows | {"rewards": rows["rewards"] * unit}, *SPACES), GAMMA, steps=50)
        for unit in (1, -1e4)
    )
    assert [scaled.high, scaled.value, scaled.low] == pytest.approx(
        -1e4 * np.array([plain.low, plain.value, plain.high]), rel=1e-2
    )


def test_a_policy_that_outlasts_random_logs_gets_a_possible_value():
    """On CartPole, this rule never lets the pole fall, so it is worth 100. Chance is worth about 20."""
    data = Dataset.record(None, "CartPole-v1", 20_000, seed=0)
    policy_class = tfrl.build_tf_policy("Rule", make_model=lambda *_: keras.Sequential([keras.layers.Dense(2)]))
    policy = policy_class(data.observation_space, data.action_space, {"seed": 0})
    policy.model.set_weights([np.outer([0.1, 0.3, 3, 1], [0, 1]), np.zeros(2)])
    found = fitted_q(policy, data)
    assert 80 < found.value <= found.high <= 100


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
    assert found.low < true_value(np.eye(ACTIONS)[[1] * STATES]) < found.high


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
    with pytest.raises(tfrl.ConfigError, match="horizon"):
        fitted_q(policy, data, horizon=0)
    with pytest.raises(tfrl.DataError, match="function's actions"):
        fitted_q(lambda obs: obs + 2, data)
    with pytest.raises(tfrl.DataError, match="an action for each"):
        fitted_q(lambda obs: obs[:1], data)
