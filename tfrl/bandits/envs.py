"""Bandit tasks. Each episode is one round, and its info has `regret`: the best expected reward less the chosen one."""

from typing import TypeAlias

import gymnasium
import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike

from tfrl.config import Option
from tfrl.errors import DataError
from tfrl.spaces.checks import as_array, refuse

Observation: TypeAlias = np.ndarray | dict[str, np.ndarray]

_COUNT = Option(None, kind=int, low=1)
_AMOUNT = Option(None, kind=float, low=0)


class BanditEnv(gymnasium.Env):
    """The base of the tasks. `seed` fixes the task, so copies agree. `reset(seed=...)` fixes the rounds and noise."""

    action_space: spaces.Discrete

    def __init__(self, seed: int, noise: float) -> None:
        self._noise = _AMOUNT.check(noise, "noise")
        # A stream apart from that of `reset` with the same number, or the first contexts would repeat the task.
        self._task_rng, self.np_random = np.random.default_rng(seed).spawn(1)[0], np.random.default_rng(seed)
        self._round: tuple[Observation, np.ndarray] | None = None
        self._is_fresh = False

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple[Observation, dict]:
        super().reset(seed=seed)
        if seed is not None or self._round is None:
            self._restart()
        elif self._is_fresh:  # `step` has drawn this round, and no row of a table is passed over.
            self._is_fresh = False
            return self._obs(), {}
        self._round, self._is_fresh = self._draw(), False
        return self._obs(), {}

    def step(self, action: int | np.integer) -> tuple[Observation, float, bool, bool, dict]:
        if self._round is None:
            raise gymnasium.error.ResetNeeded("Call reset() before step().")
        if not 0 <= action < self.action_space.n:
            raise DataError(f"The action {action} is outside this environment's {self.action_space}.")
        means = self._round[1]
        reward = means[int(action)] + (self._noise * self.np_random.normal() if self._noise else 0.0)
        info = {"regret": float(means.max() - means[int(action)])}
        self._round, self._is_fresh = self._draw(), True
        return self._obs(), float(reward), True, False, info

    def _obs(self) -> Observation:
        assert self._round is not None
        obs = self._round[0]
        return {key: part.copy() for key, part in obs.items()} if isinstance(obs, dict) else obs.copy()

    def _restart(self) -> None:
        """Runs when the stream of rounds begins anew."""

    def _draw(self) -> tuple[Observation, np.ndarray]:
        """Draws a round: an observation, and each arm's expected reward for it, [K]."""
        raise NotImplementedError

    def _unit_vectors(self, *shape: int) -> np.ndarray:
        vectors = self.np_random.normal(size=shape)
        return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


class SimpleContextualBandit(BanditEnv):
    """Two contexts and three arms, which pay -10, 0 and 10 in one context and the reverse in the other.

    Its id is `tfrl/SimpleContextualBandit-v0`. As in all bandit tasks, an episode is one round, and its info has
    `regret`: the best expected reward less the chosen one.

    Args:
        noise: The standard deviation of the normal noise on each reward.
        seed: Fixes the task's hidden parameters, and the rounds unless `reset` is given another.
    """

    def __init__(self, *, noise: float = 0.0, seed: int = 0) -> None:
        super().__init__(seed, noise)
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(3)

    def _draw(self) -> tuple[Observation, np.ndarray]:
        side = self.np_random.choice([-1.0, 1.0])
        return np.array([-side, side], np.float32), side * np.array([10.0, 0.0, -10.0])


class LinearDiscreteEnv(BanditEnv):
    """Each arm pays a hidden linear function of a context on the unit sphere. Its id is `tfrl/LinearBandit-v0`.

    Args:
        num_actions: The number of arms.
        feature_dim: The size of a context.
        noise: The standard deviation of the normal noise on each reward.
        seed: Fixes the task's hidden parameters, and the rounds unless `reset` is given another.
    """

    def __init__(self, *, num_actions: int = 4, feature_dim: int = 8, noise: float = 0.1, seed: int = 0) -> None:
        super().__init__(seed, noise)
        shape = _COUNT.check(num_actions, "num_actions"), _COUNT.check(feature_dim, "feature_dim")
        self._coefficients = self._task_rng.normal(size=shape)
        self.observation_space, self.action_space = spaces.Box(-1, 1, shape[1:]), spaces.Discrete(shape[0])

    def _draw(self) -> tuple[Observation, np.ndarray]:
        context = self._unit_vectors(self._coefficients.shape[1])
        return context, self._coefficients @ context


