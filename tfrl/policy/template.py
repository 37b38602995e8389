"""`build_tf_policy`: a `Policy` class from functions and mixins."""

import dataclasses
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import keras
import tensorflow as tf
from gymnasium import Space
from typing_extensions import TypeVar

from tfrl.config import Config
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, suggest
from tfrl.models.distributions import ActionDistribution
from tfrl.nests import Nest
from tfrl.policy.descent import Loss, Objective
from tfrl.policy.hooks import Hooks
from tfrl.policy.policy import Policy

# The types that the hooks state for their `policy` and `config`. The class that is made counts as a `P`.
P = TypeVar("P", bound=Policy, default=Policy)
C = TypeVar("C", bound=Config, default=Config)
SetUp: TypeAlias = Callable[[P, Space, Space, C], object]
LossFn: TypeAlias = Callable[[P, keras.Model, type[ActionDistribution], SampleBatch], Loss | tf.Tensor]
Objectives: TypeAlias = keras.Optimizer | Objective | Mapping[str, keras.Optimizer | Objective]


def build_tf_policy(
    name: str,
    *,
    loss_fn: LossFn[P] | Mapping[str, LossFn[P]] | None = None,
    get_default_config: Callable[[], C | Mapping[str, object]] | None = None,
    validate_spaces: SetUp[P, C] | None = None,
    before_init: SetUp[P, C] | None = None,
    make_model: SetUp[P, C] | None = None,
    action_distribution_fn: Callable[[P, keras.Model, SampleBatch], object] | None = None,
    extra_action_out_fn: Callable[[P, SampleBatch, Nest], Mapping[str, Nest]] | None = None,
    postprocess_fn: Callable[[P, SampleBatch], Mapping[str, Nest]] | None = None,
    stats_fn: Callable[[P, SampleBatch], Mapping[str, tf.Tensor]] | None = None,
    before_loss_init: SetUp[P, C] | None = None,
    optimizer_fn: Callable[[P, C], Objectives] | None = None,
    after_init: SetUp[P, C] | None = None,
    mixins: Sequence[type] | None = None,
) -> type[P]:
    """Makes a `Policy` class from functions, the hooks. Every built-in policy is made this way.

    Making a policy runs `validate_spaces`, `before_init` and `make_model`, sets up exploration, and then runs each
    mixin's `setup()`, `before_loss_init`, `optimizer_fn` and `after_init`. It runs no loss and moves no state.

    The hooks that act, postprocess and learn are traced, as by `tf.function`, so they must return their results, and
    their Python code runs only while tracing. A Python `if` or `for` on a tensor works through AutoGraph, which cannot
    read a function that has `:=` in a comparison or a call. The setting `compile="eager"` turns tracing off.

    Hooks and mixins may set any attribute on the policy except `parts`. For type checkers, annotate a hook's `policy`
    as `tfrl.Policy[MyConfig]`, or with a mixin as `tfrl.TargetNetwork[MyConfig]`. The class then counts as that type.

    Args:
        name: The class's name.
        loss_fn: Takes `(policy, model, dist_class, batch)`, and returns a scalar or a `Loss`. For several objectives,
            give a dict of such functions, which run in order. Leave it out if a mixin overrides `update`.
        get_default_config: Takes nothing, and returns a `Config`, or a dict of further settings and their defaults. An
            algorithm's config gains these settings, and keeps its own class.
        validate_spaces: Takes `(policy, obs_space, action_space, config)`, and raises if the spaces do not suit.
        before_init: Takes the same four arguments, before there is a model.
        make_model: Takes the same four, and returns a `keras.Model`, which becomes `policy.model`. The default is
            `tfrl.models.ActorCritic`. Call any layer here that only a loss would call, so that it is built. A `model`
            setting gives a warning if this hook does not read `config.model`.
        action_distribution_fn: Takes `(policy, model, batch)`, and returns the `ActionDistribution` or TensorFlow
            Probability distribution to act from. By default it is made from the model's outputs.
        extra_action_out_fn: Takes `(policy, batch, model_out)`, and returns a dict of further columns `[B, ...]` to
            record while acting.
        postprocess_fn: Takes `(policy, fragment)`, and returns the fragment `[T, N, ...]` with further columns. Only
            those columns and changed rewards are kept, on-policy and through replay.
        stats_fn: Takes `(policy, batch)`, and returns a dict of scalars to report with each update.
        before_loss_init: Takes the same four as `make_model`, once the model, exploration and mixins are ready.
        optimizer_fn: Takes `(policy, config)`, and returns a Keras optimizer or an `Objective`, or a dict of those
            under the names of `loss_fn`. The default is `policy.adam()`, which follows `lr` and its schedule. An `lr`
            that is set, and that this hook does not read, is refused.
        after_init: Takes the same four as `make_model`, and runs last.
        mixins: Classes that come before `Policy` in the method resolution order. Their `setup()` is called, and their
            `__init__` is not.

    Returns:
        The new class. Give it to an algorithm as `policy_class`, or vary it with `with_updates`.

    Example:
        ```python
        def add_returns(policy, fragment):
            return {**fragment, "returns": tfrl.returns_to_go(fragment, policy.config.gamma)}

        def loss_fn(policy, model, dist_class, batch):
            dist = dist_class.from_logits(model(batch["obs"], training=True))
            return -tf.reduce_mean(dist.logp(batch["actions"]) * batch["returns"])

        MyPolicy = tfrl.build_tf_policy("MyPolicy", postprocess_fn=add_returns, loss_fn=loss_fn)
        tfrl.VPG("CartPole-v1", policy_class=MyPolicy).train()
        ```
    """
    hooks = dict(locals())
    return _make_class(hooks.pop("name"), Hooks(), hooks)


