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
        0.0,
        "The least probability of each allowed arm, which keeps logs fit for evaluation. More arms or candidates than "
        "it allows are an error.",
        low=0,
        high=0.5,
    )
    half_life: float | None = option(
        None,
        "A row's weight halves with each so many rows, of any arm, that are learned after it. A late row counts as "
        "new. Each update then costs K D^3 steps, for K arms on D features. None: no weight changes.",
        low=1,
    )
    reward_range: tuple[float, float] | None = option(
        None,
        "(low, high): rewards are clipped to it, which bounds what one row can do. None: a reward that is beyond "
        "nearly all others by 20 times their range gets a warning, and is learned as it is.",
        parse=_parse_range,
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
BanditTFPolicy.__doc__ = """A contextual bandit, which chooses one arm for each request by Bayesian ridge regressions.

Make one from a table with `from_logs`, or from spaces. It reports the probability of each choice, as `action_prob`.
Arms that tie are drawn at random, so one large batch of requests tries them all, while `explore=False` takes the first
of equals. Replicas from `tfrl.load_policy`, and each load of a SavedModel, explore apart. In the shapes of its methods,
B counts requests and K arms.

Any number of threads may call its methods. They take turns, so none sees part of an update, and a long update delays
the others. After Ctrl-C, the call that was interrupted has had all of its effect or none, and the next call works. On a
policy of its own, a schedule such as `epsilon` counts calls of `learn_on_batch`, or the rows that `observe` is given.

**The model.** Over rows with features x, reward r and weight w, and with the penalty P, let A = P + sum of w x x^T. The
coefficients theta are the posterior mean. UCB plays the largest theta.x + alpha sqrt(x^T A^-1 x). Thompson sampling
plays the best arm under a draw from N(theta, alpha^2 A^-1) for each row. A given `lambda_` makes it the textbook model,
with P = lambda I and nothing shared between arms. So does a given `alpha`, with theta = A^-1 sum of w r x, and lambda 1
unless that is given.

**The default alpha** is the root mean square of the model's standardised prediction errors, with the range of the
rewards counted as a first error. Each arm takes its own or that of all arms, whichever is larger, and an untried arm
takes twice the range. Thompson sampling uses 0.55 of it. The penalty then pulls each intercept towards the mean of all
rewards, so neither adding a constant to all rewards nor multiplying them by a positive one changes a choice. With
candidates that vary, that holds from the first choice of the penalties. With a given `lambda_` on those, or without an
intercept, the penalty pulls towards 0 and the largest reward stands in for the range. There, subtract a typical reward
if all are far from 0.

**The default penalty.** An arm's coefficients are the sum of a part that all arms share and a part of its own, and each
part has one penalty for its slopes and one for its intercept. Where items have features there is one regression, with
four penalties: for the products, the context's own effects, the item's, and the intercept. Each item of a catalogue
also has an offset, which is its rows' mean error under that regression, with a penalty of its own. For D features, the
offsets take 8 K D bytes.

- The penalties maximise the evidence, which is the likelihood of the rewards with the coefficients integrated out. Each
  is at least 1, and a weak prior keeps it finite, so a bandit never concludes that arms are equal and stops exploring.
- Features are centred for the penalty, and those of a `Box` may have any units down to 1e-6. A feature whose range is
  over 10 times the typical one, or under a tenth of it, is penalised as if it were at that limit.
- `learn_on_batch` chooses the penalties and the shared part at 10 rows, then whenever the rows have grown by a quarter,
  and at least every 256 K D rows, or when a new arm has proved unlike the others. That call takes some 50 K D^3 steps.
  In between, each arm is an exact ridge regression around the shared part. No rows are kept.

**`features="kernel"`** adds 256 Nystroem features of exp(-|x - z|^2 / v), where v is the sum of the features'
variances. A feature on another scale than the rest is brought near theirs. The landmarks z, which are rows' own
features, and the scale are fitted each time the rows double, and stay fixed from 256 rows on. Of a large first batch a
random sample is used. With items, x is the context beside the item.

**A Keras model as `features`** gets the observation without a mask and with categories one-hot; after `from_logs`, one
vector of the table's features. With items it gets a dict that has "item", as lists `[B, K, d]` or, if it takes them, as
one row for each candidate. It gives features for each candidate, or two towers, `{"user": ..., "item": ...}`, whose
outputs are multiplied with each other. A catalogue's context is "user". Trainable weights are refitted with Adam, or
the optimizer that the model was compiled with, and the regressions are then rebuilt on the kept rows.

Args:
    observation_space: The space of a request's context. In a `Dict`, "action_mask" rules arms out, and "item", a `Box`
        of shape `[K, d]`, holds candidates that are scored by their features.
    action_space: A `Discrete` space of the arms.
    config: A dict or a config, with the settings of `LinUCBConfig`. By default it explores by UCB.

Example:
    ```python
    bandit = tfrl.BanditTFPolicy(gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.Discrete(3))
    arms, _, extra = bandit.compute_actions([[0.5, -0.2]])
    bandit.learn_on_batch({"obs": [[0.5, -0.2]], "actions": arms, "rewards": [1.0]})
    ```
"""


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
    """A linear bandit that plays the arm with the highest upper confidence bound (Li et al. 2010, arXiv:1003.0146).

    It runs a `BanditTFPolicy` on an environment with a `Discrete` action space, and takes the arguments of `Algorithm`.
    An iteration is 100 rounds, each followed by an update. Raise `num_envs` or `rollout_fragment_length` to update in
    batches.

    Example:
        ```python
        with tfrl.LinUCB("tfrl/LinearBandit-v0", seed=0) as bandit:
            print(bandit.train()["learners"]["cumulative_regret"])
        ```
    """

    config_class = LinUCBConfig


class LinTS(BanditAlgorithm):
    """Linear Thompson sampling (Agrawal and Goyal 2013, arXiv:1209.3352): plays each arm as often as it may be best.

    It runs a `BanditTFPolicy` on an environment with a `Discrete` action space, and takes the arguments of `Algorithm`.
    An iteration is 100 rounds, each followed by an update. Raise `num_envs` or `rollout_fragment_length` to update in
    batches.

    Example:
        ```python
        with tfrl.LinTS("tfrl/LinearBandit-v0", seed=0) as bandit:
            print(bandit.train()["learners"]["cumulative_regret"])
        ```
    """

    config_class = LinTSConfig
