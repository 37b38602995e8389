"""`WorkerGroup`: under a `MultiWorkerMirroredStrategy` each worker samples for itself, and all get every sample."""

from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.graph import seeds
from tfrl.graph.replicas import Replicas
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import Rollout, join, renumbered, shares
from tfrl.runners.group import LocalGroup, env_seed
from tfrl.storage.state import Json


class WorkerGroup(LocalGroup):
    """So the workers' clocks, normalisers, replay and metrics stay the same, and they make the same updates."""

    def __init__(self, policy: Policy, metrics: Metrics, envs: Envs | TensorEnvs, replicas: Replicas) -> None:
        super().__init__(policy, metrics, envs)
        self._replicas = replicas
        self._seed_apart()

    def _seed_apart(self) -> None:
        seed = env_seed(self.policy, self._replicas.worker)
        self._parts.actor.stream.assign(seeds.new_stream(seed, 0))
        self.runner.restart(seed)

    def _steps_per_env(self, num_steps: int | None) -> int:
        steps = super()._steps_per_env(num_steps)
        return steps if num_steps is None else -(-steps // self._replicas.num_workers)

    def _sample_steps(self, steps_per_env: int) -> Rollout:
        return self._from_all(self.runner.sample_steps(steps_per_env))

    def _sample_episodes(self, count: int) -> Rollout:
        own = int(shares(count, self._replicas.num_workers)[self._replicas.worker])
        return self._from_all(self.runner.sample_episodes(own) if own else None)

    def _from_all(self, own: Rollout | None) -> Rollout:
        parts = [each for each in self._replicas.from_each_worker(own) if each is not None]
        width = self.runner.envs.num_envs
        episodes = [one for index, part in enumerate(parts) for one in renumbered(part.episodes, index * width)]
        return Rollout(join([part.fragment for part in parts]), episodes, any(part.restarted for part in parts))

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self._seed_apart()
