"""The loop that DQN, DDPG, TD3 and SAC share: sample, store, and learn from replay."""

import contextlib
import math
import os
from collections.abc import Callable
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self

from tfrl import schedules, spaces
from tfrl.config import Config, option
from tfrl.config.base import newer_field
from tfrl.datasets.dataset import Dataset, parse_data
from tfrl.datasets.replaying import Preload, as_fragment
from tfrl.envs.games import Games
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError, warn_idle
from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy, parts_of
from tfrl.replay.buffer import ReplayBuffer, check_fits
from tfrl.replay.sequences import can_sample
from tfrl.runners.replay_plan import ReplayPlan
from tfrl.schedules import Schedule
from tfrl.spaces.fitting import HasSpaces
from tfrl.storage.state import Arrays, Json, State, prefixed, under
from tfrl.training.algorithm import Algorithm
from tfrl.training.divergence import ValueWatch, in_user_rewards
from tfrl.training.pacer import Pacer
from tfrl.training.replay_learner import ReplayLearner, Routine, as_priorities
from tfrl.training.suited import suited

# A run of updates is cut short rather than hold more than this at once, which matters for images.
_MAX_BYTES_IN_A_RUN = 256 * 2**20
_MOST_UPDATES_TO_SHARE = 8  # A longer run is worth a call of its own.
# The critic judges the action that was taken, not the draw before clipping.
_NOT_STORED = ("sampled_actions", "action_dist_inputs")
# A counter: the largest n_step that the rows in replay may have been summed with, over all resumes.
LONGEST_SUM = "longest_sum"
_LOGGED_SERIALS = 2**62  # Where the numbers of logged episodes start, clear of any runner's.


class OffPolicyConfig(Config, soft_defaults=True):
    """The fields of learning from replay."""

    replays: ClassVar[bool] = True
    # Other defaults for when `model.use_lstm` or `hindsight` is on, or a loss is unmarked. Subclasses add to these.
    defaults_with: ClassVar[dict[str, dict[str, object]]] = {
        "use_lstm": {"train_batch_size": 512, "training_intensity": 128.0, "lr": 1e-3, "n_step": 3, "tau": 0.02},
        "hindsight": {"lr": 1e-3},
    }

    # Whether the default `rollout_fragment_length` is that of all environments together. Updates wait for a sample.
    shares_fragment: ClassVar[bool] = True

    rollout_fragment_length: int = option(
        32, "Steps of each environment in one sample. By default, 32 are shared out among them.", low=1
    )
    model: dict[str, Any] = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu", "max_seq_len": 32}
    data: Dataset | os.PathLike[str] | str | None = option(
        None, "A `tfrl.Dataset`, or its path, for replay to start with.", parse=parse_data, gives_way=True
    )
    replay_capacity: int = option(1_000_000, "Rows that replay holds.", low=1)
    learning_starts: int = option(1000, "Steps sampled before the first update.", low=0)
    train_batch_size: int = option(256, "Rows in one update.", low=1)
    training_intensity: float | None = option(
        None, "Rows trained for each step sampled. None: train_batch_size, so one update a step.", above=0
    )
    n_step: int = option(1, "Rewards summed before a target bootstraps.", low=1)
    tau: float = option(0.005, "Share of the way that the target network moves.", above=0, high=1)
    target_network_update_freq: int = option(0, "Steps between the target's moves. 0: each update.", low=0)
    prioritized_replay: bool = option(False, "Draw rows by the size of their TD error.")
    prioritized_replay_alpha: float = option(0.6, "Exponent on priorities.", low=0)
    prioritized_replay_beta: Schedule | None = option(
        None, "Exponent on importance weights. None: from 0.4 to 1 over total_steps.", low=0, high=1
    )
    prioritized_replay_eps: float = option(1e-6, "Added to each priority.", above=0)
    hindsight: bool | Literal["future", "final"] | None = option(
        None, 'Relabel goals with ones that were reached later ("future", or true), or last ("final").', gives_way=True
    )
    hindsight_share: float | None = option(
        None, "Share of the rows drawn that get a new goal. None: 0.8.", low=0, high=1, gives_way=True
    )
    burn_in: int | None = option(
        None,
        "Steps before each sequence that only refresh a recurrent model's state. None: model.max_seq_len // 4.",
        low=0,
        gives_way=True,
    )
    min_sample_timesteps_per_reporting: int = option(1000, "Fewest steps in one `train()`.", low=0)
    min_time_s_per_reporting: float = option(0.0, "Fewest seconds in one `train()`.", low=0)

    def validate(self) -> None:
        super().validate()
        if newer_field(self, "hindsight_share") is not None and not newer_field(self, "hindsight"):
            warn_idle("hindsight_share", "hindsight is off")
        defaults = self.options["model"].default
        for name in ("vf_share_layers", "log_std_init"):
            if self.model[name] != defaults[name]:
                warn_idle(f"model.{name}", "the networks of Q-learning have no use for it")
        for name in ("prioritized_replay_alpha", "prioritized_replay_beta", "prioritized_replay_eps"):
            if not self.prioritized_replay and self[name] != self.options[name].default:
                warn_idle(name, "prioritized_replay is off")

    def frozen_copy(self) -> Self:
        return self if self.is_frozen_copy else super(OffPolicyConfig, suited(self)).frozen_copy()

    def is_usual_batch(self, rows: int) -> bool:
        return rows % self.train_batch_size == 0

    @property
    def updates_per_step(self) -> Fraction:
        """Exact, so that a fraction of an update is carried over and never lost to rounding."""
        intensity = self.training_intensity or self.train_batch_size
        return Fraction(intensity).limit_denominator(10**6) / self.train_batch_size

    def beta_at(self, step: int) -> float:
        beta = self.prioritized_replay_beta
        schedule = [[0, 0.4], [max(self.total_steps, 1), 1.0]] if beta is None else beta
        return schedules.number_at(schedule, step)

    def make_replay(self, capacity: int, seed: int) -> ReplayBuffer:
        return _new_replay(ReplayBuffer, self, capacity, seed)


