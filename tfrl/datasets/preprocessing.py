"""Prepares logged rows for a policy: fits its normalisers, runs its postprocessing, and computes recurrent states."""

from collections.abc import Iterable, Iterator

import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.codec.normalizers import CLIP, RewardNormalizer
from tfrl.data.costs import COSTS
from tfrl.datasets.logged_steps import LoggedSteps, joined, take
from tfrl.errors import DataError
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy

_BYTES_AT_ONCE, _ROWS_AT_ONCE = 2**22, 2**14
_OUTCOME = ("rewards", COSTS, "terminateds", "loss_mask")


def rows_at_once(steps: LoggedSteps) -> int:
    """How many of these `steps` one pass of a network should get, so that its memory is bounded."""
    return int(np.clip(_BYTES_AT_ONCE * len(steps) // steps.nbytes, 1, _ROWS_AT_ONCE))


def runs_of(count: int, size: int) -> Iterator[np.ndarray]:
    """Yields the indices from 0 to `count`, in consecutive runs of at most `size`."""
    return (np.arange(start, min(start + size, count)) for start in range(0, count, size))


def runs_of_episodes(ends: np.ndarray, size: int) -> Iterator[np.ndarray]:
    """Like `runs_of`, but each run goes on to an episode's end. `ends` has the index after each episode's last row."""
    start = 0
    while len(ends) and start < ends[-1]:
        stop = ends[min(int(ends.searchsorted(start + size)), len(ends) - 1)]
        yield np.arange(start, stop)
        start = stop


def _fragments(steps: LoggedSteps) -> Iterator[Columns]:
    """All rows as fragments [T, 1, ...] of whole episodes. An episode with no end flag is marked as truncated."""
    is_last = np.diff(steps.episodes, append=-1) != 0
    for index in runs_of_episodes(steps.starts + steps.lengths, rows_at_once(steps)):
        rows = steps.rows(index) | {"new_obs": steps.new_obs(index), "loss_mask": np.ones(len(index), bool)}
        rows["truncateds"] |= is_last[index] & ~rows["terminateds"]
        yield nests.map_leaves(lambda leaf: leaf[:, None], rows)


def fit_normalizers(codec: Codec, pieces: Iterable[LoggedSteps], clip_rewards: bool | float | None = None) -> None:
    """Updates a codec's normalisers with logged rows, as sampling them would have. No step counter moves.

    Args:
        codec: Holds the normalisers.
        pieces: The rows.
        clip_rewards: The config's setting, which applies before the rewards are counted.
    """
    observations, rewards, largest = codec.obs_normalizer, codec.reward_normalizer, 0.0
    for steps in pieces if observations or rewards or codec.constraints else ():
        for fragment in _fragments(steps):
            if codec.constraints is not None:  # Another policy acted, so the multipliers stay where they are.
                codec.constraints.count(nests.map_leaves(tf.constant, {name: fragment[name] for name in _OUTCOME}))
            if observations is not None:
                observations.observe({name: fragment[name] for name in ("obs", "loss_mask")})
            if rewards is not None:
                clipped = np.sign(fragment["rewards"]) if clip_rewards is True else fragment["rewards"]
                clipped = np.clip(clipped, -clip_rewards, clip_rewards) if clip_rewards else clipped
                flags = {name: tf.constant(fragment[name]) for name in ("terminateds", "truncateds", "loss_mask")}
                rewards.observe(flags | {"rewards": tf.constant(clipped, tf.float32)}, tf.zeros([1]))
                largest = max(largest, float(np.abs(clipped).max()))
    if observations is not None:
        observations.commit()
    codec.note_experience()
    if isinstance(rewards, RewardNormalizer):  # It clips, and a rare reward, such as a goal's, would lose its worth.
        rewards.moments.variance.assign(max(float(rewards.moments.variance), (largest / CLIP) ** 2))


def postprocessed(policy: Policy, steps: LoggedSteps) -> LoggedSteps:
    """`steps` with the columns that the policy's `postprocess_fn` adds, and with its `clip_rewards` applied."""
    added = []
    for fragment in _fragments(steps):
        if not (columns := policy.parts.ingestor.postprocess(fragment)):
            return steps
        added.append(nests.map_leaves(lambda leaf: leaf[:, 0], columns))
    return steps.with_columns(joined(added))


def states_before(policy: Policy, obs: Nest, starts: np.ndarray, lengths: np.ndarray) -> list[np.ndarray]:
    """A recurrent policy's state before each row, as a list of arrays [N, ...].

    Args:
        policy: The policy.
        obs: [N, ...].
        starts: [S], the first row of each sequence, where the state is the initial one.
        lengths: [S], the length of each. Rows outside all sequences keep the initial state.
    """
    states = [np.repeat(part[None], len(nests.flatten(obs)[0]), 0) for part in policy.get_initial_state()]
    for step in range(lengths.max() - 1):
        rows = starts[lengths > step + 1] + step
        after = policy.compute_actions(take(obs, rows), take(states, rows), explore=False)[1]
        for state, part in zip(states, after, strict=True):
            state[rows + 1] = part
    return states


def refuse_breaks(steps: LoggedSteps, what: str) -> None:
    """Raises if over 1% of `steps` are out of time order. `what` names the feature that needs the order."""
    if steps.num_breaks > len(steps) // 100:
        raise DataError(
            f"{what} needs rows in time order, but in {steps.num_breaks:,} of {len(steps):,} rows new_obs is not the "
            "next row's obs, and no episode ends. Sort the rows, or mark the ends in truncateds."
        )
