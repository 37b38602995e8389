"""`RemoteGroup`: an `EnvRunnerGroup` whose runners are Ray actors."""

import contextlib
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np

from tfrl.config import Config
from tfrl.errors import ConfigError
from tfrl.exploration.base import Exploration
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import Rollout, join, renumbered, shares
from tfrl.runners.group import EnvRunnerGroup, Runner
from tfrl.runners.remote.cluster import Connection, cpu_share, ray
from tfrl.runners.remote.host import EnvRunner
from tfrl.runners.remote.pool import Member, Pool
from tfrl.runners.remote.recipe import Recipe
from tfrl.runners.remote.replica import own_variables
from tfrl.runners.remote.runner import RemoteRunner

T = TypeVar("T")
OnFailures = Callable[[list[Any], list[Any]], None]

_RESTARTS = ("env_runners", "num_restarts_lifetime")


class RunnerMember(Member):
    """What the learner knows of one runner."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.version: int | None = None  # Of the weights that it was last sent.
        self.has_all = False  # Those included the shared variables that sampling does not read.
        self.versions: dict[str, int] = {}  # With several agents: of each policy's weights that it has.
        # For asynchronous sampling:
        self.steps_since_sync = 0
        self.shards: list[Any] = []
        self.returns: np.ndarray | None = None  # [N]: running returns, for the reward normaliser.


class RunnerPool(Pool[RunnerMember]):
    noun, host = "environment runner", EnvRunner

    def __init__(
        self,
        connection: Connection,
        config: Config,
        recipe: object,
        make_runner: Callable[..., object],
        metrics: Metrics,
    ) -> None:
        super().__init__(connection, config.sample_timeout_s, config.max_num_env_runner_restarts)
        metrics.log_value(_RESTARTS, 0, reduce="sum")
        self.needed: set[str] = set()  # The variables that the runners read.
        self._make_runner = make_runner
        self._restarts = [0] * config.num_env_runners
        try:
            self._recipe = ray.put(recipe)
        except TypeError as error:
            raise ConfigError(
                "The environment, the policy's hooks and the config go to each runner, and one of them holds "
                f"an object that cannot be sent, such as a lock or an open file. Make it in the runner. {error}"
            ) from error

    @property
    def can_answer(self) -> bool:
        """A run that is closed, or whose runners failed for good, can still be saved."""
        return self.connection.is_open and not self.has_given_up

    def _new_member(self, index: int) -> RunnerMember:
        return RunnerMember(index)

    def _cpus(self, count: int) -> float:
        return cpu_share(count)

    def _set_up(self, member: RunnerMember) -> None:
        self._restarts[member.index] += bool(member.failures)
        built = member.actor.build.remote(self._make_runner, member.index, self._restarts[member.index])
        member.expect(built, None, may_fail=True)
        member.send("set_up", self._recipe, on_reply=self.needed.update, may_fail=True)


@contextlib.contextmanager
def reporting_faults(runners: RunnerPool, metrics: Metrics, on_worker_failures: OnFailures) -> Iterator[None]:
    """Reports once the block is over, so that `on_worker_failures` may itself call the runners."""
    try:
        yield
    finally:
        if replaced := runners.take_replacements():
            metrics.log_value(_RESTARTS, len(replaced))
            on_worker_failures([r.old.actor for r in replaced], [r.new.actor for r in replaced])
        for old, _, reason in replaced:
            message = f"The environment runner {old.index} {reason}, and was replaced."
            warnings.warn(message, RuntimeWarning, stacklevel=2)


class RemoteGroup(EnvRunnerGroup):
    """All runners sample at once, and their fragments are joined along N in the order of their indices."""

    def __init__(
        self,
        policy: Policy,
        metrics: Metrics,
        on_worker_failures: OnFailures,
        make_runner: Callable[..., RemoteRunner] = RemoteRunner,
    ) -> None:
        super().__init__(policy, metrics)
        self._on_worker_failures = on_worker_failures
        self._version = 0
        self._weights: dict[str, np.ndarray] = {}
        self._stored: dict[bool, Any] = {}  # This version in Ray's object store, by `has_all`.
        self._was_interrupted = False
        with contextlib.ExitStack() as self._resources:
            self.connection = Connection(policy.config.ray_address)
            self._resources.callback(self.connection.close)
            self.connection.check_room(policy.config.num_env_runners)
            self.runners = RunnerPool(self.connection, policy.config, Recipe(policy), make_runner, metrics)
            self._resources.callback(self.runners.close, "close")
            self.runners.start(policy.config.num_env_runners)
            self._start_others()
            self.runners.wait_until_ready()
            self._resources = self._resources.pop_all()

    def _start_others(self) -> None:
        """For subclasses: starts further actors while the runners load."""

    def sync_weights(self) -> None:
        """Notes the weights as they are now. They travel with each runner's next request."""
        super().sync_weights()
        self._snapshot()

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        return self._ask("apply", lambda index: (function,))

    def close(self) -> None:
        self._stored = {}
        self._resources.close()

    def _snapshot(self) -> None:
        variables = self._parts.variables
        self._weights = variables.read(self.runners.needed.union(variables.names("shared")))
        self._version, self._stored = self._version + 1, {}

    def _shipment(self, member: RunnerMember, with_all: bool = False) -> Any:
        """The weights that a runner lacks, or None. Sampling takes only those that it reads."""
        if member.version is None:
            with_all = True
            if member.failures or not self._weights:
                self._snapshot()
        elif not self._is_behind(member) and (member.has_all or not with_all):
            return None
        if with_all not in self._stored:
            names = self._weights if with_all else self.runners.needed
            self._stored[with_all] = ray.put({name: self._weights[name] for name in names})
        member.version, member.has_all, member.steps_since_sync = self._version, with_all, 0
        return self._stored[with_all]

    def _is_behind(self, member: RunnerMember) -> bool:
        return member.version != self._version

    def _ask(
        self, method: str, arguments: Callable[[int], tuple[Any, ...]], indices: list[int] | None = None
    ) -> list[Any]:
        """Each runner's reply to `method(weights, *arguments(index))`."""
        samples = method.startswith("sample")

        def send(member: RunnerMember, on_reply: Callable[[Any], None]) -> None:
            def received(reply: Any) -> None:
                member.note_progress(samples and bool(reply.episodes))
                on_reply(reply)

            own, weights = arguments(member.index), self._shipment(member, with_all=not samples)
            try:
                member.send(method, weights, *own, on_reply=received, may_fail=samples)
            except BaseException:  # The weights did not leave either.
                member.version = None
                raise

        with self._reporting_faults():
            return self.runners.gather(send, indices)

    def _reporting_faults(self) -> contextlib.AbstractContextManager[None]:
        return reporting_faults(self.runners, self._metrics, self._on_worker_failures)

    def _sample_steps(self, steps_per_env: int) -> Rollout:
        return self._sample("sample_steps", [steps_per_env] * self.policy.config.num_env_runners)

    def _sample_episodes(self, count: int) -> Rollout:
        return self._sample("sample_episodes", shares(count, self.policy.config.num_env_runners).tolist())

    def _sample(self, method: str, amounts: list[int]) -> Rollout:
        # The steps of an interrupted call are lost, so the next fragment does not continue the last.
        has_gap, self._was_interrupted = self._was_interrupted, True
        indices, each = np.flatnonzero(amounts).tolist(), self.policy.config.num_envs
        parts = self._ask(method, lambda index: (amounts[index],), indices)
        self._was_interrupted = False
        return Rollout(
            join([part.fragment for part in parts]),
            [
                one
                for index, part in zip(indices, parts, strict=True)
                for one in renumbered(part.episodes, index * each)
            ],
            has_gap or any(part.restarted for part in parts),
        )

    def end_iteration(self) -> None:
        """An exploration that listens for this hears of it on the runners too."""
        if type(self.policy.exploration).end_iteration is not Exploration.end_iteration and self.runners.can_answer:
            for member in self.runners.members:
                if member.is_ready:
                    member.send("end_iteration")

    def get_state(self) -> dict[str, Any]:
        own = self._ask("get_state", lambda index: ()) if own_variables(self._parts) and self.runners.can_answer else []
        return super().get_state() | {"runners": own}

    def set_state(self, state: dict[str, Any]) -> None:
        super().set_state(state)
        own = dict(enumerate(state.get("runners", ())))
        self._snapshot()
        for member in self.runners.members:
            member.version = None
        self._ask("resume", lambda index: (own.get(index, {}),))
