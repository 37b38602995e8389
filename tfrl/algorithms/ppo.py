"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347).

With `centralized_critic` it is MAPPO (Yu et al. 2022, arXiv:2103.01955).
"""

import warnings

import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.exploration import GaussianNoise, OrnsteinUhlenbeckNoise
from tfrl.models import fragment_values, training_pass


class PPOConfig(tfrl.Config, soft_defaults=True):
    """The settings of `PPO`."""

    num_envs: int = 8
    grad_clip: float | None = 0.5
    separate_critic_clip: bool = True
    model: dict[str, object] = {"log_std_init": -0.5}
    num_epochs: int = tfrl.option(10, "Passes over each batch.", low=1)
    minibatch_size: int | None = tfrl.option(64, "Rows in one update. None: the whole batch.", low=1)
    lambda_: float = tfrl.option(0.95, "GAE's lambda.", low=0, high=1)
    clip_param: tfrl.Schedule = tfrl.option(0.2, "How far the probability ratio may leave 1.", low=0)
    vf_loss_coeff: tfrl.Schedule = tfrl.option(0.5, "Weight of the critic's mean squared error.", low=0)
    entropy_coeff: tfrl.Schedule = tfrl.option(0.0, "Weight of the entropy bonus.", low=0)
    vf_clip_param: float | None = tfrl.option(
        None, "How far a value may move from that sampled. None: freely.", above=0
    )
    standardize_advantages: bool = tfrl.option(True, "Give each minibatch's advantages mean 0 and variance 1.")
    kl_coeff: float = tfrl.option(0.0, "The first weight of a KL penalty. 0: none.", low=0)
    kl_target: float = tfrl.option(0.01, "The KL that the penalty's weight adapts to keep.", above=0)
    early_stop_kl: float | None = tfrl.option(
        None, "End the epochs once a minibatch's approx_kl exceeds this.", above=0
    )
    centralized_critic: bool | None = tfrl.option(
        None, "With several agents: the critic also sees env.state(), or else all observations."
    )

    def validate(self) -> None:
        super().validate()
        if not self.kl_coeff and self.kl_target != self.options["kl_target"].default:
            warnings.warn("kl_target has no effect: kl_coeff is 0. To end epochs, set early_stop_kl.", stacklevel=2)


class PPOLike(tfrl.ScheduledValues[PPOConfig], tfrl.AdaptiveKL[PPOConfig]):
    """The type of a policy with this config and those mixins."""


@tfrl.normalized
def add_advantages(policy: PPOLike, fragment: tfrl.SampleBatch) -> tfrl.SampleBatch:
    values, next_values = fragment_values(policy.model, fragment)  # [T, N]
    gae = losses.advantages(fragment, values, next_values, policy.config.gamma, policy.config.lambda_)
    advantages = losses.informative(gae, fragment, policy)
    return tfrl.SampleBatch(fragment, vf_preds=values, advantages=advantages, value_targets=gae + values)


@tfrl.normalized
def ppo_loss(
    policy: PPOLike, model: tfrl.RLModule, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """The clipped surrogate, the critic's error and an entropy bonus. Each term is [B], or [B, T]."""
    config, scheduled = policy.config, policy.scheduled
    out = model.forward_train(batch)
    dist = dist_class.from_logits(tf.cast(out["action_dist_inputs"], tf.float32))
    targets = batch["value_targets"]
    values = out["vf_preds"] if "vf_preds" in out else training_pass(model, model.compute_values, batch)
    values = tf.reshape(tf.cast(values, tf.float32), tf.shape(targets))

    old_logp, gains = batch["action_logp"], batch["advantages"]
    if "vtrace_weights" in batch:  # In APPO, the ratio to the runner's policy takes the place of those weights.
        old_logp, gains = batch["behaviour_logp"], gains / batch["vtrace_weights"]
    log_ratio = dist.logp(batch["actions"]) - old_logp
    ratio = tf.exp(log_ratio)
    gains = losses.standardized(gains, batch) if config.standardize_advantages else gains
    terms = {
        "policy_loss": -log_ratio * gains,  # The plain policy gradient, for a config whose clip_param may be None.
        "vf_loss": tf.square(values - targets),
        "entropy": dist.entropy(),
        "approx_kl": ratio - 1 - log_ratio,  # Unbiased, and never negative.
    }
    if "clip_param" in scheduled:
        clip = scheduled["clip_param"]
        terms["policy_loss"] = -tf.minimum(ratio * gains, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * gains)
        terms["clip_fraction"] = tf.cast(tf.abs(ratio - 1) > clip, tf.float32)
    if config.vf_clip_param is not None:
        moved = tf.clip_by_value(values - batch["vf_preds"], -config.vf_clip_param, config.vf_clip_param)
        terms["vf_loss"] = tf.maximum(terms["vf_loss"], tf.square(batch["vf_preds"] + moved - targets))
    if config.kl_coeff:
        terms["kl"] = dist_class.from_logits(batch["action_dist_inputs"]).kl(dist)
    stats = {name: losses.masked_mean(term, batch) for name, term in terms.items()}

    loss = stats["policy_loss"] + scheduled["vf_loss_coeff"] * stats["vf_loss"]
    if config.entropy_coeff != 0:
        loss -= scheduled["entropy_coeff"] * stats["entropy"]
    if config.kl_coeff:
        loss += policy.kl_coeff * stats["kl"]
    spread = losses.masked_variance(targets, batch)
    stats["vf_explained_var"] = tf.math.divide_no_nan(spread - losses.masked_variance(targets - values, batch), spread)
    return tfrl.Loss(
        loss, stats | {name: scheduled[name] for name in ("clip_param", "entropy_coeff") if name in scheduled}
    )


