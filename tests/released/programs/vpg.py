"""Vanilla policy gradient, or REINFORCE (Williams 1992). Copy this file to start an algorithm of your own."""

from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.config import Config, option
from tfrl.data.returns import masked_mean, returns_to_go, standardized
from tfrl.data.sample_batch import SampleBatch
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.rl_module import RLModule
from tfrl.policy.objectives import Loss
from tfrl.policy.policy import Policy
from tfrl.policy.template import build_tf_policy
from tfrl.schedules import Schedule
from tfrl.training.algorithm import Algorithm


class VPGConfig(Config):
    """The fields of VPG."""

    unused = {"rollout_fragment_length": "VPG samples whole episodes: set num_episodes_per_train_batch."}

    total_steps: int = 500_000
    lr: Schedule = 5e-3
    model: dict[str, Any] = {"fcnet_hiddens": [64]}
    num_episodes_per_train_batch: int = option(10, "Whole episodes in each update.", low=1)
    standardize_returns: bool = option(True, "Give each batch's returns mean 0 and variance 1, as a baseline.")
    report_mean_weights: bool = option(True, "Report the mean of the runners' weights.")


def add_returns(policy: Policy, fragment: SampleBatch) -> SampleBatch:
    fragment["returns"] = returns_to_go(fragment, policy.config.gamma)  # [T, N]
    return fragment


def vpg_loss(policy: Policy, model: Any, dist_class: Any, batch: SampleBatch) -> Loss:
    """Makes each action likelier in proportion to the return that followed it."""
    logits = (
        model.forward_train(batch)["action_dist_inputs"]
        if isinstance(model, RLModule)
        else model(batch["obs"], training=True)
    )
    dist = dist_class.from_logits(logits)
    returns = standardized(batch["returns"], batch) if policy.config.standardize_returns else batch["returns"]
    loss = -masked_mean(dist.logp(batch["actions"]) * tf.stop_gradient(returns), batch)
    return Loss(loss, {"entropy": masked_mean(dist.entropy(), batch)})


VPGPolicy = build_tf_policy(
    "VPGPolicy",
    get_default_config=VPGConfig,
    make_model=lambda policy, obs_space, action_space, config: ActorCritic(
        obs_space, action_space, config.model, critic=False
    ),
    postprocess_fn=add_returns,
    loss_fn=vpg_loss,
)


class VPG(Algorithm):
    """Samples whole episodes, and takes one gradient step on them."""

    config_class = VPGConfig
    policy_class = VPGPolicy

    def training_step(self) -> None:
        with self.metrics.log_time(("timers", "sample")):
            batch = self.env_runner_group.sample(num_episodes=self.config.num_episodes_per_train_batch)
        with self.metrics.log_time(("timers", "learn")):
            result = self.policy.learn_on_batch(batch)
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        self.env_runner_group.sync_weights()
        if self.config.report_mean_weights:
            means = self.env_runner_group.foreach_env_runner(mean_weight)
            self.metrics.log_value("mean_weights", np.mean(means), window=1)


def mean_weight(runner: Any) -> float:
    return float(np.concatenate([weights.ravel() for weights in runner.policy.model.get_weights()]).mean())
