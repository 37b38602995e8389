"""Returns and lengths of whole episodes, across fragments."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from tfrl.envs.stepping import EpisodeReport
from tfrl.metrics import Metrics
from tfrl.spaces.checks import refuse
from tfrl.storage.state import Json

_METRICS = {
    "episode_return_mean": ("mean", "total_reward"),
    "episode_return_min": ("min", "total_reward"),
    "episode_return_max": ("max", "total_reward"),
    "episode_len_mean": ("mean", "length"),
}


class Episode(NamedTuple):
    """An episode that has ended, as `Callback.on_episode_end` gets it.

    Attributes:
        total_reward: The sum of the environment's own rewards, before any clipping or bonus. With several agents, it is
            the mean of `agent_returns`.
        length: Its number of steps.
        terminated: Whether it came to a true end. Otherwise it was cut short, as by a time limit.
        env_index: Which environment played it, counted over all runners in the order of `call_envs`.
        info: That of its last step. With several agents, each one's last, by agent.
        agent_returns: With several agents, each one's return.
        policy_ids: With several agents, the policy that played each one.
    """

    total_reward: float
    length: int
    terminated: bool = False
    env_index: int = 0
    info: Mapping[Any, Any] = {}
    agent_returns: Mapping[Hashable, float] = {}
    policy_ids: Mapping[Hashable, str] = {}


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
        reports: Mapping[tuple[int, int], EpisodeReport] = {},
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


class SamplingLog:
    """Counts a run's steps and episodes, and reports them under "env_runners", over the last `window` episodes."""

    def __init__(self, metrics: Metrics, window: int) -> None:
        self._metrics, self._window = metrics, window
        self.env_steps = self._num_episodes = 0
        self.listeners: list[Callable[[Episode], None]] = []
        for name, (reduce, _) in _METRICS.items():
            metrics.declare(("env_runners", name), reduce=reduce, window=window)

    def add(self, steps: int, episodes: Sequence[Episode]) -> None:
        self.env_steps += steps
        self._num_episodes += len(episodes)
        for name, (_, field) in _METRICS.items():
            self._metrics.log_values(("env_runners", name), map(attrgetter(field), episodes[-self._window :]))
        counts = {"num_env_steps_sampled": steps, "num_env_steps_sampled_lifetime": self.env_steps}
        counts |= {"num_episodes": len(episodes), "num_episodes_lifetime": self._num_episodes}
        self._metrics.aggregate([counts], key="env_runners")
        for episode in episodes:
            for listener in self.listeners:
                listener(episode)

    def get_state(self) -> Json:
        return {"env_steps": self.env_steps, "num_episodes": self._num_episodes}

    def set_state(self, state: Json) -> None:
        self.env_steps, self._num_episodes = state["env_steps"], state["num_episodes"]


def renumbered(episodes: Sequence[Episode], first_env: int) -> list[Episode]:
    """A runner's episodes, with its environments counted from `first_env`."""
    return [episode._replace(env_index=first_env + episode.env_index) for episode in episodes]


def shares(total: int, parts: int) -> np.ndarray:
    """`total` split as evenly as it goes. Fixed shares keep quick episodes from crowding out long ones."""
    return total // parts + (np.arange(parts) < total % parts)
