"""Contextual bandits: LinUCB (Li et al. 2010, arXiv:1003.0146) and LinTS (Agrawal and Goyal 2013, arXiv:1209.3352)."""

from typing import Any, Self, cast

from gymnasium import spaces

from tfrl.bandits import linear
from tfrl.bandits.arm_set import ArmSpace
from tfrl.bandits.bandit import Bandit
from tfrl.bandits.encoding import ITEM_KEY, has_items
from tfrl.bandits.exploration import ThompsonSampling, UpperConfidenceBound, with_probabilities
from tfrl.bandits.linear_features import CatalogueSpace
from tfrl.config import Config, Option, merge, option
from tfrl.errors import ConfigError, UnsupportedSpaceError
from tfrl.exploration.base import exploration_class
from tfrl.policy.policy import Policy
from tfrl.policy.template import build_tf_policy
from tfrl.spaces.structure import HasSpaces
from tfrl.training.algorithm import Algorithm
from tfrl.training.trainer import Trainer

_EXACT = "A bandit's regression is solved exactly, with no gradients."
_ANY_SCALE = "The default alpha follows the scale of the rewards."

# For each exploration: (the model with a regression for each arm, the model with one for all items).
_MODELS = {
    UpperConfidenceBound: (linear.DiscreteLinearModelUCB, linear.ParametricLinearModelUCB),
    ThompsonSampling: (linear.DiscreteLinearModelThompsonSampling, linear.ParametricLinearModelThompsonSampling),
    object: (linear.DiscreteLinearModel, linear.ParametricLinearModel),
}


def _parse_range(given: object, current: object, name: str) -> tuple[float, float] | None:
    if given is None:
        return None
    ends = Option(None, kind=list[float]).check(given, name)
    if len(ends) != 2 or ends[0] >= ends[1]:
        raise ConfigError(f"{name} must be (low, high), with low below high, not {given!r}.")
    return ends[0], ends[1]


class BanditConfig(Config, soft_defaults=True):
    """The settings that all bandits share."""

    unused = {
        "lr": _EXACT,
        "grad_clip": _EXACT,
        "separate_critic_clip": _EXACT,
        "legacy_normalizers": "A bandit has no normalisers.",
        "gamma": "A bandit's choice affects only its own reward.",
        "normalize_observations": "Rows that are fitted cannot be rescaled later. Standardise the features first.",
        "normalize_rewards": _ANY_SCALE,
        "constraints": "Take each cost from the reward, at a price of your own.",
        "clip_rewards": "Give reward_range=(low, high).",
    }

    total_steps: int = 5_000
    rollout_fragment_length: int = 1
    model: dict[str, Any] = option({}, "The linear model's settings.", keys=linear.LINEAR_OPTIONS)
    exploration_config: dict[str, Any] = {"type": "UpperConfidenceBound"}
    probability_floor: float = option(
        0.0, "The least probability of each allowed arm, which keeps logs fit for evaluation.", low=0, high=0.5
    )
    half_life: float | None = option(
        None, "A row's weight halves with each so many rows that are learned after it. None: it never does.", low=1
    )
    reward_range: tuple[float, float] | None = option(
        None, "(low, high): rewards are clipped to it, which bounds what one row can do.", parse=_parse_range
    )
    min_sample_timesteps_per_reporting: int = option(100, "The least number of steps in an iteration.", low=0)


class LinUCBConfig(BanditConfig, soft_defaults=True):
    """The settings of `LinUCB`."""


class LinTSConfig(BanditConfig, soft_defaults=True):
    """The settings of `LinTS`."""

    exploration_config: dict[str, Any] = {"type": "ThompsonSampling"}


BanditLike = Bandit[BanditConfig]


