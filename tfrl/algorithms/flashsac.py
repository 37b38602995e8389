"""FlashSAC (Kim et al. 2026): SAC with normalised residual networks, categorical critics and held noise."""

import math
from typing import Literal

import keras
import tensorflow as tf
from gymnasium import Space

import tfrl
from tfrl import losses
from tfrl.models import ResidualActorCritics, need_bounded_box, training_pass

EDGE = 5.0  # The atoms span [-EDGE, EDGE]. The temperature is in their units.
ENTROPY = 0.5 * math.log(2 * math.pi * math.e * 0.15**2)  # Of a Gaussian whose standard deviation is 0.15.


class FlashSACConfig(tfrl.OffPolicyConfig, soft_defaults=True):
    """The settings of `FlashSAC`."""

    lr: tfrl.Schedule = [[10_000, 1e-3], [25_000, 4e-4]]
    tau: float = 0.02  # The targets move with the actor, so this is 1% for each update.
    model: dict[str, object] = {"fcnet_hiddens": [128]}
    exploration_config: dict[str, object] = {"type": "HeldNoise", "random_timesteps": "auto"}
    policy_delay: int = tfrl.option(2, "Critic updates for each update of the actor and the targets.", low=1)
    num_atoms: int = tfrl.option(101, "Values that a critic's distribution of the return can take.", low=2)
    value_range: float | None = tfrl.option(
        None, "The atoms reach this far from 0, in the loss's units. None: as far as the rewards call for.", above=0
    )
    initial_alpha: float = tfrl.option(0.01, "The first temperature.", above=0)
    target_entropy: Literal["auto"] | float = tfrl.option(
        "auto", "The entropy that the temperature keeps. auto: -0.48 for each number of an action."
    )

    def validate(self) -> None:
        super().validate()
        if self.normalize_rewards is False and self.value_range is None:
            raise tfrl.ConfigError("With normalize_rewards=False, set value_range to the size of the largest return.")


class FlashSACLike(tfrl.TargetNetwork[FlashSACConfig]):
    """The type of a policy with this config, that mixin and a temperature."""

    log_alpha: keras.Variable
    target_entropy: float


def add_temperature(policy: FlashSACLike, obs_space: Space, action_space: Space, config: FlashSACConfig) -> None:
    policy.log_alpha = keras.Variable(math.log(config.initial_alpha), dtype="float32")
    policy.add_variable("log_alpha", policy.log_alpha, "learner")
    auto = ENTROPY * math.prod(action_space.shape or ())
    policy.target_entropy = auto if config.target_entropy == "auto" else config.target_entropy


def both(first: object, second: object) -> object:
    """Two batches as one, so that batch normalisation treats them alike (Bhatt et al. 2024, arXiv:1902.05605)."""
    return keras.tree.map_structure(lambda *leaves: tf.concat(leaves, 0), first, second)


def means(logits: tf.Tensor) -> tf.Tensor:
    """[..., atoms] -> [...], in the atoms' units."""
    return tf.reduce_sum(tf.nn.softmax(logits) * tf.linspace(-EDGE, EDGE, logits.shape[-1]), -1)


@tfrl.normalized
def actor_loss(
    policy: FlashSACLike,
    model: ResidualActorCritics,
    dist_class: type[tfrl.ActionDistribution],
    batch: tfrl.SampleBatch,
) -> tfrl.Loss:
    inputs, _ = tf.split(model(both(batch["obs"], batch["new_obs"]), training=True), 2)
    actions, logp = dist_class.from_logits(inputs).sample_and_logp()  # [B, d], [B]
    q_values = tf.reduce_min(means(model.q_logits(batch["obs"], actions)), 0)
    loss = losses.masked_mean(tf.exp(policy.log_alpha) * logp - q_values, batch)
    return tfrl.Loss(loss, {"entropy": -losses.masked_mean(logp, batch)})


@tfrl.normalized
def alpha_loss(
    policy: FlashSACLike,
    model: ResidualActorCritics,
    dist_class: type[tfrl.ActionDistribution],
    batch: tfrl.SampleBatch,
) -> tfrl.Loss:
    """Raises the temperature while the entropy is below its target, and lowers it while above."""
    entropy = losses.masked_mean(dist_class.from_logits(model(batch["obs"])).entropy(), batch)
    excess = tf.stop_gradient(entropy) - policy.target_entropy
    return tfrl.Loss(policy.log_alpha * excess, {"alpha": tf.exp(policy.log_alpha)})


