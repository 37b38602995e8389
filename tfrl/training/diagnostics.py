"""Notices a run that cannot learn, or whose values diverge, and names the likely cause."""

import math
import warnings
from collections.abc import Mapping

import keras
import numpy as np
from gymnasium import spaces as gym_spaces

from tfrl import nests, spaces
from tfrl.codec.codec import Codec
from tfrl.codec.constraints import Constraints
from tfrl.metrics import Metrics, readable
from tfrl.models.layers import layers_in
from tfrl.nests import Columns
from tfrl.policy.policy import Policy

_ROWS = 256  # That are looked at in each iteration.
# A sign must last this long, since sound runs show most of them for a while at first.
_LEAST_CHECKS, _LEAST_STEPS = 3, 4_000
_LEAST_STEPS_OF_CRITIC = 20_000
_NEAR_BOUND, _AT_BOUND = 0.7, 0.98  # Where actions span [-1, 1]. Exploration keeps the sampled ones further in.
_LEAST_EXPLAINED = 0.1
_CLEAR_GAIN = 0.15  # Of the range of the first returns.
_LARGEST_INPUT, _SMALLEST_INPUT = 100.0, 2e-3
_SCALING_LAYERS = (keras.layers.Normalization, keras.layers.BatchNormalization, keras.layers.Rescaling)
# Sound runs overshoot too, and a new network's values owe nothing to the rewards.
_MARGIN, _SLACK = 2.0, 5.0


class _Streak:
    """How long something has held without a break."""

    def __init__(self, least_steps: int = _LEAST_STEPS) -> None:
        self._least_steps, self._start, self._checks = least_steps, 0, 0

    def has_lasted(self, holds: bool, step: int) -> bool:
        self._checks = self._checks + 1 if holds else 0
        self._start = step if self._checks <= 1 else self._start
        return self._checks >= _LEAST_CHECKS and step - self._start >= self._least_steps


