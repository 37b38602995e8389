"""Defaults that depend on a switch: sequences and relabelled goals want other rates than single steps do."""

from typing import TypeVar

from tfrl.config.base import Config, newer_field

ConfigT = TypeVar("ConfigT", bound=Config)


def suited(config: ConfigT) -> ConfigT:
    """A copy with the `defaults_with` of its class and bases, for each field that nobody has chosen."""
    switches = {"use_lstm": config.model["use_lstm"], "hindsight": newer_field(config, "hindsight")}
    switches["unmarked_loss"] = config.policy_class and not config.policy_class.has_marked_losses()
    defaults: dict[str, object] = {}
    if getattr(config, "shares_fragment", False):
        steps, envs = config.fragment_shape
        defaults["rollout_fragment_length"] = max(steps // envs, 1)
    for base in reversed(type(config).__mro__):
        for switch in filter(switches.get, switches):
            defaults |= vars(base).get("defaults_with", {}).get(switch, {})
    chosen = {name for name in defaults if name not in config.options or config.was_chosen(name)}
    chosen |= config.given_fields | config.hard_defaults()
    if "train_batch_size" in chosen:  # The two together set the rate of updates.
        chosen.add("training_intensity")
    twin = config.copy()
    for name in defaults.keys() - chosen:
        twin.change_default(name, defaults[name])
    return twin
