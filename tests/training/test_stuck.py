"""A run that is stuck says so once, with the likely cause. A sound one says nothing."""

import functools
import warnings

import keras
import numpy as np
import pytest
from probes import RAW, TINY, Counter, box
from units import LARGE, PLAIN, SHIFTED, Drift, Units

import tfrl

pytestmark = pytest.mark.medium

QUICK = {"model": TINY, "seed": 0, "num_envs": 8}
REPLAY = QUICK | {"rollout_fragment_length": 8, "train_batch_size": 16, "training_intensity": 4.0, "lr": 0.01}
ON_POLICY = QUICK | {"minibatch_size": 512, "num_epochs": 4, "lr": 0.01}


def said(name, env, steps, **settings):
    with warnings.catch_warnings(record=True) as caught, getattr(tfrl, name)(env, **settings) as algorithm:
        warnings.simplefilter("always")
        algorithm.learn(steps, progress=False)
    return [str(each.message) for each in caught if "looks stuck" in str(each.message)]


class Greedy(Drift):
    """Pays for a large action."""

    def step(self, action):
        obs, _, *rest = super().step(action)
        return obs, self.units.rewards(float(action[0])), *rest


@pytest.mark.slow
@pytest.mark.parametrize(("settings", "advice"), [({}, "lower lr"), (RAW, "normalize_rewards=True")])
def test_an_actor_at_its_bounds(settings, advice):
    (message,) = said("TD3", Greedy, 12_000, **REPLAY | settings)
    assert "actor is at its bounds" in message
    assert advice in message


def test_a_temperature_that_runs_away():
    make = functools.partial(Drift, Units(reward_scale=1e4))
    (message,) = said("SAC", make, 10_000, **REPLAY | {"normalize_rewards": False, "alpha_lr": 0.005})
    assert "temperature is running away" in message
    assert "set normalize_rewards=True" in message


def test_a_critic_that_explains_nothing():
    settings = {"normalize_rewards": False, "separate_critic_clip": False, "lr": 3e-4}
    (message,) = said("PPO", functools.partial(Drift, SHIFTED, terminates=False), 28_000, **ON_POLICY | settings)
    assert "critic explains nothing" in message
    assert "set normalize_rewards=True" in message


@pytest.mark.parametrize(
    ("units", "first_layer", "is_told"),
    [
        (LARGE, keras.layers.Identity, True),
        (Units((1e-4, 1e-4, 1e-4)), keras.layers.Identity, True),
        (PLAIN, keras.layers.Identity, False),
        (LARGE, lambda: keras.layers.Rescaling(1e-4), False),
    ],
)
def test_inputs_far_from_unit_scale_in_a_users_own_model(units, first_layer, is_told):
    policy_class = tfrl.VPGPolicy.with_updates(
        make_model=lambda *_: keras.Sequential([first_layer(), keras.layers.Dense(3)])
    )
    messages = said("VPG", functools.partial(Drift, units, True), 300, policy_class=policy_class, seed=0)
    assert ["tfrl.normalized" in message for message in messages] == [True] * is_told


@pytest.mark.slow
@pytest.mark.parametrize(("name", "settings"), [("PPO", ON_POLICY), ("TD3", REPLAY), ("SAC", REPLAY)])
def test_a_sound_run_in_large_units_says_nothing(name, settings):
    assert said(name, functools.partial(Drift, LARGE), 28_000 if name == "PPO" else 12_000, **settings) == []


def test_actions_without_bounds_are_named_at_the_start():
    env = Counter(action_space=box(1, low=0, high=np.inf))
    with pytest.warns(UserWarning, match="begin at unit scale.*Give it the bounds"):
        tfrl.PPO(env, model=TINY).close()
    with pytest.raises(tfrl.UnsupportedSpaceError) as error:
        tfrl.SAC(env)
    assert "PPO" not in str(error.value)
