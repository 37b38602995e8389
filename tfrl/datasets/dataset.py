"""`Dataset`: logged experience from arrays, a table, a `tf.data.Dataset`, a file or a recording."""

import functools
import heapq
import inspect
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Self

import numpy as np
from gymnasium import Space
from gymnasium.spaces import Box

from tfrl import spaces
from tfrl.data.costs import COSTS
from tfrl.data.sample_batch import SampleBatch
from tfrl.datasets import file_formats, minari, recording
from tfrl.datasets.action_ranges import parse_pairs
from tfrl.datasets.guessing import doubts_about_guess
from tfrl.datasets.later_data import check_order, describe_actions, within_reach
from tfrl.datasets.logged_steps import DatasetSummary, LoggedSteps, episodes_in
from tfrl.datasets.named_tables import read_table
from tfrl.datasets.reading import ValidatedData, read, with_spaces, without_strays
from tfrl.datasets.stream import DatasetStream
from tfrl.datasets.validation import Spaces
from tfrl.errors import ConfigError, DataError, printable
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.spaces.named import ColumnName, NamedBox, columns_of
from tfrl.storage import checkpoint
from tfrl.storage.paths import PathLike, locate
from tfrl.storage.state import Json
from tfrl.tables.files import holds_tables
from tfrl.tables.observations import by_name, with_ids

_ROWS_OF_ENDLESS = 100_000  # Where one pass over a stream that repeats for ever is cut.
_ROWS_OF_UNKNOWN = 5_000_000  # More than a run of the default length reads.


