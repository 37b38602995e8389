"""`Policy`: acts, postprocesses and learns from a batch."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import keras
import numpy as np
import tensorflow as tf
import tree
from gymnasium import spaces as gym_spaces

from tfrl import checkpoint, schedules
from tfrl.checkpoint import PathLike
from tfrl.config import Config, Option
from tfrl.data import control_flow, seeds
from tfrl.data.codec import Codec
from tfrl.data.sample_batch import SampleBatch, map_leaves
from tfrl.errors import ConfigError
from tfrl.exploration.base import Exploration
from tfrl.models.distributions import ActionDistribution
from tfrl.policy import acting, construction, export, inputs, learning, postprocessing, saving, signatures
from tfrl.policy.compilation import Compiler
from tfrl.policy.objectives import SKIPPED, Descent
from tfrl.policy.variables import SCOPES, Variables
from tfrl.schedules import Schedule

_COUNT = Option(None, kind=int | None, low=1)


class Policy:
    """The base of the classes that `build_tf_policy` makes. It knows nothing of environments or loops.

    Its public methods take and give NumPy data in the environment's terms. `update`, `should_stop`,
    `after_updates`, `distribution` and `next_seed` are tensor methods, for hooks and mixins.
    `runner_index` says which of the remote runners holds this copy, from 0; on the learner it is None.
    """

    _hooks: ClassVar[construction.Hooks] = construction.Hooks()

    model: keras.Model
    codec: Codec
    exploration: Exploration
    dist_class: type[ActionDistribution]

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        config: Config | Mapping[str, Any] | None = None,
        *,
        runner_index: int | None = None,
    ) -> None:
        if not isinstance(config, Config):
            config = self.get_default_config()._set(config or {})
        elif not config._frozen or config.policy_class is not type(self):
            config = config.copy()
            config._adopt(type(self))
        self.config: Any = config._frozen_copy()
        self.observation_space, self.action_space = observation_space, action_space
        self.runner_index = runner_index
        self._compiler = Compiler(self.config.compile)
        self._variables = Variables()
        self._descents: list[Descent] = []
        self._initial_state: list[np.ndarray] = []
        self._num_model_variables = 0
        self.timestep = self._variables.timestep  # Environment steps sampled; schedules follow it.
        self._num_updates = self.add_variable("counters/updates", 0, "learner")
        seed: Any = self.config.seed
        holder = 0 if runner_index is None else runner_index + 1
        self._acting_seeds = self.add_variable("acting_seeds", seeds.new_stream(seed, 0, holder), "runner")
        self._learning_seeds = self.add_variable("learning_seeds", seeds.new_stream(seed, 1), "learner")
        with seeds.seeded_layers(seeds.derive(seed, 2)):
            construction.build(self)

    @classmethod
    def get_default_config(cls) -> Config:
        """The fields that this class reads, with their defaults."""
        declared = {} if cls._hooks.get_default_config is None else cls._hooks.get_default_config()
        if not isinstance(declared, Config | Mapping):
            raise ConfigError(f"get_default_config must give a Config or a dict, not {declared!r}.")
        config, fields = (declared.copy(), {}) if isinstance(declared, Config) else (Config(), declared)
        for mixin in cls._hooks.mixins:
            config._declare({k: v for k, v in getattr(mixin, "config_defaults", {}).items() if k not in config})
        for base in type(config).__mro__:  # The defaults that a user's class sets overrule an algorithm's.
            if not base.__module__.startswith("tfrl."):
                config._given.update(vars(base).get("_declared", ()))
        return config._extend(fields)

    @classmethod
    def with_updates(cls, name: str | None = None, **hooks: Any) -> type["Policy"]:
        """A variant of this class, with some arguments of `build_tf_policy` replaced."""
        raise NotImplementedError("Make policy classes with tfrl.build_tf_policy.")

    # Acting.

    @property
    def is_recurrent(self) -> bool:
        return bool(self._initial_state)

    def get_initial_state(self) -> list[np.ndarray]:
        """The recurrent state at the start of an episode, without a batch axis."""
        return [part.copy() for part in self._initial_state]

    def compute_actions(
        self, obs_batch: Any, state_batches: list[Any] | None = None, *, explore: bool = True
    ) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """(actions, the next state, further columns) for a batch of raw observations."""

        def act(obs: Any, state: list[tf.Tensor]) -> dict[str, Any]:
            return acting.act(self, obs, state, [], seeds.advance(self._acting_seeds) if explore else None)[0]

        arguments = inputs.observations(self, obs_batch, state_batches)
        extra = self._compiler.run(("act", bool(explore)), act, *arguments, free_axes=1)
        return extra.pop("actions"), extra.pop("state_out", []), extra

    def compute_single_action(
        self, obs: Any, state: list[Any] | None = None, *, explore: bool = True
    ) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """`compute_actions` without the batch axis."""
        obs = map_leaves(lambda leaf: leaf[None], self.codec.check_obs(obs, lead=0))
        if state is not None and len(state):
            inputs.check_state(self, [np.asarray(part) for part in state], "state")
            state = [np.asarray(part)[None] for part in state]
        return map_leaves(lambda leaf: leaf[0], self.compute_actions(obs, state, explore=explore))

    def compute_log_likelihoods(
        self, actions: Any, obs_batch: Any, state_batches: list[Any] | None = None
    ) -> np.ndarray:
        """The log-probability [B] of `actions` under the policy's distribution, before any exploration."""

        def logp(actions: Any, obs: Any, state: list[tf.Tensor]) -> tf.Tensor:
            dist, _ = acting.forward(self, acting.model_batch(self, obs, state), explore=True)
            return dist.logp(self.codec.encode_actions(actions))

        obs, state = inputs.observations(self, obs_batch, state_batches)
        actions = self.codec.check_batch({"sampled_actions": actions, "obs": obs})["sampled_actions"]
        return self._compiler.run("logp", logp, actions, obs, state, free_axes=1)

    def distribution(self, inputs: Any, action_mask: Any = None) -> ActionDistribution:
        """The action distribution that a model's outputs describe, under a mask."""
        return self.dist_class.bind(action_mask).from_logits(inputs)

    # Learning.

    def postprocess_trajectory(self, batch: Mapping[str, Any]) -> SampleBatch:
        """`batch` with the columns that postprocessing adds: one trajectory [T, ...] or a fragment [T, N, ...]."""
        fragment, is_single = inputs.fragment(self, batch)
        added = self._compiler.run(
            ("postprocess", *fragment),
            lambda raw: postprocessing.added_columns(self, raw),
            fragment,
            free_axes=2,
        )
        if is_single:
            return SampleBatch(batch, **map_leaves(lambda leaf: leaf[:, 0], added))
        return SampleBatch(batch, **added, loss_mask=fragment["loss_mask"])

    def learn_on_batch(
        self,
        batch: Mapping[str, Any],
        *,
        num_epochs: int = 1,
        minibatch_size: int | None = None,
        shuffle: bool = True,
    ) -> dict[str, Any]:
        """Runs `update` on each minibatch for `num_epochs`, in one compiled call; by default once, on all rows.

        Returns {"learner_stats": means over the updates}, and "td_error" [B] if the loss gives one.
        """
        rows = inputs.rows(self, batch)
        count = len(tree.flatten(rows)[0])

        def learn(rows: dict[str, Any]) -> dict[str, Any]:
            epochs, size = (
                _COUNT.check(num_epochs, "num_epochs"),
                _COUNT.check(minibatch_size, "minibatch_size"),
            )
            return learning.packed(learning.run_updates(self, rows, epochs or 1, size, shuffle))

        key = ("learn", num_epochs, minibatch_size, shuffle, *rows)
        result = self._compiler.run(key, learn, rows, free_axes=0 if self.config.is_usual_batch(count) else 1)
        return learning.report(result, count)

    def update(self, batch: SampleBatch) -> dict[str, Any]:
        """One update on a network-ready minibatch; returns scalars to report. Mixins override it."""
        if not self._descents:
            raise ConfigError(f"{type(self).__name__} has no loss_fn, and no mixin that overrides update.")
        number = self._num_updates.assign_add(1)
        stats: dict[str, Any] = {}
        skipped = tf.constant(0.0)
        for descent in self._descents:
            stats |= descent.step(batch, number)
            skipped = tf.maximum(skipped, stats.pop(SKIPPED, 0.0))
            stats[f"{descent.name}_lr".lstrip("_")] = descent.optimizer.learning_rate
        return stats | {SKIPPED: skipped}

    def should_stop(self, stats: dict[str, tf.Tensor]) -> Any:
        """Whether to skip the rest of the epochs, given the last update's stats. Mixins override it."""
        return False

    def after_updates(self, stats: dict[str, tf.Tensor]) -> dict[str, Any]:
        """Runs after all epochs, given their mean stats; returns more to report. Mixins extend it."""
        return {}

    def compute_gradients(self, batch: Mapping[str, Any]) -> tuple[Any, dict[str, Any]]:
        """(unclipped gradients, {"learner_stats": ...}) for a whole batch. No weight changes.

        The gradients are a list in the order of the objective's variables, with zeros where the loss does not
        reach one; for several objectives, a dict of such lists.
        """

        def differentiate(rows: dict[str, Any]) -> Any:
            ready = learning.whole_batch(self, rows)
            gradients, stats = {}, self._hook_stats(ready)
            for descent in self._descents:
                found, own = descent.gradients(ready)
                pairs = zip(found, descent.variables, strict=True)
                gradients[descent.name] = [tf.zeros_like(v) if g is None else g for g, v in pairs]
                stats |= own
            stats.pop("td_error", None)
            return gradients.get("", gradients), {name: tf.cast(each, tf.float32) for name, each in stats.items()}

        gradients, stats = self._run_on_rows("gradients", differentiate, batch)
        return gradients, {"learner_stats": {name: float(value) for name, value in stats.items()}}

    def apply_gradients(self, gradients: Any) -> None:
        """Clips and applies what `compute_gradients` gave."""
        by_name = learning.checked_gradients(self._descents, gradients)
        self._compiler.run("apply", lambda given: [each.apply(given[each.name]) for each in self._descents], by_name)

    def compute_td_error(self, batch: Mapping[str, Any]) -> np.ndarray:
        """Each row's error [B], from the first loss that gives a `td_error`. Nothing is learned."""
        return self._run_on_rows("td_error", lambda rows: learning.td_error(self, rows), batch)

    def _run_on_rows(self, name: str, function: Callable[..., Any], batch: Mapping[str, Any]) -> Any:
        if not self._descents:
            raise ConfigError(f"{type(self).__name__} has no loss_fn, so it has no {name}.")
        rows = inputs.rows(self, batch)
        return self._compiler.run((name, *rows), function, rows, free_axes=1)

    def _hook_stats(self, batch: SampleBatch) -> dict[str, Any]:
        return (
            {}
            if self._hooks.stats_fn is None
            else learning.as_stats(control_flow.call(self._hooks.stats_fn, self, batch.copy()))
        )

    # Variables.

    def add_variable(self, name: str, value: Any, scope: str = "learner") -> tf.Variable:
        """Registers a value that may change after tracing. All such values are checkpointed.

        The scope is "shared" (synced to runners), "runner" (each has its own) or "learner".
        """
        return self._variables.add(name, value, scope)

    def add_schedule(self, name: str, schedule: Schedule, scope: str = "learner") -> tf.Variable:
        """Registers a variable that follows a schedule, or holds a number, as steps are sampled."""
        variable = self.add_variable(name, 0.0, scope)
        self._variables.follow(variable, schedules.parse(schedule, name))
        return variable

    def adam(self, lr: Schedule | None = None, **settings: Any) -> keras.Optimizer:
        """An Adam optimizer whose learning rate follows `lr`, by default the config's."""
        optimizer = keras.optimizers.Adam(1.0, **settings)
        self._variables.follow(optimizer.learning_rate, schedules.parse(self.config.lr if lr is None else lr, "lr"))
        return optimizer

    def next_seed(self) -> tf.Tensor:
        """A fresh int32[2] seed for a stateless random op in a loss or update."""
        return seeds.advance(self._learning_seeds)

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        """Each objective's optimizer by its name; a lone one is under "loss"."""
        return {descent.name or "loss": descent.optimizer for descent in self._descents}

    def get_weights(self) -> dict[str, np.ndarray]:
        """All that a runner needs: the model and the other shared variables."""
        return self._variables.read(self._variables.names("shared"))

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self._variables.write(weights, self._variables.names("shared"))
        self._variables.advance(0)

    def get_state(self) -> dict[str, np.ndarray]:
        """Every variable: weights, targets, optimizers, normalisers, schedules and random state."""
        return self._variables.read(self._variables.names(*SCOPES))

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self._variables.write(state, self._variables.names(*SCOPES))

    def _make_codec(self) -> Codec:
        return Codec(self.observation_space, self.action_space)

    def _grow_to(self, action_space: gym_spaces.Space) -> None:
        """For a policy that can gain actions: takes on those of a checkpoint."""

    def _check_no_new_variables(self) -> None:
        if len(self.model.variables) != self._num_model_variables:
            raise ConfigError(
                "The model made variables after the policy was built, and they would be neither trained nor "
                "saved. Call or build each of its layers once in make_model."
            )

    # Saving.

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint that `tfrl.load_policy` reads."""
        checkpoint.write(path, *saving.contents(self))

    def export_model(self, path: PathLike, *, format: str | None = None) -> None:
        """Writes a "saved_model" that needs TensorFlow alone, or its deterministic signature as "onnx" or "litert".

        By default a path in .onnx or .tflite gets that format, and any other a SavedModel.
        """
        export.write(self, path, format)

    def _endpoints(self) -> dict[str, signatures.Endpoint]:
        """The SavedModel's signatures that take observations."""
        return signatures.action_endpoints(self)
