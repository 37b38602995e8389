"""With nothing set, a mask in `info` is obeyed."""

import gymnasium
import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv
from probes import TINY, Counter

import tfrl

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi"))
SMALL = {"model": TINY, "seed": 0, "num_envs": 2, "compile": "graph"}


def allowed(algorithm):
    """Whether each action was allowed by the info of the step before."""
    fragment = algorithm.env_runner_group.sample_fragment(num_steps=200)
    steps = [each for each in np.ndindex(99, 2) if not (fragment["terminateds"] | fragment["truncateds"])[each]]
    return [fragment["infos"][t, n]["action_mask"][fragment["actions"][t + 1, n]] == 1 for t, n in steps]


@pytest.mark.parametrize(
    ("name", "mode"), [("PPO", "sync"), ("DQN", "sync"), pytest.param("PPO", "async", marks=pytest.mark.medium)]
)
def test_taxi_takes_no_forbidden_action_also_after_a_resume(tmp_path, name, mode):
    with getattr(tfrl, name)(TAXI, gym_env_vectorize_mode=mode, **SMALL) as algorithm:
        assert all(allowed(algorithm))
        algorithm.evaluate(1)
        algorithm.save(tmp_path / "run")
    with tfrl.load(tmp_path / "run") as resumed:
        assert all(allowed(resumed))


def test_false_ignores_the_mask():
    with tfrl.PPO(TAXI, action_mask_from_info=False, **SMALL) as ppo:
        assert not all(allowed(ppo))


def test_a_mask_that_cannot_be_obeyed_is_refused():
    envs = SyncVectorEnv([lambda: gymnasium.make(TAXI)] * 2)
    with tfrl.PPO(envs, **SMALL) as ppo, pytest.raises(tfrl.ConfigError, match="ActionMaskFromInfo"):
        ppo.train()


def test_looking_for_a_mask_costs_no_reset():
    class Counting(Counter):
        resets = 0

        def reset(self, **settings):
            self.resets += 1
            return super().reset(**settings)

    with tfrl.PPO(env := Counting(lengths=[9]), model=TINY) as ppo:
        ppo.env_runner_group.sample(num_steps=2)
    assert env.resets == 1


@pytest.mark.parametrize("wrapped", [False, True])
def test_an_environment_that_is_played_before_training_starts_anew(wrapped):
    lake = gymnasium.make("FrozenLake-v1", is_slippery=False)
    with tfrl.PPO(lake if wrapped else lake.unwrapped, model=TINY) as ppo:
        for action in (1, 1, 2, 1, 2):  # To the square beside the goal.
            lake.unwrapped.step(action)
        rows = ppo.env_runner_group.sample(num_steps=1)
    assert rows["obs"][0] == 0 and rows["new_obs"][0] in (0, 1, 4)


@pytest.mark.parametrize("holder", [{0: 0}, [0], np.zeros(1)], ids=["dict", "list", "array"])
def test_a_change_in_place_before_training_reaches_the_first_episode(holder):
    class Starting(Counter):
        def reset(self, **settings):
            return super().reset(**settings)[0] * 0 + self.start[0], {}

    env = Starting(lengths=[9])
    env.start = holder
    with tfrl.PPO(env, model=TINY) as ppo:
        env.start[0] = 1
        assert ppo.env_runner_group.sample(num_steps=1)["obs"].min() == 1
