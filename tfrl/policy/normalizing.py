"""Which normalisers a policy gets, and what they take from its batches if nothing else feeds them."""

import contextlib
from collections.abc import Callable, Iterator

import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.codec.constraints import Constraints
from tfrl.codec.features import Feature
from tfrl.codec.normalizers import ObservationNormalizer, RewardCentering, RewardNormalizer
from tfrl.codec.pid_rule import Pace
from tfrl.config.base import Config
from tfrl.data.sample_batch import GLOBAL_STATES
from tfrl.errors import warn_idle
from tfrl.graph.variables import Variables
from tfrl.marker import is_marked, unmark
from tfrl.nests import Columns
from tfrl.policy.clock import Clock
from tfrl.policy.hooks import Hooks
from tfrl.replay.goals import ACHIEVED, DESIRED


def add_normalizers(codec: Codec, config: Config, model: object, hooks: Hooks, variables: Variables) -> None:
    """Gives `codec` its normalisers and constraints, and registers their statistics in `variables`."""
    codec.is_legacy = bool(config.get("legacy_normalizers"))

    def add(name: str, value: object, scope: str) -> tf.Variable:
        codec.statistics.append(variables.add(name, value, scope))
        return codec.statistics[-1]

    def for_observations(of: Codec, column: str) -> ObservationNormalizer:
        def is_wanted(feature: Feature) -> bool:
            return feature.is_normalizable and not (wanted == "auto" and feature.is_scaled_image)

        return ObservationNormalizer(of.features, is_wanted, add, column, codec.is_legacy)

    wanted = config.get("normalize_observations")
    if wanted is True or (wanted and is_marked(model)):
        normalizer = for_observations(codec, "obs")
        if config.get("hindsight"):  # Real goals may hardly vary, and relabelled ones do.
            normalizer.pool(ACHIEVED, DESIRED)
        if (state := codec.state_codec) is not None:
            state.obs_normalizer = for_observations(state, GLOBAL_STATES["obs"])
            normalizer.followers.append(state.obs_normalizer)
        if wanted is True and not normalizer.moments:
            warn_idle("normalize_observations", "it applies to Box observations, and bytes of images are only scaled")
        codec.obs_normalizer = normalizer if codec.statistics else None
    elif is_marked(model):
        unmark(model)

    rewards = config.get("normalize_rewards")
    if rewards == "auto" and hooks.takes_centered_rewards:
        codec.reward_normalizer = RewardCentering(config.gamma, add)
    elif rewards is True or (rewards and config.always_scales_rewards):
        codec.reward_normalizer = RewardNormalizer(config.gamma, add, codec.is_legacy)
    if codec.statistics and not codec.is_legacy:
        codec.has_experience = variables.add("has_experience", False, "learner")
    if limits := config.get("constraints"):
        pace = Pace(float(config.updates_per_step), config.get("learning_starts", 0), config.replays)
        codec.constraints = Constraints(limits, codec.reward_normalizer, config.gamma, pace, variables.add)


class BatchStatistics:
    """A policy that has never been shown experience has only its batches to measure. It does so in the trace.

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
        return not self._clock.is_owned and self._codec.has_experience is not None

    @property
    def is_active(self) -> bool:
        return self.is_alone or (self._relabels and self._codec.centers_rewards)

    @property
    def are_blank(self) -> bool:
        """Whether a policy that is alone standardises observations, and has yet to see any."""
        normalizer = self._codec.obs_normalizer if self.is_alone and not self._codec.has_experience else None
        return normalizer is not None and any(not each.count.numpy() for each in normalizer.moments.values())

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
