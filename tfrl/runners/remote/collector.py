"""`RayCollector`: runs any collector on several Ray actors, the runners, and keeps their weights up to date."""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np

from tfrl.config import Config
from tfrl.envs.stepping import SetterCalls
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, Rollout, joined
from tfrl.runners.episodes import shares
from tfrl.runners.remote.cluster import Connection, cpu_share, ray
from tfrl.runners.remote.host import EnvRunner
from tfrl.runners.remote.pool import Member, Pool
from tfrl.runners.remote.worker import MakeCollector, PolicyRecipe, Rehearse, RemoteWorker, act_once, own_variables
from tfrl.storage.state import Json

T = TypeVar("T")
OnFailures: TypeAlias = Callable[[list[object], list[object]], None]  # Takes the failed actors, and the new ones.

_RESTARTS = ("env_runners", "num_restarts_lifetime")
_BUILDING_S = 30.0  # More patience with a runner that must first build and trace a policy.


def _put(value: object) -> object:
    try:
        return ray.put(value)
    except TypeError as error:
        raise ConfigError(
            "The environment, the policy's hooks and the config go to each runner, and one of them holds "
            f"an object that cannot be sent, such as a lock or an open file. Make it in the runner. {error}"
        ) from error


class Snapshot:
    """One policy's weights as the runners are to have them. The version moves only when they do."""

    def __init__(self, policy: Policy) -> None:
        self.recipe, self._variables = _put(PolicyRecipe(policy)), policy.parts.variables
        self.needed: set[str] = set()  # The variables that sampling reads.
        self.version, self._values = 0, dict[str, np.ndarray]()
        self._stored: dict[bool, object] = {}

    def take(self) -> None:
        now = self._variables.read(self.needed.union(self._variables.names("shared")))
        if not all(np.array_equal(value, self._values.get(name, ())) for name, value in now.items()):
            self.version, self._values, self._stored = self.version + 1, now, {}

    def stored(self, with_all: bool) -> object:
        """A reference into Ray's object store, to all the shared variables or only to the needed ones."""
        if with_all not in self._stored:
            self._stored[with_all] = ray.put({n: self._values[n] for n in (self._values if with_all else self.needed)})
        return self._stored[with_all]


class Held(NamedTuple):
    """Which of a policy's weights a runner was last sent."""

    version: int
    has_all: bool


class Runner(Member):
    """What the learner knows of one runner."""

    def __init__(self, index: int) -> None:
        super().__init__(index)
        self.held: dict[str, Held] = {}  # By policy.


def _env_call(name: str, args: tuple[object, ...], kwargs: Mapping[str, object]) -> Callable[[Collector], list[object]]:
    return lambda runner: runner.call_envs(name, *args, **kwargs)


class RunnerPool(Pool[Runner]):
    noun, host = "environment runner", EnvRunner

    def __init__(
        self, connection: Connection, config: Config, make_collector: MakeCollector, rehearse: Rehearse
    ) -> None:
        super().__init__(connection, config.sample_timeout_s, config.max_num_env_runner_restarts)
        self.snapshots: dict[str, Snapshot] = {}
        self._make_collector, self._rehearse = _put(make_collector), rehearse
        self.setters = SetterCalls()
        self._lives = [0] * config.num_env_runners

    @property
    def can_answer(self) -> bool:
        """A run that is closed, or whose runners failed for good, can still be saved."""
        return self.connection.is_open and not self.has_given_up

    def _new_member(self, index: int) -> Runner:
        return Runner(index)

    def _cpus(self, count: int) -> float:
        return cpu_share(count)

    def _set_up(self, member: Runner) -> None:
        self._lives[member.index] += bool(member.failures)
        member.expect(member.actor.build.remote(RemoteWorker, member.index, self._lives[member.index]), None, True)
        for name, snapshot in self.snapshots.items():
            self.send_policy(name, member, snapshot.needed.update)
        member.send("start", self._make_collector, [_env_call(*each) for each in self.setters], may_fail=True)

    def send_policy(self, name: str, member: Runner, on_reply: Callable[[list[str]], object]) -> None:
        member.send("add_policy", name, self.snapshots[name].recipe, self._rehearse, on_reply=on_reply, may_fail=True)
        member.grace_s += _BUILDING_S


