"""What a policy makes of logged rows before it learns from them: statistics, added columns, and recurrent states."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.codec.normalizers import CLIP, RewardNormalizer
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy

_BYTES_AT_ONCE, _ROWS_AT_ONCE = 2**22, 2**14
_ROWS_FOR_STATISTICS = 1_000_000  # Of a stream, which may take hours to read.


def rows_at_once(steps: LoggedSteps) -> int:
    """How many rows one pass of a network should get."""
    return int(np.clip(_BYTES_AT_ONCE * len(steps) // steps.nbytes, 1, _ROWS_AT_ONCE))


def runs_of(count: int, size: int) -> Iterator[np.ndarray]:
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def _fragments(steps: LoggedSteps) -> Iterator[tuple[np.ndarray, Columns]]:
    """(which rows, those as a fragment [T, 1, ...]). Each holds whole episodes, and its last row ends one."""
    ends, start, size = steps.starts + steps.lengths, 0, rows_at_once(steps)
    is_last = np.diff(steps.episodes, append=-1) != 0
    while start < len(steps):
        index = np.arange(start, start := ends[min(np.searchsorted(ends, start + size), len(ends) - 1)])
        rows = steps.rows(index) | {"new_obs": steps.new_obs(index), "loss_mask": np.ones(len(index), bool)}
        rows["truncateds"] |= is_last[index] & ~rows["terminateds"]
        yield index, nests.map_leaves(lambda leaf: leaf[:, None], rows)


def fit_normalizers(codec: Codec, pieces: Iterable[LoggedSteps], clip_rewards: bool | float | None = None) -> None:
    """Counts the rows in a codec's normalisers, as sampling would have. No clock moves."""
    observations, rewards, largest, count = codec.obs_normalizer, codec.reward_normalizer, 0.0, 0
    for steps in pieces if observations or rewards else ():
        for _, fragment in _fragments(steps):
            if observations is not None:
                observations.observe({name: fragment[name] for name in ("obs", "loss_mask")})
            if rewards is not None:
                paid = np.sign(fragment["rewards"]) if clip_rewards is True else fragment["rewards"]
                paid = np.clip(paid, -clip_rewards, clip_rewards) if clip_rewards else paid
                flags = {name: tf.constant(fragment[name]) for name in ("terminateds", "truncateds", "loss_mask")}
                rewards.observe(flags | {"rewards": tf.constant(paid, tf.float32)}, tf.zeros([1]))
                largest = max(largest, float(np.abs(paid).max()))
        if (count := count + len(steps)) >= _ROWS_FOR_STATISTICS:
            break
    if observations is not None:
        observations.commit()
    codec.note_experience()
    if isinstance(rewards, RewardNormalizer):  # It clips, and a rare reward, such as a goal's, would lose its worth.
        rewards.moments.variance.assign(max(float(rewards.moments.variance), (largest / CLIP) ** 2))


def postprocessed(policy: Policy, steps: LoggedSteps) -> LoggedSteps:
    """With the columns of `postprocess_fn`, and rewards as it and `clip_rewards` leave them."""
    added = []
    for _, fragment in _fragments(steps):
        if not (columns := policy.parts.ingestor.postprocess(fragment)):
            return steps
        added.append(nests.map_leaves(lambda leaf: leaf[:, 0], columns))
    return steps.with_columns(joined(added))


def states_before(policy: Policy, obs: Nest, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """A recurrent policy's state [N, ...] before each of `obs`, in the runs of rows that are given. Else the first."""
    states = [np.repeat(part[None], len(nests.flatten(obs)[0]), 0) for part in policy.get_initial_state()]
    for step in range(lengths.max() - 1):
        rows = starts[lengths > step + 1] + step
        after = policy.compute_actions(take(obs, rows), take(states, rows), explore=False)[1]
        for state, part in zip(states, after, strict=True):
            state[rows + 1] = part
    return states
