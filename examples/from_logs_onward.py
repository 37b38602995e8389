"""From the logs of a hand-written controller to policies that go on learning in the environment.

Usage: python examples/from_logs_onward.py [updates]
"""

import sys

import gymnasium
import numpy as np
import tensorflow as tf

import tfrl
from tfrl import losses

ENV = "Pendulum-v1"


def controller(obs):
    """Pumps energy into the pendulum, and catches it near the top."""
    cos, sin, speed = obs
    if cos > 0.85:
        return -10 * sin - 2 * speed
    return -speed * (speed**2 / 30 + cos - 1)


def logs(steps):
    """Stands for the logs that you already have. The controller's motor is noisy."""
    env, rng, rows = gymnasium.make(ENV), np.random.default_rng(0), []
    obs, _ = env.reset(seed=0)
    for _ in range(steps):
        action = np.clip(np.clip(controller(obs), -2, 2) + rng.normal(0, 0.5, 1), -2, 2)
        new_obs, reward, terminated, truncated, _ = env.step(action)
        rows.append((obs, action, reward, terminated, truncated))
        obs = env.reset()[0] if terminated or truncated else new_obs
    columns = map(np.array, zip(*rows, strict=True))
    return tfrl.Dataset(dict(zip(("obs", "actions", "rewards", "terminateds", "truncateds"), columns, strict=True)))


def critic_loss(policy, model, dist_class, batch):
    """SAC's own, at a fixed temperature."""
    actions, logp = dist_class.from_logits(model(batch["new_obs"])).sample_and_logp()
    next_q = tf.reduce_min(policy.target_model.q_values(batch["new_obs"], actions), 0)
    targets = losses.td_targets(batch, next_q - policy.config.initial_alpha * logp, policy.config.gamma)
    return tfrl.Loss(*losses.critic_errors(model.q_values(batch["obs"], batch["actions"]), targets, batch))


def actor_loss(policy, model, dist_class, batch):
    """A young critic overrates what the logs never tried, so the actor also goes on cloning what is in replay."""
    dist = dist_class.from_logits(model(batch["obs"], training=True))
    actions, logp = dist.sample_and_logp()
    cloning = dist.logp(tf.clip_by_value(batch["actions"], -0.99, 0.99))
    q_values = tf.reduce_min(model.q_values(batch["obs"], actions), 0)
    return tf.reduce_mean(policy.config.initial_alpha * logp - q_values - cloning)


CarefulSAC = tfrl.SACPolicy.with_updates(
    "CarefulSAC",
    loss_fn={"critic": critic_loss, "actor": actor_loss},
    optimizer_fn=lambda policy, config: {
        "critic": tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": tfrl.Objective(policy.adam(config.actor_lr), policy.model.actor_variables),
    },
)

if __name__ == "__main__":
    updates = int(sys.argv[1]) if len(sys.argv) > 1 else 3_000
    print(data := logs(20_000))
    shared = {"model": {"fcnet_hiddens": [64, 64]}, "normalize_observations": True, "gamma": 0.98, "seed": 0}

    # A clone knows how to act, but has no critic yet. A low learning rate keeps it while one is learned.
    with tfrl.PPO(ENV, lr=1e-4, normalize_rewards=True, **shared) as ppo:
        tfrl.BC.into(ppo, data).learn(updates)
        print(f"PPO as a clone: {ppo.evaluate(10)}")
        print(f"PPO afterwards: {ppo.learn(2 * updates).evaluate(10)}")

    # `data=` fills the replay, so the critics learn from the logs at once.
    start = {"learning_starts": 0, "exploration_config": {"random_timesteps": 0}, "initial_alpha": 0.1}
    start |= {"policy_class": CarefulSAC, "rollout_fragment_length": 10, "critic_lr": 1e-3}
    with tfrl.SAC(ENV, data=data, **start, **shared) as sac:
        tfrl.BC.into(sac, data).learn(updates)
        print(f"SAC as a clone, with {len(sac.replay):,} rows in replay: {sac.evaluate(10)}")
        print(f"SAC afterwards: {sac.learn(updates).evaluate(10)}")
