"""N environments behind one way of stepping, whatever their kind and autoreset mode."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers

from tfrl import nests, spaces
from tfrl.envs.members import call_each, call_member, has_member
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Nest
from tfrl.spaces.checks import SpaceChecker

# How an episode's end is to be logged, where the rewards and flags do not tell: (return, length) from the
# environment's own record, or None if only a life was lost and the game goes on.
Report = tuple[float, int] | None

_FINAL = ("final_obs", "final_info")


class Step(NamedTuple):
    """One step of N environments. Nothing in it is memory that an environment may reuse."""

    obs: Any  # To act on next: after an episode's end, usually the first of a new one.
    new_obs: Any  # The true successor: after an episode's end, its final observation.
    rewards: Any  # This and the flags: a sequence or an array of N.
    terminateds: Any
    truncateds: Any
    valid: np.ndarray | None  # False where this was no real step. None: all were.
    infos: list[dict[str, Any]]
    reports: dict[int, Report]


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

    def step(self, actions: Any, active: np.ndarray | None = None) -> Step:
        """Steps, and starts new episodes. Where `active` [N] is false an environment may be left alone."""
        raise NotImplementedError

    def has(self, name: str) -> bool:
        """Whether the environments, or wrappers of them, have this attribute."""
        raise NotImplementedError

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        raise NotImplementedError

    def close(self) -> None:
        raise NotImplementedError


class EnvList(Envs):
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

    def step(self, actions: Any, active: np.ndarray | None = None) -> Step:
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
        return Step(obs, new_obs, rewards, terminateds, truncateds, active, list(infos), reports)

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
        _explain_old_reset(error)
        raise
    if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
        raise DataError("The environment's reset() must return (observation, info), as in Gymnasium.")
    return result


def _explain_old_reset(error: TypeError) -> None:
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


class Vectorized(Envs):
    """A Gymnasium `VectorEnv`, in any autoreset mode. With `end_at_life_loss`, `info["lives"]` ends episodes."""

    def __init__(self, env: VectorEnv, owned: bool, end_at_life_loss: bool = False) -> None:
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space, owned)
        self.env = env
        # Sync and Async write their mode into a dict that all environments of a class share, so ask them first.
        mode = getattr(env.unwrapped, "autoreset_mode", None) or env.metadata.get("autoreset_mode", "NextStep")
        self._mode = AutoresetMode(mode)
        self.has_dummy_steps = self._mode is AutoresetMode.NEXT_STEP
        self._ended = np.zeros(env.num_envs, bool)
        self._end_at_life_loss = end_at_life_loss
        self._lives: Any = None
        inner: Any = env.unwrapped
        has_envs = isinstance(inner, SyncVectorEnv | AsyncVectorEnv)
        self._has_recorders = has_envs and all(inner.call("has_wrapper_attr", "episode_lengths"))
        self._unrecorded: list[int] = []  # Environments whose last step ended an episode that their recorder did not.

    def _own(self, obs: Any) -> Any:
        return nests.map_leaves(np.array, self._check(obs))

    def reset(self, seed: int | None) -> Any:
        try:
            obs, info = self.env.reset(seed=seed)
        except TypeError as error:
            _explain_old_reset(error)
            raise
        self._ended[:], self._unrecorded = False, []
        self._lives = np.array(info["lives"]) if self._end_at_life_loss else None
        return self._own(obs)

    def step(self, actions: Any, active: np.ndarray | None = None) -> Step:
        obs, rewards, terminateds, truncateds, info = self.env.step(nests.map_leaves(np.array, actions))
        obs = new_obs = self._own(obs)
        terminateds, truncateds = np.array(terminateds, bool), np.array(truncateds, bool)
        ended, valid = terminateds | truncateds, None
        if isinstance(info, list):  # Under `DictInfoToList`.
            infos = [copied_info({key: each[key] for key in each if key not in _FINAL}) for each in info]
        else:
            infos = [_unbatched(info, index) for index in range(self.num_envs)]
        if self._mode is AutoresetMode.NEXT_STEP:
            valid, self._ended = ~self._ended, ended
        elif ended.any():
            # The vector `RecordEpisodeStatistics` takes a reset of some for one of all, or skips the next step.
            records = [
                (each, each.episode_returns * ~ended, each.episode_lengths * ~ended) for each in self._recorders()
            ]
            if self._mode is AutoresetMode.DISABLED:
                obs = self._own(self.env.reset(options={"reset_mask": ended.copy()})[0])
            else:
                new_obs = self._with_finals(obs, info, infos, ended)
            for recorder, returns, lengths in records:
                recorder.episode_returns, recorder.episode_lengths = returns, lengths
                recorder.prev_dones = np.zeros_like(ended)
        reports = self._reports(infos, ended, truncateds)
        if self._end_at_life_loss:
            lost, self._lives = (info["lives"] < self._lives) & ~ended, np.array(info["lives"])
            terminateds |= lost
            reports |= dict.fromkeys(np.flatnonzero(lost).tolist())
        return Step(obs, new_obs, np.array(rewards, float), terminateds, truncateds, valid, infos, reports)

    def _recorders(self) -> list[vector_wrappers.RecordEpisodeStatistics]:
        layers = [self.env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        return [layer for layer in layers if isinstance(layer, vector_wrappers.RecordEpisodeStatistics)]

    def _with_finals(self, obs: Any, info: Any, infos: list[dict[str, Any]], ended: np.ndarray) -> Any:
        """`obs` with the last observation of each episode that ended. Their `infos` become the last ones too."""
        new_obs = nests.map_leaves(np.array, obs)
        for index in np.flatnonzero(ended).tolist():
            if isinstance(info, list):
                final, last = info[index]["final_obs"], copied_info(info[index].get("final_info", infos[index]))
            else:
                final = info["final_obs"][index]
                last = _unbatched(info["final_info"], index) if "final_info" in info else infos[index]
            final = self._checker(final, "The environment's final observation", 0)
            for path, _ in self._checker.leaves:
                spaces.pick(new_obs, path)[index] = spaces.pick(final, path)
            if "episode" in infos[index]:
                last.setdefault("episode", infos[index]["episode"])
            infos[index] = last
        return new_obs

    def _reports(self, infos: list[dict[str, Any]], ended: np.ndarray, truncateds: np.ndarray) -> dict[int, Report]:
        if self._unrecorded:
            # If the recorder started over all the same, then a wrapper outside it ends whole games, not lives.
            lengths = cast(Any, self.env.unwrapped).get_attr("episode_lengths")
            if_new = 0 if self._mode is AutoresetMode.NEXT_STEP else 1
            self._has_recorders = all(lengths[i] > if_new or "episode" in infos[i] for i in self._unrecorded)
        reports: dict[int, Report] = {}
        for index in np.flatnonzero(ended).tolist():
            if isinstance(record := infos[index].get("episode"), dict) and {"r", "l"} <= record.keys():
                reports[index] = float(record["r"]), int(record["l"])
            elif self._has_recorders and not truncateds[index]:
                reports[index] = None
        self._unrecorded = [index for index, report in reports.items() if report is None]
        return reports

    def has(self, name: str) -> bool:
        return has_member(self.env, name)

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return call_each(self.env, name, *args, **kwargs)

    def close(self) -> None:
        if self.owned:
            self.env.close()


def _unbatched(info: dict[str, Any], index: int) -> dict[str, Any]:
    """One environment's part of a vector `info`, in which `_key` says who has `key`."""
    own = {}
    for key, values in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if is_mask or key in _FINAL or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        own[key] = (
            _unbatched(values, index) if isinstance(values, dict) else values[index] if np.ndim(values) else values
        )
    return copied_info(own)
