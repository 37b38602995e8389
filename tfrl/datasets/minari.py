"""Reads a Minari folder, in its HDF5, Arrow or Parquet format, without Minari."""

import json
import math
import re
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets.file_formats import open_hdf5, read_array
from tfrl.datasets.logged_steps import LoggedSteps
from tfrl.datasets.validation import ColumnValidator, Spaces, TextRemover
from tfrl.errors import DataError, TfrlError, UnsupportedSpaceError
from tfrl.nests import Columns, Nest
from tfrl.storage.paths import AnyPath, read_bytes
from tfrl.storage.state import Json
from tfrl.tables.table import Table

HDF5_FILE, _METADATA = "main_data.hdf5", "metadata.json"
_FIELDS = ("observations", "actions", "rewards", "terminations", "truncations")
_SMALLEST_PICTURE = 32  # Minari's own limit, which its release 0.5.3 lacked.


def folder_of(place: AnyPath) -> AnyPath | None:
    """The folder with Minari's files, or None. `place` is the data set's folder, its `data`, or the HDF5 file."""
    candidates = [place / "data", place] if place.is_dir() else [place.parent] * (place.name == HDF5_FILE)
    return next((each for each in candidates if (each / HDF5_FILE).is_file() or (each / _METADATA).is_file()), None)


def read(folder: AnyPath, observation_space: Space | None, action_space: Space | None) -> tuple[LoggedSteps, Spaces]:
    """Reads a Minari `folder`. `observation_space` and `action_space`, if given, replace its own."""
    try:
        metadata = dict(json.loads(read_bytes(folder / _METADATA))) if (folder / _METADATA).is_file() else {}
    except (RecursionError, TypeError, ValueError) as error:
        raise DataError(f"{folder / _METADATA} is damaged: {error}") from error
    if (kind := metadata.get("data_format", "hdf5")) in ("arrow", "parquet"):
        return _read_episodes(folder, metadata, _arrow_episodes(folder), observation_space, action_space)
    if kind != "hdf5":
        raise DataError(f"{folder} is in the format {kind!r}, and tfrl reads Minari's hdf5, arrow and parquet.")
    with open_hdf5(folder / HDF5_FILE) as content:
        numbers = sorted(int(match[1]) for name in content if (match := re.fullmatch(r"episode_(\d+)", name)))
        episodes = ((number, content[f"episode_{number}"]) for number in numbers)
        # Early versions kept the metadata in the file.
        return _read_episodes(folder, dict(content.attrs) | metadata, episodes, observation_space, action_space)


def _arrow_episodes(folder: AnyPath) -> Iterator[tuple[int, Columns]]:
    """Each episode is a folder with a table, whose last row has only the final observation."""
    for number in sorted(int(each.name) for each in folder.iterdir() if each.name.isdecimal()):
        table = Table(folder / str(number), f"Episode {number} of {folder}", _FIELDS)
        steps = {name: table.arrays(name) for name in _FIELDS[1:]}
        yield number, nests.map_leaves(lambda leaf: leaf[:-1], steps) | {"observations": table.arrays("observations")}


def _read_episodes(
    folder: AnyPath,
    metadata: Json,
    episodes: Iterator[tuple[int, Nest]],
    observation_space: Space | None,
    action_space: Space | None,
) -> tuple[LoggedSteps, Spaces]:
    texts: list[spaces.Path] = []
    given = Spaces(
        _stated_space(metadata, "observation_space", folder, texts) if observation_space is None else observation_space,
        _stated_space(metadata, "action_space", folder, []) if action_space is None else action_space,
    )
    validator, check_text = ColumnValidator(given), TextRemover(drops_any=False)
    pieces: list[LoggedSteps] = []
    for number, episode in episodes:
        try:
            if not len(episode["rewards"]):
                continue
            check_text({"/".join(map(str, path)): _array_at(episode["observations"], path) for path in texts})
            seen = _nest(episode["observations"], given.observation_space)  # [T + 1, ...]
            columns = {
                "obs": nests.map_leaves(lambda leaf: leaf[:-1], seen),
                "new_obs": nests.map_leaves(lambda leaf: leaf[1:], seen),
                # What the agent asked for is logged, and an environment clips that to its own bounds.
                "actions": _nest(episode["actions"], given.action_space, clips=action_space is None),
                "rewards": _array_at(episode, ("rewards",)),
                "terminateds": _array_at(episode, ("terminations",)),
                "truncateds": _array_at(episode, ("truncations",)),
            }
            pieces.append(validator.steps(columns, int(pieces[-1].episodes[-1]) + 1 if pieces else 0))
        except DataError as error:
            raise DataError(f"In episode_{number} of {folder}, {error}") from None
        except (LookupError, ValueError, tf.errors.InvalidArgumentError) as error:
            raise DataError(
                f"episode_{number} of {folder} is damaged, or lacks a part of its space: {error}"
            ) from error
    if not pieces:
        raise DataError(f"{folder} is empty: it has no episodes.")
    return LoggedSteps.concat(pieces), given