def validate_spaces(
    policy: BanditLike, obs_space: spaces.Space, action_space: spaces.Space, config: BanditConfig
) -> None:
    """Refuses spaces and settings that a bandit cannot serve. It runs again whenever arms are added."""
    if not isinstance(action_space, spaces.Discrete):
        advice = "Use PPO, or SAC if it has bounds." if isinstance(action_space, spaces.Box) else "Use PPO."
        if isinstance(action_space, spaces.MultiDiscrete):
            advice = "Wrap the environment in tfrl.envs.MultiDiscreteToDiscreteActionWrapper."
        raise UnsupportedSpaceError(f"A bandit needs a Discrete action space, not {action_space}. {advice}")
    if getattr(exploration_class(config.exploration_config["type"]), "wraps_another", False):
        raise ConfigError("RE3 rewards reaching new states, and a bandit's choices lead to none. Remove it.")
    if has_items(obs_space) and (count := cast(spaces.Box, obs_space[ITEM_KEY]).shape[0]) != action_space.n:
        raise UnsupportedSpaceError(
            f"The observation space has {count} items, but the action space is {action_space}. "
            "Give it one action for each item."
        )
    offered = int(action_space.n) - (action_space.num_removed if isinstance(action_space, ArmSpace) else 0)
    if config.probability_floor * offered > 1 + 1e-9:
        raise ConfigError(
            f"probability_floor is {config.probability_floor}, but {offered} arms can have at most "
            f"{1 / offered:.3g} each."
        )


def make_model(
    policy: BanditLike, obs_space: spaces.Space, action_space: spaces.Space, config: BanditConfig
) -> linear.LinearModel:
    """The linear model that suits the exploration, and whether observations describe items."""
    kind = exploration_class(config.exploration_config["type"])
    space = policy.codec.model_space
    has_one_regression = has_items(space) or isinstance(space, CatalogueSpace)
    model_class = next(pair for base, pair in _MODELS.items() if issubclass(kind, base))[has_one_regression]
    return model_class(space, action_space, config.model, alpha=config.exploration_config.get("alpha"))


def use_arm_exploration(
    policy: BanditLike, obs_space: spaces.Space, action_space: spaces.Space, config: BanditConfig
) -> None:
    """Replaces a general exploration by the equivalent that reports exact propensities."""
    policy.exploration = with_probabilities(policy.exploration)


BanditTFPolicy = build_tf_policy(
    "BanditTFPolicy",
    get_default_config=BanditConfig,
    validate_spaces=validate_spaces,
    make_model=make_model,
    loss_fn=None,
    mixins=[Bandit],
    after_init=use_arm_exploration,
)


class BanditTrainer(Trainer):
    """The trainer of a bandit, which supports a single agent only."""

    takes_several_agents = False


class BanditAlgorithm(Algorithm):
    """Plays `rollout_fragment_length` rounds in each environment, and fits them."""

    policy_class = BanditTFPolicy
    config: BanditConfig
    policy: BanditLike
    trainer_class = BanditTrainer
    _given: Bandit | None = None

    @classmethod
    def around(cls, policy: Bandit) -> Self:
        """For `tfrl.Live`: a run with no environment, which gives a lone bandit metrics, callbacks and a `log_dir`."""
        run = cls.__new__(cls)
        run._given = policy  # noqa: SLF001
        config = merge(policy.config, found={"env": None, "env_config": {}, "action_mask_from_info": None})
        cls.__init__(run, config=config, observation_space=policy.observation_space, action_space=policy.action_space)
        return run

    def build_policy(self, config: Config, spaces: HasSpaces) -> Policy:
        if self._given is None:
            return super().build_policy(config, spaces)
        self._given.parts.clock.is_owned = True
        return self._given

    def training_step(self) -> None:
        stats = self.env_runner_group.sample_and_learn()["learner_stats"]
        if "cumulative_regret" in stats:  # Its latest value, where the others are means.
            self.metrics.log_value(("learners", "cumulative_regret"), stats.pop("cumulative_regret"), window=1)
        self.metrics.aggregate([stats], key="learners")
        self.env_runner_group.sync_weights()


class LinUCB(BanditAlgorithm):
    """A linear bandit that plays the arm with the highest upper confidence bound (Li et al. 2010, arXiv:1003.0146)."""

    config_class = LinUCBConfig


class LinTS(BanditAlgorithm):
    """Linear Thompson sampling (Agrawal and Goyal 2013, arXiv:1209.3352): plays each arm as often as it may be best."""

    config_class = LinTSConfig
