"""The return by which callbacks judge a run. With several agents it is the learners', not their opponents'."""

import math
import statistics
from typing import TYPE_CHECKING

import tfrl
from tfrl.config import Config
from tfrl.config.options import same_setting
from tfrl.envs.tasks import class_change, task_changes
from tfrl.errors import ConfigError
from tfrl.storage.state import Json
from tfrl.training.limits import Limit, violation

if TYPE_CHECKING:  # Callbacks load without TensorFlow.
    from tfrl.training.evaluation import Evaluation

_MEAN = "episode_return_mean"
_ROUNDING = 1e-6  # Of a sum of rewards that should cancel, as a share of their size.


def evaluated_return(algorithm: "tfrl.Algorithm", played: "Evaluation") -> float:
    """The mean return in `played` of the agents whose policies are trained."""
    by_episode = (
        [total for agent, total in each.agent_returns.items() if each.policy_ids[agent] in algorithm.trainers]
        for each in played.episodes
    )
    return statistics.fmean([statistics.fmean(own) for own in by_episode if own] or played.returns)


def evaluated_violation(algorithm: "tfrl.Algorithm", played: "Evaluation") -> float:
    """By how much the policies that are trained broke their limits in `played`."""
    return violation(each for each in played.limits if each.policy_id in (None, *algorithm.trainers))


def training_violation(algorithm: "tfrl.Algorithm") -> float:
    """The same over the latest greedy steps of training."""
    found = (trainer.metrics.peek("constraints", {}) for trainer in algorithm.trainers.values())
    return violation(Limit(name, own["mean"], own["limit"]) for each in found for name, own in each.items())


def training_return(algorithm: "tfrl.Algorithm") -> float:
    """The same over the latest episodes of training. NaN before the first."""
    means = _policy_returns(algorithm)
    if means.keys() <= algorithm.trainers.keys():
        return algorithm.metrics.peek(("env_runners", _MEAN))
    return statistics.fmean([means[name] for name in means if name in algorithm.trainers] or [math.nan])


def is_other_task(manifest: Json, config: Config) -> bool:
    """Whether the returns in a checkpoint say nothing about those under `config`."""
    saved = manifest.get("config", {})
    limits = config.get("constraints") or {}
    has_other_limits = "constraints" in saved and not same_setting(saved["constraints"] or {}, limits)
    return bool(task_changes(saved, config) or class_change(manifest, config) or has_other_limits)


def forget(algorithm: "tfrl.Algorithm") -> None:
    """Drops the returns so far, of training and of evaluations, for a run that goes on with another task."""
    algorithm.metrics.forget("evaluation")
    for metrics in (algorithm.metrics, *(trainer.metrics for trainer in algorithm.trainers.values())):
        metrics.clear(lambda name: name.startswith(("episode_return_", "episode_len_")))


def refuse_zero_sum(algorithm: "tfrl.Algorithm", setting: str, advice: str) -> None:
    """Raises if the learners play only each other, and what one wins the others lose."""
    peek, playing = algorithm.metrics.peek, _policy_returns(algorithm).keys()
    if not playing or not playing <= algorithm.trainers.keys():
        return
    stakes = max((abs(own[_MEAN]) for own in peek("agents").values() if not math.isnan(own[_MEAN])), default=0)
    if all(abs(peek(("env_runners", f"episode_return_{end}"))) < _ROUNDING * stakes for end in ("min", "max")):
        raise ConfigError(
            f"{setting} goes by the mean return, which is always 0 here: the game is zero-sum, and all sides learn. "
            f"Measure against a fixed opponent, with evaluate(policy_mapping_fn=) in a callback, and {advice}."
        )


def _policy_returns(algorithm: "tfrl.Algorithm") -> dict[str, float]:
    """The mean return of each policy that has played a whole episode among several agents."""
    means = {name: algorithm.metrics.peek(("policies", name, _MEAN), math.nan) for name in algorithm.policies}
    return {name: mean for name, mean in means.items() if not math.isnan(mean)}
