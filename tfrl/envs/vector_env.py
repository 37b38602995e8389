"""A user's Gymnasium `VectorEnv` behind the `Envs` interface."""

import contextlib
import functools
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper
from gymnasium.wrappers import vector as vector_wrappers

from tfrl import nests, spaces
from tfrl.envs.autoreset import NextStepCheck, declared_mode
from tfrl.envs.stepping import (
    OBSERVATION,
    EnvError,
    Envs,
    EnvStep,
    EpisodeReport,
    SetterCalls,
    call_member,
    checked_reset,
    copied_info,
    has_member,
)
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest

_FINAL_OBS_KEYS = ("final_obs", "final_observation", "terminal_observation")  # Gymnasium's, its older one, SuperSuit's.
_FINAL_KEYS = (*_FINAL_OBS_KEYS, "final_info")
_SPACES = ("observation_space", "action_space")
_KILL_S = 5.0
_WAITS = ("reset_wait", "step_wait")


class VectorEnvAdapter(Envs):
    """Steps a Gymnasium `VectorEnv` in any autoreset mode.

    Args:
        env: The vector environment, with any wrappers.
        owned: Whether `close` closes it.
        end_at_life_loss: Whether a drop in Atari's `info["lives"]` terminates an episode for learning.
    """

    def __init__(self, env: VectorEnv, owned: bool, end_at_life_loss: bool = False) -> None:
        # SuperSuit's have no single spaces. Their `observation_space` and `action_space` are those of one environment.
        single = [getattr(env, f"single_{name}" if hasattr(env, f"single_{name}") else name) for name in _SPACES]
        super().__init__(env.num_envs, single[0], single[1], owned)
        self.env = env
        declared = declared_mode(env)
        self._mode = declared or AutoresetMode.NEXT_STEP
        self._mode_check = None if declared else NextStepCheck()
        self._ended = np.zeros(env.num_envs, bool)
        self._end_at_life_loss = end_at_life_loss
        self._lives: np.ndarray | None = None
        self._has_recorders = self._each_has("episode_lengths")  # Each has its own `RecordEpisodeStatistics`.
        self._unrecorded: list[int] = []  # Environments whose last step ended an episode that their recorder did not.

    def _checked_copy(self, obs: Nest) -> Nest:
        return nests.map_leaves(np.array, self._checker(obs, OBSERVATION))

    def reset(self, seed: int | None) -> Nest:
        obs, info = checked_reset(self.env, seed)
        self._ended[:], self._unrecorded = False, []
        self._lives = np.array(info["lives"]) if self._end_at_life_loss else None
        obs = self._checked_copy(obs)
        if self._mode_check is not None:
            self._mode_check.reset(obs)
        return obs

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        obs, rewards, terminateds, truncateds, info = self.env.step(nests.map_leaves(np.array, actions))
        obs = new_obs = self._checked_copy(obs)
        terminateds, truncateds = np.array(terminateds, bool), np.array(truncateds, bool)
        ended, valid = terminateds | truncateds, None
        if isinstance(info, list):  # Under `DictInfoToList`.
            infos = [copied_info({key: each[key] for key in each if key not in _FINAL_KEYS}) for each in info]
        else:
            infos = [_unbatched(info, index) for index in range(self.num_envs)]
        if self._mode_check is not None:
            self._mode_check.step(obs, np.asarray(rewards), ended, self._ended)
            if any(_final_obs(info, index) is not None for index in np.flatnonzero(ended).tolist()):
                self._mode, self._mode_check = AutoresetMode.SAME_STEP, None
        if self._mode is AutoresetMode.NEXT_STEP:
            valid, self._ended = ~self._ended, ended
        elif ended.any():
            # In these modes Gymnasium's vector `RecordEpisodeStatistics` forgets the episodes that go on, or skips
            # the next step. So its counts are put right after the reset.
            records = [
                (each, each.episode_returns * ~ended, each.episode_lengths * ~ended)
                for each in self._vector_recorders()
            ]
            if self._mode is AutoresetMode.DISABLED:
                obs = self._checked_copy(self.env.reset(options={"reset_mask": ended.copy()})[0])
            else:
                new_obs = self._with_finals(obs, info, infos, ended, terminateds)
            for recorder, returns, lengths in records:
                recorder.episode_returns, recorder.episode_lengths = returns, lengths
                recorder.prev_dones = np.zeros_like(ended)
        reports = self._reports(infos, ended, truncateds)
        if self._end_at_life_loss:
            lost, self._lives = (info["lives"] < self._lives) & ~ended, np.array(info["lives"])
            terminateds |= lost
            reports |= dict.fromkeys(np.flatnonzero(lost).tolist())
        return EnvStep(obs, new_obs, np.array(rewards, float), terminateds, truncateds, valid, infos, reports)

    def _vector_recorders(self) -> list[vector_wrappers.RecordEpisodeStatistics]:
        layers = [self.env]
        while isinstance(layers[-1], VectorWrapper):
            layers.append(layers[-1].env)
        return [layer for layer in layers if isinstance(layer, vector_wrappers.RecordEpisodeStatistics)]

    def _with_finals(
        self, obs: Nest, info: Nest, infos: list[Columns], ended: np.ndarray, terminateds: np.ndarray
    ) -> Nest:
        """`obs` with the last observation of each episode that ended. Their `infos` become the last ones too."""
        new_obs = nests.map_leaves(np.array, obs)
        for index in np.flatnonzero(ended).tolist():
            if isinstance(info, list):
                last = copied_info(info[index].get("final_info", infos[index]))
            else:
                last = _unbatched(info["final_info"], index) if "final_info" in info else infos[index]
            if (final := _final_obs(info, index)) is not None:
                final = self._checker(final, "The environment's final observation", 0)
                for path, _ in self._checker.leaves:
                    spaces.pick(new_obs, path)[index] = spaces.pick(final, path)
            elif not terminateds[index] or (isinstance(obs, dict) and "achieved_goal" in obs):
                # After a termination only hindsight reads it.
                raise DataError(
                    "This VectorEnv resets in the step that ends an episode, but its info lacks that episode's last "
                    'observation, which learning needs. Give it as info["final_obs"], with a row for each environment.'
                )
            if "episode" in infos[index]:
                last.setdefault("episode", infos[index]["episode"])
            infos[index] = last
        return new_obs

    def _reports(self, infos: list[Columns], ended: np.ndarray, truncateds: np.ndarray) -> dict[int, EpisodeReport]:
        """The scores that the environments recorded themselves, and the ends that were only a lost life."""
        if self._unrecorded:
            # If the recorder started over all the same, then a wrapper outside it ends whole games, not lives.
            lengths = cast(SyncVectorEnv, self.env.unwrapped).get_attr("episode_lengths")
            if_new = 0 if self._mode is AutoresetMode.NEXT_STEP else 1
            self._has_recorders = all(lengths[i] > if_new or "episode" in infos[i] for i in self._unrecorded)
        reports: dict[int, EpisodeReport] = {}
        for index in np.flatnonzero(ended).tolist():
            if isinstance(record := infos[index].get("episode"), dict) and {"r", "l"} <= record.keys():
                reports[index] = float(record["r"]), int(record["l"])
            elif self._has_recorders and not truncateds[index]:
                reports[index] = None
        self._unrecorded = [index for index, report in reports.items() if report is None]
        return reports

    def _each_has(self, name: str) -> bool:
        """Whether there are single environments inside, and all have this attribute."""
        inner = self.env.unwrapped
        return isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name))

    def has(self, name: str) -> bool:
        return has_member(self.env, name) or self._each_has(name)

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        if self._each_has(name):  # Asked first, since a subprocess in which a call fails is lost.
            return list(cast(SyncVectorEnv, self.env.unwrapped).call(name, *args, **kwargs))
        return [call_member(self.env, name, *args, **kwargs)] * self.num_envs

    def close(self) -> None:
        if self.owned:
            self.env.close()


