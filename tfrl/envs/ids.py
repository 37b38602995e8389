"""From an environment's name to what makes it: ids of Gymnasium and of PettingZoo, and "module:callable"."""

import contextlib
import functools
import importlib
import importlib.util
import re
import sys
from collections.abc import Callable, Iterator

import gymnasium
from gymnasium.envs.registration import EnvSpec

from tfrl.envs import atari
from tfrl.errors import ConfigError, MissingExtraError, import_extra, suggest

PETTINGZOO_PACKAGES = ("pettingzoo", "mpe2")
# The package that registers the ids of each namespace in PettingZoo's registry.
_NAMESPACES = dict.fromkeys(("atari", "butterfly", "classic", "sisl"), "pettingzoo") | {"mpe": "mpe2"}


def source_of(env: object) -> object:
    """The spec or the callable that a name stands for. Anything but a name is given back as it is."""
    if not isinstance(env, str):
        return env
    return named_callable(env) or pettingzoo_maker(env) or spec_of(env)


def is_id(env: object) -> bool:
    """Whether `env` is a registered id, as opposed to "module:callable" or an object."""
    return isinstance(env, str) and named_callable(env) is None


def named_callable(env: object) -> Callable[..., object] | None:
    """The callable that `env` names as "module:callable". None for anything else, such as "module:id"."""
    if not isinstance(env, str):
        return None
    module, _, name = env.rpartition(":")
    if not module or not name.isidentifier():
        return None
    package = module.partition(".")[0]
    if package in PETTINGZOO_PACKAGES:
        import_extra(package, "pettingzoo", env)
    try:
        found = getattr(importlib.import_module(module), name, None)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Unknown environment {env!r}: {error}") from None
    is_registered = any(spec.name == name and spec.namespace is None for spec in gymnasium.registry.values())
    return found if callable(found) and not is_registered else None


def pettingzoo_maker(env_id: str) -> Callable[..., object] | None:
    """What makes an id of PettingZoo's registry, in its parallel form if it has one. None for any other id."""
    name = _after_imports(env_id)
    if name in gymnasium.registry:
        return None
    if package := _NAMESPACES.get(name.rpartition("/")[0]):
        import_extra(package, "pettingzoo", name)
    if (pettingzoo := sys.modules.get("pettingzoo")) is None:
        return None
    errors = import_extra("pettingzoo.env_registry.exceptions", "pettingzoo", name)
    for kind in ("parallel", "aec"):
        with contextlib.suppress(errors.PettingZooRegistryError):
            spec = pettingzoo.spec(kind, name)
            return functools.partial(_make_game, spec.make, spec.id)
    if package:
        raise ConfigError(f"Unknown environment {env_id!r}. {suggest(name, pettingzoo.aec_registry)}")
    return None


def _make_game(make: Callable[..., object], env_id: str, /, **env_config: object) -> object:
    with explaining_failure(env_id, bool(env_config)):
        return make(**env_config)


@contextlib.contextmanager
def explaining_failure(env_id: str, has_settings: bool) -> Iterator[None]:
    """Says why making an environment from its id failed, if a missing package or its `env_config` may be the cause."""
    try:
        yield
    except (gymnasium.error.DependencyNotInstalled, ImportError) as error:
        raise MissingExtraError(f"{env_id} needs a package that is missing: {error}") from error
    except Exception as error:
        if not has_settings:
            raise
        raise ConfigError(f"env_config does not suit {env_id}: {error!r}") from error


def spec_of(env_id: str) -> EnvSpec:
    """The Gymnasium spec of `env_id`, after importing the package that registers it."""
    try:
        return gymnasium.spec(_after_imports(env_id))
    except gymnasium.error.Error as error:
        hint = " For one that your own module registers, write MODULE:ID." if env_id.endswith(".py") else ""
        raise ConfigError(f"Unknown environment {env_id!r}: {error}{hint}") from None


def _after_imports(env_id: str) -> str:
    """The id without its "module:", once that module and any extra that registers the id are imported."""
    module, _, name = env_id.rpartition(":")
    if module == "ale_py" or re.match(r"ALE/|\w+NoFrameskip-v\d$", name):
        import_extra("ale_py", "atari", name)
    elif module == "minigrid" or name.startswith(("MiniGrid-", "BabyAI-")):
        import_extra("minigrid", "minigrid", name)
    try:
        if module:
            importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise ConfigError(f"Unknown environment {env_id!r}: {error}") from None
    # Nothing in an older Atari id, such as "Breakout-v4", says that it is one.
    if name not in gymnasium.registry and re.fullmatch(r"\w+-v[04]", name) and importlib.util.find_spec("ale_py"):
        importlib.import_module("ale_py")
    return name


def is_atari(env: object) -> bool:
    """Whether `env` is the id of an Atari game that gets the standard preprocessing."""
    with contextlib.suppress(ConfigError):
        return isinstance(env, str) and atari.is_standard(spec_of(env))
    return False
