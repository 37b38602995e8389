"""What replay holds for a policy: n-step transitions, episodes for hindsight, or sequences for a recurrent model."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from tfrl import spaces
from tfrl.config import Config
from tfrl.data.costs import COST_STEPS, COSTS
from tfrl.data.sample_batch import SampleBatch
from tfrl.envs.goal_functions import goals_of
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.memory import refuse_beyond_memory
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay import Adder
from tfrl.replay.adders import NStepAdder
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.goals import Goals, check_goal_space
from tfrl.replay.hindsight import EpisodeAdder, HindsightReplay, Relabelling, relabelled
from tfrl.replay.sequences import SequenceAdder, SequenceReplay, Sequencing

_SHARE_RELABELLED = 0.8  # Four new goals for each real one, as in the paper.
# The critic judges the action that was taken, not the draw before clipping.
_NOT_STORED = ("sampled_actions", "action_dist_inputs")


def stored_columns(fragment: Columns) -> Columns:
    return {name: column for name, column in fragment.items() if name not in _NOT_STORED}


def burn_in_of(config: Config) -> int:
    return config.model["max_seq_len"] // 4 if config["burn_in"] is None else config["burn_in"]


class Transitions:
    """The usual kind of replay, whose rows stand alone. It makes an adder and a buffer that belong together."""

    keeps_order = False  # Whether replay holds single steps in time order, and sums their rewards at each draw.

    def __init__(self, policy: Policy) -> None:
        self._policy, self._config = policy, policy.config
        self.batch_rows: int = self._config["train_batch_size"]  # Drawn for one update.
        self.steps_read = self.batch_rows  # From replay, for those rows.

    def adder(self, first_serial: int = 0) -> Adder:
        """Two that feed one buffer at once need serial numbers for their episodes that lie far apart."""
        return NStepAdder(self._config["n_step"], self._config.gamma, pauses=bool(self._config.policies))

    def buffer_class(self, is_remote: bool = False) -> Callable[..., ReplayBuffer]:
        """Takes the arguments of `ReplayBuffer`. The draws of one that `is_remote` must go through `finished`."""
        return ReplayBuffer

    def finished(self, drawn: Columns) -> Columns:
        return drawn

    def example_rows(self) -> Columns:
        """One blank row, to size replay by."""
        obs, actions = spaces.zeros(self._policy.observation_space, 1), spaces.zeros(self._policy.action_space, 1)
        numbers: Columns = {name: np.zeros(1, np.float32) for name in ("rewards", "discounts")}
        flags = {name: np.zeros(1, bool) for name in ("terminateds", "truncateds")}
        if limits := self._config["constraints"]:
            numbers |= {COST_STEPS: numbers["rewards"], COSTS: dict.fromkeys(limits, numbers["rewards"])}
        return {"obs": obs, "new_obs": obs, "actions": actions, **numbers, **flags}


class Hindsight(Transitions):
    """Whole episodes, whose rows get other goals as they are drawn."""

    keeps_order = True

    def __init__(self, policy: Policy, goals: Goals) -> None:
        super().__init__(policy)
        self._goals, self.steps_read = goals, self.batch_rows * self._config["n_step"]

    def adder(self, first_serial: int = 0) -> Adder:
        return EpisodeAdder(self._goals, self._config["n_step"])

    def buffer_class(self, is_remote: bool = False) -> Callable[..., ReplayBuffer]:
        rule, share = "final" if self._config["hindsight"] == "final" else "future", self._config["hindsight_share"]
        relabelling = Relabelling(rule, _SHARE_RELABELLED if share is None else share, self._config["n_step"])
        return functools.partial(HindsightReplay, relabelling, None if is_remote else self.finished)

    def finished(self, drawn: Columns) -> SampleBatch:
        return relabelled(self._goals, self._config.gamma, drawn)


class Sequences(Transitions):
    """Sequences with stored states, and the steps before them for burn-in. A batch holds whole sequences."""

    keeps_order = True

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        length, burn_in, n_step = self._config.model["max_seq_len"], burn_in_of(self._config), self._config["n_step"]
        self._sequencing = Sequencing(length, burn_in, n_step, self._config.gamma, policy.get_initial_state())
        count = max(self.batch_rows // length, 1)
        self.batch_rows, self.steps_read = count * length, count * (burn_in + length + n_step)
        size = self.steps_read * (2 * spaces.nbytes(policy.observation_space) + 32)  # With their indices.
        named = f"model.max_seq_len={length:,} with burn_in={burn_in:,}"
        refuse_beyond_memory(size, f"A batch of {self.steps_read:,} steps", named)

    def adder(self, first_serial: int = 0) -> Adder:
        return SequenceAdder(self._sequencing, first_serial)

    def buffer_class(self, is_remote: bool = False) -> Callable[..., ReplayBuffer]:
        return functools.partial(SequenceReplay, self._sequencing)

    def example_rows(self) -> Columns:
        return super().example_rows() | self._sequencing.bookkeeping()


def replay_kind(policy: Policy, envs: Envs | TensorEnvs | None, resources: contextlib.ExitStack) -> Transitions:
    """The kind that a policy's config and model call for. `envs` are those in this process, if there are any."""
    if not policy.config["hindsight"]:
        return Sequences(policy) if policy.is_recurrent else Transitions(policy)
    if policy.config.policies:
        raise ConfigError("hindsight is for one agent: PettingZoo's environments have no compute_reward.")
    if policy.is_recurrent:
        raise ConfigError(
            "hindsight cannot go with a recurrent model (use_lstm): its stored states remember the real goal."
        )
    check_goal_space(policy.observation_space)
    return Hindsight(policy, goals_of(envs, policy.config, resources))
