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
from tfrl.codec.action_range import ActionRange
from tfrl.codec.codec import Codec
from tfrl.codec.named_codec import NamedCodec, is_named
from tfrl.config import Config, resolve, sizes
from tfrl.config.resolution import with_policy_defaults
from tfrl.config.settings import noting_reads
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, printable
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
    """A model, with the ways to act with it and to train it. It knows nothing of environments, loops or Ray.

    Use a built-in class, such as `tfrl.PPOPolicy`, or make one with `build_tf_policy`. Methods take and give NumPy
    data as the environment has it. The exceptions are `update`, `should_stop`, `after_updates`, `distribution` and
    `next_seed`, which work on tensors, for hooks and mixins.

    Training bypasses `compute_actions`, `postprocess_trajectory`, `compute_gradients` and `apply_gradients`. So an
    algorithm refuses a policy that overrides one of them, and names the hook to use.

    Args:
        observation_space: The environment's observations, as a Gymnasium space.
        action_space: The environment's actions.
        config: A config, or a dict of the settings that differ from the defaults.
        runner_index: Which remote runner holds this copy, from 0. None on the learner.

    Attributes:
        config: The settings, which are frozen.
        timestep: A variable that counts steps. Schedules follow it.

    Example:
        ```python
        env = gymnasium.make("CartPole-v1")
        policy = tfrl.PPOPolicy(env.observation_space, env.action_space, {"lr": 1e-3})
        action, state, extra = policy.compute_single_action(env.reset()[0], explore=False)
        ```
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
        codec = kind(self.observation_space, self.action_space, self.config.model)
        if self.config.narrows_actions:
            codec.action_range = ActionRange(self.action_space, self.config.get("action_range"))
        return codec

    @classmethod
    def get_default_config(cls) -> Config:
        """Gives a new config with the settings that this class reads, at their defaults."""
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
        """Makes a variant of this policy class.

        Args:
            name: The new class's name. By default it keeps this one's.
            **hooks: Arguments of `build_tf_policy`, each of which replaces this class's own.
        """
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
        """Whether the model carries a state from each step to the next."""
        return bool(self.parts.network.initial_state)

    def get_initial_state(self) -> list[np.ndarray]:
        """Gives the recurrent state at the start of an episode, as a list of arrays without a batch axis."""
        return [part.copy() for part in self.parts.network.initial_state]

    def compute_actions(
        self, obs_batch: Nest, state_batches: Sequence[Nest] | None = None, *, explore: bool = True
    ) -> tuple[Nest, list[np.ndarray], Columns]:
        """Chooses an action for each of a batch of observations.

        Args:
            obs_batch: Observations `[B, ...]`, as the environment gives them.
            state_batches: For a recurrent model, the state that the last call gave. None starts new episodes.
            explore: Whether to explore, as in training. False gives the best action.

        Returns:
            The actions, ready for `env.step`.
            The next state, which is empty unless the model is recurrent.
            Further columns, such as `action_logp`.
        """
        extra = self._acting_columns(obs_batch, state_batches, bool(explore))
        return extra.pop("actions"), extra.pop("state_out", []), extra

    def _acting_columns(self, obs: Nest, state: Sequence[Nest] | None, explore: bool) -> Columns:
        columns = self.parts.actor.compute_actions(obs, state, explore)
        return columns | {"actions": self.codec.ids_of(columns["actions"])}

    def compute_single_action(
        self, obs: Nest, state: Sequence[Nest] | None = None, *, explore: bool = True
    ) -> tuple[Nest, list[np.ndarray], Columns]:
        """Chooses one action. It is `compute_actions` without the batch axis, and gives the same three results.

        Args:
            obs: One observation, as the environment gives it.
            state: For a recurrent model, the state that the last call gave. None starts a new episode.
            explore: Whether to explore, as in training. False gives the best action.
        """
        obs = nests.map_leaves(lambda leaf: leaf[None], self.codec.check_obs(obs, lead=0))
        if state is not None and len(state):
            state = [part[None] for part in check_state(state, self.parts.network.initial_state, "state")]
        return nests.map_leaves(lambda leaf: leaf[0], self.compute_actions(obs, state, explore=explore))

    def compute_log_likelihoods(
        self, actions: Nest, obs_batch: Nest, state_batches: Sequence[Nest] | None = None
    ) -> np.ndarray:
        """Gives the log-probability `[B]` of each action under the model's distribution, before any exploration.

        Args:
            actions: Actions `[B, ...]`, as the environment takes them.
            obs_batch: The observations that they answer.
            state_batches: A recurrent model's state before each. None is the start of an episode.
        """
        return self.parts.actor.log_likelihoods(actions, obs_batch, state_batches)

    def distribution(self, inputs: tf.Tensor, action_mask: tf.Tensor | None = None) -> ActionDistribution:
        """Gives the action distribution that a model's outputs describe.

        Args:
            inputs: The model's outputs.
            action_mask: Which choices are allowed, such as `batch.get("new_action_mask")`. None allows all.
        """
        return self.parts.network.dist_class.bind(action_mask).from_logits(inputs)

    # Experience.

    def observe(self, trajectory: Mapping[str, Nest]) -> SampleBatch:
        """Counts new experience in the clock and the normalisers, and returns it postprocessed.

        From now on, updates no longer count as steps. On-policy, observations change the normaliser after the next
        update, so that a batch is learned under the statistics that it was sampled with. Rewards, and the observations
        of a policy that replays, count at once.

        Args:
            trajectory: Consecutive steps `[T, ...]`, or `[T, N, ...]` from N environments, with a `loss_mask` if some
                are padding. Give each step once. Rows `[T, ...]` of several episodes may interleave, if they have an
                `episode_id` and each episode's are in order. A recurrent model learns from those sorted by episode.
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
        """Adds the columns of postprocessing, such as advantages. Unlike `observe`, it counts no steps.

        Args:
            batch: One trajectory `[T, ...]`, or a fragment `[T, N, ...]`.
        """
        return self.parts.ingestor.on_trajectory(batch, lambda raw, _: self.parts.ingestor.postprocess(raw))

    # Learning.

    def learn_on_batch(
        self, batch: Mapping[str, Nest], *, num_epochs: int = 1, minibatch_size: int | None = None, shuffle: bool = True
    ) -> LearnResult:
        """Checks a batch and learns from it, in one compiled call. By default that is one update on all of its rows.

        Args:
            batch: Postprocessed rows `[B, ...]`, as from `observe` or a `ReplayBuffer`.
            num_epochs: How many passes to make over them.
            minibatch_size: The rows in each update. None: all.
            shuffle: Whether each pass takes them in a new random order.

        Returns:
            A dict with "learner_stats", the means over the updates, and "td_error" `[B]` if the loss gives one.

        Raises:
            NonFiniteError: If every update was skipped, because its gradient was not finite.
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
        """Gives the unclipped gradients for a batch, and a dict with its "learner_stats". No weight changes.

        The gradients are a list in the order of the objective's variables, with zeros where the loss does not reach
        one. With several objectives they are a dict of such lists, all taken before any is applied.

        Args:
            batch: Postprocessed rows `[B, ...]`.
        """
        return self.parts.learner.compute_gradients(batch)

    def apply_gradients(self, gradients: Gradients) -> None:
        """Clips and applies gradients, as one update: the clock, target networks and each objective's `period` move.

        There is no batch, so a mixin's `update` and `after_updates` do not run, and `AdaptiveKL` stands still.

        Args:
            gradients: What `compute_gradients` gave. To apply another policy's, this one must be given the same
                experience through `observe`, or both must have `normalize_observations=False`.
        """
        self.__clock.look_for_driver()
        self.parts.learner.apply_gradients(gradients, self._after_given_gradients)
        self.__after_learning()

    def compute_td_error(self, batch: Mapping[str, Nest]) -> np.ndarray:
        """Gives each row's error `[B]`, from the first loss that has a `td_error`. Nothing is learned.

        Args:
            batch: Postprocessed rows `[B, ...]`.
        """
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
        """Makes one update, and returns a dict of scalars to report. Every loop runs it, so mixins override it.

        Args:
            batch: One encoded minibatch. With `loss_fn=None`, an override is all that learns from it.
        """
        return self.parts.learner.descend(batch)

    def should_stop(self, stats: Stats) -> tf.Tensor | bool:
        """Says after each update whether to skip the remaining epochs. Mixins override it.

        Args:
            stats: The statistics of that update.
        """
        return False

    def after_updates(self, stats: Stats) -> Stats:
        """Runs after all epochs, and returns further scalars to report. Mixins extend it.

        Args:
            stats: The means of the updates' statistics.
        """
        return {}

    def _after_given_gradients(self) -> None:
        """Takes the place of `update` and `after_updates` in `apply_gradients`, which has no batch and no stats."""

    # Variables.

    def add_variable(self, name: str, value: object, scope: str = "learner") -> tf.Variable:
        """Registers a variable, which checkpoints then hold. Anything that changes after tracing must be one.

        Args:
            name: A name that no other variable of this policy has.
            value: Its first value, or a variable that exists already.
            scope: "learner", "shared" (it is synced to runners) or "runner" (each has its own).
        """
        return self.__variables.add(name, value, scope, may_be_trained=True)

    def add_schedule(self, name: str, schedule: Schedule, scope: str = "learner") -> tf.Variable:
        """Registers a variable that follows a schedule as `timestep` moves.

        Args:
            name: A name that no other variable of this policy has.
            schedule: A number, or `[[step, value], ...]`.
            scope: As in `add_variable`.
        """
        variable = self.__variables.add(name, 0.0, scope)
        self.__clock.follow(variable, schedules.parse(schedule, name))
        return variable

    def adam(self, lr: Schedule | None = None, **settings: object) -> keras.Optimizer:
        """Makes an Adam optimizer whose learning rate follows a schedule, for `optimizer_fn`.

        Args:
            lr: A number or a schedule. By default the config's `lr`.
            **settings: Further arguments of `keras.optimizers.Adam`, such as `weight_decay`.
        """
        optimizer = JoinedAdam(1.0, **settings)
        self.__clock.follow(optimizer.learning_rate, schedules.parse(self.config.lr if lr is None else lr, "lr"))
        return optimizer

    def next_seed(self) -> tf.Tensor:
        """Gives a fresh int32[2] seed for a `tf.random.stateless_*` op. XLA ignores the seeds of the stateful ops."""
        return self.parts.learner.next_seed()

    @property
    def optimizers(self) -> dict[str, keras.Optimizer]:
        """Each objective's optimizer by its name; a lone one is under "loss"."""
        return {descent.name or "loss": descent.optimizer for descent in self.parts.learner.descents}

    def get_weights(self) -> dict[str, np.ndarray]:
        """Gives all that a runner needs, as named arrays: the model and the other shared variables."""
        return self.parts.read("shared")

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        """Replaces the model's weights and the other shared variables.

        Args:
            weights: What `get_weights` gave, on a policy that was made in the same way.
        """
        self.parts.write(weights, "shared")
        self.__clock.advance(0)

    def get_state(self) -> dict[str, np.ndarray]:
        """Gives every variable, as named arrays: weights, targets, optimizers, normalisers, schedules and seeds."""
        return self.parts.read(*SCOPES)

    def set_state(self, state: Mapping[str, np.ndarray]) -> None:
        """Replaces every variable.

        Args:
            state: What `get_state` gave, on a policy that was made in the same way.
        """
        self.parts.write(state, *SCOPES)

    # Saving.

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint that `tfrl.load_policy` reads.

        Args:
            path: The checkpoint's folder.
        """
        arrays: Arrays = dict(prefixed("policy", self.get_state()))
        saving.check_finite(arrays)
        checkpoint.write(
            path, saving.described(type(self), self.config, self.parts), arrays | saving.probe_arrays([self.parts])
        )

    @classmethod
    def saved_spaces(
        cls, observation_space: gym_spaces.Space, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]
    ) -> tuple[gym_spaces.Space, gym_spaces.Space]:
        """Gives the two spaces to load a checkpoint with. Override it to add what the saved variables tell of them.

        Args:
            observation_space: The one that was saved.
            action_space: The one that was saved.
            state: The saved variables.
        """
        return observation_space, action_space

    def grow_to(self, action_space: gym_spaces.Space, state: Mapping[str, np.ndarray]) -> None:
        """Runs before a run resumes. Override it if the saved policy may have gained actions.

        Args:
            action_space: The one that was saved.
            state: The saved variables.
        """

    def export_model(self, path: PathLike, *, format: str | None = None) -> None:
        """Writes a model that serves without tfrl, from raw observations to actions.

        Args:
            path: Where to write it. An earlier export of the same format is replaced.
            format: "saved_model", "onnx" or "litert". The last two hold only the signature that does not explore. By
                default a path that ends in .onnx or .tflite gets that format, and any other a SavedModel.

        Raises:
            CheckpointError: If the export does not answer as the policy does, or the format lacks an op.
        """
        greedy = functools.partial(self.compute_actions, explore=False)
        layout = self.codec, self.get_initial_state(), self._served_endpoints()
        checks = greedy, self.compute_log_likelihoods
        with portable_layers(self.model):
            writing.write(Servable(*layout, self.parts.compiler, *checks, tables_in(self.model)), path, format)

    def __repr__(self) -> str:
        if "action_space" not in vars(self):  # A debugger or a traceback may ask before `__init__` is through.
            return super().__repr__()
        return printable(f"<{type(self).__name__}: observes {self.observation_space}; chooses {self.action_space}>")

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
