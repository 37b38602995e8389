"""Fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738): a policy's value, with no environment."""

import dataclasses
import math
import warnings
from collections.abc import Iterator
from typing import Self

import numpy as np

from tfrl.codec.codec import Codec
from tfrl.codec.named_codec import NamedCodec, is_named
from tfrl.config import Option
from tfrl.datasets.dataset import Dataset, as_dataset
from tfrl.datasets.logged_steps import LoggedSteps, take
from tfrl.datasets.preprocessing import rows_at_once, runs_of
from tfrl.datasets.recording import acting_seeded, check_policy
from tfrl.errors import DataError
from tfrl.models.distributions import tfd
from tfrl.ope import choices, display
from tfrl.ope.choices import Choices, Rule
from tfrl.ope.fixed_point import Equations, FixedPoint, Transitions
from tfrl.ope.live_logs import as_episodes
from tfrl.ope.q_function import MEMBERS, QEnsemble
from tfrl.policy.policy import Policy
from tfrl.storage.paths import PathLike

_INPUT_SETTINGS = ("embeddings", "max_lengths", "channels", "legacy_images")
_LONGEST_HORIZON = 10_000
_FEW_EPISODES, _LEAST_GROUPS = 20, 50
_MAX_BYTES = 2**28  # Of a stream.
_SLACK = 0.25  # A policy's bounds may have been guessed from other logs, whose extremes differ.
_UNSEEN_LEVERAGE = 10.0  # A tenth of a row's worth of evidence.
_FAR = 5.0  # With negative weights of this many times the total, half of a value counts as unknown.
_NOTABLE_SHARE = 0.02
_LEAVES_DATA = (
    "The policy leaves the data: it takes actions that the log seldom or never has in those states, so the value is "
    "a guess. Go by the interval."
)


@dataclasses.dataclass(frozen=True, repr=False)
class ValueEstimate:
    """What `fitted_q` found: a policy's mean discounted return from the data's first states.

    Attributes:
        value: The best guess, in the units of the rewards.
        low: The lower end of the confidence interval for that mean.
        high: Its upper end.
        warnings: Reasons for a wide interval, or not to believe it.
        episodes: The number of logged episodes that it rests on.
        confidence: The interval's level.
    """

    value: float
    low: float
    high: float
    warnings: list[str]
    episodes: int
    confidence: float

    def __repr__(self) -> str:
        value, low, high = display.rounded(self.value, self.low, self.high)
        interval = f"{100 * self.confidence:g}% confidence interval {low} to {high}"
        return display.with_warnings([f"value {value} ({interval}), from {self.episodes:,} episodes"], self.warnings)


def fitted_q(
    policy: Policy | Rule,
    data: Dataset | PathLike,
    gamma: float = 0.99,
    *,
    horizon: int | None = None,
    explore: bool = False,
    steps: int = 4000,
    confidence: float = 0.95,
    seed: int = 0,
) -> ValueEstimate:
    """Estimates the discounted return that a policy would earn from the first states of some logged episodes.

    This is fitted Q evaluation (Le, Voloshin and Yue 2019, arXiv:1903.08738). Six networks learn the policy's action
    values, each on resampled episodes. A linear solve on each one's features then finds where further updates would
    end, exactly for up to 128 distinct pairs of state and action. A mode that would fade more slowly than `gamma` is a
    flaw of the features, and is damped. The solve makes the value a weighted sum of the logged rewards. Where the
    policy does what the log seldom did, some weights turn negative, and the value is extrapolated.

    With n for the negative weights as a multiple of the total, the interval allows for four things:

    - Chance, by how far each episode moves the value, and by one more row like the most telling one.
    - The networks' error, by how far their values lie apart.
    - An error that all of them share, by a factor of 1 + n^2.
    - Leaving the data, by a share of the way to the least and the greatest value that the rewards allow, whose range
      is widened by that share too. It is 2% at n = 2 and half at n = 5, and more if the policy takes actions that the
      log lacks.

    It warns if the policy leaves the data, if there are fewer than 20 episodes, and if rows are out of order.

    Args:
        policy: Any policy, also a recurrent one, which is left as it was. Or a function from a batch of observations,
            as `data.transitions()["obs"]` has them, to actions. It may draw random numbers, and its actions are not
            clipped.
        data: A `Dataset` of logged episodes, the path of one, or a `Live.log()`. Of a stream, a random 256 MB of
            episodes are used.
        gamma: The discount: a reward that comes t steps later counts gamma^t times.
        horizon: The number of steps that count. None: all, as if there were no time limit.
        explore: Whether a policy is judged as it explores. If False, it is judged as it acts greedily.
        steps: The number of the networks' updates.
        confidence: The interval's level.
        seed: Seeds the networks, the policy's draws and the resampling.

    Returns:
        An estimate with `value`, the ends `low` and `high` of its confidence interval, `confidence`, the number of
        `episodes`, and `warnings`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "CartPole-v1", steps=5_000, seed=0)
        policy = tfrl.CQL(data=data).learn(1_000).policy
        print(tfrl.ope.fitted_q(policy, data, gamma=0.9))
        ```
    """
    settings = FitSettings(gamma, horizon, explore, steps, confidence, seed)
    found = fit(checked_target(policy), as_dataset(as_episodes(data, [policy])), settings).estimate(confidence)
    for caveat in found.warnings:
        warnings.warn(caveat, stacklevel=2)
    return found


