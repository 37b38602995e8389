"""Deep Q-learning (Mnih et al. 2015), with double Q (van Hasselt et al. 2016, arXiv:1509.06461)."""

from typing import Any

import tensorflow as tf
from gymnasium import spaces

from tfrl.config import option
from tfrl.data.returns import td_targets
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import UnsupportedSpaceError
from tfrl.models.q_networks import QNetwork
from tfrl.policy.mixins import Scores, TargetNetwork
from tfrl.policy.objectives import Loss
from tfrl.policy.template import build_tf_policy
from tfrl.schedules import Schedule
from tfrl.training.off_policy import OffPolicyAlgorithm, OffPolicyConfig


class DQNConfig(OffPolicyConfig):
    """The fields of DQN."""

    lr: Schedule = 5e-4
    grad_clip: float | None = 10.0
    rollout_fragment_length: int = 4
    replay_capacity: int = 100_000
    train_batch_size: int = 64
    training_intensity: float | None = 16.0
    tau: float = 1.0
    target_network_update_freq: int = 500
    exploration_config: dict[str, Any] = {"type": "EpsilonGreedy"}
    double_q: bool = option(True, "The online network picks the next action, and the target network values it.")
    dueling: bool = option(True, "Model a state's value and the actions' advantages apart.")
    huber_threshold: float | None = option(1.0, "The loss is linear beyond this error. None: squared.", above=0)


def need_discrete(policy: Any, obs_space: spaces.Space, action_space: spaces.Space, config: Any) -> None:
    if not isinstance(action_space, spaces.Discrete):
        advice = "Use SAC, TD3 or PPO."
        if isinstance(action_space, spaces.MultiDiscrete):
            advice = "Wrap the environment in tfrl.envs.MultiDiscreteToDiscreteActionWrapper, or use PPO."
        raise UnsupportedSpaceError(f"DQN needs a Discrete action space, not {action_space}. {advice}")


def dqn_loss(policy: Any, model: Any, dist_class: Any, batch: SampleBatch) -> Loss:
    """The Huber loss between Q(s, a) and r + discount x Q_target(s', best allowed a'). Rows are [B]."""
    config = policy.config
    q_taken = value_of(model(batch["obs"], training=True), batch["actions"])
    next_q = policy.target_model(batch["new_obs"])  # [B, K]
    chooser = model(batch["new_obs"]) if config.double_q else next_q
    best = policy.distribution(tf.stop_gradient(chooser), batch.get("new_action_mask")).mode()
    errors = q_taken - td_targets(batch, value_of(next_q, best), config.gamma)
    size = tf.abs(errors)
    inner = size if config.huber_threshold is None else tf.minimum(size, config.huber_threshold)
    losses = inner * (size - 0.5 * inner)
    stats = {"q_mean": tf.reduce_mean(q_taken), "td_error_mean": tf.reduce_mean(size)}
    return Loss(tf.reduce_mean(batch.get("weights", 1.0) * losses), stats, errors)


def value_of(q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
    """[B, K] and [B] -> [B]."""
    return tf.reduce_sum(q_values * tf.one_hot(actions, q_values.shape[-1]), -1)


DQNPolicy = build_tf_policy(
    "DQNPolicy",
    get_default_config=DQNConfig,
    validate_spaces=need_discrete,
    make_model=lambda policy, obs_space, action_space, config: QNetwork(
        obs_space, action_space, config.model, dueling=config.dueling
    ),
    loss_fn=dqn_loss,
    mixins=[TargetNetwork, Scores],
)


class DQN(OffPolicyAlgorithm):
    """Q-learning from replay, for `Discrete` actions."""

    config_class = DQNConfig
    policy_class = DQNPolicy
