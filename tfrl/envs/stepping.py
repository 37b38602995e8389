"""The interface to N Gymnasium environments, its in-process implementation, and access to an environment's members."""

import abc
import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import gymnasium
import numpy as np
from gymnasium import Space
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.wrappers import RecordEpisodeStatistics

from tfrl import spaces
from tfrl.envs.early_reset import EarlyReset
from tfrl.errors import ConfigError, DataError, TfrlError
from tfrl.nests import Columns, Nest
from tfrl.spaces import Leaves
from tfrl.spaces.checks import SpaceChecker

# What to log for an episode's end, where wrappers make the rewards and flags misleading: (return, length) from the
# environment's `RecordEpisodeStatistics`, or None if only a life was lost and the game goes on.
EpisodeReport = tuple[float, int] | None

OBSERVATION = "The environment's observation"  # As errors name it.


class EnvError(TfrlError):
    """An environment's process raised, died or hung. Unlike tfrl's other errors, a new environment may cure it."""


class EnvStep(NamedTuple):
    """The result of one step of N environments. Its arrays are copies, which no environment can overwrite."""

    obs: Nest  # [N, ...], to act on next. After an episode's end, usually the first of a new one.
    new_obs: Nest  # [N, ...], the true successor. After an episode's end, its final observation.
    rewards: Sequence[float] | np.ndarray  # [N]
    terminateds: Sequence[bool] | np.ndarray  # [N]
    truncateds: Sequence[bool] | np.ndarray  # [N]
    valid: np.ndarray | None  # [N]: false where an environment only reset, or was left alone. None: all true.
    infos: list[Columns]
    reports: dict[int, EpisodeReport]  # By the index of the environment.


class Envs(abc.ABC):
    """N Gymnasium environments that are stepped together. Observations come back checked against the space.

    Args:
        num_envs: N.
        observation_space: That of one environment.
        action_space: That of one environment.
        owned: False for an object that the user passed in, which tfrl neither closes nor can make again.
    """

    def __init__(self, num_envs: int, observation_space: Space, action_space: Space, owned: bool) -> None:
        self.num_envs, self.observation_space, self.action_space = num_envs, observation_space, action_space
        self.owned = owned
        self._checker = SpaceChecker(observation_space, "observation space")

    @abc.abstractmethod
    def reset(self, seed: int | None) -> Nest:
        """Starts new episodes, and returns their observations [N, ...]. Environment i is seeded with `seed` + i."""

    def first_info(self, seed: int) -> Mapping[str, object]:
        """The `info` that `reset(seed)` will find in the first environment. Empty if it cannot be reset alone."""
        return {}

    @abc.abstractmethod
    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        """Takes `actions` [N, ...], and restarts episodes that end. It may skip those where `active` [N] is false."""

    @abc.abstractmethod
    def has(self, name: str) -> bool:
        """Whether the environments, or their wrappers, have the attribute `name`."""

    @abc.abstractmethod
    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        """Calls the method `name` of each environment, or reads that attribute, and returns the N results."""

    @abc.abstractmethod
    def close(self) -> None:
        """Closes the environments, if they are `owned`."""


class SyncEnvs(Envs):
    """Steps `envs` one after another in this process.

    It is a quarter quicker than Gymnasium's `SyncVectorEnv`, and can leave some environments alone in a step.
    """

    def __init__(self, envs: list[gymnasium.Env], owned: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, owned)
        self.envs = envs
        self._recorders = [_episode_recorder(env) for env in envs]
        self._obs: list[Leaves] = []
        self._early_reset: EarlyReset | None = None

    def _copy(self, obs: Nest) -> Leaves:
        return self._checker.copy_leaves(obs, OBSERVATION)

    def _stack(self, rows: list[Leaves]) -> Nest:
        return self._checker(stacked(self.observation_space, rows), OBSERVATION)

    def reset(self, seed: int | None) -> Nest:
        early, self._early_reset = self._early_reset, None
        self._obs = [early.obs] if early is not None and early.stands_for(seed) else []
        for index in range(len(self._obs), self.num_envs):
            self._obs.append(self._reset(self.envs[index], None if seed is None else seed + index))
        return self._stack(self._obs)

    def first_info(self, seed: int) -> Mapping[str, object]:
        obs, info = checked_reset(self.envs[0], seed)
        self._early_reset = EarlyReset(self.envs[0], seed, self._copy(obs))
        return info

    def _reset(self, env: gymnasium.Env, seed: int | None) -> Leaves:
        return self._copy(checked_reset(env, seed)[0])

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        results: list[tuple[float, bool, bool, Columns]] = []
        reports, finals = {}, {}
        for index, (env, action) in enumerate(zip(self.envs, each_row(actions), strict=True)):
            if active is not None and not active[index]:
                results.append((0.0, False, False, {}))
                continue
            result = env.step(action)
            if len(result) != 5:
                raise DataError("The environment's step() must return (obs, reward, terminated, truncated, info).")
            obs, reward, terminated, truncated, info = result
            results.append((as_reward(reward), bool(terminated), bool(truncated), copied_info(info) if info else {}))
            self._obs[index] = self._copy(obs)
            if terminated or truncated:
                finals[index] = self._obs[index]
                recorder = self._recorders[index]
                record = None if recorder is None else (float(recorder.episode_returns), recorder.episode_lengths)
                self._obs[index] = self._reset(env, None)
                if recorder is not None and record is not None:
                    # If the reset did not reach the recorder, a wrapper above it ended only a life.
                    reports[index] = record if "episode" in info or recorder.episode_lengths < record[1] else None
        obs = self._stack(self._obs)
        new_obs = self._stack([finals.get(index, each) for index, each in enumerate(self._obs)]) if finals else obs
        rewards, terminateds, truncateds, infos = zip(*results, strict=True)
        return EnvStep(obs, new_obs, rewards, terminateds, truncateds, active, list(infos), reports)

    def has(self, name: str) -> bool:
        return has_member(self.envs[0], name)

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        self._early_reset = None  # The call may change how an episode starts.
        return [call_member(env, name, *args, **kwargs) for env in self.envs]

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            env.close()


