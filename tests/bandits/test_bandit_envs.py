"""The bandit tasks."""

import gymnasium
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

import tfrl

pytestmark = pytest.mark.slow

IDS = [f"tfrl/{name}-v0" for name in ("SimpleContextualBandit", "LinearBandit", "WheelBandit", "ParametricItemReco")]


@pytest.mark.parametrize("env_id", IDS)
def test_tasks_are_seeded_and_regret_is_the_gap_to_the_best_arm(env_id):
    env = gymnasium.make(env_id, noise=0).unwrapped
    check_env(env, skip_render_check=True)
    for seed in range(5):
        steps = [(env.reset(seed=seed), env.step(arm))[1] for arm in range(env.action_space.n)]
        rewards, regrets = np.array([(step[1], step[4]["regret"]) for step in steps]).T
        np.testing.assert_allclose(regrets, rewards.max() - rewards)


def test_a_table_is_played_in_shuffled_order_without_gaps():
    env = tfrl.envs.ClassificationBanditEnv(np.arange(6)[:, None], list("ababab"), rewards=[[0, 5], [0, -15]])
    for turn, row in enumerate(np.random.default_rng(3).permutation(6)):
        assert env.reset(seed=None if turn else 3)[0] == [row]
        assert env.step(1)[1:] == ((-15, True, False, {"regret": 15}) if row % 2 else (5, True, False, {"regret": 0}))
    with pytest.raises(tfrl.DataError, match="labels has nan in row 1"):
        tfrl.envs.ClassificationBanditEnv([[1], [2]], [0, np.nan])


def test_the_wrapper_lists_every_combination_once_and_joins_the_mask():
    class Slate(gymnasium.Env):
        action_space = spaces.MultiDiscrete([2, 3], start=[1, -1])
        observation_space = spaces.Dict({"x": spaces.Discrete(1), "action_mask": spaces.MultiBinary(5)})

        def reset(self, *, seed=None, options=None):
            return {"x": 0, "action_mask": np.int8([0, 1, 1, 0, 1])}, {}

    env = tfrl.envs.MultiDiscreteToDiscreteActionWrapper(Slate())
    assert [env.action(n).tolist() for n in range(env.action_space.n)] == [[a, b] for a in (1, 2) for b in (-1, 0, 1)]
    obs, _ = env.reset()
    assert obs in env.observation_space and obs["action_mask"].tolist() == [0, 0, 0, 1, 0, 1]
