"""Our own format: a folder as a checkpoint is one, with numbered pieces so that a stream need not fit in memory."""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from tfrl import nests, spaces
from tfrl.datasets.columns import Spaces
from tfrl.datasets.steps import Steps
from tfrl.errors import CheckpointError, DataError
from tfrl.storage import checkpoint
from tfrl.storage.paths import PathLike

_PLAIN = ("rewards", "terminateds", "truncateds")


class DamagedError(DataError, CheckpointError):
    """A saved data set that cannot be read."""


def write(path: PathLike, pieces: Iterable[Steps], given: Spaces, guessed: list[str]) -> None:
    def arrays() -> Iterator[tuple[str, np.ndarray]]:
        for number, steps in enumerate(pieces):
            named = {"following": steps.following, "episodes": steps.episodes}
            named |= {name: steps.columns[name] for name in _PLAIN}
            for name, nest in (("observations", steps.observations), ("actions", steps.columns["actions"])):
                named |= {f"{name}/{index}": leaf for index, leaf in enumerate(nests.flatten(nest))}
            yield from ((f"{number}/{name}", array) for name, array in named.items())

    manifest = {
        "observation_space": spaces.to_json(given.observation_space),
        "action_space": spaces.to_json(given.action_space),
    }
    checkpoint.write(path, manifest | {"guessed": guessed}, arrays(), checkpoint.DATA_SET)


def read(path: PathLike) -> tuple[Steps, Spaces, list[str]]:
    try:
        with checkpoint.opened(path, checkpoint.DATA_SET) as (manifest, archive):
            given = Spaces(*(spaces.from_json(manifest[name]) for name in ("observation_space", "action_space")))

            def piece(number: int) -> Steps:
                observations, actions = (
                    spaces.pack(space, map(archive.whole, map(f"{number}/{name}/{{}}".format, itertools.count())))
                    for name, space in zip(("observations", "actions"), given, strict=True)
                )
                plain = {name: archive.whole(f"{number}/{name}") for name in ("following", "episodes", *_PLAIN)}
                return Steps(observations, plain.pop("following"), plain.pop("episodes"), plain | {"actions": actions})

            count = sum(name.endswith("/episodes") for name in archive.names)
            return Steps.concat([piece(number) for number in range(count)]), given, list(manifest["guessed"])
    except CheckpointError as error:
        raise DamagedError(str(error)) from error
