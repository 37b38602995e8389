"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738): a policy's value, with no environment."""

import dataclasses
import math
import warnings
from collections.abc import Iterator

import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec import leaf_codecs
from tfrl.config import Option
from tfrl.datasets.dataset import Dataset, as_dataset
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.datasets.preprocessing import fit_normalizers, rows_at_once, runs_of, states_before
from tfrl.datasets.recording import acting_seeded, check_policy
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.ope.q_function import BATCH_SIZE, UPDATES_PER_CALL, WIDTH, FixedPoint, QFeatures
from tfrl.policy.policy import Policy
from tfrl.storage.paths import PathLike

_MAX_GROUPS, _FEW_EPISODES = 200, 20
_MAX_BYTES = 2**28  # Of a stream.
_ROWS_INSPECTED = 20_000
_SLACK = 0.25  # A policy's bounds may have been guessed from other logs, whose extremes differ.

_DRAWS = 4  # Of an exploring policy's action, at each row.
_FIRST_DRAWS = 2000  # At first states, over all episodes: nothing else averages their noise away.


@dataclasses.dataclass(frozen=True, repr=False)
class ValueEstimate:
    """A mean discounted return from the data's first states, its interval, and reasons not to believe them."""

    value: float
    low: float
    high: float
    warnings: list[str]
    episodes: int
    confidence: float

    def __repr__(self) -> str:
        first = (
            f"value {self.value:.4g}; {100 * self.confidence:g}% interval {self.low:.4g} to {self.high:.4g}, from "
            f"{self.episodes:,} episodes"
        )
        return "\n".join([first, *(f"Warning: {warning}" for warning in self.warnings)])


