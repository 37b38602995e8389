"""Whether an environment is the one that a saved run had. A checkpoint holds no code, only the name of a class."""

from collections.abc import Mapping
from typing import cast

from tfrl.config import Config
from tfrl.config.options import same_setting
from tfrl.envs.ids import is_id
from tfrl.envs.making import takes_settings

ENV_CLASS = "env_class"  # In a manifest.


def shares_env_config(own: object, given: object) -> bool:
    """Whether the `env_config` of a run on `own` applies to `given`. It imports nothing.

    An id shares it only with itself, and an environment that is made already takes no settings. Code can be given in
    several ways, and a checkpoint cannot hold it, so there `own` is None. Only two names, or two callables, are known
    to differ.
    """
    if isinstance(given, str):
        module, _, name = given.rpartition(":")
        return own == given or (bool(module) and name.isidentifier() and not isinstance(own, str))
    return callable(given) and (own == given or not callable(own))


def env_class(config: Config) -> dict[str, str]:
    """What a manifest says of an environment that was given as a class. Of a function, the name would tell nothing."""
    return {ENV_CLASS: config.env.__name__} if isinstance(config.env, type) else {}


def class_change(manifest: Mapping[str, object], config: Config) -> tuple[object, str] | None:
    """The names of the saved environment's class and of that in `config`, if both are known and they differ."""
    old, new = manifest.get(ENV_CLASS), env_class(config).get(ENV_CLASS)
    return (old, new) if old and new and old != new else None


def task_changes(saved: Mapping[str, object], config: Config) -> set[str]:
    """Which of `env` and `env_config` make `config` another task than that of the `saved` settings.

    An object, or a function that cannot take the saved `env_config`, is taken to have those settings built in.
    """
    names = {"env"} if is_id(config.env) else set()
    settings = cast(Mapping[str, object], saved.get("env_config", {}))
    if config.env_config or isinstance(config.env, str) or takes_settings(config.env, settings):
        names.add("env_config")
    return {name for name in names & saved.keys() if not same_setting(saved[name], config[name])}
