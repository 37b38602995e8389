"""Environments as users have them: masks in `info`, RLlib's constructors, and wrappers that hide statistics."""

import warnings

import gymnasium
import pytest
from games import Cues
from gymnasium import spaces
from gymnasium.vector import SyncVectorEnv
from probes import TINY, Counter

import tfrl
from tfrl.envs.making import make_any_envs

TAXI = next(name for name in gymnasium.registry if name.startswith("Taxi-"))
QUICK = {"model": TINY, "compile": "graph", "num_envs": 2, "rollout_fragment_length": 32, "seed": 0}


def masked_actions(batch):
    game = gymnasium.make(TAXI).unwrapped
    states = batch["obs"]["observation"] if isinstance(batch["obs"], dict) else batch["obs"]
    return sum(not game.action_mask(state)[action] for state, action in zip(states, batch["actions"], strict=True))


def test_the_setting_and_the_wrapper_each_use_it_also_after_resuming(tmp_path):
    tfrl.DQN(TAXI, action_mask_from_info=True, **QUICK).save(tmp_path)
    by_wrapper = tfrl.PPO(lambda: tfrl.envs.ActionMaskFromInfo(gymnasium.make(TAXI)), **QUICK)
    with warnings.catch_warnings(action="error", category=UserWarning):
        for algorithm in (tfrl.load(tmp_path), by_wrapper):
            assert masked_actions(algorithm.env_runner_group.sample()) == 0
            assert algorithm.evaluate(1).mean_return >= -200  # A masked pick-up costs 10.


def test_a_mask_that_is_missing_or_out_of_reach_is_an_error():
    with pytest.raises(tfrl.DataError, match="info has no 'action_mask'"):
        tfrl.PPO(Counter, action_mask_from_info=True, **QUICK).train()
    with pytest.raises(tfrl.ConfigError, match="ActionMaskFromInfo"):
        tfrl.PPO(SyncVectorEnv([Counter] * 2), action_mask_from_info=True)


@pytest.mark.parametrize(
    "make",
    [
        lambda: gymnasium.wrappers.TimeLimit(gymnasium.wrappers.NormalizeObservation(Counter()), 9),
        lambda: gymnasium.wrappers.vector.NormalizeObservation(SyncVectorEnv([Counter] * 2)),
        lambda: SyncVectorEnv([lambda: gymnasium.wrappers.NormalizeObservation(Counter())] * 2),
    ],
)
def test_statistics_inside_the_environment_are_refused(make, tmp_path):
    with tfrl.PPO(Counter, **QUICK) as ppo:
        ppo.save(tmp_path / "saved")
    for use in (
        lambda: tfrl.PPO(make, **QUICK),
        lambda: tfrl.load(tmp_path / "saved", make),
        lambda: tfrl.Dataset.record(None, make, 4),
        lambda: tfrl.BC(make, data=tfrl.Dataset.record(None, Counter, 4)),
    ):
        with pytest.raises(tfrl.ConfigError, match="NormalizeObservation.*normalize_observations"):
            use()


class AsInRLlib(Counter):
    def __init__(self, config):
        super().__init__(rewards=[config.pop("pay", 1.0)])


@pytest.mark.parametrize("env", [AsInRLlib, lambda env_config=None: AsInRLlib(env_config or {})])
def test_an_environment_may_take_its_config_as_one_dict(env):
    for env_config, pay in (({}, 1.0), ({"pay": 3.0}, 3.0)):
        assert tfrl.PPO(env, env_config=env_config, **QUICK).env_runner_group.call_envs("rewards") == [[pay]] * 2


@pytest.mark.parametrize("kind", [Counter, Cues])
def test_a_callable_must_make_a_new_environment_each_time(kind):
    env = kind()
    with pytest.raises(tfrl.ConfigError, match="same object twice"):
        make_any_envs(tfrl.Config(env=lambda: env), 2, False)


def test_a_misspelt_keyword_is_not_taken_for_such_a_dict():
    with pytest.raises(tfrl.ConfigError, match="lenghts"):
        tfrl.PPO(Counter, env_config={"lenghts": [1]})


@pytest.mark.parametrize("name", ["DQN", "SAC", "LinUCB"])
@pytest.mark.parametrize(
    "actions",
    [spaces.Dict(a=spaces.Discrete(2)), spaces.MultiBinary(2), spaces.Tuple([spaces.Box(-1, 1)])],
    ids=str,
)
def test_the_algorithms_that_a_refusal_names_take_those_actions(name, actions):
    ending = r"\. Use PPO\. From data, use BC\.$" if name == "SAC" else r"\. Use PPO\.$"
    if isinstance(actions, spaces.Dict) and name != "LinUCB":
        ending = r"\. Use DQN or PPO\. From data, use BC\.$"
        tfrl.DQN(Counter(action_space=actions), model=TINY)
        if name == "DQN":
            return
    elif name == "DQN" and isinstance(actions, spaces.MultiBinary):
        ending = r"\. Declare it as a MultiDiscrete of 2s, or use PPO\.$"
    with pytest.raises(tfrl.UnsupportedSpaceError, match=ending):
        getattr(tfrl, name)(Counter(action_space=actions))
    tfrl.PPO(Counter(action_space=actions), model=TINY)
    tfrl.BC(data=tfrl.Dataset.record(None, Counter(action_space=actions), 8), model=TINY)
