"""What a batch may hold beside one decision in each row: regrets, and whole slates."""

from collections.abc import Mapping

import numpy as np

from tfrl import nests
from tfrl.bandits.codec import BanditCodec
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.spaces.checks import as_array


def holds_slates(batch: Mapping[str, Nest]) -> bool:
    actions = batch["actions"]
    if isinstance(actions, list):
        return bool(actions) and isinstance(actions[0], list | tuple | np.ndarray) and "loss_mask" not in batch
    return getattr(actions, "ndim", 1) == 2 and "loss_mask" not in batch


def slots_as_rows(codec: BanditCodec, batch: Mapping[str, Nest]) -> tuple[Columns, np.ndarray]:
    """(a row for each slot that was filled, which those are [N, k]). `weights` may be for slates or for slots."""
    obs, names = codec.check_logged_obs(batch["obs"]), np.array(batch["actions"], object)
    count = len(nests.flatten(obs)[0])
    if names.ndim != 2 or len(names) != count:
        raise DataError(f"actions has shape {names.shape}, but slates for {count} rows of obs need ({count}, k).")
    is_filled = codec.is_filled(names)
    owners = np.nonzero(is_filled)[0]
    rows = {"obs": nests.map_leaves(lambda leaf: leaf[owners], obs), "actions": names[is_filled]}
    for name in batch.keys() & {"rewards", "action_prob", "weights"}:
        column = np.asarray(batch[name])
        if column.shape != names.shape and not (name == "weights" and column.shape == (count,)):
            raise DataError(f"{name} has shape {column.shape}, but needs one number for each slot: {names.shape}.")
        column = np.where(is_filled, column.reshape(count, -1), 0)
        rows[name] = as_array(column, name, np.float64)[is_filled]
    return rows, is_filled


def total_regret(batch: Mapping[str, Nest], count: int) -> float | None:
    """The sum over `infos`, which is a dict for each row or a dict of columns. None if no row has a regret."""
    infos = batch.get("infos")
    if infos is None or (isinstance(infos, Mapping) and "regret" not in infos):
        return None
    if isinstance(infos, Mapping):
        regrets = np.asarray(infos["regret"])
    else:
        infos = np.asarray(infos, object)
        found = [info.get("regret") if isinstance(info, Mapping) else None for info in infos.flat]
        if all(each is None for each in found):
            return None
        regrets = np.array([0.0 if each is None else each for each in found], object).reshape(infos.shape)
    if "loss_mask" in batch:
        regrets = regrets[np.asarray(batch["loss_mask"], bool)]
    if regrets.size != count:
        raise DataError(f"infos has {regrets.size} rows, but the batch's other columns have {count}.")
    return float(as_array(regrets, "infos['regret']", np.float64).sum())
