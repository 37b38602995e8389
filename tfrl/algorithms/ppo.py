"""Proximal policy optimisation (Schulman et al. 2017, arXiv:1707.06347)."""

from typing import Any

import tensorflow as tf

from tfrl.config import Config, option
from tfrl.data.returns import advantages, masked_mean, masked_variance, standardized
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, warn_idle
from tfrl.exploration.noise import ActionNoise
from tfrl.models.rl_module import RLModule
from tfrl.policy.acting import one_value_each
from tfrl.policy.mixins import AdaptiveKL, Mixin, ScheduledValues
from tfrl.policy.objectives import Loss
from tfrl.policy.postprocessing import fragment_values
from tfrl.policy.template import build_tf_policy
from tfrl.schedules import Schedule
from tfrl.training.algorithm import Algorithm


class PPOConfig(Config):
    """The fields of PPO."""

    num_envs: int = 8
    grad_clip: float | None = 0.5
    num_epochs: int = option(10, "Passes over each batch.", low=1)
    minibatch_size: int | None = option(64, "Rows in one update. None: the whole batch.", low=1)
    lambda_: float = option(0.95, "GAE's lambda.", low=0, high=1)
    clip_param: Schedule = option(0.2, "How far the probability ratio may leave 1.", low=0)
    vf_loss_coeff: Schedule = option(0.5, "Weight of the critic's mean squared error.", low=0)
    entropy_coeff: Schedule = option(0.0, "Weight of the entropy bonus.", low=0)
    vf_clip_param: float | None = option(None, "How far a value may move from that sampled. None: freely.", above=0)
    standardize_advantages: bool = option(True, "Give each minibatch's advantages mean 0 and variance 1.")
    kl_coeff: float = option(0.0, "The first weight of a KL penalty. 0: none.", low=0)
    kl_target: float = option(0.01, "The KL that the penalty's weight adapts to keep.", above=0)
    early_stop_kl: float | None = option(None, "End the epochs once a minibatch's approx_kl exceeds this.", above=0)

    def validate(self) -> None:
        super().validate()
        if not self.kl_coeff and self.kl_target != self.options["kl_target"].default:
            warn_idle("kl_target", "kl_coeff is 0 (to end the epochs early, set early_stop_kl)")


def add_advantages(policy: Any, fragment: SampleBatch) -> SampleBatch:
    values, next_values = fragment_values(policy, fragment)  # [T, N]
    gae = advantages(fragment, values, next_values, policy.config.gamma, policy.config.lambda_)
    return SampleBatch(fragment, vf_preds=values, advantages=gae, value_targets=gae + values)


def ppo_loss(policy: Any, model: RLModule, dist_class: Any, batch: SampleBatch) -> Loss:
    """The clipped surrogate, the critic's error and an entropy bonus. Each term is [B], or [B, T]."""
    config, scheduled = policy.config, policy.scheduled
    out = model.forward_train(batch)
    dist = dist_class.from_logits(out["action_dist_inputs"])
    targets = batch["value_targets"]
    values = one_value_each(out["vf_preds"] if "vf_preds" in out else model.compute_values(batch), targets.shape.rank)

    log_ratio = dist.logp(batch["actions"]) - batch["action_logp"]
    ratio, clip = tf.exp(log_ratio), scheduled["clip_param"]
    gains = standardized(batch["advantages"], batch) if config.standardize_advantages else batch["advantages"]
    terms = {
        "policy_loss": -tf.minimum(ratio * gains, tf.clip_by_value(ratio, 1 - clip, 1 + clip) * gains),
        "vf_loss": tf.square(values - targets),
        "entropy": dist.entropy(),
        "approx_kl": ratio - 1 - log_ratio,  # Unbiased, and never negative.
        "clip_fraction": tf.cast(tf.abs(ratio - 1) > clip, tf.float32),
    }
    if config.vf_clip_param is not None:
        moved = tf.clip_by_value(values - batch["vf_preds"], -config.vf_clip_param, config.vf_clip_param)
        terms["vf_loss"] = tf.maximum(terms["vf_loss"], tf.square(batch["vf_preds"] + moved - targets))
    if config.kl_coeff:
        terms["kl"] = dist_class.from_logits(batch["action_dist_inputs"]).kl(dist)
    stats = {name: masked_mean(term, batch) for name, term in terms.items()}

    loss = stats["policy_loss"] + scheduled["vf_loss_coeff"] * stats["vf_loss"]
    if config.entropy_coeff != 0:
        loss -= scheduled["entropy_coeff"] * stats["entropy"]
    if config.kl_coeff:
        loss += policy.kl_coeff * stats["kl"]
    spread = masked_variance(targets, batch)
    stats["vf_explained_var"] = tf.math.divide_no_nan(spread - masked_variance(targets - values, batch), spread)
    return Loss(loss, stats | {name: scheduled[name] for name in ("clip_param", "entropy_coeff")})


class EarlyStopOnKL(Mixin):
    def should_stop(self, stats: dict[str, tf.Tensor]) -> Any:
        return self.config.early_stop_kl is not None and stats["approx_kl"] > self.config.early_stop_kl


def check_model(policy: Any, *_: Any) -> None:
    if not isinstance(policy.model, RLModule):
        raise ConfigError("PPO needs values as well as actions, so its model must be a tfrl.RLModule.")
    chooser = getattr(policy.exploration, "sub_exploration", policy.exploration)
    if isinstance(chooser, ActionNoise):
        raise ConfigError(f"PPO needs each action's probability, which {type(chooser).__name__} does not give.")


PPOPolicy = build_tf_policy(
    "PPOPolicy",
    get_default_config=PPOConfig,
    postprocess_fn=add_advantages,
    loss_fn=ppo_loss,
    before_loss_init=check_model,
    optimizer_fn=lambda policy, config: policy.adam(epsilon=1e-5),
    mixins=[ScheduledValues, AdaptiveKL, EarlyStopOnKL],
)


class PPO(Algorithm):
    """Samples a fragment from every environment, and makes several passes over it in minibatches."""

    config_class = PPOConfig
    policy_class = PPOPolicy

    def training_step(self) -> None:
        result = self.env_runner_group.sample_and_learn(
            num_epochs=self.config.num_epochs, minibatch_size=self.config.minibatch_size
        )
        self.metrics.aggregate([result["learner_stats"]], key="learners")
        self.env_runner_group.sync_weights()