@dataclasses.dataclass
class FitSettings:
    """The arguments of `fitted_q`, checked."""

    gamma: float
    horizon: int | None
    explore: bool
    steps: int
    confidence: float
    seed: int

    def __post_init__(self) -> None:
        options = {
            "gamma": Option(None, kind=float, low=0, high=1),
            "horizon": Option(None, kind=int | None, low=1, high=_LONGEST_HORIZON),
            "explore": Option(None, kind=bool),
            "steps": Option(None, kind=int, low=1),
            "confidence": Option(None, kind=float, above=0, high=0.999),
            "seed": Option(None, kind=int, low=0),
        }
        vars(self).update({name: option.check(getattr(self, name), name) for name, option in options.items()})


def checked_target(policy: Policy | Rule) -> Policy | Rule:
    if not callable(policy):
        check_policy(policy)
    return policy


@dataclasses.dataclass(frozen=True)
class Fit:
    """What the K networks say of a value, or of the difference of two, and how far that may be off."""

    value: float
    by_member: np.ndarray  # [K]
    influences: np.ndarray  # [G]: by how much it would move if a group of rows counted once more.
    heaviest: float  # The same for the one row that counts most. Where rewards are rare, the next may be like it.
    extrapolation: float  # The logged rows' negative weights, as a multiple of the total.
    unknown: np.ndarray  # [2]: how much less and how much more the policy may earn where it leaves the data.
    limits: np.ndarray  # [2]: the least and the greatest value that the rewards allow.
    episodes: int
    caveats: list[str]

    def __sub__(self, other: Self) -> Self:
        """Both are of the same rows, so what chance does to both drops out."""
        return dataclasses.replace(
            self,
            value=self.value - other.value,
            by_member=self.by_member - other.by_member,
            influences=self.influences - other.influences,
            heaviest=max(self.heaviest, other.heaviest),
            extrapolation=max(self.extrapolation, other.extrapolation),
            unknown=self.unknown + other.unknown[::-1],
            limits=self.limits - other.limits[::-1],
        )

    def estimate(self, confidence: float) -> ValueEstimate:
        groups = len(self.influences)
        factor = float(tfd().StudentT(np.float64(max(groups - 1, 1)), 0, 1).quantile((1 + confidence) / 2))
        # The networks' spread counts in full, though their mean varies less, for the error that they share. That
        # grows as the rows become unlike those that the policy would meet.
        error = math.hypot(self.influences.std() * groups**0.5, self.heaviest, self.by_member.std(ddof=1))
        margin = factor * error * (1 + self.extrapolation**2)
        ends = self.by_member.mean() + np.array([-1, 1]) * (margin + self.unknown)
        low, high = ends.clip(*self.limits).tolist()
        return ValueEstimate(
            self.value, min(low, self.value), max(high, self.value), self.caveats, self.episodes, confidence
        )


