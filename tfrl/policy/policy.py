"""`Policy`: the public face of the parts that act, postprocess and learn."""

import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import ClassVar, Generic, Self, cast

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces as gym_spaces
from typing_extensions import TypeVar

from tfrl import backend, nests, schedules
from tfrl.codec.codec import Codec
from tfrl.codec.named_codec import NamedCodec, is_named
from tfrl.config import Config, resolve, sizes
from tfrl.config.resolution import with_policy_defaults
from tfrl.config.settings import noting_reads
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError
from tfrl.exploration.base import Exploration, make_exploration
from tfrl.exploration.greedy_spells import GreedySpells
from tfrl.export import writing
from tfrl.export.guard import Guard
from tfrl.export.signatures import Endpoint, Servable, action_endpoints
from tfrl.graph import seeds
from tfrl.graph.devices import Device
from tfrl.graph.packing import JoinedAdam
from tfrl.graph.variables import SCOPES, Variables
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.distributions import ActionDistribution
from tfrl.models.layers import portable_layers, tables_in
from tfrl.nests import Columns, Nest
from tfrl.policy import config_warnings, saving
from tfrl.policy.clock import Clock
from tfrl.policy.hooks import Function, Hooks, method_of
from tfrl.policy.learner import Gradients
from tfrl.policy.normalizing import add_normalizers
from tfrl.policy.parts import Parts
from tfrl.policy.reports import LearnResult, Stats
from tfrl.schedules import Schedule
from tfrl.spaces.checks import check_state
from tfrl.spaces.lists import with_padding
from tfrl.storage import checkpoint
from tfrl.storage.paths import PathLike
from tfrl.storage.state import Arrays, prefixed

ConfigT = TypeVar("ConfigT", bound=Config, default=Config, covariant=True)

_PARTS_IS_RESERVED = "A policy keeps its own parts under the name `parts`, so yours needs another name."


