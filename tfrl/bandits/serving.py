"""A bandit's signatures. An export has no Python to check its requests, and the argmax of NaN would be arm 0."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.candidates import ITEM_KEY
from tfrl.bandits.codec import BanditCodec, CandidateCodec
from tfrl.export.signatures import BY_ROW, Endpoint
from tfrl.nests import Columns, Nest
from tfrl.spaces import MASK_KEY

SLATE = "slate"


class Guard:
    """Finds the rows that have no answer. `scores` gives [B, K] for raw observations."""

    def __init__(self, codec: BanditCodec, scores: Callable[[Nest, list[tf.Tensor]], tf.Tensor]) -> None:
        self._codec, self._scores = codec, scores
        self._no_answer = {"actions": codec.no_arm, "action_logp": -np.inf}

    def around(self, endpoints: dict[str, Endpoint]) -> dict[str, Endpoint]:
        """Each endpoint twice: refusing a request with such a row, and answering its other rows."""
        refusing = {name: self._refusing(endpoint, name != SLATE) for name, endpoint in endpoints.items()}
        return refusing | {name + BY_ROW: self._by_row(endpoint) for name, endpoint in endpoints.items()}

    def _refusing(self, endpoint: Endpoint, needs_choice: bool) -> Endpoint:
        def serve(obs: Nest, state: list[tf.Tensor]) -> Columns:
            obs = self._with_matching_mask(obs)
            is_finite, has_choice = self._judge(obs, state)
            conditions = {"obs holds NaN or infinity.": is_finite}
            conditions |= {"A row of obs has no candidates.": has_choice} if needs_choice else {}
            return endpoint(_provided(conditions, obs), state)

        return serve

    def _by_row(self, endpoint: Endpoint) -> Endpoint:
        def serve(obs: Nest, state: list[tf.Tensor]) -> Columns:
            obs = self._with_matching_mask(obs)
            valid = tf.logical_and(*self._judge(obs, state))
            # Ones are finite as features, and allow every arm as a mask, so no op of the endpoint meets a bad row.
            outputs = endpoint(nests.map_leaves(lambda leaf: _filled(leaf, valid, 1), obs), state)
            answers = {name: _filled(each, valid, self._no_answer.get(name, 0)) for name, each in outputs.items()}
            return answers | {"valid": valid}

        return serve

    def _judge(self, obs: Nest, state: list[tf.Tensor]) -> tuple[tf.Tensor, tf.Tensor]:
        """For each row: (whether its scores are finite, whether it has an arm to choose)."""
        scores, mask = self._scores(obs, state), self._codec.encode_mask(obs)
        has_choice = tf.shape(scores)[1] > 0 if mask is None else tf.reduce_any(mask, 1)
        # A user's model may turn NaN into a number, so what it is given is looked at too.
        parts = [tf.math.is_finite(each) for each in (scores, *nests.flatten(self._codec.encode_obs(obs)))]
        return tf.reduce_all([tf.reduce_all(each, list(range(1, each.shape.rank))) for each in parts], 0), has_choice

    def _with_matching_mask(self, obs: Nest) -> Nest:
        """The number of items is free, so the signature's shapes do not tie the mask's width to it."""
        if not (isinstance(self._codec, CandidateCodec) and MASK_KEY in obs):
            return obs
        matches = tf.equal(tf.shape(obs[ITEM_KEY])[1], tf.shape(obs[MASK_KEY])[1])
        return _provided({f"obs_{MASK_KEY} needs one entry for each item of obs_{ITEM_KEY}.": matches}, obs)


def _provided(conditions: dict[str, tf.Tensor], obs: Nest) -> Nest:
    """`obs`, which fails when run with the text of a condition that is false anywhere."""
    checks = [tf.raw_ops.Assert(condition=tf.reduce_all(holds), data=[text]) for text, holds in conditions.items()]
    with tf.control_dependencies(checks):
        return nests.map_leaves(tf.identity, obs)


def _filled(rows: tf.Tensor, valid: tf.Tensor, filler: float) -> tf.Tensor:
    valid = tf.reshape(valid, [-1] + [1] * (rows.shape.rank - 1))
    return tf.where(valid, rows, tf.cast(filler, rows.dtype))
