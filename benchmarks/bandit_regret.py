"""Regret on two UCI tables, as a percentage of uniform choice's, beside MABWiser and Vowpal Wabbit.

    python benchmarks/bandit_regret.py FOLDER [--peers-python /path/to/other/venv/bin/python]

FOLDER holds shuttle.trn (Statlog Shuttle, donated by Jason Catlett, DOI 10.24432/C5WS31) and agaricus-lepiota.data
(Mushroom, donated by Jeff Schlimmer, DOI 10.24432/C5959T). Each seed shuffles the rows and plays the first 5,000, with
an update after every round, and again with one after every 500. Settings are defaults unless a learner's name says
otherwise, but that MABWiser, which has no intercept, is given a constant feature.

Mushroom has more seeds than Shuttle, since its regret varies widely with the first poisonous rounds.
"""

import argparse
import functools
import itertools
import subprocess
import time
import warnings
from pathlib import Path

import numpy as np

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


# Each learner gives (choose(obs) -> arms, learn(obs, arms, rewards)).


def ours(algorithm, model, width, arms, seed):
    from gymnasium import spaces

    import tfrl

    config = getattr(tfrl, algorithm).get_default_config().training(seed=seed, model=model)
    policy = tfrl.BanditTFPolicy(spaces.Box(-np.inf, np.inf, (width,), np.float64), spaces.Discrete(arms), config)

    def learn(obs, chosen, rewards):
        policy.learn_on_batch({"obs": obs, "actions": chosen, "rewards": rewards})

    return lambda obs: policy.compute_actions(obs)[0], learn


def mabwiser(algorithm, width, arms, seed):
    from mabwiser.mab import MAB, LearningPolicy

    bandit = MAB(list(range(arms)), getattr(LearningPolicy, algorithm)(), seed=seed)
    bandit.fit(np.arange(arms), np.zeros(arms), np.zeros((arms, width + 1)))

    def with_one(obs):
        return np.column_stack([obs, np.ones(len(obs))])

    def learn(obs, chosen, rewards):
        bandit.partial_fit(chosen, rewards, with_one(obs))

    return lambda obs: np.atleast_1d(bandit.predict(with_one(obs))), learn


def vowpal_wabbit(width, arms, seed):
    import vowpalwabbit

    learner = vowpalwabbit.Workspace(f"--cb_explore_adf --squarecb -q ua --quiet --random_seed {seed}")
    rng, drawn = np.random.default_rng([seed, 1]), []

    def lines(row, arm=None, label=""):
        context = " ".join(f"f{index}:{row[index]}" for index in np.flatnonzero(row))
        return [f"shared |u {context}", *(f"{label * (each == arm)} |a a{each}" for each in range(arms))]

    def choose(obs):
        probs = np.array([learner.predict(lines(row)) for row in obs])
        chosen = (probs.cumsum(1) > rng.random((len(obs), 1)) * probs.sum(1, keepdims=True)).argmax(1)
        drawn[:] = probs[np.arange(len(obs)), chosen]
        return chosen

    def learn(obs, chosen, rewards):
        for row, arm, reward, prob in zip(obs, chosen.tolist(), rewards, drawn, strict=True):
            learner.learn(lines(row, arm, f"0:{-reward}:{prob}"))

    return choose, learn


OURS = {
    name + suffix + textbook: functools.partial(ours, name, {"features": features, "lambda_": lambda_})
    for textbook, lambda_ in (("", None), (", lambda_=1", 1))
    for suffix, features in (("", None), (", kernel", "kernel"))
    for name in ("LinUCB", "LinTS")
}
PEERS = {f"MABWiser {name}": functools.partial(mabwiser, name) for name in ("LinUCB", "LinTS")}
PEERS["Vowpal Wabbit SquareCB"] = vowpal_wabbit


def play(learner, task, batch, seed):
    """(the regret, the seconds of a round), with the making of the learner and its first calls."""
    features, means, swings = task
    rng = np.random.default_rng(seed)
    order = rng.permutation(len(features))[:ROUNDS]
    coins, earned, start = rng.choice([-1, 1], len(order)), 0.0, time.perf_counter()
    choose, learn = learner(features.shape[1], means.shape[1], seed)
    for first in range(0, len(order), batch):
        rows = order[first : first + batch]
        arms = choose(features[rows])
        learn(features[rows], arms, means[rows, arms] + coins[first : first + batch] * swings[rows, arms])
        earned += means[rows, arms].sum()
    best = means[order].max(1).sum()
    return 100 * (best - earned) / (best - means[order].mean(1).sum()), (time.perf_counter() - start) / len(order)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--shuttle-seeds", type=int, default=3)
    parser.add_argument("--mushroom-seeds", type=int, default=20)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 500], help="rounds between updates")
    parser.add_argument("--learners", nargs="*", choices=[*OURS, *PEERS], default=list(OURS))
    parser.add_argument("--peers-python", help="a Python that has mabwiser and vowpalwabbit")
    parser.add_argument("--no-header", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.filterwarnings("ignore", message=".*regret")
    if not args.no_header:
        print("| Task | Batch | Learner | Seeds | Mean | Worst | ms a round |\n|---|--:|---|--:|--:|--:|--:|")
    for read, seeds in ((shuttle, args.shuttle_seeds), (mushroom, args.mushroom_seeds)):
        for batch, name in itertools.product(args.batches, args.learners) if seeds else ():
            task = read(args.folder)
            found, seconds = np.transpose([play((OURS | PEERS)[name], task, batch, seed) for seed in range(seeds)])
            figures = f"{found.mean():.1f} | {found.max():.1f} | {1e3 * np.median(seconds):.2f}"
            print(f"| {read.__name__.title()} | {batch} | {name} | {seeds} | {figures} |", flush=True)
    if args.peers_python:
        same = ["--shuttle-seeds", args.shuttle_seeds, "--mushroom-seeds", args.mushroom_seeds, "--batches"]
        command = [args.peers_python, __file__, args.folder, "--no-header", *same, *args.batches, "--learners", *PEERS]
        subprocess.run(list(map(str, command)), check=True)


if __name__ == "__main__":
    main()
