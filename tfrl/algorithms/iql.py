"""Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169).

Values are learned from logged actions alone. The actor imitates those, and the better ones the more.
"""

from typing import Any, Literal

import tensorflow as tf
from gymnasium import Space

import tfrl
from tfrl import losses
from tfrl.models import ActorQCritics, need_bounded_box, training_pass


class IQLConfig(tfrl.OfflineConfig, soft_defaults=True):
    """The settings of `IQL`."""

    lr: tfrl.Schedule = 1e-3
    exploration_config: dict[str, Any] = {"type": "GaussianNoise"}
    actor_lr: tfrl.Schedule | None = tfrl.option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: tfrl.Schedule | None = tfrl.option(None, "The critics' learning rate. None: lr.", low=0)
    tau: float = tfrl.option(0.01, "Share of the way that the target network moves.", above=0, high=1)
    target_network_update_freq: int = tfrl.option(0, "Updates between target moves. 0: each update.", low=0)
    expectile: float = tfrl.option(0.7, "0.5 values the logged policy; nearer 1, its best actions.", above=0, high=1)
    advantage_coeff: float = tfrl.option(3.0, "An action weighs exp(this x its advantage). 0: cloning.", low=0)
    standardize_advantages: bool = tfrl.option(True, "Give each batch's advantages mean 0 and deviation 1.")
    advantage_baseline: Literal["actor", "value"] = tfrl.option(
        "actor", "What a logged action is compared with: Q of the actor's action, or the paper's V."
    )
    max_weight: float = tfrl.option(100.0, "The most that an action weighs.", low=1)
    critic_layer_norm: bool = tfrl.option(False, "Normalise the critics' hidden layers, which bounds their values.")
    critic_shrinkage: float = tfrl.option(0.01, "The critics' weight decay, relative to their targets' noise.", low=0)


IQLLike = tfrl.TargetNetwork[IQLConfig]  # The type of a policy with this config and that mixin.


def make_model(policy: IQLLike, obs_space: Space, action_space: Space, config: IQLConfig) -> ActorQCritics:
    return ActorQCritics(obs_space, action_space, config.model, layer_norm=config.critic_layer_norm, state_values=True)


def target_q(policy: IQLLike, batch: tfrl.SampleBatch, actions: tf.Tensor) -> tf.Tensor:
    """The lower of the target critics' values [B] of `actions` [B, d]. It passes no gradient."""
    q_values = policy.target_model.q_values(batch["obs"], tf.stop_gradient(actions))
    return tf.stop_gradient(tf.reduce_min(tf.cast(q_values, tf.float32), 0))


@tfrl.normalized
def actor_loss(
    policy: IQLLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """Advantage-weighted regression, with the squared error that a Gaussian of fixed spread gives."""
    config = policy.config
    actions = tf.cast(model(batch["obs"], training=True), tf.float32)  # [B, d]
    # V and Q are two networks, and may differ by more than an action changes. Q's error in a state cancels against
    # itself (Nair et al. 2020, arXiv:2006.09359). A baseline only weighs states, so it may rest on an unlogged action.
    is_actor = config.advantage_baseline == "actor"
    baseline = target_q(policy, batch, actions) if is_actor else model.state_values(batch["obs"])
    gains = target_q(policy, batch, batch["actions"]) - baseline  # [B]
    if config.standardize_advantages:  # Then no scale of rewards, nor of actions' effects, needs another coefficient.
        gains = losses.standardized(gains, batch)
    weights = tf.stop_gradient(tf.minimum(tf.exp(config.advantage_coeff * gains), config.max_weight))
    errors = tf.reduce_sum(tf.square(actions - batch["actions"]), -1)
    stats = {"action_error": tf.reduce_mean(errors), "weight_mean": tf.reduce_mean(weights)}
    return tfrl.Loss(tf.reduce_mean(weights * errors), stats)


@tfrl.normalized
def value_loss(
    policy: IQLLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    values = training_pass(model, model.state_values, batch["obs"])
    errors = target_q(policy, batch, batch["actions"]) - values
    level = policy.config.expectile  # Newey and Powell 1987.
    loss = tf.reduce_mean(tf.where(errors > 0, level, 1 - level) * tf.square(errors))
    return tfrl.Loss(loss, {"v_mean": tf.reduce_mean(values)})


@tfrl.normalized
def critic_loss(
    policy: IQLLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    targets = losses.td_targets(batch, model.state_values(batch["new_obs"]), policy.config.gamma)
    q_values = training_pass(model, model.q_values, batch["obs"], batch["actions"])
    loss, stats, errors = losses.critic_errors(q_values, targets, batch)
    # Luck may move a return far more than an action does, and a critic that fitted the luck would rank actions by it.
    if strength := policy.config.critic_shrinkage:
        loss += strength * losses.shrinkage(model.critic_variables, q_values, targets, batch)
    return tfrl.Loss(loss, stats, errors)


IQLPolicy = tfrl.build_tf_policy(
    "IQLPolicy",
    get_default_config=IQLConfig,
    validate_spaces=need_bounded_box,
    make_model=make_model,
    # The actor goes first, while the values are unchanged, so that the compiler can share their forward passes.
    loss_fn={"actor": actor_loss, "value": value_loss, "critic": critic_loss},
    optimizer_fn=lambda policy, config: {
        "actor": tfrl.Objective(policy.adam(config.actor_lr), policy.model.actor_variables),
        "value": tfrl.Objective(policy.adam(config.critic_lr), policy.model.value_variables),
        "critic": tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
    },
    mixins=[tfrl.TargetNetwork],
)
IQLPolicy.__doc__ = """The policy of `IQL`: an actor, its critics, and a network of state values.

Its arguments and methods are those of `Policy`, and its settings are an `IQLConfig`.
"""


class IQL(tfrl.OfflineAlgorithm):
    """Implicit Q-learning (Kostrikov, Nair and Levine 2021, arXiv:2110.06169), for bounded `Box` actions.

    It imitates the logged actions, and the better ones the more, so the variety in a log bounds its gain. Its actor is
    deterministic. Its arguments are those of `OfflineAlgorithm`.

    The defaults depart from the paper's, so that one set suits any scale of rewards, and short runs:

    - Targets follow quickly. For the paper's, set `tau=0.005`.
    - Rewards are centred and scaled, unless `normalize_rewards=False`.
    - The critics' weights decay in step with the noise in their targets, so that they do not rank actions by luck,
      unless `critic_shrinkage=0`.
    - Actions are weighed by standardised advantages over the actor's own action. For the paper's weights, set
      `standardize_advantages=False, advantage_baseline="value"`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "Pendulum-v1", steps=10_000, seed=0)
        tfrl.IQL(data=data).learn(5_000).export("saved_model")
        ```
    """

    config_class = IQLConfig
    policy_class = IQLPolicy
    config: IQLConfig
    policy: IQLLike