class Dataset:
    """Logged experience, for offline algorithms, for filling replay, and for estimating a policy's value.

    For a table under your own column names, use `Dataset.from_table`. `len(data)` counts transitions, which are the
    steps whose outcome is known. `print(data)` shows the episodes, how they end, the mean, standard deviation and range
    of their returns, and the spaces. The manual's page "Data formats" has the rules for each kind of `rows`.

    Args:
        rows: The columns `obs`, `actions`, `rewards`, `terminateds` and `truncateds`, and optionally `new_obs` and
            `episode_id`, in time order. A dict of arrays, a table, or a `tf.data.Dataset`, which is streamed.
            Or episodes of RLDS, or trajectories of TF-Agents. For `constraints`, a dict may also have `costs`, a dict
            with a column for each. Arrays are not copied, so leave them as they are.
        observation_space: The space of `obs`. If None it is guessed, and an environment's space replaces the guess.
        action_space: The space of `actions`, likewise. State it if the logs do not reach its bounds.

    Attributes:
        observation_space: The stated or guessed space of the observations.
        action_space: That of the actions.

    Raises:
        DataError: If the data is bad. The message names the column and the row.

    Example:
        ```python
        rows = {"obs": [[0.0], [0.5], [1.0]], "actions": [1, 0, 1], "rewards": [0.0, 0.0, 1.0]}
        data = tfrl.Dataset(rows | {"terminateds": [False, False, True], "truncateds": [False] * 3})
        print(data)
        ```
    """

    def __init__(self, rows: Nest, observation_space: Space | None = None, action_space: Space | None = None) -> None:
        given = observation_space, action_space
        try:
            contents = with_spaces(rows, *given) if isinstance(rows, ValidatedData) else read(rows, *given)
        except RecursionError:
            raise DataError("The data is nested too deeply to be real.") from None
        self._rows, self._spaces, self._guessed = contents
        self.observation_space, self.action_space = self._spaces
        self._was_cut = False

    @classmethod
    def from_table(
        cls,
        table: Nest,
        features: Sequence[ColumnName],
        action: ColumnName | Sequence[ColumnName],
        reward: ColumnName,
        *,
        episode: ColumnName | Sequence[ColumnName] | None = None,
        time: ColumnName | None = None,
        terminated: ColumnName | None = None,
        action_space: Space | None = None,
        time_format: str | None = None,
        costs: Mapping[str, ColumnName] | None = None,
    ) -> Self:
        """Reads a table with a row for each step, under its own column names.

        A row's successor is the next row of its episode, however much later. The last has none unless it terminates,
        but its reward counts in `returns`. A policy that learns from the data takes columns by name, and so do its
        checkpoints and its export. A data set from another table, such as next month's, is read by that policy's names
        and ids too.

        Args:
            table: A pandas, Polars or Arrow table, a dict of columns, a list of rows, or the path of CSV or Parquet
                files.
            features: The columns that were known when the action was chosen: numbers, flags, text or categories.
                Beside an environment whose `Box` has as many numbers as there are features, they fill it in order.
            action: The column of what was done, or a list of them. Text, categories, or whole numbers with at most 50
                values are ids: only those are ever chosen, and they come back as such. Other numbers are a quantity,
                which stays within the logged range. Several quantities are one `Box`. With ids among several columns,
                actions are a dict by name.
            reward: The column of what that step earned.
            episode: The column or columns that tell episodes apart, such as a store. Without it there is only one.
            time: The column that puts an episode's rows in order: numbers, dates or times. Two rows of an episode
                cannot share one. Without it, rows must be in order already. With it, only the named columns are read.
            terminated: A column that is true where nothing more could be earned. Without it, each episode was cut off.
            action_space: The actions that a policy may take, such as `Box(0, 2500, (1,))`. It overrules all that is
                guessed from `action`.
            time_format: The format of a `time` that is text, as for `strptime`. It is needed only for an unusual
                spelling, or for dates that could be read in two ways, such as `01/02/2026`, which are refused without.
            costs: For a learner with `constraints`, the column of each, as in `{"lost": "lost_kg"}`.

        Raises:
            DataError: If a column is missing or has bad values.

        Example:
            ```python
            orders = {"store": [1, 1, 2, 2], "stock_kg": [5.0, 2.5, 0.0, 4.0], "order_kg": [0.5, 3.0, 6.5, 1.0]}
            orders["profit"] = [9.0, 2.0, -4.0, 7.0]
            print(tfrl.Dataset.from_table(orders, ["stock_kg"], "order_kg", "profit", episode="store"))
            ```
        """
        roles = {"action": action, "reward": reward, "episode": episode, "time": time, "terminated": terminated}
        steps, stated = read_table(table, features, roles, time_format, action_space, costs or {})
        return cls(ValidatedData(steps, stated, ["action_space"] if action_space is None else []))

    @classmethod
    def load(cls, path: PathLike, observation_space: Space | None = None, action_space: Space | None = None) -> Self:
        """Reads a data set from disk or remote storage, whole.

        Args:
            path: A folder from `save`; a Minari folder in HDF5, Arrow or Parquet; an HDF5 file of d3rlpy 1.x, 2.x or
                D4RL; or CSV or Parquet files with the columns that `Dataset` takes. HDF5 needs the extra `data`.
            observation_space: Replaces the one that the file states.
            action_space: Replaces the one that the file states.

        Raises:
            DataError: If there is no data set at `path`, or its data is bad.
        """
        if not isinstance(path, str | os.PathLike):
            raise DataError(f"Dataset.load takes a path, not {type(path).__name__}. Pass rows to tfrl.Dataset.")
        if not os.fspath(path) or not ((place := locate(path)).exists() or "*" in place.name):
            raise DataError(f"There is no data at {os.fspath(path)!r}: it does not exist.")
        if place.is_dir() and (place / checkpoint.MANIFEST).is_file():
            return cls(ValidatedData(*file_formats.read_saved(place)), observation_space, action_space)
        if (folder := minari.folder_of(place)) is not None:
            return cls(ValidatedData(*minari.read(folder, observation_space, action_space), []))
        if holds_tables(place):
            return cls(path, observation_space, action_space)
        if place.is_dir():
            raise DataError(
                f"{place} holds no data set: it has no {checkpoint.MANIFEST} and no data/{minari.HDF5_FILE}."
            )
        try:
            return cls(file_formats.read_hdf5(place), observation_space, action_space)
        except DataError as error:
            raise DataError(str(error) if str(place) in str(error) else f"In {place}, {error}") from error.__cause__

    @classmethod
    def record(
        cls,
        policy: Policy | None,
        env: object,
        steps: int,
        *,
        explore: bool = True,
        seed: int | None = None,
        costs: list[str] | None = None,
    ) -> Self:
        """Plays a policy in an environment, and returns what happened.

        Args:
            policy: The policy, or None for uniform random actions.
            env: A Gymnasium id, a callable that makes an environment, or an environment. If it is the policy's own,
                it gets the policy's `env_config`.
            steps: The exact number of transitions.
            explore: Whether the policy explores. If False it acts greedily.
            seed: Seeds the environment and the exploration. If None, each recording differs.
            costs: The keys of `info` to keep, for a learner with `constraints`. None: those that the policy limits.
        """
        columns, stated = recording.record(policy, env, steps, explore, seed, costs)
        return cls(columns, *stated)

    def save(self, path: PathLike) -> None:
        """Writes the data as JSON and arrays under a format version, with no pickle, and as safely as a checkpoint.

        Args:
            path: A local or remote folder. An earlier data set there is replaced. A stream is written in pieces.
        """
        self._refuse_endless("be saved")
        file_formats.write_saved(path, self.pieces(costs=self.cost_names), self._spaces, self._guessed, self.cost_names)

    @property
    def is_streamed(self) -> bool:
        """Whether the rows come from a `tf.data.Dataset`, and are not held in memory."""
        return isinstance(self._rows, DatasetStream)

    @property
    def returns(self) -> np.ndarray:
        """The sum of the rewards of each episode that ends."""
        return np.concatenate([found.finished_returns for found in episodes_in(self.pieces())])

    def transitions(self) -> SampleBatch:
        """Gives a copy of all transitions in order.

        Returns:
            A batch with `obs`, `actions`, `rewards`, `new_obs` and the end flags. For a data set from `from_table`,
            observations are dicts by column name, and actions that are ids come as such.
        """
        self._refuse_endless("be held whole")
        steps = LoggedSteps.concat(list(self.pieces(costs=self.cost_names)))
        index = np.flatnonzero(steps.is_usable)
        rows = steps.rows(index) | {"new_obs": steps.new_obs(index)}
        named = {name: by_name(self.observation_space, rows[name]) for name in ("obs", "new_obs")}
        return SampleBatch(rows | named | {"actions": with_ids(self.action_space, rows["actions"])})

    def __len__(self) -> int:
        self._refuse_endless("be counted or fill replay")
        return self._summary.transitions

    def __bool__(self) -> bool:
        return True  # Or `if data:` would read a whole stream.

    def __str__(self) -> str:
        first, *others = self._summary.lines()
        if self.is_streamed:
            first += ", at the start of an endless stream" if self.is_endless else ", streamed"
        return "\n  ".join([f"Dataset of {first}", *others, *self._contents()])

    def __repr__(self) -> str:
        if not self.is_streamed:
            return str(self)
        return "\n  ".join(["Dataset, streamed. print() reads it through and counts.", *self._contents()])

    def _contents(self) -> list[str]:
        """The lines that say what a row holds. They need no pass over the rows."""
        lines = [f"{name}: {getattr(self, name)}{', guessed' * (name in self._guessed)}" for name in Spaces._fields]
        if columns := columns_of(self.observation_space):
            sizes = (f" ({len(each.vocabulary)} categories)" if each.vocabulary else "" for each in columns)
            lines[0] = "features: " + ", ".join(
                f"{each.name!r}{size}" for each, size in zip(columns, sizes, strict=True)
            )
        costs = ["costs: " + ", ".join(map(repr, self.cost_names))] if self.cost_names else []
        return [printable(line) for line in (*lines, *costs)]

    @property
    def _validated(self) -> ValidatedData:
        return ValidatedData(self._rows, self._spaces, self._guessed)

    @functools.cached_property
    def _summary(self) -> DatasetSummary:
        return DatasetSummary(self.pieces())

    def _refuse_endless(self, what: str) -> None:
        if self.is_endless:
            raise EndlessError(f"A tf.data.Dataset that repeats for ever cannot {what}. Leave out its repeat().")

    # The members below are for tfrl's trainers and estimators.

    @property
    def cost_names(self) -> list[str]:
        return list(self._rows.columns.get(COSTS, ())) if isinstance(self._rows, LoggedSteps) else []

    def pieces(self, endless: bool = False, costs: Collection[str] = ()) -> Iterator[LoggedSteps]:
        """One pass over the rows, in pieces that fit in memory, with these of their `costs`.

        A stream that repeats is cut, unless `endless`.
        """
        if missing := [name for name in costs if name not in self.cost_names]:
            raise DataError(
                f"constraints needs the cost {missing[0]!r} of each step in the data too. Name its column, as in "
                f"Dataset.from_table(..., costs={{{missing[0]!r}: ...}}), or its key of info, as in "
                f"Dataset.record(..., costs=[{missing[0]!r}]), or give a dict of columns its own costs."
            )
        if isinstance(self._rows, LoggedSteps):
            yield self._rows.with_costs(costs)
            return
        rows = 0
        for steps in self._rows:
            yield steps
            if self.is_endless and not endless and (rows := rows + len(steps)) >= _ROWS_OF_ENDLESS:
                return

    def survey(self) -> Iterator[LoggedSteps]:
        """The `pieces` to take statistics from. Unlike a whole pass, it is sure to end."""
        may_be_endless, rows = isinstance(self._rows, DatasetStream) and self._rows.may_be_endless, 0
        for steps in self.pieces():
            if may_be_endless and rows >= _ROWS_OF_UNKNOWN:
                warnings.warn(
                    f"The tf.data.Dataset may never end, so its statistics are those of its first {_ROWS_OF_UNKNOWN:,} "
                    "rows. It needs no repeat(). If it does end, state its length with "
                    "tf.data.experimental.assert_cardinality.",
                    stacklevel=1,
                )
                self._was_cut = True
                return
            yield steps
            rows += len(steps)

    @property
    def has_unread_rows(self) -> bool:
        """Whether a `survey` has missed rows, or would."""
        return self._was_cut or self.is_endless

    @property
    def is_endless(self) -> bool:
        """Whether the rows come from a `tf.data.Dataset` that repeats for ever."""
        return isinstance(self._rows, DatasetStream) and self._rows.is_endless

    @property
    def is_reordered(self) -> bool:
        """Whether the rows come from a `tf.data.Dataset` that gives others on each pass, as a shuffled one does."""
        return isinstance(self._rows, DatasetStream) and self._rows.is_reordered

    def sample(self, max_bytes: int, seed: int) -> LoggedSteps:
        """All rows; or of a stream that is larger than `max_bytes`, random runs of episodes from all of it."""
        rng, size, episode, key, limit = np.random.default_rng(seed), 0, -1, 0.0, 1.0
        kept: list[tuple[float, int, LoggedSteps]] = []  # A heap, whose top is the last piece with the largest key.
        for number, steps in enumerate(self.survey()):
            key, episode = key if steps.episodes[0] == episode else rng.random(), int(steps.episodes[-1])
            if key < limit:
                heapq.heappush(kept, (-key, -number, steps))
                size += steps.nbytes
            while size > max_bytes and len(kept) > 1:
                negated, _, dropped = heapq.heappop(kept)
                size, limit = size - dropped.nbytes, -negated
        return LoggedSteps.concat([steps for _, _, steps in sorted(kept, key=lambda each: -each[1])])

    def doubts_about_spaces(self) -> list[str]:
        """A warning's text for each guessed space that may well be wrong."""
        actions = (steps.columns["actions"] for steps in self.pieces())
        return list(doubts_about_guess(self._spaces, self._guessed, actions))

    def without_strays(self) -> Self:
        """The rows but for a few mistyped quantities, which would stretch a guessed `Box`."""
        kept = without_strays(self._validated)
        return self if kept.rows is self._rows else type(self)(kept)

    def fitted_to(
        self, observation_space: Space, action_space: Space, whose: str, slack: float = 0.0, is_resuming: bool = False
    ) -> Self:
        """The same rows in the spaces of an environment or a policy, in which the actions must mean the same.

        Args:
            observation_space: The new observation space.
            action_space: The new action space.
            whose: What errors call the owner of these spaces, such as "the environment".
            slack: The share of a `Box`'s range by which logged actions may exceed it, if their space was guessed.
            is_resuming: Whether the spaces are a saved policy's, so that a few rows beyond its bounds are left out.
        """
        if isinstance(self.action_space, NamedBox) and isinstance(action_space, NamedBox):
            check_order(self.action_space.names, action_space.names, whose)
        if slack and "action_space" in self._guessed and isinstance(action_space, Box):
            low, high = action_space.low.astype(float), action_space.high.astype(float)
            action_space = Box(low - slack * (high - low), high + slack * (high - low), dtype=np.float64)
        if "action_space" not in self._guessed and not spaces.same_actions(self.action_space, action_space):
            raise DataError(
                f"The data's action_space is {self.action_space}, but that of {whose} is {action_space}. If the "
                "logged actions mean the same there, give the data set that action_space."
            )
        contents = self._validated
        if is_resuming:
            contents = within_reach(contents, Spaces(observation_space, action_space))
        try:
            fitted = type(self)(contents, observation_space, action_space)
        except DataError as error:
            raise DataError(f"The data does not fit {whose}: {error}") from None
        fitted.logged_actions = self.logged_actions
        return fitted

    @functools.cached_property
    def logged_actions(self) -> Json:
        """What a run keeps of these actions, to judge those of later data by."""
        return describe_actions(self._validated)


