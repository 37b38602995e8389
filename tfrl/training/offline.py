"""The loop that BC, IQL, TD3+BC and CQL share: draw from a data set, and learn. A step is an update."""

import contextlib
import contextvars
import os
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, ClassVar, NoReturn, TypeVar

from tfrl import spaces
from tfrl.codec.features import features_of, seen_space
from tfrl.config import Config, option
from tfrl.datasets.columns import Spaces
from tfrl.datasets.dataset import Dataset, as_dataset, parse_data
from tfrl.datasets.source import DataSource
from tfrl.envs.making import TensorEnvs, make_envs
from tfrl.envs.stepping import Envs
from tfrl.errors import CheckpointError, ConfigError
from tfrl.metrics import Metrics
from tfrl.policy.policy import parts_of
from tfrl.runners.group import EnvRunnerGroup, Runner
from tfrl.storage.paths import locate
from tfrl.storage.state import Arrays, Json, State, prefixed, under
from tfrl.training.algorithm import Algorithm, warn_of_wrappers
from tfrl.training.callbacks import Callback, Evaluate, listens
from tfrl.training.divergence import ValueWatch, in_user_rewards

T = TypeVar("T")

_OF_SAMPLING = (
    *("num_envs", "rollout_fragment_length", "gym_env_vectorize_mode", "num_env_runners", "ray_address"),
    *("sample_timeout_s", "max_num_env_runner_restarts", "metrics_num_episodes_for_smoothing"),
)
_saved_spaces: contextvars.ContextVar[Spaces | None] = contextvars.ContextVar("saved_spaces", default=None)


@contextlib.contextmanager
def keeping_spaces(saved: Spaces) -> Iterator[None]:
    """An algorithm that is made inside has these spaces, whichever of data and environment first gave them."""
    token = _saved_spaces.set(saved)
    try:
        yield
    finally:
        _saved_spaces.reset(token)


class OfflineConfig(Config, soft_defaults=True):
    """The fields of learning from data. One that does not bootstrap lists `n_step` as `unused`."""

    unused = dict.fromkeys(_OF_SAMPLING, "It learns from data, and samples nothing.")

    data: Dataset | os.PathLike[str] | str | None = option(
        None, "A `tfrl.Dataset`, or a path for `Dataset.load`.", parse=parse_data
    )
    total_steps: int = 50_000
    model: dict[str, Any] = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"}
    normalize_observations: bool = True
    normalize_rewards: bool = True
    train_batch_size: int = option(256, "Rows in one update.", low=1)
    n_step: int = option(1, "Rewards summed before a target bootstraps.", low=1)
    held_out_fraction: float = option(0.05, "Share of the episodes that only measure the loss.", low=0, high=0.5)
    replay_capacity: int | None = option(
        None, "Rows of a streamed data set that are held at once. None: 200,000, or 64 MB of them.", low=1
    )
    min_sample_timesteps_per_reporting: int = option(1000, "Updates in one `train()`.", low=0)

    def validate(self) -> None:
        super().validate()
        for name in ("env_config", "action_mask_from_info") if self.env is None else ():
            if self[name]:
                raise ConfigError(f"{name} needs an environment, and none is given.")
        if self.model["use_lstm"] and "n_step" in self:
            raise ConfigError("model.use_lstm: this algorithm learns from single transitions. BC takes an LSTM.")
        if getattr(kind := self.exploration_config.get("type"), "__name__", kind) == "RE3":
            raise ConfigError("exploration_config: RE3 rewards new experience, and learning from data gathers none.")

    def is_usual_batch(self, rows: int) -> bool:
        return rows % self.train_batch_size == 0 and not self.model["use_lstm"]


class _NoRunners(EnvRunnerGroup):
    """Only counts the steps."""

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise ConfigError("This algorithm learns from data, and has no runners. To sample, use tfrl.Dataset.record.")

    def foreach_env_runner(self, function: Callable[[Runner], T]) -> list[T]:
        self._refuse()

    _sample_steps = _sample_episodes = _refuse

    def close(self) -> None:
        pass


