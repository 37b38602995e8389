"""Annealed beta, a missing extra, flat memory while acting, and features on tensor environments."""

import gc
import sys

import numpy as np
import psutil
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl

pytestmark = pytest.mark.slow

TINY = {"fcnet_hiddens": [8]}


def test_beta_rises_to_one_over_the_run():
    settings = {"total_steps": 40, "learning_starts": 0, "train_batch_size": 4, "training_intensity": 1}
    settings |= {"rollout_fragment_length": 4}
    dqn = tfrl.DQN("CartPole-v1", prioritized_replay=True, compile="eager", model=TINY, seed=0, **settings)
    sample, betas = dqn.replay.sample, []
    dqn.replay.sample = lambda rows, beta: betas.append(beta) or sample(rows, beta)
    dqn.learn(progress=False)
    np.testing.assert_allclose(betas, 0.4 + 0.6 * np.arange(4, 41, 4) / 40)


@pytest.mark.parametrize(
    ("module", "env", "extra"), [("ale_py", "ALE/Pong-v5", "atari"), ("minigrid", "MiniGrid-Empty-5x5-v0", "minigrid")]
)
def test_a_missing_extra_is_named(module, env, extra, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(tfrl.MissingExtraError, match=rf"tfrl\[{extra}\]"):
        tfrl.PPO(env)


def test_memory_is_flat_over_ten_thousand_calls_at_fifty_batch_sizes():
    policy = tfrl.PPOPolicy(spaces.Box(-1, 1, (4,)), spaces.Discrete(2), {"model": TINY})

    def megabytes_after(calls):
        for call in range(calls):
            policy.compute_actions(np.zeros((call % 50 + 1, 4), np.float32))
        gc.collect()
        return psutil.Process().memory_info().rss / 1e6

    # TensorFlow's matrix kernels set up once for each size, which takes about 2 MB.
    before = megabytes_after(50)
    assert megabytes_after(10_000) - before < 5


def test_a_policy_from_a_tensor_environment_exports(tmp_path):
    ppo = tfrl.PPO("tfrl/Pendulum-v1", seed=0, model=TINY, normalize_observations=True, num_epochs=1, compile="graph")
    ppo.train()
    ppo.export(tmp_path / "model")
    obs = np.random.default_rng(0).normal(size=(3, 3)).astype(np.float32)
    served = tf.saved_model.load(str(tmp_path / "model")).signatures["serving_default"](obs=obs)["actions"]
    np.testing.assert_allclose(served, ppo.policy.compute_actions(obs, explore=False)[0], atol=1e-5)
