"""Turns logged decisions and a target policy into the importance weights and arrays that the estimators need."""

import dataclasses
from typing import NamedTuple

import numpy as np

from tfrl.bandits.encoding import check_propensities
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.ope.regressors import ArmChoices, ItemChoices, fit_propensities
from tfrl.ope.targets import TargetView, check_column, view_of_target
from tfrl.spaces.checks import refuse
from tfrl.tables.table import Table

_PROBABILITIES_AT_ONCE = 2**20
_MAX_ROWS = 4096
# For each row, slates are drawn to find what the target shows in a later slot. A draw's cost grows with the arms.
_SLATES_DRAWN, _ARMS_SCORED = 8, 64


class WeightedLog(NamedTuple):
    """N logged rows with their importance weights. A decision is one row, or a row for each slot of a slate."""

    rewards: np.ndarray  # [N]
    weights: np.ndarray  # [N]: the target's probability over the logged one.
    decisions: np.ndarray  # [N]: which decision each row belongs to.
    slots: np.ndarray  # [N]: its place in that.
    num_decisions: int  # An empty slate counts too, though it has no rows.
    fold: np.ndarray  # [N]
    context: np.ndarray  # [N, u]
    choices: ArmChoices | ItemChoices
    has_fitted_propensities: bool
    is_cross_fitted: bool
    knows_less: bool  # As in `TargetView`.


def read_log(
    target: Nest, batch: Nest, explore: bool, position: str | None, first_position: int | None, folds: int, seed: int
) -> WeightedLog:
    """Checks a log and weights its rows. The arguments are those of `estimate`."""
    if position is None and first_position is not None:
        raise DataError("first_position needs position, the column that it counts.")
    rng = np.random.default_rng([seed, 1])
    view = view_of_target(target, batch, explore, rng)
    columns, count = view.columns, len(view.actions)
    rewards = check_column(columns["rewards"], "rewards", np.float64, count)
    if "weights" in columns and np.ptp(check_column(columns["weights"], "weights", np.float64, count)) > 0:
        raise DataError("An estimate counts each logged decision once, so the batch cannot have differing weights.")
    decisions, slots, before = np.arange(count), np.zeros(count, int), np.zeros((count, 0), int)
    if view.is_filled is not None:
        if position is not None:
            raise DataError("position is for logs with a row for each slot. These have a whole slate in each row.")
        decisions, slots, before = _slates(view.is_filled, view.actions)
    places = slots if position is None else _positions(batch, position, first_position, view)
    context = view.context
    if places.any():  # How much a slot is looked at is part of a reward's context.
        context = np.column_stack([context, places[:, None] == np.arange(1, places.max() + 1)])
    total = count if view.is_filled is None else len(view.is_filled)
    fold = (np.random.default_rng(seed).permutation(total) % folds)[decisions]
    if "action_prob" in columns:
        check_propensities(logged := check_column(columns["action_prob"], "action_prob", np.float64, count))
    else:
        items = view.items if view.items is not None and view.items.ndim == 3 else None
        logged = fit_propensities(context, items, _allowed(view, before), view.actions, fold)
    own, shown = np.zeros(count), np.zeros((count, view.arms if view.items is None else view.items.shape[-1]))
    for is_held in [fold >= 0] if view.without is None else (fold == number for number in np.unique(fold)):
        judged = view if view.without is None else dataclasses.replace(view, probabilities=view.without(is_held))
        for place in np.unique(places[is_held]):
            for rows in _chunks(view, np.flatnonzero(is_held & (places == place))):
                probs = _in_slot(judged, rows, place, rng)
                shown[rows] = _mean_shown(view, rows, probs)
                if place and view.is_filled is not None:  # A whole slate tells what came before.
                    probs = judged.probabilities(rows, before[rows, :place])
                own[rows] = _of_logged(view, rows, probs)
    weights = own / logged
    for slot in range(1, slots.max() + 1):  # A slot's reward may depend on those before it, so their odds count too.
        weights[slots == slot] *= weights[np.flatnonzero(slots == slot) - 1]
    notes = "action_prob" not in columns, view.without is not None, view.knows_less
    return WeightedLog(rewards, weights, decisions, slots, total, fold, context, _choices(view, shown), *notes)


