"""The loop that BC, IQL, TD3+BC and CQL share: draw from a data set, and learn. A step is an update."""

import contextlib
import functools
import os
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import ClassVar, cast

from gymnasium.spaces import Box

from tfrl import registry, spaces
from tfrl.codec.action_range import ActionRange
from tfrl.codec.features import features_of, seen_space
from tfrl.config import Config, merge, option
from tfrl.datasets.action_ranges import check_within, narrowed, parse_pairs
from tfrl.datasets.dataset import Dataset, as_dataset, parse_data, saved_form
from tfrl.datasets.growing import GrowingSource
from tfrl.datasets.later_data import ACTIONS_KEY, check_actions
from tfrl.datasets.source import DataSource
from tfrl.datasets.validation import Spaces
from tfrl.envs.making import make_envs, refuse_running_statistics
from tfrl.errors import CheckpointError, ConfigError
from tfrl.metrics import Metrics
from tfrl.nests import Nest
from tfrl.policy.policy import Policy
from tfrl.runners.collector import Collector
from tfrl.runners.live_group import LiveCollector
from tfrl.spaces.structure import HasSpaces
from tfrl.storage.state import State
from tfrl.training.algorithm import Algorithm
from tfrl.training.callbacks import Callback, listens
from tfrl.training.diagnostics import ValueWatch, in_user_rewards
from tfrl.training.trainer import Run, Trainer, check_given_spaces, saved_spaces

_OF_SAMPLING = (
    *("num_envs", "rollout_fragment_length", "gym_env_vectorize_mode", "num_env_runners", "ray_address"),
    *("sample_timeout_s", "max_num_env_runner_restarts", "metrics_num_episodes_for_smoothing", "constraints"),
)


def _parse_range(given: Nest, current: object, name: str) -> list[list[float]] | None:
    return None if given is None else list(parse_pairs(given, name).tolist())


class OfflineConfig(Config, soft_defaults=True):
    """The settings that all offline algorithms share, and the base class of those of your own.

    Schedules and intervals count updates. The config of an algorithm that does not bootstrap lists `n_step` as
    `unused`.
    """

    unused = dict.fromkeys(_OF_SAMPLING, "It learns from data, and samples nothing.")
    always_scales_rewards = narrows_actions = True

    data: Dataset | os.PathLike[str] | str | dict[str, object] | None = option(
        None, "A `tfrl.Dataset`, a path for `Dataset.load`, or a dict for `Dataset.from_table`.", parse=parse_data
    )
    total_steps: int = 50_000
    model: dict[str, object] = {"fcnet_hiddens": [256, 256], "fcnet_activation": "relu"}
    normalize_observations: bool = True
    train_batch_size: int = option(256, "Rows in one update.", low=1)
    n_step: int = option(1, "Rewards summed before a target bootstraps.", low=1)
    action_range: list[Sequence[float]] | None = option(
        None,
        "A [low, high] for each number of a `Box` action, within which the policy acts. None: the bounds. Unset, it is "
        "five times the logged range where that is under a tenth of the bounds.",
        parse=_parse_range,
    )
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


