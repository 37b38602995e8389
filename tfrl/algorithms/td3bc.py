"""TD3 with a cloning term (Fujimoto and Gu 2021, arXiv:2106.06860).

ReBRAC's additions (Tarasov et al. 2023, arXiv:2305.09836) are settings: `critic_layer_norm` and `critic_bc_coeff`.
"""

from typing import Any

import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import ActorQCritics, need_bounded_box, training_pass


class TD3BCConfig(tfrl.OfflineConfig, soft_defaults=True):
    """The settings of `TD3BC`."""

    lr: tfrl.Schedule = 1e-3
    n_step: int = 3
    exploration_config: dict[str, Any] = {"type": "GaussianNoise"}
    actor_lr: tfrl.Schedule | None = tfrl.option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: tfrl.Schedule | None = tfrl.option(None, "The critics' learning rate. None: lr.", low=0)
    tau: float = tfrl.option(0.04, "Share of the way that the target network moves.", above=0, high=1)
    target_network_update_freq: int = tfrl.option(0, "Updates between target moves. 0: each update.", low=0)
    policy_delay: int = tfrl.option(2, "Critic updates for each update of the actor and the targets.", low=1)
    target_noise: float = tfrl.option(0.2, "Noise on the target's action, where actions span [-1, 1].", low=0)
    target_noise_clip: float = tfrl.option(0.5, "The bound of the target's noise.", low=0)
    reach: float = tfrl.option(
        0.6, "The most of the actor's distance from the logged actions that the critic may cause.", low=0, high=0.99
    )
    alpha: float | None = tfrl.option(None, "In place of reach, the paper's weight on Q / mean(abs(Q)): 2.5.", low=0)
    critic_layer_norm: bool = tfrl.option(False, "Normalise the critics' hidden layers, which bounds their values.")
    critic_bc_coeff: float = tfrl.option(0.0, "The target loses this x its action's squared error to the next.", low=0)

    def validate(self) -> None:
        super().validate()
        if self.alpha is not None and self.reach != self.options["reach"].default:
            raise tfrl.ConfigError("alpha and reach both weigh the critic against cloning. Set one.")


TD3BCLike = tfrl.TargetNetwork[TD3BCConfig]  # The type of a policy with this config and that mixin.


def critic_loss(
    policy: TD3BCLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    config, target = policy.config, policy.target_model
    actions = tf.cast(target(batch["new_obs"]), tf.float32)  # [B, d]
    noise = config.target_noise * tf.random.stateless_normal(tf.shape(actions), policy.next_seed(), alg="philox")
    noise = tf.clip_by_value(noise, -config.target_noise_clip, config.target_noise_clip)
    actions = tf.clip_by_value(actions + noise, -1.0, 1.0)
    next_q = tf.reduce_min(tf.cast(target.q_values(batch["new_obs"], actions), tf.float32), 0)
    if config.critic_bc_coeff:
        distances = tf.reduce_sum(tf.square(actions - batch["new_actions"]), -1)
        next_q -= config.critic_bc_coeff * tf.where(batch["has_new_action"], distances, 0.0)
    targets = losses.td_targets(batch, next_q, config.gamma)
    q_values = training_pass(model, model.q_values, batch["obs"], batch["actions"])
    return tfrl.Loss(*losses.critic_errors(q_values, targets, batch))


def actor_loss(
    policy: TD3BCLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """The squared error to the logged actions, less a weight x Q."""
    actions = tf.cast(model(batch["obs"], training=True), tf.float32)  # [B, d]
    error, chosen = losses.masked_mean(tf.square(actions - batch["actions"]), batch), tf.stop_gradient(actions)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(chosen)
        q_values = tf.cast(model.q_values(batch["obs"], chosen)[0], tf.float32)  # [B]
    slopes = tf.stop_gradient(tape.gradient(q_values, chosen))  # [B, d]
    if policy.config.alpha is not None:
        weight = policy.config.alpha / (losses.masked_mean(tf.abs(q_values), batch) + 1e-8)
    else:
        # The loss is least where an action has moved by weight x slope x d / 2. This makes that a share of the error,
        # whatever the size of Q. The share shrinks as the actor explains more of the logged actions, since cloning
        # then has more to lose: it goes far on random play, and hardly at all on an expert's logs.
        variance = tf.reduce_mean(
            [losses.masked_variance(each, batch) for each in tf.unstack(batch["actions"], axis=1)]
        )
        share = policy.config.reach * tf.square(tf.minimum(error / (variance + 1e-12), 1.0))
        steepness = tf.sqrt(losses.masked_mean(tf.square(slopes), batch)) * actions.shape[-1] / 2
        weight = share * tf.sqrt(error) / (steepness + 1e-12)
    # Q in value and in gradient, with no second pass back through the critic.
    gains = tf.stop_gradient(q_values) + tf.reduce_sum(slopes * (actions - chosen), -1)
    return tfrl.Loss(error - tf.stop_gradient(weight) * tf.reduce_mean(gains), {"action_error": error})


TD3BCPolicy = tfrl.build_tf_policy(
    "TD3BCPolicy",
    get_default_config=TD3BCConfig,
    validate_spaces=need_bounded_box,
    make_model=lambda policy, obs_space, action_space, config: ActorQCritics(
        obs_space, action_space, config.model, layer_norm=config.critic_layer_norm
    ),
    loss_fn={"critic": critic_loss, "actor": actor_loss},
    optimizer_fn=lambda policy, config: {
        "critic": tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": tfrl.Objective(policy.adam(config.actor_lr), policy.model.actor_variables, config.policy_delay),
    },
    mixins=[tfrl.TargetNetwork],
)
TD3BCPolicy.__doc__ = """The policy of `TD3BC`: a deterministic actor and its critics.

Its arguments and methods are those of `Policy`, and its settings are a `TD3BCConfig`.
"""


class TD3BC(tfrl.OfflineAlgorithm):
    """TD3 with a cloning term (Fujimoto and Gu 2021, arXiv:2106.06860), for bounded `Box` actions.

    Its actor seeks what a critic values most while it stays near the data, which suits logs that cover many actions.
    `critic_layer_norm` and `critic_bc_coeff` are ReBRAC's additions (Tarasov et al. 2023, arXiv:2305.09836). Its
    arguments are those of `OfflineAlgorithm`.

    The defaults depart from the paper's, so that one set suits any scale of rewards, and short runs:

    - Rewards are scaled. Targets sum three of them and follow quickly. For the paper's, set `n_step=1, tau=0.005`.
    - The weight on Q adapts, so that the critic causes at most the share `reach` of the actor's distance from the
      logged actions. The better cloning explains those, the smaller the share, and `reach=0` is plain cloning. For
      the paper's weight, set `alpha=2.5`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "Pendulum-v1", steps=10_000, seed=0)
        tfrl.TD3BC(data=data).learn(5_000).export("saved_model")
        ```
    """

    config_class = TD3BCConfig
    policy_class = TD3BCPolicy
    config: TD3BCConfig
    policy: TD3BCLike