class OfflineAlgorithm(Algorithm):
    """Learns from `self.data`. An environment is optional: it gives the spaces, and serves `evaluate`."""

    config_class: ClassVar[type[Config]] = OfflineConfig
    config: OfflineConfig
    data: Dataset

    @classmethod
    def _tfrl_check_sources(cls, config: Config) -> None:
        if config["data"] is None:
            is_data = isinstance(config.env, Dataset | os.PathLike | Mapping)
            hint = " Its first argument is an environment." if is_data else ""
            raise ConfigError(f"{cls.__name__} needs data, as in {cls.__name__}(data=path_or_dataset).{hint}")

    def _tfrl_open(self, config: Config) -> tuple[None, Spaces]:
        given, saved = config["data"], _saved_spaces.get()
        data, stated, whose = as_dataset(given), saved, "the saved policy"
        if not isinstance(given, Dataset):  # A run may be resumed from another folder.
            config["data"] = str(locate(given).resolve())
        if config.env is not None:
            with contextlib.closing(make_envs(config, 1, False)) as envs:
                warn_of_wrappers(envs)
            if saved is None:
                stated, whose = Spaces(envs.observation_space, envs.action_space), "the environment"
            elif name := spaces.misfit(saved, envs):
                raise CheckpointError(
                    f"The environment's {name} is {getattr(envs, name)}, but the policy has {getattr(saved, name)}."
                )
        self.data = data if stated is None else data.fitted_to(*stated, whose)
        for doubt in self.data.doubts_about_spaces():
            warnings.warn(doubt, stacklevel=3)
        stated = Spaces(self.data.observation_space, self.data.action_space)
        features = features_of(seen_space(stated.observation_space, config.model), config.model)
        if "normalize_observations" not in config.given_fields and not any(each.is_normalizable for each in features):
            config.change_default("normalize_observations", False)
        return None, stated

    def _setup(self) -> None:
        if self.policy.is_recurrent and "n_step" in self.config:
            raise ConfigError(f"{type(self).__name__} learns from single transitions, so it takes no recurrent model.")
        parts_of(self.policy).clock.release()  # It then counts each update, also inside a run of them.
        self._source = DataSource(self.policy, self.data, self.config)
        self._value_watch = ValueWatch(self.config.gamma, self.policy.codec.reward_normalizer)
        self._iteration_began = 0

    def _make_group(self, envs: Envs | TensorEnvs | None) -> EnvRunnerGroup:
        return _NoRunners(self.policy, Metrics())

    def training_step(self) -> None:
        """One run of updates, in one compiled call."""
        config, done = self.config, self.env_steps
        ends = [self._iteration_began + config.min_sample_timesteps_per_reporting, self._stop_at]
        with self.metrics.log_time(("timers", "sample")):
            rows, count = self._source.next_run(done, max(int(min(ends)) - done, 1))
        with self.metrics.log_time(("timers", "learn")):
            result = self.policy.learn_on_batch(rows, minibatch_size=config.train_batch_size, shuffle=False)
        self.env_runner_group.env_steps += count
        self._value_watch.note(rows)
        self.metrics.aggregate([in_user_rewards(self.policy.codec, result["learner_stats"])], key="learners")

    def train(self) -> dict[str, Any]:
        self._iteration_began = self.env_steps
        return super().train()

    def _end_iteration(self) -> None:
        super()._end_iteration()
        totals = {"learners": {"num_updates_lifetime": self.env_steps}, "held_out": self._source.held_out_losses()}
        self.metrics.aggregate([totals])
        self._value_watch.check(self.metrics.peek("learners"), len(self._source))

    def _tfrl_check_callbacks(self, callbacks: list[Callback]) -> None:
        for each in callbacks:
            if isinstance(each, Evaluate) and self.config.env is None:
                raise ConfigError(f"Evaluate needs an environment, as in {type(self).__name__}(env, data=...).")
            for event in ("on_sample", "on_episode_end"):
                if listens(each, event):
                    warnings.warn(f"{type(each).__name__}.{event} is never called: nothing is sampled.", stacklevel=3)

    def _get_state(self) -> State:
        counters, arrays = super()._get_state()
        return counters | {"data_digest": self._source.digest}, arrays | prefixed(
            "draws", self._source.draws.get_state()
        )

    def _set_state(self, counters: Json, arrays: Arrays) -> None:
        super()._set_state(counters, arrays)
        self._source.draws.set_state(under("draws", arrays))
        if counters["data_digest"] != self._source.digest:
            message = "This run goes on with other data than it was saved with. Its normalisers stay as they were."
            warnings.warn(message, stacklevel=2)
