"""`Exploration`, which turns a distribution into the action to take, and how a config names one."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import gymnasium
import keras
import numpy as np
import tensorflow as tf

import tfrl.exploration
from tfrl import nests, registry
from tfrl.codec.codec import Codec
from tfrl.config import Config
from tfrl.config.options import Option, copy_plain
from tfrl.data.sample_batch import SampleBatch
from tfrl.errors import ConfigError, suggest
from tfrl.graph import seeds
from tfrl.graph.compilation import call_traced
from tfrl.models.distributions import ActionDistribution, uniform
from tfrl.nests import Nest
from tfrl.schedules import Schedule

_PACKAGE = "tfrl.exploration"


class Explorer(Protocol):
    """The part of a policy that an exploration may use."""

    observation_space: gymnasium.Space
    action_space: gymnasium.Space
    runner_index: int | None
    timestep: tf.Variable
    codec: Codec

    @property
    def config(self) -> Config: ...

    @property
    def model(self) -> keras.Model: ...

    def add_variable(self, name: str, value: object, scope: str = "learner") -> tf.Variable: ...

    def add_schedule(self, name: str, schedule: Schedule, scope: str = "learner") -> tf.Variable: ...


class Draw(NamedTuple):
    """The actions that an exploration chose for a batch of B rows.

    Attributes:
        actions: The actions, encoded as the distribution gives them.
        logp: The log-probability `[B]` with which they were drawn, if there is one.
        state: The next value of the exploration's `initial_state`.
    """

    actions: Nest  # Encoded, as the distribution gives them.
    logp: tf.Tensor | None = None  # [B]: the log-probability with which they were drawn, if there is one.
    state: Sequence[tf.Tensor] = ()  # The next value of `initial_state`.


class Exploration:
    """The base class of explorations, which make a policy try other actions than its best while it trains.

    Write `explore`, and pass the subclass as `exploration_config["type"]`. The other keys of that dict arrive as
    keyword arguments. Anything that changes belongs in `policy.add_variable` or `policy.add_schedule`, which puts it in
    checkpoints.

    Args:
        policy: The policy that explores.
        random_timesteps: For this many steps at the start, actions are uniform.

    Example:
        ```python
        class Softer(tfrl.exploration.Exploration):
            def explore(self, dist, state, seed):
                softer = type(dist).from_logits(dist.inputs / 2)
                return tfrl.exploration.Draw(*softer.sample_and_logp(seed))

        dqn = tfrl.DQN("CartPole-v1", exploration_config={"type": Softer}).learn(100)
        ```
    """

    def __init__(self, policy: Explorer, *, random_timesteps: int = 0) -> None:
        self.policy = policy
        self.random_timesteps: int = setting("random_timesteps", random_timesteps, int, low=0)

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        """Draws actions, as a tensor function.

        Args:
            dist: The model's distribution for B rows.
            state: The present values of `initial_state`, [B, ...] each. Empty where nothing carries them.
            seed: int32[2], for stateless random ops.
        """
        raise NotImplementedError(f"{type(self).__name__} must define explore(dist, state, seed).")

    def initial_state(self) -> list[np.ndarray]:
        """State that belongs to one episode, without a batch axis. The runner carries and resets it."""
        return []

    def postprocess(self, fragment: SampleBatch) -> Mapping[str, Nest]:
        """Gives columns to add to new experience, or rewards to change. It runs before `postprocess_fn`.

        Args:
            fragment: The encoded steps, `[T, N, ...]`.
        """
        return {}

    def before_loss(self, batch: SampleBatch) -> Mapping[str, Nest]:
        """Gives columns to add to a batch, or to change in it, before a loss sees it. It must move no state.

        Args:
            batch: The encoded rows, `[B, ...]`.
        """
        return {}

    def end_iteration(self) -> None:
        """Called, outside any trace, at the end of each `train()`."""

    def stats(self) -> dict[str, tf.Tensor]:
        """Scalar tensors to report with the learner's."""
        return {}

    def prepare_for_update(self, batch: SampleBatch) -> Mapping[str, Nest]:
        """Takes the place of `before_loss` for a batch that is about to be learned from, and may move state.

        Args:
            batch: The encoded rows, `[B, ...]`.
        """
        return call_traced(self.before_loss, batch)

    def explore_or_warm_up(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        """Runs `explore`, or draws uniformly while `random_timesteps` last.

        Args:
            dist: The model's distribution for B rows.
            state: As in `explore`.
            seed: int32[2], for stateless random ops.
        """
        draw = call_traced(self.explore, dist, state, seed)
        if not self.random_timesteps:
            return draw
        random = uniform(self.policy.action_space, num_rows(draw.actions), dist.mask)
        random_actions, random_logp = random.sample_and_logp(seeds.fold(seed, 100))
        early = self.policy.timestep < self.random_timesteps
        logp = None if draw.logp is None else choose(early, random_logp, draw.logp)
        return Draw(choose(early, random_actions, draw.actions), logp, draw.state)


class StochasticSampling(Exploration):
    """Explores by drawing from the policy's own distribution. It is the default of PPO and SAC.

    Args:
        policy: The policy that explores.
        random_timesteps: For this many steps at the start, actions are uniform.
    """

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        return Draw(*dist.sample_and_logp(seed))


class Greedy(Exploration):
    """Always takes the best action, and so does not explore.

    Args:
        policy: The policy that acts.
        random_timesteps: For this many steps at the start, actions are uniform.
    """

    def explore(self, dist: ActionDistribution, state: list[tf.Tensor], seed: tf.Tensor) -> Draw:
        actions = dist.mode()
        return Draw(actions, tf.zeros([num_rows(actions)]) if self.policy.codec.is_discrete else None)


def setting(name: str, value: Any, kind: Any, **rules: Any) -> Any:
    """Checks one value of `exploration_config` against a type and the `rules` of an `Option`."""
    return Option(None, kind=kind, **rules).check(value, f"exploration_config.{name}")


def per_worker_level(policy: Explorer) -> float:
    """Ape-X's amount of exploration for runner i of N, 0.4 ** (1 + 7 i / max(N - 1, 1)).

    See Horgan et al. 2018, arXiv:1803.00933. The learner's own policy counts as runner 0.
    """
    return 0.4 ** (1 + 7 * (policy.runner_index or 0) / max(policy.config.num_env_runners - 1, 1))


def num_rows(actions: Nest) -> tf.Tensor:
    return tf.shape(nests.flatten(actions)[0])[0]


def choose(condition: tf.Tensor, if_true: Nest, if_false: Nest) -> Nest:
    """Picks between two nests of [B, ...], by a condition that is a scalar or [B]."""

    def pick(first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        second = tf.convert_to_tensor(second)
        wide = tf.reshape(condition, [-1] + [1] * (second.shape.rank - 1))
        return tf.where(wide, tf.cast(first, second.dtype), second)

    return nests.map_leaves(pick, if_true, if_false)


def make_exploration(policy: Explorer, config: Mapping[str, Any]) -> Exploration:
    """The exploration that an `exploration_config` describes."""
    if not isinstance(config, Mapping) or "type" not in config:
        raise ConfigError(f'An exploration is a dict such as {{"type": "EpsilonGreedy"}}, not {config!r}.')
    settings = copy_plain(dict(config))
    cls = exploration_class(settings.pop("type"))
    known = set(_keywords(cls))
    for name in settings.keys() - known:
        raise ConfigError(f"exploration_config: {cls.__name__} has no setting {name!r}. {suggest(name, known)}")
    return cls(policy, **settings)


def exploration_class(kind: object) -> type[Exploration]:
    """The class itself, or by name a built-in one or one that this program has defined. Nothing is imported."""
    if isinstance(kind, type) and issubclass(kind, Exploration):
        return kind
    module, _, name = str(kind).rpartition(".")
    found = None if module else registry.built_in(name, Exploration, _PACKAGE)
    if found := found or registry.users_own(name, Exploration, module, _PACKAGE):
        return found
    known = [name for name in tfrl.exploration.__all__ if name[0].isupper() and name not in ("Draw", "Exploration")]
    raise ConfigError(
        f"Unknown exploration type {kind!r}. {suggest(kind, known)} A class of your own must subclass "
        "tfrl.exploration.Exploration, and be defined before it is named."
    )


def saved_name(cls: type) -> str:
    """The name that a checkpoint gives a class. It includes the module if a built-in class has the same name."""
    is_hidden = registry.built_in(cls.__name__, object, _PACKAGE) not in (None, cls)
    return f"{cls.__module__}.{cls.__name__}" if is_hidden else cls.__name__


def _keywords(cls: type) -> Iterator[str]:
    """The settings that a class takes, through `**settings` too."""
    for base in cls.__mro__:
        if "__init__" in vars(base):
            parameters = list(inspect.signature(vars(base)["__init__"]).parameters.values())[2:]
            yield from (each.name for each in parameters if each.kind is not each.VAR_KEYWORD)
            if not any(each.kind is each.VAR_KEYWORD for each in parameters):
                return
