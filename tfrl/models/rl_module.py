"""`RLModule`, a Keras model that can also give values and recurrent state, and how to run one on a fragment."""

import functools
import json
import warnings
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import migrations, nests, spaces
from tfrl.config.options import check_keys, chosen_keys, copy_plain
from tfrl.config.sections import MODEL_OPTIONS
from tfrl.data.returns import continues
from tfrl.data.sample_batch import GLOBAL_STATES, SampleBatch
from tfrl.errors import ConfigError, warn_idle
from tfrl.graph.compilation import call_traced
from tfrl.marker import is_marked, unmark
from tfrl.models import passes
from tfrl.models.distributions import ActionDistribution, distribution_class
from tfrl.models.recurrent import History
from tfrl.nests import Columns, Nest
from tfrl.spaces.lists import with_padding

_FORWARDS = ("forward_exploration", "forward_inference", "forward_train")


def _as_pass(method: Callable[..., Nest], is_training: bool) -> Callable[..., Nest]:
    """Wraps a forward method: a loss's own call of `forward_train` is in training mode, and nested calls inherit it."""

    @functools.wraps(method)
    def run(model: keras.Model, *args: Nest, **kwargs: Nest) -> Nest:
        context = passes.current_loss()
        if context is None:
            return passes.in_float32(method(model, *args, **kwargs))
        bound = functools.partial(method, model, **kwargs)
        if is_training and context.moves(model):
            return passes.training_pass(model, bound, *args)
        with passes.within(None):
            return passes.in_float32(bound(*args))

    run.is_pass = True  # type: ignore[attr-defined]
    return run


