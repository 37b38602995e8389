"""`Algorithm`: a run, from its environment and settings to its checkpoints."""

import contextlib
import functools
import math
import secrets
import time
import types
import warnings
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar, Self, TypeVar

from gymnasium import Space

from tfrl import registry
from tfrl.config import Config, Option, merge, sizes
from tfrl.config.resolution import with_seed
from tfrl.datasets.validation import Spaces
from tfrl.envs.ids import is_atari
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
from tfrl.training.callbacks import Callback, Callbacks, described
from tfrl.training.evaluation import Evaluation
from tfrl.training.history import History
from tfrl.training.multi_agent import make_trainers
from tfrl.training.presets import preset_config
from tfrl.training.reporting import LogFolder, ProgressReport, status_of
from tfrl.training.trainer import Run, Trainer
from tfrl.training.trainers import MappingFn, make_policy

if TYPE_CHECKING:
    import pandas

T = TypeVar("T")

_MOST_IDLE_ITERATIONS = 100


class _NotJustOne(ConfigError, AttributeError):
    """There are several of what was asked for."""


class Algorithm:
    """Holds a trainer for each policy that learns, and runs their steps. It reports, evaluates, saves and exports.

    Subclass it with a `config_class`, a `policy_class`, and either a `training_step` or a `trainer_class`.

    Args:
        env: A Gymnasium id, a callable that returns an `Env`, an `Env`, a `VectorEnv` or a `TensorEnv`; or for several
            agents, PettingZoo's.
        config: A config, or a dict of its fields.
        observation_space: With `action_space`, takes the place of an environment, for a run that `tfrl.Live` feeds.
        action_space: Likewise.
        **fields: Config fields, which overrule those of `config`, as in `PPO("CartPole-v1", lr=3e-4)`.
    """

    config_class: ClassVar[type[Config]] = Config
    policy_class: ClassVar[type[Policy] | None] = None
    trainer_class: ClassVar[type[Trainer]] = Trainer
    # A subclass narrows this and `policy` by annotating them again, and an editor then completes its own fields.
    config: Config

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
                logs = LogFolder(self.config.log_dir, self.run_id, self.config.checkpoint_every is not None)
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
        """A new config of this algorithm's class."""
        return cls.config_class()

    @classmethod
    def from_preset(cls, name: str, env: object = None, **overrides: object) -> Self:
        """An algorithm with the settings tuned for the task `name`, `total_steps` too, on that task or on `env`."""
        return cls(env, config=preset_config(cls, cls.get_default_config(), name, env, overrides), **overrides)

    def build_policy(self, config: Config, spaces: HasSpaces) -> Policy:
        """Gives the policy of a run with one agent."""
        return make_policy(config, spaces)

    # What it holds.

    @property
    def policies(self) -> Mapping[str, Policy]:
        """Each policy by its id."""
        return types.MappingProxyType(self._trainers.policies)

    @property
    def policy(self) -> Policy:
        """The only policy."""
        return _only(self.policies, "policies")

    @property
    def trainers(self) -> Mapping[str, Trainer]:
        """The trainer of each policy that learns, by that policy's id."""
        return types.MappingProxyType(self._trainers.by_id)

    @property
    def trainer(self) -> Trainer:
        """The only trainer."""
        return _only(self.trainers, "trainers")

    @property
    def env_runner_group(self) -> EnvRunnerGroup:
        """What a `training_step` samples from."""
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
        """Those of the config, and of the `learn` that is running."""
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
            policy_id: Its id.
            copy_of: The id of a policy whose present weights it starts with.
            train: Whether it learns. Otherwise it stays as it is.
            policy_mapping_fn: Takes the place of the present mapping.
            **settings: Its own config fields.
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
        """Runs one iteration, and returns the metrics as a nested dict of plain numbers."""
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
        """Calls `train` until enough steps have been sampled. The last sample may overshoot.

        Args:
            steps: How many more steps to take. None: up to `config.total_steps`.
            callbacks: Those that run during this call, after the config's.
            progress: Whether to report how far it has come.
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
        """For subclasses: called with the Ray actors that failed, and those that took their places."""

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
        """Plays whole episodes without exploration.

        Args:
            episodes: How many.
            seed: Picks the episodes. None: the config's seed gives one.
            max_episode_steps: Cuts them. With no time limit the default is 10,000 steps or more, with a warning.
            policy_mapping_fn: With several agents, chooses other opponents than training's. Episodes count from 0.
        """
        self._check_open()
        seed = self.config.drawn_seed + 1 if seed is None else seed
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
        """Takes back what `get_state` gave. The environments start new episodes."""
        self.run_id, self.iteration = state.get("run_id"), state["iteration"]
        self.metrics.set_state(state["metrics"])
        self._past_results = History()
        self._trainers.set_state(state)
        if self._log_folder is not None:
            self._log_folder.resume(state, Position(self.iteration, self.env_steps))
        self.metrics.end_iteration()  # A callback or a failure saves in the middle of one.
        self._callbacks.set_state(state.get("callbacks", {}))

    def save(self, path: PathLike) -> None:
        """Writes all that `tfrl.load` needs to the folder `path`. An earlier checkpoint is replaced atomically."""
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
        checkpoint.write(path, self._trainers.manifest() | own, arrays)

    def _updates(self) -> list[tuple[int, int]]:
        return [(each.parts.learner.count_updates(), each.parts.clock.now()) for each in self.policies.values()]

    def export(self, path: PathLike, **options: object) -> None:
        """The same as `policy.export_model`, with its `options`.

        Several policies each go to `path/<id>`, or from a version such as `models/1` to `models/<id>/1`.
        """
        if self._writes:
            write_each({name: each.export_model for name, each in self.policies.items()}, path, **options)

    @property
    def _writes(self) -> bool:
        """Of several workers, which all hold the same, only the first does."""
        return self._run.workers is None or self._run.workers.worker == 0

    def close(self) -> None:
        """Stops the environments and runners that it made. The policy stays usable, as one that is alone."""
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
