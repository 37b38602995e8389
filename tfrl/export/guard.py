"""Checks requests inside an export, which has no Python to do it. The argmax of NaN would be action 0, masked or not.

Only ops that ONNX and LiteRT have are used, so nothing here raises: a bad row is marked, and gets no real answer.
"""

import functools
from collections.abc import Iterable

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec import leaf_codecs
from tfrl.codec.codec import Codec
from tfrl.export.signatures import CHECKS, DEFAULT, EDGE, LOGITS, VALID, Endpoint
from tfrl.nests import Columns, Nest
from tfrl.spaces.masks import choices

SLATE = "slate"  # Its slots may stay empty, so a row that allows nothing is not refused.

_NO_CHOICE = "A row of obs has no candidates: its action_mask allows nothing."
_NOT_FINITE = "The model gives NaN or infinity for this input."
_MASKED = "The model gives an action that the action_mask forbids."


class Guard:
    """Refuses the values that the live policy would, and answers that are not finite or that break the mask.

    Args:
        codec: Describes the policy's observations, masks and actions.
        initial_state: The recurrent state at the start of an episode, without a batch axis.
    """

    def __init__(self, codec: Codec, initial_state: list[np.ndarray]) -> None:
        self._codec, self._initial_state = codec, initial_state

    def around(self, endpoints: dict[str, Endpoint]) -> dict[str, Endpoint]:
        """Gives `endpoints`, and the one for ONNX and LiteRT, each with the further outputs `VALID` and `CHECKS`."""
        named = endpoints | {EDGE: endpoints[DEFAULT]}
        return {name: functools.partial(self._serve, name, endpoint) for name, endpoint in named.items()}

    def _serve(self, name: str, endpoint: Endpoint, obs: Nest, state: list[tf.Tensor]) -> Columns:
        obs, checks = self._cleaned(obs)
        if state:
            is_finite = checks["state_in holds NaN or infinity."] = _all(map(_is_finite, state))
            state = [_filled(part, is_finite, first) for part, first in zip(state, self._initial_state, strict=True)]
        mask = self._codec.encode_mask(obs)
        if components := self._components(mask):
            checks[_NO_CHOICE] = _all(tf.reduce_any(each, 1) for each in components)
        outputs = endpoint(obs, state)
        checks |= outputs.pop(CHECKS, {})  # An endpoint may have some of its own.
        if answers := [self._is_answer(path[0], leaf) for path, leaf in nests.with_paths(outputs) if _is_float(leaf)]:
            checks[_NOT_FINITE] = _all(answers)
        if self._codec.mask is not None and "actions" in outputs and name != SLATE:
            checks[_MASKED] = _all([mask | (self._chosen(outputs["actions"]) < 0.5)])
        valid = _all([*checks.values(), tf.fill(tf.shape(nests.flatten(obs)[0])[:1], True)])
        # A bad row leaves the state as it was, so that one bad reading does not spoil the rest of an episode.
        fillers = {"actions": self._stand_ins(components, name == EDGE), "state_out": state, "action_logp": -np.inf}
        outputs = {
            key: nests.map_leaves(lambda leaf, filler: _filled(leaf, valid, filler), each, fillers.get(key, 0))
            for key, each in outputs.items()
            if key != LOGITS
        }
        if name == SLATE:
            checks.pop(_NO_CHOICE, None)
        return outputs | {VALID: valid, CHECKS: checks}

    def _cleaned(self, obs: Nest) -> tuple[Nest, dict[str, tf.Tensor]]:
        """(`obs` with a legal value in place of each bad one, so that no op fails on it; the checks, each [B])."""
        codec, cleaned, checks = self._codec, [], {}
        ids = {feature.path for feature in codec.features if feature.embedding is not None}
        for path, leaf in spaces.leaves(codec.observation_space):
            given = spaces.pick(obs, path)
            where = "" if codec.takes_missing or not path else f" in {spaces.describe('obs', path)}"
            if _is_float(given):
                values, blank = _widened(given), np.zeros(())
                is_good = _is_finite(values, codec.largest_input)
                is_good = is_good | tf.math.is_nan(values) if codec.takes_missing else is_good
                fault = f"obs holds NaN or infinity{where}, or a number that is too large."
            elif path in ids or not isinstance(leaf, gym_spaces.Box):
                values, (blank, high) = _widened(given), _bounds(leaf)
                is_good, fault = (values >= blank) & (values <= high), f"obs holds a value{where} outside {leaf}."
            else:
                cleaned.append(given)
                continue
            checks[fault] = _all([is_good])
            cleaned.append(tf.cast(tf.where(is_good, values, tf.cast(blank, values.dtype)), given.dtype))
        return spaces.pack(codec.observation_space, iter(cleaned)), checks

    def _components(self, mask: tf.Tensor | None) -> list[tf.Tensor]:
        """The parts [B, choices] of a mask that must each allow something."""
        if mask is None or self._codec.mask is None:  # A bandit's candidates have no fixed layout.
            return [] if mask is None else [mask]
        return [mask[:, each] for each in self._codec.mask.required]

    def _is_answer(self, name: str | int, values: tf.Tensor) -> tf.Tensor:
        """Whether each row of an output is finite. A model may rule out some discrete actions by minus infinity."""
        if name not in (LOGITS, "scores") or not self._codec.is_discrete:
            return _is_finite(values)
        limit = values.dtype.max
        return _all([values <= limit]) & tf.reduce_any(values >= -limit, list(range(1, values.shape.rank)))

    def _chosen(self, actions: Nest) -> tf.Tensor:
        """Discrete actions in the layout of the mask, [B, choices]: 1 where chosen, and otherwise 0."""
        leaves = [(leaf, spaces.pick(actions, path)) for path, leaf in self._codec.action_leaves if choices(leaf)]
        return tf.concat([leaf_codecs.encode_observation(*each) for each in leaves], 1)

    def _stand_ins(self, components: list[tf.Tensor], stays_legal: bool) -> Nest:
        """The actions of a bad row: the middle of a `Box`, no bits, and for a choice a number below all of its own.

        If it `stays_legal`, a choice is the first that is allowed, where there is one.
        """
        masks, leaves = iter(components), []
        for _, leaf in self._codec.action_leaves:
            if isinstance(leaf, gym_spaces.Box | gym_spaces.MultiBinary):
                leaves.append(leaf_codecs.decode_action(leaf, tf.zeros([1, int(np.prod(leaf.shape))]))[0])
                continue
            first = _bounds(leaf)[0]
            none = np.minimum(first - 1, -1)
            if not (stays_legal and components):
                leaves.append(first if stays_legal else none)
                continue
            own = [tf.cast(next(masks), tf.float32) for _ in choices(leaf)]
            found, place = (
                tf.reshape(tf.stack([find(each, 1) for each in own], 1), [-1, *first.shape])
                for find in (tf.reduce_max, tf.argmax)
            )
            leaves.append(tf.where(found > 0, place + first, none))
        return spaces.pack(self._codec.action_space, iter(leaves))


