"""Mixins for `build_tf_policy`. `config_defaults` lists the fields that a mixin reads."""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import keras
import numpy as np
import tensorflow as tf

from tfrl.config import Option
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.export.signatures import Endpoint
from tfrl.graph.variables import as_tf
from tfrl.models.target_network import with_own_weights
from tfrl.nests import Nest
from tfrl.policy.policy import ConfigT
from tfrl.policy.reports import SKIPPED, Stats

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy as Mixin
else:

    class Mixin:
        """To a type checker, a `Policy[ConfigT]`. Were it one, a base listed after it could override nothing."""

        def __class_getitem__(cls, config_class):
            return cls


class ScheduledValues(Mixin[ConfigT]):
    """A mixin that keeps the present value of each `tfrl.Schedule` setting in a variable, for a loss to read.

    Learning rates are not among them, since `policy.adam` follows those.

    Attributes:
        scheduled: The variables by the settings' names, as in `policy.scheduled["entropy_coeff"]`.
    """

    def setup(self) -> None:
        """Makes the variables. The policy calls it as it is built."""
        self.scheduled = {
            name: self.add_schedule(f"scheduled/{name}", self.config[name])
            for name, option in self.config.options.items()
            if option.is_schedule and name.rpartition("_")[2] != "lr" and self.config[name] is not None
        }


class AdaptiveKL(Mixin[ConfigT]):
    """A mixin that adapts the weight of a KL penalty, so that the policy changes at a steady rate.

    The loss must report the statistic "kl", and add `policy.kl_coeff` times that. After each run of updates the weight
    doubles or halves if the mean KL is off `kl_target` by more than a factor of 1.5 (Schulman et al. 2017,
    arXiv:1707.06347, section 4). The mixin adds the settings `kl_coeff` and `kl_target`. A weight of 0 stays 0.

    Attributes:
        kl_coeff: The present weight, as a variable.
    """

    config_defaults = {
        "kl_coeff": Option(0.2, "The first weight of the KL penalty.", float, low=0),
        "kl_target": Option(0.01, "The KL that the penalty's weight adapts to keep.", float, above=0),
    }

    def setup(self) -> None:
        """Makes `kl_coeff`. The policy calls it as it is built."""
        self.kl_coeff = self.add_variable("kl_coeff", float(self.config["kl_coeff"]), "learner")

    def after_updates(self, stats: Stats) -> Stats:
        """Adapts `kl_coeff`, and reports it.

        Args:
            stats: The means of the updates' statistics, with "kl".
        """
        more = super().after_updates(stats)
        if not self.config["kl_coeff"]:
            return more
        if "kl" not in stats:
            raise ConfigError('AdaptiveKL needs the loss to report "kl": return tfrl.Loss(value, {"kl": ...}).')
        ratio = stats["kl"] / self.config["kl_target"]
        factor = tf.where(ratio > 1.5, 2.0, tf.where(ratio < 1 / 1.5, 0.5, 1.0))
        # Bounded, so that it can neither round to 0 for good nor overflow.
        return more | {"kl_coeff": self.kl_coeff.assign(tf.clip_by_value(self.kl_coeff * factor, 1e-8, 1e8))}


