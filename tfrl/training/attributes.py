"""What a user's algorithm or trainer holds, and a checkpoint saves unasked: replay buffers and Keras objects.

Each is named after its attribute, as "name", "name/key" in a list or a dict, or "trainer.name".
"""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import registry
from tfrl.errors import CheckpointError
from tfrl.graph.variables import as_tf
from tfrl.replay.buffer import ReplayBuffer
from tfrl.storage.state import Large, State
from tfrl.training.trainer import Trainer

_OF_TRAINER = "trainer."
_SAVED_KINDS = ReplayBuffer | keras.Layer | keras.Optimizer | keras.Variable | tf.Variable


def get_state(attributes: Mapping[str, object], trainer: Trainer) -> State:
    """Takes the algorithm's `attributes`."""
    own = {_OF_TRAINER + name: each for name, each in vars(trainer).items() if name != "replay"}
    state: State = {"buffers": {}, "variables": {}}
    for name, each in _held({**attributes, **own}).items():
        if isinstance(each, ReplayBuffer):
            settings = {"capacity": each.capacity, "alpha": each.alpha, "epsilon": each.epsilon}
            state["buffers"][name] = settings | {"class": type(each).__name__, "rows": Large(each.get_state())}
        elif variables := _variables(each, trainer):
            state["variables"][name] = [np.array(variable.numpy()) for variable in variables]
    return state


def set_state(algorithm: object, trainer: Trainer, state: State) -> None:
    """Takes that back. A plain `ReplayBuffer` that only a `training_step` would have made is made here."""

    def place_of(name: str) -> tuple[object, str, object]:
        holder, attribute = (
            (trainer, name.removeprefix(_OF_TRAINER)) if name.startswith(_OF_TRAINER) else (algorithm, name)
        )
        first = attribute.partition("/")[0]
        return holder, attribute, _held({first: getattr(holder, first, None)}).get(attribute)

    def refuse(holder: object, name: str) -> None:
        # One that the user's own `set_state` names is that method's concern.
        if name.removeprefix(_OF_TRAINER).partition("/")[0] not in registry.names_used(holder.__class__, "set_state"):
            raise CheckpointError(
                f"The saved {name!r} has no place that fits. Make and build it in __init__: give a model a "
                "keras.Input, and call an optimizer's build(variables)."
            )

    for name, saved in state.get("buffers", {}).items():
        holder, attribute, buffer = place_of(name)
        if buffer is None and "/" not in name and saved.get("class", "ReplayBuffer") == ReplayBuffer.__name__:
            buffer = ReplayBuffer(saved["capacity"], alpha=saved["alpha"], epsilon=saved["epsilon"])
            setattr(holder, attribute, buffer)
        if isinstance(buffer, ReplayBuffer):
            buffer.set_state(saved["rows"])
        else:
            refuse(holder, name)
    for name, values in state.get("variables", {}).items():
        holder, _, held = place_of(name)
        variables = _variables(held, trainer)
        if [tuple(each.shape) for each in variables] != [each.shape for each in values]:
            refuse(holder, name)
            continue
        for variable, value in zip(variables, values, strict=True):
            variable.assign(value)


def _held(attributes: Mapping[str, object]) -> dict[str, object]:
    found = dict(attributes)
    for name, held in attributes.items():
        items = held.items() if isinstance(held, dict) else enumerate(held) if isinstance(held, list | tuple) else ()
        found |= {f"{name}/{key}": each for key, each in items if isinstance(each, _SAVED_KINDS)}
    return {name: each for name, each in found.items() if isinstance(each, _SAVED_KINDS)}


def _variables(held: object, trainer: Trainer) -> list[tf.Variable]:
    """Those that are not the policy's, which saves its own."""
    known = trainer.policy.parts.variables.identities()
    found = [held] if isinstance(held, keras.Variable | tf.Variable) else getattr(held, "variables", [])
    return [each for each in map(as_tf, found) if id(each) not in known]
