"""N environments behind one way of stepping, whatever their kind and autoreset mode."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from tfrl import spaces
from tfrl.errors import ConfigError, DataError, TfrlError
from tfrl.nests import Nest
from tfrl.spaces.checks import SpaceChecker

# How an episode's end is to be logged, where the rewards and flags do not tell: (return, length) from the
# environment's own record, or None if only a life was lost and the game goes on.
EpisodeReport = tuple[float, int] | None


class EnvError(TfrlError):
    """An environment's process raised, died or hung. Unlike tfrl's other errors, a new environment may mend it."""


class EnvStep(NamedTuple):
    """One step of N environments. Nothing in it is memory that an environment may reuse."""

    obs: Any  # To act on next: after an episode's end, usually the first of a new one.
    new_obs: Any  # The true successor: after an episode's end, its final observation.
    rewards: Any  # This and the flags: a sequence or an array of N.
    terminateds: Any
    truncateds: Any
    valid: np.ndarray | None  # False where this was no real step. None: all were.
    infos: list[dict[str, Any]]
    reports: dict[int, EpisodeReport]


class Envs:
    """The interface. Observations come back checked against the space."""

    has_dummy_steps = False  # Those that only reset, and are not `valid`.

    def __init__(self, num_envs: int, observation_space: Any, action_space: Any, owned: bool) -> None:
        self.num_envs, self.observation_space, self.action_space = num_envs, observation_space, action_space
        self.owned = owned  # False for an object of the user's, which is theirs to close and cannot be copied.
        self._checker = SpaceChecker(observation_space, "observation space")

    def _check(self, obs: Any) -> Any:
        return self._checker(obs, "The environment's observation")

    def reset(self, seed: int | None) -> Any:
        raise NotImplementedError

    def first_info(self, seed: int) -> Mapping[str, object]:
        """The info that `reset(seed)` will find in the first environment. Empty where one cannot be asked alone."""
        return {}

    def step(self, actions: Any, active: np.ndarray | None = None) -> EnvStep:
        """Steps, and starts new episodes. Where `active` [N] is false an environment may be left alone."""
        raise NotImplementedError

    def has(self, name: str) -> bool:
        """Whether the environments, or wrappers of them, have this attribute."""
        raise NotImplementedError

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class SyncEnvs(Envs):
    """Plain environments in this process. A quarter quicker than `SyncVectorEnv`, and each can wait."""

    def __init__(self, envs: list[gymnasium.Env], owned: bool) -> None:
        super().__init__(len(envs), envs[0].observation_space, envs[0].action_space, owned)
        if len({id(env.unwrapped) for env in envs}) < len(envs):
            raise ConfigError("The environment's callable returns the same object twice. Make a new one each time.")
        self.envs = envs
        self._recorders = [_recorder(env) for env in envs]
        self._nested_obs = isinstance(self.observation_space, gymnasium.spaces.Dict | gymnasium.spaces.Tuple)
        self._obs: list[Any] = []
        self._begun: dict[int | None, Nest] = {}  # By its seed, the observation of a reset that was made early.

    def _copy(self, obs: Any) -> Any:
        return self._checker.parts(obs, "The environment's observation") if self._nested_obs else np.array(obs)

    def _stack(self, rows: list[Any]) -> Any:
        if self._nested_obs:
            return self._check(spaces.pack(self.observation_space, map(list, zip(*rows, strict=True))))
        return self._check(rows)

    def reset(self, seed: int | None) -> Any:
        seeds = [None if seed is None else seed + index for index in range(self.num_envs)]
        begun, self._begun = [self._begun[seed]] if seed in self._begun else [], {}
        self._obs = begun + [self._reset(self.envs[index], seeds[index]) for index in range(len(begun), self.num_envs)]
        return self._stack(self._obs)

    def first_info(self, seed: int) -> Mapping[str, object]:
        obs, info = checked_reset(self.envs[0], seed)
        self._begun = {seed: self._copy(obs)}  # A simulator's reset may be costly, or count its episodes.
        return info

    def _reset(self, env: gymnasium.Env, seed: int | None) -> Any:
        return self._copy(checked_reset(env, seed)[0])

    def step(self, actions: Any, active: np.ndarray | None = None) -> EnvStep:
        results: list[tuple[Any, ...]] = []
        reports, finals = {}, {}
        for index, (env, action) in enumerate(zip(self.envs, each_row(actions), strict=True)):
            if active is not None and not active[index]:
                results.append((0.0, False, False, {}))
                continue
            result = env.step(action)
            if len(result) != 5:
                raise DataError("The environment's step() must return (obs, reward, terminated, truncated, info).")
            obs, reward, terminated, truncated, info = result
            reward = reward if type(reward) is float else as_reward(reward)
            results.append((reward, bool(terminated), bool(truncated), copied_info(info) if info else {}))
            self._obs[index] = self._copy(obs)
            if terminated or truncated:
                finals[index] = self._obs[index]
                recorder = self._recorders[index]
                record = None if recorder is None else (float(recorder.episode_returns), recorder.episode_lengths)
                self._obs[index] = self._reset(env, None)
                if record is not None:
                    reports[index] = record if "episode" in info or recorder.episode_lengths < record[1] else None
        obs = self._stack(self._obs)
        new_obs = self._stack([finals.get(index, each) for index, each in enumerate(self._obs)]) if finals else obs
        rewards, terminateds, truncateds, infos = zip(*results, strict=True)
        return EnvStep(obs, new_obs, rewards, terminateds, truncateds, active, list(infos), reports)

    def has(self, name: str) -> bool:
        return has_member(self.envs[0], name)

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        self._begun = {}  # The call may change how an episode starts.
        return [call_member(env, name, *args, **kwargs) for env in self.envs]

    def close(self) -> None:
        for env in self.envs if self.owned else ():
            env.close()


def checked_reset(env: gymnasium.Env, seed: int | None) -> tuple[Nest, dict[str, object]]:
    try:
        result = env.reset() if seed is None else env.reset(seed=seed)
    except TypeError as error:
        explain_old_reset(error)
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise DataError("The environment's reset() must return (observation, info), as in Gymnasium.")
    return result


def explain_old_reset(error: TypeError) -> None:
    if re.search(r"reset\(\) got an unexpected keyword argument '(seed|options)'", str(error)):
        raise DataError(
            "The environment's reset() must take `seed` and `options`, and return (observation, info), as in "
            "Gymnasium: def reset(self, *, seed=None, options=None)."
        ) from error


def each_row(actions: Any) -> list[Any]:
    """Each environment's action. Arrays are copies, since some environments change their action in place."""
    if isinstance(actions, dict):
        return [dict(zip(actions, row, strict=True)) for row in each_row(tuple(actions.values()))]
    if isinstance(actions, tuple):
        return list(zip(*map(each_row, actions), strict=True))
    if actions.ndim == 1 and actions.dtype.kind != "f":
        return actions.tolist()
    return [actions[index, ...].copy() for index in range(len(actions))]


