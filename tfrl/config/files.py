"""Reads config files and the values of flags as YAML, of which JSON is a subset."""

import re
from typing import Any

import yaml

from tfrl.errors import ConfigError
from tfrl.storage.paths import PathLike, locate, read_bytes
from tfrl.storage.state import Json

MAX_BYTES = 256 * 1024
MAX_DEPTH = 20
MAX_VALUES = 20_000

_DIGITS = r"[0-9](?:_?[0-9])*"
_INT = re.compile(rf"[-+]?{_DIGITS}$")
_FLOAT = re.compile(rf"[-+]?(?:{_DIGITS}\.?(?:{_DIGITS})?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?$")


class _Loader(yaml.SafeLoader):
    """PyYAML's safe loader, with limits on size, no repeated keys, and numbers as Python reads them."""

    # YAML 1.1 takes `1e-3` for text, `010` for 8 and `1:30` for 90.
    yaml_implicit_resolvers = {
        first: [(tag, pattern) for tag, pattern in resolvers if not tag.endswith(("int", "float", "timestamp"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }
    _depth = _count = 0

    def scan_to_next_token(self) -> None:
        # Inside brackets a tab is white space, in YAML as in JSON, but PyYAML refuses it.
        super().scan_to_next_token()
        while self.flow_level and self.peek() == "\t":
            self.forward()
            super().scan_to_next_token()

    def compose_node(self, parent: yaml.Node | None, index: yaml.Node | int | None) -> yaml.Node:
        # Checked while parsing, which would otherwise take seconds or overflow the stack.
        self._depth, self._count = self._depth + 1, self._count + 1
        _check_limits(self._count, self._depth)
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_document(self, node: yaml.Node) -> object:
        # Checked again through aliases, by which a few lines can stand for billions of values, or for a cycle.
        waiting, count = [(node, 1)], 0
        while waiting:
            each, depth = waiting.pop()
            count += 1
            _check_limits(count, depth)
            if isinstance(each, yaml.MappingNode):
                _check_keys(each)
                waiting += [(part, depth + 1) for pair in each.value for part in pair]
            elif isinstance(each, yaml.SequenceNode):
                waiting += [(part, depth + 1) for part in each.value]
        return super().construct_document(node)


_Loader.add_implicit_resolver("tag:yaml.org,2002:int", _INT, list("-+0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:float", _FLOAT, list("-+.0123456789"))
_Loader.add_implicit_resolver("tag:yaml.org,2002:null", re.compile("None$"), ["N"])
_Loader.add_constructor("tag:yaml.org,2002:int", lambda loader, node: int(node.value))


def _check_limits(count: int, depth: int) -> None:
    if count > MAX_VALUES or depth > MAX_DEPTH:
        raise yaml.YAMLError(f"it has over {MAX_VALUES:,} values or is nested more than {MAX_DEPTH} deep")


def _check_keys(mapping: yaml.MappingNode) -> None:
    seen = set()
    for key, _ in mapping.value:
        if not isinstance(key, yaml.ScalarNode):
            raise yaml.YAMLError(f"the key on line {key.start_mark.line + 1} is not a name")
        if key.value in seen:
            raise yaml.YAMLError(f"{key.value!r} is set again on line {key.start_mark.line + 1}")
        seen.add(key.value)


def parse(text: str | bytes, source: str) -> Any:
    """The value of a YAML document.

    Args:
        text: The document. Bytes are UTF-8, or UTF-16 with a byte-order mark.
        source: What an error calls the document.
    """
    try:
        return yaml.load(text, _Loader)
    except yaml.reader.ReaderError as error:
        raise ConfigError(f"{source} is not UTF-8 text (position {error.position}). Save it as UTF-8.") from None
    except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:  # The last four: `!!tag`s.
        # PyYAML's message gives the line and quotes it. Here it is put on one line, without the caret.
        message = re.sub(r'\s+in "<\w+ string>",', " on", str(error))
        message = re.sub(r":\n +(.*)\n +\^", lambda quote: f" ({quote[1]!r})", message).replace("\n", ", ")
        raise ConfigError(f"{source} is not valid YAML: {message}.") from None


def read(path: PathLike) -> Json:
    """The fields in the config file at `path`."""
    try:
        data = read_bytes(locate(path), MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Could not read {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is over the size limit of {MAX_BYTES:,} bytes for a config file.")
    content = parse(data, str(path))
    if content is not None and not isinstance(content, dict):
        raise ConfigError(f"{path} must hold `field: value` lines, not {content!r:.60}.")
    return content or {}
