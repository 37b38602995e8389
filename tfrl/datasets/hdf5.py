"""Other libraries' HDF5 files: opening one, and the layouts of d3rlpy and D4RL."""

import contextlib
import itertools
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path

import numpy as np

from tfrl.datasets.columns import EPISODE_ID
from tfrl.datasets.guessing import choices_as_integers
from tfrl.datasets.steps import joined
from tfrl.errors import DataError, import_extra
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array
from tfrl.storage import atomic
from tfrl.storage.paths import AnyPath


@contextlib.contextmanager
def opened(file: AnyPath) -> Iterator[Nest]:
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
                    f"{file} is not an HDF5 file. Dataset.load reads those of d3rlpy and D4RL, a Minari folder, or a "
                    "folder from Dataset.save. Read a table or arrays yourself, and pass them to tfrl.Dataset."
                )
            yield resources.enter_context(h5py.File(local, "r"))
        except (OSError, KeyError) as error:
            raise DataError(f"{file} is damaged or incomplete: {error}") from error


def read(file: AnyPath) -> Columns:
    with opened(file) as content:
        if "num_episodes" in content:
            return _by_episode(content, file)
        if missing := [name for name in ("observations", "actions", "rewards", "terminals") if name not in content]:
            raise DataError(
                f"{file} has no {', '.join(missing)}, so it is in no layout of d3rlpy or D4RL. It has "
                f"{', '.join(itertools.islice(content, 8)) or 'nothing'}. For Minari, give the data set's folder."
            )
        return _flat(content)


def _flat(content: Mapping[str, Nest]) -> Columns:
    """d3rlpy 1.x, and D4RL."""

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


def _by_episode(content: Mapping[str, Nest], file: AnyPath) -> Columns:
    """d3rlpy 2.x."""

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