def as_reward(reward: Any) -> float:
    try:
        return float(reward.item() if isinstance(reward, np.ndarray) else reward)
    except (TypeError, ValueError):
        raise DataError(f"The environment's reward must be one number, not {reward!r}.") from None


def copied_info(info: dict[str, Any]) -> dict[str, Any]:
    return {key: value.copy() if isinstance(value, np.ndarray) else value for key, value in info.items()}


def _recorder(env: Any) -> Any:
    """The innermost `RecordEpisodeStatistics`, which knows the score beneath any shaping wrappers."""
    found = None
    while isinstance(env, gymnasium.Wrapper):
        found = env if isinstance(env, gymnasium.wrappers.RecordEpisodeStatistics) else found
        env = env.env
    return found


def has_member(env: object, name: str) -> bool:
    if _holder(env, name) is not None:
        return True
    inner = env.unwrapped if isinstance(env, VectorEnv) else None
    return isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name))


def find_member(env: object, name: str) -> object | None:
    """The outermost attribute of that name, if there is one."""
    return getattr(_holder(env, name), name, None)


def call_member(env: object, name: str, *args: object, **kwargs: object) -> object:
    """The result of a method, or without arguments the value of an attribute."""
    if (holder := _holder(env, name)) is None:
        raise ConfigError(f"The environment {env} has no method {name!r}.")
    if callable(member := getattr(holder, name)):
        return member(*args, **kwargs)
    if args or kwargs:
        raise ConfigError(f"The environment's {name} is no method. To set it, call set_wrapper_attr with its name.")
    return member


def call_each(env: VectorEnv, name: str, *args: object, **kwargs: object) -> list[object]:
    """`call_member` on each copy. Where one object steps them all, its one result stands for each."""
    inner = env.unwrapped
    # Asked first, since a subprocess in which a call fails is lost.
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return list(inner.call(name, *args, **kwargs))
    return [call_member(env, name, *args, **kwargs)] * env.num_envs


def _holder(env: object, name: str) -> object | None:
    while not hasattr(env, name):
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            return None
        env = env.env
    return env
