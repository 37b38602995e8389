"""`Parts`: makes the parts of a policy, and hands each what it uses. None of them knows the policy."""

import contextlib
import functools
import math
import secrets
from collections.abc import Callable, Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tfrl import nests
from tfrl.codec.action_range import ACTION_RANGE_KEY
from tfrl.codec.codec import Codec
from tfrl.config import Config
from tfrl.data.costs import IS_GREEDY
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import CheckpointError, ConfigError, is_saved
from tfrl.graph import devices, seeds
from tfrl.graph.compilation import Compiler, call_traced
from tfrl.graph.replicas import Replicas
from tfrl.graph.variables import LOSS_SCALE, Variables, as_tf
from tfrl.models import layer_state
from tfrl.models.layer_state import KerasSettings, LayerState
from tfrl.models.layers import cudnn_layers
from tfrl.models.recurrent import TARGET_STATE
from tfrl.models.rl_module import values_of
from tfrl.nests import Columns
from tfrl.policy.actor import Actor
from tfrl.policy.clock import Clock
from tfrl.policy.descent import Descent
from tfrl.policy.hooks import Function, Hooks
from tfrl.policy.ingestor import Ingestor
from tfrl.policy.layouts import RowLayout, SequenceLayout, prepared_columns
from tfrl.policy.learner import Learner, UpdateHooks
from tfrl.policy.network import PolicyNetwork
from tfrl.policy.normalizing import BatchStatistics
from tfrl.policy.reports import Stats
from tfrl.replay.sequences import STEPS_SUMMED
from tfrl.tables.column_order import COLUMN_ORDER_KEY


