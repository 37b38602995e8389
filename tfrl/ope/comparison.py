"""`compare`: is a policy better than the one that runs today? Each difference is paired, on the same logged rows."""

import dataclasses
import os
from collections.abc import Iterator, Mapping

import numpy as np

from tfrl.bandits.bandit import Bandit
from tfrl.bandits.encoding import as_log
from tfrl.bandits.table_encoding import TableCodec
from tfrl.datasets.dataset import Dataset, as_dataset
from tfrl.errors import ConfigError, DataError, suggest
from tfrl.nests import Nest
from tfrl.ope import display, estimators, fitted
from tfrl.ope.choices import Rule, called
from tfrl.ope.estimators import Estimate
from tfrl.ope.live_logs import as_batch, as_episodes
from tfrl.ope.logs import read_log
from tfrl.ope.targets import view_of_target
from tfrl.policy.policy import Policy
from tfrl.spaces.checks import as_array, refuse

LOGGED = "logged"
_FOLDS = 5


@dataclasses.dataclass(frozen=True, repr=False)
class Comparison(Mapping[str, Estimate]):
    """Each policy's gain over the baseline, by name, as an `Estimate`. It prints as a table.

    Attributes:
        gains: The same as a dict.
        estimates: Each policy's own value.
        baseline: The name of the one that the others are compared with.
        warnings: Reasons for a wide interval, or not to believe one.
        confidence: The level of each interval.
        measure: What a value is, in words.
    """

    gains: dict[str, Estimate]
    estimates: dict[str, Estimate]
    baseline: str
    warnings: list[str]
    confidence: float
    measure: str = "a decision's mean reward"

    def __getitem__(self, name: str) -> Estimate:
        return self.gains[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.gains)

    def __len__(self) -> int:
        return len(self.gains)

    def __repr__(self) -> str:
        rows = [["policy", "value", "gain", "low", "high", ""]]
        usual = self.estimates[self.baseline]  # Its interval sets the decimals of all values.
        for name, gain in self.items():
            verdict = "better" if gain.low > 0 else "worse" if gain.high < 0 else "the data cannot tell"
            value = display.rounded(self.estimates[name].value, usual.low, usual.high)[0]
            cells = [*display.rounded(*dataclasses.astuple(gain)), verdict]
            rows.append([name, value, *(["", "", "", "the baseline"] if name == self.baseline else cells)])
        note = f"low to high is the {100 * self.confidence:g}% confidence interval of the gain over the baseline."
        return display.with_warnings([*display.table(rows), f"value is {self.measure}.", note], self.warnings)


def compare(
    policies: Mapping[str, Policy | Rule],
    data: Nest,
    gamma: float = 0.99,
    *,
    baseline: str | None = None,
    horizon: int | None = None,
    explore: bool | None = None,
    steps: int = 4000,
    confidence: float = 0.95,
    seed: int = 0,
) -> Comparison:
    """Estimates how much more than a baseline each policy would earn, from a log.

    Episodes are judged as by `fitted_q`, and a bandit's decisions by the doubly robust estimate of `estimate`. All
    policies are judged on the same rows, so what chance has done to all alike drops out, and a gain may be clear
    though two values' intervals overlap. Each interval stands alone: among twenty policies that are no better, one
    may seem so.

    Args:
        policies: A dict by name of policies, bandits, or functions from a batch of observations to actions. A function
            is called as in `fitted_q`. Beside a bandit from `from_logs`, it gets the features by name and gives ids.
        data: A `Dataset` of episodes or its path; for bandits, a log as `estimate` takes it; or a `Live.log()`.
        gamma: The discount, for episodes.
        baseline: The name of the policy to beat. None: whatever made the log, which is then listed as "logged".
        horizon: The number of steps that count, for episodes. None: all.
        explore: Whether a policy is judged as it explores. None: a bandit is, and any other is not.
        steps: The number of updates of the networks, for episodes.
        confidence: The level of each interval.
        seed: Seeds all that is random.

    Returns:
        A mapping from each name to that policy's gain, an `Estimate`. A policy is better if its `low` is above 0. The
        mapping prints as a table. It also has `estimates`, with each policy's own value by name, and `baseline`,
        `warnings` and `confidence`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "CartPole-v1", steps=5_000, seed=0)
        found = tfrl.ope.compare({"lean": lambda obs: (obs[:, 2] > 0).astype(int)}, data, gamma=0.9, steps=500)
        print(found, found["lean"].low > 0)
        ```
    """
    if not isinstance(policies, Mapping) or not policies or not all(isinstance(name, str) for name in policies):
        raise ConfigError('policies must be a dict by name, as in {"new": policy, "rule": function}.')
    if baseline is None and LOGGED in policies:
        raise ConfigError(f"{LOGGED!r} names whatever made the log. Rename that policy, or make it the baseline.")
    if baseline is not None and baseline not in policies:
        raise ConfigError(f"The baseline {baseline!r} is none of the policies. {suggest(baseline, policies)}")
    targets: dict[str, Policy | Rule | None] = {name: fitted.checked_target(each) for name, each in policies.items()}
    targets |= {LOGGED: None} if baseline is None else {}
    baseline = LOGGED if baseline is None else baseline
    bandit = next((each for each in targets.values() if isinstance(each, Bandit)), None)
    data = data if bandit else as_episodes(data, targets.values())
    has_episodes = isinstance(data, Dataset) or (bandit is None and isinstance(data, str | os.PathLike))
    settings = fitted.FitSettings(
        gamma, horizon, not has_episodes if explore is None else explore, steps, confidence, seed
    )
    if has_episodes:
        gains, estimates, caveats = _of_episodes(targets, baseline, as_dataset(data), settings)
    elif horizon is None:
        gains, estimates, caveats = _of_decisions(targets, baseline, data, bandit, settings)
    else:
        raise ConfigError(
            "horizon is for a Dataset of episodes, which Dataset.from_table makes of a table. In a bandit's log each "
            "decision stands alone."
        )
    warnings = [f"{name}: {each}" for name in targets for each in caveats[name]]
    found = Comparison(gains | {baseline: Estimate(0.0, 0.0, 0.0)}, estimates, baseline, warnings, confidence)
    span = "over all later steps, also beyond a cut-off" if horizon is None else f"over {horizon:,} steps"
    measure = f"the sum of rewards from an episode's start, {span}, with gamma={gamma:g}"
    return dataclasses.replace(found, measure=measure) if has_episodes else found


