"""The arithmetic that losses share, as pure tensor functions."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import gymnasium
import keras
import tensorflow as tf

from tfrl import spaces
from tfrl.data.returns import advantages, masked_mean, masked_variance, standardized, td_targets, vtrace
from tfrl.nests import Nest
from tfrl.spaces import masks

__all__ = [
    "advantages",
    "categorical_loss",
    "critic_errors",
    "huber",
    "informative",
    "masked_mean",
    "masked_variance",
    "reward_offset",
    "reward_scale",
    "shrinkage",
    "standardized",
    "td_targets",
    "value_of",
    "value_range",
    "vtrace",
]

_SILENT = 1e-5  # A centred reward below this is rounding.


def huber(errors: tf.Tensor, threshold: float | None) -> tf.Tensor:
    """Gives each error's Huber loss: half its square, which goes on as a straight line when it is large (Huber 1964).

    Args:
        errors: Errors of any shape.
        threshold: The size at which the loss turns straight. None: it never does.
    """
    size = tf.abs(errors)
    inner = size if threshold is None else tf.minimum(size, threshold)
    return inner * (size - 0.5 * inner)


def value_of(q_values: tf.Tensor, actions: Nest, action_space: gymnasium.Space | None = None) -> tf.Tensor:
    """Picks the values `[...]` of discrete actions from those of all choices.

    An action of several parts has a head for each, side by side, and is worth their mean. So the best action is the
    best choice of each head (Seyde et al. 2023, arXiv:2210.12566).

    Args:
        q_values: The value of each choice, `[..., K]`.
        actions: Encoded actions, as in `batch["actions"]`.
        action_space: The policy's. By default the actions are one `Discrete`.
    """
    marks: list[tf.Tensor] = []
    space = gymnasium.spaces.Discrete(q_values.shape[-1]) if action_space is None else action_space
    for path, leaf in spaces.leaves(space):
        chosen, sizes = spaces.pick(actions, path), masks.choices(leaf)
        parts = [chosen] if isinstance(leaf, gymnasium.spaces.Discrete) else tf.unstack(chosen, len(sizes), axis=-1)
        marks += map(tf.one_hot, parts, sizes)
    weights = marks[0] if len(marks) == 1 else tf.concat(marks, -1) / len(marks)
    return tf.reduce_sum(tf.cast(q_values, tf.float32) * weights, -1)


class _Scaler(Protocol):
    def is_flat(self) -> tf.Tensor: ...


class _Codec(Protocol):
    @property
    def reward_normalizer(self) -> _Scaler | None: ...

    def reward_scale(self) -> tf.Tensor: ...

    def reward_offset(self) -> tf.Tensor: ...

    def value_range(self) -> tf.Tensor: ...


class _Policy(Protocol):
    @property
    def codec(self) -> _Codec: ...


def reward_scale(policy: _Policy) -> tf.Tensor:
    """Gives what `normalize_rewards` divides a policy's rewards by, and so its values. It is 1 if that is off.

    Args:
        policy: The policy that a hook gets.
    """
    return policy.codec.reward_scale()


def reward_offset(policy: _Policy) -> tf.Tensor:
    """Gives what centring takes from a policy's values. It is 0 if that is off.

    A loss's value `v` is worth `v * reward_scale(policy) + reward_offset(policy)` in the environment's rewards.

    Args:
        policy: The policy that a hook gets.
    """
    return policy.codec.reward_offset()


def value_range(policy: _Policy) -> tf.Tensor:
    """How far from 0 a policy's values may lie, in its loss's units, judging by the rewards that it has seen.

    A critic whose outputs are bounded, as a categorical one's are, needs this. It follows the rewards as they change.

    Args:
        policy: One that normalises its rewards.
    """
    return policy.codec.value_range()


def informative(advantages: tf.Tensor, fragment: Mapping[str, tf.Tensor], policy: _Policy) -> tf.Tensor:
    """Gives a fragment's advantages, or zeros for as long as all rewards have been alike.

    Until centring meets a reward that stands out, advantages are only the errors of a new critic. A policy that
    followed those would stop exploring before it had found a rare reward.

    Args:
        advantages: The fragment's advantages, `[T, N]`.
        fragment: The batch that `postprocess_fn` gets. An exploration bonus in it counts as a reward.
        policy: The policy that the hook gets.
    """
    normalizer = policy.codec.reward_normalizer
    if normalizer is None:
        return advantages
    is_silent = tf.reduce_all((tf.abs(fragment["rewards"]) < _SILENT) | ~fragment["loss_mask"])
    return tf.where(normalizer.is_flat() & is_silent, tf.zeros_like(advantages), advantages)


def critic_errors(
    q_values: tf.Tensor, targets: tf.Tensor, batch: Mapping[str, tf.Tensor]
) -> tuple[tf.Tensor, dict[str, tf.Tensor], tf.Tensor]:
    """Gives the arguments of a `tfrl.Loss` that fits critics to one target (Fujimoto et al. 2018, arXiv:1802.09477).

    Sequences have a further axis, and their padding does not count.

    Args:
        q_values: Each critic's values, `[critics, B]`.
        targets: What they should be, `[B]`.
        batch: The rows that these are of. Its `weights` apply, if it has any.

    Returns:
        The sum of each critic's mean squared error.
        The statistics `q_mean` and `td_error_mean`.
        Each row's mean absolute error, `[B]`.
    """
    q_values = tf.cast(tf.convert_to_tensor(q_values), tf.float32)
    errors = q_values - targets
    squares, sizes = batch.get("weights", 1.0) * tf.square(errors), tf.reduce_mean(tf.abs(errors), 0)
    if "loss_mask" in batch:
        loss, q_values = masked_mean(tf.reduce_sum(squares, 0), batch), tf.reduce_mean(q_values, 0)
    else:
        loss = tf.reduce_sum(tf.reduce_mean(squares, 1))
    return loss, {"q_mean": masked_mean(q_values, batch), "td_error_mean": masked_mean(sizes, batch)}, sizes


def categorical_loss(logits: tf.Tensor, returns: tf.Tensor, odds: tf.Tensor, low: float, high: float) -> tf.Tensor:
    """The cross-entropy [..., B] of a categorical critic (Bellemare et al. 2017, arXiv:1707.06887).

    Each of the target's returns is clipped to the atoms' range, and its probability is split between the two atoms
    beside it, so that their mean is that return. No gradient reaches the target.

    Args:
        logits: [..., B, atoms], of atoms that are evenly spaced. Several critics may share one target.
        returns: [B, K], the values that the target can take, such as `td_targets` of the atoms.
        odds: [B, K], the probability of each.
        low: The first atom.
        high: The last atom.
    """
    last = logits.shape[-1] - 1
    places = tf.stop_gradient((tf.clip_by_value(returns, low, high) - low) * (last / (high - low)))
    below = tf.minimum(tf.floor(places), last - 1)
    rows, share = tf.shape(odds)[0], places - below
    slots = tf.cast(below, tf.int32) + tf.range(rows)[:, None] * (last + 1)
    parts, slots = tf.stack([odds * (1 - share), odds * share]), tf.stack([slots, slots + 1])
    target = tf.reshape(tf.math.unsorted_segment_sum(parts, slots, rows * (last + 1)), [rows, last + 1])
    return -tf.reduce_sum(tf.stop_gradient(target) * tf.nn.log_softmax(tf.cast(logits, tf.float32)), -1)


def shrinkage(
    variables: Sequence[keras.Variable], q_values: tf.Tensor, targets: tf.Tensor, batch: Mapping[str, tf.Tensor]
) -> tf.Tensor:
    """Weight decay for critics, which keeps them smooth where targets are mostly luck, and fades where they are exact.

    Under a Gaussian prior on weights, the right decay grows with the variance of the noise (MacKay 1992), and the mean
    squared error measures that. A critic that is still catching up has large errors too, but explains nearly all of its
    targets' variance. So the sum of squared weights is multiplied by that error, and by the share that is unexplained.

    Args:
        variables: The critics'. Biases and other vectors go free.
        q_values: [critics, B]. No gradient passes through them.
        targets: [B].
        batch: The rows that these are of.
    """
    errors = tf.cast(tf.convert_to_tensor(q_values), tf.float32) - targets
    noise = masked_mean(tf.reduce_mean(tf.square(errors), 0), batch)
    unexplained = tf.math.divide_no_nan(noise, tf.maximum(masked_variance(targets, batch), noise))
    squares = [tf.reduce_sum(tf.square(tf.cast(each, tf.float32))) for each in variables if len(each.shape) > 1]
    return tf.stop_gradient(noise * unexplained) * sum(squares)
