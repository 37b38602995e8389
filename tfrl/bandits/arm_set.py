"""The set of arms as it changes: removed arms, the cold start of new ones, and the spaces that go with them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TypeAlias, cast

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl.bandits.posterior import Prior
from tfrl.bandits.ridge import BayesianRidge, RewardLevel
from tfrl.spaces import MASK_KEY
from tfrl.spaces.serialization import discrete

DiscreteSpace: TypeAlias = "gym_spaces.Discrete[np.integer]"

ARM_SET_KEY, CAPACITY_KEY = "roster", "arm_capacity"  # In a bandit's weights.
_SPARE_ARMS, _SPARE_NUMBERS = 32, 2**20  # A bandit that grows makes room for so many, as far as their roots stay small.
# The columns of an arm's entry. The last three describe its trial, and the shortfall is summed over the rows seen.
_REMOVED, _ROWS_LEFT, _ROWS_SEEN, _SHORTFALL = range(4)
_STOP_THRESHOLD = 4.0  # A trial stops early at a shortfall of this many standard errors.

# A new arm may differ from the average by twice as much as the others do, which puts their best within its reach.
_SPREAD_FACTOR = 2.0
_MAX_CONSULTED = 16  # Peers from whose rows the distribution of contexts is estimated.


class ArmSet:
    """Tracks which of a bandit's `arms` are removed, and which are new and still on trial.

    An arm on trial is guaranteed an even share of the traffic. The `is_` properties are bool arrays [K], and
    `available` and `on_trial` are tensor masks for traces. A mask is None while it would have no effect, so that most
    bandits pay nothing for it. When one appears or goes, traces are stale, and `on_masks_changed` is called.

    TensorFlow never frees a trace. So once a bandit has grown, its variables have a `capacity` for more arms than it
    has, it always has masks, and a trace can read the number of arms as it runs.
    """

    def __init__(self, arms: int, capacity: int) -> None:
        self._entries = np.zeros((arms, 4))
        self._masks: tf.Variable | None = None  # [capacity, 3]: available, on trial, exists.
        self.capacity, self.num_removed, self.has_trials = capacity, 0, False
        self._in_traces, self._counts_at_run_time = (False, False), False
        self.on_masks_changed: Callable[[], None] = lambda: None
        self._update_masks()

    @property
    def is_removed(self) -> np.ndarray:
        return self._entries[:, _REMOVED] > 0

    @property
    def is_on_trial(self) -> np.ndarray:
        return self._entries[:, _ROWS_LEFT] > 0

    @property
    def is_established(self) -> np.ndarray:
        return ~(self.is_removed | self.is_on_trial)

    @property
    def has_room(self) -> bool:
        return self.capacity > len(self._entries)

    def in_use(self, rows: tf.Tensor | tf.Variable) -> tf.Tensor:
        """The first K of `rows` [capacity, ...]. A tensor function."""
        rows = tf.convert_to_tensor(rows)
        if self._masks is None or not self.has_room:
            return rows
        count = tf.cast(tf.reduce_sum(self._masks[:, 2]), tf.int32) if self._counts_at_run_time else len(self._entries)
        return rows[:count]

    @contextlib.contextmanager
    def for_any_count(self) -> Iterator[None]:
        """What is traced in this block holds for any number of arms within the capacity."""
        try:
            self._counts_at_run_time = True
            yield
        finally:
            self._counts_at_run_time = False

    def available(self) -> tf.Tensor | None:
        """Which arms may be chosen, bool [K]. None if all may."""
        return self.in_use(self._masks)[:, 0] > 0 if self._in_traces[0] else None

    def on_trial(self) -> tf.Tensor | None:
        """1 for each arm on trial and 0 for the rest, [K]. None if there is no trial."""
        return self.in_use(self._masks)[:, 1] if self._in_traces[1] else None

    def capacity_for(self, arms: int, root_size: int) -> int:
        """The capacity to have for this many arms, if each takes `root_size` numbers."""
        if arms < self.capacity or arms == len(self._entries):
            return self.capacity
        return arms + max(arms // 4, min(_SPARE_ARMS, _SPARE_NUMBERS // root_size), 2)

    def resize(self, arms: int, capacity: int) -> None:
        self._entries, self.capacity = np.concatenate([self._entries, np.zeros((arms, 4))])[:arms], capacity
        self._update_masks()

    def set_removed(self, arm: int, is_removed: bool) -> None:
        self._entries[arm] = [is_removed, 0, 0, 0]
        self._update_masks()

    def start_trial(self, arms: np.ndarray, rows: float) -> None:
        """Puts the zero-based `arms` on trial until each has `rows` rows."""
        self._entries[arms, _ROWS_LEFT] = rows
        self._update_masks()

    def count_trials(self, arms: np.ndarray, shortfalls: np.ndarray) -> bool:
        """Counts learned rows towards trials. A trial ends when its rows are in, or once it clearly loses reward.

        Args:
            arms: Each row's zero-based arm, [B].
            shortfalls: How far each row's reward is below the mean reward, in typical prediction errors, [B].

        Returns:
            Whether a trial has ended with rewards that are clearly below or above the mean.
        """
        entries, was_on_trial = self._entries, self.is_on_trial
        rows, short = (np.bincount(arms, each, len(entries)) for each in (None, shortfalls))
        entries[was_on_trial, _ROWS_LEFT:] += np.column_stack([-rows, rows, short])[was_on_trial]
        deviations = entries[:, _SHORTFALL] / np.sqrt(entries[:, _ROWS_SEEN] + 10)
        is_over = (deviations > _STOP_THRESHOLD) | (entries[:, _ROWS_LEFT] <= 0)
        entries[is_over, _ROWS_LEFT:] = 0
        if (is_over & was_on_trial).any():
            self._update_masks()
        return bool((abs(deviations[is_over]) > _STOP_THRESHOLD).any())

    def _update_masks(self) -> None:
        self.num_removed, self.has_trials = int(self.is_removed.sum()), bool(self.is_on_trial.any())
        masks = np.zeros((self.capacity, 3))
        masks[: len(self._entries)] = np.column_stack([~self.is_removed, self.is_on_trial, np.ones(len(self._entries))])
        in_traces = self.has_room or self.num_removed > 0, self.has_room or self.has_trials
        if self._masks is not None and self._masks.shape == masks.shape:
            self._masks.assign(masks)
        elif any(in_traces):
            self._masks = tf.Variable(masks, trainable=False)
        if in_traces != self._in_traces:
            self.on_masks_changed()
            self._in_traces = in_traces

    def get_state(self) -> dict[str, np.ndarray]:
        state = {ARM_SET_KEY: self._entries.copy()} if any(self._in_traces) else {}
        return state | ({CAPACITY_KEY: np.array(self.capacity)} if self.has_room else {})

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Reads its own entry of a bandit's `state`. It must have been resized to that bandit's arms."""
        self._entries = np.array(state.get(ARM_SET_KEY, 0 * self._entries), np.float64).reshape(self._entries.shape)
        self._update_masks()


