"""The five classic control tasks as tensor environments, with the constants that Gymnasium's have.

Each state is one float32 `[N, k]` tensor.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import gymnasium
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from tfrl.envs.tensor_env import TensorEnv

_Start = tuple[tf.Tensor, tf.Tensor]  # state, obs
_Step = tuple[tf.Tensor, tf.Tensor, tf.Tensor, tf.Tensor]  # state, obs, rewards, terminateds


class _ClassicControl(TensorEnv):
    _gymnasium_id: str

    def render(self, state: np.ndarray) -> np.ndarray:
        """Draws `state` with Gymnasium's environment of the same name, whose state has the same layout."""
        renderer: Any = gymnasium.make(self._gymnasium_id, render_mode="rgb_array").unwrapped
        with contextlib.closing(renderer):
            renderer.reset()
            renderer.state = state.astype(np.float64)
            return renderer.render()


class CartPole(_ClassicControl):
    """Balance a pole by pushing its cart left (0) or right (1).

    State: position, speed, angle from upright, spin.
    """

    _gymnasium_id = "CartPole-v1"
    max_episode_steps = 500
    render_fps = 50
    _MAX_POSITION, _MAX_ANGLE = 2.4, math.radians(12)

    def __init__(self) -> None:
        self.observation_space = _symmetric_box(2 * self._MAX_POSITION, np.inf, 2 * self._MAX_ANGLE, np.inf)
        self.action_space = spaces.Discrete(2)

    def reset(self, num_envs: int, seed: tf.Tensor) -> _Start:
        state = _uniform(num_envs, [-0.05] * 4, [0.05] * 4, seed)
        return state, state

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> _Step:
        gravity, mass, pole_mass, half_length, dt = 9.8, 1.1, 0.1, 0.5, 0.02
        position, speed, angle, spin = tf.unstack(state, axis=1)
        force = 20.0 * tf.cast(actions, tf.float32) - 10.0
        sin, cos = tf.sin(angle), tf.cos(angle)
        # Newton's law along the track and about the hinge, solved for the two accelerations.
        lever = pole_mass * half_length / mass
        push = force / mass + lever * spin * spin * sin
        spin_rate = (gravity * sin - push * cos) / (4 / 3 * half_length - lever * cos * cos)
        speed_rate = push - lever * spin_rate * cos

        position, angle = position + dt * speed, angle + dt * spin
        state = tf.stack([position, speed + dt * speed_rate, angle, spin + dt * spin_rate], axis=1)
        fallen = (tf.abs(position) > self._MAX_POSITION) | (tf.abs(angle) > self._MAX_ANGLE)
        return state, state, tf.ones_like(position), fallen


class Pendulum(_ClassicControl):
    """Swing a rod up with a torque too weak to lift it. State: angle from upright in [-pi, pi], spin."""

    _gymnasium_id = "Pendulum-v1"
    max_episode_steps = 200
    _MAX_SPIN, _MAX_TORQUE = 8.0, 2.0

    def __init__(self) -> None:
        self.observation_space = _symmetric_box(1, 1, self._MAX_SPIN)
        self.action_space = _symmetric_box(self._MAX_TORQUE)

    def reset(self, num_envs: int, seed: tf.Tensor) -> _Start:
        state = _uniform(num_envs, [-math.pi, -1], [math.pi, 1], seed)
        return state, self._observe(*tf.unstack(state, axis=1))

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> _Step:
        gravity, inertia, dt = 10.0, 1 / 3, 0.05  # A uniform rod of unit mass and length.
        angle, spin = tf.unstack(state, axis=1)
        torque = _clip(tf.cast(actions[:, 0], tf.float32), self._MAX_TORQUE)
        rewards = -(angle * angle + 0.1 * spin * spin + 0.001 * torque * torque)
        spin = _clip(spin + dt / inertia * (gravity / 2 * tf.sin(angle) + torque), self._MAX_SPIN)
        angle = _wrap(angle + dt * spin)  # Left to grow, it would lose float32's precision.
        return tf.stack([angle, spin], 1), self._observe(angle, spin), rewards, tf.zeros_like(spin, tf.bool)

    def _observe(self, angle: tf.Tensor, spin: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], axis=1)


