"""`Algorithm`: a run, from its environment and settings to its checkpoints."""

import contextlib
import functools
import math
import secrets
import time
import types
import warnings
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from gymnasium import Space

from tfrl import registry
from tfrl.config import Config, Option, listing, merge, sizes
from tfrl.config.resolution import with_seed
from tfrl.datasets.validation import Spaces
from tfrl.envs.ids import is_atari
from tfrl.envs.tasks import env_class
from tfrl.errors import ConfigError, TfrlError, printable, reopening
from tfrl.export.writing import write_each
from tfrl.metrics import Metrics, Results
from tfrl.policy import saving
from tfrl.policy.policy import Policy
from tfrl.runners.group import EnvRunnerGroup
from tfrl.runners.multi_worker import agreed_seed, workers_in_scope
from tfrl.spaces.lists import with_padding
from tfrl.spaces.structure import HasSpaces
from tfrl.storage import checkpoint
from tfrl.storage.atomic import WriteError
from tfrl.storage.paths import PathLike, locate
from tfrl.storage.run_logs import Position
from tfrl.storage.state import State, copied, split
from tfrl.training import interrupts
from tfrl.training.callbacks import Callback, Callbacks
from tfrl.training.evaluation import Evaluation, default_seed
from tfrl.training.history import History
from tfrl.training.hparams import hparams_event
from tfrl.training.multi_agent import make_trainers
from tfrl.training.presets import preset_config
from tfrl.training.reporting import LogFolder, ProgressReport, status_of
from tfrl.training.saved_callbacks import described
from tfrl.training.trainer import Run, Trainer
from tfrl.training.trainers import MappingFn, make_policy

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")

_MOST_IDLE_ITERATIONS = 100


class _NotJustOne(ConfigError, AttributeError):
    """There are several of what was asked for."""


