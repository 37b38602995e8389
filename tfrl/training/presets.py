"""Tuned settings: one YAML file for each algorithm, with an entry for each task."""

import functools
import re
import sys
from collections.abc import Container
from pathlib import Path

from tfrl.config import Config, files
from tfrl.config.options import copy_plain
from tfrl.envs.ids import is_atari
from tfrl.envs.making import fixed_num_envs, takes_settings
from tfrl.errors import ConfigError, suggest
from tfrl.storage.state import Json

# A game of PettingZoo's, by its id or its module. Its preset has a short name, such as "tictactoe_v3".
_GAME = re.compile(r"^(?:classic/|mpe/|pettingzoo\.classic\.)(\w+)[-_]v(\d+)(?::env)?$")


@functools.cache
def presets_of(algorithm: type) -> Json:
    """Those in `presets/<name>.yaml` beside the file of an algorithm's class, or of the nearest base that has one."""
    for cls in algorithm.__mro__:
        source = getattr(sys.modules.get(cls.__module__), "__file__", None)
        if source is not None and (file := Path(source).parent / "presets" / f"{cls.__name__.lower()}.yaml").is_file():
            return files.read(file)
    return {}


def find_preset(algorithm: type, name: str) -> Json | None:
    """A preset's fields, or None. A tensor environment shares its namesake's, and every Atari game has "Atari"."""
    presets = presets_of(algorithm)
    if name in presets:
        return {"env": name} | copy_plain(presets[name])
    for preset in presets.values():  # One for a PettingZoo environment has a short name, and gives the full one.
        if preset.get("env") == name and ":" in name and name.rpartition(":")[2].isidentifier():
            return copy_plain(preset)
    game = _GAME.sub(r"\1_v\2", name)
    for shared in (name.rpartition(":")[2], name.removeprefix("tfrl/"), game, "Atari" if is_atari(name) else None):
        if shared in presets:
            return copy_plain(presets[shared]) | {"env": name}
    return None


def get_preset(algorithm: type, name: str) -> Json:
    preset = find_preset(algorithm, name) if isinstance(name, str) else None
    if preset is None:
        known = presets_of(algorithm)
        hint = suggest(name, known) if known else "It has none."
        raise ConfigError(f"{algorithm.__name__} has no preset {name!r}. {hint}")
    return preset


def preset_config(algorithm: type, config: Config, name: str, env: object, overrides: Container[str]) -> Config:
    """Sets a preset in an algorithm's default `config`, as far as it fits `env`, which may be another task's."""
    preset = get_preset(algorithm, name)
    if not isinstance(env, str | None) and not takes_settings(env, preset.get("env_config", {})):
        preset.pop("env_config", None)
    config.set_fields(preset)
    if (count := fixed_num_envs(env)) is not None and "num_envs" in config and "num_envs" not in overrides:
        if "rollout_fragment_length" in config:  # A sample keeps its number of steps.
            config.rollout_fragment_length = max(config.rollout_fragment_length * config.num_envs // count, 1)
        config.num_envs = count
    return config
