"""A user's own `AsyncVectorEnv`, which is of no more use once one of its processes has failed."""

import contextlib
import functools
import multiprocessing
import warnings
from collections.abc import Callable, Iterator
from typing import cast

import numpy as np
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from tfrl.envs.faults import EnvError
from tfrl.envs.stepping import Step, Vectorized
from tfrl.errors import DataError
from tfrl.nests import Nest

_KILL_S = 5.0
_WAITS = ("reset_wait", "step_wait")


class AsyncVectorized(Vectorized):
    """After a fault it is closed, and the next `reset` calls `make` for another. An object has no `make`."""

    def __init__(self, env: VectorEnv, make: Callable[[], VectorEnv] | None, timeout_s: float) -> None:
        super().__init__(env, owned=make is not None)
        self._make, self._timeout_s, self._has_failed = make, timeout_s, False

    def reset(self, seed: int | None) -> Nest:
        if self._has_failed:
            if self._make is None:
                raise EnvError("This AsyncVectorEnv has failed. Pass a callable that makes it, to have it replaced.")
            self.env, self._has_failed = self._make(), False
        with self._watched("reset"):
            return super().reset(seed)

    def step(self, actions: Nest, active: np.ndarray | None = None) -> Step:
        with self._watched("step"):
            return super().step(actions, active)

    @contextlib.contextmanager
    def _watched(self, method: str) -> Iterator[None]:
        inner = cast(AsyncVectorEnv, self.env.unwrapped)
        # No timeout passes through `step`, or through the wrappers around it.
        vars(inner).update({name: functools.partial(getattr(inner, name), timeout=self._timeout_s) for name in _WAITS})
        try:
            yield
        except DataError:
            raise
        except BaseException as error:
            if self.owned or isinstance(error, Exception):
                self._end(inner)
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

    def _end(self, inner: AsyncVectorEnv) -> None:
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
                self._end(inner)
