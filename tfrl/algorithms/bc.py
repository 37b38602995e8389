"""Behaviour cloning (Pomerleau 1988): make the logged actions likely."""

from typing import Any, Self

import keras
import tensorflow as tf

import tfrl
from tfrl import losses
from tfrl.models import ActorCritic, ActorQCritics

# No Gaussian that tanh squashes reaches a bound, so an action on one is moved this far in.
_INSIDE = 0.99
_SHARED = ("env", "env_config", "action_mask_from_info", "normalize_observations", "legacy_normalizers")
_WHAT_A_MODEL_SEES = ("use_lstm", "max_seq_len", "embeddings", "max_lengths", "channels", "legacy_images")


class BCConfig(tfrl.OfflineConfig, soft_defaults=True):
    """The settings of `BC`."""

    unused = dict.fromkeys(("gamma", "n_step", "normalize_rewards", "clip_rewards"), "Cloning reads no rewards.")

    lr: tfrl.Schedule = 1e-3


def bc_loss(
    policy: tfrl.Policy[BCConfig],
    model: keras.Model,
    dist_class: type[tfrl.ActionDistribution],
    batch: tfrl.SampleBatch,
) -> tfrl.Loss:
    """The negative log-likelihood; for an actor with no density, the squared error. Each is [B], or [B, T]."""
    inputs = (
        model.forward_train(batch)["action_dist_inputs"]
        if isinstance(model, tfrl.RLModule)
        else model(batch["obs"], training=True)
    )
    dist, actions = dist_class.from_logits(tf.cast(inputs, tf.float32)), batch["actions"]
    if not isinstance(model, ActorQCritics) or policy.codec.is_discrete:
        loss = -losses.masked_mean(dist.logp(actions), batch)
        return tfrl.Loss(loss, {"entropy": losses.masked_mean(dist.entropy(), batch)})
    if model.stochastic:
        return tfrl.Loss(-losses.masked_mean(dist.logp(tf.clip_by_value(actions, -_INSIDE, _INSIDE)), batch))
    return tfrl.Loss(losses.masked_mean(tf.reduce_sum(tf.square(dist.mode() - actions), -1), batch))


BCPolicy = tfrl.build_tf_policy(
    "BCPolicy",
    get_default_config=BCConfig,
    make_model=lambda policy, obs_space, action_space, config: ActorCritic(
        obs_space, action_space, config.model, critic=False
    ),
    loss_fn=bc_loss,
)
BCPolicy.__doc__ = """The policy of `BC`: an actor alone, which learns to take the logged actions.

Its arguments and methods are those of `Policy`, and its settings are a `BCConfig`.
"""


class BC(tfrl.OfflineAlgorithm):
    """Behaviour cloning (Pomerleau 1988), which imitates the logged actions and reads no rewards.

    It takes any action space, action masks and an LSTM. Its arguments are those of `OfflineAlgorithm`.

    Example:
        ```python
        data = tfrl.Dataset.record(None, "CartPole-v1", steps=10_000, seed=0)
        tfrl.BC(data=data).learn(1_000).export("saved_model")
        ```
    """

    config_class = BCConfig
    policy_class = BCPolicy
    config: BCConfig
    policy: tfrl.Policy[BCConfig]

    @classmethod
    def into(cls, student: tfrl.Algorithm, data: object, **fields: Any) -> Self:
        """Makes a BC that trains another algorithm's own network, so that the other starts from the clone.

        It teaches the actor and no critic, and an untrained critic can then undo the cloning.

        Args:
            student: An algorithm with a network, such as PPO or SAC.
            data: What to clone, as for `data=`.
            **fields: Further settings of BC. The environment, the normalisation, `action_range` and what the model
                sees are the student's, and cannot be set here.

        Example:
            ```python
            ppo = tfrl.PPO("CartPole-v1")
            tfrl.BC.into(ppo, tfrl.Dataset.record(None, "CartPole-v1", steps=1_000)).learn(200)
            ```
        """
        if not isinstance(student, tfrl.Algorithm) or "normalize_observations" not in student.config:
            raise tfrl.ConfigError(f"BC.into takes an algorithm with a network, such as PPO or SAC, not {student!r}.")
        own = student.config
        shared = {name: own[name] for name in _SHARED}
        shared["action_range"] = own.action_range if isinstance(own, tfrl.OfflineConfig) else None
        shared["model"] = {key: own.model[key] for key in _WHAT_A_MODEL_SEES}
        shared["policy_class"] = BCPolicy.with_updates(make_model=lambda *_: student.policy.model)
        if clash := sorted(fields.keys() & shared.keys()):
            raise tfrl.ConfigError(f"BC.into takes {clash[0]} from the {type(student).__name__}. Set it there.")
        config = cls.get_default_config().callbacks(HandOver(student))
        with student.policy.model.distribute_strategy.scope():
            return cls(config=config, data=data, **{"seed": own.seed} | shared | fields)


class HandOver(tfrl.callbacks.Callback):
    """Gives a student what goes with the weights that it shares: the observations' statistics, and its target."""

    def __init__(self, student: tfrl.Algorithm) -> None:
        self.student = student

    def on_train_result(self, algorithm: tfrl.Algorithm, result: dict[str, Any]) -> None:
        policy = self.student.policy
        statistics = {name: each for name, each in algorithm.policy.get_weights().items() if name.startswith("obs_")}
        policy.set_weights(policy.get_weights() | statistics)
        if isinstance(policy, tfrl.TargetNetwork):
            policy.update_target(1.0)
        self.student.env_runner_group.sync_weights()
