"""What happens to a time-major fragment [T, N, ...] between sampling and learning, as tensor functions."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import tensorflow as tf

from tfrl.data import control_flow
from tfrl.data.returns import continues
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.policy.acting import defers_values, one_value_each

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy

# What was recorded stays in the environment's terms, whatever a hook does to its encoded form.
_KEPT = {"obs", "new_obs", "actions", "sampled_actions", "action_mask", "new_action_mask", "loss_mask"}
_KEPT |= {"terminateds", "truncateds", "state_in", "state_out"}


def added_columns(policy: "Policy", raw: Mapping[str, Any]) -> dict[str, Any]:
    """The columns that exploration and `postprocess_fn` add, and the rewards if anything changes them."""
    rewards = _clipped(policy, raw)
    seen = policy.codec.encode({**raw, **rewards})
    fragment = seen.copy()
    if defers_values(policy) and "obs" in seen and "vf_preds" not in seen:
        fragment["vf_preds"] = _values(policy, seen, "obs", slice(None))
    fragment.update(control_flow.call(policy.exploration.postprocess, seen.copy()))
    if policy._hooks.postprocess_fn is not None:
        returned = control_flow.call(policy._hooks.postprocess_fn, policy, fragment.copy())
        if not isinstance(returned, Mapping):
            raise ConfigError(f"postprocess_fn must return the batch, not {returned!r}.")
        fragment.update(returned)
    # A batch that is postprocessed again gets its derived columns anew.
    added = {name: each for name, each in fragment.items() if each is not seen.get(name) and name not in _KEPT}
    for name, column in added.items():
        for leaf in tf.nest.flatten(column):
            shape = tf.convert_to_tensor(leaf).shape
            if not shape[:2].is_compatible_with(raw["loss_mask"].shape):
                raise ConfigError(f"postprocess_fn gave {name!r} the shape {shape}; it must start with [T, N].")
    if "rewards" in added and (normalizer := policy.codec.reward_normalizer) is not None:
        added["rewards"] *= normalizer.scale()  # Back into the environment's terms.
    return rewards | added


def _clipped(policy: "Policy", raw: Mapping[str, Any]) -> dict[str, tf.Tensor]:
    limit = policy.config.get("clip_rewards")
    if not limit or "rewards" not in raw:
        return {}
    return {"rewards": tf.sign(raw["rewards"]) if limit is True else tf.clip_by_value(raw["rewards"], -limit, limit)}


def ingest(policy: "Policy", raw: Mapping[str, Any], returns: tf.Tensor) -> tuple[dict[str, Any], tf.Tensor]:
    """Counts a newly sampled fragment, once, in the normalisers and schedules, and postprocesses it.

    `returns` [N] is each environment's running return. Gives (added columns, the next `returns`).
    """
    codec = policy.codec
    if codec.obs_normalizer is not None:
        codec.obs_normalizer.observe(raw)
    if codec.reward_normalizer is not None:
        returns = codec.reward_normalizer.observe({**raw, **_clipped(policy, raw)}, returns)
    policy._variables.advance(tf.reduce_sum(tf.cast(raw["loss_mask"], tf.int64)))
    return added_columns(policy, raw), returns


def fragment_values(policy: "Policy", fragment: SampleBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """The values of `obs` and of `new_obs` in a network-ready fragment: [T, N] each."""
    values = fragment["vf_preds"] if "vf_preds" in fragment else _values(policy, fragment, "obs", slice(None))
    following = tf.concat([values[1:], _values(policy, fragment, "new_obs", slice(-1, None))], 0)
    # Inside the fragment, only an episode that is cut short needs another pass, and that is rare.
    cut = fragment["loss_mask"] & ~continues(fragment) & ~fragment["terminateds"]
    return values, tf.cond(
        tf.reduce_any(cut[:-1]),
        lambda: tf.where(cut, _values(policy, fragment, "new_obs", slice(None)), following),
        lambda: following,
    )


def _values(policy: "Policy", fragment: SampleBatch, name: str, steps: slice) -> tf.Tensor:
    """The values of some steps of the column `name`, which is "obs" or "new_obs"."""
    batch = {"obs": fragment[name]}
    if policy.is_recurrent:
        batch["state_in"] = fragment["state_in" if name == "obs" else "state_out"]
    rows = tf.nest.map_structure(lambda leaf: tf.reshape(leaf[steps], [-1, *leaf.shape[2:]]), batch)
    values = one_value_each(control_flow.call(policy.model.compute_values, SampleBatch(rows)), 1)
    return tf.reshape(values, tf.shape(fragment["loss_mask"][steps]))
