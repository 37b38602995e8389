"""How a trainer samples from a live system, whose episodes interleave and whose steps come due in any order."""

from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.metrics import Metrics
from tfrl.policy.policy import Policy
from tfrl.replay.late import IS_CUT
from tfrl.runners.collector import Collector, Rollout, join
from tfrl.runners.episodes import SamplingLog
from tfrl.runners.group import EnvRunnerGroup


class LiveCollector(Collector):
    """Gives the decisions that are due. `collect_apart` has a rollout [T, 1] for each run of steps of one episode.

    Their fragments have the columns that `replay.late` names, and their `source` is the episode.
    """

    patience: float  # Seconds after which a step that is missing from its episode is no longer waited for.
    is_offline = False  # Whether rollouts count as no steps, and name each next action, as an offline trainer needs.

    def num_due(self, most: int) -> int:
        """How many decisions are due, counting no further than `most`."""
        raise NotImplementedError

    @property
    def is_exhausted(self) -> bool:
        return not self.num_due(1)

    def group(self, policy: Policy, metrics: Metrics, log: SamplingLog) -> EnvRunnerGroup:
        """The group through which a trainer samples from it."""
        return LiveGroup(policy, self, metrics, log)


class LiveGroup(EnvRunnerGroup):
    """Counts and postprocesses each episode's steps apart, and lays them side by side."""

    def sample_fragment(self, *, num_steps: int | None = None, num_episodes: int | None = None) -> SampleBatch:
        if num_episodes is not None:
            raise ConfigError("A live system's episodes interleave, so sample num_steps instead.")
        if num_steps is None:
            steps, envs = self.policy.config.fragment_shape
            num_steps = steps * envs
        return SampleBatch(join([self._ingest(each, False) for each in self.collector.collect_apart(num_steps)]))

    def _ingest(self, rollout: Rollout, may_recur: bool) -> SampleBatch:
        fragment = super()._ingest(rollout, may_recur)
        if fragment[IS_CUT].any() or not self._returns[rollout.source].any():  # Episodes come and go without end.
            del self._returns[rollout.source]
        return fragment
