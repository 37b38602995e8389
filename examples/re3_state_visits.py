"""Plot where PPO goes on MountainCar, with and without RE3.

Every step pays -1 until the car first reaches the goal, so only a bonus for novel states leads it out of the valley.

Usage: python examples/re3_state_visits.py [steps] [picture]
"""

import sys

import numpy as np
from matplotlib.colors import LogNorm
from matplotlib.figure import Figure

import tfrl

EDGES = np.linspace(-1.2, 0.6, 61), np.linspace(-0.07, 0.07, 41)  # position, velocity


class CountVisits(tfrl.callbacks.Callback):
    def __init__(self) -> None:
        self.counts = np.zeros([len(edges) - 1 for edges in EDGES])

    def on_sample(self, algorithm: tfrl.Algorithm, fragment: tfrl.SampleBatch) -> None:
        states = fragment["obs"][fragment["loss_mask"]]  # [rows, 2]
        self.counts += np.histogram2d(*states.T, EDGES)[0]


def count_visits(exploration: dict, steps: int) -> np.ndarray:
    visits = CountVisits()
    with tfrl.PPO(
        "MountainCar-v0",
        exploration_config=exploration,
        normalize_rewards=False,
        num_epochs=4,
        minibatch_size=256,
        lr=1e-3,
        seed=0,
    ) as ppo:
        ppo.learn(steps, callbacks=[visits], progress=False)
    return visits.counts


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
    picture = sys.argv[2] if len(sys.argv) > 2 else "re3_state_visits.png"
    runs = {
        "PPO": count_visits({"type": "StochasticSampling"}, steps),
        "PPO with RE3": count_visits({"type": "RE3", "beta": 1.0}, steps),
    }

    figure = Figure(figsize=(9, 3.4), layout="constrained")
    panels, shades = figure.subplots(1, 2, sharey=True), LogNorm(1, max(each.max() for each in runs.values()))
    for panel, (name, counts) in zip(panels, runs.items(), strict=True):
        title = f"{name}: {np.count_nonzero(counts):,} of {counts.size:,} cells"
        mesh = panel.pcolormesh(*EDGES, counts.T, norm=shades)
        panel.axvline(0.5, color="black", linestyle="--")
        panel.set(title=title, xlabel="position (the goal is right of the line)")
        print(title)
    panels[0].set_ylabel("velocity")
    figure.colorbar(mesh, ax=panels, label="visits")
    figure.savefig(picture)
    print(f"Wrote {picture}")
