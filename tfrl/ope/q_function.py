"""The networks of fitted Q evaluation. Each learns features of observations and actions from resampled episodes."""

from collections.abc import Mapping

import keras
import numpy as np
import tensorflow as tf
from gymnasium import Space, spaces as gym_spaces

from tfrl.codec.features import features_of, without_mask
from tfrl.config import Config
from tfrl.data.sample_batch import SampleBatch
from tfrl.datasets.logged_steps import LoggedSteps, take
from tfrl.datasets.preprocessing import fit_normalizers
from tfrl.models.distributions import ActionDistribution
from tfrl.models.encoders import Encoder, blank_obs, fan_in_uniform, features_in
from tfrl.models.rl_module import RLModule, full_model_config
from tfrl.nests import Columns, Nest
from tfrl.ope.choices import Choices
from tfrl.policy.mixins import TargetNetwork
from tfrl.policy.template import build_tf_policy

MEMBERS = 6
_BATCH_SIZE, _UPDATES_PER_CALL = 256, 50
# Each feature adds to the noise of a solve, so only a long log gets twice the width.
_WIDTH, _LONG_LOG = 64, 50_000
_HEADS = 3  # The values under several discounts. Their features then serve for any number of steps that are left.


class _QConfig(Config, soft_defaults=True):
    def is_usual_batch(self, rows: int) -> bool:
        return rows == _BATCH_SIZE * _UPDATES_PER_CALL


class DensePerMember(keras.Layer):
    """A dense layer for each of the K members: [K, B, inputs] -> [K, B, outputs]. The first may get [1, B, inputs]."""

    def __init__(self, inputs: int, outputs: int, gain: float) -> None:
        super().__init__(dtype="float32")
        kernel, bias = (keras.initializers.RandomNormal(0, gain * size) for size in ((2 / inputs) ** 0.5, 0.5))
        self.kernel = self.add_weight(shape=(MEMBERS, inputs, outputs), initializer=kernel)
        self.bias = self.add_weight(shape=(MEMBERS, 1, outputs), initializer=bias)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        return tf.matmul(inputs, self.kernel) + self.bias


class _QModel(RLModule):
    """Maps an observation and a choice [B, F] to values [K, B, heads]. The members share only an image's encoder."""

    def __init__(self, space: Space, settings: Mapping[str, Nest], choice_size: int, width: int) -> None:
        super().__init__(space, gym_spaces.Discrete(1))
        settings, self.choice_size = full_model_config({**settings, "fcnet_hiddens": []}), choice_size
        self.encoder = Encoder(features_in(space, settings), settings, fan_in_uniform, "float32")
        inputs = self.encoder.encode(blank_obs(space, settings)).shape[-1] + choice_size
        self.hidden, self.head = (
            [DensePerMember(inputs, width, 1), DensePerMember(width, width, 1)],
            DensePerMember(width, _HEADS, 0),
        )

    def layer_outputs(self, obs: Nest, choices: tf.Tensor) -> list[tf.Tensor]:
        found = [tf.concat([self.encoder.encode(obs), choices], -1)[None]]
        for layer in self.hidden:
            found.append(tf.nn.silu(layer(found[-1])))  # Smooth, since the effect of an action is a slope.
        # Normalised, it bounds the values of actions that the data lacks, and lets a value level off at its limit.
        mean, variance = tf.nn.moments(found[-1], [-1], keepdims=True)
        return [*found[:-1], (found[-1] - mean) * tf.math.rsqrt(variance + 1e-3)]

    def values(self, obs: Nest, choices: tf.Tensor) -> tf.Tensor:
        return self.head(self.layer_outputs(obs, choices)[-1])

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        return {"action_dist_inputs": self.values(batch["obs"], tf.zeros([1, self.choice_size]))[0, :, :1]}


def _loss(policy: TargetNetwork, model: _QModel, dist_class: type[ActionDistribution], batch: SampleBatch) -> tf.Tensor:
    # An error beyond what the rewards allow would be fed back some 1 / (1 - gamma) times.
    ahead = policy.target_model.values(batch["new_obs"], batch["new_choices"])
    targets = batch["pay"] + batch["onward"] * tf.clip_by_value(ahead, batch["least"], batch["most"])
    errors = model.values(batch["obs"], batch["choices"]) - tf.stop_gradient(targets)
    return tf.reduce_mean(tf.transpose(batch["counts"])[..., None] * tf.square(errors))