def _bounds(leaf: spaces.Leaf) -> tuple[np.ndarray, np.ndarray]:
    """The least and the greatest value of a leaf of whole numbers."""
    if isinstance(leaf, gym_spaces.Box):
        return leaf.low.astype(np.int64), leaf.high.astype(np.int64)
    low = np.asarray(getattr(leaf, "start", 0), np.int64)
    count = 2 if isinstance(leaf, gym_spaces.MultiBinary) else np.reshape(choices(leaf), low.shape)
    return low, low + count - 1


def _is_float(values: tf.Tensor) -> bool:
    return bool(values.dtype.is_floating)


def _widened(values: tf.Tensor) -> tf.Tensor:
    """`values` in a dtype that every runtime can compare and select."""
    return values if values.dtype == tf.float64 else tf.cast(values, tf.float32 if _is_float(values) else tf.int64)


def _is_finite(values: tf.Tensor, largest: float = np.inf) -> tf.Tensor:
    """`tf.math.is_finite`, and no larger than `largest`. NaN fails any comparison."""
    values = _widened(values)
    return tf.abs(values) <= min(largest, float(values.dtype.max))


def _all(conditions: Iterable[tf.Tensor]) -> tf.Tensor:
    """For each row, whether all of the `conditions` [B, ...] hold throughout."""
    rows = (tf.reduce_all(each, list(range(1, rank))) if (rank := each.shape.rank) > 1 else each for each in conditions)
    return functools.reduce(tf.logical_and, rows)


def _filled(rows: tf.Tensor, valid: tf.Tensor, filler: tf.Tensor | np.ndarray | float) -> tf.Tensor:
    """`rows` [B, ...], with `filler` in those that are not `valid` [B]."""
    valid, wide = tf.reshape(valid, [-1] + [1] * (rows.shape.rank - 1)), _widened(rows)
    return tf.cast(tf.where(valid, wide, tf.cast(filler, wide.dtype)), rows.dtype)