def count_removed(state: Mapping[str, np.ndarray]) -> int:
    """The number of removed arms in a bandit's weights or state."""
    return int(np.count_nonzero(state[ARM_SET_KEY][:, _REMOVED])) if ARM_SET_KEY in state else 0


class ArmSpace(gym_spaces.Discrete):
    """The action space `like`, with what a bandit's hooks must know beyond it.

    Args:
        like: The plain space.
        num_removed: How many of its arms are not offered, and need no `probability_floor`.
        capacity: For how many arms a model's variables have room. By default, for those that there are.
    """

    def __init__(self, like: DiscreteSpace, num_removed: int, capacity: int | None = None) -> None:
        super().__init__(int(like.n), start=int(like.start))
        self.dtype, self.n, self.start = like.dtype, like.n, like.start  # type: ignore[assignment]
        self.num_removed, self.capacity = num_removed, capacity or int(like.n)


def capacity_of(action_space: gym_spaces.Space) -> int:
    """For how many arms to make variables."""
    return action_space.capacity if isinstance(action_space, ArmSpace) else int(cast(DiscreteSpace, action_space).n)


def resized_spaces(
    observation_space: gym_spaces.Space, action_space: DiscreteSpace, num_arms: int, num_removed: int, capacity: int
) -> tuple[gym_spaces.Space, DiscreteSpace]:
    """A bandit's spaces for `num_arms` arms. An action mask in the observation is resized too."""
    actions = discrete(num_arms, int(action_space.start), action_space.dtype.type)
    if isinstance(observation_space, gym_spaces.Dict) and MASK_KEY in observation_space.spaces:
        mask = _resized_mask(observation_space[MASK_KEY], num_arms)
        observation_space = gym_spaces.Dict({**observation_space.spaces, MASK_KEY: mask})
    return observation_space, ArmSpace(
        actions, num_removed, capacity
    ) if num_removed or capacity > num_arms else actions


