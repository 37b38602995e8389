"""Data parallelism under a `tf.distribute` strategy: each replica computes the loss on its share of a batch."""

import contextlib
import pickle
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Self, TypeVar

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.data.returns import is_replicated
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.graph.compilation import size_of
from tfrl.graph.variables import as_tf
from tfrl.nests import Nest

T = TypeVar("T")

_SUM = tf.distribute.ReduceOp.SUM


class Share(NamedTuple):
    """One replica's consecutive rows of a batch."""

    batch: SampleBatch
    start: tf.Tensor | int
    size: tf.Tensor | int  # If this is 0, `batch` has one row all the same, since a mean of none is NaN.
    total: tf.Tensor | int

    @property
    def weight(self) -> tf.Tensor:
        """Its fraction of all rows."""
        return tf.cast(self.size, tf.float32) / tf.cast(self.total, tf.float32)

    def summed(self, values: tf.Tensor) -> tf.Tensor:
        """The sum of `values` over the replicas that have rows."""
        own = values * tf.cast(self.size > 0, values.dtype)
        return tf.distribute.get_replica_context().all_reduce(_SUM, own)

    def in_place(self, values: tf.Tensor) -> tf.Tensor:
        """[size, ...] -> [total, ...], with zeros for the other replicas' rows."""
        margins = [[self.start, self.total - self.start - self.size]] + [[0, 0]] * (values.shape.rank - 1)
        return tf.pad(values[: self.size], margins)


