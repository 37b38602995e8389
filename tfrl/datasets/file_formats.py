"""Data sets in files: tfrl's own format, the HDF5 layouts of d3rlpy and D4RL, and Minari's folders."""

import contextlib
import itertools
import json
import re
import tempfile
import warnings
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.datasets.logged_steps import LoggedSteps, joined
from tfrl.datasets.validation import EPISODE_ID, ColumnValidator, Spaces, choices_as_integers
from tfrl.errors import CheckpointError, DataError, UnsupportedSpaceError, import_extra
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import AnyPath, PathLike, read_bytes
from tfrl.storage.state import Json

_SCALAR_COLUMNS = ("rewards", "terminateds", "truncateds")
MINARI_FILE, _MINARI_METADATA = "main_data.hdf5", "metadata.json"


class DamagedError(DataError, CheckpointError):
    """A saved data set that cannot be read."""


def write_saved(path: PathLike, pieces: Iterable[LoggedSteps], given: Spaces, guessed: list[str]) -> None:
    """Writes tfrl's format: a folder like a checkpoint's, in numbered pieces so that a stream need not fit in memory.

    Args:
        path: The folder.
        pieces: The rows.
        given: Their spaces.
        guessed: The names of the spaces that were guessed.
    """

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for number, steps in enumerate(pieces):
            named = {"following": steps.next_index, "episodes": steps.episodes}
            named |= {name: steps.columns[name] for name in _SCALAR_COLUMNS}
            for name, nest in (("observations", steps.observations), ("actions", steps.columns["actions"])):
                named |= {f"{name}/{index}": leaf for index, leaf in enumerate(nests.flatten(nest))}
            yield from ((f"{number}/{name}", array) for name, array in named.items())

    manifest = {name: spaces.to_json(space) for name, space in given._asdict().items()}
    checkpoint.write(path, manifest | {"guessed": guessed}, arrays(), checkpoint.DATA_SET)


def read_saved(path: PathLike) -> tuple[LoggedSteps, Spaces, list[str]]:
    """Reads what `write_saved` wrote at `path`: the rows, their spaces, and the names of the guessed ones."""
    try:
        with checkpoint.opened(path, checkpoint.DATA_SET) as (manifest, archive):
            given = Spaces(*(spaces.from_json(manifest[name]) for name in Spaces._fields))

            def piece(number: int) -> LoggedSteps:
                observations, actions = (
                    spaces.pack(space, map(archive.whole, map(f"{number}/{name}/{{}}".format, itertools.count())))
                    for name, space in zip(("observations", "actions"), given, strict=True)
                )
                plain = {
                    name: archive.whole(f"{number}/{name}") for name in ("following", "episodes", *_SCALAR_COLUMNS)
                }
                return LoggedSteps(
                    observations, plain.pop("following"), plain.pop("episodes"), plain | {"actions": actions}
                )

            count = sum(name.endswith("/episodes") for name in archive.names)
            return LoggedSteps.concat([piece(number) for number in range(count)]), given, list(manifest["guessed"])
    except CheckpointError as error:
        raise DamagedError(str(error)) from error


@contextlib.contextmanager
def _open_hdf5(file: AnyPath) -> Iterator[Nest]:
    """An `h5py.File`. HDF5 seeks about, so a remote one is copied first."""
    h5py = import_extra("h5py", "data", "Reading an HDF5 file")
    with contextlib.ExitStack() as resources:
        local = file
        try:
            if not isinstance(file, Path):
                local = Path(resources.enter_context(tempfile.TemporaryDirectory())) / "copy"
                atomic.copy(file, local)
            if not h5py.is_hdf5(local):
                raise DataError(
                    f"{file} is not an HDF5 file. Dataset.load reads those of d3rlpy and D4RL, a Minari folder, a "
                    "folder from Dataset.save, and tables whose names end in .csv or .parquet."
                )
            yield resources.enter_context(h5py.File(local, "r"))
        except (OSError, KeyError) as error:
            raise DataError(f"{file} is damaged or incomplete: {error}") from error


