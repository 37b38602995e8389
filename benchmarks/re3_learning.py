"""Trains on sparse-reward tasks without RE3 and with beta="auto", at otherwise equal settings.

A run stops when the mean return of its last 20 training episodes reaches the task's target. Each run is merged
into results/re3_learning.json as it ends, and docs/img/re3_learning.png is drawn from that file.

The normalisers are the default ones. The other settings, and the limits on steps, come from single runs on seeds 100 to
102. MountainCarContinuous is left out, since PPO solves it without RE3 once observations are normalised. The effects of
`k_nn` and `memory_size` are not measured.
"""

import argparse
import dataclasses
import itertools
import json
import math
import statistics
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from matplotlib.figure import Figure

import tfrl

HERE = Path(__file__).resolve().parent
RESULTS, CHART = HERE / "results/re3_learning.json", HERE.parent / "docs/img/re3_learning.png"
WINDOW = 20
COLOURS = {"plain": "tab:gray", "auto": "tab:orange"}
LABELS = {"plain": "plain", "auto": 'RE3, beta="auto"'}
PPO = {"num_epochs": 4, "minibatch_size": 256, "lr": 1e-3}


@dataclasses.dataclass
class Task:
    target: float
    max_steps: int
    fields: dict[str, Any]
    re3: dict[str, Any]


DQN = {
    "num_envs": 8,
    "rollout_fragment_length": 4,
    "train_batch_size": 64,
    "training_intensity": 16,
    "lr": 1e-3,
    "n_step": 3,
    "huber_threshold": 1.0,
    "target_network_update_freq": 500,
    "total_steps": 100_000,
    "model": {"fcnet_hiddens": [64, 64]},
}
GRID = PPO | {"entropy_coeff": 0.01, "model": {"conv_filters": []}}
TASKS = {
    "MiniGrid-DoorKey-6x6-v0": Task(0.5, 200_000, GRID, {"embeds_dim": 32}),
    "MiniGrid-DoorKey-8x8-v0": Task(0.5, 600_000, GRID, {"embeds_dim": 32}),
    "MiniGrid-Empty-16x16-v0": Task(0.5, 100_000, GRID, {"embeds_dim": 32}),
    "tfrl/MountainCar-v0": Task(-160, 150_000, PPO, {"embeds_dim": 32}),
    "DQN on MountainCar-v0": Task(-160, 100_000, DQN, {"embeds_dim": 32, "memory_size": 2000}),
}


def with_cached_views(env_id: str) -> gymnasium.Env:
    """A MiniGrid task that draws each view once an episode, which spares most of a step's time.

    The observations are unchanged, as long as nothing moves but the agent, doors and keys.
    """
    env = gymnasium.make(f"minigrid:{env_id}", disable_env_checker=True)
    game: Any = env.unwrapped
    draw, lay_out, views, things = game.gen_obs, game._gen_grid, {}, []

    def new_layout(*size: int) -> None:
        lay_out(*size)
        views.clear()
        things[:] = [cell for cell in game.grid.grid if cell and cell.type in ("door", "key")]

    def view() -> dict[str, Any]:
        state = (*game.agent_pos, game.agent_dir, *[(*each.cur_pos, *each.encode()) for each in things])
        if state not in views:
            views[state] = draw()
        return views[state]

    game.gen_obs, game._gen_grid = view, new_layout
    return env


def run(name: str, arm: str, seed: int) -> dict[str, Any]:
    task, (kind, _, env_id) = TASKS[name], name.rpartition(" on ")
    env = (lambda: with_cached_views(env_id)) if env_id.startswith("MiniGrid") else env_id
    re3 = {"type": "RE3", "beta": "auto", **task.re3}
    fields = task.fields | ({} if arm == "plain" else {"exploration_config": re3})
    curve, reached = [], None
    with getattr(tfrl, kind or "PPO")(env, seed=seed, metrics_num_episodes_for_smoothing=WINDOW, **fields) as algorithm:
        while reached is None and algorithm.env_steps < task.max_steps:
            sampled = algorithm.train()["env_runners"]
            mean = sampled["episode_return_mean"]
            if sampled["num_episodes_lifetime"] >= WINDOW and mean >= task.target:
                reached = algorithm.env_steps
            if not math.isnan(mean):
                curve.append([algorithm.env_steps, round(mean, 3)])
    found = {"steps_to_target": reached, "curve": curve[:: -math.ceil(len(curve) / 50)][::-1]}
    if env_id.startswith("tfrl/"):
        found["gymnasium_return"] = greedy_return(algorithm.policy, env_id.removeprefix("tfrl/"))
    return found


def greedy_return(policy: tfrl.Policy, env_id: str, episodes: int = 20) -> float:
    """The mean return without exploration on Gymnasium's own environment, which the compiled one copies."""
    envs = gymnasium.make_vec(env_id, episodes, vectorization_mode="sync")
    obs, _ = envs.reset(seed=1000)
    returns, playing = np.zeros(episodes), np.ones(episodes, bool)
    while playing.any():
        obs, rewards, terminateds, truncateds, _ = envs.step(policy.compute_actions(obs, explore=False)[0])
        returns += rewards * playing
        playing &= ~(terminateds | truncateds)
    return round(float(returns.mean()), 1)


def report(results: dict[str, Any]) -> None:
    figure = Figure(figsize=(3.8 * len(results), 3.4), layout="constrained")
    panels = figure.subplots(1, len(results), squeeze=False)[0]
    for panel, (env_id, entry) in zip(panels, results.items(), strict=True):
        for arm, colour in COLOURS.items():
            runs = entry.get(arm, {}).values()
            for index, each in enumerate(runs):
                steps, returns = zip(*each["curve"], strict=True)
                label = None if index else LABELS[arm]
                panel.plot([step / 1000 for step in steps], returns, color=colour, alpha=0.8, label=label)
            if needed := [each["steps_to_target"] or math.inf for each in runs]:
                print(f"{env_id} {arm}: steps to the target {needed}, median {statistics.median(needed)}")
        panel.axhline(entry["task"]["target"], color="black", linestyle="--", linewidth=0.8)
        panel.set(title=env_id, xlabel="thousands of steps")
    panels[0].set_ylabel(f"mean return of {WINDOW} episodes")
    panels[0].legend()
    figure.savefig(CHART)


def saved_results() -> dict[str, Any]:
    return json.loads(RESULTS.read_text()) if RESULTS.exists() else {}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--arms", nargs="+", choices=COLOURS, default=list(COLOURS))
    parser.add_argument("--seeds", nargs="*", type=int, default=range(5), help="with none, it only reports")
    args = parser.parse_args()
    for name, seed, arm in itertools.product(args.tasks, args.seeds, args.arms):
        found, settings = run(name, arm, seed), dataclasses.asdict(TASKS[name])
        print(name, arm, seed, found["steps_to_target"], found["curve"][-1], flush=True)
        results = saved_results()
        if results.get(name, {}).get("task") != settings:  # Runs under other settings do not compare.
            results[name] = {"task": settings}
        results[name].setdefault(arm, {})[str(seed)] = found
        RESULTS.write_text(json.dumps(results, separators=(",", ":")) + "\n")
    report(saved_results())


if __name__ == "__main__":
    main()
