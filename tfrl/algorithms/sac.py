"""Soft actor-critic with a tuned temperature (Haarnoja et al. 2018, arXiv:1812.05905).

For `Discrete` actions, means over all of them take the place of draws (Christodoulou 2019, arXiv:1910.07207).
"""

import math
from typing import Any, Literal

import keras
import tensorflow as tf
from gymnasium.spaces import Discrete, Space

import tfrl
from tfrl import losses
from tfrl.models import ActorQCritics, history, need_bounded_box, training_pass

ENTROPY_SHARE = 0.4  # Of the largest possible. The paper's 0.98 leaves a policy all but uniform.


class SACConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The settings of `SAC`."""

    lr: tfrl.Schedule = 7e-4
    model: dict[str, object] = {"fcnet_hiddens": [128, 128]}
    train_batch_size: int = 128
    exploration_config: dict[str, Any] = {"type": "StochasticSampling", "random_timesteps": 1000}
    actor_lr: tfrl.Schedule | None = tfrl.option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: tfrl.Schedule | None = tfrl.option(None, "The critics' learning rate. None: lr.", low=0)
    twin_q: bool = tfrl.option(True, "Two critics, of which the target takes the lower.")
    initial_alpha: Literal["auto"] | float = tfrl.option(
        "auto", "The first temperature. auto: 0.01 for normalised rewards, and 1 for raw ones.", above=0
    )
    alpha_lr: tfrl.Schedule | None = tfrl.option(None, "The temperature's learning rate. None: lr. 0: fixed.", low=0)
    target_entropy: Literal["auto"] | float = tfrl.option(
        "auto",
        "The entropy that the temperature keeps. auto: minus the size of a Box, or 0.4 log of the actions allowed.",
    )


class SACLike(tfrl.TargetNetwork[SACConfig]):
    """The type of a policy with this config, that mixin and a temperature."""

    log_alpha: keras.Variable
    target_entropy: float


def check_actions(policy: SACLike, obs_space: Space, action_space: Space, config: SACConfig) -> None:
    if not isinstance(action_space, Discrete):
        need_bounded_box(policy, obs_space, action_space, config)
    elif config.target_entropy != "auto" and not 0 <= config.target_entropy <= math.log(action_space.n):
        most = math.log(action_space.n)
        raise tfrl.ConfigError(f"target_entropy must be from 0 to {most:.3f}, as the entropy of {action_space} is.")


def add_temperature(policy: SACLike, obs_space: Space, action_space: Space, config: SACConfig) -> None:
    # Normalised returns have a spread near 1, so a single step's reward is far smaller.
    usual = 1.0 if policy.codec.reward_normalizer is None else 0.01
    first = usual if config.initial_alpha == "auto" else config.initial_alpha
    policy.log_alpha = keras.Variable(math.log(first), dtype="float32")
    policy.add_variable("log_alpha", policy.log_alpha, "learner")
    size = math.prod(action_space.shape or ())
    auto = ENTROPY_SHARE * math.log(action_space.n) if isinstance(action_space, Discrete) else -size
    policy.target_entropy = auto if config.target_entropy == "auto" else config.target_entropy


def float32(outputs: tf.Tensor | list[tf.Tensor]) -> tf.Tensor:
    """A model may compute in any precision."""
    return tf.cast(outputs, tf.float32)


def value_and_logp(
    policy: SACLike, dist: tfrl.ActionDistribution, critics: ActorQCritics, obs: object
) -> tuple[tf.Tensor, tf.Tensor]:
    """The lower critic's value and the log-probability, [B] each: of one draw, or their means over discrete actions."""
    if isinstance(policy.action_space, Discrete):
        q_values = tf.reduce_min(float32(critics.q_values(obs, None)), 0)  # [B, K]
        logits = dist.inputs if dist.mask is None else tf.where(dist.mask, dist.inputs, -1e9)
        return tf.reduce_sum(tf.nn.softmax(logits) * q_values, -1), -dist.entropy()
    actions, logp = dist.sample_and_logp()  # [B, d], [B]
    return tf.reduce_min(float32(critics.q_values(obs, actions)), 0), logp


@tfrl.normalized
def critic_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    dist = policy.distribution(float32(model(history(batch, "new_obs"))), batch.get("new_action_mask"))
    next_q, logp = value_and_logp(policy, dist, policy.target_model, history(batch, "new_obs", target=True))
    targets = losses.td_targets(batch, next_q - tf.exp(policy.log_alpha) * logp, policy.config.gamma)
    q_values = training_pass(model, model.q_values, history(batch, "obs"), batch["actions"])
    return tfrl.Loss(*losses.critic_errors(q_values, targets, batch))


@tfrl.normalized
def actor_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    obs = history(batch, "obs")
    q_values, logp = value_and_logp(policy, dist_class.from_logits(float32(model(obs, training=True))), model, obs)
    loss = losses.masked_mean(tf.exp(policy.log_alpha) * logp - q_values, batch)
    return tfrl.Loss(loss, {"entropy": -losses.masked_mean(logp, batch)})


@tfrl.normalized
def alpha_loss(
    policy: SACLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """Raises the temperature while the entropy is below its target, and lowers it while above."""
    entropy, target = dist_class.from_logits(float32(model(history(batch, "obs")))).entropy(), policy.target_entropy
    if "action_mask" in batch:  # Fewer actions allow less entropy.
        most = tf.math.log(tf.reduce_sum(float32(batch["action_mask"]), -1))
        is_auto = policy.config.target_entropy == "auto"
        target = losses.masked_mean(ENTROPY_SHARE * most if is_auto else tf.minimum(most, target), batch)
    excess = tf.stop_gradient(losses.masked_mean(entropy, batch)) - target
    return tfrl.Loss(policy.log_alpha * excess, {"alpha": tf.exp(policy.log_alpha)})


SACPolicy = tfrl.build_tf_policy(
    "SACPolicy",
    get_default_config=SACConfig,
    validate_spaces=check_actions,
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
SACPolicy.__doc__ = """The policy of `SAC`: a stochastic actor, critics, and a temperature in `log_alpha`.

Its losses are "alpha", "critic" and "actor".
Its arguments and methods are those of `Policy`, and its settings are a `SACConfig`.
"""


class SAC(tfrl.OffPolicyAlgorithm):
    """Soft actor-critic (Haarnoja et al. 2018, arXiv:1812.05905), for bounded `Box` or `Discrete` actions.

    It learns from replay, and seeks both reward and entropy, which keeps it exploring. The entropy's weight, called the
    temperature or alpha, is tuned toward `target_entropy`. On `Discrete` actions it takes means over the allowed ones,
    not draws (Christodoulou 2019), and the default target is 0.4 of the largest entropy that a row's mask allows.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `SACConfig`, or a dict of its settings.
        observation_space: With `action_space`, takes the place of `env`, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        sac = tfrl.SAC("Pendulum-v1", seed=0).learn(10_000)
        print(sac.evaluate())
        ```
    """

    config_class = SACConfig
    policy_class = SACPolicy
    config: SACConfig
    policy: SACLike