class Algorithm:
    """A training run: it holds environments and a policy, trains it, and evaluates, saves and exports it.

    Every algorithm, such as `PPO` or `SAC`, has these arguments and methods. For one of your own, subclass it with a
    `config_class`, a `policy_class`, and either a `training_step` or a `trainer_class`.

    Some environments get special treatment:

    - An ALE id, such as "ALE/Breakout-v5" or "Breakout-v4" (extra `atari`), runs as ale-py's vector environment: 84x84
      grey, frame skip 4, a stack of 4, no-op starts. Rewards are clipped, and `env_config={"episodic_life": True}` ends
      an episode at a lost life, both for learning alone. An id of your own on ale-py runs as you registered it, with no
      preprocessing and no clipping, if it has any setting but the game, sticky actions, the action set and a frame
      limit.
    - A MiniGrid id (extra `minigrid`) loses its mission string.
    - A `VectorEnv` may have any `metadata["autoreset_mode"]`. One that declares none is taken to reset at once if its
      `info` has the last observation, as `final_obs`, `final_observation` or SuperSuit's `terminal_observation`.
      Otherwise the step after an end must only reset, as is Gymnasium's default. It is refused if that step pays, ends,
      or looks like a move.
    - An `action_mask` in the first `info`, as Taxi has, joins the observation. An observation that is no `Dict` then
      lies under "observation", in exports too. `action_mask_from_info=False` ignores such a mask, and the wrapper
      `tfrl.envs.ActionMaskFromInfo` does the same job by hand.
    - Gymnasium's `NormalizeObservation` is refused, since its statistics would reach no checkpoint or export.

    Args:
        env: What to learn in.

            - A Gymnasium id, or a callable that returns an `Env`, gives `num_envs` copies. They are made with
              `env_config` as keyword arguments, or as one dict if the callable's first parameter is named `config` or
              `env_config`.
            - An `Env` or `VectorEnv` object is used as it is. It stays yours to close, and `evaluate` restarts its
              episodes.
            - A `tfrl.envs.TensorEnv`, or its id, runs in one compiled loop with the policy.
            - A `dm_env.Environment` or a TF-Agents `PyEnvironment` works wherever an `Env` does.
            - A PettingZoo environment, or an id such as "classic/tictactoe-v3", gives a run with several agents.
        config: A config, or a dict of its settings.
        observation_space: With `action_space`, takes the place of an environment, for a run that `tfrl.Live` feeds.
        action_space: The actions of such a run.
        **fields: Settings, which overrule those of `config`, as in `PPO("CartPole-v1", lr=3e-4)`.

    Attributes:
        config: A frozen copy of the settings, down to the dicts and lists in it. Without a `seed`, one is drawn and
            kept in `config.seed`.
        metrics: What `train` reports. Log numbers of your own with its `log_value`, `log_time` and `aggregate`, and
            read any with `peek`.
        iteration: How many iterations have ended, over all resumes.

    Raises:
        ConfigError: If a setting is unknown, out of range, at odds with another, or too large for memory.
        UnsupportedSpaceError: If the policy cannot work with the observations or the actions.

    Example:
        ```python
        with tfrl.PPO("CartPole-v1", seed=0) as ppo:
            ppo.learn(10_000)
            print(ppo.evaluate(episodes=10))
            ppo.save("checkpoint")
            ppo.export("saved_model")
        ```
    """

    config_class: ClassVar[type[Config]] = Config
    policy_class: ClassVar[type[Policy] | None] = None
    trainer_class: ClassVar[type[Trainer]] = Trainer
    # A subclass narrows this and `policy` by annotating them again, and an editor then completes its own fields.
    config: Config

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        listing.list_settings_in_doc(cls, cls.__doc__, _listed_settings)

    def __init__(
        self,
        env: object = None,
        *,
        config: Config | Mapping[str, object] | None = None,
        observation_space: object = None,
        action_space: object = None,
        **fields: object,
    ) -> None:
        if isinstance(env, Config) and config is None:
            env, config = None, env
        self.metrics, self.iteration, self.steps_before_iteration = Metrics(), 0, 0
        self.run_id: str | None = secrets.token_hex(8)  # A resumed run keeps it. Early checkpoints have none.
        self._stop_at: float = math.inf  # `learn` ends at this many steps.
        self._is_closed = self._is_saving = False
        self._past_results = History()
        with contextlib.ExitStack() as on_failure:
            resources = on_failure.enter_context(contextlib.ExitStack())
            self._run = Run(
                type(self).__name__,
                resources,
                self._tell_of_failures,
                workers_in_scope(),
                registry.names_used(type(self)),
            )
            draft = self._draft(config or {}, fields if env is None else {"env": env, **fields})
            self._run.given_spaces = _given_spaces(observation_space, action_space, draft)
            self._trainers = make_trainers(self, self.trainer_class.open(draft, self._run), self._run)
            self.config = self._trainers.config
            self._callbacks = Callbacks(self.config.all_callbacks)
            self._use_callbacks([])
            self._log_folder = None
            if self.config.log_dir is not None and self._writes:
                hparams = hparams_event(type(self).__name__, self.config)
                logs = LogFolder(self.config.log_dir, self.run_id, self.config.checkpoint_every is not None, hparams)
                self._log_folder = resources.enter_context(contextlib.closing(logs))
            if self.config.checkpoint_every is not None:
                checkpoint.check_replaceable(locate(self.config.log_dir or "") / "checkpoint")
            on_failure.pop_all()

    def _draft(self, *chosen: Config | Mapping[str, object]) -> Config:
        """The config as far as it is known before the environment is made."""
        draft, name = merge(self.get_default_config(), *chosen, policy_class=self.policy_class), self._run.name
        if draft.policy_class is None:
            raise ConfigError(f"{name} has no policy. Set its policy_class, or pass policy_class=.")
        sizes.check_batches(draft, 1)  # Making the environments may take long.
        found: dict[str, object] = {}
        if draft.get("clip_rewards", False) is None and is_atari(draft.env):
            found["clip_rewards"] = True
        if self._run.workers is not None:
            found["seed"] = agreed_seed(self._run.workers, draft)
        return with_seed(merge(draft, found=found))

    @classmethod
    def get_default_config(cls) -> Config:
        """Gives a new config of this algorithm's class, with its defaults."""
        return cls.config_class()

    @classmethod
    def from_preset(cls, name: str, env: object = None, **overrides: object) -> Self:
        """Makes an algorithm with the settings that were tuned for a known task, `total_steps` among them.

        Args:
            name: The preset, usually an environment's id. They are in `tfrl/algorithms/presets/`. A built-in tensor
                environment shares its namesake's, and every Atari game has "Atari".
            env: An environment to use these settings on. None: the preset's own.
            **overrides: Settings that overrule the preset's.

        Raises:
            ConfigError: If the algorithm has no such preset.

        Example:
            ```python
            ppo = tfrl.PPO.from_preset("CartPole-v1", seed=0)
            ```
        """
        return cls(env, config=preset_config(cls, cls.get_default_config(), name, env, overrides), **overrides)

    def build_policy(self, config: Config, spaces: HasSpaces) -> Policy:
        """Makes the policy of a run with one agent. A subclass may override it.

        Args:
            config: The run's settings.
            spaces: An object with the run's `observation_space` and `action_space`.
        """
        return make_policy(config, spaces)

    # What it holds.

    @property
    def policies(self) -> Mapping[str, Policy]:
        """Each policy by its id."""
        return types.MappingProxyType(self._trainers.policies)

    @property
    def policy(self) -> Policy:
        """The policy that is trained. With several, pick one from `policies`."""
        return _only(self.policies, "policies")

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        """The trainer of each policy that learns, by that policy's id."""
        return types.MappingProxyType(self._trainers.by_id)

    @property
    def trainer(self) -> Trainer:
        """The policy's trainer. With several, pick one from `trainers`."""
        return _only(self.trainers, "trainers")

    @property
    def env_runner_group(self) -> EnvRunnerGroup:
        """The training environments, wherever they run. A `training_step` samples from them.

        Its `call_envs(name, *args, **kwargs)` calls a method of every one, in this process, in subprocesses or on Ray,
        and returns a list of the results. Evaluation's environments are not called, and those of a resumed run start
        afresh. A runner or a subprocess that is replaced after a fault is given the latest call of each method whose
        name begins with `set_`. A tensor environment is traced again when a call changes its attributes, so keep what
        changes often in a `tf.Variable`.
        """
        return self._trainers.group

    @property
    def env_steps(self) -> int:
        """Environment steps sampled so far, over all runners and resumes."""
        return self._trainers.env_steps

    @property
    def history(self) -> "pandas.DataFrame":
        """The metrics so far as a pandas table, with a row for each iteration. It needs the extra `data`.

        The index is `env_steps`. A column has a metric's name, such as `"env_runners/episode_return_mean"`, and is NaN
        until that metric first has a value. Each read gives a new table.

        Memory stays bounded: past 10,000 rows, only every second iteration is kept, then every fourth, and so on. The
        first and the latest are always there. A checkpoint does not hold the table, so after `tfrl.load` or
        `set_state` it starts empty. `metrics.jsonl` in `log_dir` has every iteration, across resumes.

        A program that assigns something of its own to `history` gets that back instead.

        Example:
            ```python
            ppo = tfrl.PPO("CartPole-v1").learn(10_000)
            ppo.history["env_runners/episode_return_mean"].plot()
            ```
        """
        return vars(self)["history"] if "history" in vars(self) else self._past_results.table()

    @history.setter
    def history(self, own: object) -> None:
        vars(self)["history"] = own

    @property
    def running_callbacks(self) -> list[Callback]:
        """The callbacks of the config, followed by those of the `learn` that is running."""
        return self._callbacks.running

    def add_policy(
        self,
        policy_id: str,
        *,
        copy_of: str | None = None,
        train: bool = False,
        policy_mapping_fn: MappingFn | None = None,
        **settings: object,
    ) -> Policy:
        """Adds a policy to a run with several agents.

        Args:
            policy_id: The new policy's id.
            copy_of: The id of a policy whose present weights it starts with.
            train: Whether it learns. Otherwise it stays as it is.
            policy_mapping_fn: Takes the place of the present mapping from agents to policies.
            **settings: Its own settings, which overrule the run's.

        Returns:
            The new policy.
        """
        self._check_open()
        # A copy's settings were judged with the original's.
        judged = contextlib.nullcontext() if copy_of is None else reopening(settings)
        with judged, next(iter(self.policies.values())).parts.as_when_made():
            return self._trainers.add(policy_id, copy_of, bool(train), policy_mapping_fn, settings)

    # Training.

    def training_step(self) -> None:
        """Samples, learns and syncs weights, logging to `self.metrics`. It runs once for each policy that learns."""
        self.trainer.step()

    def train(self) -> Results:
        """Runs one iteration: one or more training steps, and then one report of the metrics.

        Returns:
            The metrics as a nested dict of plain numbers, as in `result["env_runners"]["episode_return_mean"]`.

        Raises:
            DataError: If the environment gives something that cannot be learned from, such as NaN.
            NonFiniteError: If no update of a training step had a finite gradient.
        """
        self._check_open()
        if self._log_folder is not None:
            self._log_folder.start()
        start, before = time.perf_counter(), self.env_steps
        self.steps_before_iteration = before
        self._step()
        while self._may_go_on() and self._is_too_short(self.env_steps - before, start):
            self._step()
        for trainer in self.trainers.values():
            with trainer.policy.parts.device.scope():
                trainer.end_iteration()
        result = self._report(time.perf_counter() - start, self.env_steps - before)
        every = self.config.checkpoint_every
        if every and self._log_folder is not None and self.env_steps // every > before // every:
            try:
                self.save(self._log_folder.checkpoint_folder())
            except WriteError as error:  # To stop would lose the very training that it was meant to keep.
                warnings.warn(f"{error} Training goes on.", RuntimeWarning, stacklevel=2)
        return result

    def _step(self) -> None:
        self._run.steps_left = max(self._stop_at - self.env_steps, 1)
        if getattr(self.training_step, "__func__", None) is Algorithm.training_step:
            least = self.config.get("min_sample_timesteps_per_reporting", 0)
            self._run.steps_to_report = least - (self.env_steps - self.steps_before_iteration)
        try:
            with interrupts.held_back():
                self._trainers.step()
        finally:
            self._run.steps_left, self._run.steps_to_report = math.inf, 0

    def _may_go_on(self) -> bool:
        return self.env_steps < self._stop_at and not self.env_runner_group.collector.is_exhausted

    def _is_too_short(self, steps: int, start: float) -> bool:
        """Whether an iteration that began at `start` and has sampled `steps` must go on."""
        return steps < self.config.get("min_sample_timesteps_per_reporting", 0) or (
            time.perf_counter() - start < self.config.get("min_time_s_per_reporting", 0)
        )

    def _report(self, seconds: float, steps: int) -> Results:
        self.iteration += 1
        self.metrics.aggregate([{"iteration": seconds, "env_steps_per_second": steps / seconds}], key="timers")
        self.metrics.log_value("training_iteration", self.iteration, reduce="max")
        self.metrics.log_value("time_total_s", seconds, reduce="sum")
        for callback in self.running_callbacks:
            callback.on_train_result(self, self.metrics.peek())
        result = self.metrics.peek()
        self.metrics.end_iteration()
        self._past_results.add(result, self.env_steps)
        if self._log_folder is not None:
            self._log_folder.write(result, self.env_steps)
        return result

    def learn(
        self, steps: int | None = None, *, callbacks: Callback | Iterable[Callback] = (), progress: bool = True
    ) -> Self:
        """Trains for a number of environment steps, by calling `train` until they have been sampled.

        The last sample is finished, so the run may overshoot. An off-policy algorithm cuts that sample short, unless
        you have set `rollout_fragment_length`. Ctrl-C lets the present update finish, so that you can go on or save. A
        second Ctrl-C does not wait.

        Args:
            steps: How many more steps to take. None: up to `config.total_steps`.
            callbacks: Callbacks that run during this call, after the config's.
            progress: Whether to report how far it has come. That goes to standard error, or to the logger "tfrl" once
                `logging` is set up to take INFO from it. A higher level on that logger turns it off too.

        Returns:
            The algorithm itself.
        """
        steps = Option(None, kind=int | None, low=0).check(steps, "steps")
        target = self.config.total_steps if steps is None else self.env_steps + steps
        self._use_callbacks([callbacks] if isinstance(callbacks, Callback) else list(callbacks))
        self._stop_at = target
        devices = [name for each in self.policies.values() for name in each.parts.variables.devices()]
        report = ProgressReport(type(self).__name__, self.env_steps, target, devices) if progress else None
        try:
            idle = 0
            while self._may_go_on():
                before, result = self.env_steps, self.train()
                idle = idle + 1 if self.env_steps == before else 0
                if idle == _MOST_IDLE_ITERATIONS:
                    raise ConfigError("training_step samples nothing, so learn() would never end. Call train().")
                if report is not None:
                    report.write(result, self.env_steps)
            for trainer in self.trainers.values():
                if trainer.policy.parts.learner.use_averages():
                    trainer.env_runner_group.sync_weights()
        finally:
            self._use_callbacks([])
            self._stop_at = math.inf
            if report is not None:
                report.close()
            if self._log_folder is not None and not self._is_closed:
                self._log_folder.flush()
        return self

    def _use_callbacks(self, callbacks: list[Callback]) -> None:
        self._callbacks.use(callbacks, next(iter(self.trainers.values())).check_callbacks)
        self._trainers.connect(self._callbacks)

    def stop(self) -> None:
        """Makes `learn` return after this training step. Safe in a callback, a signal handler or another thread."""
        if self._stop_at < math.inf:
            self._stop_at = 0

    def on_worker_failures(self, removed: list[object], new: list[object]) -> None:
        """Is called when Ray's actors have been replaced after a fault. It does nothing unless you override it.

        Args:
            removed: The actors that failed.
            new: Those that took their places.
        """

    def _tell_of_failures(self, removed: list[object], new: list[object]) -> None:
        self.on_worker_failures(removed, new)  # Looked up now, since it may have been set on the object.

    def evaluate(
        self,
        episodes: int = 10,
        seed: int | None = None,
        *,
        max_episode_steps: int | None = None,
        policy_mapping_fn: MappingFn | None = None,
    ) -> Evaluation:
        """Plays whole episodes with the greedy policy, which does not explore and is the one that an export serves.

        It plays on environments of its own, so training is not disturbed, unless `env` was an environment object.

        Args:
            episodes: How many to play.
            seed: Picks the episodes. None: the config's seed gives one, so each call plays the same episodes.
            max_episode_steps: Cuts an episode after this many steps. Where the environment has no `TimeLimit`, the
                default is 10,000, or twice the mean length in training if that is more, and a cut gives a warning.
            policy_mapping_fn: With several agents, chooses other opponents than training's. Episodes count from 0.

        Returns:
            An `Evaluation`, with `mean_return`, each episode's `returns` and `lengths`, `info_means` and
                `keeps_limits`. When it is printed, the number after "+-" is the standard deviation over the episodes.
        """
        self._check_open()
        seed = default_seed(self.config.drawn_seed) if seed is None else seed
        return self._trainers.evaluate(episodes, seed, max_episode_steps, policy_mapping_fn)

    # State.

    def get_state(self) -> State:
        """Gives all that a checkpoint holds but the config, as a dict that nests JSON values and arrays.

        That is the policies, the trainers with their replay, the metrics, the callbacks, and every `ReplayBuffer` among
        the attributes. A subclass adds its own keys to what `super().get_state()` gives.
        """
        own = {"run_id": self.run_id, "iteration": self.iteration, "metrics": self.metrics.get_state()}
        own["log_session"] = None if self._log_folder is None else self._log_folder.saved_session()
        state = own | {"callbacks": self._callbacks.get_state()} | self._trainers.get_state()
        return state if self._is_saving else copied(state)  # A save must not hold replay twice.

    def set_state(self, state: State) -> None:
        """Restores what `get_state` gave. The environments start new episodes.

        Args:
            state: That dict. A subclass reads its own keys from it, and passes it on to `super().set_state`.
        """
        self.run_id, self.iteration = state.get("run_id"), state["iteration"]
        self.metrics.set_state(state["metrics"])
        self._past_results = History()
        self._trainers.set_state(state)
        if self._log_folder is not None:
            self._log_folder.resume(state, Position(self.iteration, self.env_steps))
        self.metrics.end_iteration()  # A callback or a failure saves in the middle of one.
        self._callbacks.set_state(state.get("callbacks", {}))

    def save(self, path: PathLike) -> None:
        """Writes a checkpoint, from which `tfrl.load` resumes the run. Saving changes nothing in the run.

        Args:
            path: A folder, local or on any file system of `tf.io.gfile`. An earlier checkpoint there is replaced
                atomically.

        Raises:
            CheckpointError: If the folder cannot be written, or holds other files and no earlier checkpoint.
        """
        if not self._writes:
            return
        self._is_saving, updates = True, self._updates()
        try:
            counters, places, arrays = split(self.get_state())
        finally:
            self._is_saving = False
        saving.check_finite(arrays)
        probes = saving.probe_arrays([policy.parts for policy in self.policies.values()])
        if self._updates() == updates:  # Or another thread has changed what they show.
            arrays |= probes
        own = {"algorithm": saving.identity(type(self)), "counters": counters, "array_places": places}
        own["callbacks"] = described(self.config.attached_callbacks)
        checkpoint.write(path, self._trainers.manifest() | own | env_class(self.config), arrays)

    def _updates(self) -> list[tuple[int, int]]:
        return [(each.parts.learner.count_updates(), each.parts.clock.now()) for each in self.policies.values()]

    def export(self, path: PathLike, **options: object) -> None:
        """Writes the policy as a model that serves without tfrl, from raw observations to actions.

        Args:
            path: A folder for a SavedModel, or a file that ends in .onnx or .tflite. Several policies each go to
                `path/<id>`, or from a version such as `models/1` to `models/<id>/1`.
            **options: Those of `Policy.export_model`, such as `format`.
        """
        if self._writes:
            write_each({name: each.export_model for name, each in self.policies.items()}, path, **options)

    @property
    def _writes(self) -> bool:
        """Of several workers, which all hold the same, only the first does."""
        return self._run.workers is None or self._run.workers.worker == 0

    def close(self) -> None:
        """Stops the environments and runners that the algorithm made, and finishes its logs. A `with` block calls it.

        The policy stays usable on its own.
        """
        self._is_closed = True
        for policy in self.policies.values():
            policy.parts.clock.release()
        self._run.resources.close()

    def _check_open(self) -> None:
        if self._is_closed:
            raise TfrlError(f"This {type(self).__name__} is closed. Its policy still works; make or load another.")

    def __repr__(self) -> str:
        if not hasattr(self, "_log_folder"):  # A debugger or a traceback may ask before `__init__` is through.
            return super().__repr__()
        facts = [f"policies {', '.join(self.policies)}"] if len(self.policies) > 1 else []
        if self.iteration:
            facts += [f"iteration {self.iteration:,}", f"{self.env_steps:,} steps", status_of(self.metrics.peek())]
        else:
            facts.append("not trained yet")
        facts += ["closed"] if self._is_closed else []
        where = "" if self.config.env is None else f" on {_name_of(self.config.env)}"
        return printable(f"<{type(self).__name__}{where}: {'; '.join(filter(None, facts))}>")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _listed_settings(cls: type[Algorithm]) -> Iterator[listing.Setting]:
    config = merge(cls.get_default_config(), policy_class=cls.policy_class)
    return listing.settings_of(listing.own_first(config.options, type(config)), config.to_dict())


def _given_spaces(observation_space: object, action_space: object, config: Config) -> Spaces | None:
    if isinstance(observation_space, Space) and isinstance(action_space, Space):
        return Spaces(with_padding(observation_space, config.model.get("max_lengths", {})), action_space)
    if observation_space is not None or action_space is not None:
        raise ConfigError(
            f"observation_space and action_space must both be Gymnasium spaces, not {observation_space!r} and "
            f"{action_space!r}."
        )
    return None


def _name_of(env: object) -> str:
    """An environment's id, or else the name of its class or of the function that makes it."""
    if isinstance(env, str):
        return env
    if isinstance(env, functools.partial):
        return _name_of(env.func)
    name = getattr(getattr(env, "spec", None), "id", None) or getattr(env, "__name__", None)
    return name or type(getattr(env, "unwrapped", env)).__name__


def _only(by_id: Mapping[str, T], name: str) -> T:
    if len(by_id) > 1:
        raise _NotJustOne(f"There are several {name}. Pick one of {list(by_id)} from `{name}`.")
    return next(iter(by_id.values()))
