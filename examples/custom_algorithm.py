"""Write an algorithm: a config, a policy and a training step. This one is the cross-entropy method.

It plays a batch of episodes, and imitates the best of them.

Usage: python examples/custom_algorithm.py [steps]
"""

import sys

import numpy as np
import tensorflow as tf

import tfrl


class CEMConfig(tfrl.Config):
    lr: tfrl.Schedule = 1e-2
    num_envs: int = 16
    episodes_per_batch: int = tfrl.option(16, "Episodes played for each update.", low=2)
    elite_fraction: float = tfrl.option(0.25, "The share of them to imitate.", above=0, high=1)


def imitation_loss(policy, model, dist_class, batch):
    logp = dist_class.from_logits(model(batch["obs"])).logp(batch["actions"])
    return -tf.reduce_sum(batch["weights"] * logp) / tf.reduce_sum(batch["weights"])


class CEM(tfrl.Algorithm):
    config_class = CEMConfig
    policy_class = tfrl.build_tf_policy("CEMPolicy", get_default_config=CEMConfig, loss_fn=imitation_loss)

    def training_step(self) -> None:
        with self.metrics.log_time(("timers", "sample")):
            batch = self.env_runner_group.sample(num_episodes=self.config.episodes_per_batch)

        # The rows of an episode are together and in order.
        ends = batch["terminateds"] | batch["truncateds"]
        episode = np.cumsum(ends) - ends
        returns = np.bincount(episode, batch["rewards"])
        threshold = np.quantile(returns, 1 - self.config.elite_fraction)
        batch["weights"] = (returns >= threshold)[episode].astype(np.float32)
        self.metrics.log_value("elite_threshold", threshold, window=1)

        result = self.policy.learn_on_batch(batch)
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        self.env_runner_group.sync_weights()


if __name__ == "__main__":
    with CEM("CartPole-v1", seed=0) as cem:
        cem.learn(int(sys.argv[1]) if len(sys.argv) > 1 else 50_000)
        print(f"After training: {cem.evaluate(episodes=10, seed=1)}")
