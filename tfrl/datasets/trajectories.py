"""Reads the episodes of RLDS and the trajectories of TF-Agents, by their fields and without importing either.

In both, an episode has one more step than transitions. That last one holds the final observation and nothing else.
"""

import itertools
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.datasets.logged_steps import joined
from tfrl.datasets.validation import EPISODE_ID, TextRemover
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest

_RLDS = ("observation", "action", "reward", "is_last", "is_terminal")
_TF_AGENTS = ("observation", "action", "reward", "step_type", "next_step_type", "discount")
_FIRST, _LAST = 0, 2  # TF-Agents' step types.
_STEPS_AT_ONCE = 1024


def holds_episodes(source: Nest) -> bool:
    """Whether `source`, or each of its elements, is an episode or a step of RLDS or a trajectory of TF-Agents."""
    if isinstance(source, tf.data.Dataset):
        source = source.element_spec
    elif isinstance(source, list | tuple) and not hasattr(source, "_fields") and source:
        source = source[0]
    fields = _fields(source).keys()
    return "rewards" not in fields and ("steps" in fields or "is_last" in fields or "next_step_type" in fields)


def transitions_of(source: Nest, drops_any_text: bool) -> Columns | tf.data.Dataset:
    """A data set's columns; or for a `tf.data.Dataset`, a stream of them. See `TextRemover` for `drops_any_text`."""

    def episodes() -> Iterator[Columns]:
        return _transitions(_episodes(_runs(source)), TextRemover(drops_any_text))

    if (first := next(episodes(), None)) is None:
        raise DataError("The data is empty: no episode has a transition.")
    if not isinstance(source, tf.data.Dataset):
        return joined(list(episodes()))
    specs = nests.map_leaves(lambda leaf: tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype), first)
    stream = tf.data.Dataset.from_generator(episodes, output_signature=specs)
    is_endless = source.cardinality() == tf.data.INFINITE_CARDINALITY
    return stream.repeat() if is_endless else stream


def _fields(value: Nest) -> Mapping[str, Nest]:
    return (
        value if isinstance(value, Mapping) else {name: getattr(value, name) for name in getattr(value, "_fields", ())}
    )


def _arrays(steps: Nest) -> Columns:
    """The fields that are read, as nests of arrays, of a step, of a run of them, or of a list of either."""
    if isinstance(steps, list) or (isinstance(steps, tuple) and not _fields(steps)):
        return nests.map_leaves(lambda *leaves: np.stack(leaves), *map(_arrays, steps))
    fields = _fields(steps)
    names = _TF_AGENTS if "next_step_type" in fields else _RLDS
    if missing := [name for name in names if name not in fields]:
        raise DataError(f"The steps have no field {', '.join(missing)}; they have {', '.join(map(str, fields))}.")

    def plain(part: Nest) -> Nest:
        return {key: plain(each) for key, each in _fields(part).items()} or (
            tuple(map(plain, part)) if isinstance(part, tuple) else np.asarray(part)
        )

    return {name: plain(fields[name]) for name in (*names, *{"is_first"} & fields.keys())}


def _runs(source: Nest) -> Iterator[Iterable[Columns]]:
    """Yields each unbroken run of steps, as its consecutive parts [T, ...]."""
    if isinstance(source, tf.data.Dataset):
        fields = _fields(source.element_spec)
        if "steps" not in fields and (shape := fields.get("reward", tf.TensorSpec([])).shape) in ([], [1]):
            yield map(_arrays, (source.unbatch() if shape.rank else source).batch(_STEPS_AT_ONCE))
            return
    elif _fields(source):
        source = [source]
    elif "steps" not in _fields(source[0]) and _are_steps(parts := list(map(_arrays, source))):
        # As a driver gives them: at each time, one step of each of B environments.
        source = [nests.map_leaves(lambda *leaves: np.stack(leaves, parts[0]["reward"].ndim), *parts)]
    for element in source:
        steps = _fields(element).get("steps", element)
        if isinstance(steps, tf.data.Dataset):
            yield from _runs(steps)
        elif _fields(steps) or len(steps := list(steps)):
            run = _arrays(steps)
            batch = run if run["reward"].ndim > 1 else nests.map_leaves(lambda leaf: leaf[None], run)  # [B, T, ...]
            yield from ([_rows(batch, row)] for row in range(len(batch["reward"])))


def _are_steps(parts: list[Columns]) -> bool:
    """Whether each of `parts` is one time step, and not a run of them."""
    if not parts[0]["reward"].ndim:
        return True
    pairs = itertools.pairwise(parts)
    is_chain = "step_type" in parts[0] and len(parts) > 1 and parts[0]["reward"].ndim == 1
    return is_chain and all(np.array_equal(one["next_step_type"], other["step_type"]) for one, other in pairs)


def _rows(steps: Columns, index: int | slice) -> Columns:
    return nests.map_leaves(lambda leaf: leaf[index], steps)


def _episodes(runs: Iterable[Iterable[Columns]]) -> Iterator[Columns]:
    """Cuts runs of steps into episodes."""
    for run in runs:
        rest: list[Columns] = []
        for part in run:
            steps = joined([*rest, part])
            if "step_type" in steps:
                kinds, said = steps["step_type"][1:], steps["next_step_type"][:-1]
                if ((kinds != said) & ((kinds != _FIRST) | (said != _LAST))).any():
                    raise DataError(
                        "A trajectory's next_step_type is not the step_type that follows it. Give its steps in time "
                        "order, as [T, ...] or [B, T, ...]."
                    )
                is_first = kinds == _FIRST
            else:
                is_first = (steps["is_last"][:-1] != 0) | (steps.get("is_first", 0 * steps["is_last"])[1:] != 0)
            starts = [0, *(np.flatnonzero(is_first) + 1)]
            yield from (_rows(steps, slice(*pair)) for pair in itertools.pairwise(starts))
            rest = [_rows(steps, slice(starts[-1], None))]
        yield from rest


def _transitions(episodes: Iterable[Columns], without_text: TextRemover) -> Iterator[Columns]:
    has_final_steps = None  # TF-Agents' own are optional. The first episode tells.
    for number, steps in enumerate(episodes):
        count = len(steps["reward"])
        if "step_type" in steps:
            ends = steps["next_step_type"] == _LAST
            terminateds = ends & (steps["discount"] == 0)
            has_final_steps = not ends[-1] if has_final_steps is None else has_final_steps
        else:
            terminateds = np.append(steps["is_terminal"][1:] != 0, False)
            ends, has_final_steps = terminateds | np.append(steps["is_last"][1:] != 0, False), True
        count = int(ends.argmax()) + 1 if ends.any() else count
        # A step whose next observation was never logged is a transition only if it terminates.
        count -= has_final_steps and count == len(ends) and not terminateds[-1]
        obs = without_text(steps["observation"])
        rows = {"obs": obs, "actions": steps["action"], "rewards": steps["reward"], "terminateds": terminateds}
        rows |= {"truncateds": ends & ~terminateds, EPISODE_ID: np.full(len(ends), number)}
        if has_final_steps:
            rows["new_obs"] = nests.map_leaves(lambda leaf: np.concatenate([leaf[1:], leaf[-1:]]), obs)
        if count:
            yield _rows(rows, slice(count))