class RayCollector(Collector):
    """All runners collect at once, and their fragments are joined along N in the order of their indices.

    Args:
        policies: The learner's, by id. It may gain entries later.
        make_collector: Makes each runner's collector, in that runner's process.
        config: The run's.
        metrics: Gets the number of restarts.
        on_failures: Is told of the runners that were replaced.
    """

    rehearse: Rehearse = staticmethod(act_once)

    def __init__(
        self,
        policies: Mapping[str, Policy],
        make_collector: MakeCollector,
        config: Config,
        metrics: Metrics,
        on_failures: OnFailures,
    ) -> None:
        self._policies, self._config, self._metrics, self._on_failures = policies, config, metrics, on_failures
        self._was_interrupted = False
        metrics.log_value(_RESTARTS, 0, reduce="sum")
        with contextlib.ExitStack() as self._resources:
            self.connection = Connection(config.ray_address)
            self._resources.callback(self.connection.close)
            self.connection.check_room(config.num_env_runners)
            self.runners = RunnerPool(self.connection, config, make_collector, self.rehearse)
            self._resources.callback(self.runners.close, "close")
            self._resources.callback(self.runners.snapshots.clear)
            self.runners.snapshots.update({name: Snapshot(policy) for name, policy in policies.items()})
            self.runners.start(config.num_env_runners)
            self._start_others()
            self.runners.wait_until_ready()
            self._resources = self._resources.pop_all()

    def _start_others(self) -> None:
        """For subclasses: starts further actors while the runners load."""

    def collect(self, num_steps: int) -> Rollout:
        return self._collect("collect", [num_steps] * self._config.num_env_runners)

    def collect_episodes(self, count: int) -> Rollout:
        return self._collect("collect_episodes", shares(count, self._config.num_env_runners).tolist())

    def _collect(self, method: str, amounts: list[int]) -> Rollout:
        asked = {index: (amount,) for index, amount in enumerate(amounts) if amount}
        return joined(dict(zip(asked, self.on_each(method, asked), strict=True)), self._config.num_envs)

    def on_each(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> list[Nest]:
        """For a method that samples. A runner that fails in it is replaced, and its successor is asked."""

        def send(member: Runner, on_reply: Callable[[Nest], None]) -> None:
            def received(rollout: Rollout) -> None:
                member.note_progress(bool(rollout.episodes))
                on_reply(rollout)

            self._send(member, method, arguments[member.index], received, samples=True)

        # The steps of an interrupted call are lost, so the next rollouts do not go on from the last.
        has_gap, self._was_interrupted = self._was_interrupted, True
        rollouts = self._gather(send, list(arguments))
        self._was_interrupted = False
        return [each._replace(restarted=each.restarted or has_gap) for each in rollouts]

    def apply(self, function: Callable[..., T]) -> list[T]:
        replies = self._gather(lambda member, on_reply: self._send(member, "apply", (function,), on_reply, False))
        return [result for (result,) in replies]

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        by_runner = self.apply(_env_call(name, args, kwargs))
        self.runners.setters.note(name, args, kwargs)
        return [result for results in by_runner for result in results]

    def _gather(
        self, send: Callable[[Runner, Callable[[Nest], None]], object], indices: list[int] | None = None
    ) -> Nest:
        with self._reporting_faults():
            self.connection.check_open()
            for name in [name for name in self._policies if name not in self.runners.snapshots]:
                self._add_policy(name)
            return self.runners.gather(send, indices)

    def _add_policy(self, name: str) -> None:
        self.runners.snapshots[name] = snapshot = Snapshot(self._policies[name])
        snapshot.needed.update(*self.runners.gather(functools.partial(self.runners.send_policy, name)))

    def _send(
        self,
        member: Runner,
        method: str,
        arguments: tuple[object, ...],
        on_reply: Callable[[Nest], None],
        samples: bool,
    ) -> bool:
        """Calls a method of a runner's collector, with any weights that it lacks. Says whether there were any."""
        held, weights = dict(member.held), {}
        for name, snapshot in self.runners.snapshots.items():
            if name not in held and (member.failures or not snapshot.version):
                snapshot.take()
            if name not in held or self._is_due(held[name], snapshot, samples):
                held[name] = Held(snapshot.version, name not in held or not samples)
                weights[name] = snapshot.stored(held[name].has_all)
        member.send("run", method, arguments, list(weights), *weights.values(), on_reply=on_reply, may_fail=samples)
        member.held = held
        return bool(weights)

    def _is_due(self, held: Held, snapshot: Snapshot, samples: bool) -> bool:
        """Sampling takes only the variables that it reads. A user's function may read any."""
        return held.version != snapshot.version or not (samples or held.has_all)

    @contextlib.contextmanager
    def _reporting_faults(self) -> Iterator[None]:
        """Reports once the block is over, so that `on_failures` may itself call the runners."""
        try:
            yield
        finally:
            if replaced := self.runners.take_replacements():
                self._metrics.log_value(_RESTARTS, len(replaced))
                self._on_failures([each.old.actor for each in replaced], [each.new.actor for each in replaced])
            for old, _, reason in replaced:
                message = f"The environment runner {old.index} {reason}, and was replaced."
                warnings.warn(message, RuntimeWarning, stacklevel=2)

    def sync(self) -> None:
        """Notes the weights as they are now. They travel with each runner's next request."""
        for snapshot in self.runners.snapshots.values():
            snapshot.take()

    def end_iteration(self, policy: Policy) -> None:
        names = [name for name in self.runners.snapshots if self._policies[name] is policy]
        for member in self.runners.members if names and self.runners.can_answer else ():
            if member.is_ready:
                member.send("end_iteration", *names)

    def get_state(self) -> Json:
        if not (self.runners.can_answer and any(own_variables(each.parts) for each in self._policies.values())):
            return {"runners": []}
        return {"runners": self._gather(lambda member, on_reply: member.send("get_state", on_reply=on_reply))}

    def set_state(self, state: Json) -> None:
        own = dict(enumerate(state.get("runners", ())))
        self._gather(lambda member, on_reply: member.send("set_state", own.get(member.index, {}), on_reply=on_reply))
        self.sync()
        for member in self.runners.members:
            member.held = {}

    def close(self) -> None:
        self._resources.close()
