"""`Algorithm`: owns the environments, the policy and the loop."""

import contextlib
import functools
import math
import time
import types
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from tfrl import spaces
from tfrl.config import Config, Option, sizes
from tfrl.config.base import newer_field
from tfrl.config.rllib import RLlibCalls
from tfrl.envs.atari import is_atari
from tfrl.envs.games import Games
from tfrl.envs.making import SEVERAL_AGENTS, TensorEnvs, fixed_num_envs, make_envs_with_any_mask, takes_settings
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError, TfrlError
from tfrl.export.writing import write_each
from tfrl.metrics import Metrics
from tfrl.policy import saving
from tfrl.policy.policy import Policy, parts_of
from tfrl.policy.unheeded import warn_of_bypassed
from tfrl.runners.fused_group import FusedGroup
from tfrl.runners.group import EnvRunnerGroup, LocalGroup, env_seed_at
from tfrl.runners.worker_group import WorkerGroup
from tfrl.spaces.fitting import HasSpaces
from tfrl.storage import checkpoint
from tfrl.storage.files import WriteError
from tfrl.storage.paths import PathLike, Place, locate
from tfrl.storage.state import Arrays, Json, State
from tfrl.training import lineup, workers
from tfrl.training.callbacks import Callback, listens, warn_of_unknown_events
from tfrl.training.evaluation import Evaluation, Evaluator
from tfrl.training.log_folder import LogFolder
from tfrl.training.presets import get_preset
from tfrl.training.stuck import StuckWatch, warn_of_unbounded_actions
from tfrl.training.team import Loop, Team
from tfrl.training.team_evaluation import TeamEvaluator
from tfrl.training.writers import ProgressReport


class _NoOnePolicy(ConfigError, AttributeError):
    pass


