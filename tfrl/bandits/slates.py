"""Slates: one arm after another, each drawn as a single choice would be from those that are left."""

from collections.abc import Callable

import tensorflow as tf

from tfrl.data.sample_batch import SampleBatch
from tfrl.graph import seeds
from tfrl.graph.chunks import size_of
from tfrl.nests import Columns, Nest
from tfrl.policy.actor import Actor
from tfrl.policy.network import Network


class Slates:
    """Tensor functions of raw observations. Each also gives the scores [B, K] of the first slot, to be checked."""

    def __init__(self, actor: Actor, network: Network) -> None:
        self._actor, self._network = actor, network

    def _choices(self, obs: Nest, explore: bool) -> tuple[Callable[[tf.Tensor], Nest], tf.Tensor, tf.Tensor]:
        """(from the arms that are left to a distribution, the arms that are allowed, the scores)."""
        network, batch = self._network, self._actor.codec.encode_step(obs, [])
        is_afresh = explore and network.model.reads_mask
        first, mask = network.forward(batch, explore and not is_afresh)[0], batch.get("action_mask")

        def among(left: tf.Tensor) -> Nest:
            left |= ~tf.reduce_any(left, 1, keepdims=True)  # What a row with none left draws is thrown away.
            if is_afresh:
                return network.forward(SampleBatch(batch, action_mask=left), True)[0]
            return type(first).bind(left).from_logits(first.inputs)

        return among, tf.ones_like(first.inputs, tf.bool) if mask is None else mask, first.inputs

    def draw(self, obs: Nest, slots: int, explore: bool) -> tuple[Columns, tf.Tensor]:
        """`actions`, and as `action_prob` each one's probability given those before it: [B, slots]."""
        actor: Nest = self._actor
        among, allowed, scores = self._choices(obs, explore)
        seed = seeds.advance(actor.stream) if explore else None

        def fill(slot: tf.Tensor, left: tf.Tensor, arms: tf.TensorArray, probs: tf.TensorArray) -> tuple[Nest, ...]:
            dist, has_choice = among(left), tf.reduce_any(left, 1)
            if explore:
                arm, logp, _ = actor.exploration.explore(dist, [], seeds.fold(seed, 200) + tf.stack([slot, 0]))
            else:
                arm, logp = dist.mode(), tf.constant(0.0, tf.float64)
            arm, prob = tf.where(has_choice, arm, -1), tf.where(has_choice, tf.exp(logp), 0.0)
            left &= tf.not_equal(tf.range(size_of(left, 1)), arm[:, None])
            return slot + 1, tf.ensure_shape(left, allowed.shape), arms.write(slot, arm), probs.write(slot, prob)

        start = (0, allowed, tf.TensorArray(tf.int32, slots), tf.TensorArray(tf.float64, slots))
        found = tf.while_loop(
            lambda slot, *_: slot < slots, fill, start, parallel_iterations=1, maximum_iterations=slots
        )
        arms, probs = (tf.ensure_shape(tf.transpose(each.stack()), [None, slots]) for each in found[2:])
        actions = actor.codec.decode_actions(arms)[0]
        actions = actions if not actions.dtype.is_unsigned else tf.cast(actions, tf.int64)
        return {
            "actions": tf.where(arms < 0, tf.cast(actor.codec.no_arm, actions.dtype), actions),
            "action_prob": probs,
        }, scores

    def probabilities(self, obs: Nest, before: tf.Tensor, explore: bool) -> tuple[tf.Tensor, tf.Tensor]:
        """[B, K], for the slot after the zero-based arms `before` [B, j]. All are 0 if no arm is left."""
        exploration: Nest = self._actor.exploration
        among, left, scores = self._choices(obs, explore)
        count = size_of(left, 1)
        left &= ~tf.reduce_any(tf.equal(tf.cast(before, tf.int32)[:, :, None], tf.range(count)), 1)
        dist = among(left)
        probs = exploration.probabilities(dist) if explore else tf.one_hot(dist.mode(), count, dtype=tf.float64)
        return tf.where(left, probs, 0.0), scores
