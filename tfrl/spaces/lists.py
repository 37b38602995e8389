"""Lists of varying length. Inside tfrl a `Sequence` is its items, padded to a stated maximum, and a mask."""

from collections.abc import Iterator, Mapping

import numpy as np
from gymnasium import spaces
from gymnasium.vector.utils import batch_space

from tfrl import nests
from tfrl.errors import ConfigError, DataError, UnsupportedSpaceError, suggest
from tfrl.nests import Nest
from tfrl.spaces.structure import Path, describe, leaves, pack, pick, zeros

ITEMS, PRESENT = "items", "mask"
WHOLE = "obs"  # The key, in a setting, of an observation that has no keys.


class PaddedList(spaces.Dict):
    """{"items": `item` with a leading axis of `max_length`, "mask": which of those are real}."""

    def __init__(self, item: spaces.Space, max_length: int, is_stacked: bool) -> None:
        list(leaves(item, "item of a Sequence"))  # Raises for what a list cannot hold.
        super().__init__({ITEMS: _repeated(item, max_length), PRESENT: spaces.MultiBinary(max_length)})
        self.item, self.max_length, self.is_stacked = item, max_length, is_stacked

    def fill(self, given: Nest, name: str) -> dict[str, Nest]:
        """One list, as a sequence of items or, as `Sequence(stack=True)` has it, as arrays [length, ...]."""
        if isinstance(given, Mapping) and given.keys() == {ITEMS, PRESENT}:
            return dict(given)
        is_columns = isinstance(given, Mapping) or (self.is_stacked and isinstance(self.item, spaces.Tuple))
        padded, length = [], 0
        for path, leaf in leaves(self.item):
            try:
                values = np.asarray(pick(given, path) if is_columns else [pick(each, path) for each in given])
                length, shape = len(values), leaf.shape or ()
                values = values.reshape(length, *shape)
            except (LookupError, TypeError, ValueError) as error:
                raise DataError(f"{name} must be a list of items in {self.item}: {error}") from None
            if length > self.max_length:
                raise DataError(f"{name} has {length} items, but model.max_lengths allows {self.max_length}.")
            blank = zeros(leaf, self.max_length - length)
            padded.append(np.concatenate([values, blank]) if length else blank)
        return {ITEMS: pack(self.item, iter(padded)), PRESENT: (np.arange(self.max_length) < length).astype(np.int8)}


def key_of(path: Path) -> str:
    """The key by which settings such as `model.max_lengths` name the part of the observation at `path`."""
    return "/".join(map(str, path)) or WHOLE


def with_padding(space: spaces.Space, max_lengths: Mapping[str, int]) -> spaces.Space:
    """An observation space with a `PaddedList` for each `Sequence`. One that has none is returned as it is."""

    def convert(part: spaces.Space, path: Path) -> spaces.Space:
        if isinstance(part, spaces.Sequence):
            if key_of(path) not in max_lengths:
                raise UnsupportedSpaceError(
                    f"The {describe('observation space', path)} is a Sequence, which is padded to a length that you "
                    f"state: model={{'max_lengths': {{{key_of(path)!r}: ...}}}}. For a bandit, pad it in a wrapper."
                )
            return PaddedList(part.feature_space, max_lengths[key_of(path)], part.stack)
        children = dict(_children(part))
        changed = {key: convert(child, (*path, key)) for key, child in children.items()}
        if all(changed[key] is child for key, child in children.items()):
            return part
        return spaces.Tuple(changed.values()) if isinstance(part, spaces.Tuple) else spaces.Dict(list(changed.items()))

    result = convert(space, ())
    known = {key_of(path): part.max_length for path, part in lists_in(result)}
    for key, length in max_lengths.items():
        if key not in known:
            hint = suggest(key, known) if known else "It has none."
            raise ConfigError(f"model.max_lengths names {key!r}, which is no Sequence of the observation. {hint}")
        if length != known[key]:
            raise ConfigError(f"model.max_lengths has {length} for {key!r}, which is padded to {known[key]} already.")
    return result


def lists_in(space: spaces.Space, path: Path = ()) -> Iterator[tuple[Path, PaddedList]]:
    """Yields the path and the space of each `PaddedList` in `space`."""
    if isinstance(space, PaddedList):
        yield path, space
    for key, child in _children(space):
        yield from lists_in(child, (*path, key))


def pad(lists: list[tuple[Path, PaddedList]], value: Nest, name: str, lead: int) -> Nest:
    """Pads the lists in `value`, unless they are padded already.

    Args:
        lists: Where the lists are, from `lists_in`.
        value: An observation, or a batch of them.
        name: What errors call it.
        lead: Its number of batch axes.
    """

    def filled(space: PaddedList, given: Nest, name: str, lead: int) -> Nest:
        if not lead or (isinstance(given, Mapping) and given.keys() == {ITEMS, PRESENT}):
            return space.fill(given, name)
        if isinstance(given, Mapping) or not hasattr(given, "__len__") or not len(given):
            raise DataError(f"{name} must hold one list for each row.")
        return nests.map_leaves(lambda *rows: np.stack(rows), *(filled(space, row, name, lead - 1) for row in given))

    def replaced(part: Nest, rest: Path, path: Path, space: PaddedList) -> Nest:
        if not rest:
            return filled(space, part, describe(name, path), lead)
        try:
            inner = part[rest[0]]
        except (LookupError, TypeError):
            return part  # The check of the whole names what is missing.
        twin = dict(part) if isinstance(part, Mapping) else list(part)
        twin[rest[0]] = replaced(inner, rest[1:], path, space)  # type: ignore[index]
        return twin if isinstance(twin, dict) else tuple(twin)

    for path, space in lists:
        value = replaced(value, path, path, space)
    return value


def _children(space: spaces.Space) -> list[tuple[Nest, spaces.Space]]:
    if isinstance(space, spaces.Dict) and not isinstance(space, PaddedList):
        return list(space.spaces.items())
    return list(enumerate(space.spaces)) if isinstance(space, spaces.Tuple) else []


def _repeated(item: spaces.Space, count: int) -> spaces.Space:
    """Gymnasium's `batch_space`, but categories stay categories, so that they are still checked as such."""
    if isinstance(item, spaces.Dict):
        return spaces.Dict({key: _repeated(part, count) for key, part in item.spaces.items()})
    if isinstance(item, spaces.Tuple):
        return spaces.Tuple([_repeated(part, count) for part in item.spaces])
    if isinstance(item, spaces.MultiDiscrete):
        return spaces.MultiDiscrete(
            np.stack([item.nvec] * count), item.dtype.type, start=np.stack([item.start] * count)
        )
    return (
        spaces.MultiBinary([count, *item.shape]) if isinstance(item, spaces.MultiBinary) else batch_space(item, count)
    )
