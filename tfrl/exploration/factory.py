"""From an `exploration_config` to an `Exploration`."""

import inspect
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import tfrl.exploration
from tfrl.errors import ConfigError, suggest
from tfrl.exploration.base import Exploration
from tfrl.registry import subclasses

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy


def make_exploration(policy: "Policy", config: Mapping[str, Any]) -> Exploration:
    if not isinstance(config, Mapping) or "type" not in config:
        raise ConfigError(f'An exploration is a dict such as {{"type": "EpsilonGreedy"}}, not {config!r}.')
    settings = dict(config)
    cls = exploration_class(settings.pop("type"))
    known = set(_keywords(cls))
    for name in settings.keys() - known:
        raise ConfigError(f"exploration_config: {cls.__name__} has no setting {name!r}. {suggest(name, known)}")
    return cls(policy, **settings)


def exploration_class(kind: Any) -> type[Exploration]:
    """The class itself, or by name a built-in one or one that this program has defined. Nothing is imported."""
    built_in = [name for name in tfrl.exploration.__all__ if name[0].isupper() and name not in ("Draw", "Exploration")]
    if kind in built_in:
        return getattr(tfrl.exploration, kind)
    if isinstance(kind, type) and issubclass(kind, Exploration):
        return kind
    for cls in reversed(list(subclasses(Exploration))):
        if cls.__name__ == kind:
            return cls
    raise ConfigError(
        f"Unknown exploration type {kind!r}. {suggest(kind, built_in)} A class of your own must subclass "
        "tfrl.exploration.Exploration, and be defined before it is named."
    )


def _keywords(cls: type) -> Iterator[str]:
    """The settings that a class takes, through `**settings` too."""
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            yield from (each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                return
