"""What a checkpoint says about a policy."""

import math
import re
from collections.abc import Mapping, Sequence

import keras
import numpy as np

from tfrl import __version__, migrations, registry, spaces
from tfrl.config import Config
from tfrl.errors import NonFiniteError
from tfrl.exploration.base import saved_name
from tfrl.policy import probes
from tfrl.policy.parts import Parts
from tfrl.storage.state import Arrays, Json

FEATURES = "features"
PROBES = "probes"
_OF_A_POLICY = re.compile(r"(?:policies/\d+/)?policy/(.*)")


def check_finite(arrays: Arrays) -> None:
    """Refuses to save a broken policy over a sound one. `arrays` are a checkpoint's, by name."""
    for path, array in arrays.items():
        name = match[1] if (match := _OF_A_POLICY.fullmatch(path)) else None
        if name is None or array.dtype.kind != "f" or name.startswith("refit/"):  # There, NaN is a missing value.
            continue
        array = np.asarray(array)
        is_weight = name.startswith(("model/", "target/", "optimizer/"))  # Elsewhere an infinity may be meant.
        if np.isnan(array).any() or (is_weight and np.isinf(array).any()):
            raise NonFiniteError(f"The policy's variable {name} is not finite (NaN or infinite), so it is not saved.")


def probe_arrays(policies: Sequence[Parts]) -> Arrays:
    """The probes of a checkpoint's policies, in its order."""
    return {
        f"{PROBES}/{i}/{name}": each for i, parts in enumerate(policies) for name, each in probes.record(parts).items()
    }


def described(policy_class: type, settings: Config, parts: Parts) -> Json:
    """A policy's manifest. The fields that JSON cannot hold are listed, for `load` to ask for."""
    config, unsaved = {}, []
    fields = settings.to_dict()
    if isinstance((fields.get("model") or {}).get(FEATURES), keras.Layer):  # Its weights are among the policy's.
        del fields["model"][FEATURES]
        unsaved.append(f"model.{FEATURES}")
    for name, value in fields.items():
        try:
            config[name] = _as_json(value, classes_by_name=name == "exploration_config")
        except TypeError:
            unsaved.append(name)
    config.pop("policy_class", None)
    return {
        "tfrl_version": __version__,
        "revision": migrations.REVISION,
        "policy": identity(policy_class),
        "config_class": type(settings).__name__,
        "config_built_in": registry.is_built_in(type(settings)),
        "config": config,
        "unsaved_fields": [name for name in unsaved if name != "policy_class"],
        "observation_space": spaces.to_json(parts.codec.observation_space),
        "action_space": spaces.to_json(parts.codec.action_space),
        "keras": parts.keras_settings._asdict(),
        "trainable": parts.first_flags,
    }


def identity(cls: type) -> Json:
    """The module only tells apart classes of one name that are defined already. Loading never imports it."""
    return {"name": cls.__name__, "built_in": registry.is_built_in(cls), "module": cls.__module__}


def _as_json(value: object, classes_by_name: bool) -> object:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(each, classes_by_name) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each, classes_by_name) for each in value]
    if classes_by_name and isinstance(value, type):
        return saved_name(value)
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError
