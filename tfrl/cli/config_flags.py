"""A flag for every config field. The `Config` checks the values.

These flags are read before argparse sees the rest. It cannot know the keys of a dict such as `--env-config.KEY`, and
would take ALGO for the value of a switch or a list that stands before it.
"""

import argparse
import difflib
import json
import os
import re
import types
import typing
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal

from tfrl.config import Config, Option, files, rllib
from tfrl.errors import ConfigError
from tfrl.storage.state import Json

_HAVE_OWN_FLAGS = ("env", "policy_class")
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "none", "null")
_PLACEHOLDERS = {os.PathLike: "PATH", bool: "BOOL", int: "N", float: "X", str: "TEXT", list: "LIST", dict: "DICT"}
_NUMBERS = re.compile(r"[-+]?\.?\d[\d_.,eE+-]*")


def add_help(parser: argparse.ArgumentParser, options: Mapping[str, Option], title: str, defaults: bool) -> None:
    """Lists the fields of `options` in the help of `parser`, under `title`, and with `defaults` their defaults."""
    group = parser.add_argument_group(title)
    for name, option in _flattened(options):
        words = option.help
        if option.is_schedule:
            words += " A number, or a schedule such as '[[0, 1e-3], [1e5, 0]]'."
        if defaults and option.keys is None:
            words += f" (default: {json.dumps(option.default, default=str)})"
        flag = "--" + name.rstrip("_").replace("_", "-")
        optional = bool in _kinds(option)
        group.add_argument(
            flag, metavar=_placeholder(option), nargs="?" if optional else None, help=words.replace("%", "%%")
        )


def _flattened(options: Mapping[str, Option]) -> Iterator[tuple[str, Option]]:
    """The fields that have a flag, with each key of a dict of settings as `field.key`."""
    for name, option in options.items():
        if name not in _HAVE_OWN_FLAGS:
            yield name, option
        for key, inner in (option.keys or {}).items():
            default = option.default.get(key, inner.default)
            yield f"{name}.{key}", Option(default, inner.help, inner.kind, parse=inner.parse)


def _kinds(option: Option | None) -> list[Any]:
    """The types that an option takes, with `list[int]` as `list`."""
    if option is None:
        return []
    is_union = typing.get_origin(option.kind) in (types.UnionType, typing.Union)
    return [typing.get_origin(kind) or kind for kind in (typing.get_args(option.kind) if is_union else [option.kind])]


def _choices(option: Option | None) -> list[str]:
    """The words that an option takes beside other types."""
    kinds = () if option is None else typing.get_args(option.kind)
    return [word for kind in kinds if typing.get_origin(kind) is Literal for word in typing.get_args(kind)]


def _placeholder(option: Option) -> str:
    if typing.get_origin(option.kind) is Literal:
        return "|".join(map(str, typing.get_args(option.kind)))
    return next((_PLACEHOLDERS[kind] for kind in _kinds(option) if kind in _PLACEHOLDERS), "VALUE")


def extract(words: Sequence[str], options: Mapping[str, Option], other_flags: Sequence[str]) -> tuple[Json, list[str]]:
    """Takes the config flags out of a command line.

    Args:
        words: The command line.
        options: The config's fields.
        other_flags: The command's own flags.

    Returns:
        The fields that were set, and the words that are left for the command's parser.
    """
    known = dict(_flattened(options))
    fields: Json = {}
    rest: list[str] = []
    remaining = list(words)
    while remaining:
        word = remaining.pop(0)
        flag, equals, text = word.partition("=")
        if not flag.startswith("--") or flag in (*other_flags, "--"):
            # argparse takes a negative number in any but the plainest form for a flag.
            is_value = _NUMBERS.fullmatch(word) and word.startswith("-") and rest and rest[-1] in other_flags
            rest.append(f"{rest.pop()}={word}" if is_value else word)
            continue
        name = flag[2:].replace("-", "_")
        negated = re.sub(r"(^|\.)no_", r"\1", name, count=1)
        if name not in known and not equals and bool in _kinds(known.get(negated)):
            fields[negated] = False
            continue
        option = known.get(name) or known.get(rllib.ALIASES.get(name, ""))
        if option is None:
            _suggest_flag(name, known, other_flags)
        texts = [text] if equals else _pop_value(remaining, _kinds(option), _choices(option))
        if not texts and option is not None and bool not in _kinds(option):
            raise ConfigError(f"{flag} needs a value. {option.help}")
        fields[name] = _parse_value(" ".join(texts), option, flag) if texts else True
    # Whole dicts first, so that a flag for one key changes the dict wherever it stands.
    result = nested({name: value for name, value in fields.items() if "." not in name})
    return _merged(result, nested({name: value for name, value in fields.items() if "." in name}), True), rest


