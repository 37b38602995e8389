"""`PolicyNetwork`: a model of any kind, and the distribution that its outputs describe."""

import contextlib
from collections.abc import Callable, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests, spaces
from tfrl.codec.codec import Codec
from tfrl.data.sample_batch import GLOBAL_STATES, SampleBatch
from tfrl.errors import ConfigError
from tfrl.graph.compilation import call_traced
from tfrl.graph.variables import as_tf, first_copy
from tfrl.models import passes
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.distributions import ActionDistribution, distribution_class, tfd
from tfrl.models.layers import channels_first_convolutions, layers_in
from tfrl.models.rl_module import RLModule, mark_built, overrides
from tfrl.nests import Nest
from tfrl.policy.hooks import Function


class PolicyNetwork:
    """Hides whether the model is a plain Keras one or an `RLModule`, and whether a hook gives the distribution."""

    model: keras.Model
    dist_class: type[ActionDistribution]
    target_model: keras.Model | None = None

    def __init__(self, codec: Codec, next_seed: Callable[[], tf.Tensor], distribution_fn: Function | None) -> None:
        self._codec, self._next_seed, self._distribution_fn = codec, next_seed, distribution_fn
        self.initial_state: list[np.ndarray] = []
        self._num_variables = 0

    def make(self, make_model: Callable[[], object], may_turn_images: bool) -> keras.Model:
        """Adopts a new model, and gives it its images with the channels first if it would misread them otherwise."""
        model, images = self._as_model(make_model()), [each for each in self._codec.features if each.is_image]
        convolutions = channels_first_convolutions(model) if images and may_turn_images else []
        if not convolutions:
            return self.adopt(model)
        # Only building it shows whether it turns them round itself.
        depths = {each.encode(tf.constant(spaces.zeros(each.leaf))).shape[-1] for each in images}
        if _try(lambda: self.adopt(model)) and any(c.built and c.weights[0].shape[-2] in depths for c in convolutions):
            return model
        self._codec.gives_channels_first = True
        return self.adopt(make_model())

    def adopt(self, made: object) -> keras.Model:
        """Takes what `make_model` gave as the model to act with."""
        model = self._as_model(made)
        if isinstance(model, RLModule):
            self.initial_state = [np.asarray(part, np.float32) for part in nests.flatten(model.get_initial_state())]
            self.dist_class = model.get_train_action_dist_cls().bind(None, self._next_seed)
        else:
            self.dist_class = distribution_class(self._codec.action_space).bind(None, self._next_seed)
        self.model = self.built(model)
        self._num_variables = len(model.variables)
        return model

    def built(self, made: object) -> keras.Model:
        """What `make_model` gave, after a blank observation has passed through it so that Keras makes its variables."""
        model, codec, by_hook = self._as_model(made), self._codec, self._distribution_fn
        batch, out = self._blank_batch(), None
        # The scope discards what a training pass would change, such as Dropout's seed.
        with keras.StatelessScope():
            if isinstance(model, RLModule):
                out = model.forward_exploration(batch.copy())
                if codec.state_codec is not None:
                    batch = _with_global_state(batch, codec.state_codec, model, out)
                if overrides(model, "compute_values", ActorCritic if isinstance(model, ActorCritic) else RLModule):
                    model.compute_values(batch.copy())
                if not self.initial_state:
                    actions = nests.map_leaves(tf.constant, spaces.zeros(codec.action_space, 1))
                    _try(lambda: model.forward_train(SampleBatch(batch, actions=codec.encode_actions(actions))))
            elif by_hook is None:
                out = model(batch["obs"])
            elif not _try(lambda: model(batch["obs"])):
                _try(lambda: by_hook(model, batch))
        if isinstance(model, RLModule):
            mark_built(model)
        if by_hook is None:
            self.dist_class.from_logits(model_columns(out)["action_dist_inputs"])
        return model

    def is_steady(self) -> bool:
        """Whether the greedy pass draws no random numbers and moves no variable, as far as a made-up input shows."""
        model, batch, outputs = self.model, self._blank_batch(), []
        batch["obs"] = nests.map_leaves(lambda leaf: leaf + 1 if leaf.dtype.is_floating else leaf, batch["obs"])

        def run() -> None:
            out = model.forward_inference(batch.copy()) if isinstance(model, RLModule) else model(batch["obs"])
            outputs.append([np.asarray(leaf).tobytes() for leaf in nests.flatten(out) if tf.is_tensor(leaf)])

        with keras.StatelessScope() as scope:
            has_run = _try(run) and _try(run)
        # A recurrent layer draws its dropout masks in inference too, and then leaves them unused.
        cells = [layer.cell for layer in layers_in(model) if isinstance(layer, keras.layers.RNN)]
        idle = {id(each) for cell in cells for each in cell.variables} - {id(each) for each in model.weights}
        has_moved = any(scope.get_current_value(each) is not None for each in model.variables if id(each) not in idle)
        return not has_run or (outputs[0] == outputs[1] and not has_moved)

    def roles(self) -> dict[int, tuple[bool, bool]]:
        """For each trainable variable, by its `id`: (whether actions depend on it, whether values do)."""
        model, batch, variables = self.model, self._blank_batch(), self.model.trainable_variables
        if not isinstance(model, RLModule):
            return {}
        with keras.StatelessScope(), tf.GradientTape(persistent=True) as tape:
            out = model.forward_exploration(batch.copy())
            if self._codec.state_codec is not None:
                batch = _with_global_state(batch, self._codec.state_codec, model, out)
            outputs: list[Nest] = [out.get("action_dist_inputs", []), []]
            with contextlib.suppress(ConfigError):  # It may have no critic.
                outputs[1] = model.compute_values(batch)
        sources = [first_copy(as_tf(variable)) for variable in variables]
        acts, values = (tape.gradient(each, sources) for each in outputs)
        return {id(each): (a is not None, v is not None) for each, a, v in zip(variables, acts, values, strict=True)}

    def _blank_batch(self) -> SampleBatch:
        obs = nests.map_leaves(tf.constant, spaces.zeros(self._codec.observation_space, 1))
        return self._codec.encode_step(obs, [tf.constant(part[None]) for part in self.initial_state])

    def _as_model(self, made: object) -> keras.Model:
        if isinstance(made, keras.Layer) and not isinstance(made, keras.Model):
            made = keras.Sequential([made])
        if not isinstance(made, keras.Model):
            raise ConfigError(f"make_model must give a Keras 3 model (import keras), not {made!r}.")
        if any(isinstance(layer, keras.layers.RNN) and layer.stateful for layer in layers_in(made)):
            raise ConfigError("A layer with stateful=True would mix up episodes. Give an RLModule get_initial_state.")
        if isinstance(made, RLModule) and made.action_space is None:
            made.observation_space, made.action_space = self._codec.observation_space, self._codec.action_space
        return made

    @property
    def defers_values(self) -> bool:
        """Whether acting leaves the values out, because they are cheaper for a whole fragment afterwards."""
        return isinstance(self.model, RLModule) and self.model.get_actor_pass() is not None

    def forward(
        self, batch: SampleBatch, explore: bool, *, skip_critic: bool = False, with_output: bool = False
    ) -> tuple[ActionDistribution, Nest]:
        """(the distribution to act from, the model's output) for a network-ready batch.

        Where a hook gives the distribution, a plain model is called only `with_output`.
        """
        model, mask = self.model, batch.get("action_mask")
        dist_class, out = self.dist_class, None
        if isinstance(model, RLModule):
            run = model.forward_exploration if explore else model.forward_inference
            out = call_traced((model.get_actor_pass() if skip_critic else None) or run, batch.copy())
            chosen = model.get_exploration_action_dist_cls() if explore else model.get_inference_action_dist_cls()
            dist_class = chosen.bind(None, self._next_seed)
        elif self._distribution_fn is None or with_output:
            out = model(batch["obs"])
        if self._distribution_fn is None:
            inputs = tf.cast(model_columns(out)["action_dist_inputs"], self._codec.float_dtype)
            return dist_class.bind(mask).from_logits(inputs), out
        return self._masked(self._distribution_fn(model, batch.copy()), mask), out

    def _masked(self, dist: object, mask: tf.Tensor | None) -> ActionDistribution:
        if isinstance(dist, ActionDistribution):
            is_unmasked = mask is not None and dist.mask is None and dist.inputs is not None
            return type(dist).bind(mask).from_logits(dist.inputs) if is_unmasked else dist
        if not hasattr(dist, "log_prob"):
            raise ConfigError(f"action_distribution_fn must give a distribution, not {dist!r}.")
        if mask is None:
            return ActionDistribution(dist)
        if not isinstance(dist, tfd().Categorical):
            raise ConfigError("With an action_mask, action_distribution_fn must use policy.distribution(inputs, mask).")
        return self.dist_class.bind(mask).from_logits(dist.logits_parameter())

    def loss(self, loss_fn: Function, batch: SampleBatch, fitting: passes.LossContext) -> tuple[Nest, list[tf.Tensor]]:
        """(what a `loss_fn` makes of the model and a network-ready batch, what the model's last pass would add)."""
        model = (
            self.model if fitting.is_training or isinstance(self.model, RLModule) else passes.InferenceOnly(self.model)
        )
        passes.call_as(self.model, False, tuple)  # Makes Keras forget the added losses of earlier traces.
        with passes.within(fitting):
            result = loss_fn(model, self.dist_class.bind(batch.get("action_mask")), batch.copy())
        if len(self.model.variables) != self._num_variables:
            raise ConfigError(
                "The model made variables after the policy was built, and they would be neither trained nor "
                "saved. Call or build each of its layers once in make_model."
            )
        return result, passes.added_losses(self.model)


