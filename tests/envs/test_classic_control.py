"""Tensor environments, against Gymnasium's environments of the same names."""

import subprocess
import sys
import warnings

import gymnasium
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env

from tfrl.envs import classic_control, registration

pytestmark = pytest.mark.slow

registration.register()

SEED = np.array([1, 2], np.int32)
# Bounds on states, wide enough to reach every wall, speed limit and way of ending.
STATES = {
    "CartPole-v1": ([-2.6, -3, -0.25, -3], [2.6, 3, 0.25, 3]),
    "Pendulum-v1": ([-np.pi, -8], [np.pi, 8]),
    "Acrobot-v1": ([-np.pi, -np.pi, -12.5, -28], [np.pi, np.pi, 12.5, 28]),
    "MountainCar-v0": ([-1.2, -0.07], [0.6, 0.07]),
    "MountainCarContinuous-v0": ([-1.2, -0.07], [0.6, 0.07]),
}
each_env = pytest.mark.parametrize("name", STATES)


def both(name):
    return gymnasium.make(f"tfrl/{name}").unwrapped.tensor_env, gymnasium.make(name).unwrapped


def random_actions(space, count, rng):
    if isinstance(space, spaces.Discrete):
        return rng.integers(space.n, size=count)
    return rng.uniform(2 * space.low, 2 * space.high, (count, 1)).astype(np.float32)  # Half get clipped.


def reference_steps(reference, states, actions):
    """Gymnasium's observations, rewards and terminations, one step on from each state."""
    rows = []
    for state, action in zip(states, actions, strict=True):
        reference.reset()
        reference.state = state.astype(np.float64)
        rows.append(reference.step(action)[:3])
    return [np.array(column) for column in zip(*rows, strict=True)]


@each_env
def test_a_step_from_any_state_matches_gymnasium(name):
    env, reference = both(name)
    rng = np.random.default_rng(0)
    low, high = STATES[name]
    states = rng.uniform(low, high, (1000, len(low))).astype(np.float32)
    actions = random_actions(env.action_space, 1000, rng)
    _, obs, rewards, terminateds = env.step(tf.constant(states), tf.constant(actions), SEED)

    want_obs, want_rewards, want_terminateds = reference_steps(reference, states, actions)
    assert (obs.dtype, rewards.dtype, terminateds.dtype) == (tf.float32, tf.float32, tf.bool)
    # Near its speed limits, Acrobot's integrator magnifies float32's rounding many thousand times.
    np.testing.assert_allclose(obs, want_obs, atol=1e-2 if name == "Acrobot-v1" else 2e-6)
    np.testing.assert_allclose(rewards, want_rewards, rtol=1e-5)
    np.testing.assert_array_equal(terminateds, want_terminateds, strict=True)
    assert want_terminateds.any() == (name != "Pendulum-v1")


@each_env
def test_a_compiled_rollout_matches_gymnasium_at_every_step(name):
    env, reference = both(name)
    actions = random_actions(env.action_space, 100 * 4, np.random.default_rng(0))

    @tf.function(jit_compile=True)
    def rollout(actions, seed):
        start = env.reset(4, seed)
        first = (*start, tf.zeros(4), tf.zeros(4, tf.bool))
        return start, tf.scan(lambda last, action: env.step(last[0], action, seed), actions, first)

    (start, start_obs), steps = rollout(actions.reshape(100, 4, *actions.shape[1:]), SEED)
    states, obs, rewards, terminateds = (np.concatenate(column.numpy()) for column in steps)  # [T * N, ...]
    want = reference_steps(reference, np.concatenate([start, states[:-4]]), actions)
    np.testing.assert_allclose(obs, want[0], rtol=1e-5, atol=1e-5)
    np.testing.assert_allclose(rewards, want[1], rtol=1e-5)
    np.testing.assert_array_equal(terminateds, want[2])

    # The state must carry all that the observation shows, or the next step would start somewhere else.
    angles = {"Pendulum-v1": 1, "Acrobot-v1": 2}.get(name, 0)
    states = np.concatenate([start, states])
    shown = [f(states[:, i]) for i in range(angles) for f in (np.cos, np.sin)] + list(states[:, angles:].T)
    np.testing.assert_allclose(np.concatenate([start_obs, obs]), np.stack(shown, 1), atol=1e-6)
    assert np.all(np.abs(states[:, :angles]) <= np.pi + 1e-6)


