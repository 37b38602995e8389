"""Environments of dm_env, and stand-ins with the interface of TF-Agents, which does not run on this TensorFlow."""

import collections
import dataclasses

import dm_env
import numpy as np
from dm_env import specs


class Corridor(dm_env.Environment):
    """Walks for `length` steps. A step pays 1 if its action, from 3 to 4, is 3 plus the sign that was shown."""

    def __init__(self, length=3, last_discount=0.0):
        self.length, self.last_discount, self.is_closed = length, last_discount, False
        self._rng, self._buffer = np.random.default_rng(), np.zeros(2, np.float32)

    def seed(self, seed):
        self._rng = np.random.default_rng(seed)

    def observation_spec(self):
        return specs.Array((2,), np.float32)

    def action_spec(self):
        return specs.BoundedArray((), np.int32, 3, 4)

    def reset(self):
        self._buffer[:] = 0, self._rng.integers(2)
        return dm_env.restart(self._buffer)

    def step(self, action):
        reward = float(self.action_spec().validate(action) == 3 + self._buffer[1])
        self._buffer[:] = self._buffer[0] + 1, self._rng.integers(2)
        if self._buffer[0] < self.length:
            return dm_env.transition(reward, self._buffer)
        return dm_env.truncation(reward, self._buffer, self.last_discount)

    def render(self):
        return np.full((16, 16, 3), 50 * self._buffer[0], np.uint8)

    def close(self):
        self.is_closed = True


class Scripted(dm_env.Environment):
    """Has any specs, checks its actions against them, and answers each step with the same fields."""

    def __init__(self, observation_spec=None, action_spec=None, observation=None, **fields):
        self._observation_spec = specs.Array((), float) if observation_spec is None else observation_spec
        self._action_spec = specs.DiscreteArray(3) if action_spec is None else action_spec
        self.answer = dm_env.transition(1.0, 0.0 if observation is None else observation)._replace(**fields)
        self.actions = []

    def seed(self, seed):
        pass

    def observation_spec(self):
        return self._observation_spec

    def action_spec(self):
        return self._action_spec

    def reset(self):
        return dm_env.restart(self.answer.observation)

    def step(self, action):
        self.actions.append(action)
        return self.answer


@dataclasses.dataclass
class Spec:
    """TF-Agents' `ArraySpec`."""

    shape: tuple
    dtype: np.dtype


@dataclasses.dataclass
class BoundedSpec(Spec):
    minimum: float
    maximum: float


TimeStep = collections.namedtuple("TimeStep", "step_type reward discount observation")
INT, FLOAT = np.dtype(np.int32), np.dtype(np.float32)


class PyEnvironment:
    """What TF-Agents' base class does for a subclass that leaves it alone."""

    batched, batch_size = False, None

    def seed(self, seed):
        raise NotImplementedError

    def get_info(self):
        raise NotImplementedError

    def render(self, mode="rgb_array"):
        raise NotImplementedError

    def close(self):
        pass


class Shelf(PyEnvironment):
    """Two steps. Action 2 would pay most, but is forbidden. With a `batch_size`, all arrays have that axis."""

    def __init__(self, mask_key="valid_actions", batch_size=None):
        self.mask_key, self.batch_size, self.batched, self.price = mask_key, batch_size, batch_size is not None, 1.0

    def seed(self, seed):
        self.seeded = seed

    def observation_spec(self):
        return {"left": BoundedSpec((), INT, 0, 2), self.mask_key: Spec((3,), INT)}

    def action_spec(self):
        return BoundedSpec((), INT, 0, 2)

    def reset(self):
        self._left = 2
        return self._time_step(0, 0.0)

    def step(self, action):
        assert action.dtype == INT and action.shape == (1,) * self.batched and action.item() != 2
        self._left, self._last = self._left - 1, action.item()
        return self._time_step(1 if self._left else 2, self.price * self._last)

    def get_info(self):
        return {"sold": self._batch(self._last, FLOAT)}

    def render(self, mode):
        assert mode == "rgb_array"
        return self._batch(np.zeros((8, 8, 3)), np.uint8)

    def _batch(self, value, dtype):
        return np.asarray([value] if self.batched else value, dtype)

    def _time_step(self, kind, reward):
        obs = {"left": self._batch(self._left, INT), self.mask_key: self._batch([1, 1, 0], INT)}
        return TimeStep(self._batch(kind, INT), self._batch(reward, FLOAT), self._batch(kind != 2, FLOAT), obs)


class Wrapper(PyEnvironment):
    """Like TF-Agents' wrappers, it shows the attributes of what it wraps, but sets its own."""

    def __init__(self, env):
        self._env = env

    def __getattr__(self, name):
        return getattr(self._env, name)

    def wrapped_env(self):
        return self._env
