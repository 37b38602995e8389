"""One policy's share of a sample: rows as they were completed, and the fragment that they make."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from tfrl import nests
from tfrl.codec.codec import Codec
from tfrl.data.sample_batch import GLOBAL_STATES
from tfrl.envs.agent_stepping import AgentStep
from tfrl.envs.stepping import stacked
from tfrl.graph import packing
from tfrl.nests import Columns, Nest
from tfrl.spaces import Leaves

_BLANK_IN_PADDING = ("rewards", "terminateds", "truncateds")

# An action, whose row waits for its agent's next turn or end: the observation and the state before it, all that the
# acting call gave [B, ...], and its place in that call.
Move: TypeAlias = tuple[Leaves, Leaves | None, Columns, int]


class PolicyRows(NamedTuple):
    """One policy's rows [B, ...]. Those of one environment and slot are in time order."""

    columns: Columns
    envs: np.ndarray
    slots: np.ndarray


class RowRecorder:
    """Gathers one policy's rows. They lie end to end in one list, which spares Python's garbage collector."""

    def __init__(self) -> None:
        self.values: list[Nest] = []

    def add(self, env: int, slot: int, move: Move, reward: float, outcome: AgentStep, new_state: Leaves | None) -> None:
        """Records a row. `slot` tells apart the agents that one policy plays at once in one environment."""
        self.values += (env, slot, reward, new_state, *move, *outcome)

    def as_part(self, codec: Codec) -> PolicyRows:
        width = 8 + len(AgentStep._fields)
        envs, slots, rewards, new_states, *rest = (self.values[place::width] for place in range(width))
        obs, states, calls, places, _, _, new_obs, infos, terminateds, truncateds = rest
        distinct = {id(call): call for call in calls}
        sizes = [len(nests.flatten(call["actions"])[0]) for call in distinct.values()]
        starts = dict(zip(distinct, np.cumsum([0, *sizes]).tolist(), strict=False))
        index = np.add([starts[id(call)] for call in calls], places)
        acted = nests.map_leaves(lambda *leaves: np.concatenate(leaves)[index], *distinct.values())
        columns = packing.unpack(acted["packed"]) | {"actions": acted["actions"]}
        any_mask = np.ones(len(envs), bool)  # One that was acted on has been checked, and a last one may be empty.
        for name, seen, whole in (("obs", obs, states), ("new_obs", new_obs, new_states)):
            given = stacked(codec.observation_space, seen)
            columns[name] = codec.check_obs(given, "An agent's observation", final=any_mask)
            if codec.state_codec is not None:
                given = stacked(codec.state_codec.observation_space, whole)
                columns[GLOBAL_STATES[name]] = codec.state_codec.check_obs(given, "The environment's state")
        columns["rewards"] = np.array(rewards, codec.float_dtype)
        columns |= {"terminateds": np.array(terminateds), "truncateds": np.array(truncateds)}
        if any(infos):
            columns["infos"] = np.array(infos, object)
        return PolicyRows(columns, np.array(envs), np.array(slots))


def joined(parts: Sequence[PolicyRows]) -> PolicyRows:
    if any("infos" in part.columns for part in parts):
        parts = [part._replace(columns={"infos": np.full(len(part.envs), {}), **part.columns}) for part in parts]
    return PolicyRows(*nests.map_leaves(lambda *leaves: np.concatenate(leaves), *map(tuple, parts)))


def as_fragment(part: PolicyRows, num_envs: int, width: int) -> Columns:
    """Lays rows out as [T, `num_envs` x `width`, ...]: a lane for each slot, in order and then padded."""
    lanes = part.envs * width + part.slots
    counts = np.bincount(lanes, minlength=num_envs * width)
    steps = np.arange(counts.max())[:, None]
    # Padding repeats a real row, and so is a legal input: an all-zero action mask would not be.
    position = np.maximum(counts.cumsum() - counts + np.minimum(steps, counts - 1), 0)
    index, valid = np.argsort(lanes, kind="stable")[position], steps < counts
    fragment = nests.map_leaves(lambda leaf: leaf[index], part.columns)
    for name in _BLANK_IN_PADDING:
        fragment[name][~valid] = 0
    return fragment | {"loss_mask": valid}
