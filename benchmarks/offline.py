"""Learns from logs beside d3rlpy, and merges the figures into results/offline.json.

`returns`: both libraries make the same number of updates, with batches of 256 and two hidden layers of 256.
`speed`: they take turns, and d3rlpy gets its better number of threads. `values`: `ope.fitted_q` beside the truth.
`gains`: how much of the gap to the optimum IQL closes, from a rule's log of a task in real units.

FOLDER holds d3rlpy's replay files of CartPole and Pendulum. The other logs are 100,000 recorded steps, of random
actions or of a PPO that is stopped at a return of 800, so the Hopper log differs from one processor to another.

tfrl has its defaults. d3rlpy has its own, with scaled observations and actions, and for CQL a higher learning rate and
a target that moves within the run. A rate includes drawing the batches. Each rate and each ratio is the median of 3
turns of 500 updates after a warm-up.
"""

import argparse
import json
import statistics
import warnings
from collections.abc import Iterator
from pathlib import Path

import gymnasium
import logs
import numpy as np
from contestants import from_logs
from contestants.launch import Launcher
from contestants.stopwatch import Job
from real_units.logged import LOGGED

import tfrl

HERE = Path(__file__).resolve().parent
Rows = Iterator[tuple[str, dict[str, object]]]  # A key in the results file, and figures to merge in there.

# For `values`: the returns in training at which PPO, as it explores, is a poor, a middling and a good policy.
STAGES = {"CartPole-v1": (22, 40, 400), "Pendulum-v1": (-1300, -1000, -220)}


def jobs(args: argparse.Namespace) -> Iterator[tuple[str, tfrl.Dataset, Job]]:
    for name in args.logs or logs.LOGS:
        data, env = logs.load(name, args.files, args.cache), logs.LOGS[name].env
        arrays = args.cache / f"{name}.npz"
        np.savez(arrays, **_for_peer(data))
        is_discrete = isinstance(data.action_space, gymnasium.spaces.Discrete)
        for algorithm in ("BC", "CQL") if is_discrete else ("BC", "IQL", "TD3BC"):
            if algorithm in args.algorithms and not (algorithm == "BC" and name.endswith("random")):
                job = {"algorithm": algorithm, "env": env, "arrays": str(arrays), "updates": args.updates}
                yield f"{name}/{algorithm}", data, job


def _for_peer(data: tfrl.Dataset) -> dict[str, np.ndarray]:
    """d3rlpy takes no `new_obs`, and needs each episode's end marked."""
    (steps,) = data.pieces()
    rows = steps.rows(np.arange(len(steps)))
    rows["truncateds"][steps.starts + steps.lengths - 1] = True
    return rows


def ours(job: Job, data: tfrl.Dataset) -> dict[str, float | list[float]]:
    def start(seed: int):
        algorithm = getattr(tfrl, job["algorithm"])(job["env"], data=data, seed=seed)
        return (
            lambda updates: algorithm.learn(updates, progress=False),
            lambda obs: algorithm.policy.compute_actions(obs, explore=False)[0],
        )

    return from_logs.run(job, start)


def returns(args: argparse.Namespace, launcher: Launcher) -> Rows:
    for key, data, job in jobs(args):
        job |= {"task": "returns", "seeds": args.seeds, "threads": 1}
        for side in args.sides:
            found = ours(job, data) if side == "tfrl" else launcher.run(side, job)
            figures = {"updates": args.updates, "returns": [round(each, 1) for each in found["returns"]]}
            yield key, {"data": round(float(data.returns.mean()), 1), side: figures}


def gains(args: argparse.Namespace, launcher: Launcher) -> Rows:
    for name in args.logs or LOGGED:
        logged, shares = LOGGED[name], []
        for seed in range(args.seeds):
            iql = tfrl.IQL(logged.task.make, data=tfrl.Dataset(logged.rows(seed)), seed=seed)
            policy = iql.learn(args.updates, progress=False).policy
            shares.append(logged.gap_closed(lambda obs, policy=policy: policy.compute_actions(obs, explore=False)[0]))
        yield f"{name}/IQL", {"updates": args.updates, "gap_closed": [round(each, 2) for each in shares]}