class EarlyStopOnKL:
    config: PPOConfig

    def should_stop(self, stats: dict[str, tf.Tensor]) -> tf.Tensor | bool:
        return self.config.early_stop_kl is not None and stats["approx_kl"] > self.config.early_stop_kl


def check_model(policy: PPOLike, *_: object) -> None:
    if not isinstance(policy.model, tfrl.RLModule):
        raise tfrl.ConfigError("PPO needs values as well as actions, so its model must be a tfrl.RLModule.")
    chooser = getattr(policy.exploration, "sub_exploration", policy.exploration)
    if isinstance(chooser, GaussianNoise | OrnsteinUhlenbeckNoise):
        raise tfrl.ConfigError(f"PPO needs each action's probability, which {type(chooser).__name__} does not give.")


PPOPolicy: type[PPOLike] = tfrl.build_tf_policy(
    "PPOPolicy",
    get_default_config=PPOConfig,
    postprocess_fn=add_advantages,
    loss_fn=ppo_loss,
    before_loss_init=check_model,
    optimizer_fn=lambda policy, config: policy.adam(epsilon=1e-5),
    mixins=[tfrl.ScheduledValues, tfrl.AdaptiveKL, EarlyStopOnKL],
)
PPOPolicy.__doc__ = """The policy of `PPO`: an actor and a critic in one `RLModule`.

It adds the columns `vf_preds`, `advantages` and `value_targets` to each fragment.
Its arguments and methods are those of `Policy`, and its settings are a `PPOConfig`.
"""


class PPO(tfrl.Algorithm):
    """Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347), for quick simulators and any action space.

    It samples `rollout_fragment_length` steps of each environment, estimates their advantages by GAE (Schulman et al.
    2016, arXiv:1506.02438), and makes `num_epochs` passes over them. A clipped loss keeps the policy near the one that
    sampled. `grad_clip` applies to the actor and the critic apart.

    If `minibatch_size` does not divide the batch, the last minibatch is smaller. For a recurrent model a minibatch is
    `minibatch_size / max_seq_len` sequences, each within one episode, so short episodes mean more updates.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `PPOConfig`, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        ppo = tfrl.PPO("CartPole-v1", seed=0).learn(10_000)
        print(ppo.evaluate())
        ```
    """

    config_class = PPOConfig
    policy_class = PPOPolicy
    config: PPOConfig
    policy: PPOLike

    def training_step(self) -> None:
        result = self.env_runner_group.sample_and_learn(
            num_epochs=self.config.num_epochs, minibatch_size=self.config.minibatch_size
        )
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        self.env_runner_group.sync_weights()
