"""Deep Q-learning (Mnih et al. 2015), with double Q (van Hasselt et al. 2016, arXiv:1509.06461)."""

from typing import Any

import keras
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tfrl import losses
from tfrl.models import QNetwork


class DQNConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The fields of DQN."""

    lr: tfrl.Schedule = 5e-4
    grad_clip: float | None = 10.0
    rollout_fragment_length: int = 4
    replay_capacity: int = 100_000
    train_batch_size: int = 64
    training_intensity: float | None = 16.0
    tau: float = 1.0
    target_network_update_freq: int = 500
    exploration_config: dict[str, Any] = {"type": "EpsilonGreedy"}
    double_q: bool = tfrl.option(True, "The online network picks the next action, and the target network values it.")
    dueling: bool = tfrl.option(True, "Model a state's value and the actions' advantages apart.")
    huber_threshold: float | None = tfrl.option(1.0, "The loss is linear beyond this error. None: squared.", above=0)


class DQNLike(tfrl.TargetNetwork[DQNConfig], tfrl.Scores[DQNConfig]):
    """The type of a policy with this config and those mixins."""


def need_discrete(policy: DQNLike, obs_space: spaces.Space, action_space: spaces.Space, config: DQNConfig) -> None:
    if not isinstance(action_space, spaces.Discrete):
        advice = "Use PPO, or SAC or TD3 if it has bounds." if isinstance(action_space, spaces.Box) else "Use PPO."
        if isinstance(action_space, spaces.MultiDiscrete):
            advice = "Wrap the environment in tfrl.envs.MultiDiscreteToDiscreteActionWrapper, or use PPO."
        raise tfrl.UnsupportedSpaceError(f"DQN needs a Discrete action space, not {action_space}. {advice}")


def dqn_loss(
    policy: DQNLike, model: keras.Model, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """The Huber loss between Q(s, a) and r + discount x Q_target(s', best allowed a'). Rows are [B]."""
    config = policy.config
    next_q = policy.target_model(batch["new_obs"])  # [B, K]
    chooser = model(batch["new_obs"]) if config.double_q else next_q
    best = policy.distribution(tf.stop_gradient(chooser), batch.get("new_action_mask")).mode()
    # The training pass comes last, since a plain Keras model keeps only that one's `add_loss`.
    q_taken = value_of(model(batch["obs"], training=True), batch["actions"])
    errors = q_taken - losses.td_targets(batch, value_of(next_q, best), config.gamma)
    loss = tf.reduce_mean(batch.get("weights", 1.0) * losses.huber(errors, config.huber_threshold))
    stats = {"q_mean": tf.reduce_mean(q_taken), "td_error_mean": tf.reduce_mean(tf.abs(errors))}
    return tfrl.Loss(loss, stats, errors)


def value_of(q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """[B, K] and [B] -> [B]."""
    return tf.reduce_sum(tf.cast(q_values, tf.float32) * tf.one_hot(actions, q_values.shape[-1]), -1)


DQNPolicy = tfrl.build_tf_policy(
    "DQNPolicy",
    get_default_config=DQNConfig,
    validate_spaces=need_discrete,
    make_model=lambda policy, obs_space, action_space, config: QNetwork(
        obs_space, action_space, config.model, dueling=config.dueling
    ),
    loss_fn=dqn_loss,
    mixins=[tfrl.TargetNetwork, tfrl.Scores],
)


class DQN(tfrl.OffPolicyAlgorithm):
    """Q-learning from replay, for `Discrete` actions."""

    config_class = DQNConfig
    policy_class = DQNPolicy
    config: DQNConfig
    policy: DQNLike
