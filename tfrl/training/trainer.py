"""`Trainer`: one policy's share of a run. It collects experience for that policy, and has it learn."""

import contextlib
import contextvars
import dataclasses
import math
from collections.abc import Callable, Collection, Iterator
from typing import ClassVar, cast

from tfrl import registry, spaces
from tfrl.config import Config, merge
from tfrl.config.sections import DEFAULT_ID
from tfrl.datasets.dataset import parse_data
from tfrl.datasets.validation import Spaces
from tfrl.envs.making import TensorEnvs, fixed_num_envs, make_envs_with_any_mask, refuse_running_statistics
from tfrl.envs.multi_agent import MultiAgentEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.graph.replicas import Replicas
from tfrl.metrics import Metrics
from tfrl.policy.config_warnings import refuse_bypassed
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector, env_seed
from tfrl.runners.episodes import SamplingLog
from tfrl.runners.group import EnvRunnerGroup, local_collector
from tfrl.runners.live_group import LiveCollector
from tfrl.runners.multi_agent.sharing import PolicyShare
from tfrl.runners.multi_worker import MultiWorkerCollector
from tfrl.spaces.structure import HasSpaces
from tfrl.storage.state import State
from tfrl.training.built_in_callbacks import Evaluate
from tfrl.training.callbacks import Callback
from tfrl.training.diagnostics import LimitWatch, StuckWatch, warn_of_unbounded_actions

saved_spaces = contextvars.ContextVar[Spaces | None]("saved_spaces", default=None)


@contextlib.contextmanager
def keeping_spaces(saved: Spaces) -> Iterator[None]:
    """An algorithm that is made inside has these spaces, unless it samples from an environment."""
    token = saved_spaces.set(saved)
    try:
        yield
    finally:
        saved_spaces.reset(token)


@dataclasses.dataclass
class Run:
    """What an algorithm shares with its trainers."""

    name: str  # Of the algorithm.
    resources: contextlib.ExitStack  # Closed with the algorithm.
    on_worker_failures: Callable[[list[object], list[object]], None]
    workers: Replicas | None  # Those of a `MultiWorkerMirroredStrategy`.
    calls: Collection[str] = ()  # The names that a user's algorithm uses, of which some may be a policy's methods.
    given_spaces: Spaces | None = None  # The algorithm's `observation_space` and `action_space`, if it has them.
    steps_left: float = math.inf  # Until `learn` returns, when the present training step began.
    steps_to_report: int = 0  # Until the iteration may end. 0 under a `training_step` of a user's, which is one sample.
    # `Trainer.open` sets these:
    spaces: HasSpaces = dataclasses.field(init=False)
    envs: Envs | TensorEnvs | MultiAgentEnvs | None = None
    data: object = None  # A `Dataset`, or its path.