class RLModule(keras.Model):
    """A Keras model that can also give values and a recurrent state. It maps a dict of columns to a dict of columns.

    Write any one of the three `forward_` methods, and the others follow it. Each gets the encoded `obs`, and returns
    `action_dist_inputs`, with `vf_preds` if the model has a critic.

    The model keeps no state between calls. A recurrent one defines `get_initial_state`, gets `state_in` as a list of
    `[B, ...]` tensors, and returns `state_out`. While acting, `obs` is `[B, ...]`. In training it is `[B, T, ...]`,
    with the state before each sequence. No sequence crosses the end of an episode, so a layer needs no resets.

    Args:
        observation_space: The environment's observations.
        action_space: The environment's actions. If it is None, the policy fills in both spaces.
        model_config: Any settings, which are kept as `self.model_config`.
        **kwargs: Those of `keras.Model`.

    Example:
        ```python
        class TwoHeads(tfrl.RLModule):
            def __init__(self, obs_space, action_space):
                super().__init__(obs_space, action_space)
                self.hidden = keras.layers.Dense(64, "tanh")
                self.logits, self.value = keras.layers.Dense(int(action_space.n)), keras.layers.Dense(1)

            def forward_train(self, batch):
                features = self.hidden(batch["obs"])
                return {"action_dist_inputs": self.logits(features), "vf_preds": self.value(features)[:, 0]}

        MyPolicy = tfrl.PPOPolicy.with_updates(make_model=lambda policy, obs, actions, config: TwoHeads(obs, actions))
        tfrl.PPO("CartPole-v1", policy_class=MyPolicy).train()
        ```
    """

    def __init__(
        self,
        observation_space: gym_spaces.Space | None = None,
        action_space: gym_spaces.Space | None = None,
        model_config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.observation_space, self.action_space = observation_space, action_space
        self.model_config = copy_plain(dict(model_config or {}))

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        _wrap_passes(cls)

    def __call__(self, *args: Nest, **kwargs: Nest) -> Nest:
        if args and isinstance(args[0], History):
            return _unrolled(self, *args, **kwargs)
        context = passes.current_loss()
        if context is not None and kwargs.get("training") and not context.is_training:
            kwargs["training"] = False
        with passes.within(None):
            out = super().__call__(*args, **kwargs)
        if context is not None and kwargs.get("training"):
            context.note_training_pass(self)
        return passes.in_float32(out)

    def forward_inference(self, batch: Mapping[str, Nest]) -> Columns:
        """The pass for acting without exploration, and for serving.

        Args:
            batch: The encoded `obs`, and for a recurrent model `state_in`.
        """
        return self._forward(batch)

    def forward_exploration(self, batch: Mapping[str, Nest]) -> Columns:
        """The pass for sampling.

        Args:
            batch: The encoded `obs`, and for a recurrent model `state_in`.
        """
        return self._forward(batch)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        """The pass for losses. It runs in training mode when a loss that moves this model calls it.

        Args:
            batch: The batch that the loss gets, with `obs`, and for a recurrent model `state_in`.
        """
        return self._forward(batch)

    def _forward(self, batch: Mapping[str, Nest]) -> Columns:
        for name in _FORWARDS:
            if overrides(self, name):
                return call_traced(getattr(self, name), batch)
        if overrides(self, "call"):
            return {"action_dist_inputs": self(batch["obs"])}
        raise ConfigError(f"{type(self).__name__} must define one of {', '.join(_FORWARDS)}.")

    def get_actor_pass(self) -> Callable[[Mapping[str, Nest]], Columns] | None:
        """A cheaper pass for sampling that gives no values, or None. `compute_values` then supplies them afterwards."""
        return None

    def compute_values(self, batch: Mapping[str, Nest]) -> tf.Tensor:
        """Gives the value of each observation: `[B]`, or `[B, T]` for sequences. By default it is a pass's `vf_preds`.

        Args:
            batch: As for the `forward_` methods. With `centralized_critic` it also has `global_state`.
        """
        for name in _FORWARDS:
            if "vf_preds" in (out := call_traced(getattr(self, name), batch)):
                return out["vf_preds"]
        raise ConfigError(f"{type(self).__name__} gives no values. Define compute_values, or return vf_preds.")

    def get_initial_state(self) -> list[np.ndarray]:
        """The state at the start of an episode, without a batch axis. Empty unless the model is recurrent."""
        return []

    def get_inference_action_dist_cls(self) -> type[ActionDistribution]:
        """The class that reads the outputs of `forward_inference`. By default it is the one for training."""
        return self.get_train_action_dist_cls()

    def get_exploration_action_dist_cls(self) -> type[ActionDistribution]:
        """The class that reads the outputs of `forward_exploration`. By default it is the one for training."""
        return self.get_train_action_dist_cls()

    def get_train_action_dist_cls(self) -> type[ActionDistribution]:
        """The class that reads `action_dist_inputs`. By default the action space's usual one."""
        if self.action_space is None:
            raise ConfigError(f"Pass the action space to {type(self).__name__}'s super().__init__().")
        return distribution_class(self.action_space)

    def build(self, input_shape: Nest) -> None:
        """Does nothing, since each layer builds itself when it is first called.

        Args:
            input_shape: Not used.
        """

    def call(self, obs: Nest, training: bool = False) -> tf.Tensor:
        """Gives the distribution inputs, as a plain Keras model does.

        Args:
            obs: Encoded observations.
            training: Whether to run `forward_train` in place of `forward_inference`.
        """
        if len(self.get_initial_state()):
            raise ConfigError(
                "A recurrent model needs its state as well as observations. "
                'Use model.forward_train(train_batch)["action_dist_inputs"], or in a loss that learns from replay, '
                'model(tfrl.models.history(train_batch, "obs")).'
            )
        forward = self.forward_train if training else self.forward_inference
        return call_traced(forward, {"obs": obs})["action_dist_inputs"]


def _unrolled(model: RLModule, seen: History, training: bool = False) -> tf.Tensor:
    if training:
        out = passes.training_pass(model, model.forward_train, seen.batch.copy())
    else:
        with passes.within(None):
            out = call_traced(model.forward_train, seen.batch.copy())
    return seen.pick(out["action_dist_inputs"])


def _wrap_passes(cls: type[RLModule]) -> None:
    for name in (*_FORWARDS, "compute_values"):
        method = getattr(cls, name)
        if not hasattr(method, "is_pass"):
            setattr(cls, name, _as_pass(method, name == "forward_train"))


_wrap_passes(RLModule)


class SaveableModule(RLModule):
    """An `RLModule` that a `.keras` file can rebuild from its spaces, `model_config` and keyword `arguments`."""

    def __init__(self, *args: Nest, arguments: Mapping[str, object], **kwargs: Nest) -> None:
        super().__init__(*args, autocast=False, **kwargs)
        self._arguments = dict(arguments)
        self._revision = migrations.REVISION  # Of the names that its `.keras` file gives its layers.

    def get_config(self) -> dict[str, Nest]:
        assert self.observation_space is not None and self.action_space is not None
        seen = with_padding(self.observation_space, self.model_config.get("max_lengths", {}))
        settings = {
            "spaces": [spaces.to_json(seen), spaces.to_json(self.action_space)],
            "policy": self.dtype_policy.name,
            "normalized": is_marked(self),
            "revision": self._revision,
        }
        return settings | {
            "model_config": json.loads(json.dumps(self.model_config, default=_refuse_object)),
            "arguments": dict(self._arguments),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Nest]) -> Self:
        usual = keras.config.dtype_policy()
        keras.config.set_dtype_policy(config["policy"])  # Its layers take theirs from there.
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):  # They were given when it was made.
                model = cls(*map(spaces.from_json, config["spaces"]), config["model_config"], **config["arguments"])
        finally:
            keras.config.set_dtype_policy(usual)
        if not config.get("normalized"):
            unmark(model)
        model.__dict__.update(migrations.old_layer_names(vars(model), config), _revision=config.get("revision", 0))
        return model