def _new_replay(kind: Callable[..., ReplayBuffer], config: OffPolicyConfig, capacity: int, seed: int) -> ReplayBuffer:
    alpha = config.prioritized_replay_alpha if config.prioritized_replay else 0.0
    return kind(capacity, alpha=alpha, epsilon=config.prioritized_replay_eps, seed=seed)


def stored_columns(fragment: Columns) -> Columns:
    return {name: column for name, column in fragment.items() if name not in _NOT_STORED}


def log_totals(policy: Policy, metrics: Metrics, replay_size: int, watch: ValueWatch) -> None:
    updates = int(parts_of(policy).learner.num_updates)
    metrics.aggregate([{"replay": {"size": replay_size}, "learners": {"num_updates_lifetime": updates}}])
    watch.check(in_user_rewards(policy.codec, metrics.peek("learners")), replay_size)


class ReplayAlgorithm(Algorithm):
    """What the loops with a replay share: it may start with the config's `data`."""

    _tfrl_has_replay = True
    _tfrl_local_envs: Envs | TensorEnvs | None = None

    def _tfrl_open(self, config: Config) -> tuple[Envs | TensorEnvs | Games | None, HasSpaces]:
        self._tfrl_data = newer_field(config, "data")
        if not isinstance(self._tfrl_data, str | None):  # Replay takes its place, in checkpoints and on Ray too.
            config.change_default("data", None)
        envs, given = super()._tfrl_open(config)
        self._tfrl_local_envs = None if config.num_env_runners or isinstance(envs, Games) else envs
        return envs, given

    def _tfrl_make_plan(self) -> ReplayPlan:
        self._tfrl_plan = plan = ReplayPlan(self.policy, self._tfrl_local_envs, self._resources)
        self._longest_sum = 1 if plan.keeps_order else self.config["n_step"]
        return plan

    def _tfrl_preload(self, add: Callable[[Columns], None]) -> None:
        policy, plan = self.policy, self._tfrl_plan

        def store(rows: Columns) -> None:
            rows = stored_columns(rows)
            if ready := plan.adder(_LOGGED_SERIALS).push(as_fragment(policy, rows)) if plan.keeps_order else rows:
                add(ready)

        self._tfrl_preloaded = Preload(policy, self._tfrl_data, store, plan.keeps_order)