def fitted_q(
    policy: Policy,
    data: Dataset | PathLike,
    gamma: float = 0.99,
    *,
    explore: bool = False,
    steps: int = 4000,
    confidence: float = 0.95,
    seed: int = 0,
) -> ValueEstimate:
    """Estimates what a policy would earn from the first states of some data, as if there were no time limit.

    A network is fitted to the policy's action values (Le, Voloshin and Yue 2019, arXiv:1903.08738). The iteration is
    then solved to its end on the network's last features, which is exact for a small tabular task.

    Args:
        policy: The policy to evaluate. It is left as it was.
        data: A `Dataset` of logged episodes, or the path of one.
        gamma: The discount.
        explore: Whether the policy is judged as it explores, or as it acts without.
        steps: The number of the network's updates.
        confidence: The interval's level.
        seed: Seeds the network, the policy's draws and the bootstrap.
    """
    check_policy(policy)
    gamma = Option(None, kind=float, low=0, high=1).check(gamma, "gamma")
    explore, seed = Option(None, kind=bool).check(explore, "explore"), Option(None, kind=int, low=0).check(seed, "seed")
    runs = math.ceil(Option(None, kind=int, low=1).check(steps, "steps") / UPDATES_PER_CALL)
    confidence = Option(None, kind=float, above=0, high=0.999).check(confidence, "confidence")
    rows = _in_memory(as_dataset(data), policy, seed)
    caveats: list[str] = []
    with acting_seeded(policy, seed):
        fit = _FittedQ(policy, rows, _encode_choices(policy, rows, explore), gamma, runs * UPDATES_PER_CALL, seed)
    fit.learn(runs * 2 // 3)
    earlier = fit.solved().value()
    fit.learn(runs - runs * 2 // 3)
    solved = fit.solved()
    value, shrinks = solved.value(), solved.contraction() < 1 - 1e-6
    low, high = np.quantile(solved.resampled_values(fit.rng), [(1 - confidence) / 2, (1 + confidence) / 2]).tolist()
    if not shrinks:
        below, above = (value - low, high - value) if gamma < 1 else (math.inf, math.inf)
        value = solved.prior_value
        low, high = value - below, value + above
        cause = (
            "With gamma=1, every episode of the policy must terminate" if gamma == 1 else "Raise steps, or lower gamma"
        )
        caveats.append(f"The values have not settled: each further iteration would move them as much. {cause}.")
    elif abs(value - earlier) > max((high - low) / 2, 0.05 * max(abs(value), fit.typical_value)):
        caveats.append(
            f"The estimate has not settled: it was {earlier:.4g} after two thirds of the steps. Raise steps."
        )
    caveats += fit.support_warnings(solved)
    least, most = fit.limits.tolist()
    if not least - 0.05 * (most - least) <= value <= most + 0.05 * (most - least):
        caveats.append(f"The fit gave {value:.4g}, but these rewards allow only {least:.4g} to {most:.4g}.")
    caveats += _data_warnings(rows)
    if shrinks or gamma < 1:
        low, high = np.clip([low, high], least, most).tolist()
    value = min(max(value, least), most)
    for caveat in caveats:
        warnings.warn(caveat, stacklevel=2)
    return ValueEstimate(value, min(low, value), max(high, value), caveats, len(rows.starts), confidence)


def _in_memory(data: Dataset, policy: Policy, seed: int) -> LoggedSteps:
    """Returns the data's rows, or a sample of a long stream's."""
    rows = data.fitted_to(policy.observation_space, policy.action_space, "the policy", _SLACK).sample(_MAX_BYTES, seed)
    if not rows.is_usable.any():
        raise DataError("The data has no transition: no row terminates or has a next observation. Give new_obs.")
    return rows


def _limits(rows: LoggedSteps, gamma: float) -> np.ndarray:
    """[2]: the least and the greatest value that these rewards allow."""
    rewards, ends = rows.columns["rewards"].astype(np.float64), rows.columns["terminateds"]
    with np.errstate(divide="ignore"):
        for_ever = rewards[~ends & (rewards != 0)] / (1 - gamma)
    values = np.concatenate([for_ever, rewards[ends], [0]])
    return np.array([values.min(), values.max()])


@dataclasses.dataclass(frozen=True)
class _EncodedActions:
    """Logged actions and the policy's, as a network's inputs. Each ends with the policy's recurrent state."""

    logged: np.ndarray  # [N, F]
    next: np.ndarray  # [draws, N, F]: the policy's, at each row's next observation.
    first: np.ndarray


class _FittedQ:
    """One run of fitted Q evaluation on `rows`: the network's training, and the linear solve on its features."""

    def __init__(
        self, policy: Policy, rows: LoggedSteps, choices: _EncodedActions, gamma: float, steps: int, seed: int
    ) -> None:
        self._rows, self._choices, self._gamma = rows, choices, gamma
        self._usable = np.flatnonzero(rows.is_usable)
        self.rng = np.random.default_rng(seed)
        self.limits = _limits(rows, gamma)
        self._network = QFeatures(policy, choices.logged.shape[1], gamma, self.limits, steps, seed)
        fit_normalizers(self._network.codec, [rows])
        # Beyond `_MOST_GROUPS`, episodes are resampled in random groups, which have the same distribution.
        self._groups = self.rng.permutation(len(rows.starts)) % _MAX_GROUPS  # [E]
        self.typical_value = 0.0  # The mean size of the logged actions' values.
        # Raising all values moves the TD errors by 1 - gamma of it. Far less than that is, outside a table, a flaw of
        # the features.
        self._least_effect = 0.0 if self._is_table() else (1 - gamma) / 2

    def _is_table(self) -> bool:
        """Whether there are so few pairs of observation and action that the features give each a value of its own."""
        leaves, seen = [*nests.flatten(self._rows.observations), self._choices.logged], set()
        for row in self._usable[:: len(self._usable) // _ROWS_INSPECTED + 1]:
            seen.add(b"".join(leaf[row].tobytes() for leaf in leaves))
            if len(seen) > WIDTH:
                return False
        return True

    def learn(self, runs: int) -> None:
        for _ in range(runs):
            index = self.rng.choice(self._usable, UPDATES_PER_CALL * BATCH_SIZE)
            batch = self._rows.transitions(index, 1, self._gamma)[0]
            del batch["actions"]
            ahead = self._choices.next[self.rng.integers(len(self._choices.next), size=len(index)), index]
            self._network.learn(batch | {"choices": self._choices.logged[index], "new_choices": ahead})

    def _features(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Returns the features of the logged actions [B, D], of the policy's next [draws, B, D], and discounts."""
        rows, network = self._rows, self._network
        new_obs = rows.new_obs(index)
        ahead = np.stack([network(new_obs, each[index]) for each in self._choices.next])
        discounts = self._gamma * ~rows.columns["terminateds"][index]
        return network(take(rows.observations, index), self._choices.logged[index]), ahead, discounts

    def _first_features(self, episodes: np.ndarray) -> Iterator[np.ndarray]:
        obs = take(self._rows.observations, self._rows.starts[episodes])
        return (self._network(obs, each[episodes]) for each in self._choices.first)

    def _runs(self, index: np.ndarray) -> Iterator[np.ndarray]:
        return (index[run] for run in runs_of(len(index), min(rows_at_once(self._rows), 4096)))

    def solved(self) -> FixedPoint:
        """The fixed point of the iteration on the network's present features."""
        weights, groups = self._network.weights, np.repeat(self._groups, self._rows.lengths)
        point, total = FixedPoint(weights, self._groups.max() + 1, self._least_effect), 0.0
        for index in self._runs(self._usable[np.argsort(groups[self._usable], kind="stable")]):
            features, ahead, discounts = self._features(index)
            point.add(groups[index], features, discounts[:, None] * ahead.mean(0), self._rows.columns["rewards"][index])
            total += np.abs(features @ weights).sum()
        for episodes in self._runs(np.arange(len(self._groups))):
            point.add_firsts(self._groups[episodes], np.mean(list(self._first_features(episodes)), 0))
        self.typical_value = total / len(self._usable)
        return point

    def support_warnings(self, point: FixedPoint) -> list[str]:
        """Compares how rare the policy's actions are, at the logged states, with how rare the logged ones are."""
        inspected = self.rng.permutation(self._usable)[:_ROWS_INSPECTED]
        found = []
        for index in self._runs(inspected):
            features, ahead, discounts = self._features(index)
            found.append((point.leverages(features), point.leverages(ahead[0]), point.visits(features), discounts))
        logged, chosen, visits, discounts = map(np.concatenate, zip(*found, strict=True))
        episodes = next(self._runs(self.rng.permutation(len(self._groups))))
        first = point.leverages(next(self._first_features(episodes)))
        # A leverage above 1 is less than one row's worth of evidence. One such action on the policy's path is enough.
        exits = (first > 2).mean() + (visits * discounts) @ (chosen > 2) * len(self._usable) / len(inspected)
        rare = np.append(chosen[discounts > 0], first) > 1.5 * np.quantile(logged, 0.99)
        if exits > 0.05 or rare.mean() > 0.1:
            return [
                "The policy leaves the data: it takes actions that the log seldom or never has in those states, so "
                "their values are guesses, which the interval does not cover."
            ]
        return []


def _data_warnings(rows: LoggedSteps) -> Iterator[str]:
    if len(rows.starts) < _FEW_EPISODES:
        yield f"The data has only {len(rows.starts)} episodes, too few for the interval to be trusted."
    if rows.num_breaks > len(rows) // 100:
        yield (
            f"In {rows.num_breaks:,} rows new_obs is not the next row's obs. If they are out of order, the first "
            "states, whose value this is, are not the true ones."
        )


def _encode_choices(policy: Policy, steps: LoggedSteps, explore: bool) -> _EncodedActions:
    """Runs the policy on every row of `steps`, and encodes what it would do beside what was done."""

    def act(obs: Nest, states: list[np.ndarray], explore: bool) -> tuple[Nest, list[np.ndarray]]:
        runs = runs_of(len(nests.flatten(obs)[0]), rows_at_once(steps))
        parts = [policy.compute_actions(take(obs, run), take(states, run), explore=explore)[:2] for run in runs]
        actions, after = joined(parts)
        return policy.codec.check_actions(actions), after  # They may be a table's ids.

    def drawn(obs: Nest, states: list[np.ndarray], draws: int) -> np.ndarray:
        return np.stack([_as_inputs(policy, *act(obs, states, explore)) for _ in range(draws if explore else 1)])

    index = np.arange(len(steps))
    obs, new_obs, before, after = take(steps.observations, index), steps.new_obs(index), [], []
    if policy.is_recurrent:
        before = states_before(policy, obs, steps.starts, steps.lengths)
        after = act(obs, before, False)[1]
    if (mask := policy.codec.mask) is not None:  # A final observation may allow nothing, and no policy acts on that.
        is_stuck = steps.columns["terminateds"] | ~mask.allowed(new_obs[spaces.MASK_KEY]).any(1)
        for theirs, own in zip(*(nests.flatten(each[spaces.MASK_KEY]) for each in (new_obs, obs)), strict=True):
            theirs[is_stuck] = own[is_stuck]
    draws = int(np.clip(_FIRST_DRAWS // len(steps.starts), _DRAWS, 64))
    first = drawn(take(obs, steps.starts), take(before, steps.starts), draws)
    return _EncodedActions(_as_inputs(policy, steps.columns["actions"], after), drawn(new_obs, after, _DRAWS), first)


def _as_inputs(policy: Policy, actions: Nest, states: list[np.ndarray]) -> np.ndarray:
    parts = []
    for path, leaf in policy.codec.action_leaves:
        encode = leaf_codecs.encode_action if isinstance(leaf, gym_spaces.Box) else leaf_codecs.encode_observation
        parts.append(encode(leaf, tf.constant(spaces.pick(actions, path), leaf.dtype)).numpy())
    return np.concatenate([part.reshape(len(part), -1) for part in (*parts, *states)], 1, dtype=np.float32)
