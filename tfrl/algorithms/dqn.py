"""Deep Q-learning (Mnih et al. 2015), with double Q (van Hasselt et al. 2016, arXiv:1509.06461)."""

from typing import Any

import keras
import tensorflow as tf
from gymnasium import Space

import tfrl
from tfrl import losses
from tfrl.losses import value_of
from tfrl.models import QNetwork, history, need_discrete


class DQNConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The settings of `DQN`."""

    defaults_with = {
        "use_lstm": {"training_intensity": 64.0, "n_step": 5, "tau": 1.0, "target_network_update_freq": 200},
        "hindsight": {"n_step": 1},  # The later steps of a sum were taken toward another goal.
        "unmarked_loss": {"n_step": 1},  # It may not read the batch's `discounts`.
    }

    lr: tfrl.Schedule = 2.5e-4
    grad_clip: float | None = 10.0
    model: dict[str, object] = {"fcnet_hiddens": [128, 128]}
    replay_capacity: int = 100_000
    train_batch_size: int = 128
    training_intensity: float | None = 32.0
    n_step: int = 3
    tau: float = 1.0
    target_network_update_freq: int = 256
    exploration_config: dict[str, Any] = {"type": "EpsilonGreedy"}
    double_q: bool = tfrl.option(True, "The online network picks the next action, and the target network values it.")
    dueling: bool = tfrl.option(True, "Model a state's value and the actions' advantages apart.")
    # Huber's loss treats a rare outcome, such as a fall, as an outlier, and the values then drift away.
    huber_threshold: float | None = tfrl.option(None, "The loss is linear beyond this error. None: squared.", above=0)


class DQNLike(tfrl.TargetNetwork[DQNConfig], tfrl.Scores[DQNConfig]):
    """The type of a policy with this config and those mixins."""


def make_model(policy: DQNLike, obs_space: Space, action_space: Space, config: DQNConfig) -> QNetwork:
    # FlashSAC's residual blocks did no better here in equal minutes, since each update costs several times as much.
    has_goals = bool(config.get("hindsight"))
    return QNetwork(obs_space, action_space, config.model, dueling=config.dueling, joins_leaves=has_goals)


@tfrl.normalized
def dqn_loss(
    policy: DQNLike, model: keras.Model, dist_class: type[tfrl.ActionDistribution], batch: tfrl.SampleBatch
) -> tfrl.Loss:
    """The error between Q(s, a) and r + discount x Q_target(s', best allowed a'). Rows are [B], or [B, T]."""
    config, space = policy.config, policy.action_space
    next_q = policy.target_model(history(batch, "new_obs", target=True))  # [B, K]
    chooser = model(history(batch, "new_obs")) if config.double_q else next_q
    best = policy.distribution(tf.stop_gradient(chooser), batch.get("new_action_mask")).mode()
    # The training pass comes last, since a plain Keras model keeps only that one's `add_loss`.
    q_taken = value_of(model(history(batch, "obs"), training=True), batch["actions"], space)
    errors = q_taken - losses.td_targets(batch, value_of(next_q, best, space), config.gamma)
    loss = losses.masked_mean(batch.get("weights", 1.0) * losses.huber(errors, config.huber_threshold), batch)
    stats = {"q_mean": losses.masked_mean(q_taken, batch), "td_error_mean": losses.masked_mean(tf.abs(errors), batch)}
    return tfrl.Loss(loss, stats, errors)


DQNPolicy = tfrl.build_tf_policy(
    "DQNPolicy",
    get_default_config=DQNConfig,
    validate_spaces=need_discrete,
    make_model=make_model,
    loss_fn=dqn_loss,
    mixins=[tfrl.TargetNetwork, tfrl.Scores],
)
DQNPolicy.__doc__ = """The policy of `DQN`: a Q-network, and a copy that lags behind it as `target_model`.

`scores(obs)` gives each action's value, in the environment's rewards.
Its arguments and methods are those of `Policy`, and its settings are a `DQNConfig`.
"""


class DQN(tfrl.OffPolicyAlgorithm):
    """Deep Q-learning (Mnih et al. 2015), for `Discrete` and `MultiDiscrete` actions and nests of them.

    It learns each action's value from replay, and takes the best. By default it has double Q-learning (van Hasselt et
    al. 2016), a dueling network (Wang et al. 2016) and 3-step returns. Action masks apply in the target too.

    Where an action has several parts, each part has a head, and the action's value is the mean of theirs (Seyde et al.
    2023). So the cost grows with the sum of the parts' sizes, and `scores` lists the heads side by side. Where the best
    choice in one part hangs on that in another, `tfrl.envs.MultiDiscreteToDiscreteActionWrapper` gives each combination
    a value of its own.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `DQNConfig`, or a dict of its settings.
        observation_space: With `action_space`, takes the place of `env`, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        dqn = tfrl.DQN("CartPole-v1", seed=0).learn(10_000)
        print(dqn.evaluate())
        ```
    """

    config_class = DQNConfig
    policy_class = DQNPolicy
    config: DQNConfig
    policy: DQNLike
