"""`Fitter`: all that happens to checked rows on their way into a bandit's model, around the compiled update."""

from collections.abc import Callable, Iterator, Mapping
from typing import Protocol

import numpy as np

from tfrl import nests
from tfrl.bandits.codec import BanditCodec
from tfrl.bandits.fingerprints import Fingerprints, hashes
from tfrl.bandits.level import MEAN
from tfrl.bandits.linear import LinearModel
from tfrl.bandits.refitting import Played, Refitter
from tfrl.bandits.table_codec import TableCodec
from tfrl.bandits.watching import OutlierWatch, ScaleWatch
from tfrl.config import Config
from tfrl.nests import Columns
from tfrl.policy.reports import LearnResult

_HASHED_AT_ONCE = 2**15


class Update(Protocol):
    def __call__(self, rows: Columns, is_last: bool) -> LearnResult:
        """Learns one piece of a batch. Only the last counts as an update."""


class Fitter:
    def __init__(self, codec: BanditCodec, model: LinearModel, config: Config) -> None:
        self._codec, self._range, self._half_life = (
            codec,
            config.get("reward_range"),
            config.get("half_life"),
        )
        self._outliers, self._fingerprints = OutlierWatch(), Fingerprints()
        is_scaled = isinstance(codec, TableCodec) or model.features is not None
        self._scales = ScaleWatch([] if is_scaled else codec.features, model.ridge.penalty)
        settings = model.model_config
        self._refitter = None if model.features is None else Refitter(codec, settings, config.drawn_seed)
        self.use(model)

    def use(self, model: LinearModel) -> None:
        """Takes over a model, which may replace one of fewer arms."""
        self._model = model
        model.ridge.half_life, model.on_trial, model.is_refitted = self._half_life, self._codec.roster.on_trial, True
        if self._refitter is not None:
            self._refitter.use(model)

    def has_stages(self, count: int) -> bool:
        """Whether learning so many rows may fail after it has changed something."""
        return count > (self._codec.rows_at_once or count) or (
            self._refitter is not None and self._refitter.is_due(count)
        )

    def fit(self, rows: Columns, update: Update) -> LearnResult:
        logged, count = rows, len(rows["rewards"])
        if self._range is not None:
            rows = rows | {"rewards": np.clip(rows["rewards"], *self._range)}
        weighed = rows["rewards"] if "weights" not in rows else rows["rewards"][rows["weights"] > 0]
        outliers = self._outliers.after(weighed) if self._range is None and len(weighed) else None
        self._scales.look(rows["obs"], count)
        if self._refitter is not None and self._refitter.is_due(count):
            self._refitter.refit(count, self._taker(rows))
        result = self._in_pieces(rows, count, update)
        if outliers is not None:
            self._outliers.accept(*outliers)
        if self._refitter is not None:
            self._refitter.keep(count, self._taker(rows))
        if self._codec.roster.kind[1]:
            self._count_trials(rows)
        for columns in self._identifying(logged):
            self._fingerprints.add(columns)
        return result

    def _in_pieces(self, rows: Columns, count: int, update: Update) -> LearnResult:
        step = self._codec.rows_at_once
        if step is None:
            return update(rows, True)
        # An update costs D^3 for each arm in it, so each piece should have few. Forgetting needs the given order.
        is_free = count > step and self._half_life is None and self._model.ridge.count > 1
        order = np.argsort(rows["actions"], kind="stable") if is_free else np.arange(count)
        for start in range(0, count, step):
            result = update(_taken(rows, order[start : start + step]), start + step >= count)
        result["learner_stats"]["count"] = count
        return result

    def _taker(self, rows: Columns) -> Callable[[np.ndarray], Played]:
        def take(index: np.ndarray) -> Played:
            part = _taken(rows, index)
            obs, arms = self._codec.to_keep(part["obs"], part["actions"])
            return Played(obs, arms, part["rewards"], part.get("weights", np.ones(len(index))))

        return take

    def _count_trials(self, rows: Columns) -> None:
        assert self._model.level is not None
        weight, errors = self._model.ridge.tallies.numpy().sum(0)
        shortfalls = (self._model.level.summary.numpy()[MEAN] - rows["rewards"]) / (np.sqrt(errors / weight) or 1)
        counted = rows["weights"] > 0 if "weights" in rows else slice(None)
        self._codec.roster.count(rows["actions"][counted].astype(np.int64) - self._codec.start, shortfalls[counted])

    def _identifying(self, rows: Columns) -> Iterator[list[np.ndarray]]:
        """The columns by which rows are known again, some rows at a time."""
        count = len(rows["rewards"])
        for start in range(0, count, _HASHED_AT_ONCE):
            is_whole = count <= _HASHED_AT_ONCE and self._codec.rows_at_once is None
            part = rows if is_whole else _taken(rows, slice(start, start + _HASHED_AT_ONCE))
            obs, arms = self._codec.played_only(part["obs"], part["actions"])
            yield [arms, part["rewards"], *nests.flatten(obs)]

    def has_learned(self, rows: Columns) -> bool:
        """Whether these checked rows seem to be, in good part, ones that it has learned."""
        return self._fingerprints.recognises(np.concatenate(list(map(hashes, self._identifying(rows)))))

    def get_weights(self) -> dict[str, np.ndarray]:
        """The rows that a refit needs. A policy that got the weights alone would lose them at its next."""
        return {} if self._refitter is None else self._refitter.get_state()

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        if self._refitter is not None:
            self._refitter.set_state(weights)

    def get_state(self) -> dict[str, np.ndarray]:
        return self._outliers.get_state() | self._fingerprints.get_state()

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._outliers.set_state(state)
        self._fingerprints.set_state(state)


def _taken(rows: Columns, index: slice | np.ndarray) -> Columns:
    return nests.map_leaves(lambda leaf: leaf[index], rows)