@tfrl.normalized
def critic_loss(
    policy: FlashSACLike,
    model: ResidualActorCritics,
    dist_class: type[tfrl.ActionDistribution],
    batch: tfrl.SampleBatch,
) -> tfrl.Loss:
    """The cross-entropy to the lower target critic's distribution, moved by the reward and the next entropy."""
    config, target = policy.config, policy.target_model
    atoms, unit = tf.linspace(-EDGE, EDGE, config.num_atoms), (config.value_range or losses.value_range(policy)) / EDGE
    next_actions, logp = dist_class.from_logits(model(batch["new_obs"])).sample_and_logp()
    pairs = both(batch["obs"], batch["new_obs"]), both(batch["actions"], tf.stop_gradient(next_actions))
    _, next_logits = tf.split(training_pass(target, target.q_logits, *pairs), 2, 1)  # [2, B, atoms]
    logits, _ = tf.split(training_pass(model, model.q_logits, *pairs), 2, 1)

    first, second = tf.unstack(means(next_logits))
    odds = tf.nn.softmax(tf.where((first <= second)[:, None], *tf.unstack(next_logits)))  # [B, atoms]
    soft = atoms - tf.exp(policy.log_alpha) * tf.expand_dims(logp, -1)
    moved = losses.td_targets(batch, soft * unit, config.gamma) / unit
    entropies = tf.reduce_sum(losses.categorical_loss(logits, moved, odds, -EDGE, EDGE), 0)  # [B]
    targets = tf.reduce_sum(odds * tf.clip_by_value(moved, -EDGE, EDGE), -1)
    _, stats, errors = losses.critic_errors(means(logits) * unit, targets * unit, batch)
    return tfrl.Loss(losses.masked_mean(batch.get("weights", 1.0) * entropies, batch), stats, errors)


FlashSACPolicy = tfrl.build_tf_policy(
    "FlashSACPolicy",
    get_default_config=FlashSACConfig,
    validate_spaces=need_bounded_box,
    make_model=lambda policy, obs_space, action_space, config: ResidualActorCritics(
        obs_space, action_space, config.model, num_atoms=config.num_atoms
    ),
    before_loss_init=add_temperature,
    loss_fn={"actor": actor_loss, "alpha": alpha_loss, "critic": critic_loss},
    optimizer_fn=lambda policy, config: {
        "actor": tfrl.Objective(policy.adam(), policy.model.actor_variables, config.policy_delay),
        "alpha": tfrl.Objective(policy.adam(), [policy.log_alpha], config.policy_delay),
        "critic": tfrl.Objective(policy.adam(), policy.model.critic_variables),
    },
    mixins=[tfrl.TargetNetwork],
)
FlashSACPolicy.__doc__ = """The policy of `FlashSAC`: a residual actor, two categorical critics, and `log_alpha`.

Its losses are "actor", "alpha" and "critic".
Its arguments and methods are those of `Policy`, and its settings are a `FlashSACConfig`.
"""


class FlashSAC(tfrl.OffPolicyAlgorithm):
    """SAC that needs far fewer steps and more time for each (Kim et al. 2026), for bounded `Box` actions.

    It follows the recipe at Holiday-Robot/FlashSAC. Its networks are residual and normalised, and their weights keep a
    fixed length, so a high learning rate is safe. Each critic gives a distribution of the return over `num_atoms`
    values, and is fitted by cross-entropy. The actor, the temperature and the targets move at every second update, and
    exploration holds its noise for a few steps.

    It departs from the recipe in two ways. Rewards are centred, and the atoms reach as far as the rewards so far call
    for, so costs that are all negative fit as well as any. And its default size and learning rate suit two cores and
    tens of thousands of steps. `model["fcnet_hiddens"]` has the critics' width once for each residual block, and the
    actor has half that width. `from_preset("paper", env)` has the paper's size, about fifteen times the arithmetic.

    It takes no LSTM, since it normalises over the rows of a batch. Under a strategy those statistics span all replicas.
    With `normalize_rewards=False`, set `value_range` to the size of the largest return.

    Args:
        env: A Gymnasium id, a callable that returns an environment, or anything else that `Algorithm` takes.
        config: A `FlashSACConfig`, or a dict of its settings.
        observation_space: With `action_space`, takes the place of `env`, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        flashsac = tfrl.FlashSAC("Pendulum-v1", seed=0).learn(3_000)
        print(flashsac.evaluate())
        ```
    """

    config_class = FlashSACConfig
    policy_class = FlashSACPolicy
    config: FlashSACConfig
    policy: FlashSACLike
