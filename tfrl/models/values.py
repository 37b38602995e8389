"""A model's values and other outputs for a whole fragment."""

import tensorflow as tf

from tfrl import nests
from tfrl.data.returns import continues
from tfrl.data.sample_batch import GLOBAL_STATES, SampleBatch
from tfrl.graph import control_flow
from tfrl.models.rl_module import RLModule
from tfrl.nests import Columns, Nest


def fragment_values(model: RLModule, fragment: SampleBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """The values of `obs` and of `new_obs` in the fragment that `postprocess_fn` gets: [T, N] each."""
    values = fragment["vf_preds"] if "vf_preds" in fragment else values_of(model, fragment, "obs")
    following = tf.concat([values[1:], values_of(model, fragment, "new_obs", slice(-1, None))], 0)
    # Inside the fragment, only an episode that is cut short needs another pass, and that is rare.
    cut = fragment["loss_mask"] & ~continues(fragment) & ~fragment["terminateds"]
    return values, tf.cond(
        tf.reduce_any(cut[:-1]),
        lambda: tf.where(cut, values_of(model, fragment, "new_obs"), following),
        lambda: following,
    )


def fragment_outputs(model: RLModule, fragment: SampleBatch) -> Columns:
    """What the model, as it is now, would give while sampling each step of that fragment: [T, N, ...]."""
    shape = tf.shape(fragment["loss_mask"])
    out = control_flow.call(model.forward_exploration, _steps_as_rows(model, fragment, "obs", slice(None)))
    return nests.map_leaves(lambda leaf: tf.reshape(leaf, [shape[0], shape[1], *leaf.shape[1:]]), dict(out))


def values_of(model: RLModule, fragment: SampleBatch, name: str, steps: slice = slice(None)) -> tf.Tensor:
    """The values of some steps of the column `name`, which is "obs" or "new_obs"."""
    values = one_value_each(control_flow.call(model.compute_values, _steps_as_rows(model, fragment, name, steps)))
    return tf.reshape(values, tf.shape(fragment["loss_mask"][steps]))


def _steps_as_rows(model: RLModule, fragment: SampleBatch, name: str, steps: slice) -> SampleBatch:
    """A recurrent model takes each step from its recorded state."""

    def rows(column: Nest) -> Nest:
        return nests.map_leaves(lambda leaf: tf.reshape(leaf[steps], [-1, *leaf.shape[2:]]), column)

    batch = SampleBatch(obs=rows(fragment[name]))
    if len(model.get_initial_state()):
        batch["state_in"] = rows(fragment["state_in" if name == "obs" else "state_out"])
    if GLOBAL_STATES[name] in fragment:
        batch[GLOBAL_STATES["obs"]] = rows(fragment[GLOBAL_STATES[name]])
    if fragment.raw is not None:
        batch.raw = {**batch, "obs": rows(fragment.raw[name])}
    return batch


def one_value_each(values: tf.Tensor) -> tf.Tensor:
    """A model's values as [B]. A trailing axis of 1 would broadcast against rewards unnoticed."""
    return tf.cast(tf.squeeze(values, -1) if values.shape.rank == 2 else values, tf.float32)
