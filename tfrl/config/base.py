"""`Config`: the settings that every algorithm and policy has."""

import dataclasses
import secrets
from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Literal, Self

from tfrl.config.options import Option, option
from tfrl.config.sections import MODEL_OPTIONS, merge_exploration
from tfrl.config.settings import Settings
from tfrl.errors import ConfigError
from tfrl.schedules import Schedule

_IDENTITY = ("env", "policy_class")


class Config(Settings):
    """Settings, read as `config.lr`, `config["lr"]` or `config.get("lr")`.

    Subclass it with annotated defaults to add fields; `tfrl.option` adds help and a range.
    """

    # Whether the rows learned from come out of a replay buffer, long after they were sampled.
    replays: ClassVar[bool] = False
    # Set by the layer that knows the algorithms: finds the one that a config belongs to.
    _find_algorithm: ClassVar[Callable[["Config"], Any] | None] = None

    env: Any = option(None, "A Gymnasium id, a callable that returns an Env, an Env or a VectorEnv.")
    policy_class: Any = option(None, "A class from `build_tf_policy`. None: the algorithm's own.")
    env_config: dict[str, Any] = option({}, "Keyword arguments for making the environment.")
    seed: int | None = option(None, "Seeds everything. None: one is drawn, and kept in the config.", low=0)
    total_steps: int = option(100_000, "Where `learn()` without an argument stops.", low=0)

    num_envs: int = option(1, "Environments in each runner.", low=1)
    rollout_fragment_length: int = option(128, "Steps of each environment in one sample.", low=1)
    gym_env_vectorize_mode: Literal["sync", "async"] = option(
        "sync", "Step the environments in this process, or each in a subprocess."
    )
    num_env_runners: int = option(0, "Ray actors that sample. 0: sample in this process.", low=0)
    ray_address: str | None = option(None, "The Ray cluster to join. None: the current one, or a private one.")
    sample_timeout_s: float = option(300.0, "A Ray runner that is silent this long is replaced.", above=0)
    max_num_env_runner_restarts: int = option(
        3, "The run stops when a Ray runner fails again after this many restarts in a row.", low=0
    )

    gamma: float = option(0.99, "Discount per step.", low=0, high=1)
    lr: Schedule = option(3e-4, "Learning rate.", low=0)
    grad_clip: float | None = option(None, "Largest global norm of a gradient. None: no limit.", above=0)
    model: dict[str, Any] = option({}, "The default model's settings.", keys=MODEL_OPTIONS)
    exploration_config: dict[str, Any] = option(
        {"type": "StochasticSampling"}, "How to explore: a `type` and its settings.", parse=merge_exploration
    )
    normalize_observations: bool = option(False, "Standardise Box observations, other than uint8 images.")
    normalize_rewards: bool = option(False, "Divide rewards by the standard deviation of the running return.")
    clip_rewards: bool | float | None = option(
        None, "For training: true takes a reward's sign, a number bounds it. None: true for Atari.", above=0
    )

    compile: Literal["auto", "xla", "graph", "eager"] = option(
        "auto", "How tensor functions run. `auto` picks XLA or a graph for each; `eager` suits a debugger."
    )
    log_dir: str | None = option(None, "Folder for TensorBoard events and `metrics.jsonl`.")
    checkpoint_every: int | None = option(None, "Steps between saves to `log_dir/checkpoint`.", low=1)
    metrics_num_episodes_for_smoothing: int = option(100, "Episodes in the reported means.", low=1)

    def environment(self, env: Any = None, **fields: Any) -> Self:
        """Sets the environment, and any other fields."""
        return self._set(fields if env is None else {"env": env, **fields})

    def env_runners(self, **fields: Any) -> Self:
        """Sets fields; by convention, those of sampling."""
        return self._set(fields)

    def training(self, **fields: Any) -> Self:
        """Sets fields; by convention, those of learning."""
        return self._set(fields)

    def build(self, env: Any = None, **fields: Any) -> Any:
        """The algorithm that this config belongs to."""
        if Config._find_algorithm is None:
            raise ConfigError(f"No algorithm has {type(self).__name__} as its config_class.")
        return Config._find_algorithm(self)(env, config=self, **fields)

    def validate(self) -> None:
        """Checks the fields against each other. Subclasses extend it."""
        if self.checkpoint_every is not None and self.log_dir is None:
            raise ConfigError("checkpoint_every needs log_dir, to save in.")
        if self.ray_address is not None and self.num_env_runners == 0:
            raise ConfigError("ray_address needs num_env_runners of 1 or more.")

    @property
    def fragment_shape(self) -> tuple[int, int]:
        """[T, N] of one sample from all runners."""
        return self.rollout_fragment_length, self.num_envs * max(self.num_env_runners, 1)

    def is_usual_batch(self, rows: int) -> bool:
        """Whether batches of this size recur, so that compiling for it with XLA pays.

        It rests on the config alone, never on what came before, so a resumed run computes the same bits.
        """
        steps, envs = self.fragment_shape
        return "rollout_fragment_length" in self and rows == steps * envs

    def _set(self, given: Mapping[str, Any]) -> Self:
        policy_class = given.get("policy_class")
        if policy_class is None or self._frozen:
            return super()._set(given)
        if not (isinstance(policy_class, type) and hasattr(policy_class, "get_default_config")):
            raise ConfigError(f"policy_class must be a class from build_tf_policy, not {policy_class!r}.")
        trial = self.copy()  # A refused value must leave this config as it was.
        trial._adopt(policy_class)
        Settings._set(trial, given)
        object.__setattr__(self, "__class__", type(trial))
        vars(self).update(vars(trial))
        return self

    def _adopt(self, policy_class: Any) -> None:
        """Takes the fields that a policy class declares, and its defaults for fields that were not set."""
        theirs = policy_class.get_default_config()
        if type(theirs) is not type(self) and isinstance(theirs, type(self)) and theirs.unused == self.unused:
            # Its config extends this one, so its defaults and its checks take over.
            given = {name: _changed(self[name], self.options[name]) for name in self._given}
            object.__setattr__(self, "__class__", type(theirs))
            vars(self).update(vars(Settings._set(theirs, given)), _given=set(given))
            return
        missing = [name for name in theirs.options if name not in self.options and name not in self.unused]
        self._declare({name: dataclasses.replace(theirs.options[name], default=theirs[name]) for name in missing})
        for name in theirs._given.intersection(self.options).difference(self._given, _IDENTITY):
            vars(self)[name] = self.options[name].check(_changed(theirs[name], theirs.options[name]), name, self[name])

    def _frozen_copy(self) -> Self:
        if self._frozen:
            return self
        twin = self.copy()
        if twin.seed is None:
            twin.seed = secrets.randbelow(2**31)
        twin.validate()
        vars(twin)["_frozen"] = True
        return twin

    def _with_saved(self, saved: Mapping[str, Any]) -> Self:
        """Takes a checkpoint's fields, including those of an algorithm whose class is not at hand."""
        self._declare({name: Option(None) for name in saved if name not in self and name not in self.unused})
        return self._set({name: value for name, value in saved.items() if name in self})


def _changed(value: Any, option: Option) -> Any:
    """Of a dict of settings, those that are not at their defaults, so that it can merge into another."""
    if option.keys is None:
        return value
    return {key: each for key, each in value.items() if each != option.default[key]}
