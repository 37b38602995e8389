"""The loop that DQN, DDPG, TD3 and SAC share: collect, add, draw, learn, sync."""

import contextlib
import math
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import cast

import numpy as np

from tfrl import spaces
from tfrl.config import Config, merge
from tfrl.datasets.dataset import as_dataset
from tfrl.datasets.preload import Preload, as_fragment, capacity_for
from tfrl.datasets.validation import Spaces
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.errors import CheckpointError, ConfigError
from tfrl.graph import seeds
from tfrl.metrics import Metrics
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay import Adder, Replay
from tfrl.replay.adders import RunAdder
from tfrl.replay.buffer import ReplayBuffer, check_fits
from tfrl.replay.late import LateAdder, late_adder
from tfrl.runners.live_group import LiveCollector
from tfrl.runners.multi_agent.sharing import PolicyShare
from tfrl.runners.replay_kinds import replay_kind, stored_columns
from tfrl.storage.state import Json, Large, State
from tfrl.training.diagnostics import ValueWatch, in_user_rewards
from tfrl.training.off_policy_config import OffPolicyConfig
from tfrl.training.trainer import Run, Trainer, saved_spaces

# A run of updates is cut short rather than hold more than this at once, which matters for images.
_MAX_BYTES_IN_A_RUN = 256 * 2**20
_LOGGED_SERIALS = 2**62  # Where the numbers of logged episodes start, clear of any runner's.


class Pacer:
    """Each step after the first `free_steps` earns `rate` updates. A fraction of one is carried over, exactly."""

    def __init__(self, rate: Fraction, free_steps: int) -> None:
        self._rate, self.free_steps = rate, free_steps
        self.owed = Fraction(0)

    def earn(self, before: int, now: int) -> None:
        """Counts the steps between two readings of a counter."""
        self.owed += self._rate * max(now - max(before, self.free_steps), 0)

    def pay(self, updates: int) -> None:
        self.owed = max(self.owed - updates, Fraction(0))

    def runs(self, lengths: Sequence[int]) -> Iterator[int]:
        """Pays what is owed in runs of these lengths, longest first, and yields each."""
        for length in sorted(lengths, reverse=True):
            while self.owed >= length:
                self.owed -= length
                yield length

    def get_state(self) -> Json:
        return {"updates_owed": self.owed.as_integer_ratio()}

    def set_state(self, state: Json) -> None:
        self.owed = Fraction(*state["updates_owed"])


class ReplayTrainer(Trainer):
    """What the trainers with a replay share, here or in shards. It may start with the config's `data`."""

    config: OffPolicyConfig
    _preload: Preload

    def __init__(self, policy: Policy, metrics: Metrics, run: Run, share: PolicyShare | None = None) -> None:
        config = cast(OffPolicyConfig, policy.config)
        local_envs = None if config.num_env_runners or isinstance(run.envs, MultiAgentEnvs) else run.envs
        self._kind = replay_kind(policy, local_envs, run.resources)
        if config.get("replay_buffer_shards_colocated_with_driver", True):  # Elsewhere, each checks its own node.
            check_fits(config.replay_capacity, self._kind.example_rows())
        self._pacer = Pacer(config.updates_per_step, config.learning_starts)
        self._value_watch = ValueWatch(config.gamma, policy.codec)
        self._longest_sum = 1 if self._kind.keeps_order else config.n_step  # Of the rows in replay, over all resumes.
        super().__init__(policy, metrics, run, share)

    @classmethod
    def open(cls, config: Config, run: Run) -> Config:
        # Replay takes the place of a data set in memory, in checkpoints and on Ray too.
        given, config = config["data"], merge(config, found={"data": None})
        if given is None:
            return super().open(config, run)
        run.data = data = as_dataset(given)
        if config.env is None:
            run.given_spaces = (
                run.given_spaces or saved_spaces.get() or Spaces(data.observation_space, data.action_space)
            )
        config = super().open(config, run)
        path = given if isinstance(given, str) else None
        return merge(config, found={"data": path, "replay_capacity": capacity_for(data, config)})

    def _add_logged(self, rows: Columns) -> None:
        """Adds n-step rows from the config's `data`; or, if replay keeps their order, whole episodes."""
        rows = stored_columns(rows)
        if self._kind.keeps_order:
            rows = self._kind.adder(_LOGGED_SERIALS).push(as_fragment(self.policy, rows)) or {}
        self._add(rows)

    def _add(self, rows: Columns | None) -> None:
        raise NotImplementedError

    def _learn(self, rows: Columns) -> np.ndarray | None:
        """Makes an update on each batch of `rows`, in one compiled call. Gives their errors, if replay wants them."""
        self._value_watch.note(rows)
        result = self.policy.learn_on_batch(rows, minibatch_size=self._kind.batch_rows, shuffle=False)
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        if self.config.prioritized_replay and "td_error" not in result:
            raise ConfigError("prioritized_replay needs a loss that returns tfrl.Loss(..., td_error=...).")
        return result["td_error"] if self.config.prioritized_replay else None

    def _log_totals(self, replay_size: int) -> None:
        updates = self.policy.parts.learner.count_updates()
        self.metrics.aggregate([{"replay": {"size": replay_size}, "learners": {"num_updates_lifetime": updates}}])
        self._value_watch.check(in_user_rewards(self.policy.codec, self.metrics.peek("learners")), replay_size)

    def get_state(self) -> State:
        own = {"longest_sum": self._longest_sum} | self._pacer.get_state() | self._preload.get_state()
        return super().get_state() | own

    def set_state(self, state: State) -> None:
        super().set_state(state)
        self._longest_sum = max(self._longest_sum, state["longest_sum"])


