"""Asynchronous PPO, and IMPALA (Espeholt et al. 2018, arXiv:1802.01561).

Runners act on weights that are a few batches old. V-trace judges their steps as the learner's present policy would, and
PPO's clip keeps the updates near the policy that acted.
"""

import warnings
from typing import Literal

import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import fragment_outputs, fragment_values

# The defaults without clipping. Nothing then bounds a step, and large ones on old data swing a policy to one action.
_IMPALA = {"num_epochs": 1, "lr": 3e-4, "entropy_coeff": 0.01}
_LEAST_WEIGHT = 1e-9  # The loss divides by it, and an old action may have become impossible.


class APPOConfig(tfrl.PPOConfig, soft_defaults=True):
    """The settings of `APPO`: those of PPO, of V-trace and of asynchronous sampling.

    `clip_around="learner"` lets each batch move the policy by a whole `clip_param`, however old its samples are (Hilton
    et al. 2022, arXiv:2110.00641). Several batches then push the same way before any sample shows the result, and a
    good policy can collapse. With it, or with no clip, `standardize_advantages` makes learning less steady still.

    `clip_param=None` gives IMPALA, with one pass over each batch, `lr` 0.0003 and `entropy_coeff` 0.01 by default.
    Nothing then bounds a step. Once the critic overrates a policy, V-trace pushes it away from the runners' older one,
    and at an `lr` of 0.001 that often leaves it with one action. Lower `lr` if `approx_kl` jumps, and keep the best
    checkpoint with `Evaluate(best_path=...)`.
    """

    num_env_runners: int = 2
    rollout_fragment_length: int = 64
    lr: tfrl.Schedule = 1e-3
    minibatch_size: int | None = 128
    num_epochs: int = 5
    # Without the clip around the runner, centring gives weight to the old actions that V-trace has set aside.
    standardize_advantages: bool = False
    clip_param: tfrl.Schedule | None = tfrl.option(  # type: ignore[assignment]
        0.2, "How far the probability ratio may leave 1. None: IMPALA's plain policy gradient.", low=0
    )
    clip_around: Literal["runner", "learner"] = tfrl.option(
        "runner", "Whose policy `clip_param` stays near: that which sampled, or the learner's before this batch."
    )
    vtrace_clip_rho_threshold: float = tfrl.option(1.0, "Largest importance weight of a step's own error.", above=0)
    max_policy_lag: int = tfrl.option(
        8, "Most batches learned since the weights that a fragment was sampled with.", low=1
    )
    max_requests_in_flight_per_sampler_worker: int = tfrl.option(2, "Most fragments asked of one runner.", low=1)

    def validate(self) -> None:
        super().validate()
        for name in () if self.num_env_runners else ("max_policy_lag", "max_requests_in_flight_per_sampler_worker"):
            if self[name] != self.options[name].default:
                warnings.warn(f"{name} has no effect: num_env_runners is 0.", stacklevel=2)

    def conditional_defaults(self) -> dict[str, object]:
        return super().conditional_defaults() | (_IMPALA if self.clip_param is None else {})


@tfrl.normalized
def add_vtrace(policy: tfrl.Policy[APPOConfig], fragment: tfrl.SampleBatch) -> tfrl.SampleBatch:
    """Gives PPO's columns as the present weights would have recorded them. All are [T, N, ...]."""
    config, behaviour_logp = policy.config, fragment.get("behaviour_logp", fragment["action_logp"])
    inputs = tf.cast(fragment_outputs(policy.model, fragment)["action_dist_inputs"], tf.float32)
    logp = policy.distribution(inputs, fragment.get("action_mask")).logp(fragment["actions"])
    fragment.pop("vf_preds", None)  # Any that a runner recorded are as old as its weights.
    values, next_values = fragment_values(policy.model, fragment)
    targets, advantages = losses.vtrace(
        fragment,
        logp - behaviour_logp,
        values,
        next_values,
        config.gamma,
        config.lambda_,
        config.vtrace_clip_rho_threshold,
    )
    advantages = losses.informative(advantages, fragment, policy)
    present = {"action_logp": logp, "action_dist_inputs": inputs, "vf_preds": values}
    if config.clip_param is not None and config.clip_around == "runner":
        ratios = tf.exp(logp - behaviour_logp)
        present["vtrace_weights"] = tf.clip_by_value(ratios, _LEAST_WEIGHT, config.vtrace_clip_rho_threshold)
    return tfrl.SampleBatch(
        fragment, **present, behaviour_logp=behaviour_logp, advantages=advantages, value_targets=targets
    )


APPOPolicy = tfrl.PPOPolicy.with_updates("APPOPolicy", get_default_config=APPOConfig, postprocess_fn=add_vtrace)
APPOPolicy.__doc__ = "The policy of `APPO`: a `PPOPolicy` with advantages from V-trace. Its arguments are `Policy`'s."


class APPO(tfrl.PPO):
    """Asynchronous PPO, whose runners on Ray wait neither for the learner nor for each other.

    A batch is the first `num_env_runners` fragments to arrive, whoever sampled them. V-trace corrects for their older
    weights (Espeholt et al. 2018, arXiv:1802.01561), and PPO's clip keeps the updates near the policy that sampled.
    The learner waits for a fragment that would exceed `max_policy_lag`, and drops none. A sample of another size than
    the usual one waits for every runner.

    `on_sample` gets each runner's fragment apart. In it, `behaviour_logp` is the runner's and `action_logp` the
    learner's. Runs are not reproducible bit for bit, and a checkpoint leaves out the fragments that are under way.

    It takes all of PPO's settings, spaces, masks and models. With `num_env_runners=0` it samples in this process, with
    no lag, and only then does it take several agents.

    Args:
        env: A Gymnasium id, a callable that makes an environment, or a tensor environment. Each runner makes its own.
        config: An `APPOConfig`, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        with tfrl.APPO("CartPole-v1", num_env_runners=2) as appo:
            appo.learn(5_000)
        ```
    """

    config_class = APPOConfig
    policy_class = APPOPolicy
    config: APPOConfig
