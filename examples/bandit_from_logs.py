"""From logged decisions to a fitted bandit, its estimated value, an export, and a served choice.

    python examples/bandit_from_logs.py [FOLDER]

FOLDER is a campaign of the Open Bandit Dataset, such as obd/random/men. Without one, the logs are simulated.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import tfrl

if len(sys.argv) > 1:
    path = next(path for path in sorted(Path(sys.argv[1]).rglob("*.csv")) if path.stem != "item_context")
    table = {column[0]: column[1:] for column in np.loadtxt(path, str, delimiter=",").T}
    user = np.hstack([table[f"user_feature_{n}"][:, None] == np.unique(table[f"user_feature_{n}"]) for n in range(4)])
    shown, clicks, probs = table["item_id"].astype(int), table["click"] == "1", table["propensity_score"].astype(float)
else:
    rng = np.random.default_rng(0)
    user, shown, probs = rng.normal(size=(10_000, 5)), rng.integers(5, size=10_000), np.full(10_000, 1 / 5)
    clicks = rng.random(10_000) < 1 / (1 + np.exp(2 - user[np.arange(10_000), shown]))
logs = tfrl.SampleBatch(obs=user, actions=shown, rewards=clicks, action_prob=probs)

config = {"exploration_config": {"type": "ThompsonSampling"}, "probability_floor": 0.005, "seed": 0}
policy = tfrl.BanditTFPolicy(spaces.Box(-np.inf, np.inf, user.shape[1:]), spaces.Discrete(shown.max() + 1), config)
earlier, later = logs.rows(slice(logs.count // 2)), logs.rows(slice(logs.count // 2, None))
policy.learn_on_batch(earlier)
print(f"The logging policy earned {later['rewards'].mean():.4f}. The new one would earn:")
print(tfrl.ope.estimate(policy, later))

with tempfile.TemporaryDirectory() as folder:
    policy.export_model(f"{folder}/model")
    server = tf.saved_model.load(f"{folder}/model")  # From here on, TensorFlow alone.
    choice = server.signatures["explore"](obs=tf.constant(user[-1:], tf.float32))
print(f"Show item {int(choice['actions'][0])}, and log the propensity {float(choice['action_prob'][0]):.3f}.")
