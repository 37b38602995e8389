"""What a checkpoint says about a policy."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from tfrl import __version__, checkpoint
from tfrl.data import spaces
from tfrl.errors import NonFiniteError

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy


def contents(policy: "Policy") -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """(manifest, arrays). The fields that JSON cannot hold are listed, for `load` to ask for."""
    state = policy.get_state()
    for name, array in state.items():
        is_weight = name.startswith(("model/", "target/", "optimizer/"))  # Elsewhere an infinity may be meant.
        if array.dtype.kind == "f" and (np.isnan(array).any() or (is_weight and np.isinf(array).any())):
            raise NonFiniteError(f"The policy's variable {name} is not finite (NaN or infinite), so it is not saved.")
    config, unsaved = {}, []
    for name, value in policy.config.to_dict().items():
        try:
            config[name] = _as_json(value, classes_by_name=name == "exploration_config")
        except TypeError:
            unsaved.append(name)
    config.pop("policy_class", None)
    manifest = {
        "tfrl_version": __version__,
        "policy": {"name": type(policy).__name__, "built_in": is_built_in(type(policy))},
        "config_class": type(policy.config).__name__,
        "config": config,
        "unsaved_fields": [name for name in unsaved if name != "policy_class"],
        "observation_space": spaces.to_json(policy.observation_space),
        "action_space": spaces.to_json(policy.action_space),
    }
    return manifest, checkpoint.prefixed("policy", state)


def is_built_in(cls: type) -> bool:
    return cls.__module__.startswith("tfrl.")


def _as_json(value: Any, classes_by_name: bool) -> Any:
    if isinstance(value, np.generic | np.ndarray):
        value = value.tolist()
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {key: _as_json(each, classes_by_name) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_as_json(each, classes_by_name) for each in value]
    if classes_by_name and isinstance(value, type):
        return value.__name__
    if value is None or isinstance(value, str | int) or (isinstance(value, float) and math.isfinite(value)):
        return value
    raise TypeError
