"""Minari's folders, read with h5py alone."""

import json
import re
import warnings
from collections.abc import Iterator, Mapping

import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets import hdf5
from tfrl.datasets.columns import Reader, Spaces
from tfrl.datasets.steps import Steps
from tfrl.errors import DataError, UnsupportedSpaceError
from tfrl.nests import Nest
from tfrl.storage.paths import AnyPath, read_bytes
from tfrl.storage.state import Json

FILE, _METADATA = "main_data.hdf5", "metadata.json"


def folder_of(place: AnyPath) -> AnyPath | None:
    """Where the files lie, given a data set's folder, the `data` inside it, or the HDF5 file itself."""
    candidates = [place / "data", place] if place.is_dir() else [place.parent] * (place.name == FILE)
    return next((each for each in candidates if (each / FILE).is_file() or (each / _METADATA).is_file()), None)


def read(folder: AnyPath, observation_space: Space | None, action_space: Space | None) -> tuple[Steps, Spaces]:
    """Spaces that are given take the place of those that the folder states."""
    try:
        metadata = json.loads(read_bytes(folder / _METADATA)) if (folder / _METADATA).is_file() else {}
    except ValueError as error:
        raise DataError(f"{folder / _METADATA} is damaged: {error}") from error
    if (kind := metadata.get("data_format", "hdf5")) != "hdf5":
        raise DataError(
            f"{folder} is a Minari data set in the format {kind!r}, and tfrl reads 'hdf5'. Read it with Minari, and "
            "pass its episodes' arrays to tfrl.Dataset."
        )
    with hdf5.opened(folder / FILE) as content:
        stated = dict(content.attrs) | metadata  # Early versions kept it in the file.
        given = Spaces(
            _stated(stated, "observation_space", folder) if observation_space is None else observation_space,
            _stated(stated, "action_space", folder) if action_space is None else action_space,
        )
        episodes = list(_episodes(content, given, folder))
    if not episodes:
        raise DataError(f"{folder} is empty: it has no episodes.")
    return Steps.concat(episodes), given


def _episodes(content: Mapping[str, Nest], given: Spaces, folder: AnyPath) -> Iterator[Steps]:
    reader, number = Reader(given), 0
    for index in sorted(int(match[1]) for name in content if (match := re.fullmatch(r"episode_(\d+)", name))):
        group = content[f"episode_{index}"]
        if not len(group["rewards"]):
            continue
        seen = _nest(group["observations"], given.observation_space)  # [T + 1, ...]
        columns = {
            "obs": nests.map_leaves(lambda leaf: leaf[:-1], seen),
            "new_obs": nests.map_leaves(lambda leaf: leaf[1:], seen),
            "actions": _nest(group["actions"], given.action_space),
            "rewards": group["rewards"][()],
            "terminateds": group["terminations"][()],
            "truncateds": group["truncations"][()],
        }
        try:
            steps = reader.steps(columns, number)
        except DataError as error:
            raise DataError(f"In episode_{index} of {folder}, {error}") from None
        number = int(steps.episodes[-1]) + 1
        yield steps


def _nest(node: Nest, space: Space) -> Nest:
    def leaf_at(path: spaces.Path, leaf: spaces.Leaf) -> np.ndarray:
        array = spaces.pick(node, tuple(key if isinstance(key, str) else f"_index_{key}" for key in path))[()]
        if leaf.dtype == np.uint8 and len(leaf.shape or ()) >= 2 and array.ndim <= 2:  # A JPEG file for each row.
            frames = [tf.io.decode_jpeg(row.tobytes(), dct_method="INTEGER_ACCURATE") for row in array]
            return np.stack(frames).reshape(len(array), *(leaf.shape or ()))
        return array

    return spaces.pack(space, (leaf_at(path, leaf) for path, leaf in spaces.leaves(space)))


def _stated(metadata: Json, name: str, folder: AnyPath) -> Space:
    if name not in metadata:
        raise DataError(f"{folder} does not state its {name}. Pass {name}= to Dataset.load.")
    try:
        return _space(json.loads(metadata[name]), name)
    except UnsupportedSpaceError:
        raise
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The {name} that {folder} states makes no sense: {error!r}.") from error


def _space(saved: Json, name: str) -> Space:
    kind = saved["type"]
    if kind == "Dict":
        if texts := [key for key, part in saved["subspaces"].items() if part["type"] == "Text"]:
            warnings.warn(f"The data's {name} has text under {texts}, which is left out.", stacklevel=2)
        kept = {key: part for key, part in saved["subspaces"].items() if key not in texts}
        return gym_spaces.Dict({key: _space(part, name) for key, part in kept.items()})
    if kind == "Tuple":
        return gym_spaces.Tuple([_space(part, name) for part in saved["subspaces"]])
    if kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        raise UnsupportedSpaceError(f"The data's {name} holds a {kind}, which tfrl cannot learn from.")
    return spaces.from_json({"dtype": "int64", "shape": ()} | saved)
