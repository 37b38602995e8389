"""When a `VectorEnv` starts a new episode: as it declares, or as its steps show."""

import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv

from tfrl import nests
from tfrl.errors import DataError
from tfrl.nests import Nest

_CONCLUSIVE = 6  # Ends of episodes that point the same way.


def declared_mode(env: VectorEnv) -> AutoresetMode | None:
    """The autoreset mode that `env` declares, if any."""
    # Some environments write their mode into a dict that others inherit: Sync and Async into that of the single
    # environment's class, and ale-py's into that of `VectorEnv` itself.
    metadata = {} if env.metadata is VectorEnv.metadata else env.metadata
    mode = getattr(env.unwrapped, "autoreset_mode", None) or metadata.get("autoreset_mode")
    return None if mode is None else AutoresetMode(mode)


class NextStepCheck:
    """Refuses an environment that declares no mode, and does not keep to Gymnasium's default.

    By that default the step after an episode's end only resets. So it pays nothing, ends nothing, and is the one in
    which the observation jumps back to a start.
    """

    def __init__(self) -> None:
        self._evidence = 0  # Rises with each end whose observation looks like a start already.

    def reset(self, obs: Nest) -> None:
        """Takes the first observations [N, ...]."""
        self._first = self._before = self._last = obs

    def step(self, obs: Nest, rewards: np.ndarray, ended: np.ndarray, had_ended: np.ndarray) -> None:
        """Takes a step's results [N, ...]. `had_ended` is the `ended` of the step before."""
        for index in np.flatnonzero(had_ended).tolist():
            if rewards[index] or ended[index]:
                raise _undeclared("paid a reward" if rewards[index] else "was flagged as an end too")
            if self._evidence > -_CONCLUSIVE:
                self._evidence += 1 if self._was_reset_at_end(obs, index) else -2
            if self._evidence >= _CONCLUSIVE:
                raise _undeclared("went on from what looks like a new start, time after time")
        self._before, self._last = self._last, obs

    def _was_reset_at_end(self, obs: Nest, index: int) -> bool:
        first, before, end, after = (
            np.concatenate([np.ravel(leaf[index]) for leaf in nests.flatten(each)], dtype=float)
            for each in (self._first, self._before, self._last, obs)
        )
        has_jumped = np.linalg.norm(end - before) > 2 * np.linalg.norm(after - end)
        return not np.array_equal(after, first) and bool(has_jumped or np.array_equal(end, first))


def _undeclared(sign: str) -> DataError:
    return DataError(
        "This VectorEnv declares no autoreset mode, so the step after an episode's end should only reset. But that "
        f'step {sign}. If it resets at once, give its class metadata = {{"autoreset_mode": AutoresetMode.SAME_STEP}}, '
        'and put each last observation in info["final_obs"]. Otherwise declare NEXT_STEP or DISABLED in the same way.'
    )
