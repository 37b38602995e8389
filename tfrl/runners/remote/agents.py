"""`RemoteAgents`: samples several agents on Ray."""

import contextlib
import functools
from collections.abc import Callable
from typing import TypeVar

import numpy as np

from tfrl.config import Config
from tfrl.envs.games import Games
from tfrl.errors import ConfigError
from tfrl.exploration.base import Exploration
from tfrl.metrics import Metrics
from tfrl.nests import Nest
from tfrl.policy.policy import Policy, parts_of
from tfrl.runners.agents import rows
from tfrl.runners.agents.casting import Casting
from tfrl.runners.agents.groups import AgentsGroup, Unit
from tfrl.runners.agents.runner import Sample
from tfrl.runners.episodes import renumbered, shares
from tfrl.runners.group import Runner
from tfrl.runners.remote.agent_runner import RemoteAgentRunner, Shipment
from tfrl.runners.remote.cluster import Connection
from tfrl.runners.remote.group import OnFailures, RunnerMember, RunnerPool, reporting_faults
from tfrl.runners.remote.recipe import Recipe, portable
from tfrl.runners.remote.replica import act_once, needed_variables, own_variables
from tfrl.storage.state import Json

T = TypeVar("T")

_BUILDING_S = 30.0  # More patience for each policy that a runner must first build and trace.


class _Weights:
    """One policy's, with a version that moves only when they have. So a frozen policy travels once."""

    def __init__(self, policy: Policy) -> None:
        self.recipe, self._parts = Recipe(policy), parts_of(policy)
        needed = needed_variables(self._parts, functools.partial(act_once, self._parts))
        self._names = sorted({*needed, *self._parts.variables.names("shared")})
        self.version, self.values = 0, dict[str, np.ndarray]()

    def refresh(self) -> None:
        now = self._parts.variables.read(self._names)
        if not all(np.array_equal(value, self.values.get(name, ())) for name, value in now.items()):
            self.version, self.values = self.version + 1, now


class RemoteAgents(AgentsGroup):
    """All runners sample at once. Of R runners, runner i plays the episodes i, i + R, i + 2 R and so on."""

    def __init__(
        self,
        policies: dict[str, Policy],
        casting: Casting,
        metrics: Metrics,
        envs: Games,
        config: Config,
        on_worker_failures: OnFailures,
    ) -> None:
        super().__init__(policies, casting, metrics, envs.agents, config.drawn_seed)
        self._count, self._num_envs = config.num_env_runners, config.num_envs
        self._lists_agents = envs.lists_its_agents
        self._on_worker_failures = on_worker_failures
        self._weights: dict[str, _Weights] = {}
        self._numbers = list(range(self._count))  # Each runner's next episode.
        self._was_interrupted = False
        with contextlib.ExitStack() as self._resources:
            self.connection = Connection(config.ray_address)
            self._resources.callback(self.connection.close)
            self.connection.check_room(self._count)
            recipe = portable(config), envs.state_space is not None
            self.runners = RunnerPool(self.connection, config, recipe, RemoteAgentRunner, metrics)
            self._resources.callback(self.runners.close, "close")
            self.runners.start(self._count)
            self.runners.wait_until_ready()
            self._resources = self._resources.pop_all()

    def add(self, policy_id: str, metrics: Metrics | None) -> None:
        super().add(policy_id, metrics)
        self._weights[policy_id] = _Weights(self.policies[policy_id])

    def _ask(self, method: str, arguments: Callable[[int], tuple[Nest, ...]], indices: list[int] | None = None) -> Nest:
        """Each runner's reply to `method(shipment, *arguments(index))`."""
        samples = method.startswith("sample")
        for each in self._weights.values():
            each.refresh()

        def send(member: RunnerMember, on_reply: Callable[[Nest], None]) -> None:
            known, versions = member.versions, {name: each.version for name, each in self._weights.items()}

            def received(reply: Nest) -> None:
                member.versions = versions
                member.note_progress(samples and bool(reply.episodes))
                on_reply(reply)

            recipes = {name: each.recipe for name, each in self._weights.items() if name not in known}
            weights = {name: each.values for name, each in self._weights.items() if known.get(name) != each.version}
            shipment = Shipment(self.env_steps, recipes, weights)
            member.send(method, shipment, *arguments(member.index), on_reply=received, may_fail=samples)
            member.grace_s += _BUILDING_S * len(recipes)

        with reporting_faults(self.runners, self._metrics, self._on_worker_failures):
            return self.runners.gather(send, indices)

    def _sample(self, unit: Unit, amount: int) -> Sample:
        if callable(self.casting.rule) and not self._lists_agents:
            raise ConfigError("With num_env_runners, policy_mapping_fn needs the environment's possible_agents.")
        amounts = [amount] * self._count if unit == "steps" else shares(amount, self._count).tolist()

        def arguments(index: int) -> tuple[Nest, ...]:
            first, most = self._numbers[index], amounts[index] * (self._num_envs if unit == "steps" else 1)
            numbers = range(first, first + most * self._count, self._count)
            return amounts[index], self.casting.ahead(numbers, self._agents), list(self.groups)

        # The steps of an interrupted call are lost, so the next sample does not continue the last.
        has_gap, self._was_interrupted = self._was_interrupted, True
        indices = np.flatnonzero(amounts).tolist()
        samples: list[Sample] = self._ask(f"sample_{unit}", arguments, indices)
        self._was_interrupted = False
        parts: dict[str, list[rows.Part]] = {}
        episodes = []
        for index, sample in zip(indices, samples, strict=True):
            self._numbers[index] += sample.num_begun * self._count
            episodes += renumbered(sample.episodes, index * self._num_envs)
            for name, part in sample.parts.items():
                parts.setdefault(name, []).append(part._replace(envs=part.envs + index * self._num_envs))
        self._next_episode = max(number - index for index, number in enumerate(self._numbers))
        return Sample(
            {name: rows.joined(own) for name, own in parts.items()},
            sum(each.steps for each in samples),
            episodes,
            has_gap or any(each.restarted for each in samples),
            {name for each in samples for name in each.playing},
            sum(each.num_begun for each in samples),
        )

    def on_runners(self, function: Callable[[Runner], T], policy_id: str | None) -> list[T]:
        return self._ask("apply", lambda index: (function, policy_id))

    def end_iteration(self) -> None:
        """An exploration that listens for this hears of it on the runners too."""
        kinds = {name: type(self.policies[name].exploration) for name in self.groups}
        listening = [name for name, kind in kinds.items() if kind.end_iteration is not Exploration.end_iteration]
        for member in self.runners.members if listening and self.runners.can_answer else ():
            if member.is_ready:
                member.send("end_iteration", listening)

    def get_state(self) -> Json:
        has_own = any(own_variables(parts_of(policy)) for policy in self.policies.values())
        own = self._ask("get_state", lambda index: ()) if has_own and self.runners.can_answer else []
        return super().get_state() | {"runners": own}

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self._numbers = [self._next_episode + index for index in range(self._count)]
        own = dict(enumerate(state.get("runners", ())))
        self._ask("resume", lambda index: (own.get(index, {}),))

    def close(self) -> None:
        self._resources.close()
