"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738): a policy's value, with no environment."""

import dataclasses
import math
import warnings
from collections.abc import Iterator

import numpy as np

from tfrl import nests
from tfrl.config import Option
from tfrl.datasets.dataset import Dataset, as_dataset
from tfrl.datasets.logged_steps import LoggedSteps, take
from tfrl.datasets.preprocessing import fit_normalizers, rows_at_once, runs_of
from tfrl.datasets.recording import acting_seeded, check_policy
from tfrl.errors import DataError
from tfrl.ope.choices import Choices, choices_of
from tfrl.ope.fixed_point import FixedPoint
from tfrl.ope.q_features import BATCH_SIZE, RUN, WIDTH, QFeatures
from tfrl.policy.policy import Policy
from tfrl.storage.paths import PathLike

_MOST_GROUPS, _FEW_EPISODES = 200, 20
_MOST_BYTES = 2**28  # Of a stream.
_ROWS_INSPECTED = 20_000
_SLACK = 0.25  # A policy's bounds may have been guessed from other logs, whose extremes differ.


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
    """Estimates what `policy` would earn from the first states of `data`, as if there were no time limit.

    A network is fitted to the policy's values for `steps` updates. The iteration is then taken to its end on the
    network's last features, which is exact for a small table. The policy is left as it was.
    """
    check_policy(policy)
    gamma = Option(None, kind=float, low=0, high=1).check(gamma, "gamma")
    explore, seed = Option(None, kind=bool).check(explore, "explore"), Option(None, kind=int, low=0).check(seed, "seed")
    runs = math.ceil(Option(None, kind=int, low=1).check(steps, "steps") / RUN)
    confidence = Option(None, kind=float, above=0, high=0.999).check(confidence, "confidence")
    rows, doubts = _in_memory(as_dataset(data), policy)
    with acting_seeded(policy, seed):
        fit = _Fit(policy, rows, choices_of(policy, rows, explore), gamma, runs * RUN, seed)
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
        doubts.append(f"The values have not settled: each further iteration would move them as much. {cause}.")
    elif abs(value - earlier) > max((high - low) / 2, 0.05 * max(abs(value), fit.typical_value)):
        doubts.append(f"The estimate has not settled: it was {earlier:.4g} after two thirds of the steps. Raise steps.")
    doubts += fit.doubts_about_support(solved)
    least, most = fit.limits.tolist()
    if not least - 0.05 * (most - least) <= value <= most + 0.05 * (most - least):
        doubts.append(f"The fit gave {value:.4g}, but these rewards allow only {least:.4g} to {most:.4g}.")
    doubts += _doubts_about_rows(rows)
    if shrinks or gamma < 1:
        low, high = np.clip([low, high], least, most).tolist()
    value = min(max(value, least), most)
    for doubt in doubts:
        warnings.warn(doubt, stacklevel=2)
    return ValueEstimate(value, min(low, value), max(high, value), doubts, len(rows.starts), confidence)


def _in_memory(data: Dataset, policy: Policy) -> tuple[LoggedSteps, list[str]]:
    pieces: list[LoggedSteps] = []
    size, doubts = 0, []
    for piece in data.fitted_to(policy.observation_space, policy.action_space, "the policy", _SLACK).pieces():
        if size > _MOST_BYTES:
            doubts.append(f"Only the stream's first {sum(map(len, pieces)):,} rows were used.")
            break
        pieces.append(piece)
        size += piece.nbytes
    rows = LoggedSteps.concat(pieces)
    if not rows.is_usable.any():
        raise DataError("The data has no transition: no row terminates or has a next observation. Give new_obs.")
    return rows, doubts


def _limits(rows: LoggedSteps, gamma: float) -> np.ndarray:
    """[2]: the least and the greatest value that these rewards allow."""
    rewards, ends = rows.columns["rewards"].astype(np.float64), rows.columns["terminateds"]
    with np.errstate(divide="ignore"):
        for_ever = rewards[~ends & (rewards != 0)] / (1 - gamma)
    values = np.concatenate([for_ever, rewards[ends], [0]])
    return np.array([values.min(), values.max()])


class _Fit:
    def __init__(
        self, policy: Policy, rows: LoggedSteps, choices: Choices, gamma: float, steps: int, seed: int
    ) -> None:
        self._rows, self._choices, self._gamma = rows, choices, gamma
        self._usable = np.flatnonzero(rows.is_usable)
        self.rng = np.random.default_rng(seed)
        self.limits = _limits(rows, gamma)
        self._network = QFeatures(policy, choices.logged.shape[1], gamma, self.limits, steps, seed)
        fit_normalizers(self._network.codec, [rows])
        # Beyond `_MOST_GROUPS`, episodes are resampled in random groups, which have the same law.
        self._groups = self.rng.permutation(len(rows.starts)) % _MOST_GROUPS  # [E]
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
            index = self.rng.choice(self._usable, RUN * BATCH_SIZE)
            batch = self._rows.transitions(index, 1, self._gamma)[0]
            del batch["actions"]
            ahead = self._choices.next[self.rng.integers(len(self._choices.next), size=len(index)), index]
            self._network.learn(batch | {"choices": self._choices.logged[index], "new_choices": ahead})

    def _features(self, index: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """([B, D] of the logged actions, [draws, B, D] of the policy's next, [B] discounts)."""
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

    def doubts_about_support(self, point: FixedPoint) -> list[str]:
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


def _doubts_about_rows(rows: LoggedSteps) -> Iterator[str]:
    if len(rows.starts) < _FEW_EPISODES:
        yield f"The data has only {len(rows.starts)} episodes, too few for the interval to be trusted."
    if rows.num_breaks > len(rows) // 100:
        yield (
            f"In {rows.num_breaks:,} rows new_obs is not the next row's obs. If they are out of order, the first "
            "states, whose value this is, are not the true ones."
        )
