"""Checkpoints of what the releases from 0.2.0 on added, and what each one does next.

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
from probes import TINY, box, samples

import tfrl
from tfrl.callbacks import EarlyStopping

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
    # From release 0.3.0, whose default normalisers centre the rewards.
    "flashsac": ("FlashSAC", {"n steps"}, {}),
    "ppo-constraints": ("PPO", {"constraints"}, {"config": tfrl.PPOConfig().callbacks(EarlyStopping(patience=99))}),
    "sac-constraints": ("SAC", {"constraints", "data", "n steps"}, {}),
    "dqn-tensor": ("DQN", set(), {}),
    "iql-centred": ("IQL", set(), {}),
    "appo-runner-clip": ("APPO", set(), {}),
}
ENVS = {"dqn-tensor": "tfrl/CartPole-v1"}  # In place of the one that `make` takes.
TABLES = {"cql-table": tfrl.CQL, "iql-action-range": tfrl.IQL}
BANDITS = {
    "bandit-table": lambda: {"config": {"half_life": 100, "reward_range": (0, 1)}},
    "bandit-catalogue": lambda: {"catalogue": {"item": list("xyz"), "price": [1.0, 2.0, 4.0]}},
    "bandit-kernel": lambda: {"config": {"model": {"features": "kernel"}}},
    "bandit-keras": lambda: {"config": {"model": {"features": network(), "refit_every": 30}}},
    # From release 0.3.0, which chooses the penalties by the evidence.
    "bandit-evidence": dict,
    "bandit-offsets": lambda: {"catalogue": {"item": list("xyz"), "price": [1.0, 2.0, 4.0]}},
}


def network():
    return keras.Sequential([keras.layers.Dense(3, "tanh")])


def log(seed, items="xyz"):
    rng = np.random.default_rng(seed)
    context = {"country": rng.choice(["de", "fr"], 40), "age": rng.uniform(18, 80, 40)}
    return context | {"item": rng.choice(list(items), 40), "click": rng.integers(2, size=40)}


def table_data(name):
    rows = log(0) | {"shop": np.arange(40) // 10, "kg": np.arange(40.0), "eur": np.linspace(5, 9, 40)}
    if name == "iql-action-range":
        wide = {"episode": "shop", "action_space": box(2, low=0.0, high=1e4)}
        return tfrl.Dataset.from_table(rows, ["country", "age"], ["kg", "eur"], "click", **wide)
    return tfrl.Dataset.from_table(rows, ["country", "age"], "item", "click", episode="shop", costs={"weight": "kg"})


def is_offline(title):
    return ALGORITHMS[title][2] is LOGS


def save(name):
    if name in BANDITS:
        settings = BANDITS[name]()
        settings["config"] = {"seed": 0} | settings.get("config", {})
        saved = tfrl.BanditTFPolicy.from_logs(log(0), ["country", "age"], "item", "click", **settings)
        saved.remove_arm("z")
        if name == "bandit-evidence":  # Then it has spare rows, and an arm on trial.
            saved.add_arm("w")
    elif name in TABLES:
        table_data(name).save(data := FOLDER / f"{name}-data")
        saved = TABLES[name](data=tfrl.Dataset.load(data), model=TINY, seed=0, compile="graph", **LOGS)
        saved.train()
    else:
        title, features, settings = RUNS[name]
        if is_offline(title):
            data_for(title, features).save(FOLDER / f"{name}-data")
            settings = settings | {"data": tfrl.Dataset.load(FOLDER / f"{name}-data")}
        saved = make(title, features, ENVS.get(name), **settings)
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
    with tfrl.load(FOLDER / name, ENVS.get(name) or env_for(title, features), **more) as algorithm:
        policies = algorithm.policies if "agents" in features else {"": algorithm.policy}
        found = {"steps": algorithm.env_steps, "outputs": {key: outputs(each) for key, each in policies.items()}}
        algorithm.train()
        return found | {"next weights": {key: each.get_weights() for key, each in policies.items()}}


def next_of_table(name):
    with tfrl.load(FOLDER / name, data=FOLDER / f"{name}-data") as algorithm:
        policy = algorithm.policy
        actions = policy.compute_actions(log(1), explore=False)[0]
        is_choice = isinstance(algorithm, tfrl.CQL)
        found = {"ids": actions.astype(str), "scores": policy.scores(log(1))} if is_choice else {"actions": actions}
        algorithm.train()
        return found | {"next weights": policy.get_weights()}


def outputs(policy):
    space = policy.observation_space
    obs = tree.map_structure(np.ones_like, samples(space, 1))
    return policy.compute_actions(obs, explore=False)[2]["action_dist_inputs"]


def observed(name):
    """A flat dict of arrays."""
    with warnings.catch_warnings(action="ignore"):
        found = (next_of_bandit if name in BANDITS else next_of_table if name in TABLES else next_of_run)(name)
    return {"/".join(map(str, path)): np.asarray(leaf) for path, leaf in tree.flatten_with_path(found)}


if __name__ == "__main__":
    for each in sys.argv[1:]:
        with (RECORDS / f"{each}.npz").open("xb") as file:
            save(each)
            np.savez_compressed(file, **observed(each))
