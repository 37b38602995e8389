"""`Learning`: the side of a `Live` that learns, saves checkpoints, and hands weights to the side that decides."""

import contextlib
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import cast

from tfrl.bandits.bandit import Bandit
from tfrl.errors import CheckpointError, ConfigError, DataError, TfrlError
from tfrl.live import learners
from tfrl.live.collectors import BanditCollector, JournalCollector
from tfrl.live.journal import FILE, Journal
from tfrl.live.queue import Queue
from tfrl.live.serving import BanditServer, PolicyServer, Server
from tfrl.metrics import Results
from tfrl.policy.policy import Policy
from tfrl.runners.live_group import LiveCollector
from tfrl.storage import checkpoint
from tfrl.tables.decisions import are_many_late
from tfrl.tables.pending import NEVER_COMING, will_never_come
from tfrl.training.algorithm import Algorithm
from tfrl.training.callbacks import Callback

# A checkpoint is saved once relearning what it lacks would take this many times as long as saving it does.
_WORK_FOR_A_SAVE, _LEAST_WORK_S = 20, 2.0
_SWITCH_S = 1e-4
_REWARDS_SAMPLED = 20_000


class Learning(Callback):
    """Opens a folder, and resumes `learner` from it. Threads take turns at its methods.

    Args:
        learner: As for `Live`.
        folder: A local folder that exists.
        wait: As for `Live`.
        default_reward: As for `Live`.
        timeout: Its `episode_timeout`.
        callbacks: Those that run in each `learn`.
    """

    def __init__(
        self,
        learner: Algorithm | Policy,
        folder: Path,
        wait: float | None,
        default_reward: float,
        timeout: float,
        callbacks: list[Callback],
    ) -> None:
        self._folder, self._checkpoint, self._timeout, self._callbacks = (
            folder,
            folder / "checkpoint",
            timeout,
            callbacks,
        )
        self._lock, self._is_running, self._has_warned = threading.RLock(), False, False
        self._looked_at = 0  # The number of decisions when missing rewards were last looked for.
        self._unsaved_s = self._save_s = self._began = 0.0
        is_resuming = (self._checkpoint / checkpoint.MANIFEST).is_file()
        if is_resuming and not (folder / FILE).is_file():
            raise CheckpointError(f"{folder} has a checkpoint and no {FILE}, so it is left alone.")
        if isinstance(learner, Algorithm) and isinstance(learner.env_runner_group.collector, LiveCollector):
            raise ConfigError(f"Another Live has this {type(learner).__name__} open. Close that one first.")
        with contextlib.ExitStack() as resources:
            self.journal = resources.enter_context(contextlib.closing(Journal(folder, wait, default_reward)))
            self._queue = resources.enter_context(contextlib.closing(Queue(self.journal)))
            if self._queue.num_decisions and not is_resuming:
                raise CheckpointError(f"{folder} has a journal, but the checkpoint that goes with it is missing.")
            if isinstance(learner, Bandit):
                learner = resources.enter_context(learners.run_around(learner))
            self.algorithm = algorithm = cast(Algorithm, learner)
            kind = BanditCollector if isinstance(algorithm.policy, Bandit) else JournalCollector
            cost_names = list(algorithm.config.get("constraints") or ())
            self._collector = kind(self.journal, self._queue, algorithm.metrics, timeout, cost_names)
            resources.enter_context(algorithm.trainer.fed_by(self._collector))
            algorithm.trainer.check_callbacks(callbacks)
            if is_resuming:
                learners.resume(algorithm, self._checkpoint, is_opening=True)
            learners.start_from_data(algorithm)
            self.server = self._new_server(algorithm.policy)
            if not is_resuming:
                self._save()
            self._resources: contextlib.ExitStack | None = resources.pop_all()

    def _new_server(self, policy: Policy) -> Server:
        if not isinstance(policy, Bandit):
            return PolicyServer(policy, self._queue.num_decisions)
        policy.expect_no_regret()
        return BanditServer(policy, self._queue.num_decisions)

    def __str__(self) -> str:
        state = "; closed" if self._resources is None else ""
        name = type(self.algorithm.policy).__name__
        return f"in {self._folder}: {name}; {self.algorithm.env_steps:,} decisions learned{state}"

    def check_open(self) -> None:
        if self._resources is None:
            raise TfrlError(f"The Live on {self._folder} is closed. Open the folder again.")

    def learn(self, clock: Callable[[], float], callbacks: list[Callback]) -> Results:
        """Learns what is due by the time of `clock`, and gives the metrics."""
        with self._turn():
            self._publish()
            self._refuse_unreported_zeros()
            now, collector = clock(), self._collector
            if self.server.has_episodes:
                self._queue.cut_off(now - self._timeout, self._timeout)
            # Those that come due meanwhile wait for the next call, or under steady traffic this one might never end.
            latest = self._queue.latest_due() if self.journal.wait is None else now
            collector.until, self._began = -math.inf if latest is None else latest, time.perf_counter()
            try:
                with _yielding_often():
                    self.algorithm.learn(2**62, callbacks=[self, *self._callbacks, *callbacks], progress=False)
            finally:
                collector.until = None
                self._recover()
            collector.log_counts()
            self._warn_of_late_rewards()
            return cast(Results, self.algorithm.metrics.peek())

    def _warn_of_late_rewards(self) -> None:
        late, wait = self._queue.note("late_rewards"), self.journal.wait
        if wait is not None and not self._has_warned and are_many_late(late, self._collector.turn):
            self._has_warned = True
            warnings.warn(
                f"{late:,} rewards have come after wait={wait:g} seconds. Unless they were repeats, their decisions "
                f"were learned as if they had earned default_reward={self.journal.default_reward:g}. Wait longer, or "
                "leave wait out if every decision gets a reward.",
                stacklevel=4,
            )

    def _refuse_unreported_zeros(self) -> None:
        """It reads the whole journal, so it looks again only when that has grown by a tenth."""
        is_decided = self.journal.wait is not None or self._queue.note("dropped")  # What a missing reward means.
        if not is_decided and (count := self._queue.num_decisions) > 1.1 * self._looked_at:
            if will_never_come(*self._queue.some_rewards(_REWARDS_SAMPLED)):
                raise DataError(
                    f"{NEVER_COMING} They are all kept until then. If the missing rewards are as good as the rest, "
                    "drop the oldest of those decisions with prune(older_than, unrewarded=True)."
                )
            self._looked_at = count

    def on_train_result(self, algorithm: Algorithm, result: Results) -> None:
        self._unsaved_s += time.perf_counter() - self._began
        self._publish()
        if self._unsaved_s > max(_WORK_FOR_A_SAVE * self._save_s, _LEAST_WORK_S):
            self._save()
        self._began = time.perf_counter()

    def publish_arms(self) -> None:
        """Returns once the server knows of all edits to arms. If `learn` is running, that is after its iteration."""
        while self.server.has_other_arms:
            if self._lock.acquire(timeout=0.005):
                try:
                    if not self._is_running:  # Otherwise a callback is calling.
                        self.check_open()
                        self._publish()
                    return
                finally:
                    self._lock.release()

    def prune(self, before: float, unrewarded: bool) -> int:
        """`Queue.prune`, after a save, so that no resumed run will need what has been learned."""
        with self._turn():
            self._save()
            return self._queue.prune(before, unrewarded)

    def close(self) -> None:
        with self._lock:
            if (resources := self._resources) is not None:
                self._refuse_callback()
                with resources:
                    self._resources = None
                    self._recover()
                    self._save()

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        with self._lock:
            self.check_open()
            self._refuse_callback()
            try:
                self._is_running = True
                self._recover()
                yield
            finally:
                self._is_running = False

    def _refuse_callback(self) -> None:
        if self._is_running:
            raise ConfigError("A callback cannot call learn, prune or close on the Live that is running it.")

    def _recover(self) -> None:
        """A step that failed halfway may have taken decisions that it never stored, as a killed one may."""
        if self._collector.is_in_iteration:
            learners.resume(self.algorithm, self._checkpoint)
            self._collector.is_in_iteration, self._unsaved_s = False, 0.0

    def _publish(self) -> None:
        """Gives the server the learner's weights. Other arms are saved first, so that a resumed learner has them."""
        if self.server.is_behind:
            weights = self.server.weights()
            if self.server.has_other_arms:
                self._save()
            swap = self.server.prepare(weights)
            with self.journal.transaction():
                swap()

    def _save(self) -> None:
        start = time.perf_counter()
        self.algorithm.save(self._checkpoint)
        self._unsaved_s, self._save_s = 0.0, time.perf_counter() - start
        self._queue.forget_turns(self._collector.turn)


@contextlib.contextmanager
def _yielding_often() -> Iterator[None]:
    """A decision gives up Python's lock at each call into SQLite, and by default may wait 5 ms to get it back."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(min(usual, _SWITCH_S / 2))
    try:
        yield
    finally:
        if usual > _SWITCH_S:  # Otherwise another Live has shortened it, and will put it back.
            sys.setswitchinterval(usual)
