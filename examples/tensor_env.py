"""Write an environment in TensorFlow, so that it compiles into one program with the policy and its update.

Usage: python examples/tensor_env.py [steps]
"""

import sys

import tensorflow as tf
from gymnasium import spaces

import tfrl

State = dict[str, tf.Tensor]


class Docking(tfrl.envs.TensorEnv):
    """Steer a puck to the origin through gusts of wind. Every tensor has one row per environment."""

    observation_space = spaces.Box(-1.0, 1.0, (4,))  # position and velocity
    action_space = spaces.Box(-1.0, 1.0, (2,))  # thrust
    max_episode_steps = 100  # tfrl applies the limit, and starts new episodes.

    def reset(self, num_envs: int, seed: tf.Tensor) -> tuple[State, tf.Tensor]:
        position = tf.random.stateless_uniform([num_envs, 2], seed, -1.0, 1.0)
        state = {"position": position, "velocity": tf.zeros_like(position)}
        return state, self.observe(state)

    def step(self, state: State, actions: tf.Tensor, seed: tf.Tensor) -> tuple[State, tf.Tensor, tf.Tensor, tf.Tensor]:
        wind = tf.random.stateless_normal(tf.shape(actions), seed, stddev=0.02)
        velocity = tf.clip_by_value(0.9 * state["velocity"] + 0.1 * actions + wind, -1.0, 1.0)
        position = tf.clip_by_value(state["position"] + 0.1 * velocity, -1.0, 1.0)
        state = {"position": position, "velocity": velocity}
        distance = tf.norm(position, axis=1)
        return state, self.observe(state), -distance, distance < 0.1  # ..., rewards, terminateds

    def observe(self, state: State) -> tf.Tensor:
        return tf.concat([state["position"], state["velocity"]], axis=1)


if __name__ == "__main__":
    with tfrl.PPO(Docking(), seed=0) as ppo:
        print(f"Mean return before training: {ppo.evaluate(episodes=20, seed=1).mean_return:.1f}")
        ppo.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 100_000)
        print(f"Mean return after training: {ppo.evaluate(episodes=20, seed=1).mean_return:.1f}")