class OfflineTrainer(Trainer):
    """Draws its batches from a data set. Each update counts as a step."""

    config: OfflineConfig

    def __init__(self, policy: Policy, metrics: Metrics, run: Run) -> None:
        super().__init__(policy, metrics, run)
        if policy.is_recurrent and "n_step" in self.config:
            raise ConfigError(f"{run.name} learns from single transitions, so it takes no recurrent model.")
        policy.parts.clock.release()  # It then counts each update, also inside a run of them.
        self._logged = None if run.data is None else DataSource(policy, cast(Dataset, run.data), self.config)
        self._live: GrowingSource | None = None
        self._value_watch = ValueWatch(self.config.gamma, policy.codec)
        self._iteration_began = 0

    @classmethod
    def open(cls, config: Config, run: Run) -> Config:
        """Reads the data, and settles the spaces from it, from the environment or from a checkpoint."""
        stated, whose = saved_spaces.get(), "the saved policy"
        if run.given_spaces is not None:
            stated, whose = run.given_spaces, "the algorithm"
        if (given := config["data"]) is None and (stated is None or config.env is not None):
            is_data = isinstance(config.env, Dataset | os.PathLike | Mapping)
            hint = " Its first argument is an environment." if is_data else ""
            raise ConfigError(f"{run.name} needs data, as in {run.name}(data=path_or_dataset).{hint}")
        if given is None:  # It can only learn live.
            run.spaces = cast(Spaces, stated)
            return cls._with_found(config, run, None)
        data = as_dataset(given)
        if config.env is not None:
            with contextlib.closing(make_envs(config, 1, False)) as envs:
                refuse_running_statistics(envs)
            check_given_spaces(run, cast(HasSpaces, envs))
            if stated is None:
                stated, whose = Spaces(envs.observation_space, envs.action_space), "the environment"
            elif name := spaces.misfit(stated, envs):
                raise CheckpointError(
                    f"The environment's {name} is {getattr(envs, name)}, but the policy has {getattr(stated, name)}."
                )
        is_resuming = config.env is None and run.given_spaces is None
        data = data.without_strays() if stated is None else data.fitted_to(*stated, whose, is_resuming=is_resuming)
        run.data = run.spaces = data
        for doubt in data.doubts_about_spaces():
            warnings.warn(doubt, stacklevel=3)
        return cls._with_found(config, run, saved_form(given))

    @classmethod
    def _with_found(cls, config: Config, run: Run, data: object) -> Config:
        found = {"data": data}
        features = features_of(seen_space(run.spaces.observation_space, config.model), config.model)
        if "normalize_observations" not in config.given_fields and not any(each.is_normalizable for each in features):
            found["normalize_observations"] = False
        is_built_in = registry.is_built_in(cast(type, config.policy_class))  # The user's may rely on the bounds.
        if run.data is not None and config["action_range"] is not None:
            ActionRange(run.spaces.action_space, config["action_range"])  # It raises if that does not fit the space.
            check_within(config["action_range"], _actions_of(cast(Dataset, run.data)))
        elif is_built_in and run.data is not None and "action_range" not in config.given_fields:
            found["action_range"] = _action_range(cast(Dataset, run.data))
        return merge(config, found=found)

    def build_collector(self) -> Collector:
        return Collector()

    @property
    def source(self) -> DataSource | GrowingSource:
        """What it draws from."""
        if (source := self._logged if self._live is None else self._live) is None:
            raise ConfigError(f"{self.run.name} has no data to learn from. Give it data=, or give it to tfrl.Live.")
        return source

    @contextlib.contextmanager
    def fed_by(self, source: LiveCollector) -> Iterator[None]:
        with super().fed_by(source):
            self._live = GrowingSource(self.policy, self._logged, self.env_runner_group, source)
            try:
                yield
            finally:
                self._live = None

    def step(self) -> None:
        """Makes one run of updates, in one compiled call."""
        config, done = self.config, self.env_steps
        left = min(self._iteration_began + config.min_sample_timesteps_per_reporting - done, self.run.steps_left)
        with self.metrics.log_time(("timers", "sample")):
            rows, count = self.source.next_run(done, max(int(left), 1))
        if not count:
            return
        clock = self.policy.parts.clock.now()
        try:
            with self.metrics.log_time(("timers", "learn")):
                result = self.policy.learn_on_batch(rows, minibatch_size=config.train_batch_size, shuffle=False)
        except BaseException:  # An interrupt lands before the compiled call, or after all of it.
            count = self.policy.parts.clock.now() - clock
            raise
        finally:
            self.env_runner_group.log.add(count, ())
        self._value_watch.note(rows)
        self.metrics.aggregate([in_user_rewards(self.policy.codec, result["learner_stats"])], key="learners")

    def end_iteration(self) -> None:
        super().end_iteration()
        self._iteration_began = self.env_steps
        totals = {"learners": {"num_updates_lifetime": self.env_steps}, "held_out": self.source.held_out_losses()}
        self.metrics.aggregate([totals])
        self._value_watch.check(self.metrics.peek("learners"), len(self.source))

    def check_callbacks(self, callbacks: list[Callback]) -> None:
        super().check_callbacks(callbacks)
        for each in callbacks if self._live is None else ():
            for event in filter(functools.partial(listens, each), ("on_sample", "on_episode_end")):
                raise ConfigError(
                    f"{type(each).__name__}.{event} would never be called, since nothing is sampled. To change "
                    "logged rows, use the policy's postprocess_fn."
                )

    def get_state(self) -> State:
        state, logged = super().get_state(), self._logged
        if logged is not None:
            state |= {"data_digest": logged.digest, "draws": logged.draws.get_state()}
            state |= {"stream": logged.buffer.get_state(), ACTIONS_KEY: cast(Dataset, self.run.data).logged_actions}
        return state if self._live is None else state | self._live.get_state()

    def set_state(self, state: State) -> None:
        if self.run.data is not None:
            check_actions(state.get(ACTIONS_KEY, {}), cast(Dataset, self.run.data).logged_actions)
        super().set_state(state)
        self._iteration_began = self.env_steps
        if self._live is not None:
            self._live.set_state(state)
        if self._logged is None:
            if "data_digest" in state:
                raise CheckpointError("The saved run has learned from data, which it does not hold. Pass data= again.")
            return
        self._logged.draws.set_state(state.get("draws", {}))
        self._logged.buffer.set_state(state.get("stream"))
        if state.get("data_digest") != self._logged.digest:
            message = "This run goes on with other data than it was saved with. Its normalisers stay as they were."
            warnings.warn(message, stacklevel=2)


