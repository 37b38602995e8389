"""From an `exploration_config` to an `Exploration`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import tfrl.exploration
from tfrl import registry
from tfrl.config.frozen import copy_plain
from tfrl.errors import ConfigError, suggest
from tfrl.exploration.base import Exploration, Explorer

_PACKAGE = "tfrl.exploration"


def make_exploration(policy: Explorer, config: Mapping[str, Any]) -> Exploration:
    if not isinstance(config, Mapping) or "type" not in config:
        raise ConfigError(f'An exploration is a dict such as {{"type": "EpsilonGreedy"}}, not {config!r}.')
    settings = copy_plain(dict(config))
    cls = exploration_class(settings.pop("type"))
    known = set(_keywords(cls))
    for name in settings.keys() - known:
        raise ConfigError(f"exploration_config: {cls.__name__} has no setting {name!r}. {suggest(name, known)}")
    return cls(policy, **settings)


def exploration_class(kind: object) -> type[Exploration]:
    """The class itself, or by name a built-in one or one that this program has defined. Nothing is imported."""
    if isinstance(kind, type) and issubclass(kind, Exploration):
        return kind
    module, _, name = str(kind).rpartition(".")
    found = None if module else registry.built_in(name, Exploration, _PACKAGE)
    if found := found or registry.users_own(name, Exploration, module, _PACKAGE):
        return found
    known = [name for name in tfrl.exploration.__all__ if name[0].isupper() and name not in ("Draw", "Exploration")]
    raise ConfigError(
        f"Unknown exploration type {kind!r}. {suggest(kind, known)} A class of your own must subclass "
        "tfrl.exploration.Exploration, and be defined before it is named."
    )


def saved_name(cls: type) -> str:
    """The name that leads back to a class. With its module, if the bare one would lead to a built-in namesake."""
    is_hidden = registry.built_in(cls.__name__, object, _PACKAGE) not in (None, cls)
    return f"{cls.__module__}.{cls.__name__}" if is_hidden else cls.__name__


def _keywords(cls: type) -> Iterator[str]:
    """The settings that a class takes, through `**settings` too."""
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            yield from (each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                return
