"""The tasks in benchmarks/real_units are sound environments, and their optima are what they claim to be."""

import dataclasses
import pickle
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

import tfrl

with pytest.MonkeyPatch.context() as patch:  # The scripts beside the package must not shadow other tests' imports.
    patch.syspath_prepend(Path(__file__).parents[1] / "benchmarks")
    from real_units import TASKS, InOtherUnits, baselines, inventory, returns, score, seats
    from real_units.logged import LOGGED
    from real_units.task import constant


@pytest.fixture(params=TASKS)
def task(request):
    return TASKS[request.param]


def episode(env, action, seed=0):
    """Gives the observations, rewards, terminations, truncations and infos of an episode with one action throughout."""
    env.reset(seed=seed)
    steps = [env.step(action)]
    while not any(steps[-1][2:4]):
        steps.append(env.step(action))
    return [np.array(column) for column in zip(*steps, strict=True)]


@pytest.mark.filterwarnings("ignore:.*(symmetric and normalized|different from the unwrapped)")
def test_each_version_passes_the_checker(task):
    for make in (task.make, task.make_discrete, InOtherUnits(task.make, 1e4)):
        check_env(make(), skip_render_check=True)


def test_the_extreme_actions_keep_observations_in_bounds(task):
    for env in (task.make(), InOtherUnits(task.make)()):
        for action in (env.action_space.low, env.action_space.high):
            assert all(observation in env.observation_space for observation in episode(env, action)[0])


def test_a_discrete_choice_acts_as_its_continuous_action(task):
    choices = np.arange(task.make_discrete().action_space.n)
    actions, space = task.to_continuous(choices), task.make().action_space
    np.testing.assert_array_equal(actions[[0, -1]], [space.low, space.high])
    np.testing.assert_array_equal(task.to_discrete(actions + 1), choices)
    for choice, action in zip(choices, actions, strict=True):
        np.testing.assert_array_equal(episode(task.make_discrete(), choice)[1], episode(task.make(), action)[1])


def test_the_solver_predicts_what_its_controller_earns(task):
    earned = returns(task, task.optimal(), episodes=500)
    standard_error = earned.std() / np.sqrt(len(earned))
    assert earned.mean() == pytest.approx(task.solve().expected_return, abs=4 * standard_error)


def test_the_baselines_fall_in_order(task):
    scores = baselines(task, episodes=30)
    assert min(scores["optimum"], scores["rounded optimum"]) > max(scores["rule"], scores["best constant"])
    assert min(scores["rule"], scores["best constant"]) > scores["random"]


def test_the_inventory_keeps_its_episodes():
    # Recorded results stay comparable only while the same seeds give the same demands and prices.
    assert score(inventory.TASK, inventory.base_stock) == pytest.approx(-234_043, abs=1)


def test_an_empty_shop_pays_for_all_its_demand():
    _, rewards, _, _, infos = episode(inventory.make_discrete(), 0)
    assert infos[-1]["lost"] == infos[-1]["demand"] > 0
    assert -rewards[-1] == infos[-1]["cost"] == inventory.SHORTAGE_COST * infos[-1]["lost"]


@pytest.mark.parametrize(("name", "steps"), [("inventory", 91), ("heating", 96)])
def test_only_the_time_limit_ends_an_endless_task(name, steps):
    _, rewards, terminated, _, _ = episode(TASKS[name].make_discrete(), 3)
    assert len(rewards) == steps
    assert not terminated.any()


def test_a_sale_terminates_when_it_sells_out_or_the_flight_leaves():
    cheap, dear = (episode(seats.make_discrete(), choice) for choice in (0, 10))
    assert cheap[2][-1] and dear[2][-1]
    np.testing.assert_array_equal(cheap[0][-1] > 0, [True, False])  # Days are left, and no seats.
    np.testing.assert_array_equal(dear[0][-1] > 0, [False, True])


def test_episodes_side_by_side_earn_what_they_earn_alone():
    alone = [episode(seats.make(), [120.0], seed=10_000 + index)[1] for index in range(8)]
    assert len({len(rewards) for rewards in alone}) > 1
    shapes = []

    def controller(observations):
        shapes.append(observations.shape)
        return constant(120.0)(observations)

    np.testing.assert_array_equal(returns(seats.TASK, controller, episodes=8), [rewards.sum() for rewards in alone])
    assert shapes == [(8, 2)] * max(map(len, alone))


@pytest.mark.parametrize(("reward_scale", "reward_shift"), [(1e-4, 0.0), (1e4, 7.0)])
def test_other_units_map_observations_bounds_and_rewards(reward_scale, reward_shift):
    plain, other = inventory.make_discrete(), InOtherUnits(inventory.make_discrete, reward_scale, reward_shift)()
    np.testing.assert_allclose(np.sort(other.scales), [1e-3, 1, 1e3])
    assert 0 < np.abs(other.shifts / other.scales).max() <= 30

    before, after = episode(plain, 3), episode(other, 3)
    for own, converted in [
        (before[0], after[0]),
        (plain.reset(seed=1)[0], other.reset(seed=1)[0]),
        (plain.observation_space.low, other.observation_space.low),
        (plain.observation_space.high, other.observation_space.high),
    ]:
        np.testing.assert_array_equal(converted, np.float32(own * other.scales + other.shifts), strict=True)
    np.testing.assert_array_equal(after[1], before[1] * reward_scale + reward_shift)


def test_other_units_follow_their_seed_through_pickling(task):
    make = InOtherUnits(task.make, 1e4, seed=1)
    assert pickle.loads(pickle.dumps(make))().observation_space == make().observation_space
    assert dataclasses.replace(make, seed=2)().observation_space != make().observation_space


def test_a_controller_for_other_units_loses_nothing_to_float32(task):
    make = InOtherUnits(task.make)
    env = make()
    adapted = make.adapt(lambda observations: task.rule((observations - env.shifts) / env.scales))
    assert score(task, adapted, episodes=5) == pytest.approx(score(task, task.rule, episodes=5), rel=1e-4)


def test_other_units_refuse_observations_that_are_no_box():
    with pytest.raises(TypeError, match="Only Box observations"):
        InOtherUnits(lambda: gym.make("FrozenLake-v1"))()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["overstocked", "thermostat"])
def test_iql_gains_on_a_logged_rule_whose_costs_dwarf_what_an_action_changes(name):
    logged = LOGGED[name]
    iql = tfrl.IQL(logged.task.make, data=tfrl.Dataset(logged.rows(0)), model={"fcnet_hiddens": [64, 64]}, seed=0)
    policy = iql.learn(8000, progress=False).policy
    assert logged.gap_closed(lambda obs: policy.compute_actions(obs, explore=False)[0], 40) > 0.25