class StuckWatch:
    """Looks at a policy after each iteration, and warns at most once. It changes nothing in the run."""

    def __init__(self, policy: Policy) -> None:
        self._policy, self._learner = policy, policy.parts.learner
        self._rows: Columns = {}
        self._pinned, self._heating, self._blind = _Streak(), _Streak(), _Streak(_LEAST_STEPS_OF_CRITIC)
        self._odd_inputs = _Streak(0)
        self._side: np.ndarray | None = None
        self._alphas: list[float] = []  # The first and the latest.
        self._has_explained = False
        self._better_return = math.nan  # One that would show that the run has learned something.
        self._is_watching = "normalize_observations" in policy.config  # A bandit's regression cannot get stuck.
        self._scales_itself = any(isinstance(layer, _SCALING_LAYERS) for layer in layers_in(policy.model))
        self._learner.listener = self._keep if self._is_watching else None

    def _keep(self, rows: Columns) -> None:
        self._learner.listener = None
        if "obs" in rows:
            is_real = np.asarray(rows.get("loss_mask", np.ones(len(nests.flatten(rows["obs"])[0]), bool)))
            places = np.argwhere(is_real)
            index = tuple(places[:: len(places) // _ROWS + 1].T)
            kept = {name: rows[name] for name in ("obs", "actions") if name in rows}
            self._rows = nests.map_leaves(lambda leaf: np.asarray(leaf)[index], kept)

    def check(self, stats: Mapping[str, float], episodes: Mapping[str, float], step: int) -> None:
        """Takes the `learners` and `env_runners` metrics of the iteration that has just ended at step `step`."""
        if not self._is_watching:
            return
        if self._rows:
            cause = self._inputs(step) or self._actor(step) or self._temperature(stats, step)
            if cause := cause or self._critic(stats, episodes, step):
                self._is_watching = False
                warnings.warn(f"This run looks stuck at step {step:,}. {cause}", RuntimeWarning, stacklevel=3)
        self._rows, self._learner.listener = {}, self._keep if self._is_watching else None

    def _inputs(self, step: int) -> str | None:
        codec, found = self._policy.codec, []
        for feature in () if codec.obs_normalizer is not None or self._scales_itself else codec.features:
            if feature.is_normalizable and not feature.is_scaled_image and feature.leaf.dtype != np.uint8:
                values = np.asarray(spaces.pick(self._rows["obs"], feature.path), float)
                sizes = np.sqrt(np.square(values).mean(0))
                # One small number among usual ones may just be a quiet one.
                if sizes.max() > _LARGEST_INPUT or 0 < sizes.max() < _SMALLEST_INPUT:
                    found.append(f"{spaces.describe('The observation', feature.path)} has a size of {sizes.max():.3g}")
        if not self._odd_inputs.has_lasted(bool(found), step):
            return None
        return (
            f"{found[0]}, far from the unit scale that networks learn at, and the model gets it raw. Set "
            "normalize_observations=True, or mark your own model with tfrl.normalized."
        )

    def _actor(self, step: int) -> str | None:
        side, before = self._pinned_side(), self._side
        self._side = side
        if not self._pinned.has_lasted(side is not None and before is not None and (side == before).all(), step):
            return None
        return (
            "The actor is at its bounds: it gives the same extreme action for every observation. Unless that action is "
            f"the best one, {self._advice('lower lr, or narrow the bounds of the actions')}"
        )

    def _pinned_side(self) -> np.ndarray | None:
        """For each element of the action, -1 or 1, if the greedy action is always at that bound."""
        policy, space = self._policy, self._policy.action_space
        if not (isinstance(space, gym_spaces.Box) and spaces.is_bounded(space).all() and "actions" in self._rows):
            return None
        centre, radius = (space.high + space.low.astype(float)) / 2, (space.high - space.low.astype(float)) / 2
        side = np.sign(np.median(self._rows["actions"], 0) - centre)
        # The greedy pass costs a trace, so the sampled actions are asked first.
        if not (side * (np.median(self._rows["actions"], 0) - centre) >= _NEAR_BOUND * radius).all():
            return None
        greedy = Policy.compute_actions(policy, self._rows["obs"], explore=False)[0]
        return side if (side * (greedy - centre) >= _AT_BOUND * radius).all() else None

    def _temperature(self, stats: Mapping[str, float], step: int) -> str | None:
        if "alpha" not in stats:
            return None
        alpha = stats["alpha"]
        first, latest = self._alphas or (alpha, alpha)
        self._alphas = [first, alpha]
        if not (self._heating.has_lasted(alpha > latest, step) and alpha > max(10 * first, 1)):
            return None
        return (
            f"The temperature is running away: alpha has risen from {readable(first)} to {readable(alpha)}, and still "
            f"the entropy is below its target. To mend it, {self._advice('lower target_entropy')}"
        )

    def _critic(self, stats: Mapping[str, float], episodes: Mapping[str, float], step: int) -> str | None:
        low, mean, high = (episodes.get(f"episode_return_{name}", math.nan) for name in ("min", "mean", "max"))
        if math.isnan(self._better_return):
            self._better_return = mean + _CLEAR_GAIN * (high - low)
        # Where every state is worth the same, a sound critic has nothing to explain, and the returns rise.
        self._has_explained |= stats.get("vf_explained_var", 1) > _LEAST_EXPLAINED or mean > self._better_return
        # Until some reward differs from the others, there is nothing to explain.
        if not self._blind.has_lasted(not self._has_explained and stats.get("vf_loss", 0) > 1e-9, step):
            return None
        advice = self._advice("check vf_loss_coeff, and that the observations tell what is to come")
        return (
            f"The critic explains nothing: vf_explained_var has never passed {_LEAST_EXPLAINED}, and the returns have "
            f"not risen. To mend it, {advice}"
        )

    def _advice(self, otherwise: str) -> str:
        codec = self._policy.codec
        off = ["normalize_rewards"] if codec.reward_normalizer is None else []
        if codec.obs_normalizer is None and any(f.is_normalizable and not f.is_scaled_image for f in codec.features):
            off.insert(0, "normalize_observations")
        if not off:
            return f"{otherwise}."
        return f"set {' and '.join(f'{name}=True' for name in off)}: the likely cause is numbers far from unit scale."


def warn_of_unbounded_actions(policy: Policy) -> None:
    """For a run that is about to sample. Nothing tells a network how large such an action should be."""
    for path, leaf in spaces.leaves(policy.action_space):
        if isinstance(leaf, gym_spaces.Box) and not spaces.is_bounded(leaf).all():
            warnings.warn(
                f"{spaces.describe('The action space', path)}, {leaf}, lacks bounds, so its actions begin at unit "
                "scale, within a few units of 0, and grow only slowly. Give it the bounds that a real action has.",
                stacklevel=4,
            )


class LimitWatch:
    """Reports a policy's `constraints` after each iteration, and warns of a limit that stays broken."""

    def __init__(self, constraints: Constraints, metrics: Metrics) -> None:
        self._constraints, self._metrics, self._warned = constraints, metrics, set[str]()

    def check(self, step: int) -> None:
        constraints, rule = self._constraints, self._constraints.rule
        means = rule.means.numpy()[1] if rule.counts.numpy().all() else np.full(len(constraints.limits), math.nan)
        found = means.tolist(), constraints.multipliers().numpy().tolist(), rule.are_out_of_reach().numpy()
        for (name, limit), mean, multiplier, is_out_of_reach in zip(constraints.limits.items(), *found, strict=True):
            for key, value in (("mean", mean), ("limit", limit), ("multiplier", multiplier)):
                self._metrics.log_value(("constraints", name, key), value, reduce="max", window=1)
            if is_out_of_reach and name not in self._warned:
                self._warned.add(name)
                warnings.warn(
                    f"The constraint on {name!r} is not met at step {step:,}: the greedy policy's mean is "
                    f"{readable(mean)}, and has long been above the limit of {readable(limit)}. It may be "
                    "that no policy can meet it. While that lasts, the run seeks the least cost, whatever the reward.",
                    RuntimeWarning,
                    stacklevel=3,
                )


def in_user_rewards(codec: Codec, stats: Mapping[str, float]) -> dict[str, float]:
    """A learner's statistics. Only under `legacy_normalizers` has it left them in the loss's units."""
    decoded = codec.decode_stats(stats) if codec.is_legacy else stats
    return {name: each if each is stats[name] else float(each) for name, each in decoded.items()}


class ValueWatch:
    """A value is a discounted sum, so it lies between those of the least and the greatest reward earned for ever."""

    def __init__(self, gamma: float, codec: Codec) -> None:
        self._gamma, self._normalizer = gamma, codec.reward_normalizer
        self._low = self._high = 0.0  # In the environment's terms.
        self._bonus, self._least_scale = 0.0, math.inf
        self._rows_seen = 0
        self._is_watching = gamma < 1 and codec.constraints is None  # A multiplier has no such bounds.

    def note(self, rows: Columns) -> None:
        """Takes in rows [B], or sequences [B, T], that are learned from."""
        if self._is_watching and "discounts" in rows:
            # A discount that float32 rounds to 1 must not give infinity.
            limits = rows["rewards"] / np.maximum(1 - rows["discounts"] * np.logical_not(rows["terminateds"]), 1e-8)
            self._low, self._high = min(self._low, limits.min()), max(self._high, limits.max())
            self._rows_seen += limits.size

    def check(self, stats: Mapping[str, float], replay_size: int) -> None:
        """Warns, once, if the learner's "q_mean" is far outside that range."""
        if not self._is_watching:
            return
        scale = 1.0 if self._normalizer is None else float(self._normalizer.scale())
        # RE3 and SAC add to each reward, in the loss's units.
        bonus = abs(stats.get("intrinsic_reward_mean", 0)) + abs(stats.get("alpha", 0) * stats.get("entropy", 0))
        self._bonus, self._least_scale = max(self._bonus, bonus / (1 - self._gamma)), min(self._least_scale, scale)
        low, high = self._low - self._bonus * scale, self._high + self._bonus * scale
        # Values that were learned under a smaller scale now read as larger.
        margin = (_MARGIN * scale / self._least_scale - 1) * (high - low) + _SLACK * scale
        value = stats.get("q_mean", 0)
        # Until as many rows were drawn as replay holds, a rare reward may have been missed.
        if self._rows_seen >= replay_size and (value > high + margin or value < low - margin):
            self._is_watching = False
            warnings.warn(
                f"The Q values are diverging: their mean is {readable(value)}, but with these rewards and "
                f"gamma={self._gamma:g} no true value lies outside the range {readable(low)} to {readable(high)}. Move "
                "the target network more slowly (target_network_update_freq, tau), lower lr or training_intensity, or "
                "scale large observations (normalize_observations).",
                RuntimeWarning,
                stacklevel=2,
            )
