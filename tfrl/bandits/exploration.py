"""How a bandit explores. Each strategy computes all probabilities and draws from those, so propensities are exact."""

from typing import cast

import tensorflow as tf

from tfrl.bandits.linear import ArmDistribution, LinearModel
from tfrl.errors import ConfigError
from tfrl.exploration.base import Draw, Exploration, Explorer, Greedy
from tfrl.exploration.epsilon_greedy import EpsilonGreedy
from tfrl.models.distributions import ActionDistribution


class ArmExploration(Exploration):
    """The base strategy, which is greedy and breaks ties at random. Subclasses override `preferences`."""

    tries_new_arms = False  # Whether an arm on trial is guaranteed an even share of the traffic.

    def __init__(self, policy: Explorer, *, random_timesteps: int = 0) -> None:
        super().__init__(policy, random_timesteps=random_timesteps)
        if not isinstance(policy.model, LinearModel):
            raise ConfigError(f"{type(self).__name__} needs a bandit's linear model. Use tfrl.LinUCB or tfrl.LinTS.")
        self._floor = policy.config.get("probability_floor", 0.0)

    def probabilities(self, dist: ArmDistribution) -> tf.Tensor:
        """Gives the propensities `[B, K]`: `preferences`, adjusted for arms on trial, the warm-up and the floor.

        Args:
            dist: The model's scores of the arms, under the mask.
        """
        probs, allowed = self.preferences(dist), dist.allowed()
        count = tf.reduce_sum(allowed, 1, keepdims=True)
        on_trial = self.policy.model.on_trial() if self.tries_new_arms else None
        if on_trial is not None:
            shares = allowed * on_trial / count
            probs = shares + probs * (1 - tf.reduce_sum(shares, 1, keepdims=True))
        if self.random_timesteps:
            probs = tf.where(self.policy.timestep < self.random_timesteps, allowed / count, probs)
        if not self._floor:
            return probs
        # Arms above the floor pay for those below it, in proportion to their excess.
        floor = tf.minimum(1 / count, self._floor)
        excess = tf.nn.relu(probs - floor)
        spare = tf.nn.relu(1 - count * floor)
        return allowed * floor + excess * tf.math.divide_no_nan(spare, tf.reduce_sum(excess, 1, keepdims=True))

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        probs = self.probabilities(cast(ArmDistribution, dist))
        cumulative = tf.cumsum(probs, 1)
        uniform = tf.random.stateless_uniform(tf.shape(probs[:, :1]), seed, dtype=tf.float64, alg="philox")
        arms = tf.argmax(tf.cast((cumulative > uniform * cumulative[:, -1:]) & (probs > 0), tf.float32), 1, tf.int32)
        return Draw(arms, tf.math.log(tf.minimum(tf.gather(probs, arms, batch_dims=1), 1.0)))

    def explore_or_warm_up(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        return self.explore(dist, state, seed)  # `random_timesteps` are part of the probabilities.

    def preferences(self, dist: ArmDistribution) -> tf.Tensor:
        """Gives the strategy's own probabilities, `[B, K]`.

        Args:
            dist: The model's scores of the arms, under the mask.
        """
        return dist.greedy()


class _UncertaintyExploration(ArmExploration):
    tries_new_arms = True

    def __init__(self, policy: Explorer, *, alpha: float | None = None, random_timesteps: int = 0) -> None:
        super().__init__(policy, random_timesteps=random_timesteps)
        self.alpha = alpha  # The model applies it, and has checked it.

    def stats(self) -> dict[str, tf.Tensor]:
        return {"alpha": tf.reduce_mean(self.policy.model.alpha())}


class UpperConfidenceBound(_UncertaintyExploration):
    """Plays the arm with the largest theta . x + alpha sqrt(x^T A^-1 x) (Li et al. 2010, arXiv:1003.0146).

    Args:
        policy: The bandit that explores.
        alpha: Scales the uncertainty. By default it follows the scale of the rewards.
        random_timesteps: How many first steps choose uniformly.
    """


class ThompsonSampling(_UncertaintyExploration):
    """Plays each arm as often as it is the best under N(theta, alpha^2 A^-1) (Agrawal and Goyal, arXiv:1209.3352).

    Args:
        policy: The bandit that explores.
        alpha: Scales the uncertainty. By default it follows the scale of the rewards.
        random_timesteps: How many first steps choose uniformly.
    """

    def preferences(self, dist: ArmDistribution) -> tf.Tensor:
        return tf.exp(tf.nn.log_softmax(dist.logits))  # For `softmax` of a free shape, TensorFlow logs a warning.


class _EpsilonGreedyArms(ArmExploration):
    def __init__(self, plain: EpsilonGreedy) -> None:
        super().__init__(plain.policy, random_timesteps=plain.random_timesteps)
        self.epsilon = plain.epsilon

    def preferences(self, dist: ArmDistribution) -> tf.Tensor:
        epsilon, allowed = tf.cast(self.epsilon, tf.float64), dist.allowed()
        return (1 - epsilon) * dist.greedy() + epsilon * allowed / tf.reduce_sum(allowed, 1, keepdims=True)

    def stats(self) -> dict[str, tf.Tensor]:
        return {"epsilon": self.epsilon}


def with_probabilities(exploration: Exploration) -> ArmExploration:
    """The equivalent of `exploration` that computes propensities, for any number of arms."""
    if isinstance(exploration, ArmExploration):
        return exploration
    if type(exploration) is EpsilonGreedy:
        return _EpsilonGreedyArms(exploration)
    if type(exploration) is Greedy:
        return ArmExploration(exploration.policy, random_timesteps=exploration.random_timesteps)
    raise ConfigError(
        f"A bandit cannot explore by {type(exploration).__name__}. Choose from: UpperConfidenceBound, "
        "ThompsonSampling, EpsilonGreedy, Greedy."
    )