def model_columns(model_out: Nest) -> Mapping[str, Nest]:
    if isinstance(model_out, list | tuple):
        raise ConfigError("A plain Keras model must give one tensor. To give more, subclass tfrl.RLModule.")
    if isinstance(model_out, Mapping):
        return SampleBatch(model_out)
    return {} if model_out is None else {"action_dist_inputs": model_out}


def _with_global_state(batch: SampleBatch, codec: Codec, model: RLModule, acted: Nest) -> SampleBatch:
    """A blank batch as a centralised critic gets it, unless the model's values would not depend on that."""
    if (
        "vf_preds" in acted
        or not overrides(model, "compute_values")
        or _try(lambda: model.compute_values(batch.copy()))
    ):
        raise ConfigError(
            f"centralized_critic is set, but the values of {type(model).__name__} do not use the state. Give them in "
            'compute_values alone, not as vf_preds, and read batch["global_state"] there.'
        )
    batch = batch.copy()
    batch[GLOBAL_STATES["obs"]] = codec.encode_obs(
        nests.map_leaves(tf.constant, spaces.zeros(codec.observation_space, 1))
    )
    return batch


def _try(build_layers: Callable[[], object]) -> bool:
    """For passes that may need more than a blank batch has. Layers that stay unbuilt are reported later."""
    try:
        build_layers()
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError, tf.errors.OpError):
        return False
    return True
