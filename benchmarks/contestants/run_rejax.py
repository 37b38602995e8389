"""Rejax's PPO, DQN and SAC on gymnax's environment of the same name."""

import math
import os
from typing import Any

from . import stopwatch


def _ppo(settings: dict[str, Any]) -> dict[str, Any]:
    model = settings["model"]
    return {
        "num_steps": settings["rollout_fragment_length"],
        "num_minibatches": settings["num_envs"] * settings["rollout_fragment_length"] // settings["minibatch_size"],
        "num_epochs": settings["num_epochs"],
        "gae_lambda": settings["lambda_"],
        "clip_eps": settings["clip_param"],
        "ent_coef": settings["entropy_coeff"],
        "vf_coef": settings["vf_loss_coeff"],
        "max_grad_norm": settings["grad_clip"],
        # It builds one such network for the actor and another for the critic.
        "agent_kwargs": {"hidden_layer_sizes": model["fcnet_hiddens"], "activation": model["fcnet_activation"]},
    }


def _off_policy(settings: dict[str, Any]) -> dict[str, Any]:
    return {
        "num_epochs": settings["num_envs"] * settings["training_intensity"] // settings["train_batch_size"],
        "batch_size": settings["train_batch_size"],
        "buffer_size": settings["replay_capacity"],
        "fill_buffer": settings["learning_starts"],
        "polyak": 1 - settings["tau"],
        "agent_kwargs": {"activation": settings["model"]["fcnet_activation"]},
    }


def _dqn(settings: dict[str, Any]) -> dict[str, Any]:
    return _off_policy(settings) | {
        "ddqn": settings["double_q"],
        "target_update_freq": settings["target_network_update_freq"],
        "max_grad_norm": settings["grad_clip"],
    }


def _sac(settings: dict[str, Any]) -> dict[str, Any]:
    return _off_policy(settings) | {"hidden_layer_sizes": settings["model"]["fcnet_hiddens"]}


# Each algorithm's arguments, and the parts of its state that hold trained weights.
_ALGORITHMS = {
    "PPO": (_ppo, ("actor_ts", "critic_ts")),
    "DQN": (_dqn, ("q_ts",)),
    "SAC": (_sac, ("actor_ts", "critic_ts")),
}


def main() -> None:
    job = stopwatch.read_job()
    os.environ["PJRT_NPROC"] = str(job["threads"])  # JAX sizes its thread pools from this when it starts.
    import jax
    import rejax

    settings, (arguments, trained) = job["settings"], _ALGORITHMS[job["algorithm"]]
    iteration = settings["num_envs"] * settings["rollout_fragment_length"]
    algorithm = getattr(rejax, job["algorithm"]).create(
        env=job["env"].removeprefix("tfrl/"),
        num_envs=settings["num_envs"],
        learning_rate=settings["lr"],
        gamma=settings["gamma"],
        **arguments(settings),
    )
    state = jax.jit(algorithm.init_state)(jax.random.PRNGKey(job["seed"]))
    # Weakly typed inputs would cost a second compilation, which Rejax's own train() does not pay.
    state = jax.tree.map(lambda leaf: leaf.astype(leaf.dtype), state)

    # The inner loop of Rejax's train(), without its evaluations. The count is traced, so that a longer
    # call does not compile again.
    @jax.jit
    def train(state: Any, iterations: Any) -> Any:
        return jax.lax.fori_loop(0, iterations, lambda _, state: algorithm.train_iteration(state), state)

    def learn(steps: int) -> int:
        nonlocal state
        state = jax.block_until_ready(train(state, math.ceil(steps / iteration)))
        return int(state.global_step)

    result = stopwatch.time_learning(job, learn)
    weights = jax.tree.leaves([getattr(state, name).params for name in trained])
    result["parameters"] = sum(value.size for value in weights)
    stopwatch.report(result, ["rejax", "gymnax", "jax"])


if __name__ == "__main__":
    main()