class EndlessError(DataError, TypeError):
    """An endless stream was asked for all its rows. As a `TypeError`, it tells `list` that there is no length."""


def parse_data(given: object, current: object, name: str) -> object:
    """Parses the config field `data`. Its value is only checked when it is used, by `as_dataset`."""
    return os.fspath(given) if isinstance(given, os.PathLike) else given


def as_dataset(given: object) -> Dataset:
    """The `Dataset` that the config field `data` holds, names by its path, or describes for `from_table`."""
    if isinstance(given, Mapping) and "table" in given:
        named = dict(given)
        if (bounds := named.pop("action_bounds", None)) is not None:
            named["action_space"] = _box(bounds, np.size(named.get("action", 0)))
        try:
            inspect.signature(Dataset.from_table).bind(**named)
        except TypeError as error:
            raise ConfigError(f"data must hold the arguments of Dataset.from_table: {error}.") from None
        return Dataset.from_table(**named)
    if isinstance(given, str | os.PathLike):
        return Dataset.load(given)
    if not isinstance(given, Dataset):
        raise ConfigError(f"data must be a tfrl.Dataset or a path, not {type(given).__name__}. Wrap it in one.")
    return given


def _box(bounds: Nest, size: int) -> Box:
    """The `Box` for `size` actions, from a least and a greatest value for all of them, or for each in turn."""
    low, high = parse_pairs(bounds, "action_bounds", size).T.astype(np.float32)
    if not (low <= high).all():
        raise ConfigError(f"action_bounds must be a low and a high, in that order, not {bounds!r}.")
    return Box(low, high)


def saved_form(given: object) -> object:
    """The config field `data` as a checkpoint should hold it, so that a run may be resumed from another folder."""
    if isinstance(given, Mapping) and isinstance(given.get("table"), str | os.PathLike):
        return {**given, "table": saved_form(given["table"])}
    return str(locate(given).resolve()) if isinstance(given, str | os.PathLike) else given
