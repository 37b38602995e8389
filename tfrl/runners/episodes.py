"""Returns and lengths of whole episodes, across fragments."""

from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl import nests
from tfrl.envs.stepping import Report
from tfrl.spaces.checks import refuse

_BLANK_IN_PADDING = ("loss_mask", "rewards", "terminateds", "truncateds")


class Episode(NamedTuple):
    """An episode of training that has ended."""

    total_reward: float  # Of the environment's own rewards, before any clipping or bonus.
    length: int
    terminated: bool = False  # Otherwise it was cut short, as by a time limit.
    env_index: int = 0  # Over all runners, in the order of `call_envs`.
    info: Mapping[Any, Any] = {}  # That of its last step. With several agents, each one's last, by agent.
    # With several agents: each one's return, whose mean is `total_reward`, and the policy that played it.
    agent_returns: Mapping[Hashable, float] = {}
    policy_ids: Mapping[Hashable, str] = {}


class Rollout(NamedTuple):
    """What a runner sampled."""

    fragment: dict[str, Any]  # Time-major [T, N, ...], in the environment's terms, with `loss_mask`.
    episodes: list[Episode]  # Those that ended.
    restarted: bool  # The environments were reset first, so this does not continue the last fragment.


class EpisodeTracker:
    """Adds up the environment's own rewards, before any clipping or bonus."""

    def __init__(self, num_envs: int) -> None:
        self._returns, self._lengths = np.zeros(num_envs), np.zeros(num_envs, np.int64)

    def update(
        self,
        rewards: np.ndarray,
        terminateds: np.ndarray,
        truncateds: np.ndarray,
        valid: np.ndarray,
        reports: Mapping[tuple[int, int], Report] = {},
        infos: Sequence[Sequence[Mapping[str, Any]]] = (),
    ) -> list[Episode]:
        """The episodes that end in a fragment. The arrays are [T, N], and `reports` is keyed by (t, n)."""
        rewards = np.where(valid, rewards, 0.0)
        if np.count_nonzero(is_finite := np.isfinite(rewards)) < rewards.size:
            refuse(~is_finite.T, rewards.T, "The environment's reward", "it must be finite, not NaN or infinite")
        returns, lengths = self._returns + rewards.cumsum(0, float), self._lengths + valid.cumsum(0)
        self._returns, self._lengths = returns[-1], lengths[-1]
        steps, envs = ((terminateds | truncateds) & valid).nonzero()
        if not len(steps):
            return []
        before = [(0.0, 0)] * len(self._returns)  # The totals when each environment's last episode ended.
        episodes = []
        totals = zip(returns[steps, envs].tolist(), lengths[steps, envs].tolist(), strict=True)
        places = zip(steps.tolist(), envs.tolist(), terminateds[steps, envs].tolist(), strict=True)
        for (step, env, terminated), total in zip(places, totals, strict=True):
            episode = reports.get((step, env), (total[0] - before[env][0], total[1] - before[env][1]))
            if episode is not None:
                episodes.append(Episode(episode[0], episode[1], terminated, env, infos[step][env] if infos else {}))
                before[env] = total
        self._returns, self._lengths = returns[-1] - [b[0] for b in before], lengths[-1] - [b[1] for b in before]
        return episodes


def renumbered(episodes: list[Episode], first_env: int) -> list[Episode]:
    """A runner's episodes, with its environments counted from `first_env`."""
    return [episode._replace(env_index=first_env + episode.env_index) for episode in episodes]


def shares(total: int, parts: int) -> np.ndarray:
    """`total` split as evenly as it goes. Fixed shares keep quick episodes from crowding out long ones."""
    return total // parts + (np.arange(parts) < total % parts)


def join(fragments: list[Mapping[str, Any]]) -> dict[str, Any]:
    """Fragments [T_i, N_i, ...] as one [max T_i, sum N_i, ...], with `loss_mask` false on the padding."""
    steps = max(len(fragment["loss_mask"]) for fragment in fragments)
    if any("infos" in fragment for fragment in fragments):
        fragments = [{"infos": np.full(each["loss_mask"].shape, {}), **each} for each in fragments]

    def column(name: str) -> Any:
        def padded(leaf: np.ndarray) -> np.ndarray:
            if len(leaf) == steps:
                return leaf
            # Repeating the last step keeps padding a legal input: an all-zero action mask would not be.
            filler = np.zeros_like(leaf[-1:]) if name in _BLANK_IN_PADDING else leaf[-1:]
            return np.concatenate([leaf, filler.repeat(steps - len(leaf), 0)])

        return nests.map_leaves(
            lambda *leaves: np.concatenate([padded(leaf) for leaf in leaves], 1),
            *(fragment[name] for fragment in fragments),
        )

    return {name: column(name) for name in fragments[0]}
