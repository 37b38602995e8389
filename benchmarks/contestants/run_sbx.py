"""SBX, Stable-Baselines3's twin in JAX: its SAC and TD3."""

import os

from . import stopwatch
from .run_sb3 import make_envs, off_policy_arguments


def main() -> None:
    job = stopwatch.read_job()
    os.environ["PJRT_NPROC"] = str(job["threads"])  # JAX sizes its thread pools from this when it starts.
    import jax
    import sbx

    settings, seed = job["settings"], job["seed"]
    envs = make_envs(job["env"], settings["num_envs"], seed)
    model = settings["model"]
    network = {"net_arch": model["fcnet_hiddens"], "activation_fn": getattr(jax.nn, model["fcnet_activation"])}
    kind = getattr(sbx, job["algorithm"])
    algorithm = kind("MlpPolicy", envs, policy_kwargs=network, seed=seed, **off_policy_arguments(settings))

    def weights() -> object:
        return algorithm.policy.actor_state.params, algorithm.policy.qf_state.params

    def learn(steps: int) -> int:
        algorithm.learn(steps, reset_num_timesteps=False)
        jax.block_until_ready(weights())
        return int(algorithm.num_timesteps)

    result = stopwatch.time_learning(job, learn)
    result["parameters"] = sum(each.size for each in jax.tree.leaves(weights()))
    stopwatch.report(result, ["sbx-rl", "jax", "flax", "gymnasium"])


if __name__ == "__main__":
    main()
