"""Vanilla policy gradient, or REINFORCE (Williams 1992). Copy this file to start an algorithm of your own."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import ActorCritic


class VPGConfig(tfrl.Config, soft_defaults=True):
    """The fields of VPG."""

    unused = {
        "rollout_fragment_length": "VPG samples whole episodes: set num_episodes_per_train_batch.",
        "constraints": "VPG learns too slowly to follow a multiplier: use PPO.",
    }

    total_steps: int = 500_000
    lr: tfrl.Schedule = 5e-3
    model: dict[str, Any] = {"fcnet_hiddens": [64]}
    num_episodes_per_train_batch: int = tfrl.option(10, "Whole episodes in each update.", low=1)
    standardize_returns: bool = tfrl.option(True, "Give each batch's returns mean 0 and variance 1, as a baseline.")
    report_mean_weights: bool = tfrl.option(True, "Report the mean of the runners' weights.")


@tfrl.normalized
def add_returns(policy: tfrl.Policy[VPGConfig], fragment: tfrl.SampleBatch) -> tfrl.SampleBatch:
    fragment["returns"] = tfrl.returns_to_go(fragment, policy.config.gamma)  # [T, N]
    return fragment


@tfrl.normalized
def vpg_loss(
    policy: tfrl.Policy[VPGConfig],
    model: keras.Model,
    dist_class: type[tfrl.ActionDistribution],
    batch: tfrl.SampleBatch,
) -> tfrl.Loss:
    """Makes each action likelier in proportion to the return that followed it."""
    logits = (
        model.forward_train(batch)["action_dist_inputs"]
        if isinstance(model, tfrl.RLModule)
        else model(batch["obs"], training=True)
    )
    dist = dist_class.from_logits(tf.cast(logits, tf.float32))
    returns = losses.standardized(batch["returns"], batch) if policy.config.standardize_returns else batch["returns"]
    loss = -losses.masked_mean(dist.logp(batch["actions"]) * tf.stop_gradient(returns), batch)
    return tfrl.Loss(loss, {"entropy": losses.masked_mean(dist.entropy(), batch)})


VPGPolicy = tfrl.build_tf_policy(
    "VPGPolicy",
    get_default_config=VPGConfig,
    make_model=lambda policy, obs_space, action_space, config: ActorCritic(
        obs_space, action_space, config.model, critic=False
    ),
    postprocess_fn=add_returns,
    loss_fn=vpg_loss,
)


class VPG(tfrl.Algorithm):
    """Samples whole episodes, and takes one gradient step on them."""

    config_class = VPGConfig
    policy_class = VPGPolicy
    config: VPGConfig
    policy: tfrl.Policy[VPGConfig]

    def training_step(self) -> None:
        with self.metrics.log_time(("timers", "sample")):
            batch = self.env_runner_group.sample(num_episodes=self.config.num_episodes_per_train_batch)
        with self.metrics.log_time(("timers", "learn")):
            result = self.policy.learn_on_batch(batch)
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        self.env_runner_group.sync_weights()
        if self.config.report_mean_weights:
            means = self.env_runner_group.foreach_env_runner(lambda runner: mean_weight(runner.policy.model))
            self.metrics.log_value("mean_weights", np.mean(means), window=1)


def mean_weight(model: keras.Model) -> float:
    return float(np.concatenate([weights.ravel() for weights in model.get_weights()]).mean())
