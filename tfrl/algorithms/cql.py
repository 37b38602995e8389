"""Conservative Q-learning (Kumar et al. 2020, arXiv:2006.04779), in its form for discrete actions.

It is double Q-learning with a penalty, which lowers the values of actions that the data seldom takes.
"""

from typing import Any

import keras
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tfrl import losses
from tfrl.models import QNetwork


class CQLConfig(tfrl.OfflineConfig, soft_defaults=True):
    """The settings of `CQL`."""

    lr: tfrl.Schedule = 5e-4
    n_step: int = 3
    exploration_config: dict[str, Any] = {"type": "EpsilonGreedy", "epsilon": 0.05}
    tau: float = tfrl.option(0.02, "Share of the way that the target network moves.", above=0, high=1)
    target_network_update_freq: int = tfrl.option(0, "Updates between target moves. 0: each update.", low=0)
    dueling: bool = tfrl.option(True, "Model a state's value and the actions' advantages apart.")
    alpha: float = tfrl.option(1.0, "Weight of the penalty. 0: plain Q-learning. Large: cloning.", low=0)
    temperature: float = tfrl.option(
        0.2, "The unit in which the loss measures values, after normalize_rewards.", above=0
    )
    huber_threshold: float | None = tfrl.option(None, "The loss is linear beyond this error. None: squared.", above=0)
    critic_shrinkage: float = tfrl.option(0.01, "The Q-network's weight decay, relative to its targets' noise.", low=0)


class CQLLike(tfrl.TargetNetwork[CQLConfig], tfrl.Scores[CQLConfig]):
    """The type of a policy with this config and those mixins."""


def need_discrete(policy: CQLLike, obs_space: spaces.Space, action_space: spaces.Space, config: CQLConfig) -> None:
    if not isinstance(action_space, spaces.Discrete):
        advice = "Use BC."
        if isinstance(action_space, spaces.Box):
            advice = (
                "Use IQL or TD3BC. If the actions are choices, make their column categorical, as with "
                'astype("category"), or give the data set a Discrete action_space.'
            )
        raise tfrl.UnsupportedSpaceError(f"CQL needs a Discrete action space, not {action_space}. {advice}")


def in_reward_units(policy: CQLLike, model: keras.Model, batch: tfrl.SampleBatch) -> tfrl.ActionDistribution:
    """So `scores` are values in the data's own rewards."""
    return policy.distribution(tf.cast(model(batch["obs"]), tf.float32) * losses.reward_scale(policy))


def cql_loss(
    policy: CQLLike, model: keras.Model, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """The TD error, plus alpha x (log sum exp of the allowed actions' values, less that of the logged one)."""
    config = policy.config
    next_q = tf.cast(policy.target_model(batch["new_obs"]), tf.float32)  # [B, K]
    best = policy.distribution(tf.stop_gradient(model(batch["new_obs"])), batch.get("new_action_mask")).mode()
    targets = losses.td_targets(batch, losses.value_of(next_q, best), config.gamma)
    # The training pass comes last, since a plain Keras model keeps only that one's `add_loss`.
    q_values = tf.cast(model(batch["obs"], training=True), tf.float32)
    q_taken = losses.value_of(q_values, batch["actions"])
    errors = q_taken - targets  # [B]
    terms = {
        "td_loss": tf.reduce_mean(losses.huber(errors / config.temperature, config.huber_threshold)),
        "conservative_loss": -tf.reduce_mean(
            dist_class.from_logits(q_values / config.temperature).logp(batch["actions"])
        ),
    }
    stats = terms | {"q_mean": tf.reduce_mean(q_taken), "td_error_mean": tf.reduce_mean(tf.abs(errors))}
    loss = terms["td_loss"] + config.alpha * terms["conservative_loss"]
    # Without it, a long run on a small table fits the luck in the rewards, and ranks actions by that.
    if strength := config.critic_shrinkage:
        decay = losses.shrinkage(model.trainable_variables, q_taken[None], targets, batch)
        loss += strength * decay / (2 * config.temperature**2)  # In the units of the TD loss.
    return tfrl.Loss(loss, stats, errors)


CQLPolicy = tfrl.build_tf_policy(
    "CQLPolicy",
    get_default_config=CQLConfig,
    validate_spaces=need_discrete,
    make_model=lambda policy, obs_space, action_space, config: QNetwork(
        obs_space, action_space, config.model, dueling=config.dueling
    ),
    action_distribution_fn=in_reward_units,
    loss_fn=cql_loss,
    mixins=[tfrl.TargetNetwork, tfrl.Scores],
)
CQLPolicy.__doc__ = """The policy of `CQL`: a Q-network, and a copy that lags behind it as `target_model`.

Its arguments and methods are those of `Policy`, and its settings are a `CQLConfig`.
"""


class CQL(tfrl.OfflineAlgorithm):
    """Conservative Q-learning (Kumar et al. 2020, arXiv:2006.04779), for `Discrete` actions, with or without masks.

    It learns each action's value, and distrusts those that the data seldom took. `policy.scores` gives the values in
    the data's own rewards. Its arguments are those of `OfflineAlgorithm`.

    So that one set of defaults suits any scale of rewards, and short runs, targets sum three rewards and follow
    quickly, rewards are scaled, and the loss measures values in units of `temperature`. Weights decay as far as the
    targets are noisy. For the paper's targets and loss, set `n_step=1, tau=0.005, temperature=1, critic_shrinkage=0`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "CartPole-v1", steps=10_000, seed=0)
        tfrl.CQL(data=data).learn(5_000).export("saved_model")
        ```
    """

    config_class = CQLConfig
    policy_class = CQLPolicy
    config: CQLConfig
    policy: CQLLike
