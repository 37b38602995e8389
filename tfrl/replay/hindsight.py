"""Hindsight experience replay (Andrychowicz et al. 2017, arXiv:1707.01495).

`EpisodeAdder` gathers steps, `HindsightReplay` draws them with new goals, and `relabelled` applies those. The last is
apart from the second since a shard of Ape-X has no environment.
"""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from tfrl import nests
from tfrl.data.costs import summed_in
from tfrl.data.sample_batch import SampleBatch
from tfrl.nests import Columns, Nest
from tfrl.replay.adders import EPISODE, STEP, STEPS_LEFT, RunAdder, need_runs, read_steps, window_sums
from tfrl.replay.buffer import ReplayBuffer, Rows
from tfrl.replay.goals import ACHIEVED, DESIRED, Goals, Infos, as_columns, from_columns

LONGEST_EPISODE = 2000  # A longer one is stored in pieces, so that a task with no end learns too.
_STEPS_CHECKED = 1000
_INFO, _PENDING = "goal_infos", "hindsight"
_OUTCOME = ("new_obs", "terminateds", "truncateds", _INFO)


class EpisodeAdder(RunAdder):
    """Whole episodes of single steps, with as much of their `infos` as the environment's goal functions read."""

    def __init__(self, goals: Goals, n_step: int = 1) -> None:
        super().__init__(LONGEST_EPISODE)
        self._goals, self._n_step, self._unchecked = goals, n_step, _STEPS_CHECKED
        self._shapes: dict[str, tuple[int, ...]] | None = None

    def push(self, fragment: Mapping[str, Nest]) -> Columns | None:
        steps, live = read_steps(fragment)
        if not live.any():
            return None
        infos = fragment["infos"] if "infos" in fragment else np.full(live.shape, None)
        if self._shapes is None:
            keys = self._goals.keys_read(nests.map_leaves(lambda leaf: leaf[live], steps), infos[live])
            examples = {key: value for info in infos[live] for key, value in (info or {}).items()}
            self._shapes = {key: np.shape(examples.get(key, 0)) for key in sorted(keys)}
        if self._shapes:
            steps[_INFO] = as_columns(infos, self._shapes)
        return super().push(steps | {"loss_mask": live})

    def _finished(self, rows: Columns) -> Columns:
        if self._unchecked > 0:
            infos = from_columns(rows.get(_INFO, {}), len(rows[STEP]))
            self._goals.check_steps(rows, infos)
            if len(infos) >= self._unchecked:
                self._goals.refuse_if_blind()
            self._unchecked -= len(infos)
        if self._n_step > 1 and rows["terminateds"].any():
            ends = _at(rows, rows["terminateds"])
            self._goals.refuse_unknown_ends(ends, from_columns(ends.get(_INFO, {}), len(ends[STEP])))
        return {name: column for name, column in rows.items() if name not in (EPISODE, STEP)}


class Relabelling(NamedTuple):
    rule: str  # "future" or "final".
    share: float  # Of the rows drawn.
    n_step: int


class HindsightReplay(ReplayBuffer):
    """An episode's rows lie side by side. The oldest go first, so what followed a row is there as long as it is.

    `finish` gets each draw. Without one, whoever receives it calls `relabelled`.
    """

    def __init__(
        self,
        relabelling: Relabelling,
        finish: Callable[[Columns], SampleBatch] | None,
        capacity: int,
        *,
        alpha: float = 0.0,
        epsilon: float = 1e-6,
        seed: int | None = None,
    ) -> None:
        super().__init__(capacity, alpha=alpha, epsilon=epsilon, seed=seed)
        self._relabelling, self._finish = relabelling, finish

    def add(self, rows: Rows, priorities: np.ndarray | None = None) -> None:
        need_runs(rows, "hindsight")
        super().add(rows, priorities)

    def sample(self, num_rows: int, beta: float = 0.0) -> SampleBatch:
        """A row's chance and weight are its own, whatever its goal, so priorities leave the goals' odds as they are."""
        rule, share, n_step = self._relabelling
        rows = super().sample(num_rows, beta)
        ids, left = rows["row_ids"], rows.pop(STEPS_LEFT).astype(np.int64)
        choice, place = self._rng.random((2, num_rows))
        later = ids + (left if rule == "final" else (place * (left + 1)).astype(np.int64))
        outcomes = {name: rows.pop(name) for name in (*_OUTCOME, *summed_in(rows)) if name in rows}
        if n_step == 1:
            outcomes = nests.map_leaves(lambda leaf: leaf[:, None], outcomes)
        else:
            window = ids[:, None] + np.minimum(np.arange(n_step), left[:, None])  # [B, n]
            outcomes = {name: self._read(window, name) for name in outcomes}
        rows[_PENDING] = outcomes | {
            "is_real": np.arange(n_step) <= left[:, None],
            "is_chosen": choice < share,
            "goals": self._read(later, "new_obs", ACHIEVED),
        }
        return rows if self._finish is None else self._finish(rows)


def relabelled(goals: Goals, gamma: float, drawn: Columns) -> SampleBatch:
    """Rows as `NStepAdder` would have made them, had the new goals been the real ones from their first step on."""
    rows, steps = SampleBatch(drawn), drawn[_PENDING]
    del rows[_PENDING]
    rewards, terminateds, is_chosen = steps["rewards"].copy(), steps["terminateds"].copy(), steps["is_chosen"]  # [B, n]

    def with_goals(obs: Columns) -> Columns:
        def put(old: np.ndarray, new: np.ndarray) -> np.ndarray:
            return np.where(is_chosen.reshape(-1, *[1] * (old.ndim - 1)), new.astype(old.dtype, copy=False), old)

        return obs | {DESIRED: nests.map_leaves(put, obs[DESIRED], steps["goals"])}

    def arguments(where: np.ndarray, desired: Nest) -> tuple[Nest, Nest, Infos]:
        achieved, infos = _at([steps["new_obs"][ACHIEVED], steps.get(_INFO, {})], where)
        return achieved, desired, from_columns(infos, int(where.sum()))

    rows["obs"] = with_goals(rows["obs"])
    if (changed := is_chosen[:, None] & steps["is_real"]).any():
        new = arguments(changed, _at(rows["obs"][DESIRED], changed.nonzero()[0]))
        rewards[changed] = goals.rewards(*new)
        if (reached := goals.terminateds(*new)) is not None:
            terminateds[changed] = reached
            if (ended := steps["terminateds"] & changed).any():  # An end that its own goal does not explain stays.
                was_reached = goals.terminateds(*arguments(ended, _at(steps["new_obs"][DESIRED], ended)))
                terminateds[ended] |= ~np.asarray(was_reached)
    is_summed = steps["is_real"] & (terminateds.cumsum(1) == terminateds)  # Up to the first termination, with it.
    rows.update(window_sums({name: steps[name] for name in summed_in(steps)} | {"rewards": rewards}, is_summed, gamma))
    last = np.arange(len(is_summed)), is_summed.sum(-1) - 1
    rows["new_obs"] = with_goals(_at(steps["new_obs"], last))
    rows["terminateds"], rows["truncateds"] = terminateds[last], steps["truncateds"][last]
    return rows


def _at(nest: Nest, index: np.ndarray | tuple[np.ndarray, np.ndarray]) -> Nest:
    return nests.map_leaves(lambda leaf: leaf[index], nest)
