"""DDPG (Lillicrap et al. 2016, arXiv:1509.02971) and TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

TD3 is DDPG with three switches on: twin critics, a delayed actor and a smoothed target.
"""

from typing import Any

import tensorflow as tf
from gymnasium import spaces

from tfrl.config import option
from tfrl.data import seeds
from tfrl.data.leaf_codecs import is_bounded
from tfrl.data.returns import td_targets
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import UnsupportedSpaceError, warn_idle
from tfrl.models.q_networks import ActorQCritics
from tfrl.policy.mixins import TargetNetwork
from tfrl.policy.objectives import Loss, Objective
from tfrl.policy.template import build_tf_policy
from tfrl.schedules import Schedule
from tfrl.training.off_policy import OffPolicyAlgorithm, OffPolicyConfig


class ActorQConfig(OffPolicyConfig):
    """The fields that DDPG, TD3 and SAC share."""

    actor_lr: Schedule | None = option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: Schedule | None = option(None, "The critics' learning rate. None: lr.", low=0)
    twin_q: bool = option(True, "Two critics, of which the target takes the lower.")


class DDPGConfig(ActorQConfig):
    """The fields of DDPG."""

    lr: Schedule = 1e-3
    twin_q: bool = False
    exploration_config: dict[str, Any] = {"type": "OrnsteinUhlenbeckNoise", "random_timesteps": 1000}
    policy_delay: int = option(1, "Critic updates for each update of the actor and the targets.", low=1)
    smooth_target_policy: bool = option(False, "Add clipped noise to the target's action.")
    target_noise: float = option(0.2, "Its standard deviation, where actions span [-1, 1].", low=0)
    target_noise_clip: float = option(0.5, "Its bound.", low=0)

    def validate(self) -> None:
        super().validate()
        for name in ("target_noise", "target_noise_clip"):
            if not self.smooth_target_policy and self[name] not in (0, self.options[name].default):
                warn_idle(name, "smooth_target_policy is off")


class TD3Config(DDPGConfig):
    """The fields of TD3."""

    twin_q: bool = True
    policy_delay: int = 2
    smooth_target_policy: bool = True
    exploration_config: dict[str, Any] = {"type": "GaussianNoise", "random_timesteps": 1000}


def need_bounded_box(policy: Any, obs_space: spaces.Space, action_space: spaces.Space, config: Any) -> None:
    if not isinstance(action_space, spaces.Box):
        raise UnsupportedSpaceError(f"DDPG, TD3 and SAC need Box actions, not {action_space}. Use DQN or PPO.")
    if not is_bounded(action_space).all():
        raise UnsupportedSpaceError(
            f"DDPG, TD3 and SAC need finite action bounds, and {action_space} is unbounded. "
            "Give the space bounds in a wrapper, or use PPO."
        )


def regress_critics(policy: Any, batch: SampleBatch, next_values: tf.Tensor) -> Loss:
    """The sum of each critic's weighted mean squared error, against r + discount x `next_values` [B]."""
    q_values = tf.stack(policy.model.q_values(batch["obs"], batch["actions"]))  # [critics, B]
    errors = q_values - td_targets(batch, next_values, policy.config.gamma)
    loss = tf.reduce_sum(tf.reduce_mean(batch.get("weights", 1.0) * tf.square(errors), 1))
    sizes = tf.reduce_mean(tf.abs(errors), 0)
    return Loss(loss, {"q_mean": tf.reduce_mean(q_values), "td_error_mean": tf.reduce_mean(sizes)}, sizes)


def critic_loss(policy: Any, model: ActorQCritics, dist_class: Any, batch: SampleBatch) -> Loss:
    config, target = policy.config, policy.target_model
    actions = target(batch["new_obs"])  # [B, d]
    if config.smooth_target_policy:
        noise = config.target_noise * seeds.normal(tf.shape(actions), policy.next_seed())
        noise = tf.clip_by_value(noise, -config.target_noise_clip, config.target_noise_clip)
        actions = tf.clip_by_value(actions + noise, -1.0, 1.0)
    return regress_critics(policy, batch, tf.reduce_min(target.q_values(batch["new_obs"], actions), 0))


def actor_loss(policy: Any, model: ActorQCritics, dist_class: Any, batch: SampleBatch) -> tf.Tensor:
    return -tf.reduce_mean(model.q_values(batch["obs"], model(batch["obs"], training=True))[0])


DDPGPolicy = build_tf_policy(
    "DDPGPolicy",
    get_default_config=DDPGConfig,
    validate_spaces=need_bounded_box,
    make_model=lambda policy, obs_space, action_space, config: ActorQCritics(
        obs_space, action_space, config.model, num_critics=2 if config.twin_q else 1
    ),
    loss_fn={"critic": critic_loss, "actor": actor_loss},
    optimizer_fn=lambda policy, config: {
        "critic": Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": Objective(policy.adam(config.actor_lr), policy.model.actor_variables, config.policy_delay),
    },
    mixins=[TargetNetwork],
)
TD3Policy = DDPGPolicy.with_updates("TD3Policy", get_default_config=TD3Config)


class DDPG(OffPolicyAlgorithm):
    """A deterministic actor that climbs a critic, for bounded `Box` actions."""

    config_class = DDPGConfig
    policy_class = DDPGPolicy


class TD3(OffPolicyAlgorithm):
    """DDPG with its overestimation curbed."""

    config_class = TD3Config
    policy_class = TD3Policy
