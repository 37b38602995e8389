"""Times deciding and then learning, beside MABWiser's LinUCB: 10 arms, 32 features, 1 and 1,024 rows.

    python benchmarks/bandit_speed.py --mabwiser-python /path/to/other/venv/bin/python

They take turns, in processes that stay alive, and each figure is the median of a contestant's best turn. A third makes
two compiled calls with the same arguments and as many variables, which compute next to nothing: TensorFlow's own price.
"""

import argparse
import statistics
import subprocess
import sys
import time
import warnings

import numpy as np

ARMS, FEATURES = 10, 32
CALLS_IN_A_TURN = {1: 300, 1024: 60}


def tfrl_round():
    from gymnasium import spaces

    import tfrl

    warnings.filterwarnings("ignore", message=".*regret")
    policy = tfrl.BanditTFPolicy(spaces.Box(-np.inf, np.inf, (FEATURES,), np.float64), spaces.Discrete(ARMS))

    def play(obs, payoffs):
        actions, _, _ = policy.compute_actions(obs)
        rewards = payoffs[np.arange(len(obs)), actions]
        policy.learn_on_batch(tfrl.SampleBatch(obs=obs, actions=actions, rewards=rewards))

    return play


def empty_round():
    import tensorflow as tf

    from tfrl.graph.compilation import Compiler

    compiler, variables = Compiler("auto"), [tf.Variable(0.0, dtype=tf.float64) for _ in range(8)]

    def act(obs):
        return tf.cast(0 * obs[:, 0] * sum(variables[:5]), tf.int64)

    def learn(obs, actions, rewards):
        return sum(each.assign_add(obs[0, 0] * rewards[actions[0]]) for each in variables)

    def play(obs, payoffs):
        actions = compiler.run("act", act, obs)
        compiler.run("learn", learn, obs, actions, payoffs[np.arange(len(obs)), actions])

    return play


def mabwiser_round():
    from mabwiser.mab import MAB, LearningPolicy

    bandit = MAB(list(range(ARMS)), LearningPolicy.LinUCB(alpha=1.0))
    bandit.fit(np.arange(ARMS), np.zeros(ARMS), np.zeros((ARMS, FEATURES)))

    def play(obs, payoffs):
        actions = np.atleast_1d(bandit.predict(obs))
        bandit.partial_fit(actions, payoffs[np.arange(len(obs)), actions], obs)

    return play


def serve_turns(library):
    """For each number of rows on standard input, prints the median seconds of a round."""
    play = {"tfrl": tfrl_round, "mabwiser": mabwiser_round, "empty": empty_round}[library]()
    rng = np.random.default_rng(0)
    coefficients = rng.normal(size=(FEATURES, ARMS)) / FEATURES**0.5
    for rows in map(int, sys.stdin):
        seconds = []
        for obs in rng.normal(size=(CALLS_IN_A_TURN[rows], rows, FEATURES)):
            payoffs = np.einsum("nd,dk->nk", obs, coefficients) + 0.1 * rng.normal(size=(rows, ARMS))
            start = time.perf_counter()
            play(obs, payoffs)
            seconds.append(time.perf_counter() - start)
        print(statistics.median(seconds), flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--mabwiser-python", default=sys.executable, help="a Python that has mabwiser")
    parser.add_argument("--turns", type=int, default=7)
    parser.add_argument("--serve", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.serve:
        serve_turns(args.serve)
        return

    def start(python, library):
        command = [python, __file__, "--serve", library]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)

    def turn(process, rows):
        time.sleep(0.2)  # The other library's threads spin for a while after their last work.
        print(rows, file=process.stdin, flush=True)
        return float(process.stdout.readline() or sys.exit("A contestant failed; its error is above."))

    with (
        start(sys.executable, "tfrl") as ours,
        start(args.mabwiser_python, "mabwiser") as theirs,
        start(sys.executable, "empty") as empty,
    ):
        print("| Rows | tfrl, us | MABWiser, us | Ratio | Two empty calls, us |\n|--:|--:|--:|--:|--:|")
        for rows in sorted(CALLS_IN_A_TURN, reverse=True):
            turns = [[turn(each, rows) for each in (ours, theirs, empty)] for _ in range(args.turns)]
            own, peer, floor = 1e6 * np.min(turns, 0)
            print(f"| {rows:,} | {own:,.0f} | {peer:,.0f} | {peer / own:.1f}x | {floor:,.0f} |")


if __name__ == "__main__":
    main()