class Replicas:
    """The devices of a strategy. Only a loss runs on all of them; everything else runs once, on the first."""

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self.strategy, self.count = strategy, strategy.num_replicas_in_sync
        self._local_ids: list[int] = []
        strategy.experimental_distribute_values_from_function(
            lambda context: self._local_ids.append(context.replica_id_in_sync_group)
        )
        self.worker, self.num_workers = self._local_ids[0] // len(self._local_ids), self.count // len(self._local_ids)

    @classmethod
    def in_scope(cls) -> Self | None:
        """The replicas of the current strategy, or None outside any scope."""
        if not tf.distribute.has_strategy():
            return None
        strategy, kinds = tf.distribute.get_strategy(), tf.distribute
        if not isinstance(
            strategy, kinds.MirroredStrategy | kinds.MultiWorkerMirroredStrategy | kinds.OneDeviceStrategy
        ):
            raise ConfigError(
                f"tfrl cannot learn under a {type(strategy).__name__}. It takes MirroredStrategy, "
                "MultiWorkerMirroredStrategy and OneDeviceStrategy."
            )
        if not tf.distribute.in_cross_replica_context():
            raise ConfigError("Make policies under strategy.scope(), not in strategy.run: they run the replicas.")
        return cls(strategy)

    def sum_over_shares(self, function: Callable[[Share], Nest], batch: SampleBatch) -> Nest:
        """Each replica runs `function` on its share. Its results are a nest of tensors and None, and are summed."""
        shares = {index: self._share(batch, index) for index in self._local_ids}
        ids = self.strategy.experimental_distribute_values_from_function(lambda each: each.replica_id_in_sync_group)
        layouts: list[Nest] = []

        def run(index: int) -> list[tf.Tensor]:
            layouts.append(function(shares[index]))
            return [tf.convert_to_tensor(leaf) for leaf in nests.flatten(layouts[-1]) if leaf is not None]

        with _losses_as_on_one_device():
            sums = (self.strategy.reduce(_SUM, each, None) for each in self._run(run, ids))
        return nests.unflatten_as(
            layouts[0], [leaf if leaf is None else next(sums) for leaf in nests.flatten(layouts[0])]
        )

    def on_each(self, function: Callable[[bool], object]) -> None:
        """Runs `function(is_first_replica)` on each replica."""
        self._run(
            function,
            self.strategy.experimental_distribute_values_from_function(lambda each: not each.replica_id_in_sync_group),
        )

    def _run(self, function: Callable[[Nest], Nest], argument: Nest) -> Nest:
        # `run` would convert all that it calls with AutoGraph, which a trace otherwise does only where it must.
        return self.strategy.run(tf.autograph.experimental.do_not_convert(function), (argument,))

    def _share(self, batch: SampleBatch, index: int) -> Share:
        total = size_of(nests.flatten(dict(batch))[0], 0)
        start, end = (-(-total * each // self.count) for each in (index, index + 1))
        least, most = (min, max) if isinstance(total, int) else (tf.minimum, tf.maximum)
        rows = slice(least(start, total - 1), most(end, least(start + 1, total)))
        part = batch.rows(rows)
        part.raw = None if batch.raw is None else dict(SampleBatch(batch.raw).rows(rows))
        return Share(part, start, end - start, total)

    def from_each_worker(self, value: T) -> list[T]:
        """All-gathers a Python value. Every worker must make the call.

        The workers are one program, so they trust each other's pickles.
        """
        data = pickle.dumps(value)
        words = np.frombuffer(len(data).to_bytes(8, "little") + data + bytes(-len(data) % 8), "<i8")
        given = self.strategy.experimental_distribute_values_from_function(
            lambda each: tf.constant(words if each.replica_id_in_sync_group == self._local_ids[0] else words[:0])
        )
        rest, values = self.strategy.gather(given, 0).numpy().astype("<i8"), []
        while len(rest):
            end = 1 + -(-int(rest[0]) // 8)
            values.append(pickle.loads(rest[1:end].tobytes()))
            rest = rest[end:]
        return values


@contextlib.contextmanager
def _losses_as_on_one_device() -> Iterator[None]:
    """Inside, a replica's loss reads `num_replicas_in_sync` as 1.

    Keras's losses and `tf.nn.compute_average_loss` divide by it, and a plain mean does not. A loss may hold both kinds,
    so no factor afterwards could put it right. Neither has a switch.
    """
    usual = tf.distribute.Strategy.num_replicas_in_sync
    tf.distribute.Strategy.num_replicas_in_sync = property(lambda self: 1 if is_replicated() else usual.fget(self))
    try:
        yield
    finally:
        tf.distribute.Strategy.num_replicas_in_sync = usual


def check_placement(replicas: Replicas | None, variables: Sequence[keras.Variable], optimizer: keras.Optimizer) -> None:
    """Refuses variables and an optimizer that these replicas, or a lone device, cannot train."""
    for each in variables:
        if replicas is None and isinstance(as_tf(each), tf.distribute.DistributedValues):
            raise ConfigError(f"{each.name} was made in a strategy's scope. Make the policy inside it too.")
        if replicas is not None and not replicas.strategy.extended.variable_created_in_scope(as_tf(each)):
            raise ConfigError(f"{each.name} was made outside the strategy's scope. Make the whole model inside it.")
    is_mirrored = replicas is not None and not isinstance(replicas.strategy, tf.distribute.OneDeviceStrategy)
    if is_mirrored and getattr(optimizer, "inner_optimizer", optimizer).gradient_accumulation_steps:
        raise ConfigError("Keras's gradient_accumulation_steps fails on mirrored variables. Use larger batches.")


@contextlib.contextmanager
def own_draws(model: keras.Model) -> Iterator[None]:
    """Inside, layers such as Dropout draw different numbers on each replica, although Keras mirrors their seeds."""
    weights, replica = set(map(id, model.weights)), tf.distribute.get_replica_context().replica_id_in_sync_group
    seeds = [as_tf(each) for each in model.variables if id(each) not in weights and each.shape == (2,)]
    seeds = [each for each in seeds if each.dtype.is_integer and each.aggregation == tf.VariableAggregation.NONE]
    for each in seeds:
        each.assign_add(tf.cast([replica, 0], each.dtype))
    yield
    for each in seeds:  # So the copies are equal again, as a checkpoint has them.
        each.assign_sub(tf.cast([replica, 0], each.dtype))
