"""What an environment with Gymnasium-Robotics' interface makes of steps under any goal, and their `info`."""

from collections.abc import Callable, Mapping, Sequence

import gymnasium
import numpy as np

from tfrl import nests, spaces
from tfrl.errors import ConfigError, DataError
from tfrl.nests import Columns, Nest

# A value is kept as float64 beside its place in this list, since one key may hold 0 now and 0.5 later. 0: absent.
_TYPES = (None, np.bool_, np.int64, np.float64)
_KINDS = {"b": 1, "i": 2, "u": 2, "f": 3}
ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError)
_ROWS_PROBED = 8


class Info(dict[str, Nest]):
    """One step's. It tells `on_read` of each key that is looked up."""

    def __init__(self, items: Mapping[str, Nest], on_read: Callable[[str], None]) -> None:
        super().__init__(items)
        self._on_read = on_read

    def __getitem__(self, key: str) -> Nest:
        self._on_read(key)
        return super().__getitem__(key)

    def __contains__(self, key: object) -> bool:
        self._on_read(str(key))
        return super().__contains__(key)

    def get(self, key: str, default: Nest = None) -> Nest:
        self._on_read(key)
        return super().get(key, default)


class Infos(Sequence[Info]):
    """Those of B steps, made only if they are read. `infos[3]` is a step's dict, and `infos["key"]` an array [B]."""

    def __init__(self, count: int, info_at: Callable[[int], Info]) -> None:
        self._places, self._info_at = range(count), info_at

    def __len__(self) -> int:
        return len(self._places)

    def __getitem__(self, key: int | slice | str) -> Nest:
        if isinstance(key, str):
            return np.array([info[key] for info in self])
        places = self._places[key]
        return list(map(self._info_at, places)) if isinstance(places, range) else self._info_at(places)

    def __contains__(self, key: object) -> bool:
        raise TypeError("A batch has no one answer. The function is now called row by row.")

    def get(self, key: str, default: Nest = None) -> np.ndarray:
        return np.array([info.get(key, default) for info in self])


def as_columns(infos: np.ndarray, shapes: Mapping[str, tuple[int, ...]]) -> Columns:
    """From an array of dicts, the keys of `shapes` as nests of numbers with the same leading axes."""
    columns = {}
    for key, shape in shapes.items():
        values, kinds = np.zeros((*infos.shape, *shape)), np.zeros(infos.shape, np.int8)
        for place, info in np.ndenumerate(infos):
            if key in (info or ()):
                value = np.asarray(info[key])
                if value.dtype.kind not in _KINDS or value.shape != shape:
                    raise DataError(
                        f"compute_reward or compute_terminated reads info[{key!r}], so hindsight must store it. "
                        f"That takes numbers of one shape, {shape}, not {info[key]!r}."
                    )
                values[place], kinds[place] = value, _KINDS[value.dtype.kind]
        columns[key] = {"values": values, "kinds": kinds}
    return columns


def from_columns(columns: Columns, count: int) -> Infos:
    """The way back, for columns [count, ...]."""

    def check(key: str) -> None:
        if key not in columns:
            raise DataError(
                f"compute_reward or compute_terminated reads info[{key!r}], which it did not for the first steps, so "
                "hindsight has not stored it. Read that key in every call."
            )

    def info_at(row: int) -> Info:
        kept = ((key, each["values"][row], _TYPES[each["kinds"][row]]) for key, each in columns.items())
        return Info({key: value.astype(dtype) for key, value, dtype in kept if dtype is not None}, check)

    blank = Info({}, check)
    return Infos(count, info_at if columns else lambda row: blank)


GoalFunction = Callable[[Nest, Nest, Info | Infos], Nest]


def check_goal_space(space: gymnasium.Space) -> None:
    if not (isinstance(space, gymnasium.spaces.Dict) and {ACHIEVED, DESIRED} <= space.keys()):
        raise ConfigError(f"hindsight needs a Dict observation with {ACHIEVED!r} and {DESIRED!r}, not {space}.")
    first, second = (
        [(path, leaf.shape if isinstance(leaf, gymnasium.spaces.Box) else leaf) for path, leaf in spaces.leaves(each)]
        for each in (space[ACHIEVED], space[DESIRED])
    )
    if first != second:
        raise ConfigError(
            f"hindsight puts an {ACHIEVED} in place of the {DESIRED}, so they must be alike. "
            f"They are {space[ACHIEVED]} and {space[DESIRED]}."
        )


class _ForRows:
    """An environment's function of (achieved, desired, info), on rows [B, ...].

    Not all are vectorised: Gymnasium-Robotics' `compute_terminated` gives one bool for a whole batch.
    """

    def __init__(self, name: str, function: GoalFunction) -> None:
        self._name, self._function, self._takes_batches = name, function, True
        self._is_probed = False

    def __call__(self, achieved: Nest, desired: Nest, infos: Infos) -> np.ndarray:
        if self._takes_batches and len(infos) > 1:
            try:
                results = np.asarray(self._function(achieved, desired, infos))
                if results.shape in ((len(infos),), (len(infos), 1)) and self._keeps_rows_apart(
                    achieved, desired, infos
                ):
                    return results.ravel()
            except _FAULTS:
                pass  # A fault that is not about batches comes up again below.
            self._takes_batches = False
        return self._row_by_row(achieved, desired, infos)

    def _keeps_rows_apart(self, achieved: Nest, desired: Nest, infos: Infos) -> bool:
        """A norm over the whole batch, plus an array from `info`, has the right shape too. So it is tried once."""
        if self._is_probed:
            return True
        self._is_probed, count = True, min(len(infos), _ROWS_PROBED)
        twice = nests.map_leaves(lambda leaf: np.concatenate([leaf[:count]] * 2), achieved)
        mixed = nests.map_leaves(lambda *leaves: np.concatenate([each[:count] for each in leaves]), achieved, desired)
        probe = twice, mixed, Infos(2 * count, lambda row: infos[row % count])
        together = np.ravel(self._function(*probe))
        try:
            return np.allclose(together, self._row_by_row(*probe), rtol=1e-4, atol=1e-5, equal_nan=True)
        except _FAULTS:  # It takes batches alone.
            return True

    def _row_by_row(self, achieved: Nest, desired: Nest, infos: Infos) -> np.ndarray:
        results = np.array(list(map(self._function, _each_row(achieved), _each_row(desired), infos)))
        if results.size != len(infos) or results.dtype.kind not in "biuf":
            raise DataError(f"The environment's {self._name} must give one number for each goal, not {results[0]!r}.")
        return results.ravel()