class Parts:
    """The network, actor, ingestor and learner of one policy, with the codec, clock and variables that they share.

    `hooks` already have the policy as their first argument, and `method` gives one of the policy's overridable methods
    as a plain function. All that a checkpoint keeps of the parts is what `read` gives.
    """

    def __init__(
        self,
        name: str,
        config: Config,
        codec: Codec,
        variables: Variables,
        clock: Clock,
        hooks: Hooks,
        method: Callable[[str], Function],
        runner_index: int | None,
    ) -> None:
        self.codec, self.variables, self.clock = codec, variables, clock
        self.replicas = Replicas.in_scope()
        if self.replicas is not None:
            _check_distributable(name, config, hooks)
        self.device = variables.device
        self.compiler = compiler = Compiler(config.compile, self.device)
        self._name, self.config, self._loss_fn = name, config, hooks.loss_fn
        self._settings, self.has_postprocess_fn = config.model, hooks.postprocess_fn is not None
        self.keras_settings, self.layer_state = KerasSettings.current(), LayerState()
        self._copy_key = np.zeros(2, np.int64)
        seed, holder = config.drawn_seed, 0 if runner_index is None else runner_index + 1
        num_updates = variables.add("counters/updates", 0, "learner")
        acting = variables.add("acting_seeds", seeds.new_stream(seed, 0, holder), "runner")
        learning = variables.add("learning_seeds", seeds.new_stream(seed, 1), "learner")
        self.network = PolicyNetwork(codec, method("next_seed"), hooks.action_distribution_fn)
        self.actor = Actor(
            codec, self.network, compiler, acting, method("get_initial_state"), hooks.extra_action_out_fn
        )
        self.ingestor = Ingestor(
            codec,
            compiler,
            clock,
            config.get("clip_rewards"),
            self._annotate,
            hooks.postprocess_fn,
        )
        updates = method("update"), method("should_stop"), method("after_updates")
        own = UpdateHooks(
            self._prepare, hooks.stats_fn, *updates, lambda: self.actor.exploration.stats(), self._decoded
        )
        statistics = BatchStatistics(codec, clock, config.replays, bool(config.get("hindsight")))
        self.learner = Learner(name, own, RowLayout(codec), statistics, compiler, clock, learning, num_updates)

    # The stages of construction, between which hooks run.

    def add_model(self, make_model: Callable[[], object]) -> None:
        self._make_model = make_model
        model = self.network.make(make_model, may_turn_images=not self._settings.get("legacy_images"))
        self.first_flags = layer_state.flags_of_new(model)
        self.variables.add_all("model", model.variables, "shared")
        if state := self.network.initial_state:
            burns_in = bool(self.config.get("burn_in")) and not is_saved("burn_in")
            self.learner.layout = SequenceLayout(
                self.codec, state, self._settings["max_seq_len"], self.compiler.mode == "xla", burns_in
            )
        elif self._settings.get("use_lstm"):
            raise ConfigError(f"model.use_lstm is set, but the model of {self._name} is not recurrent.")

    def suits_cpu(self) -> bool:
        """Whether the policy stays on the CPU if no scope says otherwise."""
        model, config = self.network.model, self.config
        if cudnn_layers(model) or not all(devices.is_cpu(as_tf(each).device) for each in model.weights):
            return False  # These use a GPU in any case.
        rows = config.get("minibatch_size") or config.get("train_batch_size") or math.prod(config.fragment_shape)
        # With nothing to train by gradients, as in a bandit, an update reads only a little of the model.
        return devices.is_small([each.shape for each in model.weights], rows if model.trainable_weights else 0)

    def make_model(self) -> object:
        """Another model like the first: a target network, or one that must grow."""
        with self.as_when_made():
            return self._make_model()

    @contextlib.contextmanager
    def as_when_made(self) -> Iterator[None]:
        """Inside, a model or a policy is made with this one's Keras settings, and on its device."""
        with self.keras_settings.applied(), self.device.scope():
            yield

    def add_objectives(self, objectives: object) -> None:
        """Pairs each loss with what `optimizer_fn` gave for it."""
        losses = self._loss_fn
        if not isinstance(losses, Mapping):
            pairs = {"": (losses, objectives)}
        elif isinstance(objectives, Mapping) and set(objectives) == set(losses):
            pairs = {name: (loss_fn, objectives[name]) for name, loss_fn in losses.items()}
        else:
            raise ConfigError(f"optimizer_fn must give a dict with a tfrl.Objective for each of {list(losses)}.")
        for name, (loss_fn, objective) in pairs.items():
            assert loss_fn is not None
            loss, model = functools.partial(self.network.loss, loss_fn), self.network.model
            descent = Descent(name, loss, objective, model, self.config.get("grad_clip"), self.replicas)
            if self.config.get("separate_critic_clip"):
                descent.clip_apart(self.network.roles())
            if any(each.given_optimizer is descent.given_optimizer for each in self.learner.descents):
                raise ConfigError(f"The {name} loss shares its optimizer with another. Give each one of its own.")
            self.learner.descents.append(descent)
            self.variables.add_all(f"optimizer/{name or 'loss'}", descent.saved_variables, "learner")
            given = {id(each) for each in descent.given_optimizer.variables}
            of_scale = [each for each in descent.optimizer.variables if id(each) not in given]
            self.variables.add_all(f"{LOSS_SCALE}{name or 'loss'}", of_scale, "learner")
        held = {id(each) for descent in self.learner.descents for each in descent.variables}
        self.learner.frozen = [each for each in self.network.model.non_trainable_weights if id(each) not in held]

    def check_driven(self) -> None:
        if self.replicas is not None and self.replicas.num_workers > 1 and not self.clock.is_owned:
            raise ConfigError(
                "Under a MultiWorkerMirroredStrategy a policy learns only in an algorithm, which gives every worker "
                "the same batches. A policy alone takes a MirroredStrategy."
            )

    def read(self, *scopes: str) -> dict[str, np.ndarray]:
        """All variables of these scopes, and the state that layers keep in none."""
        values = self.variables.read(self.variables.names(*scopes)) | self.layer_state.read("learner" in scopes)
        return self._keyed(values) | self.codec.column_order.get_state() | self.codec.action_range.get_state()

    def write(self, values: Mapping[str, np.ndarray], *scopes: str) -> None:
        """Takes back what `read` gave for the same scopes."""
        if not isinstance(values, Mapping):
            raise CheckpointError(f"Expected a dict from get_weights or get_state, not {type(values).__name__}.")
        self.codec.action_range.check_state(values)
        try:
            own = {
                name: each
                for name, each in values.items()
                if not name.startswith((layer_state.PREFIX, COLUMN_ORDER_KEY)) and name != ACTION_RANGE_KEY
            }
            self.variables.write(self._keyed(own), self.variables.names(*scopes))
        except CheckpointError as error:
            raise CheckpointError(f"{error}{self.layer_state.misfit(values)}") from None
        self.clock.note_time()
        self.codec.column_order.set_state(values)
        if self.layer_state.write(values):
            self.compiler.clear()

    def draw_apart(self) -> None:
        """Makes this copy of a policy explore unlike any other. Which copy it is, is no part of its state."""
        key = np.array([secrets.randbits(31), 0])
        with self.device.scope():
            self.actor.stream.assign(self.actor.stream.numpy() ^ key)
        self._copy_key ^= key

    def _keyed(self, values: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """From the saved stream of acting seeds to this copy's, or back."""
        return values | {name: values[name] ^ self._copy_key for name in values.keys() & {"acting_seeds"}}

    def add_untracked_state(self, attributes: Mapping[str, object]) -> None:
        """Registers the models, variables and optimizers that hooks hung on the policy, and their layers' state."""
        known, models = self.variables.identities(), [self.network.model]
        owned = [(f"objective/{descent.name}", descent.variables) for descent in self.learner.descents]
        for name, attribute in {**attributes, "model": self.network.model}.items():
            is_nest = type(attribute) in (list, tuple, dict) and not name.startswith("_")
            for index, value in enumerate(nests.flatten(attribute) if is_nest else [attribute]):
                if isinstance(value, keras.Layer):
                    models.append(value)
                if isinstance(value, keras.Layer | keras.Optimizer):
                    owned.append((f"attribute/{name}/{index}", value.variables))
                elif isinstance(value, keras.Variable | tf.Variable):
                    owned.append((f"attribute/{name}/{index}", [value]))
        for prefix, variables in owned:
            for index, variable in enumerate(map(as_tf, variables)):
                if id(variable) not in known:
                    known.add(id(self.variables.add(f"{prefix}/{index}", variable, "shared")))
        self.layer_state = LayerState(models, {*known, id(self._settings.get("features"))})  # A bandit only reads that.

    # What one part needs of another. The exploration is looked up late, since a hook may replace it.

    def _annotate(self, fragment: SampleBatch) -> Columns:
        columns = {}
        if self.network.defers_values and "obs" in fragment and "vf_preds" not in fragment:
            columns["vf_preds"] = values_of(self.network.model, fragment, "obs")
        fragment.update(columns)
        return columns | dict(call_traced(self.actor.exploration.postprocess, fragment))

    def _decoded(self, stats: Stats) -> Stats:
        return stats if self.codec.is_legacy else self.codec.decode_stats(stats)

    def _prepare(self, raw: Columns, is_update: bool) -> SampleBatch:
        batch, exploration = self.codec.encode(raw), self.actor.exploration
        if self.codec.constraints and IS_GREEDY in raw and not self.config.replays:
            # A policy gradient holds only for actions that were drawn.
            batch["loss_mask"] = batch.get("loss_mask", True) & ~raw[IS_GREEDY]
        if STEPS_SUMMED in raw:
            models = {"state_in": self.network.model, TARGET_STATE: self.network.target_model}
            batch.update(prepared_columns(raw, self.codec, {k: v for k, v in models.items() if v is not None}))
        batch.update((exploration.prepare_for_update if is_update else exploration.before_loss)(batch.copy()))
        return batch


def _check_distributable(name: str, config: Config, hooks: Hooks) -> None:
    strategy = type(tf.distribute.get_strategy()).__name__
    if hooks.loss_fn is None and hooks.mixins:  # It learns in a way of its own.
        raise ConfigError(f"{name} has no loss_fn for a {strategy} to spread. Make it outside the strategy's scope.")
    if config.compile == "xla":
        raise ConfigError(f'compile="xla" compiles for one device, so it cannot go with a {strategy}.')
