"""From layers of settings to the frozen config of an algorithm or a policy.

Each layer overrules those before it:

1. The defaults of the algorithm's config class.
2. The defaults of the policy class, unless they are soft.
3. The config's `conditional_defaults`, such as other rates for an LSTM.
4. What was chosen: a preset or a checkpoint, and then the caller's arguments.
5. What was found out from the environment or the data, such as the number of environments in a `VectorEnv`.
"""

import dataclasses
import secrets
from collections.abc import Mapping
from typing import TypeAlias, TypeVar, cast

from tfrl.config.options import Option
from tfrl.config.settings import Settings
from tfrl.errors import ConfigError

ConfigT = TypeVar("ConfigT", bound=Settings)
Fields: TypeAlias = Mapping[str, object]

_NEVER_A_POLICYS = ("env", "policy_class")


def resolve(config: ConfigT, *chosen: Fields | Settings, found: Mapping[str, object] = {}) -> ConfigT:
    """A checked and frozen config with all the layers. If none of them gives a seed, one is drawn.

    Args:
        config: The algorithm's defaults, or a config in which some choices have been made already. It is not changed.
        *chosen: Further choices, of which the later ones win.
        found: Values that nobody chose, but that must hold.
    """
    config = merge(config, *chosen, found=found)
    conditional = {name: each for name, each in config.conditional_defaults().items() if name in config}
    config = merge(
        config, found={name: each for name, each in conditional.items() if not config.is_set(name)} | dict(found)
    )
    config = with_seed(config)
    config.validate()
    config.__setstate__(config.__getstate__() | {"is_frozen": True})
    return config


def merge(
    config: ConfigT, *chosen: Fields | Settings, found: Mapping[str, object] = {}, policy_class: type | None = None
) -> ConfigT:
    """The draft that `resolve` begins with: it lacks the conditional defaults, and may still be incomplete.

    `policy_class` applies if no layer names one.
    """
    layers: list[Fields] = []
    for layer in chosen:
        if isinstance(layer, type(config)):
            config = layer
        elif isinstance(layer, Settings):  # Of another algorithm.
            config = config.copy().with_callbacks(layer.attached_callbacks)
            layers.append({name: layer[name] for name in layer.given_fields})
        else:
            layers.append(cast(Fields, layer))
    named = [policy_class, config.get("policy_class"), *(layer.get("policy_class") for layer in layers)]
    if (chosen or policy_class) and (last := next(filter(None, reversed(named)), None)):
        config = with_policy_defaults(config, last)
        layers = [{**layer, "policy_class": last} for layer in layers or [{}]]
    config = config.copy()
    for layer in layers:
        Settings.set_fields(config, layer)
    vars(config).update({name: config.options[name].check(each, name, config[name]) for name, each in found.items()})
    return config


def with_seed(config: ConfigT) -> ConfigT:
    """A copy that has a seed."""
    return merge(config, found={"seed": secrets.randbelow(2**31)} if config["seed"] is None else {})


def with_policy_defaults(config: ConfigT, policy_class: object) -> ConfigT:
    """A copy with the fields that a policy class declares, and with its defaults for the fields that were not set."""
    if not (isinstance(policy_class, type) and hasattr(policy_class, "get_default_config")):
        raise ConfigError(f"policy_class must be a class from build_tf_policy, not {policy_class!r}.")
    theirs: Settings = policy_class.get_default_config()
    if type(theirs) is not type(config) and isinstance(theirs, type(config)) and theirs.unused == config.unused:
        # The policy's config extends this one, so its defaults and its checks take over.
        theirs.add_fields(_lacking(theirs, config))
        Settings.set_fields(theirs, {name: _choices(config, name) for name in config.given_fields})
        own = {name: config.__getstate__()[name] for name in ("given_fields", "_named", "attached_callbacks")}
        theirs.__setstate__(theirs.__getstate__() | own)
        return theirs
    twin = config.copy()
    twin.add_fields(_lacking(twin, theirs))
    names = theirs.given_fields.intersection(twin.options).difference(twin.given_fields, _NEVER_A_POLICYS)
    return merge(twin, found={name: _choices(theirs, name) for name in names})


def _lacking(config: Settings, other: Settings) -> dict[str, Option]:
    """The fields that only `other` has, with its values as their defaults."""
    names = [name for name in other.options if name not in config and name not in config.unused]
    return {name: dataclasses.replace(other.options[name], default=other[name]) for name in names}


def _choices(config: Settings, name: str) -> object:
    """A field's value. Of a dict of settings only those that were chosen, so that it can merge into another."""
    if config.options[name].keys is None:
        return config[name]
    own = config.options[name].default
    return {key: each for key, each in config[name].items() if each != own[key] or config.was_chosen(name, key)}
