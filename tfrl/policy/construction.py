"""The hooks of a policy class, and the order in which they build a policy."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

import keras
import numpy as np
import tensorflow as tf

from tfrl.data import spaces
from tfrl.data.normalizers import ObservationNormalizer, RewardNormalizer
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, warn_idle
from tfrl.exploration.factory import make_exploration
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.distributions import distribution_class
from tfrl.models.rl_module import RLModule
from tfrl.policy import acting
from tfrl.policy.objectives import make_descents
from tfrl.policy.variables import as_tf

if TYPE_CHECKING:
    from tfrl.policy.policy import Policy

Hook = Callable[..., Any] | None


@dataclasses.dataclass(frozen=True)
class Hooks:
    """The arguments of `build_tf_policy`."""

    loss_fn: Hook | Mapping[str, Callable[..., Any]] = None
    get_default_config: Hook = None
    validate_spaces: Hook = None
    before_init: Hook = None
    make_model: Hook = None
    action_distribution_fn: Hook = None
    extra_action_out_fn: Hook = None
    postprocess_fn: Hook = None
    stats_fn: Hook = None
    before_loss_init: Hook = None
    optimizer_fn: Hook = None
    after_init: Hook = None
    mixins: tuple[type, ...] = ()


def build(policy: "Policy") -> None:
    """Runs the hooks in their order. No loss runs, and no state moves."""
    hooks, config = policy._hooks, policy.config

    def call(hook: Hook) -> None:
        if hook is not None:
            hook(policy, policy.observation_space, policy.action_space, config)

    call(hooks.validate_spaces)
    policy.codec = policy._make_codec()
    call(hooks.before_init)
    _add_normalizers(policy)
    policy.model = make_model(policy)
    policy._variables.add_all("model", policy.model.variables, "shared")
    policy._num_model_variables = len(policy.model.variables)
    policy.exploration = make_exploration(policy, config.exploration_config)
    for mixin in hooks.mixins:
        if hasattr(mixin, "setup"):
            mixin.setup(policy)
    call(hooks.before_loss_init)
    if hooks.loss_fn is not None:
        objectives = policy.adam() if hooks.optimizer_fn is None else hooks.optimizer_fn(policy, config)
        policy._descents = make_descents(policy, hooks.loss_fn, objectives)
    for descent in policy._descents:
        policy._variables.add_all(f"optimizer/{descent.name or 'loss'}", descent.optimizer.variables, "learner")
    call(hooks.after_init)
    _register_strays(policy)


def _add_normalizers(policy: "Policy") -> None:
    codec, config = policy.codec, policy.config
    if config.get("normalize_observations"):
        codec.obs_normalizer = ObservationNormalizer(codec.seen_leaves, policy.add_variable)
        if not codec.obs_normalizer.moments:
            warn_idle("normalize_observations", "it applies to Box observations, and bytes of images are only scaled")
    if config.get("normalize_rewards"):
        codec.reward_normalizer = RewardNormalizer(config.gamma, policy.add_variable)


def make_model(policy: "Policy") -> keras.Model:
    """A new model with all its variables. The first also fixes `policy.dist_class` and the initial state."""
    hook, config = policy._hooks.make_model, policy.config
    observation_space, action_space = policy.observation_space, policy.action_space
    if hook is None:
        model = ActorCritic(observation_space, action_space, config.model)
    else:
        model = hook(policy, observation_space, action_space, config)
    if isinstance(model, keras.Layer) and not isinstance(model, keras.Model):
        model = keras.Sequential([model])
    if not isinstance(model, keras.Model):
        raise ConfigError(f"make_model must give a Keras 3 model (import keras), not {model!r}.")
    if isinstance(model, RLModule):
        if model.action_space is None:
            model.observation_space, model.action_space = observation_space, action_space
        policy._initial_state = [np.asarray(part, np.float32) for part in tf.nest.flatten(model.get_initial_state())]
        policy.dist_class = model.get_train_action_dist_cls().bind(None, policy.next_seed)
    else:
        policy.dist_class = distribution_class(action_space).bind(None, policy.next_seed)
    if config.model.get("use_lstm") and not policy.is_recurrent:
        raise ConfigError(f"model.use_lstm is set, but the model of {type(policy).__name__} is not recurrent.")
    if not type(model).__module__.startswith("tfrl."):  # Ours are built as they are made.
        _build_layers(policy, model)
    return model


def _build_layers(policy: "Policy", model: keras.Model) -> None:
    """Passes a blank observation through a user's model, so that Keras makes its variables."""
    obs = tf.nest.map_structure(tf.constant, spaces.zeros(policy.observation_space, 1))
    batch = acting.model_batch(policy, obs, [tf.constant(part[None]) for part in policy._initial_state])
    by_hook = policy._hooks.action_distribution_fn
    out: Any = None
    # The scope discards what a training pass would change, such as Dropout's seed.
    with keras.StatelessScope():
        if isinstance(model, RLModule):
            out = model.forward_exploration(batch.copy())
            if model._overrides("compute_values"):
                model.compute_values(batch.copy())
            if not policy.is_recurrent:
                actions = tf.nest.map_structure(tf.constant, spaces.zeros(policy.action_space, 1))
                _try(lambda: model.forward_train(SampleBatch(batch, actions=policy.codec.encode_actions(actions))))
        elif by_hook is None:
            out = model(batch["obs"])
        elif not _try(lambda: model(batch["obs"])):
            _try(lambda: by_hook(policy, model, batch))
    if isinstance(model, RLModule):
        model._mark_built()
    if by_hook is None:
        policy.dist_class.from_logits(acting.model_columns(out)["action_dist_inputs"])


def _try(build_layers: Callable[[], Any]) -> bool:
    """For passes that may need more than a blank batch has. Layers that stay unbuilt are reported later."""
    try:
        build_layers()
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError):
        return False
    return True


def _register_strays(policy: "Policy") -> None:
    """Checkpoints the models, variables and optimizers that hooks hung on the policy without registering them."""
    known = {id(variable) for variable in policy._variables.by_name.values()}
    owned = [(f"objective/{descent.name}", descent.variables) for descent in policy._descents]
    for name, attribute in vars(policy).items():
        is_nest = type(attribute) in (list, tuple, dict) and not name.startswith("_")
        for index, value in enumerate(tf.nest.flatten(attribute) if is_nest else [attribute]):
            prefix = f"attribute/{name}/{index}"
            if isinstance(value, keras.Layer | keras.Optimizer):
                owned.append((prefix, value.variables))
            elif isinstance(value, keras.Variable | tf.Variable):
                owned.append((prefix, [value]))
    for prefix, variables in owned:
        for index, variable in enumerate(map(as_tf, variables)):
            if id(variable) not in known:
                known.add(id(policy.add_variable(f"{prefix}/{index}", variable, "shared")))
