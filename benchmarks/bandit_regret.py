"""Regret of the default LinUCB and LinTS on two UCI tables, as a percentage of uniform choice's.

    python benchmarks/bandit_regret.py FOLDER

FOLDER holds shuttle.trn (Statlog Shuttle, donated by Jason Catlett, DOI 10.24432/C5WS31) and agaricus-lepiota.data
(Mushroom, donated by Jeff Schlimmer, DOI 10.24432/C5959T). Each seed shuffles the rows and plays the first 5,000,
with one update a round.
"""

import argparse
import warnings
from pathlib import Path

import numpy as np
from gymnasium import spaces

import tfrl

ROUNDS = 5000


def shuttle(folder):
    """(features, expected rewards, the size of a fair coin's effect on them). The right class pays 1."""
    table = np.loadtxt(folder / "shuttle.trn")
    features, means = table[:, :-1], np.eye(7)[table[:, -1].astype(int) - 1]
    return (features - features.mean(0)) / features.std(0), means, 0 * means


def mushroom(folder):
    """Skipping pays 0. Eating pays 5 if it is edible, and 5 or -35 with equal odds if not."""
    table = np.loadtxt(folder / "agaricus-lepiota.data", str, delimiter=",")
    features = np.hstack([column[:, None] == np.unique(column) for column in table.T[1:]]).astype(float)
    is_poisonous = table[:, :1] == "p"
    return features, np.where(is_poisonous, [0, -15], [0, 5]), is_poisonous * [0, 20]


def regret(policy, task, seed):
    features, means, swings = task
    rng = np.random.default_rng(seed)
    rows, earned = rng.permutation(len(features))[:ROUNDS], 0.0
    for row, coin in zip(rows, rng.choice([-1, 1], ROUNDS), strict=True):
        obs = features[row : row + 1]
        arms = policy.compute_actions(obs)[0]
        policy.learn_on_batch({"obs": obs, "actions": arms, "rewards": means[row, arms] + coin * swings[row, arms]})
        earned += means[row, arms[0]]
    best = means[rows].max(1).sum()
    return 100 * (best - earned) / (best - means[rows].mean(1).sum())


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuttle-seeds", type=int, default=3)
    parser.add_argument("--mushroom-seeds", type=int, default=20)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*regret")
    print("| Task | Algorithm | Seeds | Mean | Worst |\n|---|---|--:|--:|--:|")
    for read, count in ((shuttle, args.shuttle_seeds), (mushroom, args.mushroom_seeds)):
        task = read(args.folder)
        both = spaces.Box(-np.inf, np.inf, task[0].shape[1:], np.float64), spaces.Discrete(task[1].shape[1])
        for algorithm in (tfrl.LinUCB, tfrl.LinTS) if count else ():
            configs = [algorithm.get_default_config().training(seed=seed) for seed in range(count)]
            found = [regret(tfrl.BanditTFPolicy(*both, config), task, config.seed) for config in configs]
            cells = read.__name__.title(), algorithm.__name__, count, f"{np.mean(found):.1f}", f"{max(found):.1f}"
            print("|", " | ".join(map(str, cells)), "|", flush=True)


if __name__ == "__main__":
    main()
