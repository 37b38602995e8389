"""`EarlyReset`: the reset that looks for a mask when a run is made, and whether it still holds at the first sample."""

import collections
import itertools
from collections.abc import Iterator

import gymnasium
import numpy as np

from tfrl.spaces import Leaves

_MOST_PARTS = 1000  # Of one container or array. An environment may hold a whole data set.


class EarlyReset:
    """Spares the first sample a second reset, which may be costly, or be counted.

    Args:
        env: The environment, which has just been reset.
        seed: That of the reset.
        obs: What it gave.
    """

    def __init__(self, env: gymnasium.Env, seed: int, obs: Leaves) -> None:
        self._env, self._seed, self.obs = env, seed, obs
        self._held = _held_by(env)  # Kept, so that no new object gets the id of one of them.
        self._marks = list(map(_mark, self._held))

    def stands_for(self, seed: int | None) -> bool:
        """False if the user has since played the environment, or changed it."""
        return seed == self._seed and self._marks == list(map(_mark, _held_by(self._env)))


def _held_by(env: gymnasium.Env) -> list[object]:
    """The attributes of `env` and its wrappers, and what those hold in turn, as a simulator or a dict does."""
    own = list(_parts(env))
    inner = _held_by(env.env) if isinstance(env, gymnasium.Wrapper) else []
    return [*own, *itertools.chain.from_iterable(map(_parts, own)), *inner]


def _parts(holder: object) -> Iterator[object]:
    if isinstance(holder, list | collections.deque):
        return itertools.islice(holder, _MOST_PARTS)
    named = holder if isinstance(holder, dict) else getattr(holder, "__dict__", {})
    return itertools.islice(named.values(), _MOST_PARTS)


def _mark(value: object) -> int:
    return hash(value.flat[:_MOST_PARTS].tobytes()) if isinstance(value, np.ndarray) else id(value)