class Trainer:
    """One policy's share of a run: it collects experience for that policy, and has it learn.

    An algorithm makes one of its `trainer_class` for each policy that learns, and holds them as `algorithm.trainers`,
    or as `algorithm.trainer` if there is one. Its default `training_step` calls `step`, which a subclass defines. This
    class itself leaves the step to an algorithm's own `training_step`, as PPO has it.

    Args:
        policy: The policy that it trains.
        metrics: Where that policy's figures go.
        run: What the algorithm shares with all its trainers.
        share: With several agents, the policy's share of the one built-in collector. With one agent it is None, and
            `build_collector` is asked.

    Attributes:
        policy: The policy that it trains.
        config: That policy's settings.
        env_runner_group: What it samples from.
    """

    takes_several_agents: ClassVar[bool] = True
    calls_policy_methods: ClassVar[tuple[str, ...]] = ()  # Beside `learn_on_batch`, so that overriding them counts.

    def __init__(self, policy: Policy, metrics: Metrics, run: Run, share: PolicyShare | None = None) -> None:
        self.policy, self.config, self.metrics, self.run = policy, policy.config, metrics, run
        refuse_bypassed(
            type(policy), Policy, {*self.calls_policy_methods, *run.calls, *registry.names_used(type(self))}
        )
        self._stuck_watch = None
        reported = Metrics()
        if "num_envs" in self.config:  # It samples.
            warn_of_unbounded_actions(policy)
            self._stuck_watch, reported = StuckWatch(policy), metrics
        constraints = policy.codec.constraints
        self._limit_watch = None if constraints is None else LimitWatch(constraints, metrics)
        log = share.log if share else SamplingLog(reported, self.config.metrics_num_episodes_for_smoothing)
        self.env_runner_group = EnvRunnerGroup(policy, share or self.build_collector(), metrics, log)
        run.resources.callback(self.env_runner_group.collector.close)

    @classmethod
    def open(cls, config: Config, run: Run) -> Config:
        """Makes the run's environments, before there is a policy, and gives the config with what they showed.

        Args:
            config: The settings as far as they are known.
            run: Gets the environments and their spaces.
        """
        cls._check_data(config, run)
        if config.env is None:
            return cls._open_without_env(config, run)
        if (fixed := fixed_num_envs(config.env)) is not None:
            if config.num_env_runners:
                raise ConfigError("Remote runners make their own environments: pass an id or a callable.")
            config = _with_num_envs(config, fixed)
        # Remote runners make their own environments, and then this one only shows the spaces.
        count = 1 if config.num_env_runners else config.num_envs
        is_async = not config.num_env_runners and config.gym_env_vectorize_mode == "async"
        envs, config = make_envs_with_any_mask(config, count, is_async, env_seed(config.drawn_seed))
        run.resources.callback(envs.close)
        run.envs, run.spaces = envs, cast(HasSpaces, envs)
        refuse_running_statistics(envs)
        check_given_spaces(run, run.spaces)
        return config if envs.num_envs == count else _with_num_envs(config, envs.num_envs)  # It gave a VectorEnv.

    @classmethod
    def _open_without_env(cls, config: Config, run: Run) -> Config:
        if (stated := run.given_spaces or saved_spaces.get()) is None:
            raise ConfigError(
                f'{run.name} needs an environment, as in {run.name}("CartPole-v1"), or else observation_space and '
                "action_space."
            )
        if config.num_env_runners or run.workers is not None:
            raise ConfigError(f"{run.name} needs an environment for its runners or workers to sample from.")
        for name in filter(config.get, ("env_config", "action_mask_from_info")):
            raise ConfigError(f"{name} needs an environment, and none is given.")
        run.spaces = stated
        return config

    @classmethod
    def _check_data(cls, config: Config, run: Run) -> None:
        if config.get("data") is not None and config.options["data"].parse is parse_data:
            raise ConfigError(f"{run.name} has no replay for data to fill. Subclass tfrl.OffPolicyAlgorithm.")

    def build_collector(self) -> Collector:
        """Gives the source of this policy's experience. Override it to learn from another.

        `__init__` calls it, once `policy` and `config` are set. An override takes the place of runners on Ray too.
        """
        config, envs = self.config, cast(Envs | TensorEnvs, self.run.envs)
        if config.env is None:
            return Collector()
        if self.run.workers is not None:
            return MultiWorkerCollector(self.policy, envs, self.run.workers)
        if not config.num_env_runners:
            return local_collector(self.policy, envs, env_seed(config.drawn_seed, 0, self.policy.parts.clock.now()))
        from tfrl.runners.remote.collector import RayCollector  # Only now is Ray needed.
        from tfrl.runners.remote.streaming import StreamingCollector
        from tfrl.runners.remote.worker import EnvRecipe

        envs.close()
        kind = StreamingCollector if config.get("max_policy_lag") else RayCollector
        make_each = EnvRecipe(config).collector
        return kind({DEFAULT_ID: self.policy}, make_each, config, self.metrics, self.run.on_worker_failures)

    @contextlib.contextmanager
    def fed_by(self, source: LiveCollector) -> Iterator[None]:
        """A context in which `step` learns from a live system's decisions. Subclasses that can do so extend it.

        Args:
            source: The collector that reads the journal of a `Live`.
        """
        usual, window = self.env_runner_group, self.config.get("metrics_num_episodes_for_smoothing", 100)
        self.env_runner_group = live = source.group(self.policy, self.metrics, SamplingLog(self.metrics, window))
        live.log.set_state(usual.log.get_state())
        try:
            yield
        finally:
            usual.log.set_state(live.log.get_state())
            self.env_runner_group = usual

    @property
    def env_steps(self) -> int:
        """The environment steps that this policy has been told of."""
        return self.env_runner_group.env_steps

    def step(self) -> None:
        """Collects, learns and syncs weights once. It is what an algorithm's `training_step` does by default."""
        raise NotImplementedError(f"{self.run.name} must define training_step.")

    def end_iteration(self) -> None:
        """Runs once after the steps of each `train()`."""
        self.policy.exploration.end_iteration()
        self.env_runner_group.collector.end_iteration(self.policy)
        self.sync_weights()
        if self._stuck_watch is not None:
            learners, episodes = (self.metrics.peek(key, default={}) for key in ("learners", "env_runners"))
            self._stuck_watch.check(learners, episodes, self.env_steps)
        if self._limit_watch is not None:
            self._limit_watch.check(self.env_steps)

    def sync_weights(self) -> None:
        """Lets what was sampled and learned take effect in acting."""
        self.env_runner_group.sync_weights()

    def check_callbacks(self, callbacks: list[Callback]) -> None:
        """Raises before training if a callback could never work.

        Args:
            callbacks: Those that are about to run.
        """
        if self.config.env is None and any(isinstance(each, Evaluate) for each in callbacks):
            raise ConfigError(f"Evaluate needs an environment, as the first argument of {self.run.name}.")

    def get_state(self) -> State:
        """Gives all that a checkpoint must hold of the trainer, beside its policy. Extend it through `super()`."""
        return self.env_runner_group.log.get_state() | {"collector": self.env_runner_group.collector.get_state()}

    def set_state(self, state: State) -> None:
        """Restores the trainer from a checkpoint, once the policy has its own state.

        Args:
            state: What `get_state` gave.
        """
        self.env_runner_group.log.set_state(state)
        self.env_runner_group.collector.set_state(state["collector"])


def check_given_spaces(run: Run, of_env: HasSpaces) -> None:
    """Raises if an algorithm was given an environment, and also other spaces than it has."""
    for name, given in run.given_spaces._asdict().items() if run.given_spaces else ():
        if not spaces.same(given, getattr(of_env, name)):
            raise ConfigError(f"{name} is {given}, but the environment's is {getattr(of_env, name)}. Leave it out.")


def _with_num_envs(config: Config, count: int) -> Config:
    if "num_envs" in config.given_fields and config.num_envs != count:
        raise ConfigError(
            f"num_envs is {config.num_envs}, but the environment object holds {count}. "
            "For more copies, pass an id or a callable that makes one."
        )
    return merge(config, found={"num_envs": count})
