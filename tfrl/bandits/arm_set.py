"""Which arms have been removed, and which were added lately and are still on trial."""

from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.bandits.ridge import BayesianRidge, RewardLevel
from tfrl.spaces import MASK_KEY
from tfrl.spaces.saved import discrete

DiscreteSpace: TypeAlias = "gym_spaces.Discrete[np.integer]"

ARM_SET_KEY = "roster"  # In a bandit's weights.
# An arm's entries: whether it is removed; and of its trial, the rows left, the rows had, and what those fell short by.
_REMOVED, _LEFT, _HAD, _SHORTFALL = range(4)
_CLEARLY = 4.0  # Standard errors.

# A new arm may differ from the average by twice as much as the others do, which puts their best within its reach.
_WIDER = 2.0
_MOST_CONSULTED = 16  # Arms whose rows show what contexts look like.


class ArmSet:
    """Its masks are None while they would be all true or all false, so a trace holds for one `kind` only."""

    def __init__(self, arms: int) -> None:
        self._entries = np.zeros((arms, 4))
        self._masks: tf.Variable | None = None  # [2, K]: available, on trial.
        self.num_removed, self.has_trials = 0, False
        self.on_masks_changed: Callable[[], None] = lambda: None

    @property
    def is_removed(self) -> np.ndarray:
        return self._entries[:, _REMOVED] > 0

    @property
    def is_on_trial(self) -> np.ndarray:
        return self._entries[:, _LEFT] > 0

    @property
    def is_established(self) -> np.ndarray:
        return ~(self.is_removed | self.is_on_trial)

    def available(self) -> tf.Tensor | None:
        """[K], bool."""
        return self._masks[0] > 0 if self._masks is not None and self.num_removed else None

    def on_trial(self) -> tf.Tensor | None:
        """[K], 1 or 0."""
        return self._masks[1] if self._masks is not None and self.has_trials else None

    def resize(self, arms: int) -> None:
        self._entries = np.concatenate([self._entries, np.zeros((arms, 4))])[:arms]
        self._update_masks()

    def set_removed(self, arm: int, is_removed: bool) -> None:
        self._entries[arm] = [is_removed, 0, 0, 0]
        self._update_masks()

    def start_trial(self, arms: np.ndarray, rows: float) -> None:
        self._entries[arms, _LEFT] = rows
        self._update_masks()

    def count_trials(self, arms: np.ndarray, shortfalls: np.ndarray) -> None:
        """Notes rows of zero-based `arms`, whose rewards were below the usual one by `shortfalls` typical errors.

        A trial ends when its rows are in, or sooner if it is clearly costing something.
        """
        entries, was_on_trial = self._entries, self.is_on_trial
        rows, short = (np.bincount(arms, each, len(entries)) for each in (None, shortfalls))
        entries[was_on_trial, _LEFT:] += np.column_stack([-rows, rows, short])[was_on_trial]
        is_over = (entries[:, _LEFT] <= 0) | (entries[:, _SHORTFALL] > _CLEARLY * np.sqrt(entries[:, _HAD] + 10))
        entries[is_over, _LEFT:] = 0
        if (is_over & was_on_trial).any():
            self._update_masks()

    def _update_masks(self) -> None:
        before = self.num_removed > 0, self.has_trials
        self.num_removed, self.has_trials = int(self.is_removed.sum()), bool(self.is_on_trial.any())
        if before != (self.num_removed > 0, self.has_trials):
            self.on_masks_changed()
        masks = np.array([~self.is_removed, self.is_on_trial], np.float64)
        if self._masks is not None and self._masks.shape == masks.shape:
            self._masks.assign(masks)
        elif self.num_removed or self.has_trials:
            self._masks = tf.Variable(masks, trainable=False)

    def get_state(self) -> dict[str, np.ndarray]:
        return {ARM_SET_KEY: self._entries.copy()} if self.num_removed or self.has_trials else {}

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Takes its own entry of `state`, once it has as many arms as that."""
        self._entries = np.array(state.get(ARM_SET_KEY, 0 * self._entries), np.float64).reshape(self._entries.shape)
        self._update_masks()


def count_removed(state: Mapping[str, np.ndarray]) -> int:
    return int(np.count_nonzero(state[ARM_SET_KEY][:, _REMOVED])) if ARM_SET_KEY in state else 0


class ArmSpace(gym_spaces.Discrete):
    """Arms of which `removed` are no longer offered, and so need no share of `probability_floor`."""

    def __init__(self, like: DiscreteSpace, num_removed: int) -> None:
        super().__init__(int(like.n), start=int(like.start))
        vars(self).update(dtype=like.dtype, n=like.n, start=like.start)  # Older Gymnasium takes no dtype.
        self.num_removed = num_removed


def resized_spaces(
    observation_space: gym_spaces.Space, action_space: DiscreteSpace, num_arms: int, num_removed: int
) -> tuple[gym_spaces.Space, DiscreteSpace]:
    """The same spaces for another number of arms."""
    actions = discrete(num_arms, int(action_space.start), action_space.dtype.type)
    if isinstance(observation_space, gym_spaces.Dict) and MASK_KEY in observation_space.spaces:
        mask = _resized_mask(observation_space[MASK_KEY], num_arms)
        observation_space = gym_spaces.Dict({**observation_space.spaces, MASK_KEY: mask})
    return observation_space, ArmSpace(actions, num_removed) if num_removed else actions


def _resized_mask(mask: gym_spaces.Space, num_arms: int) -> gym_spaces.Space:
    if isinstance(mask, gym_spaces.Box):
        return gym_spaces.Box(mask.low.min(), mask.high.max(), (num_arms,), mask.dtype.type)
    if isinstance(mask, gym_spaces.MultiDiscrete):
        return gym_spaces.MultiDiscrete([2] * num_arms, mask.dtype.type)
    return gym_spaces.MultiBinary(num_arms)


def cold_start(ridge: BayesianRidge, level: RewardLevel, new: np.ndarray, is_peer: np.ndarray) -> float:
    """Gives the arms `new` the mean coefficients of those of their peers [K] that have rows.

    They hold those as firmly as some number of typical rows would. Returns how many real rows it takes to outweigh
    them, or 0 if there is no peer to start from.
    """
    root, theta, tallies = (each.numpy().copy() for each in (ridge.root, ridge.theta, ridge.tallies))
    peers = np.flatnonzero(is_peer & (tallies[:, 0] >= 1))
    if not len(peers):
        return 0.0
    weights, errors = tallies[peers].T
    typical, noise = np.median(weights), errors.sum() / weights.sum()
    shares = (
        np.minimum(weights, typical) / np.minimum(weights, typical).sum()
    )  # A much-played arm is still just one arm.
    mean = shares @ theta[peers]
    # The second moments of the contexts are axes^T diag(sizes^2) axes.
    consulted = peers[np.argsort(-weights, kind="stable")[:_MOST_CONSULTED]]
    factors = np.linalg.inv(root[consulted]).transpose(0, 2, 1).reshape(-1, ridge.size)
    _, sizes, axes = np.linalg.svd(np.linalg.qr(factors, "r") / np.sqrt(tallies[consulted, 0].sum()))
    # The variance between the peers' predictions, and that of one arm's after each number of rows.
    between = shares @ np.square((theta[peers] - mean) @ axes.T * sizes).sum(1) / max(1 - shares @ shares, 1e-9)
    counts = np.geomspace(1e-3, typical / _WIDER**2 if len(peers) > 1 else 1, 200)
    variances = noise * (sizes**2 / (ridge.penalty + counts[:, None] * sizes**2)).sum(1)
    rows = counts[max(int((variances >= _WIDER**2 * between).sum()) - 1, 0)]
    root[new] = axes / np.sqrt(ridge.penalty + rows * sizes**2)[:, None]
    theta[new], tallies[new] = mean, [rows, rows * noise]
    for variable, value in ((ridge.root, root), (ridge.theta, theta), (ridge.tallies, tallies)):
        variable.assign(value)
    level.pull.assign(level.pull_of(ridge.root.value))
    return float(max(rows, ridge.size))