class TargetNetwork(Mixin[ConfigT]):
    """A mixin that adds a target network: a copy of the model that trails it, and so gives a loss steady targets.

    The copy moves a share `tau` of the way whenever `target_network_update_freq` more steps have been counted. If that
    is 0, it moves after each update in which every objective took a step. The mixin adds both settings.

    `make_model` runs a second time to make the copy. A layer that was made outside that hook is shared if it is frozen,
    and otherwise the target keeps a copy of its weights.

    Attributes:
        target_model: The copy.

    Example:
        ```python
        def loss_fn(policy, model, dist_class, batch):
            best = tf.reduce_max(policy.target_model(batch["new_obs"]), -1)
            targets = tfrl.losses.td_targets(batch, best, policy.config.gamma)
            values = tfrl.losses.value_of(model(batch["obs"], training=True), batch["actions"])
            return tf.reduce_mean(tf.square(values - targets))

        QPolicy = tfrl.build_tf_policy("QPolicy", loss_fn=loss_fn, mixins=[tfrl.TargetNetwork])
        ```
    """

    config_defaults = {
        "tau": Option(0.005, "Share of the way that the target moves.", float, above=0, high=1),
        "target_network_update_freq": Option(0, "Steps between the target's moves. 0: each update.", int, low=0),
    }

    def setup(self) -> None:
        """Makes `target_model`. The policy calls it as it is built."""
        second = self.parts.network.built(self.parts.make_model())
        if second is self.model:
            raise ConfigError("make_model must make a new model on each call: the second is the target network.")
        self.target_model: keras.Model = with_own_weights(self.model, second)
        self._target_layers = second  # So that their own state is saved, also from behind a proxy.
        self.parts.variables.add_all("target", self.target_model.variables, "learner")
        self._target_moved_at = self.add_variable("target_moved_at", 0, "learner")
        self.update_target(1.0)

    def update_target(self, tau: float | None = None) -> None:
        """Moves the target network now. It works in a trace and outside one.

        Args:
            tau: The share of the way to move, where 1 copies the model. By default the config's.
        """
        tau = self.config["tau"] if tau is None else tau
        for target, source in zip(self.target_model.weights, self.model.weights, strict=True):
            target, source = as_tf(target), as_tf(source)
            if target is not source:  # A frozen backbone may be in both.
                target.assign(source if tau == 1 or not source.dtype.is_floating else target + tau * (source - target))

    def update(self, batch: SampleBatch) -> Stats:
        """Makes the usual update, and then moves the target if that is due.

        Args:
            batch: One encoded minibatch.
        """
        stats = super().update(batch)
        return stats | self._trail_update(stats.get(SKIPPED, 0.0))

    def after_updates(self, stats: Stats) -> Stats:
        """Moves the target if enough steps have been counted since it last moved.

        Args:
            stats: The means of the updates' statistics.
        """
        return super().after_updates(stats) | self._trail_run()

    def _after_given_gradients(self) -> None:
        super()._after_given_gradients()
        self._trail_update(0.0)
        self._trail_run()

    def _trail_update(self, skipped: tf.Tensor | float) -> Stats:
        parts = self.parts
        if self.config["target_network_update_freq"]:  # An update that is a step is counted just after this.
            return self._trail_clock(self.timestep + 1) if parts.clock.counts_updates else {}
        period = math.lcm(*(descent.period for descent in parts.learner.descents))
        tf.cond((parts.learner.num_updates % period == 0) & tf.equal(skipped, 0.0), self.update_target, lambda: None)
        return {}

    def _trail_run(self) -> Stats:
        is_by_steps = self.config["target_network_update_freq"] and not self.parts.clock.counts_updates
        return self._trail_clock(self.timestep) if is_by_steps else {}

    def _trail_clock(self, now: tf.Tensor) -> Stats:
        every = self.config["target_network_update_freq"]
        due = now // every > self._target_moved_at // every
        self._target_moved_at.assign(tf.where(due, now, self._target_moved_at))
        tf.cond(due, self.update_target, lambda: None)
        return {"num_target_updates": tf.cast(due, tf.float32)}


class Scores(Mixin[ConfigT]):
    """A mixin that adds `policy.scores` and the export's `scores`, for a model that gives each action's value."""

    def scores(self, obs: Nest, state_batches: Sequence[Nest] | None = None) -> np.ndarray:
        """Gives each action's value `[B, K]`, in the environment's rewards. Masks do not change it.

        Args:
            obs: Observations `[B, ...]`, as the environment gives them.
            state_batches: A recurrent model's state before each. None is the start of an episode.
        """
        parts = self.parts
        return parts.compiler.run("scores", self._scores, *parts.actor.checked(obs, state_batches), free_axes=1)

    def _scores(self, obs: Nest, state: list[tf.Tensor]) -> tf.Tensor:
        values = self.parts.actor.distribution(obs, state, explore=False).inputs
        # Where rewards are only divided, a hook may multiply by `reward_scale` itself, as CQL's does.
        is_left = self.codec.is_legacy or not (self._hooks.action_distribution_fn is None or self.codec.centers_rewards)
        return values if is_left else self.codec.decode_values(values)

    def _endpoints(self) -> dict[str, Endpoint]:
        return super()._endpoints() | {"scores": lambda obs, state: {"scores": self._scores(obs, state)}}