def _final_obs(info: Nest, index: int) -> Nest:
    """The last observation of the episode that one environment has just ended, or None if `info` has none."""
    own = info[index] if isinstance(info, list) else info
    final = next((own[key] for key in _FINAL_OBS_KEYS if key in own), None)
    if final is None or own is not info:
        return final
    return nests.map_leaves(lambda leaf: leaf[index], final) if isinstance(final, dict) else final[index]


def _unbatched(info: Nest, index: int) -> Columns:
    """One environment's part of a vector `info`, in which `_key` says who has `key`."""
    if not isinstance(info, dict):  # Before Gymnasium 1.0, `final_info` was an array of dicts.
        return copied_info(info[index])
    own = {}
    for key, values in info.items():
        is_mask = str(key).startswith("_") and key[1:] in info
        if is_mask or key in _FINAL_KEYS or (f"_{key}" in info and not info[f"_{key}"][index]):
            continue
        own[key] = (
            _unbatched(values, index) if isinstance(values, dict) else values[index] if np.ndim(values) else values
        )
    return copied_info(own)


class AsyncVectorEnvAdapter(VectorEnvAdapter):
    """Steps an `AsyncVectorEnv`, which is unusable once one of its processes has raised, died or hung.

    Args:
        env: The vector environment, with any wrappers. After a fault its processes are killed.
        make: Makes its replacement at the next `reset`. None if the user passed the object itself.
        timeout_s: How long a step or a reset may take.
    """

    def __init__(self, env: VectorEnv, make: Callable[[], VectorEnv] | None, timeout_s: float) -> None:
        super().__init__(env, owned=make is not None)
        self._make, self._timeout_s, self._has_failed = make, timeout_s, False
        self._setters = SetterCalls()

    def reset(self, seed: int | None) -> Nest:
        if self._has_failed:
            if self._make is None:
                raise EnvError("This AsyncVectorEnv has failed. Pass a callable that makes it, to have it replaced.")
            self.env, self._has_failed = self._make(), False
            for name, args, kwargs in self._setters:
                self.call(name, *args, **kwargs)
        with self._reporting_faults("reset"):
            return super().reset(seed)

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        with self._reporting_faults("step"):
            return super().step(actions, active)

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        results = super().call(name, *args, **kwargs)
        self._setters.note(name, args, kwargs)
        return results

    @contextlib.contextmanager
    def _reporting_faults(self, method: str) -> Iterator[None]:
        inner = cast(AsyncVectorEnv, self.env.unwrapped)
        # `step` and `reset` take no timeout, so it is bound to the methods that they call.
        vars(inner).update({name: functools.partial(getattr(inner, name), timeout=self._timeout_s) for name in _WAITS})
        try:
            yield
        except DataError:
            raise
        except BaseException as error:
            if self.owned or isinstance(error, Exception):
                self._kill(inner)
            name = "A subprocess of the AsyncVectorEnv"
            if isinstance(error, multiprocessing.TimeoutError):
                limit = f"sample_timeout_s={self._timeout_s:g}"
                raise EnvError(f"{name} hung in {method}(): it was silent for over {limit}.") from None
            if isinstance(error, EOFError | BrokenPipeError | ConnectionResetError):
                raise EnvError(f"{name} died in {method}().") from error
            raise
        finally:
            for name in _WAITS:
                del vars(inner)[name]

    def _kill(self, inner: AsyncVectorEnv) -> None:
        self._has_failed = True
        for process in inner.processes:
            process.kill()
            process.join(_KILL_S)
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"):
            inner.close(terminate=True)
        inner.closed = True

    def close(self) -> None:
        if self.owned and not self._has_failed:
            inner = cast(AsyncVectorEnv, self.env.unwrapped)
            try:
                super().close()
            except (EOFError, ConnectionError):  # One died while it was idle.
                self._kill(inner)
