"""Burn-in: a model refreshes a stored state on the steps before a sequence (Kapturowski et al. 2019)."""

import itertools
from collections.abc import Mapping

import keras
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.exploration.base import choose
from tfrl.graph.compilation import call_traced
from tfrl.models.recurrent import BRIDGE_MASK
from tfrl.nests import Columns
from tfrl.replay.sequences import BRIDGE_OBS, BURN_IN_OBS, BURN_IN_STEPS


def prepared_columns(raw: Columns, codec: Codec, models: Mapping[str, keras.Model]) -> Columns:
    """For sequences from replay: the bridge, encoded, and under each name in `models` that model's burnt-in state.

    No loss is running yet, so these passes are in inference mode, and no tape sees them.
    """
    columns = {}
    if BRIDGE_OBS in raw:
        bridge = codec.encode({"obs": raw[BRIDGE_OBS]})
        columns[BRIDGE_OBS] = bridge["obs"]
        columns |= {BRIDGE_MASK: bridge["action_mask"]} if "action_mask" in bridge else {}
    if BURN_IN_OBS in raw:
        columns |= {name: _burnt_in(model, raw, codec) for name, model in models.items()}
    return columns


def _burnt_in(model: keras.Model, raw: Columns, codec: Codec) -> list[tf.Tensor]:
    steps, length = nests.flatten(raw[BURN_IN_OBS])[0].shape[1], raw["loss_mask"].shape[1]
    state = list(raw["state_in"])
    # A model gives only its last state, and near an episode's start fewer steps are real. Those are whole blocks.
    for start, stop in itertools.pairwise(sorted({0, *range(steps, 0, -length)})):
        obs = nests.map_leaves(lambda leaf, part=slice(start, stop): leaf[:, part], raw[BURN_IN_OBS])
        after = call_traced(model.forward_train, codec.encode_step(obs, state))["state_out"]
        state = choose(raw[BURN_IN_STEPS] >= steps - start, nests.flatten(after), state)
    return [tf.stop_gradient(part) for part in state]
