"""N environments, each in a process of its own, which may raise, die or hang.

Gymnasium's `AsyncVectorEnv` cannot be closed or used again after any of those, and waits for ever while it starts."""

import atexit
import contextlib
import multiprocessing
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from multiprocessing.reduction import ForkingPickler
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.vector.utils import CloudpickleWrapper

from tfrl import nests, spaces
from tfrl.envs.stepping import EnvError, Envs, EnvStep, SetterCalls, SyncEnvs
from tfrl.errors import TfrlError
from tfrl.nests import Nest

_START_S = 300.0  # Importing a script that loads TensorFlow is slow, and no sign of a hang.
_CLOSE_S = 5.0
# A spawned process imports the user's script first, and a framework that starts there would take a whole GPU.
_GPU_ON_DEMAND = {"TF_FORCE_GPU_ALLOW_GROWTH": "true", "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}


class _Worker(NamedTuple):
    process: BaseProcess
    pipe: Connection


class _Failure(NamedTuple):
    """An exception in a subprocess, in a form that can always be sent through a pipe."""

    summary: str
    traceback: str
    pickled: bytes  # Empty if the exception cannot be pickled.


class SubprocessEnvs(Envs):
    """Steps each environment in a spawned process. After a fault all are stopped, and the next call starts new ones.

    Args:
        make: Makes one environment. It is sent to each process with cloudpickle.
        like: An environment from `make`, whose spaces all must have. It may be closed.
        num_envs: The number of processes.
        timeout_s: How long a step, a reset or a call may take.
    """

    def __init__(self, make: Callable[[], gymnasium.Env], like: gymnasium.Env, num_envs: int, timeout_s: float) -> None:
        super().__init__(num_envs, like.observation_space, like.action_space, owned=True)
        self._make, self._timeout_s = make, timeout_s
        self._workers: list[_Worker] = []
        self._seed: int | None = None
        self._are_new, self._setters = True, SetterCalls()
        self._start()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # A forked child hangs if it runs TensorFlow.
        # At exit, multiprocessing would wait for a process that hangs.
        atexit.register(self.close)
        with self._stopping_on_failure():
            with _defaults_in_environment(_GPU_ON_DEMAND):
                for _ in range(self.num_envs):
                    ours, theirs = context.Pipe()
                    process = context.Process(
                        target=_worker_loop, args=(CloudpickleWrapper(self._make), theirs), daemon=True
                    )
                    with theirs:
                        process.start()
                    self._workers.append(_Worker(process, ours))
            found = self._replies(list(range(self.num_envs)), "while it started", max(self._timeout_s, _START_S))
            for index, theirs in enumerate(found):
                if not all(map(spaces.same, theirs, (self.observation_space, self.action_space))):
                    raise EnvError(f"Environment {index} has other spaces than the first: {theirs}.")
            for name, args, kwargs in self._setters:
                self.call(name, *args, **kwargs)

    def reset(self, seed: int | None) -> Nest:
        if self._are_new and seed is None and self._seed is not None:
            seed = self._seed + self.num_envs  # Replacements would otherwise be unseeded.
        self._seed = self._seed if seed is None else seed
        seeds = {index: (None if seed is None else seed + index,) for index in range(self.num_envs)}
        obs, self._are_new = _concat(self._request("reset", seeds)), False
        return obs

    def first_info(self, seed: int) -> Mapping[str, object]:
        return self._request("first_info", {0: (seed,)})[0]

    def step(self, actions: Nest, active: np.ndarray | None = None) -> EnvStep:
        requests = {index: _slice((actions, active), index) for index in range(self.num_envs)}
        steps: list[EnvStep] = self._request("step", requests)
        obs = _concat([step.obs for step in steps])
        has_ended = any(step.new_obs is not step.obs for step in steps)
        new_obs = _concat([step.new_obs for step in steps]) if has_ended else obs
        outcomes = ((step.rewards[0], step.terminateds[0], step.truncateds[0], step.infos[0]) for step in steps)
        rewards, terminateds, truncateds, infos = zip(*outcomes, strict=True)
        reports = {index: step.reports[0] for index, step in enumerate(steps) if step.reports}
        return EnvStep(obs, new_obs, rewards, terminateds, truncateds, active, list(infos), reports)

    def has(self, name: str) -> bool:
        return self._request("has", {0: (name,)})[0]

    def call(self, name: str, *args: object, **kwargs: object) -> list[object]:
        replies = self._request("call", dict.fromkeys(range(self.num_envs), (name, *args)), kwargs)
        self._setters.note(name, args, kwargs)
        return [only for (only,) in replies]

    def _request(self, method: str, arguments: Mapping[int, tuple[object, ...]], kwargs: object = None) -> list[Any]:
        """Calls a method of the `SyncEnvs` in some processes, with `arguments` by index, and returns the results.

        An error in a `call` keeps the processes, and so whatever earlier calls have set in their environments.
        """
        if not self._workers:
            self._start()
        requests = {index: ForkingPickler.dumps((method, each, kwargs)) for index, each in arguments.items()}
        with self._stopping_on_failure():
            for index, request in requests.items():
                with contextlib.suppress(ConnectionError):  # `_replies` reports a process that has died.
                    self._workers[index].pipe.send_bytes(request)
            replies = self._replies(list(arguments), f"in {method}()", self._timeout_s, method == "call")
        for reply in replies:
            if isinstance(reply, Exception):
                raise reply
        return replies

    def _replies(self, indices: list[int], when: str, timeout_s: float, return_errors: bool = False) -> list[Any]:
        replies, deadline = [], time.monotonic() + timeout_s
        for index in indices:
            process, pipe = self._workers[index]
            name = f"Environment {index}, in a subprocess,"
            # A child of the environment's may hold the pipe open after its death.
            while not pipe.poll(min(max(deadline - time.monotonic(), 0), 1.0)) and process.is_alive():
                if time.monotonic() >= deadline:
                    raise EnvError(f"{name} hung {when}: it was silent for over sample_timeout_s={timeout_s:g}.")
            try:
                if not (process.exitcode is None or pipe.poll()):
                    raise EOFError
                reply = pipe.recv()
            except (EOFError, ConnectionError):
                process.join(1.0)
                raise EnvError(f"{name} died {when}: {_how_it_ended(process, when)}.") from None
            if isinstance(reply, _Failure):
                reply = _as_error(reply, f"{name} raised {reply.summary} {when}.")
                if not return_errors:
                    raise reply
            replies.append(reply)
        return replies

    @contextlib.contextmanager
    def _stopping_on_failure(self) -> Iterator[None]:
        """Stops all processes on any exception, also an interrupt, since replies would be left in the pipes."""
        try:
            yield
        except BaseException:
            self._stop_workers(patience_s=1.0)
            raise

    def close(self) -> None:
        self._stop_workers(_CLOSE_S)

    def _stop_workers(self, patience_s: float) -> None:
        workers, self._workers, self._are_new = self._workers, [], True
        atexit.unregister(self.close)
        try:
            for worker in workers:
                worker.pipe.close()  # That tells it to close its environment.
            deadline = time.monotonic() + patience_s
            for worker in workers:
                worker.process.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                worker.process.kill()
            for worker in workers:
                worker.process.join(_CLOSE_S)


def _slice(nest: Nest, index: int) -> Nest:
    """One environment's part of each array, as a batch of one."""
    return nests.map_leaves(lambda leaf: None if leaf is None else leaf[index : index + 1], nest)


def _concat(parts: list[Nest]) -> Nest:
    return nests.map_leaves(lambda *leaves: np.concatenate(leaves), *parts)


def _as_error(failure: _Failure, message: str) -> Exception:
    """The error to raise for a subprocess's exception, with its traceback as a note."""
    cause = None
    with contextlib.suppress(Exception):  # An exception with arguments of its own often cannot be unpickled.
        cause = pickle.loads(failure.pickled).fn
    error = cause if isinstance(cause, TfrlError) else _env_error(message, cause)
    error.add_note(failure.traceback)
    return error


def _env_error(message: str, cause: BaseException | None) -> EnvError:
    """An `EnvError` that also has the class of `cause`, so that the user's `except` clauses still catch it."""
    error = EnvError(message)
    if isinstance(cause, Exception):
        # Its class is made here and cannot be imported, so pickle, as on a Ray runner, calls this function again.
        members = {"__str__": Exception.__str__, "__reduce__": lambda _: (_env_error, (message, cause))}
        with contextlib.suppress(TypeError):  # Not every class can be a base.
            kind: type[EnvError] = type("EnvError", (EnvError, type(cause)), members | {"__module__": __name__})
            error = kind.__new__(kind)
            vars(error).update(vars(cause))
            error.args = (message,)
        error.__cause__ = cause
    return error


def _how_it_ended(process: BaseProcess, when: str) -> str:
    code = process.exitcode
    if code is not None and code < 0:
        hint = ", as happens when memory runs out" if signal.Signals(-code).name == "SIGKILL" else ""
        return f"its process was killed by {signal.Signals(-code).name}{hint}"
    hint = '. A script that uses subprocesses needs `if __name__ == "__main__":`' if "started" in when else ""
    return f"its process ended with exit code {code}{hint}"


@contextlib.contextmanager
def _defaults_in_environment(defaults: Mapping[str, str]) -> Iterator[None]:
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            del os.environ[name]


# In the subprocess.


def _worker_loop(make: Callable[[], gymnasium.Env], pipe: Connection) -> None:
    """Makes one environment, and answers requests until the pipe closes."""
    # A terminal sends these to every process. The parent decides.
    for name in ("SIGINT", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, ConnectionError), contextlib.ExitStack() as resources:
        try:
            envs = resources.enter_context(contextlib.closing(SyncEnvs([make()], owned=True)))
            pipe.send((envs.observation_space, envs.action_space))
        except Exception as error:
            pipe.send(_failure(error))
            return
        while True:
            request = pipe.recv_bytes()
            try:
                method, arguments, kwargs = ForkingPickler.loads(request)
                pipe.send(getattr(envs, method)(*arguments, **kwargs or {}))
            except Exception as error:
                pipe.send(_failure(error))


def _failure(error: Exception) -> _Failure:
    pickled = b""
    with contextlib.suppress(Exception):  # It may hold a lock, or the environment itself.
        pickled = pickle.dumps(CloudpickleWrapper(error))  # type: ignore[arg-type]
    return _Failure(repr(error), "".join(traceback.format_exception(error)), pickled)


def _end_with_parent() -> None:
    """Exits soon after the parent has, even if the environment hangs in the main thread."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    wait([parent.sentinel])
    time.sleep(_CLOSE_S)
    os._exit(1)
