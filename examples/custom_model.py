"""Give PPO a Keras model of your own.

Usage: python examples/custom_model.py [steps]
"""

import sys

import keras

import tfrl


def tower(outputs: int) -> keras.Model:
    layers = keras.layers
    hidden = [layers.Dense(64), layers.LayerNormalization(), layers.Activation("tanh"), layers.Dense(64, "tanh")]
    return keras.Sequential([*hidden, layers.Dense(outputs, kernel_initializer="zeros")])


class NormalizedActorCritic(tfrl.RLModule):
    """PPO needs values as well as logits. An `RLModule` is a `keras.Model` that returns a dict of both."""

    def __init__(self, observation_space, action_space):
        super().__init__(observation_space, action_space)
        self.actor, self.critic = tower(int(action_space.n)), tower(1)

    def forward_train(self, batch):
        """Acting and serving use this too, unless `forward_exploration` or `forward_inference` is defined."""
        return {"action_dist_inputs": self.actor(batch["obs"]), "vf_preds": self.critic(batch["obs"])[:, 0]}


MyPPOPolicy = tfrl.PPOPolicy.with_updates(
    name="MyPPOPolicy",
    make_model=lambda policy, obs_space, action_space, config: NormalizedActorCritic(obs_space, action_space),
)

if __name__ == "__main__":
    with tfrl.PPO("CartPole-v1", policy_class=MyPPOPolicy, seed=0) as ppo:
        ppo.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 30_000)
        print(f"After training: {ppo.evaluate(episodes=10, seed=1)}")
