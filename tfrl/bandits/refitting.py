"""Refits a bandit's non-linear features from time to time, and rebuilds its regressions on the rows that it kept."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.bandits.arm_set import cold_start
from tfrl.bandits.encoding import BanditCodec, take_rows
from tfrl.bandits.feature_maps import LANDMARKS, KernelFeatures, NetworkFeatures
from tfrl.bandits.linear import LinearModel
from tfrl.errors import ConfigError
from tfrl.nests import Columns, Nest

REFIT_PREFIX = "refit/"
_FIRST_REFIT = 100  # Rows.
_GROWTH = 0.25  # Between two refits of a network, as a share of the rows kept.
_KERNEL_SAMPLE = 4096  # Rows from which a kernel takes its scale.
_REPLAYED_AT_ONCE = 8192

_BATCH, _STEPS_IN_A_ROUND, _MAX_ROUNDS = 128, 50, 100
_PATIENCE = 4  # Rounds without a better error on the rows that are held out.
_HELD_OUT, _MAX_HELD_OUT = 8, 4096  # One row in 8 is held out, up to about this many.


class PlayedRows(NamedTuple):
    """Logged decisions, reduced by `BanditCodec.rows_for_refit`."""

    obs: Nest
    arms: np.ndarray
    rewards: np.ndarray
    weights: np.ndarray


class Refitter:
    """Keeps the latest rows, and decides when to refit the features on them.

    A kernel is refitted each time that the rows double, until it has all its landmarks. A network is refitted for as
    long as it has trainable weights.
    """

    def __init__(self, codec: BanditCodec, settings: Mapping[str, Nest], seed: int) -> None:
        self._codec, self._seed = codec, seed
        self._is_kernel = isinstance(settings["features"], str)
        self._every, self._capacity = settings["refit_every"], LANDMARKS if self._is_kernel else settings["refit_rows"]
        self._pieces: list[list[np.ndarray]] = []  # The leaves of each batch that is kept.
        self._seen = self._fitted_at = self._missed = 0  # Rows. Missed ones came while a network was frozen.

    def use(self, model: LinearModel) -> None:
        """Works on `model` from now on. Adding an arm replaces the model."""
        self._model, self._trainer = model, FeatureTrainer(model)

    def _is_active(self) -> bool:
        assert self._model.features is not None
        return self._fitted_at < LANDMARKS if self._is_kernel else self._model.features.can_learn()

    def is_due(self, incoming: int) -> bool:
        """Whether to refit before `incoming` more rows are learned."""
        if not self._is_active():
            return False
        if self._is_kernel:
            return self._seen + incoming >= min(2 * self._fitted_at, LANDMARKS)
        if self._missed:
            raise ConfigError(
                f"model.features was frozen while {self._missed:,} rows were learned, so they were not kept, and a "
                "refit would lose them. Freeze it again, or learn the rows on a new policy."
            )
        gap = self._every or max(_FIRST_REFIT, _GROWTH * min(self._fitted_at, self._capacity))
        return self._seen + incoming >= self._fitted_at + gap

    def refit(self, batch: Columns) -> None:
        """Fits the features on the kept rows and the incoming `batch`, and the regressions on the kept rows."""
        model, rng = self._model, np.random.default_rng([self._seed, self._seen])
        incoming, most = len(batch["rewards"]), _KERNEL_SAMPLE if self._is_kernel else self._capacity
        fresh = self._leaves_of(batch, np.sort(rng.choice(incoming, min(incoming, most), replace=False)))
        rows = self._unflattened(_joined([each for each in (self._kept(), fresh) if each]))
        if isinstance(model.features, KernelFeatures):
            rows = take_rows(rows, rng.permutation(len(rows.arms)))
            model.features.fit(model.featurizer.kernel_inputs(self._codec.encode_obs(rows.obs), rows.arms).numpy())
        else:
            self._trainer.train(self._codec.encode_obs(rows.obs), *rows[1:], rng)
        self._fitted_at = self._seen + incoming
        self._replay()

    def _replay(self) -> None:
        """Rebuilds the regressions in the new features."""
        model, arm_set = self._model, self._codec.arm_set
        for part in (model.ridge, model.level, model.learned_prior, model.offsets):
            if part is not None:
                part.clear()
        if not self._pieces:
            return
        kept = self._unflattened(self._kept())
        # Arms on trial start from the others again, in the new features, and their own rows come after that.
        is_later = arm_set.is_on_trial[kept.arms]
        self._fit(take_rows(kept, ~is_later))
        if model.level is not None and model.learned_prior is None and arm_set.has_trials:
            cold_start(model.ridge, model.level, np.flatnonzero(arm_set.is_on_trial), arm_set.is_established)
        self._fit(take_rows(kept, is_later))

    def _fit(self, played: PlayedRows) -> None:
        for start in range(0, len(played.arms), _REPLAYED_AT_ONCE):
            obs, arms, rewards, weights = take_rows(played, slice(start, start + _REPLAYED_AT_ONCE))
            self._model.partial_fit(self._codec.encode_obs(obs), rewards, arms, weights)

    def keep(self, batch: Columns) -> None:
        """Keeps a `batch` that has just been learned, if a later refit will need it."""
        count = len(batch["rewards"])
        self._seen += count
        if self._is_active():
            latest = self._leaves_of(batch, np.arange(max(count - self._capacity, 0), count))
            self._pieces = [*self._pieces, latest]  # A shallow copy of this object keeps the old list.
            if len(self._pieces) > 256 or sum(len(piece[0]) for piece in self._pieces) > 2 * self._capacity:
                self._kept()
        elif self._is_kernel:
            self._pieces = []
        else:
            self._missed += count

    def _kept(self) -> list[np.ndarray]:
        self._pieces = [[leaf[-self._capacity :].copy() for leaf in _joined(self._pieces)]] if self._pieces else []
        return self._pieces[0] if self._pieces else []

    def _leaves_of(self, batch: Columns, index: np.ndarray) -> list[np.ndarray]:
        """The rows `index` as they are kept and saved: arms, rewards, weights, and then the observation's leaves."""
        rows = take_rows(batch, index)
        obs, arms = self._codec.rows_for_refit(rows["obs"], rows["actions"])
        return [arms, rows["rewards"], rows.get("weights", np.ones(len(index))), *nests.flatten(obs)]

    def _unflattened(self, leaves: list[np.ndarray]) -> PlayedRows:
        return PlayedRows(self._codec.obs_from_leaves(leaves[3:]), *leaves[:3])

    def get_state(self) -> dict[str, np.ndarray]:
        counts = np.array([self._seen, self._fitted_at, self._missed])
        return {f"{REFIT_PREFIX}{index}": each.copy() for index, each in enumerate([counts, *self._kept()])}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        count = sum(name.startswith(REFIT_PREFIX) for name in state)
        counts, *leaves = [np.array(state[f"{REFIT_PREFIX}{index}"]) for index in range(count)] or [np.zeros(3)]
        self._seen, self._fitted_at, self._missed = map(int, counts)
        self._pieces = [leaves] if leaves else []


