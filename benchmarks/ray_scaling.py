"""Measures how sampling scales with runners, and what each kind of Ape-X actor can do with a core.

Rewrites results/ray_scaling.json, and prints the figures of docs/results.md.

Each runner samples 200 steps at a time, with new weights for each sample, from an environment that sleeps 5 ms a step.
Then ApexDQN's `cluster` preset runs on CartPole-v1, and the steps sampled are divided by each role's CPU time. A role's
rate over a runner's gives the runners that it can serve. At 5 ms a step, a runner's rate is taken as
1 / (0.005 + 1 / its measured rate). Larger observations lower the estimate. More `num_envs` or a longer fragment means
fewer requests for each step, and raises it.
"""

import json
import time
from typing import Any

from ray_measuring import Sleepy, cpu_seconds, write

import tfrl
from tfrl.runners.remote.cluster import Connection

SECONDS = 8


def sampling_rate(num_runners: int) -> float:
    """Steps a second through `sample`, with new weights for each, when a step sleeps 5 ms."""
    with tfrl.PPO(Sleepy, num_env_runners=num_runners, num_envs=1, rollout_fragment_length=200, seed=0) as ppo:
        group = ppo.env_runner_group

        def sample() -> None:
            group.sample()
            group.sync_weights()

        sample()  # Compiles.
        start, before = time.perf_counter(), ppo.env_steps
        while time.perf_counter() - start < SECONDS:
            sample()
        return (ppo.env_steps - before) / (time.perf_counter() - start)


def actor_rates() -> dict[str, Any]:
    """Steps sampled for each CPU second that a role spends, under the preset "cluster" on CartPole.

    CPU seconds do not depend on how many actors share the cores.
    """
    small = {"num_env_runners": 2, "num_replay_buffer_shards": 1, "replay_capacity": 500_000, "learning_starts": 1000}
    small |= {"min_sample_timesteps_per_reporting": 4000, "min_time_s_per_reporting": 0}
    with tfrl.ApexDQN.from_preset("cluster", env="CartPole-v1", seed=0, **small) as apex:
        apex.train()  # Compiles.
        before, start = cpu_seconds(), apex.env_steps
        apex.learn(20_000, progress=False)
        steps, after = apex.env_steps - start, cpu_seconds()
    rates = {role: round(steps / (after[role] - before[role])) for role in ("runners", "shards", "learner")}
    return {
        "steps_per_cpu_second": rates,
        "estimated_runners_served": {role: round(rates[role] / rates["runners"], 1) for role in ("shards", "learner")},
    }


def main() -> None:
    connection = Connection(None)  # One Ray for all the runs.
    try:
        results, rates = actor_rates(), {}
        print(results, flush=True)
        for count in (1, 8, 2, 4):
            rates[count] = sampling_rate(count)
            results["scaling"] = [
                {"runners": n, "steps_per_s": round(rate), "share_of_linear": round(rate / n / rates[1], 2)}
                for n, rate in sorted(rates.items())
            ]
            write("ray_scaling", results)
    finally:
        connection.close()
    print(json.dumps(results, indent=1))


if __name__ == "__main__":
    main()