def _make_class(name: str, base: Hooks, changes: dict[str, Nest], parent: type[Policy] | None = None) -> type[Nest]:
    if not isinstance(name, str):
        raise ConfigError(f"The first argument of build_tf_policy is the class's name, not {name!r}.")
    known = [field.name for field in dataclasses.fields(Hooks)]
    for key, value in changes.items():
        if key not in known:
            raise ConfigError(f"build_tf_policy has no argument {key!r}. {suggest(key, known)}")
        if key == "mixins" and not isinstance(value, Sequence | None):
            raise ConfigError(f"mixins must be a list of classes, not {value!r}.")
        several = value if key == "mixins" else value.values() if isinstance(value, Mapping) else [value]
        if value is not None and not all(callable(each) for each in several):
            raise ConfigError(f"{key} must be {'classes' if key == 'mixins' else 'a function'}, not {value!r}.")
    hooks = dataclasses.replace(base, **changes)
    hooks = dataclasses.replace(hooks, mixins=tuple(hooks.mixins or ()))
    if isinstance(hooks.loss_fn, Mapping) and hooks.optimizer_fn is None:
        raise ConfigError(f"{name} has several losses, so it needs an optimizer_fn with an Objective for each.")
    if hooks.loss_fn is None and changes.get("optimizer_fn") is not None:
        raise ConfigError(f"{name} has an optimizer_fn but no loss_fn. A mixin can make its own in setup().")
    namespace = {
        "_hooks": hooks,
        # These pass over any that a mixin has.
        **{name: getattr(parent or Policy, name) for name in ("__init__", "model", "dist_class", "exploration")},
        "__module__": sys._getframe(2).f_globals.get("__name__"),  # noqa: SLF001  The caller's, for pickling.
        "with_updates": classmethod(_with_updates),
    }
    if parent is None:
        return type(name, (*hooks.mixins, Policy), namespace)
    # A hand-written subclass has methods of its own to keep, and with them its mixins.
    if not set(base.mixins) <= set(hooks.mixins):
        raise ConfigError(f"{parent.__name__} is a subclass, so a variant of it can add mixins but not remove them.")
    return type(name, (*(mixin for mixin in hooks.mixins if mixin not in base.mixins), parent), namespace)


def _with_updates(cls: type[Policy], name: str | None = None, **hooks: object) -> type[Policy]:
    """Makes a variant of this policy class.

    Args:
        name: The new class's name. By default it keeps this one's.
        **hooks: Arguments of `build_tf_policy`, each of which replaces this class's own.
    """
    if callable(declare := hooks.get("get_default_config")):

        def get_default_config() -> object:
            declared = declare()  # A dict holds further fields, beside those of the class that is varied.
            return cls.get_default_config().with_defaults_from(declared) if isinstance(declared, Mapping) else declared

        hooks["get_default_config"] = get_default_config
    is_from_template = cls.__bases__[-1] is Policy and "_hooks" in vars(cls)
    return _make_class(name or cls.__name__, cls._hooks, hooks, None if is_from_template else cls)