class OffPolicyTrainer(ReplayTrainer):
    """The trainer of off-policy algorithms. It collects steps, adds them to a replay, and learns from draws of that.

    To change one part of this loop, override `build_collector`, `build_adder` or `build_replay`, which may read
    `policy` and `config`. Then name the subclass as an algorithm's `trainer_class`.

    Args:
        policy: The policy that it trains.
        metrics: Where that policy's figures go.
        run: What the algorithm shares with all its trainers.
        share: With several agents, the policy's share of their samples.

    Attributes:
        replay: What `build_replay` gave.
        adder: What `build_adder` gave.

    Example:
        ```python
        class Recent(tfrl.ReplayBuffer):  # Draws evenly from the newest 500 rows.
            rng = np.random.default_rng(0)

            def sample(self, num_rows, beta=0.0):
                return self.rows(-1 - self.rng.integers(min(len(self), 500), size=num_rows))

        class RecentTrainer(tfrl.OffPolicyTrainer):
            def build_replay(self):
                return Recent(self.config.replay_capacity)

        class RecentDQN(tfrl.DQN):
            trainer_class = RecentTrainer

        RecentDQN("CartPole-v1", learning_starts=64).learn(256)
        ```
    """

    def __init__(self, policy: Policy, metrics: Metrics, run: Run, share: PolicyShare | None = None) -> None:
        super().__init__(policy, metrics, run, share)
        self.replay, self.adder = self.build_replay(), self.build_adder()
        self._added_until = 0  # The step at which the adder's last fragment ended.
        # Each length of run may be compiled anew, so there are only those that a usual fragment earns, and 1.
        usual = self.config.updates_per_step * math.prod(self.config.fragment_shape)
        most = _MAX_BYTES_IN_A_RUN // (2 * spaces.nbytes(policy.observation_space) * self._kind.steps_read)
        self._run_lengths = [max(min(n, most), 1) for n in (math.ceil(usual), math.floor(usual), 1)]
        policy.parts.learner.usual_run = self._kind.batch_rows, self._run_lengths[0]
        self._preload = Preload(policy, run.data, self._add_logged, self._kind.keeps_order)

    def build_replay(self) -> Replay:
        """Gives the replay. By default that is a `ReplayBuffer`, or one for hindsight or for sequences."""
        config = self.config
        alpha = config.prioritized_replay_alpha if config.prioritized_replay else 0.0
        seed, make = seeds.derive(config.drawn_seed, 4), self._kind.buffer_class()
        return make(config.replay_capacity, alpha=alpha, epsilon=config.prioritized_replay_eps, seed=seed)

    def build_adder(self) -> Adder:
        """Gives what turns fragments into rows. By default it sums n-step returns, or gathers episodes."""
        return self._kind.adder()

    @contextlib.contextmanager
    def fed_by(self, source: LiveCollector) -> Iterator[None]:
        usual, late = self.adder, late_adder(self.build_adder(), source.patience)
        self._add(usual.flush())
        with super().fed_by(source):
            self.adder = late
            try:
                yield
            finally:
                self.adder = usual

    @property
    def has_data(self) -> bool:
        """Whether replay has had a data set, in this run or before it was resumed."""
        return bool(self._preload.get_state())

    def learn_from_the_start(self) -> None:
        """Lets the first steps earn updates too, unless somebody chose `learning_starts`."""
        if self.config.learning_starts == self.config.options["learning_starts"].default:
            self._pacer.free_steps = 0

    def step(self) -> None:
        """Collects a fragment, adds it to replay, makes the updates that its steps have earned, and syncs."""
        config, group, before = self.config, self.env_runner_group, self.env_steps
        with self.metrics.log_time(("timers", "sample")):
            is_cut = config.cut_last_sample and self.run.steps_left < math.prod(config.fragment_shape)
            fragment = stored_columns(group.sample_fragment(num_steps=int(self.run.steps_left) if is_cut else None))
            self.policy.codec.check_batch(fragment, lead=2)  # What a hook or a callback has spoilt must not be kept.
            if group.restarted or before != self._added_until:  # Somebody else may have sampled.
                self._add(self.adder.flush())
            self._add(self.adder.push(fragment))
            self._added_until = self.env_steps
        self._pacer.earn(before, self.env_steps)
        with self.metrics.log_time(("timers", "learn")):
            for updates in self._pacer.runs(self._run_lengths) if self.replay.can_sample else ():
                beta = config.beta_at(self.env_steps) if config.prioritized_replay else 0.0
                rows = self.replay.sample(updates * self._kind.batch_rows, beta)
                if config.prioritized_replay and "row_ids" not in rows:
                    raise ConfigError(f"prioritized_replay needs row_ids from {type(self.replay).__name__}.sample.")
                if (td_errors := self._learn(rows)) is not None:
                    self.replay.update_priorities(rows["row_ids"], td_errors)
        self.sync_weights()

    def _add(self, rows: Columns | None) -> None:
        if rows:
            self.replay.add(rows)

    def end_iteration(self) -> None:
        super().end_iteration()
        self._log_totals(len(self.replay))

    def get_state(self) -> State:
        state = super().get_state() | {"replay": Large(self.replay.get_state())}
        if not isinstance(self.replay, ReplayBuffer):
            state["replay_class"] = type(self.replay).__name__  # Nothing else can read its arrays.
        if isinstance(self.adder, RunAdder):
            state["next_serial"] = self.adder.next_serial  # So that no later episode is taken for an earlier one.
        if isinstance(self.adder, LateAdder):
            state["held"] = self.adder.get_state()
        # Rows that still wait for later steps are saved as they stand: a resumed run starts new episodes.
        if (waiting := self.adder.waiting()) is not None:
            tail = ReplayBuffer(len(waiting["rewards"]), seed=0)
            tail.add(waiting)
            state |= {"waiting": tail.get_state(), "num_waiting": len(tail)}
        return state

    def set_state(self, state: State) -> None:
        if "replay_class" in state and isinstance(self.replay, ReplayBuffer):
            raise CheckpointError(f"The saved replay is a {state['replay_class']}. Make build_replay give one.")
        super().set_state(state)
        self._pacer.set_state(state)
        self.adder.flush()
        if isinstance(self.adder, RunAdder):
            self.adder.next_serial = state.get("next_serial", 0)
        if isinstance(self.adder, LateAdder):
            self.adder.set_state(state["held"])
        if "replay" not in state:  # The caller wants an empty one.
            return
        self.replay.set_state(state["replay"])
        if "waiting" in state:
            tail = ReplayBuffer(state["num_waiting"])
            tail.set_state(state["waiting"])
            self._add(tail.rows())
        self._preload.set_state(state)
