"""`Dataset.record`."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from probes import TINY, TINY_LSTM, AnySpaces, Counter, assert_identical, box, differ

import tfrl
from tfrl import Dataset


def policy_for(env, model=TINY):
    return tfrl.PPOPolicy(env.observation_space, env.action_space, {"model": model, "seed": 0, "compile": "graph"})


def test_it_holds_what_the_environment_saw():
    env = Counter(lengths=(3, 1), rewards=(1.0, 2.0, 4.0), end="truncated", action_space=box(1, low=10, high=20))
    data = Dataset.record(policy_for(env), env, 10, seed=0)
    rows = data.transitions()
    assert (len(data), data.returns.tolist(), data.action_space) == (10, [7, 1, 7, 1], env.action_space)
    assert rows["new_obs"][:, 0].tolist() == [1, 2, 3, 1, 1, 2, 3, 1, 1, 2]
    assert not rows["terminateds"].any()
    np.testing.assert_array_equal(rows["actions"], env.actions)


def test_it_explores_unless_told_and_leaves_the_policy_as_it_was():
    policy = policy_for(gymnasium.make("CartPole-v1"))
    before = policy.get_state()
    first, again, other = (dict(Dataset.record(policy, "CartPole-v1", 40, seed=s).transitions()) for s in (0, 0, 1))
    greedy = Dataset.record(policy, "CartPole-v1", 40, explore=False, seed=0).transitions()
    assert_identical(policy.get_state(), before)
    assert_identical(first, again)
    assert differ(first, other)
    for rows, is_greedy in ((greedy, True), (first, False)):
        assert np.array_equal(rows["actions"], policy.compute_actions(rows["obs"], explore=False)[0]) == is_greedy


def test_several_environments_are_kept_apart():
    def envs():
        return gymnasium.vector.SyncVectorEnv([lambda: Counter([4]), lambda: Counter([5])])

    data = Dataset.record(policy_for(Counter()), envs, 23)
    rows = data.transitions()
    np.testing.assert_array_equal(rows["new_obs"], rows["obs"] + 1)
    assert (len(data), set(data.returns)) == (23, {4, 5})


@pytest.mark.parametrize("model", [None, TINY_LSTM], ids=["chance", "lstm"])
def test_masks_are_obeyed(model):
    env = AnySpaces(spaces.Dict(x=box(2), action_mask=spaces.MultiBinary(3)), spaces.Discrete(3))
    rows = Dataset.record(model and policy_for(env, model), env, 60, seed=0).transitions()
    assert rows["obs"]["action_mask"][np.arange(60), rows["actions"]].all()
    assert set(rows["actions"]) == {0, 1, 2}


def test_chance_is_uniform():
    actions = Dataset.record(None, Counter(action_space=box(1, low=10, high=20)), 600, seed=0).transitions()["actions"]
    np.testing.assert_allclose(np.quantile(actions, [0.1, 0.5, 0.9]), [11, 15, 19], atol=0.6)


def test_refusals():
    policy = policy_for(Counter())
    with pytest.raises(tfrl.UnsupportedSpaceError, match="observation_space"):
        Dataset.record(policy, "CartPole-v1", 5)
    with pytest.raises(tfrl.ConfigError, match="steps"):
        Dataset.record(policy, Counter, 0)
    with pytest.raises(tfrl.ConfigError, match="load_policy"):
        Dataset.record("runs/ppo", Counter, 5)
