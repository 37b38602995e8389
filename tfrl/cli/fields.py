"""A flag for every config field: its help, and the way from its text to a value. The `Config` does the checking."""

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

# These two have flags of their own.
_NOT_PLAIN = ("env", "policy_class")
_BOOLEANS = ("true", "false", "yes", "no", "on", "off", "none", "null")
_NUMBERS = re.compile(r"[-+]?\.?\d[\d_.,eE+-]*")


def add_help(parser: argparse.ArgumentParser, options: Mapping[str, Option], title: str, defaults: bool) -> None:
    """Lists the fields in the parser's help. `take` is what reads them."""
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
    for name, option in options.items():
        if name not in _NOT_PLAIN:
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
    names = {os.PathLike: "PATH", bool: "BOOL", int: "N", float: "X", str: "TEXT", list: "LIST", dict: "DICT"}
    return next((names[kind] for kind in _kinds(option) if kind in names), "VALUE")


def take(
    words: Sequence[str], options: Mapping[str, Option], other_flags: Sequence[str]
) -> tuple[dict[str, Any], list[str]]:
    """(the fields that the config flags set; the words that are left for the command's parser)."""
    known = dict(_flattened(options))
    fields: dict[str, Any] = {}
    rest: list[str] = []
    waiting = list(words)
    while waiting:
        word = waiting.pop(0)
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
            _point_to_nearer_flag(name, known, other_flags)
        texts = [text] if equals else _take_texts(waiting, _kinds(option), _choices(option))
        if not texts and option is not None and bool not in _kinds(option):
            raise ConfigError(f"{flag} needs a value. {option.help}")
        fields[name] = _value(" ".join(texts), option, flag) if texts else True
    # Whole dicts first, so that a flag for one key changes the dict wherever it stands.
    result = nested({name: value for name, value in fields.items() if "." not in name})
    return _over(result, nested({name: value for name, value in fields.items() if "." in name}), True), rest


def _point_to_nearer_flag(name: str, known: Mapping[str, Option], other_flags: Sequence[str]) -> None:
    """Raises for a name that is nearer to a flag that the `Config` could not suggest."""
    if "." in name or name in {*rllib.ALIASES, *rllib.REFUSED, *rllib.COUNTERPARTS}:
        return
    beyond = {flag[2:].replace("-", "_"): flag for flag in other_flags}
    beyond |= {field.partition(".")[2]: "--" + field.replace("_", "-") for field in known if "." in field}
    close = difflib.get_close_matches(name, [*known, *beyond], n=1, cutoff=0.7)
    if close and close[0] not in known:
        raise ConfigError(f"There is no flag --{name.replace('_', '-')}. Did you mean {beyond[close[0]]}?")


def _take_texts(waiting: list[str], kinds: list[Any], choices: Sequence[str]) -> list[str]:
    """Removes and returns the words that are a flag's value."""
    if not waiting or waiting[0].startswith("--"):
        return []
    if bool in kinds and waiting[0].lower() not in (*_BOOLEANS, *choices) and not _NUMBERS.fullmatch(waiting[0]):
        return []
    texts = [waiting.pop(0)]
    # A shell splits `[64, 64]` at the space, and a list may also be written `64 64`.
    while waiting and not waiting[0].startswith("--"):
        text = "".join(texts)
        is_open = text.startswith(("[", "{")) and sum(map(text.count, "[{")) > sum(map(text.count, "]}"))
        if not (is_open or (kinds == [list] and _NUMBERS.fullmatch(waiting[0]))):
            break
        texts.append(waiting.pop(0))
    return texts


def _value(text: str, option: Option | None, flag: str) -> Any:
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


def nested(given: Mapping[Any, Any]) -> dict[str, Any]:
    """`{"model.use-lstm": x}` as `{"model": {"use_lstm": x}}`, so that a file may spell a field as its flag does."""
    result: dict[str, Any] = {}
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


def apply(config: Config, given: Mapping[str, Any]) -> None:
    """Sets fields. A dict adds to the one beneath it, unless it names another `type`."""
    merged = dict(given)
    for name, value in given.items():
        if name in config and isinstance(config[name], dict) and not config.options[name].is_schedule:
            merged[name] = {} if value is None else value  # A heading with nothing under it.
            if isinstance(merged[name], dict) and "type" not in merged[name]:
                over = _over(
                    config[name], merged[name]
                )  # A dict of settings merges by itself, but for those inside it.
                merged[name] = over if config.options[name].keys is None else {key: over[key] for key in merged[name]}
    config.set_fields(merged)


def _over(below: Any, above: Any, across_types: bool = False) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    if not across_types and above.get("type", below.get("type")) != below.get("type"):
        return above
    return below | {key: _over(below.get(key), value, across_types) for key, value in above.items()}