def _joined(pieces: list[list[np.ndarray]]) -> list[np.ndarray]:
    return [np.concatenate(leaves) for leaves in zip(*pieces, strict=True)]


class FeatureTrainer:
    """Trains a Keras model's features to predict rewards: neural-linear (Riquelme et al. 2018, arXiv:1802.09127).

    Each training starts from the present weights and a fresh optimizer, so there is no state to save.
    """

    def __init__(self, model: LinearModel) -> None:
        self._model = model
        self._traced_for: list[int] | None = None

    def _prepare(self, features: NetworkFeatures) -> None:
        model, learned = self._model, features.learned()
        self._head = head = keras.Variable(np.zeros(model.ridge.theta.shape), dtype="float64")
        given = getattr(features.network(), "optimizer", None)
        optimizer = keras.optimizers.Adam(3e-3) if given is None else type(given).from_config(given.get_config())
        optimizer.build(moved := [*learned, head])
        self._initial_optimizer_state = [(each, each.numpy()) for each in optimizer.variables]

        def error(rows: Nest, picked: tf.Tensor, losses: list[tf.Tensor] | None = None) -> tf.Tensor:
            obs, arms, targets, weights = nests.map_leaves(lambda leaf: tf.gather(leaf, picked), rows)
            heads = tf.gather(tf.identity(head.value), arms % model.ridge.count)
            predicted = tf.reduce_sum(model.featurizer.played(obs, arms, losses) * heads, 1)
            return tf.reduce_mean(weights * tf.square(predicted - targets))

        def run_round(rows: Nest, batches: tf.Tensor, held_out: tf.Tensor) -> tf.Tensor:
            def step(number: tf.Tensor) -> tuple[tf.Tensor]:
                losses: list[tf.Tensor] = []
                with tf.GradientTape() as tape:
                    tape.watch(values := [each.value for each in moved])
                    loss = error(rows, batches[number], losses)
                    loss += sum(tf.cast(tf.reduce_sum(each), tf.float64) for each in losses)
                    loss = optimizer.scale_loss(loss)
                optimizer.apply(tape.gradient(loss, values, unconnected_gradients="zero"), moved)
                return (number + 1,)

            tf.while_loop(lambda number: number < _STEPS_IN_A_ROUND, step, (0,), parallel_iterations=1)
            return error(rows, held_out)

        self._run_round: Callable[..., tf.Tensor] = run_round
        self._traced: Callable[..., tf.Tensor] | None = None
        self._traced_for = list(map(id, learned))

    def train(
        self, obs: Nest, arms: np.ndarray, rewards: np.ndarray, weights: np.ndarray, rng: np.random.Generator
    ) -> None:
        """Trains on encoded rows, until the error on held-out ones stops falling. The best weights stay."""
        features, level = self._model.features, self._model.level
        assert isinstance(features, NetworkFeatures)
        if self._traced_for != list(map(id, features.learned())):
            self._prepare(features)
        mean, scale = rewards.mean() * self._model.model_config["intercept"], rewards.std()
        if not scale or not weights.any():
            return
        for variable, value in self._initial_optimizer_state:
            variable.assign(value)
        head = self._model.ridge.theta.numpy().copy()
        head[:, -1] -= mean if level is not None or head.any() else 0
        self._head.assign(head / scale)
        columns = obs, arms, (rewards - mean) / scale, weights / weights.mean()
        rows = nests.map_leaves(tf.convert_to_tensor, columns)
        if self._traced is None:
            free = nests.map_leaves(lambda leaf: tf.TensorSpec([None, *leaf.shape[1:]], leaf.dtype), rows)
            specs = [free, tf.TensorSpec([_STEPS_IN_A_ROUND, _BATCH], tf.int64), tf.TensorSpec([None], tf.int64)]
            self._traced = tf.function(self._run_round, input_signature=specs, autograph=False)
        # A row that was held out before is held out again, for as long as none has been dropped.
        numbers = np.arange(len(arms))
        is_held = numbers % max(_HELD_OUT, len(arms) // _MAX_HELD_OUT) == 1
        least, best, waited = np.inf, features.get_weights(), 0
        for _ in range(_MAX_ROUNDS):
            batches = rng.choice(numbers[~is_held], (_STEPS_IN_A_ROUND, _BATCH))
            found = float(self._traced(rows, batches, numbers[is_held]))
            if found < least:
                least, best, waited = found, features.get_weights(), 0
            elif (waited := waited + 1) == _PATIENCE:
                break
        features.set_weights(best)
        features.record_outputs()
