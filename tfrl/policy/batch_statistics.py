"""`BatchStatistics`: what a policy's normalisers take from the batches that it learns from."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.nests import Columns
from tfrl.policy.clock import Clock


class BatchStatistics:
    """A policy that has never been shown experience has only its batches to measure. Its methods are tensor functions.

    Args:
        codec: Holds the normalisers.
        clock: Tells whether anybody drives the policy.
        replays: Whether rows are learned from long after they were sampled.
        relabels: Whether drawn rows get other rewards than the sampled ones, as with hindsight. Those count too.
    """

    def __init__(self, codec: Codec, clock: Clock, replays: bool, relabels: bool) -> None:
        self._codec, self._clock, self._replays, self._relabels = codec, clock, replays, relabels

    @property
    def is_alone(self) -> bool:
        """Whether batches may be the only source. `codec.has_experience` has the last word, inside the trace."""
        return self._clock.counts_updates and self._codec.has_experience is not None

    @property
    def is_active(self) -> bool:
        return self.is_alone or (self._relabels and self._codec.centers_rewards)

    def count(self, rows: Columns) -> tuple[()]:
        """For rows that have been learned from already."""
        with self.counting(rows):
            return ()

    @contextlib.contextmanager
    def counting(self, rows: Columns) -> Iterator[None]:
        """For a block that learns from `rows`. On-policy rows are learned under the statistics that they were sampled
        with, since their recorded probabilities would not hold under others.
        """
        is_on_policy = "action_logp" in rows and not self._replays
        self._if_alone(lambda: self._count(rows, commit=not is_on_policy))
        if self._relabels and self._codec.centers_rewards:
            self._count_rewards(_as_trajectory(rows))
        yield
        if is_on_policy and (observations := self._codec.obs_normalizer) is not None:
            self._if_alone(observations.commit)

    @contextlib.contextmanager
    def trying(self, rows: Columns) -> Iterator[None]:
        """`counting`, undone after the block."""
        before = [(each, each.read_value()) for each in self._codec.statistics if self.is_active]
        with self.counting(rows):
            yield
        for variable, value in before:
            variable.assign(value)

    def _if_alone(self, function: Callable[[], None]) -> None:
        if self.is_alone:
            tf.cond(self._codec.has_experience, lambda: None, function)

    def _count(self, rows: Columns, commit: bool) -> None:
        trajectory, observations = _as_trajectory(rows), self._codec.obs_normalizer
        if observations is not None and set(observations.columns) <= trajectory.keys():
            observations.observe(trajectory)
            if commit:
                observations.commit()
        if not (self._relabels and self._codec.centers_rewards):
            self._count_rewards(trajectory)

    def _count_rewards(self, trajectory: Columns) -> None:
        if self._codec.reward_normalizer is not None and "rewards" in trajectory:
            self._codec.reward_normalizer.observe(trajectory, tf.zeros([1]))


def _as_trajectory(rows: Columns) -> Columns:
    """Rows [B, ...], or sequences [B, T, ...], as one environment's steps [T, 1, ...], with every flag."""
    lead = rows["loss_mask"].shape.rank if "loss_mask" in rows else 1
    names = rows.keys() & {"obs", "global_state", "rewards", "discounts", "terminateds", "truncateds", "loss_mask"}
    steps = nests.map_leaves(lambda leaf: tf.reshape(leaf, [-1, 1, *leaf.shape[lead:]]), {n: rows[n] for n in names})
    is_real = tf.ones(tf.shape(nests.flatten(steps)[0])[:2], tf.bool) if steps else tf.ones([0, 1], tf.bool)
    return {"loss_mask": is_real, "terminateds": ~is_real, "truncateds": ~is_real} | steps