def read_hdf5(file: AnyPath) -> Columns:
    """The columns in an HDF5 `file` of d3rlpy or D4RL. They are not yet validated."""
    with _open_hdf5(file) as content:
        if "num_episodes" in content:
            return _episode_layout(content, file)
        if missing := [name for name in ("observations", "actions", "rewards", "terminals") if name not in content]:
            raise DataError(
                f"{file} has no {', '.join(missing)}, so it is in no layout of d3rlpy or D4RL. It has "
                f"{', '.join(itertools.islice(content, 8)) or 'nothing'}. For Minari, give the data set's folder."
            )
        return _flat_layout(content)


def _flat_layout(content: Mapping[str, Nest]) -> Columns:
    """Reads the layout of d3rlpy 1.x and D4RL, with one array for each column."""

    def flags(name: str) -> np.ndarray:
        found = as_array(content[name][()], name, bool).ravel()
        if len(found) != len(content["rewards"]):
            raise DataError(f"{name} has {len(found):,} rows, but rewards has {len(content['rewards']):,}.")
        return found

    terminals = ends = flags("terminals")
    if "episode_terminals" in content:  # It alone says where episodes end: `terminals` may be set a row early too.
        ends = flags("episode_terminals")
    elif "timeouts" in content:
        ends = terminals | flags("timeouts")
    actions = content["actions"][()]
    if "discrete_action" in content:
        actions = as_array(actions, "actions", np.int64 if content["discrete_action"][()] else np.float32)
    columns = {"obs": content["observations"][()], "actions": actions, "rewards": content["rewards"][()]}
    columns |= {"new_obs": content["next_observations"][()]} if "next_observations" in content else {}
    return columns | {"terminateds": ends & terminals, "truncateds": ends & ~terminals}


def _episode_layout(content: Mapping[str, Nest], file: AnyPath) -> Columns:
    """Reads the layout of d3rlpy 2.x, with arrays for each episode."""

    def nest(name: str) -> Nest:
        if f"{name}_0" not in content:
            return content[name][()]
        names = itertools.takewhile(content.__contains__, map(f"{name}_{{}}".format, itertools.count()))
        return tuple(content[each][()] for each in names)

    episodes = []
    for number in range(int(content["num_episodes"][()])):
        rewards, terminated = content[f"rewards_{number}"][()], bool(content[f"terminated_{number}"][()])
        is_last = np.arange(len(rewards)) == len(rewards) - 1
        columns = {"obs": nest(f"observations_{number}"), "actions": nest(f"actions_{number}"), "rewards": rewards}
        columns |= {"terminateds": is_last & terminated, "truncateds": is_last & (not terminated)}
        episodes.append(columns | {EPISODE_ID: np.full(len(rewards), number)})
    if not episodes:
        raise DataError(f"{file} is empty: it has no episodes.")
    columns = joined(episodes)
    actions = columns["actions"]
    is_one_number = isinstance(actions, np.ndarray) and actions.size == len(actions)  # d3rlpy has no other choices.
    return columns | {"actions": choices_as_integers(actions)} if is_one_number else columns


def minari_folder(place: AnyPath) -> AnyPath | None:
    """The folder with Minari's files, or None. `place` is the data set's folder, its `data`, or the HDF5 file."""
    candidates = [place / "data", place] if place.is_dir() else [place.parent] * (place.name == MINARI_FILE)
    return next(
        (each for each in candidates if (each / MINARI_FILE).is_file() or (each / _MINARI_METADATA).is_file()), None
    )


