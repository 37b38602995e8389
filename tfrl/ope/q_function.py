"""The Q-function of fitted Q evaluation: a network that learns features, and the linear fixed point on those."""

import functools
from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl import losses
from tfrl.codec.features import without_mask
from tfrl.config import Config
from tfrl.data.sample_batch import SampleBatch
from tfrl.models.distributions import ActionDistribution
from tfrl.models.encoders import Encoder, blank_obs, fan_in_uniform, features_in
from tfrl.models.rl_module import RLModule, full_model_config
from tfrl.nests import Columns, Nest
from tfrl.policy.mixins import TargetNetwork
from tfrl.policy.policy import Policy
from tfrl.policy.template import build_tf_policy

BATCH_SIZE, UPDATES_PER_CALL = 256, 50  # Rows in an update, and updates in a call.
WIDTH = 128
_INPUT_SETTINGS = ("embeddings", "max_lengths", "channels", "legacy_images")

_RIDGE = 1e-4  # In rows: it only decides what the data leaves open.
_RESAMPLES = 400


class _QConfig(Config, soft_defaults=True):
    def is_usual_batch(self, rows: int) -> bool:
        return rows == BATCH_SIZE * UPDATES_PER_CALL


class _QModel(RLModule):
    """Maps an observation and a choice [B, F] to a value. A choice is an action, with any recurrent state."""

    def __init__(self, space: Space, settings: Mapping[str, Nest], choice_size: int) -> None:
        super().__init__(space, gym_spaces.Discrete(1))
        settings, self.choice_size = full_model_config({**settings, "fcnet_hiddens": []}), choice_size
        self.encoder = Encoder(features_in(space, settings), settings, fan_in_uniform, "float32")
        self.hidden = [keras.layers.Dense(WIDTH, "relu", dtype="float32") for _ in range(2)]
        # It bounds the values of actions that the data lacks, which keeps the iteration from diverging.
        self.norm = keras.layers.LayerNormalization(center=False, scale=False, dtype="float32")
        self.head = keras.layers.Dense(1, kernel_initializer="zeros", dtype="float32")
        self.forward_train({"obs": blank_obs(space, settings)})

    def features(self, obs: Nest, choices: tf.Tensor) -> tf.Tensor:
        return self.norm(self.hidden[1](self.hidden[0](tf.concat([self.encoder.encode(obs), choices], -1))))

    def value(self, obs: Nest, choices: tf.Tensor) -> tf.Tensor:
        return self.head(self.features(obs, choices))[:, 0]

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        choices = batch["choices"] if "choices" in batch else tf.zeros([1, self.choice_size])
        return {"action_dist_inputs": self.value(batch["obs"], choices)[:, None]}


def _loss(
    limits: np.ndarray, policy: TargetNetwork, model: _QModel, dist_class: type[ActionDistribution], batch: SampleBatch
) -> tf.Tensor:
    ahead = policy.target_model.value(batch["new_obs"], batch["new_choices"])
    # An error beyond what the rewards allow would be fed back some 1 / (1 - gamma) times.
    least, most = tf.unstack(tf.constant(limits, tf.float32) / losses.reward_scale(policy))
    targets = losses.td_targets(batch, tf.clip_by_value(ahead, least, most), 0.0)
    return tf.reduce_mean(tf.square(model.value(batch["obs"], batch["choices"]) - targets))


class QFeatures:
    """A network that is fitted to the action values of `policy`, for the features that it learns on the way.

    It is trained as a policy with one action, so that observations are encoded as for any other policy.
    """

    def __init__(
        self, policy: Policy, choice_size: int, gamma: float, limits: np.ndarray, steps: int, seed: int
    ) -> None:
        settings = {key: policy.config.model[key] for key in _INPUT_SETTINGS if key in policy.config.model}
        made = build_tf_policy(
            "QFeatures",
            get_default_config=_QConfig,
            make_model=lambda policy, space, actions, config: _QModel(space, settings, choice_size),
            loss_fn=functools.partial(_loss, limits),
            mixins=[TargetNetwork],
        )
        fields = {"model": settings, "seed": seed, "gamma": gamma, "tau": 0.1, "normalize_rewards": True}
        fields["lr"] = [[0, 2e-3], [steps, 1e-4]]
        fields["normalize_observations"] = any(each.is_normalizable for each in policy.codec.features)
        self._policy = made(without_mask(policy.observation_space), gym_spaces.Discrete(1), fields)
        self.codec = self._policy.codec

    def learn(self, rows: Columns) -> None:
        self._policy.learn_on_batch(rows, minibatch_size=BATCH_SIZE, shuffle=False)

    def __call__(self, obs: Nest, choices: np.ndarray) -> np.ndarray:
        """The features [B, WIDTH + 1] of observations and `choices` [B, F]. The last is a constant 1."""

        def features(obs: Nest, choices: tf.Tensor) -> tf.Tensor:
            return self._policy.model.features(self.codec.encode_obs(obs), choices)

        found = self._policy.parts.compiler.run("features", features, obs, choices, free_axes=1)
        return np.concatenate([found, np.ones((len(found), 1))], 1)

    @property
    def weights(self) -> np.ndarray:
        """The weights [WIDTH + 1] that turn features into values, in the data's own rewards."""
        kernel, bias = self._policy.model.head.get_weights()
        return np.append(kernel[:, 0], bias).astype(np.float64) * float(losses.reward_scale(self._policy))