def _resized_mask(mask: gym_spaces.Space, num_arms: int) -> gym_spaces.Space:
    if isinstance(mask, gym_spaces.Box):
        return gym_spaces.Box(mask.low.min(), mask.high.max(), (num_arms,), mask.dtype.type)
    if isinstance(mask, gym_spaces.MultiDiscrete):
        return gym_spaces.MultiDiscrete([2] * num_arms, mask.dtype.type)
    return gym_spaces.MultiBinary(num_arms)


def cold_start(ridge: BayesianRidge, level: RewardLevel, new: np.ndarray, is_peer: np.ndarray) -> float:
    """Starts new arms at the mean coefficients of the trained ones, where a given penalty lets arms share none.

    The start is held as firmly as some number of typical rows would hold it. That number is chosen so that a new arm's
    uncertainty is `_SPREAD_FACTOR` times the spread between its peers.

    Args:
        ridge: The regressions, which are changed in place.
        level: Their reward level, which is kept consistent.
        new: The zero-based arms to start.
        is_peer: Which arms may serve as peers, [K]. Those without rows are left out.

    Returns:
        How many real rows it takes to outweigh the start, or 0 if there is no peer.
    """
    root, theta, tallies = (each.numpy().copy() for each in (ridge.root, ridge.theta, ridge.tallies))
    peers = np.flatnonzero(is_peer & (tallies[: len(is_peer), 0] >= 1))
    if not len(peers):
        return 0.0
    weights, errors = tallies[peers].T
    typical, noise = np.median(weights), errors.sum() / weights.sum()
    capped = np.minimum(weights, typical)  # A much-played arm is still just one arm.
    shares = capped / capped.sum()
    mean = shares @ theta[peers]
    # The second moments of the contexts are axes^T diag(sizes^2) axes.
    consulted = peers[np.argsort(-weights, kind="stable")[:_MAX_CONSULTED]]
    factors = np.linalg.inv(root[consulted]).transpose(0, 2, 1).reshape(-1, ridge.size)
    _, sizes, axes = np.linalg.svd(np.linalg.qr(factors, "r") / np.sqrt(tallies[consulted, 0].sum()))
    # The variance between the peers' predictions, and that of one arm's after each number of rows.
    between = shares @ np.square((theta[peers] - mean) @ axes.T * sizes).sum(1) / max(1 - shares @ shares, 1e-9)
    counts = np.geomspace(1e-3, typical / _SPREAD_FACTOR**2 if len(peers) > 1 else 1, 200)
    variances = noise * (sizes**2 / (ridge.penalty + counts[:, None] * sizes**2)).sum(1)
    rows = counts[max(int((variances >= _SPREAD_FACTOR**2 * between).sum()) - 1, 0)]
    root[new] = axes / np.sqrt(ridge.penalty + rows * sizes**2)[:, None]
    theta[new], tallies[new] = mean, [rows, rows * noise]
    for variable, value in ((ridge.root, root), (ridge.theta, theta), (ridge.tallies, tallies)):
        variable.assign(value)
    level.pull.assign(level.pull_of(ridge.root.value, Prior(ridge.penalty**0.5, level.prior_mean())))
    return float(max(rows, ridge.size))
