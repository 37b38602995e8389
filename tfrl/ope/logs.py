"""Logged decisions and a target policy, brought to the plain arrays that the estimators need."""

from typing import NamedTuple

import numpy as np

from tfrl.bandits.encoding import check_propensities
from tfrl.bandits.tables import TableReader, read_numbers
from tfrl.errors import DataError
from tfrl.nests import Nest
from tfrl.ope.propensities import fit_propensities
from tfrl.ope.reward_model import Choices, ItemChoices
from tfrl.ope.targets import Judged, judge, one_each
from tfrl.spaces.checks import refuse

_AT_ONCE = 2**20  # Probabilities.
_MOST_ROWS = 4096
_SLATES_DRAWN = 8  # For each row, to find what the target shows in a later slot.


class Logs(NamedTuple):
    """N rows. A decision is one of them, or one for each slot of a slate."""

    rewards: np.ndarray  # [N]
    weights: np.ndarray  # [N]: the target's probability over the logged one.
    decisions: np.ndarray  # [N]: which decision each row belongs to.
    slots: np.ndarray  # [N]: its place in that.
    num_decisions: int  # Of decisions. A slate with no arm in it is one, and has no rows.
    fold: np.ndarray  # [N]
    context: np.ndarray  # [N, u]
    choices: Choices | ItemChoices
    has_fitted_propensities: bool
    was_learned: bool


def read_logs(
    target: Nest, batch: Nest, explore: bool, position: str | None, first_position: int | None, folds: int, seed: int
) -> Logs:
    if position is None and first_position is not None:
        raise DataError("first_position needs position, the column that it counts.")
    rng = np.random.default_rng([seed, 1])
    judged = judge(target, batch, explore, rng)
    columns, count = judged.columns, len(judged.actions)
    rewards = one_each(columns["rewards"], "rewards", np.float64, count)
    if "weights" in columns and np.ptp(one_each(columns["weights"], "weights", np.float64, count)) > 0:
        raise DataError("An estimate counts each logged decision once, so the batch cannot have differing weights.")
    decisions, slots, before = np.arange(count), np.zeros(count, int), np.zeros((count, 0), int)
    if judged.is_filled is not None:
        if position is not None:
            raise DataError("position is for logs with a row for each slot. These have a whole slate in each row.")
        decisions, slots, before = _slates(judged.is_filled, judged.actions)
    places = slots if position is None else _positions(batch, position, first_position, judged)
    context = judged.context
    if places.any():  # How much a slot is looked at is part of a reward's context.
        context = np.column_stack([context, places[:, None] == np.arange(1, places.max() + 1)])
    total = count if judged.is_filled is None else len(judged.is_filled)
    fold = (np.random.default_rng(seed).permutation(total) % folds)[decisions]
    if "action_prob" in columns:
        check_propensities(logged := one_each(columns["action_prob"], "action_prob", np.float64, count))
    else:
        items = judged.items if judged.items is not None and judged.items.ndim == 3 else None
        logged = fit_propensities(context, items, _allowed(judged, before), judged.actions, fold)
    own, choices = _choices(judged, places, rng)
    for slot in range(1, slots.max() + 1):
        for rows in _pieces(judged, np.flatnonzero(slots == slot)):
            own[rows] = _of_logged(judged, rows, judged.probabilities(rows, before[rows, :slot]))
    weights = own / logged
    for slot in range(1, slots.max() + 1):  # A slot's reward may depend on those before it, so their odds count too.
        weights[slots == slot] *= weights[np.flatnonzero(slots == slot) - 1]
    is_fitted = "action_prob" not in columns
    return Logs(rewards, weights, decisions, slots, total, fold, context, choices, is_fitted, judged.was_learned)


