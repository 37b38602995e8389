"""The loop that Ape-X DQN and Ape-X DDPG share (Horgan et al. 2018, arXiv:1803.00933)."""

import math
from fractions import Fraction
from typing import TYPE_CHECKING, ClassVar

from tfrl.config import Config, Option, option
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError, warn_idle
from tfrl.exploration.re3 import LEARNER_COLUMNS
from tfrl.memory import num_cores
from tfrl.nests import Columns
from tfrl.replay.buffer import check_fits
from tfrl.schedules import Schedule
from tfrl.storage.state import Arrays, Json, State, prefixed, under
from tfrl.training.divergence import ValueWatch
from tfrl.training.off_policy import LONGEST_SUM, OffPolicyConfig, ReplayAlgorithm, log_totals, stored_columns
from tfrl.training.pacer import Pacer
from tfrl.training.replay_learner import as_priorities, learn_through_policy

if TYPE_CHECKING:
    from tfrl.runners.remote.async_group import AsyncGroup

_DRAWS_IN_QUEUE = 4  # The queue is cut into this many runs of updates, so some arrive while one is learned.


def _parse_limit(given: object, current: object, name: str) -> int | None:
    """RLlib writes "no limit" as infinity."""
    is_infinite = isinstance(given, float) and given == math.inf
    return None if is_infinite else Option(None, kind=int | None, low=1).check(given, name)


class ApexConfig(OffPolicyConfig, soft_defaults=True):
    """The fields of the asynchronous loop. The defaults suit one machine; see the preset "cluster"."""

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


class ApexAlgorithm(ReplayAlgorithm):
    """Runners write to replay shards while the learner trains on draws that it asked for earlier.

    One thread does it all: Ray's calls return at once, so the actors work while the learner does.
    """

    config_class: ClassVar[type[Config]] = ApexConfig
    config: ApexConfig
    env_runner_group: "AsyncGroup"
    _calls_itself = ("postprocess_trajectory",)
    _tfrl_plays_several = False

    def _setup(self) -> None:
        config, plan = self.config, self._tfrl_make_plan()
        if self.policy.is_recurrent:
            if config.num_replay_buffer_shards > config.num_env_runners:
                raise ConfigError(
                    "With a recurrent model each runner writes to one shard, so num_replay_buffer_shards cannot "
                    "exceed num_env_runners."
                )
            if config.worker_side_prioritization and config.was_chosen("worker_side_prioritization"):
                warn_idle("worker_side_prioritization", "a new sequence gets the largest priority so far")
        if config.replay_buffer_shards_colocated_with_driver:  # Elsewhere, each shard checks its own node.
            check_fits(config.replay_capacity, plan.example_rows())
        self._value_watch = ValueWatch(config.gamma, self.policy.codec.reward_normalizer)
        self._is_paced = config.training_intensity is not None
        self._pacer = Pacer(config.updates_per_step, config.learning_starts)
        a_round = config.updates_per_step * math.prod(config.fragment_shape)  # Earned by one fragment from each runner.
        # Updates in one compiled call. It never varies, since each length would be compiled anew.
        self._run_length = max(min(config.learner_queue_size // _DRAWS_IN_QUEUE, math.floor(a_round)), 1)
        self._most_owed = max(a_round, Fraction(2 * self._run_length))

    def _make_group(self, envs: Envs | TensorEnvs) -> "AsyncGroup":
        from tfrl.runners.remote.async_group import AsyncGroup  # Only now is Ray needed.

        envs.close()
        storage = stored_columns, self._tfrl_plan.buffer_class(is_remote=True)
        group = AsyncGroup(self.policy, self.metrics, lambda *actors: self.on_worker_failures(*actors), *storage)
        self._resources.callback(group.close)

        def add(rows: Columns) -> None:  # Replay needs the columns that runners write, and they embed nothing.
            kept = {name: column for name, column in rows.items() if name not in LEARNER_COLUMNS}
            group.replay.add(kept, keeps_order=self._tfrl_plan.keeps_order)

        self._tfrl_preload(add)
        return group

    def training_step(self) -> None:
        """Turns the loop until at least one more fragment is in replay."""
        group, start = self.env_runner_group, self.env_steps
        while self.env_steps == start:
            before = self.env_steps
            group.collect(self.config.timeout_s_sampler_manager)
            if self._is_paced and len(group.replay):
                self._pacer.earn(before, self.env_steps)
            # Back-pressure. With nothing in replay the learner cannot catch up, so sampling must go on.
            if self._pacer.owed <= self._most_owed or not len(group.replay):
                group.request()
            if not self._learn() and self.env_steps == start:
                with self.metrics.log_time(("timers", "wait")):
                    group.wait()
        group.commit_statistics()

    def _learn(self) -> bool:
        """One run of updates, if it is due and its rows are here."""
        config, replay = self.config, self.env_runner_group.replay
        replay.poll(config.timeout_s_replay_manager)
        if self.env_steps < config.learning_starts:
            return False
        size, length = self._tfrl_plan.rows_in(config.train_batch_size), self._run_length
        replay.prefetch(config.learner_queue_size // length, length * size, config.beta_at(self.env_steps))
        self.metrics.log_value(("replay", "learner_queue_max"), replay.num_draws * length, reduce="max")
        if not replay.ready or (self._is_paced and self._pacer.owed < length):
            return False
        draw = replay.ready.popleft()
        with self.metrics.log_time(("timers", "learn")):
            rows = self._tfrl_plan.finished(draw.rows)
            self._value_watch.note(rows)
            td_errors = learn_through_policy(self.policy, self.metrics, rows, size)
            if config.prioritized_replay:
                draw.shard.add_priorities(draw.rows["row_ids"], as_priorities(td_errors))
        self._pacer.pay(length)
        return True

    def _end_iteration(self) -> None:
        group, replay = self.env_runner_group, self.env_runner_group.replay
        # Catching up here makes training_intensity hold in every result. The runners still have work in hand.
        while self._pacer.owed >= self._run_length and len(replay):
            if not self._learn():
                group.wait(for_runners=False)
        for shard in replay.members:
            replay.look_in_on(shard)
        self.policy.exploration.end_iteration()
        group.end_iteration()
        log_totals(self.policy, self.metrics, len(replay), self._value_watch)

    def _get_state(self) -> State:
        counters, arrays = super()._get_state()
        shards, rows = self.env_runner_group.replay.get_state()
        counters |= {"shards": shards, LONGEST_SUM: self._longest_sum} | self._tfrl_preloaded.get_state()
        return counters | self._pacer.get_state(), arrays | prefixed("replay", rows)

    def _set_state(self, counters: Json, arrays: Arrays) -> None:
        super()._set_state(counters, arrays)
        self._longest_sum = max(self._longest_sum, counters[LONGEST_SUM])
        if self._is_paced and self.env_steps >= self.config.learning_starts:  # An override may change either.
            self._pacer.set_state(counters)
        self.env_runner_group.replay.set_state(counters["shards"], under("replay", arrays))
        self._tfrl_preloaded.set_state(counters)
