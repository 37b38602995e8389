"""Checks and prepares data for a saved policy, whose bounds and columns came from earlier data and cannot change."""

import warnings

import numpy as np
from gymnasium.spaces import Box

from tfrl.datasets.action_ranges import are_outside
from tfrl.datasets.logged_steps import LoggedSteps
from tfrl.datasets.reading import ValidatedData
from tfrl.datasets.validation import Spaces
from tfrl.errors import DataError
from tfrl.spaces.named import NamedBox, columns_of
from tfrl.storage.state import Json

_MOST_OUTSIDE = 0.1  # The share of the rows that may be left out.
_OTHER_UNIT = 50  # Actions whose usual size has changed by this factor seem to be in another unit.
_ROWS_MEASURED = 10_000

ACTIONS_KEY = "logged_actions"  # A trainer's state has the `describe_actions` of its data there.


def describe_actions(data: ValidatedData) -> Json:
    """The columns and the usual sizes of actions that are quantities. Empty for others, and for a stream."""
    space = data.stated.action_space
    if not (isinstance(space, Box) and isinstance(data.rows, LoggedSteps)):
        return {}
    actions = data.rows.columns["actions"].reshape(len(data.rows), -1)  # [N, K]
    some = abs(actions[:: max(len(actions) // _ROWS_MEASURED, 1)].astype(float))
    return {
        "columns": space.names if isinstance(space, NamedBox) else [],
        "sizes": [float(np.median(each[each > 0])) if each.any() else 0.0 for each in some.T],
        "has_own_space": "action_space" not in data.guessed,
    }


def check_actions(saved: Json, later: Json) -> None:
    """Raises if `later` actions seem to mean something else than the `saved` ones. Both are from `describe_actions`."""
    if not (saved and later):
        return
    check_order(later["columns"], saved["columns"], "the saved policy")
    for before, now in () if later["has_own_space"] else zip(saved["sizes"], later["sizes"], strict=True):
        if before and now and max(before / now, now / before) > _OTHER_UNIT:
            raise DataError(
                f"The data's actions are about {now:.3g} in size, where the saved policy learned from ones of about "
                f"{before:.3g}. Check their unit. If it is the same, give the data set the policy's action_space."
            )


def check_order(columns: list[str], earlier: list[str], whose: str) -> None:
    """Raises if `columns` has one of the `earlier` ones in another place. One that was renamed goes by its place."""
    if any(name in earlier and earlier.index(name) != place for place, name in enumerate(columns)):
        raise DataError(
            f"The data's actions are the columns {columns}, but those of {whose} are {earlier}. "
            "List them in that order."
        )


def within_reach(data: ValidatedData, policy: Spaces) -> ValidatedData:
    """`data` without the rows whose actions the policy cannot take. Any new month has a few beyond the last one's."""
    known = {each.name for each in columns_of(policy.observation_space)}
    if known and (new := [each.name for each in columns_of(data.stated.observation_space) if each.name not in known]):
        warnings.warn(f"The saved policy does not take the feature {new[0]!r}. To use it, train anew.", stacklevel=2)
    own, bounds = data.stated.action_space, policy.action_space
    if not (isinstance(own, Box) and isinstance(bounds, Box) and own.shape == bounds.shape):
        return data
    if "action_space" not in data.guessed or not isinstance(data.rows, LoggedSteps):
        return data
    return data._replace(rows=_inside(data.rows, bounds))


def _inside(steps: LoggedSteps, bounds: Box) -> LoggedSteps:
    if not (is_outside := are_outside(steps.columns["actions"], bounds.low, bounds.high)).any():
        return steps
    found = (
        f"{np.count_nonzero(is_outside):,} of {len(steps):,} rows have an action outside the saved policy's {bounds}"
    )
    if is_outside.mean() > _MOST_OUTSIDE:
        raise DataError(f"{found}. Check their unit, or train anew on a data set with a wider action_space.")
    warnings.warn(f"{found}, and are left out. For wider bounds, train anew.", stacklevel=2)
    return steps.without(is_outside)