def fit(target: Policy | Rule | None, data: Dataset, settings: FitSettings) -> Fit:
    """Evaluates a policy, a function, or with None whatever made the log."""
    data = data.without_strays()
    if isinstance(target, Policy):
        data = data.fitted_to(target.observation_space, target.action_space, "the policy", _SLACK)
    rows, space = data.sample(_MAX_BYTES, settings.seed), data.observation_space
    inputs = {}
    if isinstance(target, Policy):
        inputs = {key: target.config.model[key] for key in _INPUT_SETTINGS if key in target.config.model}
        with acting_seeded(target, settings.seed):
            chosen = choices.of_policy(target, rows, settings.explore)
    else:
        codec = (NamedCodec if is_named(space, data.action_space) else Codec)(space, data.action_space)
        chosen = choices.of_logging_policy(codec, rows) if target is None else choices.of_rule(target, codec, rows)
    if not chosen.is_usable.any():
        raise DataError("The data has no transition: no row terminates or has a next observation. Give new_obs.")
    # For a horizon, the networks learn under the discount that gives as much weight to the future in all.
    gamma = 1 - 1 / (settings.gamma ** np.arange(settings.horizon)).sum() if settings.horizon else settings.gamma
    networks = QEnsemble(space, inputs, rows, chosen, gamma, settings.seed, settings.steps)
    rng, groups = np.random.default_rng(settings.seed), _groups(rows)
    networks.learn(rng.exponential(size=(groups[-1] + 1, MEMBERS)), groups, rng)  # The Bayesian bootstrap.
    return _Solver(networks, rows, chosen, settings).solve(groups)


def _groups(rows: LoggedSteps) -> np.ndarray:
    """[N]: the episodes, of which long ones are cut. TD errors are uncorrelated, so the parts count as independent."""
    places = np.arange(len(rows)) - np.repeat(rows.starts, rows.lengths)
    return np.cumsum(places % math.ceil(len(rows) / _LEAST_GROUPS) == 0) - 1