def read_minari(
    folder: AnyPath, observation_space: Space | None, action_space: Space | None
) -> tuple[LoggedSteps, Spaces]:
    """Reads a Minari `folder` with h5py alone. `observation_space` and `action_space`, if given, replace its own."""
    try:
        metadata = json.loads(read_bytes(folder / _MINARI_METADATA)) if (folder / _MINARI_METADATA).is_file() else {}
    except ValueError as error:
        raise DataError(f"{folder / _MINARI_METADATA} is damaged: {error}") from error
    if (kind := metadata.get("data_format", "hdf5")) != "hdf5":
        raise DataError(
            f"{folder} is a Minari data set in the format {kind!r}, and tfrl reads 'hdf5'. Read it with Minari, and "
            "pass its episodes' arrays to tfrl.Dataset."
        )
    with _open_hdf5(folder / MINARI_FILE) as content:
        stated = dict(content.attrs) | metadata  # Early versions kept it in the file.
        given = Spaces(
            _stated_minari_space(stated, "observation_space", folder)
            if observation_space is None
            else observation_space,
            _stated_minari_space(stated, "action_space", folder) if action_space is None else action_space,
        )
        episodes = list(_minari_episodes(content, given, folder))
    if not episodes:
        raise DataError(f"{folder} is empty: it has no episodes.")
    return LoggedSteps.concat(episodes), given


def _minari_episodes(content: Mapping[str, Nest], given: Spaces, folder: AnyPath) -> Iterator[LoggedSteps]:
    validator, number = ColumnValidator(given), 0
    for index in sorted(int(match[1]) for name in content if (match := re.fullmatch(r"episode_(\d+)", name))):
        group = content[f"episode_{index}"]
        if not len(group["rewards"]):
            continue
        seen = _minari_nest(group["observations"], given.observation_space)  # [T + 1, ...]
        columns = {
            "obs": nests.map_leaves(lambda leaf: leaf[:-1], seen),
            "new_obs": nests.map_leaves(lambda leaf: leaf[1:], seen),
            "actions": _minari_nest(group["actions"], given.action_space),
            "rewards": group["rewards"][()],
            "terminateds": group["terminations"][()],
            "truncateds": group["truncations"][()],
        }
        try:
            steps = validator.steps(columns, number)
        except DataError as error:
            raise DataError(f"In episode_{index} of {folder}, {error}") from None
        number = int(steps.episodes[-1]) + 1
        yield steps


def _minari_nest(node: Nest, space: Space) -> Nest:
    def leaf_at(path: spaces.Path, leaf: spaces.Leaf) -> np.ndarray:
        array = spaces.pick(node, tuple(key if isinstance(key, str) else f"_index_{key}" for key in path))[()]
        if leaf.dtype == np.uint8 and len(leaf.shape or ()) >= 2 and array.ndim <= 2:  # A JPEG file for each row.
            frames = [tf.io.decode_jpeg(row.tobytes(), dct_method="INTEGER_ACCURATE") for row in array]
            return np.stack(frames).reshape(len(array), *(leaf.shape or ()))
        return array

    return spaces.pack(space, (leaf_at(path, leaf) for path, leaf in spaces.leaves(space)))


def _stated_minari_space(metadata: Json, name: str, folder: AnyPath) -> Space:
    if name not in metadata:
        raise DataError(f"{folder} does not state its {name}. Pass {name}= to Dataset.load.")
    try:
        return _minari_space(json.loads(metadata[name]), name)
    except UnsupportedSpaceError:
        raise
    except (AssertionError, LookupError, TypeError, ValueError) as error:
        raise DataError(f"The {name} that {folder} states makes no sense: {error!r}.") from error


def _minari_space(saved: Json, name: str) -> Space:
    kind = saved["type"]
    if kind == "Dict":
        if texts := [key for key, part in saved["subspaces"].items() if part["type"] == "Text"]:
            warnings.warn(f"The data's {name} has text under {texts}, which is left out.", stacklevel=2)
        kept = {key: part for key, part in saved["subspaces"].items() if key not in texts}
        return gym_spaces.Dict({key: _minari_space(part, name) for key, part in kept.items()})
    if kind == "Tuple":
        return gym_spaces.Tuple([_minari_space(part, name) for part in saved["subspaces"]])
    if kind not in ("Box", "Discrete", "MultiDiscrete", "MultiBinary"):
        raise UnsupportedSpaceError(f"The data's {name} holds a {kind}, which tfrl cannot learn from.")
    return spaces.from_json({"dtype": "int64", "shape": ()} | saved)
