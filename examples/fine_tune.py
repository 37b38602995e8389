"""Fine-tune a policy on a backbone that was trained beforehand: first its heads alone, and then all of it.

Usage: python examples/fine_tune.py [steps]
"""

import sys
import tempfile
from pathlib import Path

import gymnasium
import keras
import numpy as np

import tfrl


def pretrain(path):
    """Stands for a model that you already have. This one learns to predict how CartPole drifts under random play."""
    env, rows = gymnasium.make("CartPole-v1"), []
    obs, _ = env.reset(seed=0)
    env.action_space.seed(0)
    for _ in range(4_000):
        new_obs, _, terminated, truncated, _ = env.step(env.action_space.sample())
        rows.append((obs, new_obs))
        obs = env.reset()[0] if terminated or truncated else new_obs
    before, after = map(np.array, zip(*rows, strict=True))

    keras.utils.set_random_seed(0)
    scaling = keras.layers.Normalization()
    scaling.adapt(before)
    hidden = keras.layers.Dense(64, "tanh", kernel_regularizer=keras.regularizers.L2(1e-5))
    backbone = keras.Sequential([keras.Input([4]), scaling, hidden])
    predictor = keras.Sequential([backbone, keras.layers.Dense(4)])
    predictor.compile("adam", "mse")
    predictor.fit(before, scaling(after), epochs=3, verbose=0)
    backbone.save(path)


class OnBackbone(tfrl.RLModule):
    def __init__(self, path, action_space):
        super().__init__()
        self.backbone = keras.models.load_model(path)
        self.logits = keras.layers.Dense(int(action_space.n), kernel_initializer="zeros")
        self.value = keras.Sequential([keras.layers.Dense(64, "tanh"), keras.layers.Dense(1)])

    def forward_train(self, batch):
        features = self.backbone(batch["obs"])
        return {"action_dist_inputs": self.logits(features), "vf_preds": self.value(features)}


if __name__ == "__main__":
    steps = int(sys.argv[1]) if len(sys.argv) > 1 else 30_000
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "backbone.keras")
        pretrain(file)
        policy_class = tfrl.PPOPolicy.with_updates(
            make_model=lambda policy, obs, actions, config: OnBackbone(file, actions)
        )
        with tfrl.PPO("CartPole-v1", policy_class=policy_class, lr=1e-3, normalize_rewards=True, seed=0) as ppo:
            # Frozen only now, so that the optimizer has a place for it.
            ppo.policy.model.backbone.trainable = False
            print(f"With the heads alone: {ppo.learn(steps // 2).evaluate(10)}")
            ppo.policy.model.backbone.trainable = True
            print(f"After fine-tuning: {ppo.learn(steps // 2).evaluate(10)}")
