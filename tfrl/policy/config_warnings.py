"""What a user gave a policy, and it has no use for: refused if the run would be wrong, and otherwise warned of."""

import warnings
from collections.abc import Container

import keras
import numpy as np

from tfrl.codec.codec import Codec
from tfrl.codec.features import check_doubts
from tfrl.codec.normalizers import RewardNormalizer
from tfrl.config import Config
from tfrl.config.sections import MODEL_OPTIONS
from tfrl.errors import refuse_new, warn_idle
from tfrl.graph import devices
from tfrl.graph.variables import as_tf
from tfrl.models.layers import layers_in
from tfrl.policy.network import PolicyNetwork

_ACTING = (
    "Sampling, evaluation and exports do not call it: use action_distribution_fn, extra_action_out_fn or an Exploration"
)
_LEARNING = "learn_on_batch does not call it: use loss_fn, optimizer_fn, or a mixin's update"
# Methods that are there for callers. Training goes to the tensor functions beneath them.
_BYPASSED = {
    "compute_actions": _ACTING,
    "compute_single_action": _ACTING,
    "postprocess_trajectory": "Sampling does not call it: use postprocess_fn",
    "compute_gradients": _LEARNING,
    "apply_gradients": _LEARNING,
}
# These say what any model sees, or may be read at any time.
_FOR_ANY_MODEL = {
    "state_space",
    "use_lstm",
    "max_seq_len",
    "embeddings",
    "max_lengths",
    "channels",
    "legacy_images",
    "custom_model_config",
}


def refuse_bypassed(cls: type, base: type, called: Container[str]) -> None:
    """For a policy class that an algorithm is about to train, and which calls the methods `called` after all."""
    for name, advice in _BYPASSED.items():
        if getattr(cls, name) is not getattr(base, name) and name not in called:
            refuse_new(f"{cls.__name__} overrides {name}. {advice}.")


def check_unread(config: Config, read: Container[str], has_optimizer_fn: bool) -> None:
    """For the settings of networks and optimizers that nothing read while the policy was built."""
    for name, option in config.options.items() if has_optimizer_fn else ():
        is_rate = option.is_schedule and name.rpartition("_")[2] == "lr"
        is_chosen = is_rate and config[name] is not None and name in config.given_fields and config.was_chosen(name)
        if is_chosen and name not in read:
            advice = f"Leave it out, or make the optimizer with policy.adam(config.{name})."
            refuse_new(f"optimizer_fn does not read {name}. {advice}", name)
    if "model" not in read and config.options["model"].keys is not None:
        for key in sorted(config.model.keys() - _FOR_ANY_MODEL):
            if config.was_chosen("model", key):
                warn_idle(f"model.{key}", "make_model does not read config.model")


def warn_of_memory_settings(config: Config, is_recurrent: bool) -> None:
    """For a policy that learns from replay. Only its model can tell whether these have a use."""
    if config.replays and not is_recurrent:
        for key in ("lstm_cell_size", "max_seq_len"):
            if config.model[key] not in (config.options["model"].default[key], MODEL_OPTIONS[key].default):
                warn_idle(f"model.{key}", "use_lstm is off")
        if config.get("burn_in"):
            warn_idle("burn_in", "the model is not recurrent (model.use_lstm)")


def check_model(config: Config, network: PolicyNetwork, codec: Codec, has_default_optimizer: bool) -> None:
    """For what a model would do under `Model.fit` and does not here, or the other way round."""
    model, layers = network.model, list(layers_in(network.model))
    if codec.float_dtype is np.float32:  # A bandit reads its features in its own way.
        embeds = any(isinstance(layer, keras.layers.Embedding) for layer in layers)
        # Unasked, it is meant for counts as much as for any other number.
        normalizes = codec.obs_normalizer is not None and (embeds or config.get("normalize_observations") is True)
        check_doubts(codec.features, normalizes, embeds)
    if has_default_optimizer and getattr(model, "optimizer", None) is not None:
        warn_idle("The optimizer of model.compile", "a policy learns with that of optimizer_fn, by default Adam at lr")
    if type(model).train_step is not keras.Model.train_step:
        refuse_new(
            f"{type(model).__name__}.train_step would never run: a policy learns by its loss_fn, or by a mixin's "
            "update. If the model is meant as a backbone alone, wrap it, as in keras.Sequential([model])."
        )
    if not network.is_steady():
        refuse_new(
            "The model's greedy pass draws random numbers or moves a variable, and so would its export. The likely "
            "cause is a layer that is called with training=True. Leave that out: a loss's pass is in training mode. "
            "Noise that is meant to explore belongs in an RLModule's forward_exploration."
        )


def warn_of_model_left_behind(model: keras.Model, device: devices.Device) -> None:
    """For a policy that has moved to `device`, because its model is large."""
    held = [as_tf(each).device for each in model.weights]
    if held and all(map(devices.is_cpu, held)):
        (name,) = devices.short_names([device.name])
        warnings.warn(
            f"The policy runs on {name}, but all of its model's weights are on the CPU, which is slow. Make the layers "
            "inside make_model, or build them beforehand, or choose the policy's device with tf.device.",
            stacklevel=3,
        )


def warn_of_blank_statistics(codec: Codec) -> None:
    """For a policy under `legacy_normalizers` that learns, but has been shown no experience."""
    moments = {"normalize_observations": list(codec.obs_normalizer.moments.values()) if codec.obs_normalizer else []}
    if isinstance(codec.reward_normalizer, RewardNormalizer) and codec.is_legacy:
        moments["normalize_rewards"] = [codec.reward_normalizer.moments]
    for name in (name for name in moments if any(not each.count.numpy() for each in moments[name])):
        warn_idle(name, "its statistics stay at 0 and 1 until new experience is passed to policy.observe")