class QEnsemble:
    """Networks that are fitted to a policy's action values, side by side in one compiled call.

    They are trained as a policy with one action, so that observations are encoded as for any other policy.

    Args:
        space: The observations'.
        settings: The keys of a config's `model` that say how to read those.
        rows: The log.
        choices: What was done in it, and what the policy would do.
        gamma: The discount.
        seed: Seeds the weights.
        steps: The number of updates.
    """

    def __init__(
        self,
        space: Space,
        settings: Mapping[str, Nest],
        rows: LoggedSteps,
        choices: Choices,
        gamma: float,
        seed: int,
        steps: int,
    ) -> None:
        self._rows, self._choices, self._calls = rows, choices, -(-steps // _UPDATES_PER_CALL)
        made = build_tf_policy(
            "QEnsemble",
            get_default_config=_QConfig,
            make_model=lambda *_: _QModel(
                space, settings, choices.logged.shape[1], _WIDTH * (1 + (len(rows) >= _LONG_LOG))
            ),
            loss_fn=_loss,
            optimizer_fn=lambda policy, config: policy.adam(beta_2=0.99),
            mixins=[TargetNetwork],
        )
        fields = {"model": settings, "seed": seed, "tau": 0.2, "lr": [[0, 3e-3], [steps, 1e-4]]}
        seen = without_mask(space)
        fields["normalize_observations"] = any(each.is_normalizable for each in features_of(seen, settings))
        self._policy = made(seen, gym_spaces.Discrete(1), fields)
        fit_normalizers(self._policy.codec, [rows])

        # Each head learns (value - offset) / scale: costs can dwarf what an action changes (see `RewardCentering`).
        self._gammas = np.array([0, min(gamma, 1 - max(1 - gamma, 0.01) ** 0.5), gamma])
        rewards, goes_on = rows.columns["rewards"].astype(float)[:, None], ~rows.columns["terminateds"][:, None]
        shares = 1 - self._gammas * goes_on  # [N, heads]
        self._offsets = rewards.mean() / np.maximum(shares.mean(0), 1e-6)
        centred = rewards - self._offsets * shares
        spreads = centred.std(0) / np.sqrt(np.maximum(1 - self._gammas**2 * goes_on.mean(), 0.1))
        self._scales = np.where(spreads > 1e-6 * abs(rewards).mean(), spreads, abs(rewards).mean() or 1.0)
        self._pay, for_ever = centred / self._scales, centred / self._scales / np.maximum(shares, 1e-6)
        self._limits = {"least": for_ever.min(0), "most": for_ever.max(0)}

    def learn(self, counts: np.ndarray, groups: np.ndarray, rng: np.random.Generator) -> None:
        """Fits the members. Each counts a row as often as `counts` [G, K] says for that row's group in `groups` [N]."""
        rows, choices, usable = self._rows, self._choices, np.flatnonzero(self._choices.is_usable)
        for _ in range(self._calls):
            index = rng.choice(usable, _UPDATES_PER_CALL * _BATCH_SIZE)
            batch = {name: np.tile(limit, (len(index), 1)) for name, limit in self._limits.items()}
            batch |= {"obs": take(rows.observations, index), "choices": choices.logged[index], "pay": self._pay[index]}
            batch["new_obs"] = rows.new_obs(index)
            batch["new_choices"] = choices.next[rng.integers(len(choices.next), size=len(index)), index]
            batch["onward"] = self._gammas * ~rows.columns["terminateds"][index, None]
            batch["counts"] = counts[groups[index]].astype(np.float32)
            self._policy.learn_on_batch(batch, minibatch_size=_BATCH_SIZE, shuffle=False)

    def features(self, obs: Nest, choices: np.ndarray) -> np.ndarray:
        """[K, B, D] for observations and `choices` [B, F]: a constant 1, any few inputs, and both hidden layers."""

        def features(obs: Nest, choices: tf.Tensor) -> tf.Tensor:
            inputs, *hidden = self._policy.model.layer_outputs(self._policy.codec.encode_obs(obs), choices)
            linear = [tf.repeat(inputs, MEMBERS, 0)] if inputs.shape[-1] <= _WIDTH else []
            return tf.concat([tf.ones_like(hidden[0][..., :1]), *linear, *hidden], -1)

        return self._policy.parts.compiler.run("features", features, obs, choices, free_axes=1).astype(float)

    def weights(self, size: int) -> np.ndarray:
        """[K, D]: what turns `size` features into the networks' own values, in the data's rewards."""
        kernel, bias = (each[..., -1] * self._scales[-1] for each in self._policy.model.head.get_weights())
        return np.hstack([bias + self._offsets[-1], np.zeros((MEMBERS, size - kernel.shape[1] - 1)), kernel])
