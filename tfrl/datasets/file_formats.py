"""Data sets in files: tfrl's own format, and the HDF5 layouts of d3rlpy and D4RL."""

import contextlib
import itertools
import math
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np

from tfrl import nests, spaces
from tfrl.data.costs import COSTS
from tfrl.datasets.guessing import choices_as_integers
from tfrl.datasets.logged_steps import LoggedSteps, equal_rows, joined, take
from tfrl.datasets.validation import EPISODE_ID, Spaces
from tfrl.errors import CheckpointError, DataError, import_extra
from tfrl.memory import machine_memory
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array
from tfrl.storage import atomic, checkpoint
from tfrl.storage.paths import AnyPath, PathLike

_SCALAR_COLUMNS = ("rewards", "terminateds", "truncateds")
# No compression makes an array smaller than by this factor. A small one may never have been written, and hold zeros.
_MOST_COMPRESSION, _SMALL_BYTES = 2**12, 2**24


class DamagedError(DataError, CheckpointError):
    """A saved data set that cannot be read."""


def write_saved(
    path: PathLike, pieces: Iterable[LoggedSteps], given: Spaces, guessed: list[str], costs: list[str]
) -> None:
    """Writes tfrl's format: a folder like a checkpoint's, in numbered pieces so that a stream need not fit in memory.

    Args:
        path: The folder.
        pieces: The rows.
        given: Their spaces.
        guessed: The names of the spaces that were guessed.
        costs: The names of the costs that the rows have.
    """

    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for number, steps in enumerate(pieces):
            named = {"following": steps.next_index, "episodes": steps.episodes}
            named |= {name: steps.columns[name] for name in _SCALAR_COLUMNS}
            named |= {f"{COSTS}/{index}": steps.columns[COSTS][name] for index, name in enumerate(costs)}
            for name, nest in (("observations", steps.observations), ("actions", steps.columns["actions"])):
                named |= {f"{name}/{index}": leaf for index, leaf in enumerate(nests.flatten(nest))}
            yield from ((f"{number}/{name}", array) for name, array in named.items())

    manifest = {name: spaces.to_json(space) for name, space in given._asdict().items()}
    checkpoint.write(path, manifest | {"guessed": guessed, COSTS: costs}, arrays(), checkpoint.DATA_SET)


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
                plain: Columns = {
                    name: archive.whole(f"{number}/{name}") for name in ("following", "episodes", *_SCALAR_COLUMNS)
                }
                if names := manifest.get(COSTS):
                    plain[COSTS] = {name: archive.whole(f"{number}/{COSTS}/{i}") for i, name in enumerate(names)}
                return LoggedSteps(
                    observations, plain.pop("following"), plain.pop("episodes"), plain | {"actions": actions}
                )

            count = sum(name.endswith("/episodes") for name in archive.names)
            return LoggedSteps.concat([piece(number) for number in range(count)]), given, list(manifest["guessed"])
    except CheckpointError as error:
        raise DamagedError(str(error)) from error


@contextlib.contextmanager
def open_hdf5(file: AnyPath) -> Iterator[Nest]:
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
        except (OSError, AttributeError, KeyError, TypeError) as error:
            raise DataError(f"{file} is damaged or incomplete: {error}") from error


def read_array(node: Nest) -> np.ndarray:
    """The content of an `h5py.Dataset`, unless the size that it declares cannot be real or cannot fit in memory."""
    if (size := math.prod(node.shape) * node.dtype.itemsize) > _SMALL_BYTES:
        if size > _MOST_COMPRESSION * node.id.get_storage_size():
            raise DataError(f"{node.name!r} declares the shape {node.shape}, but the file does not hold so much.")
        if size > machine_memory()[0]:
            raise DataError(f"{node.name!r} needs {size / 1e9:,.1f} GB, which is more than this machine's memory.")
    return node[()]


def read_hdf5(file: AnyPath) -> Columns:
    """The columns in an HDF5 `file` of d3rlpy or D4RL. They are not yet validated."""
    with open_hdf5(file) as content:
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
        found = as_array(read_array(content[name]), name, bool).ravel()
        if len(found) != len(content["rewards"]):
            raise DataError(f"{name} has {len(found):,} rows, but rewards has {len(content['rewards']):,}.")
        return found

    actions, is_d3rlpy = read_array(content["actions"]), "discrete_action" in content
    if is_d3rlpy:
        actions = as_array(actions, "actions", np.int64 if read_array(content["discrete_action"]) else np.float32)
    obs, rewards = read_array(content["observations"]), as_array(read_array(content["rewards"]), "rewards")
    columns = {"obs": obs, "actions": actions, "rewards": rewards}
    if "next_observations" in content:
        columns["new_obs"] = read_array(content["next_observations"])
    if len({len(each) for each in columns.values()}) > 1:
        raise DataError(f"its arrays differ in their number of rows: { {key: len(columns[key]) for key in columns} }.")
    terminals = ends = flags("terminals")
    if "episode_terminals" in content:  # It alone says where episodes end: `terminals` may be set a row early too.
        ends = flags("episode_terminals")
        terminals, timeouts = ends & terminals, ends & ~terminals
    elif "timeouts" in content:
        timeouts = flags("timeouts")
    elif "new_obs" in columns:
        timeouts = np.append(~equal_rows(columns["new_obs"][:-1], obs[1:]), False) & ~terminals
    elif is_d3rlpy:
        timeouts = np.zeros_like(terminals)
    else:
        raise DataError(
            "there are neither timeouts nor next_observations, so nothing shows where a time limit ended an episode. "
            "Add timeouts, which may be all false, or pass the arrays to tfrl.Dataset with truncateds."
        )
    columns |= {"terminateds": terminals, "truncateds": timeouts}
    # Before d3rlpy wrote a version, a row had the reward and the flags of the step that led to it, and a first row 0.
    if is_d3rlpy and "version" not in content and not rewards[np.append(True, ends[:-1])[: len(ends)]].any():
        steps = np.flatnonzero(~ends[:-1])
        own = take({"obs": obs, "actions": actions}, steps)
        return take(columns | {"new_obs": obs}, steps + 1) | own
    return columns


def _episode_layout(content: Mapping[str, Nest], file: AnyPath) -> Columns:
    """Reads the layout of d3rlpy 2.x, with arrays for each episode."""

    def nest(name: str) -> Nest:
        if f"{name}_0" not in content:
            return read_array(content[name])
        names = itertools.takewhile(content.__contains__, map(f"{name}_{{}}".format, itertools.count()))
        return tuple(read_array(content[each]) for each in names)

    episodes = []
    for number in range(int(read_array(content["num_episodes"]))):
        rewards, terminated = (
            read_array(content[f"rewards_{number}"]),
            bool(read_array(content[f"terminated_{number}"])),
        )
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
