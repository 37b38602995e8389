"""A config's callbacks in a checkpoint, which holds no code."""

import inspect
from collections.abc import Mapping

from tfrl.errors import CheckpointError
from tfrl.storage.paths import PathLike
from tfrl.storage.state import Json, State
from tfrl.training.built_in_callbacks import EarlyStopping, Evaluate, Export, InfoMetrics
from tfrl.training.callbacks import Callback

_BUILT_IN = {each.__name__: each for each in (Evaluate, EarlyStopping, Export, InfoMetrics)}


def described(attached: Mapping[str, list[object]]) -> Json:
    """A config's callbacks for a manifest: each one's name, and if it is built in, its arguments."""

    def describe(callback: object) -> Json:
        if (kind := _class_of(callback)) not in _BUILT_IN.values():
            return {"name": kind.__name__}
        return {
            "name": kind.__name__,
            "arguments": {
                name: getattr(callback, name) for name in inspect.signature(kind).parameters if hasattr(callback, name)
            },
        }

    return {group: list(map(describe, callbacks)) for group, callbacks in attached.items()}


def restored(saved: Json, given: list[Callback] | None, path: PathLike) -> dict[str, list[object]]:
    """Undoes `described`. A `given` callback takes the place of its namesake. If that list is empty, none returns."""
    left, missing = list[object](given or ()), []

    def restore(each: Json) -> object:
        if namesake := next((one for one in left if _class_of(one).__name__ == each["name"]), None):
            left.remove(namesake)
            return namesake
        if "arguments" not in each:
            missing.append(each["name"])
            return None
        arguments = dict(each["arguments"])
        return _BUILT_IN[each["name"]](*arguments.pop("keys", ()), **arguments)

    groups = {name: list(map(restore, group)) for name, group in saved.items() if given != []}
    if missing:
        raise CheckpointError(
            f"{path} was saved with callbacks of your own in its config ({', '.join(missing)}), and a checkpoint has "
            "no code. Pass them as callbacks=[...], or callbacks=[] to go on with none at all."
        )
    return groups | {"own": groups.get("own", []) + left}


def for_other_task(states: State) -> State:
    """The callbacks' saved states, in which `EarlyStopping` has seen no return yet."""
    fresh = EarlyStopping(0).get_state()
    return {key: fresh if key.split()[0] == EarlyStopping.__name__ else state for key, state in states.items()}


def _class_of(callback: object) -> type:
    return callback if isinstance(callback, type) else type(callback)