class OffPolicyAlgorithm(ReplayAlgorithm):
    """Learns from `self.replay`. Its policy's loss must give a `td_error` if replay is prioritised."""

    config_class: ClassVar[type[Config]] = OffPolicyConfig
    config: OffPolicyConfig
    replay: ReplayBuffer

    def _setup(self) -> None:
        config, plan = self.config, self._tfrl_make_plan()
        check_fits(config.replay_capacity, plan.example_rows())
        arguments = config.replay_capacity, seeds.derive(config.drawn_seed, 4)
        if not plan.keeps_order:
            self.replay = config.make_replay(*arguments)
        elif type(config).make_replay is OffPolicyConfig.make_replay:
            self.replay = _new_replay(plan.buffer_class(), config, *arguments)
        else:
            raise ConfigError("hindsight and recurrent models bring their own replay, so make_replay cannot be yours.")
        # How many of the rows that this replay has had were checked on their way in. If all, draws need no check.
        self._tfrl_sound = self.replay, 0
        self._n_step, self._tfrl_stored_to = plan.adder(), 0
        self._value_watch = ValueWatch(config.gamma, self.policy.codec.reward_normalizer)
        self._pacer = Pacer(config.updates_per_step, config.learning_starts)
        # Each length of run is compiled anew, so there are only those that a usual fragment earns, and 1.
        usual = config.updates_per_step * math.prod(config.fragment_shape)
        row_bytes = 2 * spaces.nbytes(self.policy.observation_space)
        most = _MAX_BYTES_IN_A_RUN // (row_bytes * plan.steps_read(config.train_batch_size))
        self._run_lengths = [max(min(n, most), 1) for n in (math.ceil(usual), math.floor(usual), 1)]
        routine = None
        if self._tfrl_is_foreseeable() and usual == self._run_lengths[0] <= _MOST_UPDATES_TO_SHARE:
            nbytes = int(usual) * config.train_batch_size * row_bytes
            routine = Routine(math.prod(config.fragment_shape), int(usual), nbytes)
        self._tfrl_learner = ReplayLearner(self.policy, self.metrics, config.train_batch_size, self._pacer, routine)
        self._tfrl_ends_at = 0  # The iteration goes on at least until this many steps.
        self._tfrl_preload(self._store)

    def _tfrl_is_foreseeable(self) -> bool:
        """Whether the places that later draws will pick are known now: they are uniform, and each step adds a row."""
        config, envs = self.config, self._tfrl_local_envs
        if config.prioritized_replay or config.n_step > 1 or self._tfrl_plan.keeps_order:
            return False
        return isinstance(envs, Envs) and not envs.has_dummy_steps and not parts_of(self.policy).compiler.is_distributed

    def train(self) -> dict[str, Any]:
        is_built_in = getattr(self.training_step, "__func__", None) is OffPolicyAlgorithm.training_step
        self._tfrl_ends_at = self.env_steps + self.config.min_sample_timesteps_per_reporting
        with self._tfrl_learner.back_to_back(self.env_runner_group) if is_built_in else contextlib.nullcontext():
            return super().train()

    def training_step(self) -> None:
        group, before = self.env_runner_group, self.env_steps
        num_steps = self._tfrl_learner.begin(group)
        try:
            with self.metrics.log_time(("timers", "sample")):
                fragment = group.sample_fragment(num_steps=num_steps)
                # A callback or a hook may have put anything in it.
                is_sound = not group.listeners and not parts_of(self.policy).has_own_postprocessing
                if group.restarted or before != self._tfrl_stored_to:  # Somebody else may have sampled.
                    self._store(self._n_step.flush(), is_sound)
                self._store(self._n_step.push(stored_columns(fragment)), is_sound)
                self._tfrl_stored_to = self.env_steps
            self._pacer.earn(before, self.env_steps)
            if self._pacer.owed >= 1 and can_sample(self.replay):
                with self.metrics.log_time(("timers", "learn")):
                    self._tfrl_pay_updates()
        finally:
            self._tfrl_learner.end()
        group.sync_weights()

    def _tfrl_pay_updates(self) -> None:
        config, replay, learner = self.config, self.replay, self._tfrl_learner
        for length in self._pacer.runs(self._run_lengths):
            if not learner.has_learned_early():
                is_sound = self._tfrl_sound == (replay, getattr(replay, "num_added", None))
                rows, steps_ahead = self._tfrl_draw(length, is_sound)
                self._value_watch.note(rows)
                td_errors = learner.learn(rows, length, is_sound, steps_ahead)
                if config.prioritized_replay:
                    replay.update_priorities(rows["row_ids"], as_priorities(td_errors))

    def _tfrl_draw(self, length: int, is_sound: bool) -> tuple[Columns, int]:
        """(the rows for a run of updates, and for the next steps' if those can be made early; how many steps)."""
        config, replay = self.config, self.replay
        num_rows = length * self._tfrl_plan.rows_in(config.train_batch_size)
        is_plain = type(replay) is ReplayBuffer and not replay.alpha and not {"add", "sample"} & vars(replay).keys()
        if is_plain and is_sound and length == self._run_lengths[0] and self._pacer.owed < 1:
            left = min(self._tfrl_ends_at, self._stop_at) - self.env_steps
            if most := self._tfrl_learner.steps_ahead(left):
                rows = replay.sample_ahead(num_rows, math.prod(config.fragment_shape), most)
                return rows, len(rows["rewards"]) // num_rows - 1
        return replay.sample(num_rows, config.beta_at(self.env_steps) if config.prioritized_replay else 0), 0

    def _store(self, rows: Columns | None, is_sound: bool = True) -> None:
        if rows is not None:
            self.replay.add(rows)
            replay, count = self._tfrl_sound
            self._tfrl_sound = replay, count + is_sound * len(rows["rewards"])

    def _end_iteration(self) -> None:
        while self._tfrl_learner.is_ahead:  # `stop` came after updates were made for the next steps.
            self.training_step()
        self._tfrl_learner.settle()
        super()._end_iteration()
        log_totals(self.policy, self.metrics, len(self.replay), self._value_watch)

    def _get_state(self) -> State:
        counters, arrays = super()._get_state()
        arrays |= prefixed("replay", self.replay.get_state())
        # Rows that still wait for later steps are saved as they stand: a resumed run starts new episodes.
        if (waiting := self._n_step.waiting()) is not None:
            tail = ReplayBuffer(len(waiting["rewards"]))
            tail.add(waiting)
            arrays |= prefixed("waiting", tail.get_state())
            counters["num_waiting"] = len(tail)
        counters |= self._tfrl_preloaded.get_state()
        counters["num_sound_rows"] = self._tfrl_sound[1]
        return counters | {LONGEST_SUM: self._longest_sum} | self._pacer.get_state(), arrays

    def _set_state(self, counters: Json, arrays: Arrays) -> None:
        super()._set_state(counters, arrays)
        self._pacer.set_state(counters)
        self._longest_sum = max(self._longest_sum, counters[LONGEST_SUM])
        self.replay.set_state(under("replay", arrays))
        self._tfrl_sound = self._tfrl_sound[0], counters.get("num_sound_rows", 0)
        if "num_waiting" in counters:
            tail = ReplayBuffer(counters["num_waiting"])
            tail.set_state(under("waiting", arrays))
            self._store(tail.rows())
        self._tfrl_preloaded.set_state(counters)