_Found = tuple[dict[str, Estimate], dict[str, Estimate], dict[str, list[str]]]  # Gains, values and warnings.


def _of_episodes(
    targets: Mapping[str, Policy | Rule | None], baseline: str, data: Dataset, settings: fitted.FitSettings
) -> _Found:
    def estimate(fit: fitted.Fit) -> Estimate:
        found = fit.estimate(settings.confidence)
        return Estimate(found.value, found.low, found.high)

    fits = {name: fitted.fit(each, data, settings) for name, each in targets.items()}
    gains = {name: estimate(each - fits[baseline]) for name, each in fits.items()}
    return gains, {name: estimate(each) for name, each in fits.items()}, {name: fits[name].caveats for name in fits}


def _of_decisions(
    targets: Mapping[str, Policy | Rule | None],
    baseline: str,
    log: Nest,
    bandit: Bandit | None,
    settings: fitted.FitSettings,
) -> _Found:
    logs = {}
    for name, target in targets.items():
        if target is not None:
            batch = as_batch(log, target if isinstance(target, Policy) else bandit)
            judged, batch = (target, batch) if isinstance(target, Policy) else _chances(target, batch, bandit)
            explore = settings.explore or not isinstance(target, Policy)
            logs[name] = read_log(judged, batch, explore, None, None, _FOLDS, settings.seed)
    results = {name: estimators.from_log(each, settings.confidence) for name, each in logs.items()}
    terms = {name: each for name, (_, each) in results.items()}
    estimates = {name: each.dr for name, (each, _) in results.items()}
    if baseline not in terms:
        terms[baseline] = estimators.DecisionTerms.as_logged(next(iter(logs.values())))
        estimates[baseline] = terms[baseline].estimate(settings.confidence)
    gains = {name: (terms[name] - terms[baseline]).estimate(settings.confidence) for name in targets}
    return gains, estimates, {name: results[name][0].warnings if name in results else [] for name in targets}


def _chances(rule: Rule, log: Nest, bandit: Bandit | None) -> tuple[np.ndarray, Nest]:
    """A function's choices as probabilities [N, K], and the log in the form that goes with those."""
    if bandit is not None and isinstance(codec := bandit.codec, TableCodec):  # It knows the columns and the ids.
        table, view = codec.as_batch(log)["obs"], view_of_target(bandit, log, False, np.random.default_rng(0))
        if isinstance(ids := called(rule, codec.by_name(table)), str):
            raise DataError(f"A function must give one action for each row, not just {ids!r}.")
        arms = codec.actions_of(ids, "The function's actions")
        log = {name: view.columns[name] for name in ("rewards", "action_prob") if name in view.columns}
        log |= {"obs": view.context, "actions": view.actions}
    else:
        arms = as_array(called(rule, as_log(log)["obs"]), "The function's actions", np.int64)
    logged = as_array(log["actions"], "actions", np.int64)
    if arms.shape != logged.shape or logged.ndim != 1:
        raise DataError(
            f"A function must give one action for each row, and no slate: {logged.shape}, not {arms.shape}."
        )
    count = max(logged.max() + 1, 0 if bandit is None else int(bandit.action_space.n))
    refuse((arms < 0) | (arms >= count), arms, "The function's actions", f"the log has only the arms 0 to {count - 1}")
    return (arms[:, None] == np.arange(count)).astype(float), log
