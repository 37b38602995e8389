"""`Collector`: a source of experience, and the `Rollout` that it gives."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, Self, TypeVar

import numpy as np

from tfrl import nests
from tfrl.errors import ConfigError
from tfrl.graph import seeds
from tfrl.nests import Columns, Nest
from tfrl.policy.policy import Policy
from tfrl.runners.episodes import Episode, renumbered
from tfrl.storage.state import Json

T = TypeVar("T")

_BLANK_IN_PADDING = ("loss_mask", "rewards", "terminateds", "truncateds")


class Rollout(NamedTuple):
    """What a `Collector` gives: a fragment of experience, and the episodes that ended in it.

    Attributes:
        fragment: Columns [T, N, ...] of T steps in each of N environments, as the environment has them. They are `obs`,
            `actions`, `rewards`, `new_obs`, `terminateds`, `truncateds`, a `loss_mask` that is false on padding, and
            the extras that `policy.compute_actions` gave, of which PPO needs `action_logp`. A recurrent policy also
            needs the states that it was given and that it gave, as `state_in` and `state_out`.
        episodes: A `tfrl.callbacks.Episode` for each that ended, for the metrics and the callbacks.
        restarted: Whether the environments were reset first, so that this does not go on from the last fragment.
        steps: How many environment steps it stands for. None: one for each real row.
        source: Tells apart the streams of fragments that one collector interleaves.
    """

    fragment: Columns
    episodes: Sequence[Episode] = ()
    restarted: bool = False
    steps: int | None = None
    source: int = 0


class Collector:
    """A source of experience. Subclass it, and give it from `Trainer.build_collector`, to learn from one of your own.

    A subclass need only define `collect`, and `get_state` and `set_state` if it has state, such as a random stream. It
    gives experience as it happened, and the learner counts and postprocesses that. The algorithm's environment still
    gives the spaces, and serves `evaluate`. This class itself collects nothing, which suits a run with no runners.

    Example:
        ```python
        class Quiz(tfrl.Collector):  # One-step episodes, in which action 1 is right if the first number is above 0.
            def __init__(self, policy):
                self.policy, self.rng = policy, np.random.default_rng(0)

            def collect(self, num_steps):
                obs = self.rng.normal(size=(num_steps, 4)).astype(np.float32)
                actions = self.policy.compute_actions(obs)[0]
                rewards, yes = (actions == (obs[:, 0] > 0)).astype(np.float32), np.ones(num_steps, bool)
                steps = {"obs": obs, "actions": actions, "rewards": rewards, "new_obs": obs}
                steps |= {"terminateds": yes, "truncateds": ~yes, "loss_mask": yes}
                fragment = {name: column[:, None] for name, column in steps.items()}  # [T, 1, ...]
                return tfrl.Rollout(fragment, [tfrl.callbacks.Episode(float(reward), 1) for reward in rewards])

        class QuizTrainer(tfrl.OffPolicyTrainer):
            def build_collector(self):
                return Quiz(self.policy)

        class QuizDQN(tfrl.DQN):
            trainer_class = QuizTrainer

        QuizDQN("CartPole-v1", learning_starts=64).learn(256)
        ```
    """

    policy: Policy  # Of one that acts with a single policy.
    num_workers = 1  # Processes that each collect as much as is asked of this one.

    @property
    def is_exhausted(self) -> bool:
        """Whether it has nothing more to give for now. `train` and `learn` then return early."""
        return False

    def collect(self, num_steps: int) -> Rollout:
        """Gives the next stretch of experience.

        Args:
            num_steps: The steps to take in each of the config's `num_envs` environments.
        """
        raise ConfigError(
            "This algorithm has no runners, since it learns from data or was given no environment. To sample, use "
            "tfrl.Dataset.record; to learn from a system that calls you, tfrl.Live."
        )

    def collect_episodes(self, count: int) -> Rollout:
        """Plays whole episodes. A collector needs this only for an algorithm that asks for episodes, as VPG does.

        Args:
            count: Exactly how many, over all environments.
        """
        raise ConfigError(f"A {type(self).__name__} cannot collect whole episodes. Sample num_steps instead.")

    def collect_apart(self, num_steps: int) -> list[Rollout]:
        """Gives what `collect` does, as pieces that must each be postprocessed alone.

        Args:
            num_steps: As in `collect`.
        """
        return [self.collect(num_steps)]

    def restart(self, seed: int | None = None) -> None:
        """Makes the next rollout begin with new episodes.

        Args:
            seed: Seeds the environments as they reset.
        """

    def sync(self) -> None:
        """Hears that the policy has learned. Only a collector that acts with a copy of it needs to."""

    def end_iteration(self, policy: Policy) -> None:
        """Hears that an iteration of training has ended.

        Args:
            policy: The policy that was trained.
        """

    def apply(self, function: Callable[[Self], T]) -> list[T]:
        """Calls a function on each collector that steps environments, in that one's process, and lists the results.

        Args:
            function: Takes the collector.
        """
        return [function(self)]

    def on_each(self, method: str, arguments: Mapping[int, tuple[object, ...]]) -> list[Nest]:
        """Calls a method of each collector that steps environments, and lists the results.

        Args:
            method: The method's name.
            arguments: Its arguments for each collector, by index. In this process there is only index 0.
        """
        return [getattr(self, method)(*arguments[0])]

    def call_envs(self, name: str, *args: object, **kwargs: object) -> list[object]:
        """Calls a method of each environment, and lists the results.

        Args:
            name: The method's name.
            *args: Its arguments.
            **kwargs: Its keyword arguments.
        """
        raise ConfigError(f"A {type(self).__name__} has no environments to call.")

    def get_state(self) -> Json:
        """Gives what a checkpoint must hold, such as a position in a stream. Built-in ones start new episodes."""
        return {}

    def set_state(self, state: Json) -> None:
        """Restores the collector from a checkpoint, once the policy has its own state.

        Args:
            state: What `get_state` gave.
        """

    def close(self) -> None:
        """Frees whatever it has started."""


def env_seed(seed: int, runner_index: int = 0, step: int = 0) -> int:
    """Differs between runners, and after a resume, so that no start state is played again."""
    return seeds.derive(seed, 3, runner_index, step)


def joined(by_runner: Mapping[int, Rollout], num_envs: int) -> Rollout:
    """The rollouts of several runners, by index, side by side. Each runner has `num_envs` environments."""
    parts = by_runner.values()
    episodes = [one for index, part in by_runner.items() for one in renumbered(part.episodes, index * num_envs)]
    return Rollout(join([part.fragment for part in parts]), episodes, any(part.restarted for part in parts))


def join(fragments: Sequence[Columns]) -> Columns:
    """Fragments [T_i, N_i, ...] as one [max T_i, sum N_i, ...], with `loss_mask` false on the padding."""
    steps = max(len(fragment["loss_mask"]) for fragment in fragments)
    if any("infos" in fragment for fragment in fragments):
        fragments = [{"infos": np.full(each["loss_mask"].shape, {}), **each} for each in fragments]

    def column(name: str) -> Nest:
        def padded(leaf: np.ndarray) -> np.ndarray:
            if len(leaf) == steps:
                return leaf
            # Repeating the last step keeps padding a legal input: an all-zero action mask would not be.
            filler = np.zeros_like(leaf[-1:]) if name in _BLANK_IN_PADDING else leaf[-1:]
            return np.concatenate([leaf, filler.repeat(steps - len(leaf), 0)])

        return nests.map_leaves(
            lambda *leaves: np.concatenate([padded(leaf) for leaf in leaves], 1),
            *(fragment[name] for fragment in fragments),
        )

    return {name: column(name) for name in fragments[0]}