def _action_range(data: Dataset) -> list[list[float]] | None:
    box = data.action_space
    is_quantity = isinstance(box, Box) and box.dtype.kind == "f" and box.is_bounded()
    found = narrowed(cast(Box, box), _actions_of(data)) if is_quantity else None
    return None if data.has_unread_rows else found  # Those may reach the bounds.


def _actions_of(data: Dataset) -> Iterator[Nest]:
    return (steps.columns["actions"] for steps in data.survey())


class OfflineAlgorithm(Algorithm):
    """The base of the algorithms that learn from logged data: `BC`, `IQL`, `TD3BC` and `CQL`.

    It takes the arguments of `Algorithm`, with `data=`. An environment is optional: it gives the spaces, and serves
    `evaluate`. A step of `learn` is one update, and up to 50 run in one compiled call. Observations and rewards are
    normalised from the data, while exports take raw observations, and `q_mean` is in the data's own rewards.
    `on_train_result` is the only callback that is called, since nothing is sampled. One with `on_sample` or
    `on_episode_end` is refused.

    A checkpoint names the data's path, or holds the dict that describes its table, but holds no rows. So a `Dataset`
    is given again, as in `tfrl.load(path, data=data)`, and the run then goes on exactly. With other data it warns, and
    keeps its normalisers.

    For an algorithm of your own, subclass this and set `policy_class`, and `config_class` to an `OfflineConfig`. Its
    batches are those of replay, with `new_actions`, the next logged action in the network's terms, wherever
    `has_new_action`. `postprocess_fn` sees whole episodes, once. Rewards are scaled, and for a loss that is marked with
    `tfrl.normalized` also centred.
    """

    config_class: ClassVar[type[Config]] = OfflineConfig
    trainer_class: ClassVar[type[Trainer]] = OfflineTrainer
    config: OfflineConfig

    @property
    def data(self) -> Dataset:
        """The data set, with the policy's spaces."""
        return cast(Dataset, self.trainer.run.data)
