"""`Learner`: from rows to gradients, and from gradients to weights."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.config import Option
from tfrl.data.returns import is_replicated
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, DataError, NonFiniteError
from tfrl.graph import packing, seeds
from tfrl.graph.compilation import Compiler, Stage
from tfrl.graph.variables import as_tf
from tfrl.nests import Columns, Nest
from tfrl.policy.clock import Clock
from tfrl.policy.descent import Descent
from tfrl.policy.layouts import RowLayout
from tfrl.policy.minibatches import Minibatches, PaddedMinibatches, run_epochs
from tfrl.policy.normalizing import BatchStatistics
from tfrl.policy.reports import SKIPPED, SKIPPED_BY, TAKEN_BY, UPDATES, LearnResult, Stats, as_stats, report

# In the order of the objective's variables; for several objectives, such a list under each name.
Gradients: TypeAlias = Sequence[np.ndarray] | Mapping[str, Sequence[np.ndarray]]
Then: TypeAlias = Callable[[], Columns]

_COUNT = Option(None, kind=int | None, low=1)


class UpdateHooks(NamedTuple):
    """The tensor functions that a run of updates is made of."""

    prepare: Callable[[Columns, bool], SampleBatch]  # (a raw minibatch, whether it will be learned from) -> encoded.
    stats_fn: Callable[[SampleBatch], Stats] | None
    update: Callable[[SampleBatch], Stats | None]
    should_stop: Callable[[Stats], tf.Tensor | bool]
    after_updates: Callable[[Stats], Stats | None]
    more_stats: Callable[[], Stats]
    decoded: Callable[[Stats], Stats]  # From the loss's units to the user's.


class Learner:
    """Runs updates, which by default are a step of each of its `descents`. `stream` seeds all that they draw."""

    def __init__(
        self,
        name: str,
        hooks: UpdateHooks,
        layout: RowLayout,
        statistics: BatchStatistics,
        compiler: Compiler,
        clock: Clock,
        stream: tf.Variable,
        num_updates: tf.Variable,
    ) -> None:
        self.layout, self.num_updates, self._statistics = layout, num_updates, statistics
        self.listener: Callable[[Columns], None] | None = None  # Is shown the rows that are learned from.
        self._uncounted: Columns | None = None  # The rows behind gradients that have yet to be applied.
        # (rows in a minibatch, minibatches) of a trainer's usual run. Shorter ones share its trace, which saves
        # seconds of compiling.
        self.usual_run: tuple[int, int] | None = None
        self.descents: list[Descent] = []
        self.frozen: list[keras.Variable] = []  # Those of the model's that no optimizer has been built for.
        self._name, self._hooks, self._compiler, self._clock, self._stream = name, hooks, compiler, clock, stream

    @property
    def trace_key(self) -> tuple[bool, ...]:
        """What a trace of an update depends on, and Python code may change."""
        for variable in self.frozen:
            if variable.trainable:
                raise ConfigError(
                    f"{variable.path} was frozen when the policy was built, so no optimizer holds it. To unfreeze a "
                    "layer later, leave it trainable in make_model, and freeze it once the policy is built."
                )
        return (
            self._clock.counts_updates,
            *[each.trainable for descent in self.descents for each in descent.variables],
        )

    # Tensor functions.

    def next_seed(self) -> tf.Tensor:
        seed, context = seeds.advance(seeds.current(self._stream)), tf.distribute.get_replica_context()
        # Each worker has a stream of its own, which would give the same seeds.
        return seeds.fold(seed, context.replica_id_in_sync_group) if is_replicated() else seed

    def descend(self, batch: SampleBatch) -> Stats:
        """A step of each objective that is due, in order, so that each sees the steps before it."""
        if not self.descents:
            raise ConfigError(f"{self._name} has no loss_fn, and no mixin that overrides update.")
        number, skipped = self.num_updates.assign_add(1), tf.constant(0.0)
        stats: Stats = {}
        for descent in self.descents:
            own = descent.step(batch, number)
            failed = own.pop(SKIPPED, 0.0)
            stats |= own | {f"{descent.name}_lr".lstrip("_"): descent.optimizer.learning_rate}
            skipped = tf.maximum(skipped, failed)
            if len(self.descents) > 1:
                stats[SKIPPED_BY + descent.name] = failed
                stats[TAKEN_BY + descent.name] = tf.cast(number % descent.period == 0, tf.float32) - failed
        return stats | {SKIPPED: skipped}

    def run_updates(self, rows: Columns, num_epochs: int, minibatch_size: int | None, shuffle: bool) -> Columns:
        """An update on each minibatch of raw `rows`, in each epoch. `reports.report` reads the result."""
        return self.run_minibatches(rows, self.layout.minibatches(rows, minibatch_size), num_epochs, shuffle)

    def run_minibatches(
        self, rows: Columns, minibatches: Minibatches, num_epochs: int = 1, shuffle: bool = False
    ) -> Columns:
        """`run_updates`, with the minibatches' source given."""
        hooks = self._hooks

        def update(rows: Columns, picked: Nest) -> Columns:
            batch = hooks.prepare(minibatches.gather(rows, picked), True)
            stats = self._hook_stats(batch) | as_stats(hooks.update(batch) or {})
            if "td_error" in stats:
                stats["td_error"] = self.layout.errors_to_report(stats["td_error"], batch)
            if self._clock.counts_updates:
                self._clock.advance(1 - stats.get(SKIPPED, 0.0))
            return {"stats": stats, "stop": tf.convert_to_tensor(hooks.should_stop(dict(stats)))}

        def staged(picked: Nest) -> Stage:
            return self._compiler.stage(update, rows, picked)

        with self._statistics.counting(rows):
            if num_epochs == 1 and minibatches.is_whole:
                stats = update(rows, None)["stats"] | {UPDATES: tf.constant(1.0)}
            else:
                stats = run_epochs(staged, rows, minibatches, num_epochs, self.next_seed if shuffle else None)
        result = {"td_error": stats.pop("td_error")} if "td_error" in stats else {}
        stats |= as_stats(hooks.after_updates(dict(stats)) or {}) | as_stats(hooks.more_stats())
        return result | {"stats": packing.pack(dict(sorted(hooks.decoded(stats).items())), 0)}

    def td_error(self, rows: Columns) -> tf.Tensor:
        """Each row's error. The random stream is put back, so that asking does not change later updates."""
        batch, position = self._whole_batch(rows), self._stream.read_value()
        for descent in self.descents:
            if (errors := descent.loss(batch)[0].td_error) is not None:
                self._stream.assign(position)
                errors = self.layout.errors_to_report(errors, batch)
                # Sequences that were cut from rows: in order, their real steps are those rows.
                return errors[batch["loss_mask"]] if self.layout.is_sequential and errors.shape.rank == 2 else errors
        raise ConfigError(f"No loss of {self._name} returns a tfrl.Loss with a td_error.")

    def _gradients(self, rows: Columns) -> tuple[Nest, Stats]:
        with self._statistics.trying(rows):
            batch, gradients = self._whole_batch(rows), {}
            stats = self._hook_stats(batch)
            for descent in self.descents:
                found, own = descent.gradients(batch)
                pairs = zip(found, descent.variables, strict=True)
                gradients[descent.name] = [tf.zeros_like(v) if g is None else tf.convert_to_tensor(g) for g, v in pairs]
                stats |= own
            stats.pop("td_error", None)
            return gradients.get("", gradients), self._hooks.decoded(as_stats(stats))

    def _whole_batch(self, rows: Columns) -> SampleBatch:
        """All of `rows` as the one batch that a loss would see."""
        minibatches = self.layout.minibatches(rows, None)
        return self._hooks.prepare(minibatches.gather(rows, minibatches.pick(minibatches.order(None), 0)), False)

    def _hook_stats(self, batch: SampleBatch) -> Stats:
        return {} if self._hooks.stats_fn is None else as_stats(self._hooks.stats_fn(batch.copy()))

    # From NumPy to NumPy.

    def count_updates(self) -> int:
        with self._compiler.device.scope():
            return int(self.num_updates)

    def show(self, rows: Columns) -> None:
        if self.listener is not None:
            self.listener(rows)

    def learn(
        self, rows: Columns, num_epochs: int, minibatch_size: int | None, shuffle: bool, is_usual: bool
    ) -> LearnResult:
        """`run_updates` on checked rows. A usual number of them is worth a trace of its own."""

        def run(rows: Columns) -> Columns:
            epochs, size = _COUNT.check(num_epochs, "num_epochs"), _COUNT.check(minibatch_size, "minibatch_size")
            return self.run_updates(rows, epochs or 1, size, shuffle)

        self.show(rows)
        size, most = self.usual_run or (0, 0)
        is_plain = not (self.layout.is_sequential or self._statistics.is_active or shuffle) and num_epochs == 1
        if most > 1 and minibatch_size == size and is_plain and (padded := PaddedMinibatches.padded(rows, size, most)):
            return self._learn_from_first(padded, size, self.layout.num_steps(rows))
        key = ("learn", num_epochs, minibatch_size, shuffle, self.trace_key, *rows)
        return report(self._compiler.run(key, run, rows, free_axes=0 if is_usual else 1), self.layout.num_steps(rows))

    def _learn_from_first(self, padded: Columns, size: int, num_rows: int) -> LearnResult:
        def run(rows: Columns, count: tf.Tensor) -> Columns:
            return self.run_minibatches(rows, PaddedMinibatches(rows, size, count))

        key = ("learn padded", size, self.trace_key, *padded)
        result = self._compiler.run(key, run, padded, np.array(num_rows // size, np.int32))
        return report(result | ({"td_error": result["td_error"][:num_rows]} if "td_error" in result else {}), num_rows)

    def compute_gradients(self, batch: Mapping[str, Nest]) -> tuple[Nest, LearnResult]:
        rows = self.layout.checked(batch)
        gradients, stats = self._run_on_rows("gradients", self._gradients, rows)
        self._uncounted = nests.map_leaves(np.array, dict(rows)) if self._statistics.is_active else None
        return gradients, {"learner_stats": {name: float(value) for name, value in stats.items()}}

    def compute_td_error(self, batch: Mapping[str, Nest]) -> np.ndarray:
        return self._run_on_rows("td_error", self.td_error, self.layout.checked(batch))

    def apply_gradients(self, gradients: Gradients, then: Callable[[], None]) -> None:
        """One update from gradients that are given. `then` is a tensor function, which runs before the clock moves."""

        def apply(given: Columns) -> tuple[()]:
            number = self.num_updates.assign_add(1)
            for descent in self.descents:
                descent.apply_if_due(given[descent.name], number)
            then()
            if self._clock.counts_updates:
                self._clock.advance(1)
            return ()

        given = self._checked_gradients(gradients)
        if self._uncounted is None and self._statistics.are_blank:
            raise ConfigError(
                "These gradients come from another policy, which standardised its observations, and this one has seen "
                "none. Give it the same experience through observe, or set normalize_observations=False in both."
            )
        self._compiler.run(("apply", self.trace_key), apply, given)
        if (rows := self._uncounted) is not None:
            self._uncounted = None
            self._run_on_rows("statistics", self._statistics.count, rows)

    def use_averages(self) -> bool:
        """Gives the variables their optimizers' moving averages, as `Model.fit` does at its end; says if any had."""
        with self._compiler.device.scope():
            return any([descent.use_averages() for descent in self.descents])  # noqa: C419  All of them must.

    def _run_on_rows(self, name: str, function: Callable[[Columns], Nest], rows: Columns) -> Nest:
        if not self.descents:
            raise ConfigError(f"{self._name} has no loss_fn, so it has no {name}.")
        return self._compiler.run((name, self.trace_key, *rows), function, rows, free_axes=1)

    def _checked_gradients(self, gradients: Gradients) -> Columns:
        by_name = dict(gradients) if isinstance(gradients, Mapping) else {"": gradients}
        found = {name: [np.shape(gradient) for gradient in each] for name, each in by_name.items()}
        wanted = {descent.name: [tuple(variable.shape) for variable in descent.variables] for descent in self.descents}
        if found != wanted:
            raise DataError(f"The gradients must have the shapes {wanted.get('', wanted)}, not {found.get('', found)}.")
        if not all(np.isfinite(gradient).all() for each in by_name.values() for gradient in each):
            raise NonFiniteError("A gradient is not finite (NaN or infinite), so none was applied.")
        return {
            descent.name: [
                np.asarray(gradient, as_tf(variable).dtype.as_numpy_dtype)
                for gradient, variable in zip(by_name[descent.name], descent.variables, strict=True)
            ]
            for descent in self.descents
        }
