"""YAML as people type it."""

import codecs
import contextlib
import json
import re
from typing import Any

import yaml

from tfrl.errors import ConfigError
from tfrl.storage.paths import PathLike, locate, read_bytes

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000

# Text copied from a page has no-break spaces, which YAML would make part of a name or a number.
_FROM_WEB_PAGES = str.maketrans({"\u00a0": " ", "\u202f": " ", "\u200b": None, "\u2212": "-"})

_DIGITS = r"[0-9](?:_?[0-9])*"
_INT = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?$")


class _Loader(yaml.SafeLoader):
    """Reads numbers as Python does. YAML 1.1 takes `1e-3` for text, `010` for 8 and `1:30` for 90."""

    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(("int", "float", "timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = _count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth, self._count = self._depth + 1, self._count + 1
        if self._count > MAX_VALUES:
            raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values")
        if self._depth > MAX_DEPTH:
            raise yaml.YAMLError(f"it is nested more than {MAX_DEPTH} deep")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: Any) -> Any:
        # Counted through aliases, by which a few lines can stand for billions of values, or for a cycle.
        waiting, count = [(node, 1)], 0
        while waiting:
            each, depth = waiting.pop()
            count += 1
            if count > MAX_VALUES or depth > MAX_DEPTH:
                raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values or is nested more than {MAX_DEPTH} deep")
            if isinstance(each, yaml.MappingNode):
                _refuse_repeats(each)
                waiting += [(part, depth + 1) for pair in each.value for part in pair]
            elif isinstance(each, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in each.value]
        return super().construct_document(node)


def _refuse_repeats(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.YAMLError(f"the key on line {key.start_mark.line + 1} is not a name")
        if key.value in seen:
            raise yaml.YAMLError(f"{key.value!r} is set again on line {key.start_mark.line + 1}")
        seen.add(key.value)


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def parse(text: str, source: str) -> Any:
    """The value that `text` spells. `source` names it in an error."""
    if "\t" in text:
        with contextlib.suppress(ValueError, RecursionError):
            json.loads(text)
            text = text.replace("\t", " ")  # In JSON a tab is white space, wherever it may stand. YAML takes none.
    try:
        return yaml.load(text.translate(_FROM_WEB_PAGES), _Loader)
    except yaml.MarkedYAMLError as error:
        raise ConfigError(f"{source} is not valid YAML: {_explain(error, text)}") from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:  # The last four: `!!tag`s.
        message = " ".join(str(error).replace('in "<unicode string>", ', "at ").split())
        raise ConfigError(f"{source} is not valid YAML: {message}") from None


def _explain(error: yaml.MarkedYAMLError, text: str) -> str:
    lines = text.splitlines() or [""]
    # A bracket or quote that is left open is noticed only later, so where it began says more.
    is_unfinished = re.search("flow|quoted|simple key", error.context or "") is not None
    mark = (error.context_mark if is_unfinished else None) or error.problem_mark
    index = min(mark.line if mark else 0, len(lines) - 1)
    line, problem = lines[index], ", ".join(filter(None, (error.context, error.problem)))
    if (comment := next((n for n, each in enumerate(lines) if each.lstrip().startswith("//")), None)) is not None:
        index, line, problem = comment, lines[comment], "a comment starts with #, not //"
    elif "\\t" in problem:
        problem = "it has a tab, and YAML takes only spaces"
    elif line.startswith("```"):
        problem = "remove the code fence"
    return f"line {index + 1}, {line.strip()!r:.60}: {problem}."


def read(path: PathLike) -> dict[str, Any]:
    """The mapping in a file, which may be UTF-8 or UTF-16, with a byte-order mark and any line endings."""
    try:
        data = read_bytes(locate(path), MAX_BYTES + 1)
        if len(data) > MAX_BYTES:
            raise ConfigError(f"{path} is over the size limit of {MAX_BYTES:,} bytes for a config file.")
        is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
        text = data.decode("utf-16" if is_wide else "utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from None
    except UnicodeDecodeError as error:
        raise ConfigError(f"{path} is not UTF-8 text (byte {error.start}). Save it as UTF-8.") from None
    content = parse(text, str(path))
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `field: value` lines, not {content!r:.60}.")
    return content or {}