def _slates(is_filled: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each filled slot: its slate [N], its place in that [N], and the arms before it [N, k], padded with -1."""
    slates = np.full(is_filled.shape, -1)
    slates[is_filled] = actions
    has_gap = (is_filled[:, 1:] > is_filled[:, :-1]).any(1)
    repeats = ((ordered := np.sort(slates, 1))[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    refuse(has_gap | repeats.any(1), slates, "actions", "a slate holds different arms, and its empty slots come last")
    decisions, slots = np.nonzero(is_filled)
    return decisions, slots, np.where(np.arange(is_filled.shape[1]) < slots[:, None], slates[decisions], -1)


def _positions(batch: Nest, name: str, first: int | None, view: TargetView) -> np.ndarray:
    """The zero-based slots [N] in the column `name`. It counts from `first`, or else from 1 unless it has a 0."""
    if not view.draws_slates:
        raise DataError("position needs a bandit policy as the target, to say what it would show in each slot.")
    column = Table(batch, "The log", [name])[name].numbers(may_be_missing=False)
    places = check_column(column, name, np.int64, len(view.actions))
    if first is None and (places.min() > 1 or places.min() == places.max() == 1):
        raise DataError(f"{name!r} does not show whether it counts from 0 or from 1. Give first_position.")
    slots = places - (int(places.min() > 0) if first is None else first)
    refuse((slots < 0) | (slots >= view.arms), places, name, f"that is no slot in a slate of {view.arms} arms")
    return slots


def _allowed(view: TargetView, before: np.ndarray) -> np.ndarray:
    """The arms [N, K] that the logging policy could choose from."""
    shape = len(view.actions), max(view.arms, view.actions.max() + 1)
    if view.mask is None and not before.size:
        return np.broadcast_to(True, shape)
    allowed = np.ones((shape[0], shape[1] + 1), bool)
    if view.mask is not None:
        allowed[:, : view.arms] = view.mask
    np.put_along_axis(allowed, before, False, 1)
    return allowed[:, :-1]


def _chunks(view: TargetView, rows: np.ndarray) -> list[np.ndarray]:
    step = int(np.clip(_PROBABILITIES_AT_ONCE // view.arms, 1, _MAX_ROWS))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _of_logged(view: TargetView, rows: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """Picks the logged arms' probabilities from `probs` [n, K]. An arm that the target lacks has 0."""
    actions = view.actions[rows]
    return np.where(actions < view.arms, probs[np.arange(len(rows)), np.minimum(actions, view.arms - 1)], 0)


def _mean_shown(view: TargetView, rows: np.ndarray, probs: np.ndarray) -> np.ndarray:
    """What the target shows on average: the probabilities [n, K] themselves, or the mean item [n, d]."""
    if view.items is None or view.items.ndim == 2:
        return probs if view.items is None else probs @ view.items
    return np.einsum("nk,nkd->nd", probs, view.items[rows])


def _choices(view: TargetView, shown: np.ndarray) -> ArmChoices | ItemChoices:
    items = view.items
    if items is None:
        return ArmChoices(view.actions, shown)
    if items.ndim == 3:
        return ItemChoices(items[np.arange(len(items)), view.actions], shown)
    return ItemChoices(np.vstack([items, items.mean(0)])[np.minimum(view.actions, view.arms)], shown)


def _in_slot(view: TargetView, rows: np.ndarray, place: int, rng: np.random.Generator) -> np.ndarray:
    """The target's probabilities [n, K] in one slot: an unbiased mean over draws of the slots before it."""
    first = view.probabilities(rows, np.zeros((len(rows), 0), int))
    total, draws = np.zeros_like(first), int(np.clip(_ARMS_SCORED // view.arms, 1, _SLATES_DRAWN))
    for _ in range(draws if place else 0):
        probs, before = first, np.zeros((len(rows), 0), int)
        for _ in range(place):
            reached = probs.cumsum(1)
            before = np.column_stack([before, (reached > rng.random((len(rows), 1)) * reached[:, -1:]).argmax(1)])
            probs = view.probabilities(rows, before)
        total += probs
    return total / draws if place else first
