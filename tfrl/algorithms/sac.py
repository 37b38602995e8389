"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv:1812.05905)."""

import math
from typing import Any, Literal

import keras
import tensorflow as tf

from tfrl.algorithms.ddpg import ActorQConfig, need_bounded_box, regress_critics
from tfrl.config import option
from tfrl.data.sample_batch import SampleBatch
from tfrl.models.q_networks import ActorQCritics
from tfrl.policy.mixins import TargetNetwork
from tfrl.policy.objectives import Loss, Objective
from tfrl.policy.template import build_tf_policy
from tfrl.schedules import Schedule
from tfrl.training.off_policy import OffPolicyAlgorithm


class SACConfig(ActorQConfig):
    """The fields of SAC."""

    exploration_config: dict[str, Any] = {"type": "StochasticSampling", "random_timesteps": 1000}
    initial_alpha: float = option(1.0, "The first temperature.", above=0)
    alpha_lr: Schedule | None = option(None, "The temperature's learning rate. None: lr. 0: fixed.", low=0)
    target_entropy: Literal["auto"] | float = option(
        "auto", "The entropy that the temperature keeps. auto: minus the number of action elements."
    )


def add_temperature(policy: Any, obs_space: Any, action_space: Any, config: SACConfig) -> None:
    policy.log_alpha = keras.Variable(math.log(config.initial_alpha), dtype="float32")
    policy.add_variable("log_alpha", policy.log_alpha, "learner")
    is_auto = config.target_entropy == "auto"
    policy.target_entropy = -math.prod(action_space.shape) if is_auto else config.target_entropy


def critic_loss(policy: Any, model: ActorQCritics, dist_class: Any, batch: SampleBatch) -> Loss:
    actions, logp = dist_class.from_logits(model(batch["new_obs"])).sample_and_logp()  # [B, d], [B]
    next_q = tf.reduce_min(policy.target_model.q_values(batch["new_obs"], actions), 0)
    return regress_critics(policy, batch, next_q - tf.exp(policy.log_alpha) * logp)


def actor_loss(policy: Any, model: ActorQCritics, dist_class: Any, batch: SampleBatch) -> Loss:
    actions, logp = dist_class.from_logits(model(batch["obs"], training=True)).sample_and_logp()
    q_values = tf.reduce_min(model.q_values(batch["obs"], actions), 0)
    loss = tf.reduce_mean(tf.exp(policy.log_alpha) * logp - q_values)
    return Loss(loss, {"entropy": -tf.reduce_mean(logp)})


def alpha_loss(policy: Any, model: ActorQCritics, dist_class: Any, batch: SampleBatch) -> Loss:
    """Raises the temperature while the entropy is below its target, and lowers it while above."""
    entropy = tf.stop_gradient(tf.reduce_mean(dist_class.from_logits(model(batch["obs"])).entropy()))
    return Loss(policy.log_alpha * (entropy - policy.target_entropy), {"alpha": tf.exp(policy.log_alpha)})


SACPolicy = build_tf_policy(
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
        "alpha": Objective(policy.adam(config.alpha_lr), [policy.log_alpha]),
        "critic": Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": Objective(policy.adam(config.actor_lr), policy.model.actor_variables),
    },
    mixins=[TargetNetwork],
)


class SAC(OffPolicyAlgorithm):
    """A stochastic actor that seeks reward and entropy, for bounded `Box` actions."""

    config_class = SACConfig
    policy_class = SACPolicy
