"""Vanilla policy gradient, or REINFORCE (Williams 1992). Copy this file to start an algorithm of your own."""

from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import ActorCritic


class VPGConfig(tfrl.Config, soft_defaults=True):
    """The settings of `VPG`."""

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
VPGPolicy.__doc__ = """The policy of `VPG`.

It is an actor with no critic, and adds the column `returns` to each fragment.
Its arguments and methods are those of `Policy`, and its settings are a `VPGConfig`.
"""


class VPG(tfrl.Algorithm):
    """Vanilla policy gradient, or REINFORCE (Williams 1992): the simplest algorithm, and a base for your own.

    It samples `num_episodes_per_train_batch` whole episodes, and takes one gradient step that makes each action
    likelier in proportion to the discounted return that followed it. It has no critic, so nothing makes up for what a
    time limit cuts off. It takes any action space, and needs far more steps than `PPO`.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `VPGConfig`, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        vpg = tfrl.VPG("CartPole-v1", seed=0).learn(5_000)
        print(vpg.evaluate())
        ```
    """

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