class FixedPoint:
    """Solves directly for where fitted Q iteration ends on fixed features (LSTDQ; Lagoudakis and Parr 2003).

    The equations are summed separately for each group of episodes, so that a bootstrap can solve them anew. Add all
    rows before asking for a result.

    Args:
        prior: The weights [D] that hold wherever the rows say nothing.
        num_groups: The number of groups of episodes.
        least_effect: The prior also holds in directions where a change of the values moves the TD errors by less than
            this factor. Solving there would magnify the features' own error, unless they prove to have little.
    """

    def __init__(self, prior: np.ndarray, num_groups: int, least_effect: float) -> None:
        size, self._least_effect = len(prior), least_effect
        self._prior, self._ridge = prior, _RIDGE * np.eye(size)
        self._matrices, self._errors = np.zeros((num_groups, size, size)), np.zeros((num_groups, size))
        self._firsts, self._counts = np.zeros((num_groups, size)), np.zeros(num_groups)
        self._gram = np.zeros((size, size))
        self._squares = np.zeros((size + 1, size + 1))  # They give the sum of squared TD errors after any change.

    def add(self, groups: np.ndarray, features: np.ndarray, ahead: np.ndarray, rewards: np.ndarray) -> None:
        """Adds B transitions. `ahead` [B, D] are the next features, discounted: 0 after a termination."""
        gaps = features - ahead
        errors = rewards - gaps @ self._prior
        for group in np.unique(groups):
            own = groups == group
            self._matrices[group] += features[own].T @ gaps[own]
            self._errors[group] += features[own].T @ errors[own]
        self._gram += features.T @ features
        terms = np.column_stack([gaps, errors])
        self._squares += terms.T @ terms

    def add_firsts(self, groups: np.ndarray, features: np.ndarray) -> None:
        """Adds the `features` [E, D] of the policy's actions at the first states of episodes."""
        np.add.at(self._firsts, groups, features)
        np.add.at(self._counts, groups, 1)

    @functools.cached_property
    def _directions(self) -> tuple[np.ndarray, np.ndarray]:
        """Returns [K, D] that picks the equations to solve, and [D, K] in which the weights may change."""
        whitening = np.linalg.inv(np.linalg.cholesky(self._gram + self._ridge))
        left, effects, right = np.linalg.svd(whitening @ (self._matrices.sum(0) + self._ridge) @ whitening.T)
        left, right = left.T @ whitening, whitening.T @ right.T
        amounts, kept = left @ self._errors.sum(0) / np.maximum(effects, 1e-30), effects >= self._least_effect
        with_all, with_kept = (np.append(-right @ each, 1) for each in (amounts, amounts * kept))
        kept |= with_all @ self._squares @ with_all < with_kept @ self._squares @ with_kept / 2
        return left[kept], right[:, kept]

    def value(self, counts: np.ndarray | None = None) -> float:
        """The mean value of the first states, with each group counted so many times."""
        counts = np.ones(len(self._counts)) if counts is None else counts
        left, right = self._directions
        matrix = left @ (np.tensordot(counts, self._matrices, 1) + self._ridge) @ right
        change = right @ np.linalg.solve(matrix, left @ (counts @ self._errors))
        return float(counts @ self._firsts @ (self._prior + change) / (counts @ self._counts))

    def resampled_values(self, rng: np.random.Generator) -> np.ndarray:
        """The bootstrap, over episodes and with a new fit for each resample (Hao et al. 2021, arXiv:2102.03607)."""
        size = len(self._counts)
        return np.array([self.value(counts) for counts in rng.multinomial(size, np.ones(size) / size, _RESAMPLES)])

    @property
    def prior_value(self) -> float:
        return float(self._firsts.sum(0) @ self._prior / self._counts.sum())

    def contraction(self) -> float:
        """By how much one more iteration shrinks the error, in the long run. From 1 up, iterating would never end."""
        carried = self._gram - self._matrices.sum(0)
        factors = np.linalg.eigvals(np.linalg.solve(self._gram + self._ridge, carried))
        return float(np.abs(factors[np.abs(1 - factors) >= self._least_effect]).max(initial=0))

    def leverages(self, features: np.ndarray) -> np.ndarray:
        """[B]: about one over the number of logged rows that are like each of these."""
        return (features * np.linalg.solve(self._gram + self._ridge, features.T).T).sum(1)

    def visits(self, features: np.ndarray) -> np.ndarray:
        """[B]: how often, with discounts, the policy would pass through each of these logged rows in an episode."""
        first = self._firsts.sum(0) / self._counts.sum()
        return features @ np.linalg.solve((self._matrices.sum(0) + self._ridge).T, first)
