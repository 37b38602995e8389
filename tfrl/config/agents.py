"""The forms that the settings for several agents may take."""

import inspect
import re
from collections.abc import Callable, Hashable, Mapping

from tfrl.config.frozen import copy_plain
from tfrl.errors import ConfigError
from tfrl.nests import Columns

DEFAULT_ID = "default_policy"
_ID = re.compile(r"\w[\w.+=@ -]*(?<![ .])")


def check_id(given: object, name: str) -> str:
    if not (isinstance(given, str) and _ID.fullmatch(given)):
        raise ConfigError(f"{name} cannot hold {given!r}: a policy's id is text that can name its export's folder.")
    return str(given)


def parse_ids(given: object, current: object, name: str) -> list[str] | None:
    if given is None:
        return None
    if not isinstance(given, list | tuple | set | frozenset | Mapping | type({}.keys())) or not given:
        raise ConfigError(f'{name} must be a list of one or more ids, such as ["a", "b"], not {given!r}.')
    ids = [check_id(each, name) for each in given]
    if len({each.lower() for each in ids}) < len(ids):
        raise ConfigError(f"{name} has an id twice: {ids}.")
    return sorted(ids) if isinstance(given, set | frozenset) else ids


def parse_policies(given: object, current: object, name: str) -> list[str] | dict[str, Columns] | None:
    ids = parse_ids(given, current, name)
    if not isinstance(given, Mapping):
        return ids
    return {each: _own_settings(own, f"{name}[{each!r}]") for each, own in given.items()}


def _own_settings(given: object, name: str) -> Columns:
    if isinstance(given, tuple) and len(given) == 4:  # As RLlib has them.
        named = zip(("policy_class", "observation_space", "action_space"), given, strict=False)
        return {key: value for key, value in named if value is not None} | _own_settings(given[3], name)
    if not isinstance(given, Mapping | None):
        raise ConfigError(f'{name} must be a dict of its own settings, such as {{"lr": 1e-3}}, not {given!r}.')
    return copy_plain(dict(given or {}))


def parse_mapping(
    given: object, current: object, name: str
) -> Callable[[Hashable, int], str] | dict[Hashable, str] | None:
    if isinstance(given, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in given):
        given = dict(given)  # As a checkpoint has it, since an agent's id may be a number.
    if isinstance(given, Mapping):
        return {agent: check_id(each, name) for agent, each in given.items()}
    if given is None:
        return None
    if not callable(given):
        raise ConfigError(f"{name} must be a function (agent_id, episode), or a dict by agent, not {given!r}.")
    try:
        inspect.signature(given).bind(None, None)
    except TypeError as error:
        raise ConfigError(f"{name} must take (agent_id, episode), where episode is a number: {error}.") from None
    return given
