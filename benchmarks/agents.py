"""Trains several agents, and merges the figures into results/agents.json.

`spread` and `tictactoe` run PPO's presets. `defaults` runs untuned algorithms on other games. `speed` takes turns
between training and stepping the bare environment with random actions.

The stored figures are for PettingZoo 1.28 and mpe2 1.2.0, on one thread. The first task's actions are continuous, and
it is judged on 200 episodes. A rate is in CPU time after compiling. The stored rates and ratios are medians of 9 turns
(`--rounds 9`).
"""

import argparse
import json
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pettingzoo

import tfrl
from tfrl.envs.ids import source_of

Rows = Iterator[tuple[str, object]]  # A key in the results file, and what stands under it.
GAMES = 1000
OTHER_GAMES = {
    "PPO, simple_reference": ("PPO", "mpe2.simple_reference_v3:parallel_env", 100_000),
    "PPO, simple_speaker_listener": ("PPO", "mpe2.simple_speaker_listener_v4:parallel_env", 100_000),
    "PPO, connect_four": ("PPO", "classic/connect_four-v3", 50_000),
    "DQN, tictactoe": ("DQN", "classic/tictactoe-v3", 50_000),
}


def against_random(algorithm: tfrl.Algorithm, games: int) -> dict[str, dict[str, float]]:
    """For each side of a board game, the shares of games that the greedy policy wins and loses."""
    (own,), shares = algorithm.policies, {}
    algorithm.add_policy("random", policy_class=tfrl.RandomPolicy)
    for side in algorithm.env_runner_group.call_envs("possible_agents")[0]:
        played = algorithm.evaluate(
            games, policy_mapping_fn=lambda agent, _, side=side: own if agent == side else "random"
        )
        results = np.array([episode.agent_returns[side] for episode in played.episodes])
        shares[side] = {"won": float(np.mean(results > 0)), "lost": float(np.mean(results < 0))}
    return shares


def spread(args: argparse.Namespace) -> Rows:
    for seed in args.seeds:
        with tfrl.PPO.from_preset("simple_spread_v4", seed=seed) as ppo:
            before = ppo.evaluate(200).mean_return
            ppo.learn()
            training = ppo.metrics.peek(("env_runners", "episode_return_mean"))
            returns = {"untrained": before, "training": training, "greedy": ppo.evaluate(200).mean_return}
            yield f"seed {seed}", {"steps": ppo.env_steps} | {key: round(each, 1) for key, each in returns.items()}


def tictactoe(args: argparse.Namespace) -> Rows:
    for seed in args.seeds:
        with tfrl.PPO.from_preset("tictactoe_v3", seed=seed) as ppo:
            yield f"seed {seed}", {"steps": ppo.learn().env_steps} | against_random(ppo, GAMES)


def defaults(args: argparse.Namespace) -> Rows:
    for title, (name, env, steps) in OTHER_GAMES.items():
        with getattr(tfrl, name)(env, seed=args.seeds[0]) as algorithm:
            if "classic" in env:
                yield title, {"steps": steps} | against_random(algorithm.learn(steps), 300)
                continue
            before, after = algorithm.evaluate(100).mean_return, algorithm.learn(steps).evaluate(100).mean_return
            yield title, {"steps": steps, "untrained": round(before, 1), "trained": round(after, 1)}


def bare_rate(env: pettingzoo.AECEnv | pettingzoo.ParallelEnv, steps: int) -> float:
    """Steps for each second of CPU time. Nothing is spent on choosing actions."""
    env.reset(seed=0)
    fixed, rng = {agent: env.action_space(agent).sample() for agent in env.agents}, np.random.default_rng(0)
    orders, done, began = rng.random((steps, 9)), 0, time.process_time()
    while done < steps:
        if not env.agents:
            env.reset()
        if isinstance(env, pettingzoo.ParallelEnv):
            env.step(fixed)
            done += 1
            continue
        obs, _, terminated, truncated, _ = env.last()
        env.step(None if terminated or truncated else int((obs["action_mask"] * orders[done]).argmax()))
        done += not (terminated or truncated)
    return steps / (time.process_time() - began)


def speed(args: argparse.Namespace) -> Rows:
    for name in ("simple_spread_v4", "tictactoe_v3"):
        with tfrl.PPO.from_preset(name, seed=0) as ppo:
            env = source_of(ppo.config.env)(**ppo.config.env_config)
            steps, own, bare = 2 * int(np.prod(ppo.config.fragment_shape)), [], []
            ppo.learn(2 * steps, progress=False)
            for _ in range(args.rounds):
                began = time.process_time()
                ppo.learn(steps, progress=False)
                own.append(steps / (time.process_time() - began))
                bare.append(bare_rate(env, steps))
        ratio = statistics.median(mine / other for mine, other in zip(own, bare, strict=True))
        yield (
            name,
            {"tfrl": round(statistics.median(own)), "bare": round(statistics.median(bare)), "ratio": round(ratio, 2)},
        )


def main() -> None:
    experiments = {each.__name__: each for each in (spread, tictactoe, defaults, speed)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--rounds", type=int, default=7, help="for speed (default: %(default)s)")
    parser.add_argument("--results", type=Path, default=Path(__file__).parent / "results" / "agents.json")
    args = parser.parse_args()
    for key, figures in experiments[args.experiment](args):
        print(key, figures, flush=True)
        results = json.loads(args.results.read_text()) if args.results.exists() else {}
        results.setdefault(args.experiment, {})[key] = figures
        args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
