"""Lists a config's settings with their descriptions, for `help()` and the manual."""

import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from tfrl.config.options import Option


class Setting(NamedTuple):
    name: str
    default: object
    description: str


def settings_of(options: Mapping[str, Option], values: Mapping[str, object] = {}) -> Iterator[Setting]:
    """One for each option, or for each key of a dict of settings, as in `model.use_lstm`.

    Args:
        options: Those of a config, or of its class.
        values: Defaults in place of the options' own.
    """
    for name, option in options.items():
        default = values.get(name, option.default)
        if option.keys is not None and isinstance(default, Mapping):
            yield from (Setting(f"{name}.{key}", default[key], each.help) for key, each in option.keys.items())
        else:
            yield Setting(name, default, (option.help + " A number or a schedule." * option.is_schedule).strip())


def own_first(options: Mapping[str, Option], config_class: type) -> dict[str, Option]:
    """`options`, from those that only `config_class` has to those that all its bases share."""
    shared = [getattr(base, "options", ()) for base in config_class.__mro__]
    return dict(sorted(options.items(), key=lambda item: sum(item[0] in names for names in shared)))


def list_settings_in_doc(cls: type, docstring: str | None, settings: Callable[..., Iterator[Setting]]) -> None:
    """Makes `help(cls)` show `settings(cls)` after `docstring`."""
    cls.__doc__ = _DocWithSettings(docstring or "", settings)  # type: ignore[assignment]


class _DocWithSettings:
    """A `__doc__` that is written when it is read, since `get_default_config` may use names that are defined later."""

    def __init__(self, docstring: str, settings: Callable[..., Iterator[Setting]]) -> None:
        self._docstring, self._settings = docstring, settings

    def __get__(self, instance: object, owner: type) -> str:
        try:
            settings = list(self._settings(owner))
        except Exception:  # A user's abstract class may have no config yet, and its docstring must still be readable.
            return self._docstring
        lines = [inspect.cleandoc(self._docstring), "", "Settings, with their defaults:"]
        for name, default, description in settings:
            lines.append(f"    {name} = {getattr(default, '__name__', None) or repr(default)}")
            lines += textwrap.wrap(description, 110, initial_indent=" " * 8, subsequent_indent=" " * 8)
        return "\n".join(lines).strip()
