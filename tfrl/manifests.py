"""Checks a checkpoint's manifest, and finds what it names. Names in it are looked up, never imported."""

import contextlib
import re
import sys
from collections.abc import Iterable, Iterator, Mapping

import keras
import numpy as np

from tfrl import migrations, registry, spaces
from tfrl.config import Config
from tfrl.config.sections import check_id
from tfrl.envs.ids import PETTINGZOO_PACKAGES, is_id
from tfrl.envs.making import fixed_num_envs, takes_settings
from tfrl.envs.tasks import shares_env_config
from tfrl.errors import CheckpointError
from tfrl.models.layer_state import KerasSettings, made_as
from tfrl.policy.policy import Policy
from tfrl.policy.saving import FEATURES
from tfrl.storage.paths import PathLike
from tfrl.storage.state import Json
from tfrl.training.algorithm import Algorithm

_VERSIONED, _GAME_MAKERS = re.compile(r"[\w.]+_v\d+"), ("env", "parallel_env", "raw_env")
MODEL_FEATURES = f"model.{FEATURES}"


def check_form(manifest: Json, path: PathLike) -> None:
    """Raises unless a manifest's parts have the form that the code here takes for granted."""
    try:
        for name in ("observation_space", "action_space"):
            spaces.from_json(manifest[name])
        names = [manifest["arrays"]["file"], manifest["arrays"]["sha256"], *manifest["unsaved_fields"]]
        for part in ("policy", "algorithm") if "algorithm" in manifest else ("policy",):
            names += [manifest[part]["name"], str(manifest[part]["built_in"])]
        range(manifest.get("revision", 0))
        names += _keras_settings(manifest)
        names += [each["name"] for group in manifest.get("callbacks", {}).values() for each in group]
        names += [manifest["config_class"], *(place["kind"] for place in manifest.get("array_places", ()))]
        if "algorithm" in manifest:
            int(manifest["counters"]["env_steps"])
        for own in manifest.get("policies", ()):
            check_form(own | {"arrays": manifest["arrays"]}, path)
            check_id(own["id"], "a policy's id")
            names += [] if own["added"] is None else [*own["added"]["own"], str(own["added"]["train"])]
        if not all(isinstance(name, str) for name in [*names, *manifest["config"].keys()]):
            raise TypeError("a name is not text")
        if manifest.get("config_built_in") and registry.built_in(manifest["config_class"], Config) is None:
            raise ValueError("config_class names no config")
    except (AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise CheckpointError(f"The checkpoint {path} is damaged: its manifest makes no sense ({error!r}).") from None


def checked_for(policy: Policy, manifest: Json, path: PathLike) -> Json:
    """The manifest of a run whose one policy is of this one's class, brought up to date."""
    check_form(manifest, path)
    name, saved = type(policy).__name__, manifest["policy"]["name"]
    if "algorithm" not in manifest or "policies" in manifest or saved != name:
        raise CheckpointError(f"{path} is not the checkpoint of a run with one {name}: it has a {saved}.")
    return migrations.migrated(manifest)


def with_features(manifest: Json, features: object, path: PathLike) -> Json:
    """The manifest as if it had held a bandit's Keras model."""
    if MODEL_FEATURES not in manifest["unsaved_fields"]:
        if features is not None:
            raise CheckpointError(f"{path} was not saved with a Keras model as its features, so it takes no features=.")
        return manifest
    if not isinstance(features, keras.Layer):
        raise CheckpointError(
            f"{path} was saved with a Keras model as its features, and a checkpoint has no code. "
            "Pass that model, or one built like it, as features=. Its weights are in the checkpoint."
        )
    config = manifest["config"] | {"model": manifest["config"]["model"] | {FEATURES: features}}
    return manifest | {
        "config": config,
        "unsaved_fields": [n for n in manifest["unsaved_fields"] if n != MODEL_FEATURES],
    }


def saved_fields(manifest: Json, overrides: Json, path: PathLike) -> Json:
    fields = dict(manifest["config"])
    fields.pop("ray_address", None)  # A checkpoint must not choose where this process connects.
    for name in manifest["unsaved_fields"]:
        if name not in overrides:
            raise CheckpointError(f"{path} was saved with a Python object as its {name}. Pass {name}= to load it.")
    if "env" in overrides:
        if fixed_num_envs(overrides["env"]) is not None:
            fields.pop("num_envs", None)
            fields["gym_env_vectorize_mode"] = "sync"
        own, given = fields.get("env"), overrides["env"]
        # In place of a name, a function that takes no settings has its own.
        has_its_own = own is not None and callable(given) and not takes_settings(given, fields.get("env_config", {}))
        if has_its_own or not shares_env_config(own, given):
            fields.pop("env_config", None)
    elif fields["env"] is not None:
        check_saved_env(fields["env"], path)
    return fields


def check_saved_env(env_id: str, path: PathLike) -> None:
    """The name "module:Name" imports a module, and may call a function. A checkpoint must be able to do neither."""
    module, _, name = env_id.rpartition(":")
    if module.partition(".")[0] in PETTINGZOO_PACKAGES and _VERSIONED.fullmatch(module) and name in _GAME_MAKERS:
        return
    if module not in ("", "ale_py", "minigrid", *sys.modules) or not is_id(env_id):
        raise CheckpointError(
            f"{path} was trained on {env_id!r}. Loading imports nothing that a checkpoint names, and calls nothing: "
            f"if you trust {module!r}, pass env={env_id!r}."
        )


def _keras_settings(manifest: Json) -> KerasSettings:
    return KerasSettings.current()._replace(**manifest.get("keras", {}))


@contextlib.contextmanager
def as_it_was_made(manifest: Json) -> Iterator[None]:
    with _keras_settings(manifest).applied(), made_as(str(manifest.get("trainable", ""))):
        yield


def saved_policy(
    manifest: Json,
    policy_class: type[Policy],
    state: Mapping[str, np.ndarray],
    given: Mapping[str, object] = {},
) -> Policy:
    """A new policy under the saved config. `given` stands in for what the checkpoint could not hold."""
    config, name = policy_class.get_default_config(), manifest["config_class"]
    if type(config).__name__ != name and manifest["config_built_in"] and name != "Config":
        config = (registry.built_in(name, Config) or Config)()
    config.training(policy_class=policy_class).with_saved_fields(manifest["config"])
    config.with_saved_fields({name: given[name] for name in manifest["unsaved_fields"] if name in given})
    observation_space, action_space = (
        spaces.from_json(manifest[f"{name}_space"]) for name in ("observation", "action")
    )
    return policy_class(*policy_class.saved_spaces(observation_space, action_space, state), config)


def algorithm_class_of(saved: Json, path: PathLike) -> type[Algorithm]:
    name = saved["name"]
    found = registry.built_in(name, Algorithm) if saved["built_in"] else None
    if found := found or registry.users_own(name, Algorithm, saved.get("module")):
        return found
    whose = "an algorithm of your own" if not saved["built_in"] else "the algorithm"
    raise CheckpointError(f"{path} was saved by {whose}, {name!r}. Define or import that class before loading.")


def policy_class_of(manifest: Json, usual: type[Policy] | None, path: PathLike) -> type[Policy]:
    """`usual` is that of the checkpoint's algorithm. A built-in class never stands in for a user's namesake."""
    saved = manifest["policy"]
    if saved["built_in"] and (found := registry.built_in(saved["name"], Policy)):
        return found
    if usual is not None and usual.__name__ == saved["name"] and not registry.is_built_in(usual):
        return usual
    raise CheckpointError(
        f"{path} was saved by {saved['name']}, and a checkpoint has no code. Pass policy_class={saved['name']}."
    )


def member_class_of(manifest: Json, others: Iterable[Policy], path: PathLike) -> type[Policy]:
    """That of one among several policies."""
    name, module = manifest["policy"]["name"], manifest["policy"].get("module")
    known = (type(policy) for policy in others if not registry.is_built_in(type(policy)))
    usual = next((each for each in known if each.__name__ == name), registry.users_own(name, Policy, module))
    if usual is None and not manifest["policy"]["built_in"]:
        raise CheckpointError(
            f"{path} holds a policy of your own, {name!r}. Define or import that class before loading."
        )
    return policy_class_of(manifest, usual, path)
