"""Measures `tfrl.Live`, and merges the figures into results/live.json.

`onward`: an offline algorithm learns from a rule's log, and goes live. `afresh`: an off-policy one starts from nothing.
In both, 32 copies of a task in real units interleave, and each reward comes 1 to 3 steps late.
`journal`: `act` beside `compute_single_action`. `busy`: `act` while another thread learns. `long`: a million decisions.

A timed decision is on 8 numbers, or on a table's 3 columns. The ratio of `journal` is the median of 9 turns of 1,024
calls. In `busy`, requests come a millisecond apart. In `long`, a tenth of the decisions get no reward, and times are
medians over the last 20,000. DQN there has a replay of 50,000 rows, and also holds the steps whose sums wait for a
missing reward.
"""

import argparse
import collections
import json
import statistics
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import psutil
from gymnasium import spaces
from real_units import TASKS, Task, score
from real_units.logged import LOGGED

import tfrl

RESULTS = Path(__file__).resolve().parent / "results" / "live.json"
Rows = Iterator[tuple[str, dict[str, object]]]  # A key in the results file, and its figures.

STORES, DAY = 32, 86_400.0
OBS = spaces.Box(-5, 5, (8,))
LEARNERS: dict[str, Callable[[], tfrl.Algorithm | tfrl.Policy]] = {
    "TD3": lambda: tfrl.TD3(observation_space=OBS, action_space=spaces.Box(-1, 1, (2,)), seed=0),
    "DQN": lambda: tfrl.DQN(observation_space=OBS, action_space=spaces.Discrete(10), seed=0),
    "bandit": lambda: tfrl.BanditTFPolicy(OBS, spaces.Discrete(10), {"seed": 0}),
    "table bandit": lambda: tfrl.BanditTFPolicy.from_logs(_table(5000), ["country", "age", "visits"], "item", "click"),
}


def _table(rows: int) -> dict[str, np.ndarray]:
    rng = np.random.default_rng(0)
    drawn = {"country": rng.choice(["de", "fr", "it"], rows), "item": rng.choice(list("abcdefghij"), rows)}
    return drawn | {"age": rng.normal(40, 9, rows), "visits": rng.poisson(3, rows), "click": rng.random(rows) < 0.1}


def _requests(name: str) -> list[object]:
    if name != "table bandit":
        return list(np.random.default_rng(0).normal(size=(1024, 8)).astype(np.float32))
    table = _table(1024)
    return [{key: table[key][row].item() for key in ("country", "age", "visits")} for row in range(1024)]


def play(learner: tfrl.Algorithm, task: Task, seed: int, steps: int, every: int) -> Iterator[int]:
    """Runs the stores a day at a time, learning each night. It pauses after each `every` steps, and gives the count."""
    rng, envs, today = np.random.default_rng(seed), [task.make() for _ in range(STORES)], [0]
    seen = [env.reset(seed=10**6 + seed * STORES + store)[0] for store, env in enumerate(envs)]
    post = collections.defaultdict(list)
    with tempfile.TemporaryDirectory() as folder, tfrl.Live(learner, folder, clock=lambda: today[0] * DAY) as live:
        while (done := today[0] * STORES) < steps:
            for store, env in enumerate(envs):
                decision = live.act(seen[store], episode=store)
                seen[store], reward, terminated, truncated, _ = env.step(decision.action)
                post[today[0] + rng.integers(1, 4)].append((decision.id, reward))
                if terminated or truncated:
                    live.end(store, seen[store], terminated=terminated)
                    seen[store] = env.reset()[0]
            today[0] += 1
            for id, reward in post.pop(today[0], ()):
                live.reward(id, reward)
            live.learn()
            if (done + STORES) // every > done // every:
                yield done + STORES


def _score(task: Task, policy: tfrl.Policy, explore: bool) -> float:
    return float(f"{score(task, lambda obs: policy.compute_actions(obs, explore=explore)[0]):.6g}")


def onward(args: argparse.Namespace) -> Rows:
    for name in args.names or ["overstocked"]:
        logged, task = LOGGED[name], LOGGED[name].task
        for seed in args.seeds:
            noise = np.random.default_rng(seed).normal
            rule = score(task, lambda obs, at=logged, noise=noise: at.rule(obs) + noise(0, at.noise, (len(obs), 1)))
            env = task.make()
            data = tfrl.Dataset(logged.rows(seed), env.observation_space, env.action_space)
            learner = getattr(tfrl, args.algorithm or "IQL")(data=data, seed=seed).learn(5000, progress=False)
            scores = [[_score(task, learner.policy, each) for each in (True, False)]]
            for _ in play(learner, task, seed, args.steps or 40_000, 1000):
                scores.append([_score(task, learner.policy, each) for each in (True, False)])
            exploring, greedy = zip(*scores, strict=True)
            figures = {"rule with its noise": float(f"{rule:.6g}"), "exploring": exploring, "greedy": greedy}
            yield f"{type(learner).__name__}/{name}/{seed}", figures


