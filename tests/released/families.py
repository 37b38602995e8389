"""Checkpoints of what release 0.2.0 added, and what each one does next.

To add a family, run this file with its name and PYTHONPATH=tests/support, under the release that brings it.
It overwrites nothing.
"""

import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tree
from features import ALGORITHMS, LOGS, data_for, env_for, make
from probes import samples

import tfrl

FOLDER = Path(__file__).parents[1] / "checkpoints" / "format-1"
RECORDS = Path(__file__).with_name("next-updates")
# By name: (the algorithm's title and features, as `make` takes them; more settings).
RUNS = {
    "appo": ("APPO", {"masks", "lstm"}, {}),
    "mappo": ("PPO", {"agents", "central critic", "normalising"}, {}),
    "dqn-agents": (
        "DQN",
        {"agents", "n steps"},
        {"policies": ["a", "b"], "policy_mapping_fn": {"one": "a", "two": "b"}},
    ),
    "dqn-lstm": ("DQN", {"lstm", "priorities"}, {}),
    "td3-hindsight": ("TD3", {"hindsight", "re3"}, {}),
    "sac-lstm": ("SAC", {"lstm", "data"}, {}),
    "sac-discrete": ("discrete SAC", {"masks", "ids", "lists"}, {}),
    "bc": ("BC", {"normalising"}, {}),
    "cql": ("CQL", set(), {}),
    "iql": ("IQL", {"reward scaling"}, {}),
    "td3bc": ("TD3BC", set(), {}),
}
BANDITS = {
    "bandit-table": lambda: {"config": {"half_life": 100, "reward_range": (0, 1)}},
    "bandit-catalogue": lambda: {"catalogue": {"item": list("xyz"), "price": [1.0, 2.0, 4.0]}},
    "bandit-kernel": lambda: {"config": {"model": {"features": "kernel"}}},
    "bandit-keras": lambda: {"config": {"model": {"features": network(), "refit_every": 30}}},
}


def network():
    return keras.Sequential([keras.layers.Dense(3, "tanh")])


def log(seed, items="xyz"):
    rng = np.random.default_rng(seed)
    context = {"country": rng.choice(["de", "fr"], 40), "age": rng.uniform(18, 80, 40)}
    return context | {"item": rng.choice(list(items), 40), "click": rng.integers(2, size=40)}


def is_offline(title):
    return ALGORITHMS[title][2] is LOGS


def save(name):
    if name in BANDITS:
        settings = BANDITS[name]()
        settings["config"] = {"seed": 0} | settings.get("config", {})
        saved = tfrl.BanditTFPolicy.from_logs(log(0), ["country", "age"], "item", "click", **settings)
        saved.remove_arm("z")
    else:
        title, features, settings = RUNS[name]
        if is_offline(title):
            data_for(title, features).save(FOLDER / f"{name}-data")
            settings = settings | {"data": tfrl.Dataset.load(FOLDER / f"{name}-data")}
        saved = make(title, features, **settings)
        saved.train()
    saved.save(FOLDER / name)


def next_of_bandit(name):
    policy = tfrl.load_policy(FOLDER / name, features=network() if name == "bandit-keras" else None)
    found = {
        "ids": list(policy.arm_ids()),
        "scores": policy.scores(log(1)),
        "odds": policy.action_probabilities(log(1)),
    }
    policy.learn_on_batch(log(2, "xy"))
    return found | {"next scores": policy.scores(log(1))}


def next_of_run(name):
    title, features, _ = RUNS[name]
    more = {"data": FOLDER / f"{name}-data"} if is_offline(title) else {}
    with tfrl.load(FOLDER / name, env_for(title, features), **more) as algorithm:
        policies = algorithm.policies if "agents" in features else {"": algorithm.policy}
        found = {"steps": algorithm.env_steps, "outputs": {key: outputs(each) for key, each in policies.items()}}
        algorithm.train()
        return found | {"next weights": {key: each.get_weights() for key, each in policies.items()}}


def outputs(policy):
    space = policy.observation_space
    obs = tree.map_structure(np.ones_like, samples(space, 1))
    return policy.compute_actions(obs, explore=False)[2]["action_dist_inputs"]


def observed(name):
    """A flat dict of arrays."""
    with warnings.catch_warnings(action="ignore"):
        found = next_of_bandit(name) if name in BANDITS else next_of_run(name)
    return {"/".join(map(str, path)): np.asarray(leaf) for path, leaf in tree.flatten_with_path(found)}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        with (RECORDS / f"{each}.npz").open("xb") as file:
            save(each)
            np.savez_compressed(file, **observed(each))