def speed(args: argparse.Namespace, launcher: Launcher) -> Rows:
    for key, data, job in jobs(args):
        job, own, theirs = job | {"task": "speed"}, [], []
        for _ in range(args.rounds):
            own.append(ours(job, data)["steps_per_s"])
            theirs.append(launcher.run_peer("d3rlpy", job, theirs))
        peer = [run["steps_per_s"] for run in theirs]
        ratios = [round(mine / other, 2) for mine, other in zip(own, peer, strict=True)]
        medians = {"tfrl": round(statistics.median(own)), "d3rlpy": round(statistics.median(peer))}
        yield key, medians | {"ratios": ratios, "peer_threads": theirs[0]["threads"]}


def values(args: argparse.Namespace, launcher: Launcher) -> Rows:
    warnings.simplefilter("ignore", UserWarning)  # The estimates hold them.
    for name in args.logs or [name for name, log in logs.LOGS.items() if log.file]:
        data, env = logs.load(name, args.files, args.cache), logs.LOGS[name].env
        for title, target in zip(("poor", "middling", "good"), STAGES[env], strict=True):
            policy = logs.stopped_at(env, target, args.cache)
            for manner, explore in (("greedy", False), ("exploring", True)):

                def act(obs: np.ndarray, policy: tfrl.Policy = policy, explore: bool = explore) -> np.ndarray:
                    return policy.compute_actions(obs, explore=explore)[0]

                # The estimate knows no time limit, and 0.99 ** 700 is under 0.001.
                true = from_logs.mean_return(act, env, 0.99, episodes=200, max_episode_steps=700)
                found = tfrl.ope.fitted_q(policy, data, explore=explore)
                figures = {"true": true, "value": found.value, "low": found.low, "high": found.high}
                rounded = {key: round(figure, 1) for key, figure in figures.items()}
                yield f"{name}/{manner}/{title}", rounded | {"warnings": found.warnings}


def main() -> None:
    experiments = {each.__name__: each for each in (returns, gains, speed, values)}
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("experiment", choices=experiments)
    add("files", type=Path, nargs="?", help="folder of d3rlpy's cartpole-replay.h5 and pendulum-replay.h5")
    add("--logs", nargs="+", choices=[*logs.LOGS, *LOGGED], help="(default: all)")
    add("--algorithms", nargs="+", default=["BC", "IQL", "TD3BC", "CQL"])
    add("--sides", nargs="+", choices=["tfrl", "d3rlpy"], default=["tfrl", "d3rlpy"], help="for returns")
    add("--updates", type=int, default=5000, help="(default: %(default)s)")
    add("--seeds", type=int, default=3, help="for returns and gains (default: %(default)s)")
    add("--rounds", type=int, default=3, help="for speed (default: %(default)s)")
    add("--peers", type=Path, default=HERE.parent / ".peers", help="folder of the peers' environments")
    add("--cache", type=Path, default=HERE.parent / ".peers" / "logs", help="folder of the logs that this makes")
    add("--results", type=Path, default=HERE / "results" / "offline.json", help="file to merge results into")
    args = parser.parse_args()
    if args.files is None and args.experiment != "gains":
        parser.error(f"{args.experiment} needs the folder of d3rlpy's files")
    args.cache = args.cache.resolve()
    args.cache.mkdir(parents=True, exist_ok=True)
    for key, figures in experiments[args.experiment](args, Launcher(args.peers, timeout=7200)):
        print(key, figures, flush=True)
        results = json.loads(args.results.read_text()) if args.results.exists() else {}
        results.setdefault(args.experiment, {}).setdefault(key, {}).update(figures)
        args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
