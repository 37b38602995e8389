"""Build a policy from three functions, and train it with a built-in algorithm.

Usage: python examples/custom_policy.py [steps]
"""

import sys

import keras
import tensorflow as tf

import tfrl


def make_model(policy, obs_space, action_space, config):
    """Any Keras model from observations to one logit for each action."""
    return keras.Sequential([keras.layers.Dense(64, "tanh"), keras.layers.Dense(int(action_space.n))])


def add_returns(policy, fragment):
    """Runs once on each sample, which is time-major: [steps, environments]."""
    fragment["returns"] = tfrl.returns_to_go(fragment, policy.config.gamma)
    return fragment


def loss_fn(policy, model, dist_class, batch):
    """REINFORCE with the batch's mean return as a baseline, and an entropy bonus."""
    dist = dist_class.from_logits(model(batch["obs"]))
    advantages = batch["returns"] - tf.reduce_mean(batch["returns"])
    entropy = tf.reduce_mean(dist.entropy())
    loss = -tf.reduce_mean(dist.logp(batch["actions"]) * advantages) - policy.config.entropy_bonus * entropy
    return tfrl.Loss(loss, {"entropy": entropy})


MyPolicy = tfrl.build_tf_policy(
    "MyPolicy",
    get_default_config=lambda: {"entropy_bonus": 0.01},  # Becomes a field of the algorithm's config.
    make_model=make_model,
    postprocess_fn=add_returns,
    loss_fn=loss_fn,
)

if __name__ == "__main__":
    with tfrl.VPG("CartPole-v1", policy_class=MyPolicy, entropy_bonus=0.02, num_envs=10, seed=0) as vpg:
        vpg.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
        print(f"After training: {vpg.evaluate(episodes=10, seed=1)}")
