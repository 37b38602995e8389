"""Under a `MultiWorkerMirroredStrategy` each worker collects for itself, and all get every rollout."""

from collections.abc import Callable
from typing import TypeVar

from tfrl.config import Config
from tfrl.config.resolution import with_seed
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.graph.replicas import Replicas
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, Rollout, env_seed, joined
from tfrl.runners.episodes import shares
from tfrl.runners.group import local_collector
from tfrl.storage.state import Json

T = TypeVar("T")

# With these, workers would differ in when they sample or stop, and wait for each other for ever.
_REFUSED = ("num_env_runners", "min_time_s_per_reporting")
_OWN = ("log_dir", "env_config", "data", "sample_timeout_s", "gym_env_vectorize_mode", "env")


def workers_in_scope() -> Replicas | None:
    """The replicas of the present strategy, if they span several workers."""
    replicas = Replicas.in_scope()
    return None if replicas is None or replicas.num_workers == 1 else replicas


def agreed_seed(workers: Replicas, config: Config) -> int:
    """The first worker's seed. It raises unless all have the same settings."""
    for name in _REFUSED:
        if config.get(name):
            raise ConfigError(f"{name} cannot go with a MultiWorkerMirroredStrategy. Set it to 0.")
    plain = {name: each for name, each in config.to_dict().items() if isinstance(each, int | float | str | list | None)}
    every = workers.from_each_worker((with_seed(config).drawn_seed, plain))
    for name in sorted(plain.keys() - set(_OWN)):
        if len(found := {repr(fields.get(name)) for _, fields in every}) > 1:
            raise ConfigError(
                f"The workers differ in {name}: {', '.join(sorted(found))}. Give all the same; they still sample apart."
            )
    return every[0][0]


class MultiWorkerCollector(Collector):
    """Exchanges rollouts, so that the workers' clocks, normalisers, replay and updates all stay the same."""

    def __init__(self, policy: Policy, envs: Envs | TensorEnvs, workers: Replicas) -> None:
        self._own, self._workers, self.num_workers = local_collector(policy, envs, None), workers, workers.num_workers
        self.set_state({})

    def collect(self, num_steps: int) -> Rollout:
        return self._from_all(self._own.collect(num_steps))

    def collect_episodes(self, count: int) -> Rollout:
        own = int(shares(count, self.num_workers)[self._workers.worker])
        return self._from_all(self._own.collect_episodes(own) if own else None)

    def _from_all(self, own: Rollout | None) -> Rollout:
        return joined(dict(enumerate(filter(None, self._workers.from_each_worker(own)))), self._own.envs.num_envs)

    def restart(self, seed: int | None = None) -> None:
        self._own.restart(seed)

    def apply(self, function: Callable[..., T]) -> list[T]:
        return [function(self._own)]

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        return self._own.call_envs(name, *args, **kwargs)

    def set_state(self, state: Json) -> None:
        policy = self._own.policy
        seed = env_seed(policy.config.drawn_seed, self._workers.worker, policy.parts.clock.now())
        policy.parts.actor.stream.assign(seeds.new_stream(seed, 0))
        self.restart(seed)