class SetterCalls:
    """The latest call of each of an environment's `set_...` methods, in order, to be repeated on a replacement."""

    def __init__(self) -> None:
        self._calls: dict[tuple[object, ...], tuple[str, tuple[object, ...], Columns]] = {}

    def note(self, name: str, args: tuple[object, ...], kwargs: Columns) -> None:
        """Takes a call that has succeeded."""
        if name.startswith("set_"):
            # The first of several arguments may say what is set, as in `set_wrapper_attr`.
            target = args[0] if args and len(args) + len(kwargs) > 1 and isinstance(args[0], str | int) else None
            self._calls.pop(key := (name, target, *sorted(kwargs)), None)
            self._calls[key] = copy.deepcopy((name, args, kwargs))

    def __iter__(self) -> Iterator[tuple[str, tuple[object, ...], Columns]]:
        return iter(list(self._calls.values()))


def checked_reset(env: gymnasium.Env | VectorEnv, seed: int | None) -> tuple[Nest, Columns]:
    """Resets `env`, and explains a `reset` that follows the old Gym API."""
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except TypeError as error:
        if not re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
            raise
        raise DataError(
            "The environment's reset() must take `seed` and `options`, and return (observation, info), as in "
            "Gymnasium: def reset(self, *, seed=None, options=None)."
        ) from error
    # Gymnasium's vector wrapper `DictInfoToList` gives a list of infos.
    info_type = dict | list if isinstance(env, VectorEnv) else dict
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], info_type)):
        raise DataError("The environment's reset() must return (observation, info), as in Gymnasium.")
    return result


def stacked(space: Space, rows: list[Leaves]) -> Nest:
    """Several values of `space` as one nest with a list for each leaf, which a `SpaceChecker` turns into arrays."""
    return spaces.pack(space, map(list, zip(*rows, strict=True)))


def each_row(actions: Nest) -> list[Nest]:
    """Splits `actions` [N, ...] into N actions. Arrays are copies, since some environments change them in place."""
    if isinstance(actions, dict):
        return [dict(zip(actions, row, strict=True)) for row in each_row(tuple(actions.values()))]
    if isinstance(actions, tuple):
        return list(zip(*map(each_row, actions), strict=True))
    if actions.ndim == 1 and actions.dtype.kind != "f":
        return actions.tolist()
    return [actions[index, ...].copy() for index in range(len(actions))]


def as_reward(reward: Nest) -> float:
    """An environment's `reward`, which may be an array of one element, as a float."""
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise DataError(f"The environment's reward must be one number, not {reward!r}.") from None


def copied_info(info: Columns) -> Columns:
    """A copy of `info` and of the arrays in it, which an environment may overwrite in its next step."""
    return {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in info.items()}


def _episode_recorder(env: gymnasium.Env) -> RecordEpisodeStatistics | None:
    """The innermost `RecordEpisodeStatistics`, which knows the score beneath any shaping wrappers."""
    found = None
    while isinstance(env, gymnasium.Wrapper):
        found = env if isinstance(env, RecordEpisodeStatistics) else found
        env = env.env
    return found


def has_member(env: object, name: str) -> bool:
    """Whether `env`, or anything that it wraps, has the attribute `name`."""
    return _holder(env, name) is not None


def find_member(env: object, name: str) -> object | None:
    """The attribute `name` of `env`, or of the outermost thing that it wraps and that has one. Otherwise None."""
    return getattr(_holder(env, name), name, None)


def call_member(env: object, name: str, *args: object, **kwargs: object) -> object:
    """Calls the method `name` of `env`, beneath any wrappers. Without arguments, it also reads a plain attribute."""
    if (holder := _holder(env, name)) is None:
        raise ConfigError(f"The environment {env} has no method {name!r}.")
    if callable(member := getattr(holder, name)):
        return member(*args, **kwargs)
    if args or kwargs:
        raise ConfigError(f"The environment's {name} is no method. To set it, call set_wrapper_attr with its name.")
    return member


def _holder(env: object, name: str) -> object | None:
    while not hasattr(env, name):
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            return None
        env = env.env
    return env