class Algorithm:
    """Subclass it with a `config_class`, a `policy_class` and a `training_step`.

    It is made from an environment and config fields: `PPO("CartPole-v1", lr=3e-4)`. The environment is a
    Gymnasium id, a callable that returns an `Env`, an `Env`, a `VectorEnv` or a `TensorEnv`; or for several agents,
    PettingZoo's. Then `_setup` and `training_step` run once for each trained policy, with `policy`, `config`,
    `metrics`, `env_runner_group` and whatever they set bound to it.
    """

    config_class: ClassVar[type[Config]] = Config
    policy_class: ClassVar[type[Policy] | None] = None
    # A subclass narrows these by annotating them again, and an editor then completes its own fields.
    config: Config
    policy: Policy
    policies: Mapping[str, Policy]  # Each by its id.
    _tfrl_team: Team | None = None
    _tfrl_plays_several: ClassVar[bool] = True
    _calls_itself: ClassVar[tuple[str, ...]] = ()  # Those of a policy's NumPy methods that the loop goes through.
    _tfrl_has_replay: ClassVar[bool] = False

    def __init__(self, env: object = None, *, config: Config | Mapping[str, Any] | None = None, **fields: Any) -> None:
        if isinstance(env, Config) and config is None:
            env, config = None, env
        resolved = self._resolve_config(config, fields if env is None else {"env": env, **fields})
        self._tfrl_workers = workers.joined(resolved)
        self.metrics = Metrics()
        self.iteration = 0
        self._callbacks: list[Callback] = []
        self._stop_at: float = math.inf  # `learn` ends at this many steps.
        self._closed = False
        with contextlib.ExitStack() as self._resources:
            sizes.check_batches(resolved, 1)  # Making the environments may take long.
            envs, given = self._tfrl_open(resolved)
            if isinstance(envs, Games):
                self._tfrl_form_team(resolved, envs)
            else:
                self._tfrl_make_policy(resolved, envs, given)
            self._attached = _checked(
                [each() if isinstance(each, type) else each for each in self.config.all_callbacks]
            )
            self._tfrl_check_callbacks(self._attached)
            self._use_callbacks([])
            self._resources.callback(self._evaluator.close)
            is_logging = self.config.log_dir is not None and self._tfrl_writes
            self._log_folder = LogFolder(self.config.log_dir or "") if is_logging else None
            if self._log_folder is not None:
                self._resources.callback(self._log_folder.close)
            if self.config.checkpoint_every is not None:
                checkpoint.check_replaceable(self._periodic_path)
            self._resources = self._resources.pop_all()

    def _tfrl_make_policy(self, config: Config, envs: Envs | TensorEnvs | None, given: HasSpaces) -> None:
        for name in (*lineup.FIELDS, "centralized_critic"):
            if newer_field(config, name):
                raise ConfigError(f"{name} is for several agents, and needs a PettingZoo environment.")
        self.config = config.frozen_copy()
        sizes.check_batches(self.config, spaces.nbytes(given.observation_space))
        self.policy = self.config.policy_class(given.observation_space, given.action_space, self.config)
        parts_of(self.policy).clock.is_owned = True
        self._tfrl_set_up()
        self.env_runner_group = self._make_group(cast(Envs | TensorEnvs, envs))
        runner = getattr(self.env_runner_group, "runner", None)
        self._evaluator: Evaluator | TeamEvaluator = Evaluator(self.policy, self.config, runner)

    def _tfrl_form_team(self, config: Config, envs: Games) -> None:
        if not self._tfrl_plays_several:
            raise ConfigError(SEVERAL_AGENTS)
        if self._tfrl_workers is not None:
            raise ConfigError("A MultiWorkerMirroredStrategy takes environments with one agent. Use MirroredStrategy.")
        if config.num_env_runners and newer_field(config, "max_policy_lag"):
            raise ConfigError("Several agents are not sampled asynchronously. Use PPO, or set num_env_runners=0.")
        methods = self._resolve_config, self._tfrl_set_up, self._get_state, self._set_state
        loop = Loop(vars(self), *methods, lambda removed, new: self.on_worker_failures(removed, new))
        self._tfrl_team = team = Team(config, envs, self.metrics, loop, self._resources)
        self._evaluator = TeamEvaluator(team.policies, team.config, getattr(team.group, "runner", None))

    @property
    def _tfrl_writes(self) -> bool:
        """Of several workers, which all hold the same, only the first does."""
        return self._tfrl_workers is None or self._tfrl_workers.worker == 0

    def _tfrl_set_up(self) -> None:
        warn_of_bypassed(type(self.policy), Policy, self._calls_itself)
        self._tfrl_stuck_watch = None
        if "num_envs" in self.config:  # It samples.
            warn_of_unbounded_actions(self.policy)
            self._tfrl_stuck_watch = StuckWatch(self.policy)
        self._setup()

    def _tfrl_check_progress(self) -> None:
        if self._tfrl_stuck_watch is not None:
            learners, episodes = (self.metrics.peek(key, default={}) for key in ("learners", "env_runners"))
            self._tfrl_stuck_watch.check(learners, episodes, self.env_steps)

    def _tfrl_for_each_policy(self, function: Callable[[], object]) -> None:
        if self._tfrl_team is None:
            function()
        else:
            self._tfrl_team.for_each(function)

    if not TYPE_CHECKING:  # Unlike a property, this gives way to whatever a user's class has of that name.

        def __getattr__(self, name):
            team = self._tfrl_team
            if name == "policies":
                return types.MappingProxyType({lineup.DEFAULT_ID: self.policy} if team is None else team.policies)
            if name == "policy" and team is not None:
                raise _NoOnePolicy(f"There are several policies. Pick one of {list(team.policies)} from `policies`.")
            return getattr(super(), "__getattr__", super().__getattribute__)(name)

    def get_team(self) -> Team | None:
        """For `tfrl.load`, which calls it through the class."""
        return self._tfrl_team

    @classmethod
    def get_default_config(cls) -> Config:
        return cls.config_class()

    @classmethod
    def from_preset(cls, name: str, env: object = None, **overrides: Any) -> Self:
        """An algorithm with the settings tuned for a task, `total_steps` included, on that task or on `env`."""
        preset = get_preset(cls, name)
        if not isinstance(env, str | None) and not takes_settings(env, preset.get("env_config", {})):
            preset.pop("env_config", None)
        config = cls.get_default_config().set_fields(preset)
        if fixed_num_envs(env) is not None and "num_envs" in config and "num_envs" not in overrides:
            _spread_over(config, fixed_num_envs(env) or 1)
        return cls(env, config=config, **overrides)

    @classmethod
    def _resolve_config(cls, given: Config | Mapping[str, Any] | None, fields: Mapping[str, Any]) -> Config:
        default = cls.get_default_config()
        if isinstance(given, Config) and not isinstance(given, type(default)):
            RLlibCalls.callbacks(default, given.all_callbacks)
            given = {name: given[name] for name in given.given_fields}
        config = given.copy() if isinstance(given, Config) else default
        earlier = {} if given is None or isinstance(given, Config) else dict(given)
        policy_class = fields.get("policy_class") or earlier.get("policy_class") or config.policy_class
        if (policy_class := policy_class or cls.policy_class) is None:
            raise ConfigError(f"{cls.__name__} has no policy. Set its policy_class, or pass policy_class=.")
        chosen = {"policy_class": policy_class}
        config = config.fitted_to(policy_class).set_fields(earlier | chosen).set_fields({**fields, **chosen})
        if "data" in config and config.options["data"].gives_way and not cls._tfrl_has_replay:
            raise ConfigError(f"{cls.__name__} has no replay for data to fill. Subclass tfrl.OffPolicyAlgorithm.")
        cls._tfrl_check_sources(config)
        if config.get("clip_rewards", False) is None and is_atari(config.env):
            config.clip_rewards = True
        return config

    @classmethod
    def _tfrl_check_sources(cls, config: Config) -> None:
        if config.env is None:
            raise ConfigError(f'{cls.__name__} needs an environment, as in {cls.__name__}("CartPole-v1").')
        if (fixed := fixed_num_envs(config.env)) is not None:
            if config.num_env_runners:
                raise ConfigError("Remote runners make their own environments: pass an id or a callable.")
            _set_num_envs(config, fixed)

    def _tfrl_open(self, config: Config) -> tuple[Envs | TensorEnvs | Games | None, HasSpaces]:
        """(what `_make_group` gets, what gives the spaces). `config` may still be changed."""
        # Remote runners make their own environments; here one only shows the spaces.
        is_local = config.num_env_runners == 0
        count = config.num_envs if is_local else 1
        config.draw_seed()
        is_async = is_local and config.gym_env_vectorize_mode == "async"
        envs = make_envs_with_any_mask(config, count, is_async, env_seed_at(config.drawn_seed, 0, 0))
        self._resources.callback(envs.close)
        if envs.num_envs != count:  # The callable gave a VectorEnv.
            _set_num_envs(config, envs.num_envs)
        if not isinstance(envs, Games):
            warn_of_wrappers(envs)
        return envs, cast(HasSpaces, envs)

    def _tfrl_check_callbacks(self, callbacks: list[Callback]) -> None:
        """Says before training which of them could never work."""

    def _setup(self) -> None:
        """For subclasses: runs once the policy exists, before any runner starts."""

    def _make_group(self, envs: Envs | TensorEnvs) -> EnvRunnerGroup:
        if self._tfrl_workers is not None:
            return WorkerGroup(self.policy, self.metrics, envs, self._tfrl_workers)
        if self.config.num_env_runners == 0:
            return (FusedGroup if isinstance(envs, TensorEnvs) else LocalGroup)(self.policy, self.metrics, envs)
        from tfrl.runners.remote.group import RemoteGroup  # Only now is Ray needed.
        from tfrl.runners.remote.streaming import StreamingGroup

        envs.close()
        kind = StreamingGroup if newer_field(self.config, "max_policy_lag") else RemoteGroup
        group = kind(self.policy, self.metrics, lambda removed, new: self.on_worker_failures(removed, new))
        self._resources.callback(group.close)
        return group

    def on_worker_failures(self, removed: list[Any], new: list[Any]) -> None:
        """For subclasses: called with the Ray actors that failed, and those that took their places."""

    @property
    def env_steps(self) -> int:
        """Environment steps sampled so far, over all runners and resumes."""
        return (self._tfrl_team or self.env_runner_group).env_steps

    @property
    def running_callbacks(self) -> list[Callback]:
        """Those of the config, and of the `learn` that is running."""
        return self._callbacks

    @property
    def _periodic_path(self) -> Place:
        return locate(self.config.log_dir or "") / "checkpoint"

    def training_step(self) -> None:
        """Samples, learns and syncs weights, logging to `self.metrics`."""
        raise NotImplementedError(f"{type(self).__name__} must define training_step.")

    def train(self) -> dict[str, Any]:
        """Runs one iteration, and returns the metrics as a nested dict of plain numbers."""
        self._check_open()
        start, before = time.perf_counter(), self.env_steps
        team = self._tfrl_team
        step = self.training_step if team is None else functools.partial(team.step, self.training_step)
        step()
        while self.env_steps < self._stop_at and self._is_too_short(self.env_steps - before, start):
            step()
        self._tfrl_for_each_policy(self._end_iteration)
        self._tfrl_for_each_policy(self._tfrl_check_progress)
        if team is not None:
            team.group.end_iteration()
        self.iteration += 1
        seconds = time.perf_counter() - start
        timers = {"iteration": seconds, "env_steps_per_second": (self.env_steps - before) / seconds}
        self.metrics.aggregate([timers], key="timers")
        self.metrics.log_value("training_iteration", self.iteration, reduce="max")
        self.metrics.log_value("time_total_s", seconds, reduce="sum")
        result = self.metrics.peek()
        for callback in self._callbacks:
            callback.on_train_result(self, result)
            result = self.metrics.peek()
        self.metrics.end_iteration()
        if self._log_folder is not None:
            self._log_folder.write(result, self.env_steps)
        every = self.config.checkpoint_every
        if every is not None and self.env_steps // every > before // every:
            try:
                self.save(self._periodic_path)
            except WriteError as error:  # To stop would lose the very training that it was meant to keep.
                warnings.warn(f"{error} Training goes on.", RuntimeWarning, stacklevel=2)
        return result

    def _is_too_short(self, steps: int, start: float) -> bool:
        """Whether an iteration that began at `start` and has sampled `steps` must go on."""
        return steps < self.config.get("min_sample_timesteps_per_reporting", 0) or (
            time.perf_counter() - start < self.config.get("min_time_s_per_reporting", 0)
        )

    def _end_iteration(self) -> None:
        self.policy.exploration.end_iteration()
        self.env_runner_group.end_iteration()
        self.env_runner_group.sync_weights()

    def learn(
        self, steps: int | None = None, *, callbacks: Callback | Iterable[Callback] = (), progress: bool = True
    ) -> Self:
        """Trains for `steps` more steps, or up to `config.total_steps`. The last sample may overshoot."""
        steps = Option(None, kind=int | None, low=0).check(steps, "steps")
        target = self.config.total_steps if steps is None else self.env_steps + steps
        callbacks = _checked([callbacks] if isinstance(callbacks, Callback) else list(callbacks))
        self._tfrl_check_callbacks(callbacks)
        self._use_callbacks(callbacks)
        self._stop_at = target
        report = ProgressReport(type(self).__name__, self.env_steps, target) if progress else None
        try:
            idle = 0
            while (before := self.env_steps) < self._stop_at:
                result = self.train()
                idle = idle + 1 if self.env_steps == before else 0
                if idle == 100:
                    raise ConfigError("training_step samples nothing, so learn() would never end. Call train().")
                if report is not None:
                    report.write(result, self.env_steps)
            self._tfrl_for_each_policy(self._tfrl_use_averages)
        finally:
            self._use_callbacks([])
            self._stop_at = math.inf
            if report is not None:
                report.close()
            if self._log_folder is not None and not self._closed:
                self._log_folder.flush()
        return self

    def _tfrl_use_averages(self) -> None:
        if parts_of(self.policy).learner.use_averages():
            self.env_runner_group.sync_weights()

    def _use_callbacks(self, callbacks: list[Callback]) -> None:
        def listeners(event: str) -> list[Callable[..., None]]:
            return [functools.partial(getattr(each, event), self) for each in self._callbacks if listens(each, event)]

        self._callbacks, group = [*self._attached, *callbacks], self.env_runner_group
        if self._tfrl_team is None:
            group.listeners, group.episode_listeners = listeners("on_sample"), listeners("on_episode_end")
        else:
            self._tfrl_team.listen(listeners("on_sample"), listeners("on_episode_end"))

    def add_policy(
        self,
        policy_id: str,
        *,
        copy_of: str | None = None,
        train: bool = False,
        policy_mapping_fn: Callable[[Hashable, int], str] | Mapping[Hashable, str] | None = None,
        **settings: object,
    ) -> Policy:
        """A further policy for several agents: new, or as `copy_of` is now. It stays so unless it is to `train`.

        `settings` are its own config fields. A `policy_mapping_fn` takes the place of the present one.
        """
        self._check_open()
        if self._tfrl_team is None:
            raise ConfigError("add_policy is for several agents, and needs a PettingZoo environment.")
        return self._tfrl_team.add(policy_id, copy_of, bool(train), policy_mapping_fn, settings)

    def stop(self) -> None:
        """Makes `learn` return after this training step. Safe in a callback, a signal handler or another thread."""
        if self._stop_at < math.inf:
            self._stop_at = 0

    def evaluate(
        self,
        episodes: int = 10,
        seed: int | None = None,
        *,
        max_episode_steps: int | None = None,
        policy_mapping_fn: Callable[[Hashable, int], str] | Mapping[Hashable, str] | None = None,
    ) -> Evaluation:
        """Plays whole episodes without exploration. Without a `seed`, the config's gives one.

        `max_episode_steps` cuts them. By default that is at 10,000 steps, with a warning, if there is no time limit.
        With several agents, a `policy_mapping_fn` chooses other opponents than training's. Episodes count from 0.
        """
        self._check_open()
        team, evaluator = self._tfrl_team, self._evaluator
        seed = (team or self).config.drawn_seed + 1 if seed is None else seed
        if team is not None and isinstance(evaluator, TeamEvaluator):
            return evaluator(episodes, seed, max_episode_steps, team.casting_under(policy_mapping_fn))
        if policy_mapping_fn is not None:
            raise ConfigError("policy_mapping_fn is for several agents, and needs a PettingZoo environment.")
        return cast(Evaluator, evaluator)(episodes, seed, max_episode_steps)

    def save(self, path: PathLike) -> None:
        """Writes everything that `tfrl.load` needs to resume. An earlier checkpoint is replaced atomically."""
        if not self._tfrl_writes:
            return
        if self._tfrl_team is None:
            manifest, arrays = saving.contents(self.policy)
            manifest["counters"], more_arrays = self._get_state()
            arrays |= more_arrays
        else:
            manifest, arrays = self._tfrl_team.contents()
        checkpoint.write(path, manifest | {"algorithm": saving.identity(type(self))}, arrays)

    def export(self, path: PathLike, **options: Any) -> None:
        """The same as `policy.export_model`. Several policies each go to `path/<id>`."""
        if not self._tfrl_writes:
            return
        if self._tfrl_team is None or len(self._tfrl_team.policies) == 1:
            self.policy.export_model(path, **options)
        else:
            write_each({name: each.export_model for name, each in self._tfrl_team.policies.items()}, path, **options)

    def resume_from(self, counters: Json, arrays: Arrays) -> None:
        """For `tfrl.load`, once the policy has its state. It calls this through the class: a user's may hide it."""
        self._set_state(counters, arrays)

    def _get_state(self) -> State:
        """(JSON, arrays) for all but the policy. Subclasses extend this and `_set_state`."""
        own = {"iteration": self.iteration, "metrics": self.metrics.get_state()}
        return own | self.env_runner_group.get_state(), {}

    def _set_state(self, counters: Json, arrays: Arrays) -> None:
        self.iteration = counters["iteration"]
        self.metrics.set_state(counters["metrics"])
        self.metrics.end_iteration()  # A callback or a failure saves in the middle of one.
        self.env_runner_group.set_state(counters)

    def close(self) -> None:
        """Stops the environments and runners that it made. The policy stays usable, as one that is alone."""
        self._closed = True
        for policy in [self.policy] if self._tfrl_team is None else self._tfrl_team.policies.values():
            parts_of(policy).clock.release()
        self._resources.close()

    def _check_open(self) -> None:
        if self._closed:
            raise TfrlError(f"This {type(self).__name__} is closed. Its policy still works; make or load another.")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def warn_of_wrappers(envs: Envs | TensorEnvs) -> None:
    if isinstance(envs, Envs) and envs.has("obs_rms"):
        warnings.warn(
            "The environment is wrapped in NormalizeObservation, whose statistics reach no evaluation, "
            "checkpoint or export. Remove it, and set normalize_observations=True.",
            stacklevel=4,
        )


def _checked(callbacks: list[Any]) -> list[Callback]:
    if not all(isinstance(callback, Callback) for callback in callbacks):
        raise ConfigError(f"callbacks must be instances of tfrl.callbacks.Callback, not {callbacks!r}.")
    for callback in callbacks:
        warn_of_unknown_events(callback)
    return callbacks


def _set_num_envs(config: Config, count: int) -> None:
    if "num_envs" in config.given_fields and config.num_envs != count:
        raise ConfigError(
            f"num_envs is {config.num_envs}, but the environment object holds {count}. "
            "For more copies, pass an id or a callable that makes one."
        )
    config.change_default("num_envs", count)


def _spread_over(config: Config, num_envs: int) -> None:
    """Moves a preset to another number of environments, with the same number of steps in a sample."""
    if "rollout_fragment_length" in config:
        config.rollout_fragment_length = max(config.rollout_fragment_length * config.num_envs // num_envs, 1)
    config.num_envs = num_envs
