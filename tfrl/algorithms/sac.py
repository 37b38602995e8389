"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from typing import Any, Literal

import keras
import tensorflow as tf
from gymnasium import Space

import tfrl
from tfrl import losses
from tfrl.models import ActorQCritics, need_bounded_box, training_pass


class SACConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The fields of SAC."""

    exploration_config: dict[str, Any] = {"type": "StochasticSampling", "random_timesteps": 1000}
    actor_lr: tfrl.Schedule | None = tfrl.option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: tfrl.Schedule | None = tfrl.option(None, "The critics' learning rate. None: lr.", low=0)
    twin_q: bool = tfrl.option(True, "Two critics, of which the target takes the lower.")
    initial_alpha: float = tfrl.option(1.0, "The first temperature.", above=0)
    alpha_lr: tfrl.Schedule | None = tfrl.option(None, "The temperature's learning rate. None: lr. 0: fixed.", low=0)
    target_entropy: Literal["auto"] | float = tfrl.option(
        "auto", "The entropy that the temperature keeps. auto: minus the number of action elements."
    )


class SACLike(tfrl.TargetNetwork[SACConfig]):
    """The type of a policy with this config, that mixin and a temperature."""

    log_alpha: keras.Variable
    target_entropy: float


def add_temperature(policy: SACLike, obs_space: Space, action_space: Space, config: SACConfig) -> None:
    policy.log_alpha = keras.Variable(math.log(config.initial_alpha), dtype="float32")
    policy.add_variable("log_alpha", policy.log_alpha, "learner")
    auto = -math.prod(action_space.shape or ())
    policy.target_entropy = auto if config.target_entropy == "auto" else config.target_entropy


def float32(outputs: tf.Tensor | list[tf.Tensor]) -> tf.Tensor:
    """A model may compute in any precision."""
    return tf.cast(outputs, tf.float32)


def critic_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    actions, logp = dist_class.from_logits(float32(model(batch["new_obs"]))).sample_and_logp()  # [B, d], [B]
    next_q = tf.reduce_min(float32(policy.target_model.q_values(batch["new_obs"], actions)), 0)
    targets = losses.td_targets(batch, next_q - tf.exp(policy.log_alpha) * logp, policy.config.gamma)
    q_values = training_pass(model, model.q_values, batch["obs"], batch["actions"])
    return tfrl.Loss(*losses.critic_errors(q_values, targets, batch))


def actor_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    actions, logp = dist_class.from_logits(float32(model(batch["obs"], training=True))).sample_and_logp()
    q_values = tf.reduce_min(float32(model.q_values(batch["obs"], actions)), 0)
    loss = tf.reduce_mean(tf.exp(policy.log_alpha) * logp - q_values)
    return tfrl.Loss(loss, {"entropy": -tf.reduce_mean(logp)})


def alpha_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """Raises the temperature while the entropy is below its target, and lowers it while above."""
    entropy = tf.stop_gradient(tf.reduce_mean(dist_class.from_logits(float32(model(batch["obs"]))).entropy()))
    return tfrl.Loss(policy.log_alpha * (entropy - policy.target_entropy), {"alpha": tf.exp(policy.log_alpha)})


SACPolicy = tfrl.build_tf_policy(
    "SACPolicy",
    get_default_config=SACConfig,
    validate_spaces=need_bounded_box,
    make_model=lambda policy, obs_space, action_space, config: ActorQCritics(
        obs_space, action_space, config.model, num_critics=2 if config.twin_q else 1, stochastic=True
    ),
    before_loss_init=add_temperature,
    # The temperature goes first, while the actor is unchanged, so that the compiler can share their forward pass.
    loss_fn={"alpha": alpha_loss, "critic": critic_loss, "actor": actor_loss},
    optimizer_fn=lambda policy, config: {
        "alpha": tfrl.Objective(policy.adam(config.alpha_lr), [policy.log_alpha]),
        "critic": tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": tfrl.Objective(policy.adam(config.actor_lr), policy.model.actor_variables),
    },
    mixins=[tfrl.TargetNetwork],
)


class SAC(tfrl.OffPolicyAlgorithm):
    """A stochastic actor that seeks reward and entropy, for bounded `Box` actions."""

    config_class = SACConfig
    policy_class = SACPolicy
    config: SACConfig
    policy: SACLike
