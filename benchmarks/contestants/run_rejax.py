"""Rejax's PPO on gymnax's environment of the same name."""

import math
import os
from typing import Any

from . import stopwatch


def main() -> None:
    job = stopwatch.read_job()
    os.environ["PJRT_NPROC"] = str(job["threads"])  # JAX sizes its thread pools from this when it starts.
    import jax
    import rejax

    settings = job["settings"]
    iteration = settings["num_envs"] * settings["rollout_fragment_length"]
    algorithm = rejax.PPO.create(
        env=job["env"].removeprefix("tfrl/"),
        num_envs=settings["num_envs"],
        num_steps=settings["rollout_fragment_length"],
        num_minibatches=iteration // settings["minibatch_size"],
        num_epochs=settings["num_epochs"],
        learning_rate=settings["lr"],
        gamma=settings["gamma"],
        gae_lambda=settings["lambda_"],
        clip_eps=settings["clip_param"],
        ent_coef=settings["entropy_coeff"],
        vf_coef=settings["vf_loss_coeff"],
        max_grad_norm=settings["grad_clip"],
        agent_kwargs={  # It builds one such network for the actor and another for the critic.
            "hidden_layer_sizes": settings["model"]["fcnet_hiddens"],
            "activation": settings["model"]["fcnet_activation"],
        },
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
    weights = jax.tree.leaves((state.actor_ts.params, state.critic_ts.params))
    result["parameters"] = sum(value.size for value in weights)
    stopwatch.report(result, ["rejax", "gymnax", "jax"])


if __name__ == "__main__":
    main()