class WheelBanditEnv(BanditEnv):
    """The wheel bandit (Riquelme et al. 2018, arXiv:1802.09127), which rewards exploration.

    Contexts are uniform on the unit disc. Arm 0 pays 1.2 and the other four pay 1, except near the rim. So rewards are
    not linear. Its id is `tfrl/WheelBandit-v0`.

    Args:
        delta: The radius beyond which the arm of the context's quadrant pays 50.
        noise: The standard deviation of the normal noise on each reward.
        seed: Fixes the task's hidden parameters, and the rounds unless `reset` is given another.
    """

    def __init__(self, *, delta: float = 0.5, noise: float = 0.01, seed: int = 0) -> None:
        super().__init__(seed, noise)
        self._delta = Option(None, kind=float, low=0, high=1).check(delta, "delta")
        self.observation_space, self.action_space = spaces.Box(-1, 1, (2,)), spaces.Discrete(5)

    def _draw(self) -> tuple[Observation, np.ndarray]:
        radius = self.np_random.random() ** 0.5
        context, means = radius * self._unit_vectors(2), np.array([1.2, 1, 1, 1, 1])
        if radius > self._delta:
            means[1 + 2 * int(context[0] < 0) + int(context[1] < 0)] = 50
        return context, means


class ParametricItemRecoEnv(BanditEnv):
    """A recommender. Each round brings a new "user", and some of the catalogue's items as "item".

    The expected reward is item . (shared taste + a hidden linear map of the user). Its id is
    `tfrl/ParametricItemReco-v0`.

    Args:
        num_items: The size of the catalogue.
        num_candidates: How many items a round offers.
        item_dim: The number of an item's features.
        user_dim: The number of a user's features. With 0 there is no "user".
        noise: The standard deviation of the normal noise on each reward.
        seed: Fixes the task's hidden parameters, and the rounds unless `reset` is given another.
    """

    def __init__(
        self,
        *,
        num_items: int = 100,
        num_candidates: int = 10,
        item_dim: int = 6,
        user_dim: int = 4,
        noise: float = 0.1,
        seed: int = 0,
    ) -> None:
        super().__init__(seed, noise)
        num_items, item_dim = _COUNT.check(num_items, "num_items"), _COUNT.check(item_dim, "item_dim")
        count = Option(None, kind=int, low=1, high=num_items).check(num_candidates, "num_candidates")
        user_dim = Option(None, kind=int, low=0).check(user_dim, "user_dim")
        self._items = self._task_rng.uniform(-1, 1, (num_items, item_dim)).astype(np.float32)
        self._tastes = self._task_rng.normal(size=(1 + user_dim, item_dim)) / item_dim**0.5
        user = {"user": spaces.Box(-1, 1, (user_dim,))} if user_dim else {}
        self.observation_space = spaces.Dict({"item": spaces.Box(-1, 1, (count, item_dim)), **user})
        self.action_space = spaces.Discrete(count)

    def _draw(self) -> tuple[Observation, np.ndarray]:
        items = self.np_random.choice(self._items, int(self.action_space.n), replace=False)
        if len(self._tastes) == 1:
            return {"item": items}, items @ self._tastes[0]
        user = self._unit_vectors(len(self._tastes) - 1)
        return {"item": items, "user": user}, items @ (self._tastes[0] + user @ self._tastes[1:])


class ClassificationBanditEnv(BanditEnv):
    """Any labelled table as a bandit task. Rows come in a shuffled order, all of them before any repeats.

    Args:
        features: The contexts, [N, d].
        labels: Each row's class, [N], as numbers or text. The attribute `classes` has them sorted.
        rewards: What each arm pays for each class, [classes, arms]. By default each class has an arm, and the right one
            pays 1.
        noise: The standard deviation of the normal noise on each reward.
        seed: Fixes the task's hidden parameters, and the rounds unless `reset` is given another.
    """

    def __init__(
        self,
        features: ArrayLike,
        labels: ArrayLike,
        *,
        rewards: ArrayLike | None = None,
        noise: float = 0.0,
        seed: int = 0,
    ) -> None:
        super().__init__(seed, noise)
        self._features, labels = as_array(features, "features", np.float64), np.asarray(labels)
        if self._features.ndim != 2 or not self._features.size or labels.shape != self._features.shape[:1]:
            raise DataError(f"features must be [N, d] and labels [N], not {self._features.shape} and {labels.shape}.")
        refuse(np.array([each is None or each != each for each in labels]), labels, "labels", "a label is missing")
        self.classes, self._labels = np.unique(labels, return_inverse=True)
        self._rewards = np.eye(len(self.classes)) if rewards is None else as_array(rewards, "rewards", np.float64)
        if self._rewards.ndim != 2 or len(self._rewards) != len(self.classes):
            raise DataError(f"rewards must be [{len(self.classes)} classes, arms], not {self._rewards.shape}.")
        self.observation_space = spaces.Box(-np.inf, np.inf, self._features.shape[1:], np.float64)
        self.action_space = spaces.Discrete(self._rewards.shape[1])
        self._waiting: list[int] = []

    def _restart(self) -> None:
        self._waiting = []

    def _draw(self) -> tuple[Observation, np.ndarray]:
        self._waiting = self._waiting or self.np_random.permutation(len(self._labels))[::-1].tolist()
        row = self._waiting.pop()
        return self._features[row], self._rewards[self._labels[row]]