class _Solver:
    """Passes over the rows twice: to find the fixed point on each network's features, and to see what that rests on."""

    def __init__(self, networks: QEnsemble, rows: LoggedSteps, chosen: Choices, settings: FitSettings) -> None:
        self._networks, self._rows, self._chosen, self._settings = networks, rows, chosen, settings
        self._rewards, self._ends = rows.columns["rewards"].astype(float), rows.columns["terminateds"]

    def _runs(self, index: np.ndarray) -> Iterator[np.ndarray]:
        return (index[run] for run in runs_of(len(index), min(rows_at_once(self._rows), 2048)))

    def _transitions(self) -> Iterator[tuple[np.ndarray, Transitions]]:
        rows, chosen, features = self._rows, self._chosen, self._networks.features
        for index in self._runs(np.flatnonzero(chosen.is_usable)):
            new_obs, share = rows.new_obs(index), self._settings.gamma * ~self._ends[index, None] / len(chosen.next)
            ahead = sum(features(new_obs, each[index]) for each in chosen.next) * share
            logged = features(take(rows.observations, index), chosen.logged[index])
            yield index, Transitions(logged, ahead, self._rewards[index])

    def _firsts(self) -> Iterator[np.ndarray]:
        """[K, B, D]: the mean features of the policy's first actions, for a run of episodes."""
        rows, first = self._rows, self._chosen.first
        for episodes in self._runs(np.arange(len(rows.starts))):
            obs = take(rows.observations, rows.starts[episodes])
            yield np.divide(sum(self._networks.features(obs, each[episodes]) for each in first), len(first))

    def solve(self, groups: np.ndarray) -> Fit:
        rows, episodes = self._rows, len(self._rows.starts)
        first = np.divide(sum(each.sum(1) for each in self._firsts()), episodes)  # [K, D]
        equations, prior = Equations(*first.shape), self._networks.weights(first.shape[1])
        for _, transitions in self._transitions():
            equations.add(transitions)
        point = FixedPoint(equations, first, prior, self._settings.gamma, self._settings.horizon)

        visits, influences, exits = self._dependence(point)
        heaviest, caveats = float(abs(influences).max()), list(_data_warnings(rows))
        values = np.concatenate([(each @ point.weights).mean(0)[:, 0] for each in self._firsts()])  # [E]
        influences[rows.starts] += (values - values.mean()) / episodes

        # A median passes over one network that has gone astray. The spread of the values still shows it.
        extrapolation = float(np.median(np.maximum(-visits, 0).sum(1) / np.maximum(abs(visits.sum(1)), 1e-9)))
        share = 1 - math.exp(-np.median(exits)) / (1 + (extrapolation / _FAR) ** 4)  # Of the value that is unknown.
        if share > _NOTABLE_SHARE:
            caveats.insert(0, _LEAVES_DATA)
        if not (np.ptp(self._rewards) or self._ends.any()):  # Nothing has ever happened, and it still may (rule of 3).
            share = min(share + 3 * np.median(np.square(visits).sum(1) / abs(visits).sum(1)), 1)

        solved, own = ((first * each).sum(1).clip(*self._limits(0)[1]) for each in (point.weights[..., 0], prior))
        # Where solving only magnifies the networks' differences, their own values are the better guess.
        is_magnified = extrapolation > 0.5 and max(own.std(), abs(own.mean() - solved.mean())) < solved.std()
        value = float(np.mean(own if is_magnified else solved))
        usual, limits = self._limits(share * np.ptp(self._rewards))  # Outside the data, rewards may be unlike its own.
        unknown = share * np.maximum((usual - solved.mean()) * [-1, 1], 0)
        if self._settings.gamma == 1 and self._settings.horizon is None and not self._ends.any():
            caveats.insert(0, "The values have not settled: with gamma=1, episodes must terminate. Give a horizon.")
            unknown, limits = np.full(2, np.inf), np.array([-np.inf, np.inf])
        return Fit(
            value, solved, np.bincount(groups, influences), heaviest, extrapolation, unknown, limits, episodes, caveats
        )

    def _dependence(self, point: FixedPoint) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The rows' weights [K, N] and mean influences [N], and how often [K] an episode takes an unseen action."""
        visits, influences = np.zeros((MEMBERS, len(self._rows))), np.zeros(len(self._rows))
        unseen = sum((point.leverages(each) > _UNSEEN_LEVERAGE).sum(1) for each in self._firsts())
        exits = np.divide(unseen, len(self._rows.starts))
        for index, transitions in self._transitions():
            visits[:, index] = point.visits(transitions.features)
            influences[index] = point.influences(transitions).mean(0)
            exits += (abs(visits[:, index]) * (point.leverages(transitions.ahead) > _UNSEEN_LEVERAGE)).sum(1)
        return visits, influences, exits

    def _limits(self, margin: float) -> tuple[np.ndarray, np.ndarray]:
        """The least and the greatest value [2] of an episode as long as a logged one, and of any.

        Each reward may lie a `margin` beyond the logged ones.
        """

        def ends_of(rewards: np.ndarray, with_zero: bool) -> np.ndarray:
            rewards = np.append(rewards, [0] * with_zero)
            return np.array([rewards.min() - margin, rewards.max() + margin])

        gamma, horizon = self._settings.gamma, self._settings.horizon
        # Where nothing terminates, only the rewards' range counts, not their distance from 0.
        may_end = bool(self._ends.any() or not np.ptp(self._rewards))
        ongoing = ends_of(self._rewards[~self._ends], may_end)
        final = ends_of(self._rewards[self._ends], True) * may_end
        if gamma < 1 and horizon is None:
            values = np.append(ongoing / (1 - gamma), final if may_end else [])
            return (limits := np.array([values.min(), values.max()])), limits
        limits = ongoing * (gamma ** np.arange(horizon or self._rows.lengths.max())).sum() + final
        is_unbounded = [horizon is None and (sign * self._rewards[~self._ends] > 0).any() for sign in (-1, 1)]
        return limits, np.where(is_unbounded, [-np.inf, np.inf], limits)


def _data_warnings(rows: LoggedSteps) -> Iterator[str]:
    if len(rows.starts) < _FEW_EPISODES:
        yield f"The data has only {len(rows.starts)} episodes, too few for the interval to be trusted."
    if rows.num_breaks > len(rows) // 100:
        yield (
            f"In {rows.num_breaks:,} rows new_obs is not the next row's obs. If they are out of order, the first "
            "states, whose value this is, are not the true ones."
        )