def _slates(is_filled: np.ndarray, actions: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each slot: (its slate, its place, the arms before it [N, k] with -1 for the rest)."""
    slates = np.full(is_filled.shape, -1)
    slates[is_filled] = actions
    has_gap = (is_filled[:, 1:] > is_filled[:, :-1]).any(1)
    repeats = ((ordered := np.sort(slates, 1))[:, 1:] == ordered[:, :-1]) & (ordered[:, 1:] >= 0)
    refuse(has_gap | repeats.any(1), slates, "actions", "a slate holds different arms, and its empty slots come last")
    decisions, slots = np.nonzero(is_filled)
    return decisions, slots, np.where(np.arange(is_filled.shape[1]) < slots[:, None], slates[decisions], -1)


def _positions(batch: Nest, name: str, first: int | None, judged: Judged) -> np.ndarray:
    """From 0. The log's count from `first`, or else from 1 unless one of them is 0."""
    if not judged.draws_slates:
        raise DataError("position needs a bandit policy as the target, to say what it would show in each slot.")
    places = one_each(
        read_numbers(TableReader(batch, "The log")[name], name, False), name, np.int64, len(judged.actions)
    )
    if first is None and (places.min() > 1 or places.min() == places.max() == 1):
        raise DataError(f"{name!r} does not show whether it counts from 0 or from 1. Give first_position.")
    slots = places - (int(places.min() > 0) if first is None else first)
    refuse((slots < 0) | (slots >= judged.arms), places, name, f"that is no slot in a slate of {judged.arms} arms")
    return slots


def _allowed(judged: Judged, before: np.ndarray) -> np.ndarray:
    """[N, K]: what the logging policy could choose from."""
    shape = len(judged.actions), max(judged.arms, judged.actions.max() + 1)
    if judged.mask is None and not before.size:
        return np.broadcast_to(True, shape)
    allowed = np.ones((shape[0], shape[1] + 1), bool)
    if judged.mask is not None:
        allowed[:, : judged.arms] = judged.mask
    np.put_along_axis(allowed, before, False, 1)
    return allowed[:, :-1]


def _pieces(judged: Judged, rows: np.ndarray) -> list[np.ndarray]:
    step = int(np.clip(_AT_ONCE // judged.arms, 1, _MOST_ROWS))
    return [rows[start : start + step] for start in range(0, len(rows), step)]


def _of_logged(judged: Judged, rows: np.ndarray, probs: np.ndarray) -> np.ndarray:
    actions = judged.actions[rows]
    return np.where(actions < judged.arms, probs[np.arange(len(rows)), np.minimum(actions, judged.arms - 1)], 0)


def _choices(judged: Judged, places: np.ndarray, rng: np.random.Generator) -> tuple[np.ndarray, Choices | ItemChoices]:
    """(how likely the target is to show the logged arm in its place [N], what it shows there on average)."""
    items, count = judged.items, len(places)
    own, shown = np.zeros(count), np.zeros((count, judged.arms if items is None else items.shape[-1]))
    for place in np.unique(places):
        for rows in _pieces(judged, np.flatnonzero(places == place)):
            probs = _in_slot(judged, rows, place, rng)
            own[rows] = _of_logged(judged, rows, probs)
            if items is None or items.ndim == 2:
                shown[rows] = probs if items is None else probs @ items
            else:
                shown[rows] = np.einsum("nk,nkd->nd", probs, items[rows])
    if items is None:
        return own, Choices(judged.actions, shown)
    if items.ndim == 3:
        return own, ItemChoices(items[np.arange(count), judged.actions], shown)
    return own, ItemChoices(np.vstack([items, items.mean(0)])[np.minimum(judged.actions, judged.arms)], shown)


def _in_slot(judged: Judged, rows: np.ndarray, place: int, rng: np.random.Generator) -> np.ndarray:
    """[n, K]: the target's probabilities in one slot, averaged over draws of what it shows before. That is unbiased."""
    first = judged.probabilities(rows, np.zeros((len(rows), 0), int))
    total = np.zeros_like(first)
    for _ in range(_SLATES_DRAWN if place else 0):
        probs, before = first, np.zeros((len(rows), 0), int)
        for _ in range(place):
            reached = probs.cumsum(1)
            before = np.column_stack([before, (reached > rng.random((len(rows), 1)) * reached[:, -1:]).argmax(1)])
            probs = judged.probabilities(rows, before)
        total += probs
    return total / _SLATES_DRAWN if place else first
