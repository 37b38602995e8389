"""From a raw table of logged decisions to a fitted bandit, its estimated value, an export, and a served slate.

    python examples/bandit_from_logs.py [FOLDER]

FOLDER is a campaign of the Open Bandit Dataset, such as obd/random/men. Without one, the log is simulated.
It needs pandas.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import tensorflow as tf

import tfrl

if len(sys.argv) > 1:
    log = pd.read_csv(next(path for path in sorted(Path(sys.argv[1]).rglob("*.csv")) if path.stem != "item_context"))
    features = [name for name in log if name.startswith("user_feature")]
else:
    rng, features = np.random.default_rng(0), ["country", "age"]
    choices = {"country": ["de", "fr", None], "age": [20, 40, 60, np.nan], "item_id": ["hat", "scarf", "boots", "bag"]}
    log = pd.DataFrame({name: rng.choice(values, 10_000) for name, values in choices.items()})
    is_liked = log["item_id"] == log["country"].map({"de": "hat", "fr": "scarf"})
    log["click"], log["propensity_score"] = rng.random(len(log)) < 0.05 + 0.2 * is_liked, 1 / 4
earlier, later = log[: len(log) // 2], log[len(log) // 2 :]

policy = tfrl.BanditTFPolicy.from_logs(
    earlier, features, action="item_id", reward="click", propensity="propensity_score", config={"seed": 0}
)
print(f"The logging policy earned {later['click'].mean():.4f} a row. The new one would earn:")
slots = {"position": "position", "first_position": 1} if "position" in log else {}
print(tfrl.ope.estimate(policy, later, **slots))

with tempfile.TemporaryDirectory() as folder:
    policy.export_model(f"{folder}/model", slate_size=2)
    server = tf.saved_model.load(f"{folder}/model")  # From here on, TensorFlow alone.
    request = later[features].dropna()[-1:]
    slate = server.signatures["slate"](**{f"obs_{name}": request[name].tolist() for name in features})
for item, prob in zip(slate["actions"].numpy()[0], slate["action_prob"].numpy()[0], strict=True):
    print(f"Show the item {tf.compat.as_str_any(item)}, and log the propensity {prob:.3f}.")