class Policy(Generic[ConfigT]):
    """The base of the classes that `build_tf_policy` makes. It knows nothing of environments or loops.

    Its public methods take and give NumPy data in the environment's terms. `update`, `should_stop`,
    `after_updates`, `distribution` and `next_seed` are tensor methods, for hooks and mixins.
    `runner_index` says which of the remote runners holds this copy, from 0; on the learner it is None.
    """

    _hooks: ClassVar[Hooks] = Hooks()
    config: ConfigT

    def __init_subclass__(cls) -> None:
        if cls.parts is not Policy.parts:
            raise ConfigError(_PARTS_IS_RESERVED)

    def __init__(
        self,
        observation_space: gym_spaces.Space,
        action_space: gym_spaces.Space,
        config: Config | Mapping[str, object] | None = None,
        *,
        runner_index: int | None = None,
    ) -> None:
        backend.require_tensorflow()
        if not isinstance(config, Config):
            config = resolve(self.get_default_config().set_fields(config or {}))
        elif not config.is_frozen or config.policy_class is not type(self):
            config = resolve(with_policy_defaults(config, type(self)))
        self.config = cast(ConfigT, config)
        self.observation_space = with_padding(observation_space, self.config.model.get("max_lengths", {}))
        self.action_space = action_space
        sizes.check_network(self.config, self.observation_space)
        self.runner_index = runner_index
        # By `episode_id`, or under None: running returns [N], from one `observe` to the next.
        self.__returns: dict[Hashable, np.ndarray] = {}
        self.__has_learned = self.__has_news = False
        if (better := self.__build(Device.in_scope())) is not None:
            self.__build(better)
            config_warnings.warn_of_model_left_behind(self.model, better)

    def __build(self, device: Device) -> Device | None:
        """Runs the hooks in their order. No loss runs, and no state moves.

        Only the model shows which device suits it. If that is another, this stops there, and gives that device.
        """
        read = set[str]()
        with seeds.seeded_layers(seeds.derive(self.config.drawn_seed, 2)):
            with device.scope():
                self.__build_model(device, read)
            if not self.parts.suits_cpu() and (usual := Device.by_default()) != device:
                return usual
            with device.scope():
                self.__build_rest(read)
        return None

    def __build_model(self, device: Device, read: set[str]) -> None:
        hooks, config = self._hooks, self.config
        self.__variables = Variables(device)
        self.__clock = Clock(self.__variables)
        self.__clock.is_owned = self.runner_index is not None
        self.timestep = self.__clock.timestep  # Steps counted; schedules follow it.
        run_hook(self, hooks.validate_spaces)
        self.codec = self._make_codec()
        shared = config, self.codec, self.__variables, self.__clock
        method = functools.partial(method_of, self)
        self.__parts = parts = Parts(type(self).__name__, *shared, hooks.bound_to(self), method, self.runner_index)
        with noting_reads(read):
            run_hook(self, hooks.before_init)
            parts.add_model(lambda: run_hook(self, hooks.make_model or _default_model))

    def __build_rest(self, read: set[str]) -> None:
        hooks, config, parts = self._hooks, self.config, self.parts
        with noting_reads(read):
            add_normalizers(self.codec, config, parts.network.model, hooks, self.__variables)
            self.exploration = make_exploration(self, config.exploration_config)
            if (constraints := self.codec.constraints) is not None:
                parts.actor.spells = GreedySpells(constraints.rule.greedy_share, self.codec.is_discrete)
            for mixin in hooks.mixins:
                if hasattr(mixin, "setup"):
                    mixin.setup(self)
            run_hook(self, hooks.before_loss_init)
            if hooks.loss_fn is not None:
                parts.add_objectives(self.adam() if hooks.optimizer_fn is None else hooks.optimizer_fn(self, config))
            run_hook(self, hooks.after_init)
        parts.network.target_model = vars(self).get("target_model")
        parts.add_untracked_state(vars(self))
        if self.runner_index is None:
            config_warnings.check_unread(config, read, hooks.optimizer_fn is not None)
            config_warnings.warn_of_memory_settings(config, self.is_recurrent)
            has_default_optimizer = hooks.loss_fn is not None and hooks.optimizer_fn is None
            config_warnings.check_model(config, parts.network, self.codec, has_default_optimizer)

    def _make_codec(self) -> Codec:
        kind = NamedCodec if is_named(self.observation_space, self.action_space) else Codec
        return kind(self.observation_space, self.action_space, self.config.model)

    @classmethod
    def get_default_config(cls) -> Config:
        """The fields that this class reads, with their defaults."""
        declared = {} if cls._hooks.get_default_config is None else cls._hooks.get_default_config()
        if not isinstance(declared, Config | Mapping):
            raise ConfigError(f"get_default_config must give a Config or a dict, not {declared!r}.")
        config, fields = (declared.copy(), {}) if isinstance(declared, Config) else (Config(), declared)
        for mixin in cls._hooks.mixins:
            config.add_fields({k: v for k, v in getattr(mixin, "config_defaults", {}).items() if k not in config})
        config.given_fields.update(config.hard_defaults())
        return config.with_defaults_from(fields)

    @classmethod
    def has_marked_losses(cls) -> bool:
        """Whether every hook that reads rewards carries the mark of `tfrl.normalized`."""
        return cls._hooks.takes_centered_rewards

    @classmethod
    def with_updates(cls, name: str | None = None, **hooks: object) -> type[Self]:
        """A variant of this class, with some arguments of `build_tf_policy` replaced."""
        raise NotImplementedError("Make policy classes with tfrl.build_tf_policy.")

    # Hooks and mixins may set any other attribute. They may also replace the model or the exploration.

    @property
    def parts(self) -> Parts:
        """The network, actor, ingestor, learner and clock, which tfrl's collectors and trainers use directly."""
        return self.__parts

    @parts.setter
    def parts(self, value: object) -> None:
        raise ConfigError(_PARTS_IS_RESERVED)

    @property
    def model(self) -> keras.Model:
        """What `make_model` gave."""
        return self.parts.network.model

    @model.setter
    def model(self, model: keras.Model) -> None:
        self.parts.network.model = model

    @property
    def dist_class(self) -> type[ActionDistribution]:
        """The distribution that the model's outputs describe in training."""
        return self.parts.network.dist_class

    @property
    def exploration(self) -> Exploration:
        """What turns that distribution into actions while sampling."""
        return self.parts.actor.exploration

    @exploration.setter
    def exploration(self, exploration: Exploration) -> None:
        self.parts.actor.exploration = exploration

    # Acting.

    @property
    def is_recurrent(self) -> bool:
        return bool(self.parts.network.initial_state)

    def get_initial_state(self) -> list[np.ndarray]:
        """The recurrent state at the start of an episode, without a batch axis."""
        return [part.copy() for part in self.parts.network.initial_state]

    def compute_actions(
        self, obs_batch: Nest, state_batches: Sequence[Nest] | None = None, *, explore: bool = True
    ) -> tuple[Nest, list[np.ndarray], Columns]:
        """(actions, the next state, further columns) for a batch of raw observations."""
        extra = self._acting_columns(obs_batch, state_batches, bool(explore))
        return extra.pop("actions"), extra.pop("state_out", []), extra

    def _acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        columns = self.parts.actor.compute_actions(obs, state, explore)
        return columns | {"actions": self.codec.ids_of(columns["actions"])}

    def compute_single_action(
        self, obs: Nest, state: Sequence[Nest] | None = None, *, explore: bool = True
    ) -> tuple[Nest, list[np.ndarray], Columns]:
        """`compute_actions` without the batch axis."""
        obs = nests.map_leaves(lambda leaf: leaf[None], self.codec.check_obs(obs, lead=0))
        if state is not None and len(state):
            state = [part[None] for part in check_state(state, self.parts.network.initial_state, "state")]
        return nests.map_leaves(lambda leaf: leaf[0], self.compute_actions(obs, state, explore=explore))

    def compute_log_likelihoods(
        self, actions: Nest, obs_batch: Nest, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """The log-probability [B] of `actions` under the policy's distribution, before any exploration."""
        return self.parts.actor.log_likelihoods(actions, obs_batch, state_batches)

    def distribution(self, inputs: tf.Tensor, action_mask: tf.Tensor | None = None) -> ActionDistribution:
        """The action distribution that a model's outputs describe, under a mask."""
        return self.parts.network.dist_class.bind(action_mask).from_logits(inputs)

    # Experience.

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        """Counts new experience, [T, ...] or [T, N, ...], in the clock and the normalisers, and postprocesses it.

        From now on updates no longer count as steps. On-policy, new observations change the normaliser after the next
        update.
        """
        ingestor = self.parts.ingestor

        def count(raw: Columns, episode: Hashable) -> Columns:
            steps, before = int(raw["loss_mask"].sum()), self.__returns.pop(episode, None)
            if (returns := ingestor.ingest_counts(ingestor.counted_columns(raw), before, steps)).any():
                self.__returns[episode] = returns
            self.__clock.has_observed = self.__has_news = True
            if self.config.replays and not self.codec.is_legacy:
                ingestor.commit()  # No recorded probability has to hold.
            return {}

        return self.postprocess_trajectory(ingestor.on_trajectory(trajectory, count))

    def postprocess_trajectory(self, batch: Mapping[str, Nest]) -> SampleBatch:
        """`batch` with the columns that postprocessing adds: one trajectory [T, ...] or a fragment [T, N, ...]."""
        return self.parts.ingestor.on_trajectory(batch, lambda raw, _: self.parts.ingestor.postprocess(raw))

    # Learning.

    def learn_on_batch(
        self, batch: Mapping[str, Nest], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Runs `update` on each minibatch for `num_epochs`, in one compiled call; by default once, on all rows.

        Returns {"learner_stats": means over the updates}, and "td_error" [B] if the loss gives one.
        """
        learner = self.parts.learner
        self.parts.check_driven()
        self.__clock.look_for_driver()
        rows = learner.layout.checked(batch)
        is_usual = self.config.is_usual_batch(len(nests.flatten(rows)[0]))
        result = learner.learn(rows, num_epochs, minibatch_size, shuffle, is_usual)
        self.__after_learning()
        return result

    def compute_gradients(self, batch: Mapping[str, Nest]) -> tuple[Nest, LearnResult]:
        """(unclipped gradients, {"learner_stats": ...}) for a whole batch. No weight changes.

        The gradients are a list in the order of the objective's variables, with zeros where the loss does not
        reach one; for several objectives, a dict of such lists.
        """
        return self.parts.learner.compute_gradients(batch)

    def apply_gradients(self, gradients: Gradients) -> None:
        """Clips and applies what `compute_gradients` gave, as one update: the clock and target networks move too."""
        self.__clock.look_for_driver()
        self.parts.learner.apply_gradients(gradients, self._after_given_gradients)
        self.__after_learning()

    def compute_td_error(self, batch: Mapping[str, Nest]) -> np.ndarray:
        """Each row's error [B], from the first loss that gives a `td_error`. Nothing is learned."""
        return self.parts.learner.compute_td_error(batch)

    def __after_learning(self) -> None:
        if self.__has_news:
            self.parts.ingestor.commit()
        elif self.__clock.counts_updates and not self.__has_learned:
            with self.parts.device.scope():
                config_warnings.warn_of_blank_statistics(self.codec)
        self.__has_learned, self.__has_news = True, False
        self.__clock.note_time()

    def update(self, batch: SampleBatch) -> Stats:
        """One update on a network-ready minibatch; returns scalars to report. Mixins override it."""
        return self.parts.learner.descend(batch)

    def should_stop(self, stats: Stats) -> tf.Tensor | bool:
        """Whether to skip the rest of the epochs, given the last update's stats. Mixins override it."""
        return False

    def after_updates(self, stats: Stats) -> Stats:
        """Runs after all epochs, given their mean stats; returns more to report. Mixins extend it."""
        return {}

    def _after_given_gradients(self) -> None:
        """Takes the place of `update` and `after_updates` in `apply_gradients`, which has no batch and no stats."""

    # Variables.

    def add_variable(self, name: str, value: object, scope: str = "learner") -> tf.Variable:
        """Registers a value that may change after tracing. All such values are checkpointed.

        The scope is "shared" (synced to runners), "runner" (each has its own) or "learner".
        """
        return self.__variables.add(name, value, scope, may_be_trained=True)

    def add_schedule(self, name: str, schedule: Schedule, scope: str = "learner") -> tf.Variable:
        """Registers a variable that follows a schedule, or holds a number, as steps are counted."""
        variable = self.__variables.add(name, 0.0, scope)
        self.__clock.follow(variable, schedules.parse(schedule, name))
        return variable

    def adam(self, lr: Schedule | None = None, **settings: object) -> keras.Optimizer:
        """An Adam optimizer whose learning rate follows `lr`, by default the config's."""
        optimizer = JoinedAdam(1.0, **settings)
        self.__clock.follow(optimizer.learning_rate, schedules.parse(self.config.lr if lr is None else lr, "lr"))
        return optimizer

    def next_seed(self) -> tf.Tensor:
        """A fresh int32[2] seed for a stateless random op in a loss or update."""
        return self.parts.learner.next_seed()

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        """Each objective's optimizer by its name; a lone one is under "loss"."""
        return {descent.name or "loss": descent.optimizer for descent in self.parts.learner.descents}

    def get_weights(self) -> dict[str, np.ndarray]:
        """All that a runner needs: the model and the other shared variables."""
        return self.parts.read("shared")

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        self.parts.write(weights, "shared")
        self.__clock.advance(0)

    def get_state(self) -> dict[str, np.ndarray]:
        """Every variable: weights, targets, optimizers, normalisers, schedules and random state."""
        return self.parts.read(*SCOPES)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        self.parts.write(state, *SCOPES)

    # Saving.

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint that `tfrl.load_policy` reads."""
        arrays: Arrays = dict(prefixed("policy", self.get_state()))
        saving.check_finite(arrays)
        checkpoint.write(
            path, saving.described(type(self), self.config, self.parts), arrays | saving.probe_arrays([self.parts])
        )

    @classmethod
    def saved_spaces(
        cls, observation_space: gym_spaces.Space, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]
    ) -> tuple[gym_spaces.Space, gym_spaces.Space]:
        """The spaces to load a checkpoint with. Override it to add what the saved `state` knows about them."""
        return observation_space, action_space

    def grow_to(self, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]) -> None:
        """Runs before a run resumes from `state`. Override it if the saved `action_space` may have gained actions."""

    def export_model(self, path: PathLike, *, format: str | None = None) -> None:
        """Writes a "saved_model" that needs TensorFlow alone, or its deterministic signature as "onnx" or "litert".

        By default a path in .onnx or .tflite gets that format, and any other a SavedModel.
        """
        greedy = functools.partial(self.compute_actions, explore=False)
        layout = self.codec, self.get_initial_state(), self._served_endpoints()
        checks = greedy, self.compute_log_likelihoods
        with portable_layers(self.model):
            writing.write(Servable(*layout, self.parts.compiler, *checks, tables_in(self.model)), path, format)

    def _endpoints(self) -> dict[str, Endpoint]:
        """The SavedModel's signatures that take observations."""
        return action_endpoints(self.parts.actor.act)

    def _served_endpoints(self) -> dict[str, Endpoint]:
        """Those signatures as a client meets them, with their inputs and outputs checked."""
        return self.codec.on_raw_columns(Guard(self.codec, self.get_initial_state()).around(self._endpoints()))


def run_hook(policy: Policy, hook: Function | None) -> object:
    """Calls one of the hooks that take `(policy, obs_space, action_space, config)`, if there is one."""
    return None if hook is None else hook(policy, policy.observation_space, policy.action_space, policy.config)


def _default_model(
    policy: Policy, obs_space: gym_spaces.Space, action_space: gym_spaces.Space, config: Config
) -> object:
    return ActorCritic(obs_space, action_space, config.model)
