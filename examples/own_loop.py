"""Solve CartPole in a loop of your own: a policy, a replay buffer and a Gymnasium environment, and no `Algorithm`.

Usage: python examples/own_loop.py [most steps] [seed]
"""

import sys

import gymnasium
import numpy as np

import tfrl

STEPS = int(sys.argv[1]) if len(sys.argv) > 1 else 150_000
SEED = int(sys.argv[2]) if len(sys.argv) > 2 else 0
BATCH, CHUNK = 128, 128  # Rows in one update, and steps between runs of updates.

env = gymnasium.make("CartPole-v1")
config = {
    "seed": SEED,
    "lr": [[0, 2e-3], [100_000, 1e-4]],
    "model": {"fcnet_hiddens": [64, 64]},
    "huber_threshold": None,
    "train_batch_size": BATCH,
    "target_network_update_freq": CHUNK,
    "exploration_config": {"epsilon_timesteps": 10_000},
}
policy = tfrl.DQNPolicy(env.observation_space, env.action_space, config)
replay = tfrl.ReplayBuffer(100_000, seed=SEED)


def mean_return(episodes):
    """Plays without exploration, on an environment of its own."""
    game, total = gymnasium.make("CartPole-v1"), 0.0
    for episode in range(episodes):
        obs, ended = game.reset(seed=1_000 + episode)[0], False
        while not ended:
            obs, reward, terminated, truncated, _ = game.step(policy.compute_single_action(obs, explore=False)[0])
            total, ended = total + reward, terminated or truncated
    return total / episodes


obs, _ = env.reset(seed=SEED)
steps = []
for step in range(1, STEPS + 1):
    action, _, _ = policy.compute_single_action(obs)
    new_obs, reward, terminated, truncated, _ = env.step(action)
    steps.append((obs, action, reward, new_obs, terminated, truncated))
    obs = env.reset()[0] if terminated or truncated else new_obs

    if step % CHUNK == 0:
        names = "obs", "actions", "rewards", "new_obs", "terminateds", "truncateds"
        trajectory = dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))
        # `observe` counts the steps: that moves epsilon, the learning rate, the target network and the normaliser.
        replay.add(policy.observe(trajectory))
        steps = []
        if len(replay) >= 1_000:
            policy.learn_on_batch(replay.sample(64 * BATCH), minibatch_size=BATCH, shuffle=False)
    if step % 2_500 == 0 and mean_return(2) >= 500 and mean_return(10) >= 500:
        break

print(f"After {step:,} steps: mean return {mean_return(20):.1f}")
