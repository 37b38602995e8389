"""Sampling, postprocessing and learning on a tensor environment, in one compiled call."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.policy.ingestor import carried
from tfrl.policy.reports import LearnResult, report
from tfrl.runners.episodes import Episode
from tfrl.runners.tensor_collector import TensorCollector

_SHOWN = 64  # Most steps, of the first environment, that leave the call for the learner's listener.


class FusedResult(NamedTuple):
    steps: int
    episodes: list[Episode]
    returns: np.ndarray  # [N]: the running returns to go on from.
    sampling_stats: dict[str, float]
    report: Callable[[], LearnResult]  # It raises if the updates failed, so the steps are counted first.


def sample_and_learn(
    collector: TensorCollector, returns: np.ndarray | None, num_epochs: int, minibatch_size: int | None
) -> FusedResult:
    """Joins the three tensor functions that a group otherwise calls one by one. The collector must have begun."""
    parts = collector.policy.parts
    key = ("fused", num_epochs, minibatch_size, collector.trace_key, parts.learner.trace_key)
    iterate = functools.partial(_iterate, collector, num_epochs, minibatch_size)
    out = parts.compiler.run(key, iterate, collector.carry, carried(returns, collector.envs.num_envs))
    collector.carry = None
    if not out["obs_ok"]:
        raise DataError("The environment gave an observation with NaN, infinity or an all-zero action_mask.")
    terminateds, truncateds = out["ends"]
    episodes = collector.tracker.update(out["rewards"], terminateds, truncateds, np.ones_like(terminateds))
    collector.carry, steps = out["carry"], terminateds.size
    parts.learner.show(out["shown"])
    return FusedResult(steps, episodes, out["returns"], out["stats"], functools.partial(report, out["result"], steps))


def _iterate(
    collector: TensorCollector, num_epochs: int, minibatch_size: int | None, carry: Columns, returns: tf.Tensor
) -> Columns:
    parts, (steps, num_envs) = collector.policy.parts, collector.policy.config.fragment_shape

    def staged(function: Callable[..., Nest], *args: Nest) -> Nest:
        return parts.compiler.stage(function, *args).call(*args)

    def learn(fragment: Columns) -> Columns:
        columns = {name: column for name, column in fragment.items() if name != "loss_mask"}
        if parts.learner.layout.is_sequential:
            columns["sequence_starts"] = tf.repeat(tf.range(steps)[:, None] == 0, num_envs, 1)
        return parts.learner.run_updates(nests.map_leaves(_env_major, columns), num_epochs, minibatch_size, True)

    raw, carry = staged(lambda carry: collector.unroll(carry, steps), carry)
    added, returns = staged(parts.ingestor.count_and_add, raw, returns)
    out = {"result": staged(learn, raw | added), "carry": carry, "returns": returns, "stats": {}}
    if "intrinsic_rewards" in added:
        out["stats"]["intrinsic_reward_mean"] = tf.reduce_mean(added["intrinsic_rewards"])
    shown = {name: raw[name] for name in ("obs", "actions")}
    out["shown"] = nests.map_leaves(lambda leaf: leaf[:: steps // _SHOWN + 1, 0], shown)
    ends = tf.stack([raw["terminateds"], raw["truncateds"]])
    return out | {"rewards": raw["rewards"], "ends": ends, "obs_ok": _obs_ok(parts.codec, raw)}


def _obs_ok(codec: Codec, raw: Columns) -> tf.Tensor:
    leaves = [leaf for leaf in nests.flatten([raw["obs"], raw["new_obs"]]) if leaf.dtype.is_floating]
    checks = [tf.reduce_all(tf.math.is_finite(leaf)) for leaf in leaves]
    allowed = codec.encode_mask(raw["obs"])
    if codec.mask is not None and allowed is not None:
        checks += [tf.reduce_all(tf.reduce_any(allowed[..., part], -1)) for part in codec.mask.required]
    return tf.reduce_all([True, *checks])


def _env_major(leaf: tf.Tensor) -> tf.Tensor:
    """[T, N, ...] -> [N x T, ...], as `to_rows` orders them."""
    swapped = tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])
    return tf.reshape(swapped, [-1, *leaf.shape[2:]])
