"""Warnings of what a user gave a policy, and it has no use for."""

import warnings
from collections.abc import Container

from tfrl.codec.codec import Codec
from tfrl.config import Config
from tfrl.errors import warn_idle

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


def warn_of_bypassed(cls: type, base: type, called: Container[str]) -> None:
    """For a policy class that an algorithm is about to train, and which calls the methods `called` after all."""
    for name, advice in _BYPASSED.items():
        if getattr(cls, name) is not getattr(base, name) and name not in called:
            warnings.warn(f"{cls.__name__} overrides {name}. {advice}.", UserWarning, stacklevel=3)


def warn_of_unread(config: Config, read: Container[str], has_optimizer_fn: bool) -> None:
    """For the settings of networks and optimizers that nothing read while the policy was built."""
    for name, option in config.options.items() if has_optimizer_fn else ():
        is_rate = option.is_schedule and name.rpartition("_")[2] == "lr"
        if is_rate and name not in read and config[name] is not None and config.was_chosen(name):
            warn_idle(name, f"optimizer_fn does not read it (policy.adam(config.{name}) would follow it)")
    if "model" not in read and config.options["model"].keys is not None:
        # These say how to learn with a recurrent model, whoever makes it. Free settings may be read at any time.
        for key in sorted(config.model.keys() - {"use_lstm", "max_seq_len", "custom_model_config"}):
            if config.was_chosen("model", key):
                warn_idle(f"model.{key}", "make_model does not read config.model")


def warn_of_blank_statistics(codec: Codec) -> None:
    """For a policy that learns, but has never been shown experience."""
    observations, rewards = codec.obs_normalizer, codec.reward_normalizer
    for name, moments in (
        ("normalize_observations", list(observations.moments.values()) if observations else []),
        ("normalize_rewards", [rewards.moments] if rewards else []),
    ):
        if any(not each.count.numpy() for each in moments):
            warn_idle(name, "its statistics stay at 0 and 1 until new experience is passed to policy.observe")
