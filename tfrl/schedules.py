"""Values that change with the number of environment steps sampled."""

import math
import numbers
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any, TypeAlias, cast

import numpy as np

from tfrl.errors import ConfigError, suggest

Schedule: TypeAlias = float | list[list[float]] | dict[str, Any]
"""The type of a setting that may change during a run, such as `lr`.

A schedule counts the environment steps that have been sampled, and moves once for each sample. It is one of:

- A number, which stays as it is.
- `[[step, value], ...]`, which runs in straight lines between the points, and is level outside them.
- `{"type": "ExponentialSchedule", "initial_p": 1.0, "decay_rate": 0.1, "schedule_timesteps": 10_000}`, which starts at
  `initial_p`, and is multiplied by `decay_rate` over each `schedule_timesteps`.

RLlib's `ConstantSchedule`, `LinearSchedule` and `PiecewiseSchedule` are accepted as such dicts too.

Example:
    ```python
    ppo = tfrl.PPO("CartPole-v1", lr=[[0, 1e-3], [100_000, 1e-4]])
    ```
"""

# Each dict form's keys and defaults, under RLlib's names. `...` marks a required key.
_FORMS: dict[str, dict[str, Any]] = {
    "ConstantSchedule": {"value": ...},
    "PiecewiseSchedule": {"endpoints": ..., "outside_value": None},
    "LinearSchedule": {"schedule_timesteps": ..., "initial_p": 1.0, "final_p": ...},
    "ExponentialSchedule": {"schedule_timesteps": ..., "initial_p": 1.0, "decay_rate": 0.1},
}


def as_number(value: Any, name: str) -> float:
    """`value` as a finite float. Booleans and text are refused."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool) and -1e308 < cast(float, value) < 1e308:
        return float(value)
    raise ConfigError(f"{name} must be a finite number, not {value!r}.")


def parse(value: Any, name: str) -> Schedule:
    """Checks a schedule and gives it in its plain JSON form."""
    if isinstance(value, Mapping):
        return _parse_dict(dict(value), name)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, str) or not isinstance(value, Sequence):
        return as_number(value, name)
    if not value or not all(isinstance(point, list | tuple) and len(point) == 2 for point in value):
        raise ConfigError(f"{name} must be a number or a schedule, [[step, value], ...], not {value!r}.")
    points = [[as_number(step, f"A step of {name}"), as_number(level, name)] for step, level in value]
    if points[0][0] < 0 or any(later[0] <= earlier[0] for earlier, later in pairwise(points)):
        raise ConfigError(f"The steps of the schedule for {name} must rise from 0 or more: {value!r}.")
    return [[int(step) if step.is_integer() else step, level] for step, level in points]


def _parse_dict(given: dict[str, Any], name: str) -> Schedule:
    kind = str(given.pop("type", None))
    if kind not in _FORMS:
        raise ConfigError(f"{name} has an unknown schedule type {kind!r}. {suggest(kind, _FORMS)}")
    form = {**_FORMS[kind], **given}
    for key, value in form.items():
        if key not in _FORMS[kind]:
            raise ConfigError(f"{name}: a {kind} has no {key!r}. {suggest(key, _FORMS[kind])}")
        if value is ...:
            raise ConfigError(f"{name}: a {kind} needs {key!r}.")
    if kind == "PiecewiseSchedule":
        points = parse(form["endpoints"], name)
        if not isinstance(points, list):
            raise ConfigError(f"{name}: endpoints must be [[step, value], ...].")
        if form["outside_value"] is not None and form["outside_value"] != points[-1][1]:
            points.append([points[-1][0] + 1, as_number(form["outside_value"], name)])
        return points
    form = {key: as_number(value, f"{name}.{key}") for key, value in form.items()}
    if kind == "ConstantSchedule":
        return form["value"]
    if kind == "LinearSchedule":
        return parse([[0, form["initial_p"]], [form["schedule_timesteps"], form["final_p"]]], name)
    if form["schedule_timesteps"] <= 0 or not 0 < form["decay_rate"] <= 1:
        raise ConfigError(f"{name} needs schedule_timesteps above 0 and a decay_rate in (0, 1].")
    return {"type": kind, **form}


def levels(schedule: Schedule) -> list[float]:
    """The values that a parsed schedule names, for range checks."""
    if isinstance(schedule, dict):
        return [schedule["initial_p"]]
    return [level for _, level in schedule] if isinstance(schedule, list) else [schedule]


def value_at(schedule: Schedule, step: Any) -> Any:
    """A parsed schedule's value at `step`, as a float64 tensor. It is level outside its points."""
    import tensorflow as tf  # Configs are parsed without TensorFlow.

    step = tf.cast(step, tf.float64)
    if isinstance(schedule, dict):
        rate = math.log(schedule["decay_rate"]) / schedule["schedule_timesteps"]
        return schedule["initial_p"] * tf.exp(rate * step)
    value = tf.constant(levels(schedule)[0], tf.float64)
    if isinstance(schedule, list):
        for (start, first), (end, last) in pairwise(schedule):
            share = tf.minimum((step - start) / (end - start), 1.0)
            value = tf.where(step >= start, first * (1 - share) + last * share, value)
    return value


def number_at(schedule: Schedule, step: float) -> float:
    """`value_at`, for code that runs outside TensorFlow."""
    if isinstance(schedule, dict):
        return schedule["initial_p"] * schedule["decay_rate"] ** (step / schedule["schedule_timesteps"])
    return float(np.interp(step, *np.array(schedule).T)) if isinstance(schedule, list) else schedule
