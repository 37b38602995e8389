"""The one way to walk a nest: dicts, tuples and lists of arrays or tensors. Leaves come in dm-tree's order.

dm-tree flattens in C++, but maps in Python, at five times the cost of the few lines here: 32 against 6 us for a batch
of eight columns. A step walks several nests, so plain containers take a short cut, and dm-tree gets all others.
"""

import operator
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import tree

# A nest's structure follows a space or a model, which no static type can express.
Nest: TypeAlias = Any
Columns: TypeAlias = dict[str, Nest]
Path: TypeAlias = tuple[str | int, ...]

flatten: Callable[[Nest], list[Nest]] = tree.flatten
unflatten_as: Callable[[Nest, list[Nest]], Nest] = tree.unflatten_as
traverse: Callable[[Callable[[Nest], Nest], Nest], Nest] = tree.traverse


def map_leaves(function: Callable[..., object], nest: Nest, *more: Nest) -> Nest:
    """A nest like `nest` of `function(leaf, the leaves in its place in each of more)`."""
    kind = type(nest)
    if kind is dict:
        if not more:
            return {key: map_leaves(function, part) for key, part in nest.items()}
        return {key: map_leaves(function, part, *[each[key] for each in more]) for key, part in nest.items()}
    if kind is tuple or kind is list:
        return kind([map_leaves(function, *parts) for parts in zip(nest, *more, strict=True)])
    if kind is np.ndarray or not tree.is_nested(nest):
        return function(nest, *more)
    return tree.map_structure(function, nest, *more, check_types=False)


def stack(steps: Sequence[Nest]) -> Nest:
    """Nests of arrays as one, with a new first axis."""
    if type(steps[0]) is np.ndarray:
        return np.array(steps)
    return map_leaves(lambda *leaves: np.array(leaves), *steps)


def picker(places: Nest) -> Callable[[Sequence[Nest]], Nest]:
    """From a nest of indices, a function that gives such a nest of a list's items. It does not walk the nest anew."""
    if type(places) is int:
        return operator.itemgetter(places)
    if type(places) is dict:
        named = [(key, picker(part)) for key, part in places.items()]
        return lambda items: {key: pick(items) for key, pick in named} if named else {}
    if type(places) is tuple or type(places) is list:
        if type(places) is tuple and len(places) > 1 and all(type(part) is int for part in places):
            return operator.itemgetter(*places)
        kind, picks = type(places), [picker(part) for part in places]
        if len(picks) == 2:  # An acting step's nests are pairs, and a comprehension is a call of its own.
            first, second = picks
            return lambda items: kind((first(items), second(items)))
        return lambda items: kind([pick(items) for pick in picks]) if picks else kind()
    return lambda items: map_leaves(items.__getitem__, places)


def with_paths(nest: Nest, prefix: Path = ()) -> list[tuple[Path, Nest]]:
    """(the keys down to it, the leaf) for each leaf."""
    if type(nest) is np.ndarray:
        return [(prefix, nest)]
    if type(nest) is dict:
        return [pair for key in sorted(nest) for pair in with_paths(nest[key], (*prefix, key))]
    return [(prefix + path, leaf) for path, leaf in tree.flatten_with_path(nest)]
