"""Sampling, postprocessing and learning on a tensor environment, in one compiled call."""

import functools
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.errors import DataError
from tfrl.policy.ingestor import carried
from tfrl.policy.policy import Policy
from tfrl.policy.reports import LearnResult, report
from tfrl.runners.group import LocalGroup
from tfrl.runners.tensor_runner import TensorRunner

_SHOWN = 64  # Most steps, of the first environment, that leave the call for the learner's listener.


class FusedGroup(LocalGroup):
    """Joins the three tensor functions that the other groups call one by one."""

    runner: TensorRunner

    def sample_and_learn(self, *, num_epochs: int = 1, minibatch_size: int | None = None) -> LearnResult:
        if self.listeners or type(self.policy).learn_on_batch is not Policy.learn_on_batch:
            # Python code wants to see the batch.
            return super().sample_and_learn(num_epochs=num_epochs, minibatch_size=minibatch_size)
        runner = self.runner
        self._note_restart(runner.begin(), runner.envs.num_envs)
        with self._metrics.log_time(("timers", "sample_and_learn")):
            key = ("fused", num_epochs, minibatch_size, runner.trace_key, self._parts.learner.trace_key)
            iterate = functools.partial(self._iterate, num_epochs=num_epochs, minibatch_size=minibatch_size)
            out = self._parts.compiler.run(key, iterate, runner.carry, carried(self._returns, runner.envs.num_envs))
        runner.carry = None
        if not out["obs_ok"]:
            raise DataError("The environment gave an observation with NaN, infinity or an all-zero action_mask.")
        terminateds, truncateds = out["ends"]
        episodes = runner.tracker.update(out["rewards"], terminateds, truncateds, np.ones_like(terminateds))
        runner.carry, self._returns = out["carry"], out["returns"]
        self._parts.learner.show(out["shown"])
        if "bonus" in out:
            self._log_bonus(out["bonus"])
        self._log(terminateds.size, episodes)
        return report(out["result"], terminateds.size)

    def _iterate(self, carry: Any, returns: tf.Tensor, num_epochs: int, minibatch_size: int | None) -> Any:
        parts, (steps, num_envs) = self._parts, self.policy.config.fragment_shape

        def staged(function: Any, *args: Any) -> Any:
            return parts.compiler.stage(function, *args).call(*args)

        def learn(fragment: dict[str, Any]) -> dict[str, Any]:
            columns = {name: column for name, column in fragment.items() if name != "loss_mask"}
            if parts.learner.layout.is_sequential:
                columns["sequence_starts"] = tf.repeat(tf.range(steps)[:, None] == 0, num_envs, 1)
            rows = nests.map_leaves(_env_major, columns)
            return parts.learner.run_updates(rows, num_epochs, minibatch_size, True)

        raw, carry = staged(lambda carry: self.runner.unroll(carry, steps), carry)
        added, returns = staged(parts.ingestor.count_and_add, raw, returns)
        out = {"result": staged(learn, raw | added), "carry": carry, "returns": returns}
        if "intrinsic_rewards" in added:
            out["bonus"] = tf.reduce_mean(added["intrinsic_rewards"])
        out["shown"] = nests.map_leaves(
            lambda leaf: leaf[:: steps // _SHOWN + 1, 0], {name: raw[name] for name in ("obs", "actions")}
        )
        ends = tf.stack([raw["terminateds"], raw["truncateds"]])
        return out | {"rewards": raw["rewards"], "ends": ends, "obs_ok": self._obs_ok(raw)}

    def _obs_ok(self, raw: dict[str, Any]) -> tf.Tensor:
        leaves = [leaf for leaf in nests.flatten([raw["obs"], raw["new_obs"]]) if leaf.dtype.is_floating]
        checks = [tf.reduce_all(tf.math.is_finite(leaf)) for leaf in leaves]
        codec = self.policy.codec
        if codec.mask is not None:
            allowed: Any = codec.encode_mask(raw["obs"])
            checks += [tf.reduce_all(tf.reduce_any(allowed[..., part], -1)) for part in codec.mask.required]
        return tf.reduce_all([True, *checks])


def _env_major(leaf: tf.Tensor) -> tf.Tensor:
    """[T, N, ...] -> [N x T, ...], as `to_rows` orders them."""
    swapped = tf.transpose(leaf, [1, 0, *range(2, leaf.shape.rank)])
    return tf.reshape(swapped, [-1, *leaf.shape[2:]])