@each_env
def test_resets_are_spread_as_gymnasiums_are(name):
    env, reference = both(name)
    reference.reset(seed=0)
    want = np.array([(reference.reset(), reference.state)[1] for _ in range(4000)])
    states = env.reset(4000, SEED)[0].numpy()

    width = np.ptp(want, axis=0)
    for quantile, slack in [(0, 0.003), (0.25, 0.04), (0.5, 0.04), (0.75, 0.04), (1, 0.003)]:
        gap = np.quantile(states, quantile, axis=0) - np.quantile(want, quantile, axis=0)
        assert np.all(np.abs(gap) <= slack * width)
    varying = states[:, width > 0]
    correlations = np.corrcoef(varying.reshape(500, -1).T)  # across the components of 8 environments
    assert np.abs(correlations - np.eye(len(correlations))).max() < 0.2
    np.testing.assert_array_equal(env.reset(4000, SEED)[0], states)
    assert not np.array_equal(env.reset(4000, SEED + 1)[0], states)


@each_env
def test_the_registered_environment_has_gymnasiums_spaces_and_spec(name):
    env, reference = gymnasium.make(f"tfrl/{name}"), gymnasium.make(name)
    assert env.observation_space == reference.observation_space
    assert env.action_space == reference.action_space
    assert env.spec.reward_threshold == reference.spec.reward_threshold
    assert env.spec.max_episode_steps == reference.spec.max_episode_steps
    assert env.unwrapped.tensor_env.max_episode_steps == reference.spec.max_episode_steps
    assert env.metadata["render_fps"] == reference.metadata["render_fps"]


@each_env
@pytest.mark.filterwarnings("ignore:.*(infinity|symmetric and normalized)")
def test_the_view_passes_gymnasiums_checker_and_draws_its_state(name, monkeypatch):
    monkeypatch.setenv("SDL_VIDEODRIVER", "dummy")
    monkeypatch.setenv("SDL_AUDIODRIVER", "dummy")
    env = both(name)[0].as_gymnasium("rgb_array")
    check_env(env, skip_render_check=True)
    frames = [(env.reset(seed=seed), env.render())[1] for seed in (0, 0, 1)]
    assert frames[0].dtype == np.uint8 and frames[0].shape[2] == 3
    assert np.array_equal(frames[0], frames[1]) and not np.array_equal(frames[0], frames[2])


@pytest.mark.parametrize(
    ("make", "length"),
    [
        (lambda: classic_control.MountainCar().as_gymnasium(), 200),
        (lambda: gymnasium.make("tfrl/MountainCar-v0"), 200),
        (lambda: gymnasium.make("tfrl/MountainCar-v0", max_episode_steps=5), 5),
        (lambda: gymnasium.make("tfrl/MountainCar-v0", max_episode_steps=210), 210),
    ],
)
def test_every_episode_is_truncated_at_the_time_limit(make, length):
    env = make()
    for _ in range(2):
        env.reset()
        endings = [env.step(1)[2:4] for _ in range(length)]
        assert endings == [(False, False)] * (length - 1) + [(False, True)]


def test_registering_again_is_silent():
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        registration.register()
    assert set(registration.TENSOR_ENVS) == {f"tfrl/{name}" for name in STATES}


def test_registering_does_not_load_tensorflow():
    code = "import sys, tfrl.envs.registration as r; r.register(); assert 'tensorflow' not in sys.modules"
    subprocess.run([sys.executable, "-c", code], check=True)
