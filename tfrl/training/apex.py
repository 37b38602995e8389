"""The loop that Ape-X DQN and Ape-X DDPG share (Horgan et al. 2018, arXiv:1803.00933)."""

import math
from fractions import Fraction
from typing import ClassVar

from tfrl.config import Config, Option, option
from tfrl.data.sample_batch import SampleBatch
from tfrl.datasets.preload import Preload
from tfrl.errors import ConfigError, warn_idle
from tfrl.exploration.re3 import LEARNER_COLUMNS
from tfrl.memory import num_cores
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector
from tfrl.schedules import Schedule
from tfrl.storage.state import Large, State
from tfrl.training.algorithm import Algorithm
from tfrl.training.off_policy import ReplayTrainer
from tfrl.training.off_policy_config import OffPolicyConfig
from tfrl.training.trainer import Run, Trainer

_DRAWS_IN_QUEUE = 4  # The queue is cut into this many runs of updates, so some arrive while one is learned.


def _parse_limit(given: object, current: object, name: str) -> int | None:
    """RLlib writes "no limit" as infinity."""
    is_infinite = isinstance(given, float) and given == math.inf
    return None if is_infinite else Option(None, kind=int | None, low=1).check(given, name)


class ApexConfig(OffPolicyConfig, soft_defaults=True):
    """The settings of Ape-X's asynchronous loop. Their defaults suit one machine.

    The preset "cluster" of `ApexDQN` and `ApexDDPG` names no task, so pass `env`. It has 32 runners, 2,000,000 rows
    of replay in 4 shards, `learning_starts` 50,000, batches of 512 and a `training_intensity` of 1. It copies the
    target network every 500,000 steps, and an iteration takes at least 25,000 steps and 30 seconds.
    """

    num_env_runners: int = option(
        min(max(num_cores() // 2, 2), 8), "Ray actors that sample. By default half the cores, from 2 to 8.", low=1
    )
    shares_fragment: ClassVar[bool] = False
    rollout_fragment_length: int = option(50, "Steps of each environment in one sample.", low=1)
    n_step: int = 3
    train_batch_size: int = 128
    prioritized_replay: bool = True
    prioritized_replay_beta: Schedule | None = 0.4
    training_intensity: float | None = option(
        32.0,
        "Rows trained for each step sampled; the faster side waits. None: neither waits for the other.",
        above=0,
    )
    max_weight_sync_delay: int = option(400, "Steps that a runner samples between refreshes.", low=0)
    num_replay_buffer_shards: int = option(1, "Ray actors that share replay_capacity.", low=1)
    replay_buffer_shards_colocated_with_driver: bool = option(
        True, "Keep the shards on the learner's node. False: spread them over the cluster."
    )
    worker_side_prioritization: bool = option(
        True, "Runners compute each row's first priority. False: it is the largest so far."
    )
    learner_queue_size: int = option(32, "Most batches that are drawn ahead of the learner.", low=1)
    max_requests_in_flight_per_sampler_worker: int = option(2, "Most fragments asked of one runner.", low=1)
    max_requests_in_flight_per_replay_worker: int | None = option(
        None, "Most draws asked of one shard. None: only learner_queue_size limits them.", parse=_parse_limit
    )
    timeout_s_sampler_manager: float = option(
        0.0, "Seconds that each turn of the loop waits for unfinished fragments.", low=0
    )
    timeout_s_replay_manager: float = option(
        0.0, "Seconds that each turn of the loop waits for unfinished draws.", low=0
    )

    def validate(self) -> None:
        super().validate()
        if self.replay_capacity < self.num_replay_buffer_shards:
            raise ConfigError("replay_capacity must give each of num_replay_buffer_shards at least one row.")


class ApexTrainer(ReplayTrainer):
    """Runners write to replay shards while the learner trains on draws that it asked for earlier.

    One thread does it all: Ray's calls return at once, so the actors work while the learner does.
    """

    config: ApexConfig
    takes_several_agents = False
    calls_policy_methods = ("postprocess_trajectory",)

    def __init__(self, policy: Policy, metrics: Metrics, run: Run) -> None:
        super().__init__(policy, metrics, run)
        config, self.replay = self.config, self.collector.replay
        self._is_paced = config.training_intensity is not None
        a_round = config.updates_per_step * math.prod(config.fragment_shape)  # Earned by one fragment from each runner.
        # Updates in one compiled call. It never varies, since each length would be compiled anew.
        self._run_length = max(min(config.learner_queue_size // _DRAWS_IN_QUEUE, math.floor(a_round)), 1)
        self._most_owed = max(a_round, Fraction(2 * self._run_length))
        self._preload = Preload(policy, run.data, self._add_logged, self._kind.keeps_order)

    def build_collector(self) -> Collector:
        from tfrl.runners.remote.apex import ApexCollector  # Only now is Ray needed.

        config, buffer_class = self.config, self._kind.buffer_class(is_remote=True)
        if self.policy.is_recurrent and config.num_replay_buffer_shards > config.num_env_runners:
            raise ConfigError(
                "With a recurrent model each runner writes to one shard, so num_replay_buffer_shards cannot exceed "
                "num_env_runners."
            )
        if (
            self.policy.is_recurrent
            and config.worker_side_prioritization
            and config.was_chosen("worker_side_prioritization")
        ):
            warn_idle("worker_side_prioritization", "a new sequence gets the largest priority so far")
        if self.run.envs is not None:
            self.run.envs.close()
        self.collector = ApexCollector(self.policy, self.metrics, self.run.on_worker_failures, buffer_class)
        return self.collector

    def _add(self, rows: Columns | None) -> None:
        if rows:  # Replay needs the columns that runners write, and they embed nothing.
            kept = {name: column for name, column in rows.items() if name not in LEARNER_COLUMNS}
            self.replay.add(kept, keeps_order=self._kind.keeps_order)

    def step(self) -> None:
        """Turns the loop until at least one more fragment is in replay."""
        group, start = self.env_runner_group, self.env_steps
        while self.env_steps == start:
            self.count_finished()
            if self._is_paced and len(self.replay):
                self._pacer.earn(start, self.env_steps)
            # Back-pressure. With nothing in replay the learner cannot catch up, so sampling must go on.
            if self._pacer.owed <= self._most_owed or not len(self.replay):
                self.collector.request(self.env_steps, bool(group.listeners))
            if not self._learn_if_due() and self.env_steps == start:
                with self.metrics.log_time(("timers", "wait")):
                    self.collector.wait()
        self.sync_weights()

    def count_finished(self) -> None:
        """Counts each fragment that has reached replay, once, in the metrics, schedules and normalisers."""
        for report in self.collector.finished(self.config.timeout_s_sampler_manager):
            self.env_runner_group.count(report.rollout)
            for listener in self.env_runner_group.listeners if report.fragment is not None else ():
                listener(SampleBatch(report.fragment))

    def sync_weights(self) -> None:
        """Only the normaliser takes in what was sampled. Runners refresh when they are due."""
        self.policy.parts.ingestor.commit()

    def _learn_if_due(self) -> bool:
        """One run of updates, if it is owed and its rows are here."""
        config, replay, length = self.config, self.replay, self._run_length
        replay.poll(config.timeout_s_replay_manager)
        if self.env_steps < config.learning_starts:
            return False
        num_draws = config.learner_queue_size // length
        replay.prefetch(num_draws, length * self._kind.batch_rows, config.beta_at(self.env_steps))
        self.metrics.log_value(("replay", "learner_queue_max"), replay.num_draws * length, reduce="max")
        if not replay.ready or (self._is_paced and self._pacer.owed < length):
            return False
        draw = replay.ready.popleft()
        with self.metrics.log_time(("timers", "learn")):
            if (td_errors := self._learn(self._kind.finished(draw.rows))) is not None:
                draw.shard.add_priorities(draw.rows["row_ids"], td_errors)
        self._pacer.pay(length)
        return True

    def end_iteration(self) -> None:
        # Catching up here makes training_intensity hold in every result. The runners still have work in hand.
        while self._pacer.owed >= self._run_length and len(self.replay):
            if not self._learn_if_due():
                self.collector.wait(for_runners=False)
        for shard in self.replay.members:
            self.replay.look_in_on(shard)
        super().end_iteration()
        self._log_totals(len(self.replay))

    def get_state(self) -> State:
        state = super().get_state()  # First, since the collector waits until replay stands still.
        shards, rows = self.replay.get_state()
        return state | {"shards": shards, "replay": Large(rows)}

    def set_state(self, state: State) -> None:
        super().set_state(state)
        if self._is_paced and self.env_steps >= self.config.learning_starts:  # An override may change either.
            self._pacer.set_state(state)
        if "replay" in state:
            self.replay.set_state(state["shards"], state["replay"])
            self._preload.set_state(state)


class ApexAlgorithm(Algorithm):
    """The loop of Ape-X, which samples on Ray and learns at the same time (Horgan et al. 2018, arXiv:1803.00933).

    Runners postprocess their own fragments, sum n-step returns, compute each row's first priority, and write to the
    replay shards in turn. The learner draws batches ahead of need, from each shard in proportion to its size, and
    returns priorities with its next draw. A priority for a row that has since been overwritten is dropped.

    Runs are not reproducible bit for bit. A checkpoint holds all shards, which pass through the learner a piece at a
    time, and leaves out only each environment's last `n_step - 1` steps.

    Subclass it with an off-policy `policy_class`, and a `config_class` that extends `ApexConfig`.

    Args:
        env: A Gymnasium id, a callable that makes an environment, or a tensor environment. Each runner makes its own.
        config: A config, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.
    """

    config_class: ClassVar[type[Config]] = ApexConfig
    trainer_class: ClassVar[type[Trainer]] = ApexTrainer
    config: ApexConfig