def _array_at(node: Nest, path: spaces.Path) -> np.ndarray:
    """The leaf at `path` of an HDF5 group, or of a dict of Arrow's columns. They name a tuple's parts differently."""
    for key in path:
        node = node[key if isinstance(key, str) else str(key) if isinstance(node, dict) else f"_index_{key}"]
    return read_array(node) if hasattr(node, "id") else np.asarray(node)


def _nest(node: Nest, space: Space, clips: bool = False) -> Nest:
    def leaf_at(path: spaces.Path, leaf: spaces.Leaf) -> np.ndarray:
        array, shape = _array_at(node, path), leaf.shape or ()
        if leaf.dtype == np.uint8 and len(shape) >= 2 and array.ndim <= 2 and _is_jpeg(array, shape):
            array = _decoded(array, shape, spaces.describe("obs", path))
        if array.size == len(array) * math.prod(shape) and array.ndim <= 2:  # Arrow holds each row flat.
            array = array.reshape(len(array), *shape)
        if clips and isinstance(leaf, gym_spaces.Box) and array.shape[1:] == shape:
            return np.where(np.isfinite(array), array.clip(leaf.low, leaf.high), array)
        return array

    return spaces.pack(space, (leaf_at(path, leaf) for path, leaf in spaces.leaves(space)))


def _is_jpeg(array: np.ndarray, shape: tuple[int, ...]) -> bool:
    return array.dtype == object or array.shape[1:] != (math.prod(shape),)


def _decoded(files: np.ndarray, shape: tuple[int, ...], name: str) -> np.ndarray:
    """The pictures [T, *shape] in a JPEG file for each row."""
    if min(shape[:2]) < _SMALLEST_PICTURE:
        raise DataError(
            f"{name} is a grid of {shape[0]} x {shape[1]} that was stored as JPEG, as Minari 0.5.3 did, which has "
            "changed its values. Record it again with a later Minari, or fetch a copy that an earlier one wrote."
        )
    contents = [bytes(row) for row in files]
    if any(math.prod(tf.io.extract_jpeg_shape(each).numpy().tolist()) != math.prod(shape) for each in contents):
        raise DataError(f"{name} has a picture whose shape is not {shape}.")
    return np.stack([tf.io.decode_jpeg(each, dct_method="INTEGER_ACCURATE") for each in contents]).reshape(-1, *shape)


def _stated_space(metadata: Json, name: str, folder: AnyPath, texts: list[spaces.Path]) -> Space:
    """The space `name` in `metadata`, without its text. The paths of that are added to `texts`."""

    def space_of(saved: Json, path: spaces.Path) -> Space:
        if (kind := saved["type"]) == "Dict":
            texts.extend((*path, key) for key, part in saved["subspaces"].items() if part["type"] == "Text")
            kept = {key: part for key, part in saved["subspaces"].items() if part["type"] != "Text"}
            return gym_spaces.Dict({key: space_of(part, (*path, key)) for key, part in kept.items()})
        if kind == "Tuple":
            return gym_spaces.Tuple([space_of(part, (*path, key)) for key, part in enumerate(saved["subspaces"])])
        if kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
            raise UnsupportedSpaceError(f"The data's {name} holds a {kind}, which tfrl cannot learn from.")
        return spaces.from_json({"dtype": "int64", "shape": ()} | saved)

    if name not in metadata:
        raise DataError(f"{folder} does not state its {name}. Pass {name}= to Dataset.load.")
    try:
        return space_of(json.loads(metadata[name]), ())
    except TfrlError:
        raise
    except (AssertionError, AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
        raise DataError(f"The {name} that {folder} states makes no sense: {error!r}.") from error
