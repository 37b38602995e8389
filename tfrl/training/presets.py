"""Tuned settings: one YAML file for each algorithm, with an entry for each task."""

import functools
from pathlib import Path
from typing import Any

import tfrl
from tfrl.config import files
from tfrl.config.options import copy_plain
from tfrl.envs.atari import is_atari
from tfrl.errors import ConfigError, suggest

_FOLDER = Path(tfrl.__file__).parent / "algorithms" / "presets"


@functools.cache
def _read(algorithm: str) -> dict[str, Any]:
    file = _FOLDER / f"{algorithm.lower()}.yaml"
    return files.read(file) if file.exists() else {}


def presets_of(algorithm: type) -> dict[str, Any]:
    """The presets of an algorithm class, or of the built-in one that it extends."""
    built_in = next(cls for cls in algorithm.__mro__ if cls.__module__.startswith("tfrl."))
    return _read(built_in.__name__)


def find_preset(algorithm: type, name: str) -> dict[str, Any] | None:
    """A preset's fields, or None. A tensor environment shares its namesake's, and every Atari game has "Atari"."""
    presets = presets_of(algorithm)
    if name in presets:
        return {"env": name} | copy_plain(presets[name])
    for shared in (name.rpartition(":")[2], name.removeprefix("tfrl/"), "Atari" if is_atari(name) else None):
        if shared in presets:
            return copy_plain(presets[shared]) | {"env": name}
    return None


def get_preset(algorithm: type, name: str) -> dict[str, Any]:
    preset = find_preset(algorithm, name) if isinstance(name, str) else None
    if preset is None:
        known = presets_of(algorithm)
        hint = suggest(name, known) if known else "It has none."
        raise ConfigError(f"{algorithm.__name__} has no preset {name!r}. {hint}")
    return preset
