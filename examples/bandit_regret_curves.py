"""Plots the cumulative regret of three ways to explore, on a simulated recommender. Needs tfrl[plot]."""

import argparse

from matplotlib.figure import Figure

import tfrl

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=1000)
parser.add_argument("--out", default="regret.png")
args = parser.parse_args()

figure = Figure(layout="constrained")
axes = figure.subplots()
for name, algorithm, exploration in [
    ("LinUCB", tfrl.LinUCB, {}),
    ("LinTS", tfrl.LinTS, {}),
    ("Epsilon-greedy, 0.1", tfrl.LinUCB, {"type": "EpsilonGreedy", "epsilon": 0.1}),
]:
    settings = {"seed": 0, "exploration_config": exploration, "min_sample_timesteps_per_reporting": 20}
    with algorithm("tfrl/ParametricItemReco-v0", **settings) as bandit:
        rounds, regrets = [0], [0.0]
        while bandit.env_steps < args.steps:
            regrets.append(bandit.train()["learners"]["cumulative_regret"])
            rounds.append(bandit.env_steps)
    axes.plot(rounds, regrets, label=name)
    print(f"{name}: regret {regrets[-1]:.1f} after {rounds[-1]} rounds")
axes.set(xlabel="Rounds", ylabel="Cumulative regret")
axes.legend()
figure.savefig(args.out)
