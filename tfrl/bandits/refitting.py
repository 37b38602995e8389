"""Fits a bandit's features anew from time to time, and its regressions again on the rows that it has kept."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfrl import nests
from tfrl.bandits.codec import BanditCodec
from tfrl.bandits.feature_maps import LANDMARKS, KernelFeatures
from tfrl.bandits.feature_training import FeatureTrainer
from tfrl.bandits.linear import LinearModel
from tfrl.bandits.newcomers import start_from_peers
from tfrl.errors import ConfigError
from tfrl.nests import Nest

PREFIX = "refit/"
_FIRST_REFIT = 100  # Rows.
_GROWTH = 0.25  # Of the rows kept, from one refit of a network to the next.
_FOR_A_SCALE = 4096  # Rows from which a kernel takes its scale.
_REPLAYED_AT_ONCE = 8192


class Played(NamedTuple):
    """Rows as `BanditCodec.to_keep` gives them."""

    obs: Nest
    arms: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray

    def rows(self, index: slice | np.ndarray) -> "Played":
        return Played(*(nests.map_leaves(lambda leaf: leaf[index], part) for part in self))


class Refitter:
    """A kernel is fitted each time that the rows double, until it has its landmarks. A network is for good."""

    def __init__(self, codec: BanditCodec, settings: Mapping[str, Nest], seed: int) -> None:
        self._codec, self._seed = codec, seed
        self._is_kernel = isinstance(settings["features"], str)
        self._every, self._capacity = settings["refit_every"], LANDMARKS if self._is_kernel else settings["refit_rows"]
        self._pieces: list[list[np.ndarray]] = []  # The leaves of each batch that is kept.
        self._seen = self._fitted_at = self._missed = 0  # In rows. The last came while a network was frozen.

    def use(self, model: LinearModel) -> None:
        self._model, self._trainer = model, FeatureTrainer(model)

    def _is_active(self) -> bool:
        assert self._model.features is not None
        return self._fitted_at < LANDMARKS if self._is_kernel else self._model.features.can_learn()

    def is_due(self, coming: int) -> bool:
        if not self._is_active():
            return False
        if self._is_kernel:
            return self._seen + coming >= min(2 * self._fitted_at, LANDMARKS)
        if self._missed:
            raise ConfigError(
                f"model.features was frozen while {self._missed:,} rows were learned, so they were not kept, and a "
                "refit would lose them. Freeze it again, or learn the rows on a new policy."
            )
        gap = self._every or max(_FIRST_REFIT, _GROWTH * min(self._fitted_at, self._capacity))
        return self._seen + coming >= self._fitted_at + gap

    def refit(self, coming: int, take: Callable[[np.ndarray], Played]) -> None:
        """Before `coming` rows are learned, which `take` gives by their numbers. They help to fit the features."""
        model, rng = self._model, np.random.default_rng([self._seed, self._seen])
        most = _FOR_A_SCALE if self._is_kernel else self._capacity
        fresh = take(np.sort(rng.choice(coming, min(coming, most), replace=False)))
        rows = self._unflattened(_joined([each for each in (self._kept(), _leaves(fresh)) if each]))
        if isinstance(model.features, KernelFeatures):
            rows = rows.rows(rng.permutation(len(rows.arms)))
            model.features.fit(model.design.kernel_inputs(self._codec.encode_obs(rows.obs), rows.arms).numpy())
        else:
            self._trainer.train(self._codec.encode_obs(rows.obs), *rows[1:], rng)
        self._fitted_at = self._seen + coming
        self._replay()

    def _replay(self) -> None:
        model, roster = self._model, self._codec.roster
        model.ridge.clear()
        if model.level is not None:
            model.level.clear()
        if not self._pieces:
            return
        kept = self._unflattened(self._kept())
        # Arms on trial start from the others again, in the new features, and their own rows come after that.
        is_later = roster.is_on_trial[kept.arms]
        self._fit(kept.rows(~is_later))
        if model.level is not None and roster.is_on_trial.any():
            is_peer = ~(roster.is_on_trial | roster.is_removed)
            start_from_peers(model.ridge, model.level, np.flatnonzero(roster.is_on_trial), is_peer)
        self._fit(kept.rows(is_later))

    def _fit(self, played: Played) -> None:
        for start in range(0, len(played.arms), _REPLAYED_AT_ONCE):
            obs, arms, rewards, weights = played.rows(slice(start, start + _REPLAYED_AT_ONCE))
            self._model.partial_fit(self._codec.encode_obs(obs), rewards, arms, weights)

    def keep(self, count: int, take: Callable[[np.ndarray], Played]) -> None:
        """After `count` rows have been learned."""
        self._seen += count
        if self._is_active():
            self._pieces.append(_leaves(take(np.arange(max(count - self._capacity, 0), count))))
            if len(self._pieces) > 256 or sum(len(piece[0]) for piece in self._pieces) > 2 * self._capacity:
                self._kept()
        elif self._is_kernel:
            self._pieces = []
        else:
            self._missed += count

    def _kept(self) -> list[np.ndarray]:
        self._pieces = [[leaf[-self._capacity :].copy() for leaf in _joined(self._pieces)]] if self._pieces else []
        return self._pieces[0] if self._pieces else []

    def _unflattened(self, leaves: list[np.ndarray]) -> Played:
        return Played(self._codec.packed(leaves[3:]), *leaves[:3])

    def get_state(self) -> dict[str, np.ndarray]:
        counts = np.array([self._seen, self._fitted_at, self._missed])
        return {f"{PREFIX}{index}": each.copy() for index, each in enumerate([counts, *self._kept()])}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        count = sum(name.startswith(PREFIX) for name in state)
        counts, *leaves = [np.array(state[f"{PREFIX}{index}"]) for index in range(count)] or [np.zeros(3)]
        self._seen, self._fitted_at, self._missed = map(int, counts)
        self._pieces = [leaves] if leaves else []


def _leaves(played: Played) -> list[np.ndarray]:
    return [*played[1:], *nests.flatten(played.obs)]


def _joined(pieces: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(leaves) for leaves in zip(*pieces, strict=True)]
