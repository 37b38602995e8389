"""`Config`: the settings that every algorithm and policy has."""

import contextlib
import math
from collections.abc import Callable, Hashable, Mapping
from fractions import Fraction
from typing import Any, ClassVar, Literal, Self

import tfrl
from tfrl import registry
from tfrl.config import sections
from tfrl.config.options import option
from tfrl.config.resolution import with_policy_defaults
from tfrl.config.sections import MODEL_OPTIONS, merge_exploration
from tfrl.config.settings import Settings
from tfrl.errors import ConfigError
from tfrl.nests import Columns
from tfrl.schedules import Schedule

_LEAST_SAMPLE = 64  # Steps. Most numbers of rows are multiples of a smaller one.


class Config(Settings, soft_defaults=True):
    """The settings that every algorithm and policy has, and the base class of each one's own.

    Read a setting as `config.lr`, `config["lr"]` or `config.get("lr")`. Each is checked when it is set: an unknown name
    or a bad value is a `ConfigError`. A legal setting that is left idle, such as `lstm_cell_size` without `use_lstm`,
    gives a warning. To add settings, subclass it with annotated defaults. `tfrl.option` adds a description and a range.

    `normalize_observations="auto"` standardises each `Box` part of the observation other than an image, if the model is
    built in or marked with `tfrl.normalized`. True does so for any model, and for float images too. The result is
    clipped at 10, and an element that has never varied becomes 0. The statistics move only between training steps, so
    a fragment is learned under those that it was sampled with.

    `normalize_rewards="auto"` centres and scales rewards, if the loss is built in or marked, and clips none. Centring
    takes one constant from every value: what the mean step is worth for as long as episodes go on. A step that
    terminates gives it all up, so the best policy stays the same. The scale is the spread that a return would have if
    its rewards were independent, or a tenth of the most unusual reward if that is more. True, for any loss, only
    divides rewards by the standard deviation of the running discounted return, and clips them at 10.

    The statistics belong to the policy, and are in its checkpoints. Replay holds raw data, and exports take raw
    observations. Returns, `scores`, `q_mean` and `td_error_mean` are in the environment's rewards. Losses, and all that
    a hook sees, are normalised.

    Args:
        **fields: Settings, in place of their defaults.

    Example:
        ```python
        config = tfrl.PPOConfig(lr=1e-3)
        config.gamma = 0.95
        ppo = tfrl.PPO("CartPole-v1", config=config)
        ```
    """

    # Whether the rows learned from come out of a replay buffer, long after they were sampled.
    replays: ClassVar[bool] = False
    # Whether `normalize_rewards="auto"` scales them for a loss with no mark, which otherwise gets them raw.
    always_scales_rewards: ClassVar[bool] = False
    narrows_actions: ClassVar[bool] = False  # Whether `action_range` is tfrl's field, and not one of the user's.

    env: Any = option(None, "An id, an environment of Gymnasium, PettingZoo, dm_env or TF-Agents, or its maker.")
    policy_class: Any = option(None, "A class from `build_tf_policy`. None: the algorithm's own.")
    env_config: dict[str, Any] = option({}, "Keyword arguments for making the environment.")
    seed: int | None = option(None, "Seeds everything. None: one is drawn, and kept in the config.", low=0)
    total_steps: int = option(100_000, "Where `learn()` without an argument stops.", low=0)

    num_envs: int = option(1, "Environments in each runner.", low=1)
    rollout_fragment_length: int = option(128, "Steps of each environment in one sample.", low=1)
    gym_env_vectorize_mode: Literal["sync", "async"] = option(
        "sync", "Step the environments in this process, or each in a subprocess."
    )
    action_mask_from_info: bool | None = option(
        None, 'Obey the mask in `info["action_mask"]`, which joins the observation. None: if the first has one.'
    )
    num_env_runners: int = option(0, "Ray actors that sample. 0: sample in this process.", low=0)
    ray_address: str | None = option(None, "The Ray cluster to join. None: the current one, or a private one.")
    sample_timeout_s: float = option(
        300.0, "A Ray runner or a subprocess environment that is silent this long is replaced.", above=0
    )
    max_num_env_runner_restarts: int = option(
        3, "The run stops when a Ray runner fails again after this many restarts in a row.", low=0
    )

    policies: list[str] | dict[str, Columns] | None = option(
        None,
        "With several agents: the policies' ids, or each one's own settings. None: one for all with the same spaces.",
        parse=sections.parse_policies,
    )
    policy_mapping_fn: Callable[[Hashable, int], str] | dict[Hashable, str] | None = option(
        None, "(agent id, episode number) -> policy id, or a dict by agent.", parse=sections.parse_mapping
    )
    policies_to_train: list[str] | None = option(None, "The policies that learn. None: all.", parse=sections.parse_ids)

    gamma: float = option(0.99, "Discount per step.", low=0, high=1)
    lr: Schedule = option(3e-4, "Learning rate.", low=0)
    grad_clip: float | None = option(None, "Largest global norm of a gradient. None: no limit.", above=0)
    separate_critic_clip: bool = option(
        False, "grad_clip applies apart to the actor's variables, the critic's, and those that they share."
    )
    model: dict[str, Any] = option({}, "The default model's settings.", keys=MODEL_OPTIONS)
    exploration_config: dict[str, Any] = option(
        {"type": "StochasticSampling"}, "How to explore: a `type` and its settings.", parse=merge_exploration
    )
    normalize_observations: Literal["auto"] | bool = option(
        "auto", "Standardise Box observations, other than uint8 images. auto: for a built-in or marked model."
    )
    normalize_rewards: Literal["auto"] | bool = option(
        "auto", "auto: centre and scale them for a built-in or marked loss. True: only scale them, for any loss."
    )
    legacy_normalizers: bool = option(False, "Normalise as release 0.2.0 did. Its checkpoints set this.")
    clip_rewards: bool | float | None = option(
        None, "For training: true takes a reward's sign, a number bounds it. None: true for Atari.", above=0
    )

    constraints: dict[str, float] | None = option(
        None, "The largest mean for each step of some numbers in `info`, by their keys.", parse=sections.parse_limits
    )

    compile: Literal["auto", "xla", "graph", "eager"] = option(
        "auto", "How tensor functions run. `auto` picks XLA or a graph for each; `eager` suits a debugger."
    )
    log_dir: str | None = option(None, "Folder for TensorBoard events and `metrics.jsonl`.")
    checkpoint_every: int | None = option(None, "Steps between saves to `log_dir/checkpoint`.", low=1)
    metrics_num_episodes_for_smoothing: int = option(100, "Episodes in the reported means.", low=1)

    def environment(self, env: object = None, **fields: object) -> Self:
        """Sets the environment, and returns this config.

        Args:
            env: As an algorithm's first argument. None leaves it as it is.
            **fields: Any other settings, such as `env_config`.
        """
        return self.set_fields(fields if env is None else {"env": env, **fields})

    def env_runners(self, **fields: object) -> Self:
        """Sets settings, and returns this config.

        Args:
            **fields: Any settings. By convention they are those of sampling, such as `num_envs`.
        """
        return self._set_unless_so(fields)

    def training(self, **fields: object) -> Self:
        """Sets settings, and returns this config.

        Args:
            **fields: Any settings. By convention they are those of learning, such as `lr`.
        """
        return self.set_fields(fields)

    def build(self, env: object = None, **fields: object) -> "tfrl.Algorithm":
        """Makes the algorithm whose own config class is nearest to this config's, such as `PPO` for a `PPOConfig`.

        Args:
            env: The environment, unless the config has it.
            **fields: Settings that overrule this config's.
        """
        config = self if self.policy_class is None else with_policy_defaults(self, self.policy_class)
        owners: dict[type, type[tfrl.Algorithm]] = {}
        for cls in registry.subclasses(tfrl.Algorithm):
            if {"config_class", "get_default_config"} & vars(cls).keys():
                with contextlib.suppress(NotImplementedError):  # A user's abstract class.
                    owners.setdefault(type(cls.get_default_config()), cls)
        for base in type(config).__mro__:
            if base in owners and base is not Config:
                return owners[base](env, config=config, **fields)
        raise ConfigError(f"No algorithm has {type(config).__name__} as its config_class.")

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

    @property
    def updates_per_step(self) -> Fraction:
        """The optimizer steps that each sampled step earns."""
        return Fraction(self.get("num_epochs", 1), self.get("minibatch_size") or math.prod(self.fragment_shape))

    def is_usual_batch(self, rows: int) -> bool:
        """Whether batches of this size recur, so that compiling for it with XLA pays.

        It rests on the config alone, never on what came before, so a resumed run computes the same bits.

        Args:
            rows: The batch's size.
        """
        steps, envs = self.fragment_shape
        # Where agents act together, a step has a row for each.
        is_multiple = steps * envs >= _LEAST_SAMPLE and rows % (steps * envs) == 0 and self.policies
        return "rollout_fragment_length" in self and bool(rows == steps * envs or is_multiple)

    @property
    def drawn_seed(self) -> int:
        """`seed`, which a frozen config always has."""
        assert self.seed is not None
        return self.seed

    def set_fields(self, given: Mapping[str, object]) -> Self:
        """Sets all of some settings, or none of them if one is refused, and returns this config.

        Args:
            given: The values by name. A dict for `model` merges with the present one.
        """
        policy_class = given.get("policy_class")
        if policy_class is None or self.is_frozen:
            return super().set_fields(given)
        trial = Settings.set_fields(with_policy_defaults(self, policy_class), given)  # A refusal must change nothing.
        own = type(self).options
        added = {name: each for name, each in trial.options.items() if each is not own.get(name)}
        self.__setstate__(trial.__getstate__() | {"added_options": added})
        return self
