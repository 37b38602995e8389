"""Tiny environments with known answers. Subprocesses import this module, so it loads no TensorFlow."""

import copy

import gymnasium
import numpy as np
import tree
from gymnasium import spaces

TINY = {"fcnet_hiddens": [8]}
RAW = {"normalize_observations": False, "normalize_rewards": False}  # For values that are worked out by hand.
TINY_LSTM = TINY | {"use_lstm": True, "lstm_cell_size": 4, "max_seq_len": 4}


def box(*shape, low=-1.0, high=1.0, dtype=np.float32):
    return spaces.Box(low, high, shape, dtype)


def samples(space, count, seed=0):
    """`count` random values of a space, as one batch."""
    space = copy.deepcopy(space)
    space.seed(seed)
    return tree.map_structure(lambda *leaves: np.stack(leaves), *(space.sample() for _ in range(count)))


def transitions(observation_space, action_space, count=16, seed=0):
    """Random rows, of which some are terminated and some truncated."""
    return {
        "obs": samples(observation_space, count, seed),
        "new_obs": samples(observation_space, count, seed + 1),
        "actions": samples(action_space, count, seed + 2),
        "rewards": np.random.default_rng(seed).normal(size=count).astype(np.float32),
        "terminateds": np.arange(count) % 4 == 1,
        "truncateds": np.arange(count) % 5 == 2,
    }


def assert_identical(first, second):
    """Two nests of arrays agree bit for bit."""
    tree.assert_same_structure(first, second, check_types=False)
    for (path, mine), theirs in zip(tree.flatten_with_path(first), tree.flatten(second), strict=True):
        np.testing.assert_array_equal(mine, theirs, err_msg=str(path))


def differ(first, second):
    pairs = zip(tree.flatten(first), tree.flatten(second), strict=True)
    return any(not np.array_equal(mine, theirs) for mine, theirs in pairs)


class Counter(gymnasium.Env):
    """Observes its step in the episode. Episode lengths and rewards cycle through the given ones."""

    def __init__(self, lengths=(3,), rewards=(1.0,), end="terminated", action_space=None):
        self.observation_space = box(1, low=0, high=1000)
        self.action_space = action_space or spaces.Discrete(2)
        self.lengths, self.rewards, self.end = lengths, rewards, end
        self.episodes = self.steps = 0
        self.actions = []
        self.closed = False

    def observe(self):
        return np.array([self.steps], np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        self.actions.append(action)
        reward = self.rewards[self.steps % len(self.rewards)]
        self.steps += 1
        ended = self.steps == self.lengths[self.episodes % len(self.lengths)]
        self.episodes += ended
        flags = ended and self.end != "truncated", ended and self.end != "terminated"
        return self.observe(), reward, *flags, {"step": self.steps}

    def close(self):
        self.closed = True


class Constant(Counter):
    """Always observes the same value."""

    def __init__(self, value=1.0, **settings):
        super().__init__(**settings)
        self.value = value

    def observe(self):
        return np.array([self.value], np.float32)


class Cue(gymnasium.Env):
    """Shows -1 or 1, then 0 for `delay` steps. The last action earns 1 for matching that sign, or else 0.

    With `Box` actions the best is half the cue, and the reward falls with the square of the distance.
    """

    def __init__(self, delay=0, action_space=None):
        self.observation_space, self.action_space = box(1), action_space or spaces.Discrete(2)
        self.delay = delay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.steps = self.np_random.choice([-1, 1]), 0
        return np.array([self.cue], np.float32), {}

    def step(self, action):
        self.steps += 1
        if isinstance(self.action_space, spaces.Box):
            reward = 1 - float(action[0] - self.cue / 2) ** 2
        else:
            reward = float(action == (self.cue > 0))
        ended = self.steps > self.delay
        return np.zeros(1, np.float32), reward * ended, ended, False, {}


class AnySpaces(gymnasium.Env):
    """Random observations and episode lengths. It refuses actions that are illegal, or masked.

    An `action_mask` must be one vector whose first entries belong to the first action leaf, a `Discrete`.
    """

    def __init__(self, observation_space, action_space):
        self.observation_space, self.action_space = copy.deepcopy(observation_space), action_space
        self.masked = _first_leaf(action_space)

    def observe(self):
        obs, self.mask = self.observation_space.sample(), None
        if isinstance(obs, dict) and "action_mask" in obs:
            self.mask = obs["action_mask"]
            self.mask[self.np_random.integers(self.masked.n)] = 1
            self.mask[self.masked.n :] = 1
        return obs

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        if seed is not None:
            self.observation_space.seed(seed)
        self.left = self.np_random.integers(2, 8)
        return self.observe(), {}

    def step(self, action):
        assert action in self.action_space, action
        assert self.mask is None or self.mask[tree.flatten(action)[0] - self.masked.start]
        self.left -= 1
        ended, cut = bool(self.left == 0), bool(self.np_random.random() < 0.5)
        return self.observe(), self.np_random.normal(), ended and not cut, ended and cut, {}


def _first_leaf(space):
    if isinstance(space, spaces.Dict):
        return _first_leaf(space[min(space)])
    return _first_leaf(space[0]) if isinstance(space, spaces.Tuple) else space