class TrainPassModule(SaveableModule):
    """A module whose other passes always call `forward_train`, so a subclass can extend one through `super()`."""

    def _forward(self, batch: Mapping[str, Nest]) -> Columns:
        return call_traced(self.forward_train, batch)


def _refuse_object(value: object) -> None:
    raise ConfigError(f"A .keras file cannot hold {value!r}, which is in the model's settings.")


def overrides(model: RLModule, name: str, base: type[RLModule] = RLModule) -> bool:
    """Whether the model's class replaces the method `name` of `base`."""
    return getattr(type(model), name) is not getattr(base, name)


def mark_built(model: RLModule) -> None:
    """Sets `built`, which `summary` needs. Keras sets it only in `__call__`, which the `forward_` methods bypass."""
    for layer in (model, *model.layers):
        layer.built = layer.built or layer is model or bool(layer.weights)


def full_model_config(given: Mapping[str, Nest] | None) -> dict[str, Nest]:
    """A partial `model` dict, checked and merged with the defaults."""
    return check_keys(MODEL_OPTIONS, given or {}, "model")


def warn_of_idle(given: Mapping[str, Nest] | None, reasons: Mapping[str, str]) -> None:
    """Warns of each setting that was `given` but has no effect. `reasons` says why, by name."""
    for name in sorted(chosen_keys(given or {}, MODEL_OPTIONS) & reasons.keys()):
        warn_idle(f"model.{name}", reasons[name])


def fragment_values(model: RLModule, fragment: SampleBatch) -> tuple[tf.Tensor, tf.Tensor]:
    """The values of `obs` and of `new_obs`, [T, N] each.

    Args:
        model: A model with a critic.
        fragment: The time-major batch that `postprocess_fn` gets.
    """
    values = fragment["vf_preds"] if "vf_preds" in fragment else values_of(model, fragment, "obs")
    following = tf.concat([values[1:], values_of(model, fragment, "new_obs", slice(-1, None))], 0)
    # Inside the fragment, only an episode that is cut short needs another pass, and that is rare.
    cut = fragment["loss_mask"] & ~continues(fragment) & ~fragment["terminateds"]
    return values, tf.cond(
        tf.reduce_any(cut[:-1]),
        lambda: tf.where(cut, values_of(model, fragment, "new_obs"), following),
        lambda: following,
    )


def fragment_outputs(model: RLModule, fragment: SampleBatch) -> Columns:
    """What the model's `forward_exploration` gives for each step, with its present weights: [T, N, ...].

    Args:
        model: Any `RLModule`. A recurrent one starts each step from its recorded state.
        fragment: The time-major batch that `postprocess_fn` gets.
    """
    shape = tf.shape(fragment["loss_mask"])
    out = call_traced(model.forward_exploration, _steps_as_rows(model, fragment, "obs", slice(None)))
    return nests.map_leaves(lambda leaf: tf.reshape(leaf, [shape[0], shape[1], *leaf.shape[1:]]), dict(out))


def values_of(model: RLModule, fragment: SampleBatch, name: str, steps: slice = slice(None)) -> tf.Tensor:
    """The values of some steps of the column `name`, which is "obs" or "new_obs"."""
    values = one_value_each(call_traced(model.compute_values, _steps_as_rows(model, fragment, name, steps)))
    return tf.reshape(values, tf.shape(fragment["loss_mask"][steps]))


def _steps_as_rows(model: RLModule, fragment: SampleBatch, name: str, steps: slice) -> SampleBatch:
    """Flattens some steps [T, N, ...] to a batch [T x N, ...], each row with its recorded state."""

    def rows(column: Nest) -> Nest:
        return nests.map_leaves(lambda leaf: tf.reshape(leaf[steps], [-1, *leaf.shape[2:]]), column)

    batch = SampleBatch(obs=rows(fragment[name]))
    if len(model.get_initial_state()):
        batch["state_in"] = rows(fragment["state_in" if name == "obs" else "state_out"])
    if GLOBAL_STATES[name] in fragment:
        batch[GLOBAL_STATES["obs"]] = rows(fragment[GLOBAL_STATES[name]])
    if fragment.raw is not None:
        batch.raw = {**batch, "obs": rows(fragment.raw[name])}
    return batch


def one_value_each(values: tf.Tensor) -> tf.Tensor:
    """A model's values as [B]. A trailing axis of 1 would broadcast against rewards unnoticed."""
    return tf.cast(tf.squeeze(values, -1) if values.shape.rank == 2 else values, tf.float32)