def afresh(args: argparse.Namespace) -> Rows:
    for name in args.names or ["inventory"]:
        task, kind, steps = TASKS[name], getattr(tfrl, args.algorithm or "TD3"), args.steps or 20_000
        for seed in args.seeds:
            env = task.make()
            learner = kind(observation_space=env.observation_space, action_space=env.action_space, seed=seed)
            collections.deque(play(learner, task, seed, steps, steps))
            with kind(task.make, seed=seed) as usual:
                simulated = _score(task, usual.learn(steps, progress=False).policy, False)
            yield f"{kind.__name__}/{name}/{seed}", {"live": _score(task, learner.policy, False), "usual": simulated}


def _times(call: Callable[[int], object], count: int, pause: float = 0.0) -> np.ndarray:
    """The microseconds of each of `count` calls."""
    times = np.zeros(count)
    for index in range(count):
        start = time.perf_counter()
        call(index)
        times[index] = 1e6 * (time.perf_counter() - start)
        if pause:
            time.sleep(pause)
    return times


def _traffic(live: tfrl.Live, requests: list[object], count: int) -> None:
    """Records `count` decisions, and rewards them."""
    action = live.act(requests[0], episode="example").action
    episodes = [index % STORES for index in range(count)]
    ids = live.record([requests[index % 1024] for index in range(count)], [action] * count, episode=episodes)
    live.reward(ids, np.random.default_rng(0).random(count))


def journal(args: argparse.Namespace) -> Rows:
    for name in args.names or LEARNERS:
        with tempfile.TemporaryDirectory() as folder, tfrl.Live(LEARNERS[name](), folder) as live:
            requests = _requests(name)
            calls = (
                lambda index, asked=requests: live.policy.compute_single_action(asked[index]),
                lambda index, asked=requests: live.act(asked[index], episode=index % STORES),
            )
            turns = [[_times(call, 1024).mean() for call in calls] for _ in range(10)][1:]
        plain, journalled = np.median(turns, 0).round().tolist()
        ratio = round(float(statistics.median(second / first for first, second in turns)), 2)
        yield name, {"compute_single_action_us": plain, "act_us": journalled, "ratio": ratio}


def busy(args: argparse.Namespace) -> Rows:
    """Requests come a millisecond apart. `learn` has a backlog throughout the busy turns."""
    for name in args.names or LEARNERS:
        with tempfile.TemporaryDirectory() as folder, tfrl.Live(LEARNERS[name](), folder) as live:
            requests, idle, learning = _requests(name), [], []

            def act(index: int, asked: list[object] = requests) -> None:
                live.act(asked[index % 1024], episode=f"timed {index % STORES}")

            _traffic(live, requests, 3000)
            live.learn()
            while sum(map(len, learning)) < 3000:
                _traffic(live, requests, 20_000 if "bandit" in name else 5000)
                (learner := threading.Thread(target=live.learn)).start()
                count = len(learning)
                while learner.is_alive():
                    learning.append(_times(act, 1, 0.001))
                idle.append(_times(act, len(learning) - count, 0.001))
        calm, loaded = (np.percentile(np.concatenate(each), [50, 99]).round().tolist() for each in (idle, learning))
        yield name, {"idle_us": calm, "busy_us": loaded, "ratio_of_p99": round(loaded[1] / calm[1], 2)}


def long(args: argparse.Namespace) -> Rows:
    """A tenth of the rewards never come. DQN's replay is full from the start, and it makes few updates."""
    makers = {"bandit": LEARNERS["bandit"]}
    small = {"replay_capacity": 50_000, "training_intensity": 0.25}
    makers["DQN"] = lambda: tfrl.DQN(observation_space=OBS, action_space=spaces.Discrete(10), **small)
    for name in args.names or makers:
        with tempfile.TemporaryDirectory() as folder, tfrl.Live(makers[name](), folder) as live:
            requests, times, figures = _requests(name), collections.defaultdict(lambda: collections.deque([], 20)), {}
            for thousand in range(1, (args.steps or 10**6) // 1000 + 1):
                ids: list[str] = []

                def act(index: int, ids: list[str] = ids, asked: list[object] = requests) -> None:
                    ids.append(live.act(asked[index], episode=index % STORES).id)

                times["act_us"].append(_times(act, 1000).mean())
                times["reward_us"].append(_times(lambda index, ids=ids: live.reward(ids[index], 1.0), 900).mean())
                times["learn_900_us"].append(_times(lambda _: live.learn(), 1)[0])
                if thousand in (100, (args.steps or 10**6) // 1000):
                    found = {key: round(statistics.median(each)) for key, each in times.items()}
                    found["memory_mb"] = psutil.Process().memory_info().rss // 10**6
                    figures[f"{1000 * thousand:,}"] = found | {
                        "file_mb": Path(folder, "journal.sqlite").stat().st_size // 10**6
                    }
        yield name, figures


def main() -> None:
    experiments = {each.__name__: each for each in (onward, afresh, journal, busy, long)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiment", choices=experiments)
    parser.add_argument("names", nargs="*", help="Logs, tasks or learners, in place of the usual ones.")
    parser.add_argument("--algorithm")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--results", type=Path, default=RESULTS)
    args = parser.parse_args()
    for key, figures in experiments[args.experiment](args):
        print(key, figures, flush=True)
        results = json.loads(args.results.read_text()) if args.results.exists() else {}
        results.setdefault(args.experiment, {})[key] = figures
        args.results.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    main()
