"""DDPG (Lillicrap et al. 2016, arXiv:1509.02971) and TD3 (Fujimoto et al. 2018, arXiv:1802.09477).

TD3 is DDPG with three switches on: twin critics, a delayed actor and a smoothed target.
"""

import warnings
from typing import Any

import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import ActorQCritics, history, need_bounded_box, training_pass

# Here tanh is 0.995. An actor that a new critic pushes far beyond gets no gradient, and never comes back.
FLAT_FROM = 3.0


class DDPGConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The settings of `DDPG`."""

    lr: tfrl.Schedule = 5e-4
    tau: float = 0.02
    model: dict[str, object] = {"fcnet_hiddens": [128, 128]}
    train_batch_size: int = 128
    actor_lr: tfrl.Schedule | None = tfrl.option(None, "The actor's learning rate. None: lr.", low=0)
    critic_lr: tfrl.Schedule | None = tfrl.option(None, "The critics' learning rate. None: lr.", low=0)
    twin_q: bool = tfrl.option(False, "Two critics, of which the target takes the lower.")
    exploration_config: dict[str, Any] = {"type": "OrnsteinUhlenbeckNoise", "random_timesteps": 1000}
    policy_delay: int = tfrl.option(1, "Critic updates for each update of the actor and the targets.", low=1)
    smooth_target_policy: bool = tfrl.option(False, "Add clipped noise to the target's action.")
    target_noise: float = tfrl.option(0.1, "The target noise's deviation, where actions span [-1, 1].", low=0)
    target_noise_clip: float = tfrl.option(0.5, "The bound of the target's noise.", low=0)
    saturation_penalty: float = tfrl.option(1.0, "Weight of what keeps the actor's tanh off its flat ends.", low=0)

    def validate(self) -> None:
        super().validate()
        for name in ("target_noise", "target_noise_clip"):
            if not self.smooth_target_policy and self[name] not in (0, self.options[name].default):
                warnings.warn(f"{name} has no effect: smooth_target_policy is off.", stacklevel=2)


class TD3Config(DDPGConfig, soft_defaults=True):
    """The settings of `TD3`: those of `DDPG`, with other defaults."""

    twin_q: bool = True
    policy_delay: int = 2
    smooth_target_policy: bool = True
    exploration_config: dict[str, Any] = {"type": "GaussianNoise", "stddev": 0.3, "random_timesteps": 1000}


DDPGLike = tfrl.TargetNetwork[DDPGConfig]  # The type of a policy with this config and that mixin.


@tfrl.normalized
def critic_loss(
    policy: DDPGLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    config, target = policy.config, policy.target_model
    new_obs = history(batch, "new_obs", target=True)
    actions = tf.cast(target(new_obs), tf.float32)  # [B, d], or for sequences [B, T, d]
    if config.smooth_target_policy:
        noise = config.target_noise * tf.random.stateless_normal(tf.shape(actions), policy.next_seed(), alg="philox")
        noise = tf.clip_by_value(noise, -config.target_noise_clip, config.target_noise_clip)
        actions = tf.clip_by_value(actions + noise, -1.0, 1.0)
    targets = losses.td_targets(batch, tf.reduce_min(target.q_values(new_obs, actions), 0), config.gamma)
    q_values = training_pass(model, model.q_values, history(batch, "obs"), batch["actions"])
    return tfrl.Loss(*losses.critic_errors(q_values, targets, batch))


@tfrl.normalized
def actor_loss(
    policy: DDPGLike, model: ActorQCritics, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tf.Tensor:
    obs = history(batch, "obs")
    actions = tf.cast(model(obs, training=True), tf.float32)
    terms = -tf.cast(model.q_values(obs, actions)[0], tf.float32)
    if weight := policy.config.get("saturation_penalty"):
        excess = tf.nn.relu(tf.atanh(tf.minimum(tf.abs(actions), 1 - 1e-7)) - FLAT_FROM)
        terms += weight * tf.reduce_sum(tf.square(excess), -1)
    return losses.masked_mean(terms, batch)


DDPGPolicy = tfrl.build_tf_policy(
    "DDPGPolicy",
    get_default_config=DDPGConfig,
    validate_spaces=need_bounded_box,
    make_model=lambda policy, obs_space, action_space, config: ActorQCritics(
        obs_space, action_space, config.model, num_critics=2 if config.twin_q else 1
    ),
    loss_fn={"critic": critic_loss, "actor": actor_loss},
    optimizer_fn=lambda policy, config: {
        "critic": tfrl.Objective(policy.adam(config.critic_lr), policy.model.critic_variables),
        "actor": tfrl.Objective(policy.adam(config.actor_lr), policy.model.actor_variables, config.policy_delay),
    },
    mixins=[tfrl.TargetNetwork],
)
DDPGPolicy.__doc__ = """The policy of `DDPG`.

It has a deterministic actor and one or two critics, with the losses "critic" and "actor".
Its arguments and methods are those of `Policy`, and its settings are a `DDPGConfig`.
"""
TD3Policy = DDPGPolicy.with_updates("TD3Policy", get_default_config=TD3Config)
TD3Policy.__doc__ = "The policy of `TD3`, which is `DDPGPolicy` with a `TD3Config`."


class DDPG(tfrl.OffPolicyAlgorithm):
    """Deep deterministic policy gradient (Lillicrap et al. 2016, arXiv:1509.02971), for bounded `Box` actions.

    A critic learns the value of an action from replay, and a deterministic actor climbs it. `saturation_penalty` keeps
    the actor where its tanh still has a slope. `TD3` is the same code, with guards against overrated actions.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `DDPGConfig`, or a dict of its settings.
        observation_space: With `action_space`, takes the place of `env`, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        ddpg = tfrl.DDPG("Pendulum-v1", seed=0).learn(10_000)
        print(ddpg.evaluate())
        ```
    """

    config_class = DDPGConfig
    policy_class = DDPGPolicy
    config: DDPGConfig
    policy: DDPGLike


class TD3(tfrl.OffPolicyAlgorithm):
    """Twin delayed DDPG (Fujimoto et al. 2018, arXiv:1802.09477), for bounded `Box` actions.

    It is `DDPG` with three switches on, which keep the critic from overrating actions: `twin_q`, `policy_delay` and
    `smooth_target_policy`. It explores with Gaussian noise.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `TD3Config`, or a dict of its settings.
        observation_space: With `action_space`, takes the place of `env`, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        td3 = tfrl.TD3("Pendulum-v1", seed=0).learn(10_000)
        print(td3.evaluate())
        ```
    """

    config_class = TD3Config
    policy_class = TD3Policy
    config: TD3Config
    policy: DDPGLike
