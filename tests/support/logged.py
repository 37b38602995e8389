"""Small logs whose right answers are plain."""

import numpy as np
import tree
from probes import samples

import tfrl


def counting(lengths, ends=None, new_obs=False):
    """Episode e observes 100 e + t at step t, and earns t + 1. `ends` has a letter for each: Terminated, Cut, or -."""
    ends = ends or "T" * len(lengths)
    episodes, steps = np.repeat(np.arange(len(lengths)), lengths), np.concatenate([np.arange(n) for n in lengths])
    end = np.where(steps + 1 == np.repeat(lengths, lengths), np.array(list(ends))[episodes], "")
    obs = (100.0 * episodes + steps).astype(np.float32)[:, None]
    rows = {"obs": obs, "actions": steps % 2, "rewards": steps + 1.0}
    return rows | {"terminateds": end == "T", "truncateds": end == "C"} | ({"new_obs": obs + 1} if new_obs else {})


def random_rows(observation_space, action_space, count=120, length=5, seed=0):
    """Episodes that terminate and are cut in turn. A mask allows the logged action."""
    obs, actions = samples(observation_space, count, seed), samples(action_space, count, seed + 1)
    if isinstance(obs, dict) and "action_mask" in obs:
        obs["action_mask"][np.arange(count), tree.flatten(actions)[0]] = 1
    rows = {"obs": obs, "actions": actions, "rewards": np.random.default_rng(seed).normal(size=count)}
    place = np.arange(1, count + 1) % (2 * length)
    return rows | {"terminateds": place == length, "truncateds": place == 0}


def random_data(observation_space, action_space, **settings):
    return tfrl.Dataset(random_rows(observation_space, action_space, **settings), observation_space, action_space)