def _each_row(nest: Nest) -> Nest:
    if isinstance(nest, np.ndarray):
        return nest
    return [nests.unflatten_as(nest, list(row)) for row in zip(*nests.flatten(nest), strict=True)]


class Goals:
    """`clip_rewards` is the config's, which recorded rewards have been through."""

    def __init__(
        self, compute_reward: GoalFunction, compute_terminated: GoalFunction | None, clip_rewards: bool | float | None
    ) -> None:
        self._reward, self._clip = _ForRows("compute_reward", compute_reward), clip_rewards
        self._terminated = compute_terminated and _ForRows("compute_terminated", compute_terminated)
        self._has_told_goals_apart = False

    def rewards(self, achieved: Nest, desired: Nest, infos: Infos) -> np.ndarray:
        rewards = self._reward(achieved, desired, infos).astype(np.float32)
        if not np.isfinite(rewards).all():
            raise DataError("The environment's compute_reward gave NaN or infinity.")
        if not self._clip:
            return rewards
        return np.sign(rewards) if self._clip is True else rewards.clip(-self._clip, self._clip)

    def terminateds(self, achieved: Nest, desired: Nest, infos: Infos) -> np.ndarray | None:
        """None if the environment does not say."""
        if self._terminated is not None:
            try:
                return self._terminated(achieved, desired, infos).astype(bool)
            except NotImplementedError:  # As `GoalEnv` leaves it.
                self._terminated = None
        return None

    def keys_read(self, rows: Columns, infos: np.ndarray) -> set[str]:
        """Those that the functions look up in the `infos` of real steps, whether the goal is reached or not."""
        read: set[str] = set()
        noting = Infos(len(infos), lambda row: Info(infos[row] or {}, read.add))
        for goal in (DESIRED, ACHIEVED):
            try:
                for function in (self.rewards, self.terminateds):
                    function(rows["new_obs"][ACHIEVED], rows["new_obs"][goal], noting)
            except KeyError as error:
                if not read.intersection(error.args):
                    raise
                raise DataError(
                    f"compute_reward or compute_terminated reads info[{error}], which these steps lack. "
                    "Logged data has no infos, so hindsight cannot relabel it for this environment."
                ) from error
        return read

    def check_steps(self, rows: Columns, infos: Infos) -> None:
        """Raises unless real steps earned and ended as the environment's methods say."""
        found = [self.rewards(rows["new_obs"][ACHIEVED], rows[name][DESIRED], infos) for name in ("new_obs", "obs")]
        is_off = ~np.isclose(found, rows["rewards"], rtol=1e-3, atol=1e-4).any(0)  # A goal may move on once reached.
        if is_off.any():
            row = is_off.argmax()
            raise ConfigError(
                f"A step earned {rows['rewards'][row]:g}, but the environment's compute_reward gives {found[0][row]:g} "
                "for it, so hindsight would mix two kinds of reward. A wrapper or postprocess_fn that changes rewards "
                "or goals needs a compute_reward to match, and logged steps have no info for it to read."
            )
        achieved = rows["new_obs"][ACHIEVED]
        self._has_told_goals_apart |= not np.allclose(self.rewards(achieved, achieved, infos), found[0])
        ends = self.terminateds(achieved, rows["new_obs"][DESIRED], infos)
        if ends is not None and (ends & ~rows["terminateds"] & ~rows["truncateds"]).any():
            raise ConfigError(
                "The environment's compute_terminated is true for a step that did not end its episode, so hindsight "
                "would end episodes where the environment does not. It must go by its arguments, as step does."
            )
        if ends is not None:  # Where each step costs the same, it is the end that makes a goal worth reaching.
            would_end = ~ends & self.terminateds(achieved, achieved, infos)
            self._has_told_goals_apart |= bool((would_end & (found[0] < 0)).any())

    def refuse_if_blind(self) -> None:
        """After `check_steps` has seen enough of them."""
        if not self._has_told_goals_apart:
            raise ConfigError(
                "The environment's compute_reward has given the same for every goal that it reached as for the real "
                "one, so hindsight teaches nothing. It must go by its arguments, not by self or info['is_success']."
            )

    def refuse_unknown_ends(self, rows: Columns, infos: Infos) -> None:
        """For n-step sums, which would run on past a new goal. `rows` are real steps that terminated."""
        achieved, desired = rows["new_obs"][ACHIEVED], rows["new_obs"][DESIRED]
        if self.terminateds(achieved, desired, infos) is not None or not self._has_told_goals_apart:
            return
        if np.isclose(self.rewards(achieved, achieved, infos), self.rewards(achieved, desired, infos)).any():
            raise ConfigError(
                "An episode ended on reaching its goal, and the environment has no compute_terminated to say where a "
                "new goal would end one. With hindsight, add that method, or set n_step=1."
            )