def _suggest_flag(name: str, known: Mapping[str, Option], other_flags: Sequence[str]) -> None:
    """Raises if an unknown name resembles a flag of the command, or a dict's key. The `Config` suggests fields."""
    if "." in name or name in {*rllib.ALIASES, *rllib.REFUSED, *rllib.COUNTERPARTS}:
        return
    others = {flag[2:].replace("-", "_"): flag for flag in other_flags}
    others |= {field.partition(".")[2]: "--" + field.replace("_", "-") for field in known if "." in field}
    close = difflib.get_close_matches(name, [*known, *others], n=1, cutoff=0.7)
    if close and close[0] not in known:
        raise ConfigError(f"There is no flag --{name.replace('_', '-')}. Did you mean {others[close[0]]}?")


def _pop_value(remaining: list[str], kinds: list[Any], choices: Sequence[str]) -> list[str]:
    """Removes and returns the words that are a flag's value."""
    if not remaining or remaining[0].startswith("--"):
        return []
    if bool in kinds and remaining[0].lower() not in (*_BOOLEANS, *choices) and not _NUMBERS.fullmatch(remaining[0]):
        return []
    texts = [remaining.pop(0)]
    # A shell splits `[64, 64]` at the space, and a list may also be written `64 64`.
    while remaining and not remaining[0].startswith("--"):
        text = "".join(texts)
        is_open = text.startswith(("[", "{")) and sum(map(text.count, "[{")) > sum(map(text.count, "]}"))
        if not (is_open or (kinds == [list] and _NUMBERS.fullmatch(remaining[0]))):
            break
        texts.append(remaining.pop(0))
    return texts


def _parse_value(text: str, option: Option | None, flag: str) -> object:
    kinds = _kinds(option)
    if text.lower() in ("none", "null") and kinds != [str] and Literal not in kinds:
        return None
    if kinds in ([str], [str, type(None)]) or os.PathLike in kinds:
        return text
    if not text.strip():
        raise ConfigError(f"The value of {flag} is empty.")
    if bool in kinds and float not in kinds and text in ("0", "1"):
        return text == "1"
    if kinds == [list] and not text.startswith(("[", "(")):
        text = f"[{', '.join(text.replace(',', ' ').split())}]"
    elif text.startswith("(") and text.endswith(")"):
        text = text.replace("(", "[").replace(")", "]")
    return files.parse(text, f"The value of {flag}")


def nested(given: Json) -> Json:
    """`{"model.use-lstm": x}` as `{"model": {"use_lstm": x}}`, so that a file may spell a field as its flag does."""
    result: Json = {}
    for key, value in given.items():
        *groups, last = str(key).replace("-", "_").split(".")
        branch = result
        for group in groups:
            branch = branch.setdefault(group, {})
            if not isinstance(branch, dict):
                raise ConfigError(f"{key} is given, but {group} is set to {branch!r}, which is not a dict.")
        if isinstance(value, dict) and isinstance(branch.get(last), dict) and not value.keys() & branch[last].keys():
            value = branch[last] | value
        elif last in branch:
            raise ConfigError(f"{key} is given twice, under two spellings.")
        branch[last] = value
    return result


def apply(config: Config, layer: Json) -> None:
    """Sets the fields of `layer` in `config`. A dict adds to the one beneath it, unless it names a `type`."""
    fields = dict(layer)
    for name, value in layer.items():
        if name in config and isinstance(config[name], dict) and not config.options[name].is_schedule:
            fields[name] = value = {} if value is None else value  # A heading with nothing under it.
            if isinstance(value, dict) and "type" not in value:
                merged = _merged(config[name], value)
                # The config merges a dict of settings by itself, and must be told only the keys that were chosen.
                fields[name] = merged if config.options[name].keys is None else {key: merged[key] for key in value}
    config.set_fields(fields)


def _merged(below: object, above: Any, across_types: bool = False) -> Any:
    """Merges nested dicts. One of another `type` replaces the one below it, unless `across_types`."""
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if not across_types and above.get("type", below.get("type")) != below.get("type"):
        return above
    return below | {key: _merged(below.get(key), value, across_types) for key, value in above.items()}
