"""`Dataset`: logged experience, from wherever it came."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import NamedTuple, Self

import numpy as np
import tensorflow as tf
from gymnasium import Space
from gymnasium.spaces import Box

from tfrl import spaces
from tfrl.data.sample_batch import SampleBatch
from tfrl.datasets import file_formats, recording
from tfrl.datasets.dataframes import DataFrameLike, columns_of
from tfrl.datasets.logged_steps import DatasetSummary, LoggedSteps, episodes_in
from tfrl.datasets.stream import DatasetStream, extremes, known_columns
from tfrl.datasets.validation import KNOWN, ColumnValidator, Spaces, check_names, doubts_about_guess, infer_spaces
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.storage import checkpoint
from tfrl.storage.paths import PathLike, locate

_SPACES = ("observation_space", "action_space")
_ROWS_OF_ENDLESS = 100_000  # A pass over a stream that repeats for ever ends here.


class Contents(NamedTuple):
    """Rows that have been checked already."""

    rows: LoggedSteps | DatasetStream
    stated: Spaces
    guessed: list[str]  # The names of the spaces that nobody stated.


def _read(rows: object, observation_space: Space | None, action_space: Space | None) -> Contents:
    guessed = [name for name, space in zip(_SPACES, (observation_space, action_space), strict=True) if space is None]
    if isinstance(rows, tf.data.Dataset):
        source = known_columns(rows)
        stated = infer_spaces(extremes(source) if guessed else {}, observation_space, action_space)
        next(iter(stream := DatasetStream(source, stated)))  # Most faults show in the first rows.
        return Contents(stream, stated, guessed)
    if not isinstance(rows, Mapping | DataFrameLike):
        hint = " For a file, use Dataset.load." if isinstance(rows, str | os.PathLike) else ""
        raise DataError(
            f"Data is a dict of columns, a DataFrame or a tf.data.Dataset, not {type(rows).__name__}.{hint}"
        )
    named = rows if isinstance(rows, Mapping) else columns_of(rows, observation_space, action_space)
    check_names(list(named))
    columns = SampleBatch({name: named[name] for name in KNOWN if name in named})
    stated = infer_spaces(columns, observation_space, action_space)
    return Contents(ColumnValidator(stated).steps(columns), stated, guessed)


def _restated(old: Contents, *given: Space | None) -> Contents:
    stated = Spaces(*(own if space is None else space for own, space in zip(old.stated, given, strict=True)))
    guessed = [name for name, space in zip(_SPACES, given, strict=True) if space is None and name in old.guessed]
    reader = ColumnValidator(stated)
    if all(map(spaces.same, old.stated, stated)):
        return Contents(old.rows, stated, guessed)
    return Contents(
        reader.converted(old.rows) if isinstance(old.rows, LoggedSteps) else old.rows.then(reader), stated, guessed
    )


class Dataset:
    """Rows in time order: `obs`, `actions`, `rewards`, `terminateds`, `truncateds`, and perhaps `new_obs`.

    They come as a dict of arrays, a DataFrame, or a `tf.data.Dataset` of transitions, which is streamed. A space that
    is left out is guessed from the rows, and gives way to that of an environment.
    """

    def __init__(
        self,
        rows: Mapping[str, Nest] | DataFrameLike | tf.data.Dataset | Contents,
        observation_space: Space | None = None,
        action_space: Space | None = None,
    ) -> None:
        given = observation_space, action_space
        self._contents = _restated(rows, *given) if isinstance(rows, Contents) else _read(rows, *given)
        self._content, stated, self._guessed = self._contents
        self.observation_space, self.action_space = stated

    @classmethod
    def load(cls, path: PathLike, observation_space: Space | None = None, action_space: Space | None = None) -> Self:
        """Reads a folder from `save`, a Minari folder, or an HDF5 file of d3rlpy or D4RL. Given spaces overrule."""
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"Dataset.load takes a path, not {type(path).__name__}. Pass rows to tfrl.Dataset.")
        if not os.fspath(path) or not (place := locate(path)).exists():
            raise DataError(f"There is no data at {os.fspath(path)!r}: it does not exist.")
        if place.is_dir() and (place / checkpoint.MANIFEST).is_file():
            return cls(Contents(*file_formats.read_saved(place)), observation_space, action_space)
        if (folder := file_formats.minari_folder(place)) is not None:
            return cls(Contents(*file_formats.read_minari(folder, observation_space, action_space), []))
        if place.is_dir():
            raise DataError(
                f"{place} holds no data set: it has no {checkpoint.MANIFEST} and no data/{file_formats.MINARI_FILE}."
            )
        try:
            return cls(file_formats.read_hdf5(place), observation_space, action_space)
        except DataError as error:
            raise DataError(str(error) if str(place) in str(error) else f"In {place}, {error}") from error.__cause__

    @classmethod
    def record(
        cls, policy: Policy | None, env: object, steps: int, *, explore: bool = True, seed: int | None = None
    ) -> Self:
        """Exactly `steps` transitions of a policy on an environment. With no policy, actions are uniform."""
        columns, stated = recording.record(policy, env, steps, explore, seed)
        return cls(columns, *stated)

    def save(self, path: PathLike) -> None:
        """Writes a folder of JSON and arrays, in place of an earlier one. A stream is written piece by piece."""
        self._refuse_endless("be saved")
        file_formats.write_saved(path, self.pieces(), Spaces(self.observation_space, self.action_space), self._guessed)

    @property
    def is_streamed(self) -> bool:
        return isinstance(self._content, DatasetStream)

    @property
    def returns(self) -> np.ndarray:
        """The sum of the rewards of each episode that ends."""
        return np.concatenate([found.finished_returns for found in episodes_in(self.pieces())])

    def transitions(self) -> SampleBatch:
        """A copy of all usable rows in order, with `new_obs`."""
        self._refuse_endless("be held whole")
        steps = LoggedSteps.concat(list(self.pieces()))
        index = np.flatnonzero(steps.is_usable)
        return SampleBatch(steps.rows(index), new_obs=steps.new_obs(index))

    def __len__(self) -> int:
        self._refuse_endless("have a length")
        return self._summary.transitions

    def __bool__(self) -> bool:
        return True  # Or `if data:` would read a whole stream.

    def __str__(self) -> str:
        first, *others = self._summary.lines()
        if isinstance(self._content, DatasetStream):
            first += ", at the start of an endless stream" if self._content.is_endless else ", streamed"
        for name in _SPACES:
            others.append(f"{name}: {getattr(self, name)}{', guessed' * (name in self._guessed)}")
        return "\n  ".join([f"Dataset of {first}", *others])

    def __repr__(self) -> str:
        return "Dataset, streamed" if self.is_streamed else str(self)

    @functools.cached_property
    def _summary(self) -> DatasetSummary:
        return DatasetSummary(self.pieces())

    def _refuse_endless(self, what: str) -> None:
        if self.is_endless:
            raise EndlessError(f"A tf.data.Dataset that repeats for ever cannot {what}. Leave out its repeat().")

    # For tfrl's own loops.

    def pieces(self, for_ever: bool = False) -> Iterator[LoggedSteps]:
        """One pass, in pieces that fit in memory. Only `for_ever` reads an endless stream beyond its start."""
        if isinstance(self._content, LoggedSteps):
            yield self._content
            return
        rows = 0
        for steps in self._content:
            yield steps
            if self._content.is_endless and not for_ever and (rows := rows + len(steps)) >= _ROWS_OF_ENDLESS:
                return

    @property
    def is_endless(self) -> bool:
        return isinstance(self._content, DatasetStream) and self._content.is_endless

    def is_reordered(self) -> bool:
        """Whether a stream gives other rows first from one pass to the next."""
        return self.is_streamed and len({next(self.pieces()).digest() for _ in range(3)}) > 1

    def doubts_about_spaces(self) -> list[str]:
        if not self._guessed:
            return []
        stated = Spaces(self.observation_space, self.action_space)
        return list(doubts_about_guess(stated, self._guessed, next(self.pieces()).columns["actions"]))

    def fitted_to(self, observation_space: Space, action_space: Space, whose: str, slack: float = 0.0) -> Self:
        """The same rows in the spaces of an environment or a policy, which must mean by an action what they do.

        Logs that state no bounds may pass a `Box`'s by the share `slack` of its range.
        """
        if slack and "action_space" in self._guessed and isinstance(action_space, Box):
            low, high = action_space.low.astype(float), action_space.high.astype(float)
            action_space = Box(low - slack * (high - low), high + slack * (high - low), dtype=np.float64)
        if "action_space" not in self._guessed and not spaces.same_actions(self.action_space, action_space):
            raise DataError(
                f"The data's action_space is {self.action_space}, but that of {whose} is {action_space}. If the "
                "logged actions mean the same there, give the data set that action_space."
            )
        try:
            return type(self)(self._contents, observation_space, action_space)
        except DataError as error:
            raise DataError(f"The data does not fit {whose}: {error}") from None


class EndlessError(DataError, TypeError):
    """`list` and the like ask for a length, and take a TypeError to mean that there is none."""


def parse_data(given: object, current: object, name: str) -> object:
    """For the config field `data`, which is checked when it is used."""
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def as_dataset(given: object) -> Dataset:
    """What the config field `data` names."""
    if isinstance(given, str | os.PathLike):
        return Dataset.load(given)
    if not isinstance(given, Dataset):
        raise ConfigError(f"data must be a tfrl.Dataset or a path, not {type(given).__name__}. Wrap it in one.")
    return given
