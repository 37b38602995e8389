"""`enable_op_determinism()` cannot be undone by public means, so it gets a process of its own."""

import subprocess
import sys

import pytest

PROGRAM = """
import sys
import numpy as np, tensorflow as tf
from gymnasium import spaces
import tfrl

tf.config.experimental.enable_op_determinism()
box, two, config = spaces.Box(-1, 1, (1,)), spaces.Discrete(2), {"model": {"fcnet_hiddens": [4]}}
thompson = {"exploration_config": {"type": "ThompsonSampling"}}
policies = tfrl.PPOPolicy(box, two, config), tfrl.SACPolicy(box, box, config), tfrl.BanditTFPolicy(box, two, thompson)
for policy in policies:
    policy.export_model(sys.argv[1])
    draws = set()
    for model in [tf.saved_model.load(sys.argv[1]) for _ in range(2)] * 2:
        draws.add(model.signatures["explore"](obs=tf.zeros([200, 1]))["actions"].numpy().tobytes())
    print(len(draws))
"""


@pytest.mark.slow
def test_explore_draws_anew_on_each_call_and_load_under_op_determinism(tmp_path):
    done = subprocess.run([sys.executable, "-c", PROGRAM, tmp_path], capture_output=True, text=True, timeout=600)
    assert done.stdout.split() == ["4", "4", "4"], done.stderr