class Acrobot(_ClassicControl):
    """Swing the tip of two hanging links one link above the pivot, by a torque of -1, 0 or 1 at the elbow.

    State: the shoulder's angle from straight down, the elbow's angle from straight, and their spins.
    """

    _gymnasium_id = "Acrobot-v1"
    max_episode_steps = 500
    render_fps = 15
    _MAX_SPINS = (4 * math.pi, 9 * math.pi)

    def __init__(self) -> None:
        self.observation_space = _symmetric_box(1, 1, 1, 1, *self._MAX_SPINS)
        self.action_space = spaces.Discrete(3)

    def reset(self, num_envs: int, seed: tf.Tensor) -> _Start:
        state = _uniform(num_envs, [-0.1] * 4, [0.1] * 4, seed)
        return state, self._observe(state)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> _Step:
        dt, torque = 0.2, tf.cast(actions, tf.float32) - 1.0
        # One step of fourth-order Runge-Kutta.
        k1 = self._rates(state, torque)
        k2 = self._rates(state + dt / 2 * k1, torque)
        k3 = self._rates(state + dt / 2 * k2, torque)
        k4 = self._rates(state + dt * k3, torque)
        shoulder, elbow, *spins = tf.unstack(state + dt / 6 * (k1 + 2 * (k2 + k3) + k4), axis=1)
        state = tf.stack([_wrap(shoulder), _wrap(elbow), *map(_clip, spins, self._MAX_SPINS)], axis=1)
        reached = tf.cos(shoulder) + tf.cos(shoulder + elbow) < -1.0
        return state, self._observe(state), tf.cast(reached, tf.float32) - 1.0, reached

    def _rates(self, state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """The state's time derivative, `[N, 4]`, from `M @ accelerations = forces` for a two-link arm.

        Each link has unit mass, length and moment of inertia, and its centre of mass half way along.
        """
        gravity = 9.8
        shoulder, elbow, spin1, spin2 = tf.unstack(state, axis=1)
        cos, half_sin = tf.cos(elbow), 0.5 * tf.sin(elbow)
        m11, m12, m22 = 3.5 + cos, 1.25 + 0.5 * cos, 1.25
        outer_weight = 0.5 * gravity * tf.sin(shoulder + elbow)
        force1 = half_sin * spin2 * (2 * spin1 + spin2) - 1.5 * gravity * tf.sin(shoulder) - outer_weight
        force2 = torque - half_sin * spin1 * spin1 - outer_weight
        determinant = m11 * m22 - m12 * m12
        rate1 = (m22 * force1 - m12 * force2) / determinant
        rate2 = (m11 * force2 - m12 * force1) / determinant
        return tf.stack([spin1, spin2, rate1, rate2], axis=1)

    def _observe(self, state: tf.Tensor) -> tf.Tensor:
        shoulder, elbow, *spins = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(shoulder), tf.sin(shoulder), tf.cos(elbow), tf.sin(elbow), *spins], axis=1)


class _Valley(_ClassicControl):
    """A car too weak to climb out of a valley without rocking. State: position, speed."""

    _LEFT, _RIGHT, _MAX_SPEED = -1.2, 0.6, 0.07

    def __init__(self) -> None:
        bounds = np.array([[self._LEFT, -self._MAX_SPEED], [self._RIGHT, self._MAX_SPEED]], np.float32)
        self.observation_space = spaces.Box(bounds[0], bounds[1])

    def reset(self, num_envs: int, seed: tf.Tensor) -> _Start:
        state = _uniform(num_envs, [-0.6, 0], [-0.4, 0], seed)
        return state, state

    def _drive(self, state: tf.Tensor, thrust: tf.Tensor, goal: float) -> tuple[tf.Tensor, tf.Tensor]:
        position, speed = tf.unstack(state, axis=1)
        speed = _clip(speed + thrust - 0.0025 * tf.cos(3 * position), self._MAX_SPEED)
        position = tf.clip_by_value(position + speed, self._LEFT, self._RIGHT)
        speed = tf.where(position <= self._LEFT, tf.maximum(speed, 0.0), speed)  # The left wall stops it.
        return tf.stack([position, speed], axis=1), (position >= goal) & (speed >= 0)


class MountainCar(_Valley):
    """Reach the flag in few steps, by driving left (0), coasting (1) or driving right (2)."""

    _gymnasium_id = "MountainCar-v0"
    max_episode_steps = 200

    def __init__(self) -> None:
        super().__init__()
        self.action_space = spaces.Discrete(3)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> _Step:
        state, arrived = self._drive(state, 0.001 * (tf.cast(actions, tf.float32) - 1.0), goal=0.5)
        return state, state, -tf.ones_like(arrived, tf.float32), arrived


class MountainCarContinuous(_Valley):
    """Reach the flag on little fuel, with a throttle in [-1, 1]."""

    _gymnasium_id = "MountainCarContinuous-v0"
    max_episode_steps = 999

    def __init__(self) -> None:
        super().__init__()
        self.action_space = _symmetric_box(1)

    def step(self, state: tf.Tensor, actions: tf.Tensor, seed: tf.Tensor) -> _Step:
        throttle = tf.cast(actions[:, 0], tf.float32)
        state, arrived = self._drive(state, 0.0015 * _clip(throttle, 1.0), goal=0.45)
        # Fuel is charged before clipping, as it is in Gymnasium.
        return state, state, 100.0 * tf.cast(arrived, tf.float32) - 0.1 * throttle * throttle, arrived


def _symmetric_box(*high: float) -> spaces.Box:
    bound = np.array(high, np.float32)
    return spaces.Box(-bound, bound)


def _clip(value: tf.Tensor, bound: float) -> tf.Tensor:
    return tf.clip_by_value(value, -bound, bound)


def _wrap(angle: tf.Tensor) -> tf.Tensor:
    """The same direction, in [-pi, pi]."""
    return angle - math.tau * tf.floor(angle / math.tau + 0.5)


def _uniform(num_envs: int, low: Sequence[float], high: Sequence[float], seed: tf.Tensor) -> tf.Tensor:
    """`[num_envs, len(low)]` draws, with bounds for each column."""
    # Naming the algorithm gives the same draws with and without XLA, and the others are no faster.
    unit = tf.random.stateless_uniform([num_envs, len(low)], seed, alg="philox")
    return np.array(low, np.float32) + np.subtract(high, low, dtype=np.float32) * unit
