"""What a bandit needs to answer requests: compiled calls and slates."""

from collections.abc import Callable, Hashable
from typing import cast

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.encoding import ITEM_KEY, BanditCodec, CandidateCodec, take_rows
from tfrl.bandits.exploration import ArmExploration
from tfrl.bandits.linear import ArmDistribution
from tfrl.bandits.thompson import NODES
from tfrl.data.sample_batch import SampleBatch
from tfrl.export.signatures import CHECKS, Endpoint
from tfrl.graph import seeds
from tfrl.graph.compilation import BUDGET, Compiled, Compiler, size_of
from tfrl.nests import Columns, Nest
from tfrl.policy.parts import Parts

_STATIC_BATCH_SIZES = {1, 256, 512, 1024, 2048}

SCORES = "action_dist_inputs"  # The column [B, K] that every answer has, so that overflow can be refused.


class CompiledCalls:
    """Traces a bandit's tensor functions, and runs them from arrays to arrays.

    Common batch sizes get traces with static shapes, which are free of loops and can go to XLA. All other sizes, and
    all numbers of candidates, share one trace. Those of a bandit that has grown serve all arms that it has room for.
    """

    def __init__(self, parts: Parts, codec: BanditCodec) -> None:
        self._parts, self._codec = parts, codec
        self._graph = Compiler("graph", parts.device)  # For what XLA does badly.
        self._functions: dict[Hashable, Compiled] = {}  # The traces with dynamic shapes.

    def clear(self) -> None:
        """Forgets all traces, the policy's too, after its model or its masks have changed."""
        for traces in (self._parts.compiler, self._graph, self._functions):
            traces.clear()

    def answer(self, key: Hashable, function: Callable[..., Columns], columns: Columns) -> Columns:
        """`function(**columns)`, on as many rows at a time as the codec allows."""
        step = self._codec.rows_at_once
        if step is None or (count := len(nests.flatten(columns)[0])) <= step:
            return self.run(key, lambda columns: function(**columns), columns)
        chunks = [self.answer(key, function, take_rows(columns, slice(at, at + step))) for at in range(0, count, step)]
        return nests.map_leaves(lambda *leaves: np.concatenate(leaves), *chunks)

    def run(self, key: Hashable, function: Callable[[Columns], Nest], columns: Columns, learns: bool = False) -> Nest:
        """`function(columns)`, traced once for each `key`. One that `learns` has shapes that depend on the data."""
        compiler, flat, key = self._parts.compiler, nests.flatten(columns), (key, *columns)
        rows = len(flat[0])
        if compiler.is_eager:
            return compiler.run(key, function, columns)
        is_static = rows in _STATIC_BATCH_SIZES or (compiler.mode == "xla" and not learns)
        if is_static and not (isinstance(self._codec, CandidateCodec) or self._codec.arm_set.has_room):
            # Beyond the budget, scoring goes in chunks, which XLA is slow to compile.
            row_cost = int(self._codec.action_space.n) * max(self._parts.network.model.ridge.size, NODES)
            may_use_xla = not learns and (rows <= max(BUDGET // row_cost, 1) or compiler.mode != "auto")
            return (compiler if may_use_xla else self._graph).run(key, function, columns)
        # One row has an update of its own, which needs no factorisation.
        lead, layouts = 1 if rows == 1 and learns and self._codec.arm_set.has_room else None, []
        for (name, *path), leaf in nests.with_paths(columns):
            free = self._codec.free_axes(tuple(path)) if name == "obs" else 2 if name == "before" else 1
            layouts.append(((lead, *[None] * (free - 1), *leaf.shape[free:]), leaf.dtype))
        if (key := (key, *layouts)) not in self._functions:
            specs = [tf.TensorSpec(*each) for each in layouts]
            with self._codec.arm_set.for_any_count():
                self._functions[key] = self._graph.compile(
                    lambda *leaves: function(nests.unflatten_as(columns, list(leaves))), specs
                )
        return self._functions[key].call(flat)


def within_floor(endpoint: Endpoint, codec: CandidateCodec, floor: float) -> Endpoint:
    """An export's `endpoint`, which then refuses a row with too many candidates for each to get the `floor`."""
    most = int(1 / floor + 1e-9)

    def serve(obs: Nest, state: list[tf.Tensor]) -> Columns:
        mask = codec.encode_mask(obs)
        offered = tf.ones(tf.shape(obs[ITEM_KEY])[:2]) if mask is None else tf.cast(mask, tf.float32)
        fault = f"probability_floor is {floor}, which allows {most} candidates, but a row of obs has more."
        return endpoint(obs, state) | {CHECKS: {fault: tf.reduce_sum(offered, 1) <= most}}

    return serve


def _slot_distributions(
    parts: Parts, obs: Nest, explore: bool
) -> tuple[Callable[[tf.Tensor], ArmDistribution], tf.Tensor, tf.Tensor]:
    """Returns a function from the arms that are left to a distribution, the allowed arms, and the scores [B, K]."""
    network, batch = parts.network, parts.codec.encode_step(obs, [])
    depends_on_mask = explore and network.model.reads_mask
    first, mask = network.forward(batch, explore and not depends_on_mask)[0], batch.get("action_mask")

    def among(left: tf.Tensor) -> ArmDistribution:
        left |= ~tf.reduce_any(left, 1, keepdims=True)  # What a row with none left draws is thrown away.
        if depends_on_mask:
            return cast(ArmDistribution, network.forward(SampleBatch(batch, action_mask=left), True)[0])
        return cast(ArmDistribution, type(first).bind(left).from_logits(first.inputs))

    return among, tf.ones_like(first.inputs, tf.bool) if mask is None else mask, first.inputs


def draw_slates(parts: Parts, obs: Nest, slots: int, explore: bool) -> Columns:
    """Draws one arm after another, each as a single choice among those that are left. A tensor function.

    Gives `actions` and `action_prob`, each slot's probability given those before it, both [B, slots].
    """
    among, allowed, scores = _slot_distributions(parts, obs, explore)
    seed = seeds.advance(parts.actor.stream) if explore else None

    def fill(slot: tf.Tensor, left: tf.Tensor, arms: tf.TensorArray, probs: tf.TensorArray) -> tuple[Nest, ...]:
        dist, has_choice = among(left), tf.reduce_any(left, 1)
        if explore:
            arm, logp, _ = parts.actor.exploration.explore(dist, [], seeds.fold(seed, 200) + tf.stack([slot, 0]))
        else:
            arm, logp = dist.mode(), tf.constant(0.0, tf.float64)
        arm, prob = tf.where(has_choice, arm, -1), tf.where(has_choice, tf.exp(logp), 0.0)
        left &= tf.not_equal(tf.range(size_of(left, 1)), arm[:, None])
        return slot + 1, tf.ensure_shape(left, allowed.shape), arms.write(slot, arm), probs.write(slot, prob)

    start = (0, allowed, tf.TensorArray(tf.int32, slots), tf.TensorArray(tf.float64, slots))
    found = tf.while_loop(lambda slot, *_: slot < slots, fill, start, parallel_iterations=1, maximum_iterations=slots)
    arms, probs = (tf.ensure_shape(tf.transpose(each.stack()), [None, slots]) for each in found[2:])
    actions = parts.codec.decode_actions(arms)[0]
    actions = actions if not actions.dtype.is_unsigned else tf.cast(actions, tf.int64)
    no_arm = tf.cast(cast(BanditCodec, parts.codec).no_arm, actions.dtype)
    return {"actions": tf.where(arms < 0, no_arm, actions), "action_prob": probs, SCORES: scores}


def next_slot_probabilities(parts: Parts, obs: Nest, before: tf.Tensor, explore: bool) -> Columns:
    """Gives `probs` [B, K] for the slot after the zero-based arms `before` [B, j]. All are 0 if no arm is left."""
    among, left, scores = _slot_distributions(parts, obs, explore)
    count = size_of(left, 1)
    left &= ~tf.reduce_any(tf.equal(tf.cast(before, tf.int32)[:, :, None], tf.range(count)), 1)
    dist, exploration = among(left), cast(ArmExploration, parts.actor.exploration)
    probs = exploration.probabilities(dist) if explore else tf.one_hot(dist.mode(), count, dtype=tf.float64)
    return {"probs": tf.where(left, probs, 0.0), SCORES: scores}
