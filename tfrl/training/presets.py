"""Tuned settings: one YAML file for each algorithm, with an entry for each task."""

import functools
import sys
from pathlib import Path
from typing import Any

from tfrl.config import files
from tfrl.config.frozen import copy_plain
from tfrl.envs.atari import is_atari
from tfrl.errors import ConfigError, suggest


@functools.cache
def presets_of(algorithm: type) -> dict[str, Any]:
    """Those in `presets/<name>.yaml` beside the file of an algorithm's class, or of the nearest base that has one."""
    for cls in algorithm.__mro__:
        source = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if source is not None and (file := Path(source).parent / "presets" / f"{cls.__name__.lower()}.yaml").is_file():
            return files.read(file)
    return {}


def find_preset(algorithm: type, name: str) -> dict[str, Any] | None:
    """A preset's fields, or None. A tensor environment shares its namesake's, and every Atari game has "Atari"."""
    presets = presets_of(algorithm)
    if name in presets:
        return {"env": name} | copy_plain(presets[name])
    for preset in presets.values():  # One for a PettingZoo environment has a short name, and gives the full one.
        if preset.get("env") == name and ":" in name and name.rpartition(":")[2].isidentifier():
            return copy_plain(preset)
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
