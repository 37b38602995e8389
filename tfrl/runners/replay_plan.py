"""`ReplayPlan`: what replay holds for a policy. That is n-step rows, episodes for hindsight, or sequences."""

import contextlib
import functools
from collections.abc import Callable

import numpy as np

from tfrl import nests, spaces
from tfrl.config.base import Config, newer_field
from tfrl.envs.goal_functions import goals_of
from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.errors import ConfigError
from tfrl.memory import refuse_beyond_memory
from tfrl.nests import Columns
from tfrl.policy.policy import Policy
from tfrl.replay.buffer import ReplayBuffer
from tfrl.replay.goals import Goals, check_goal_space
from tfrl.replay.hindsight import Episodes, HindsightReplay, Relabelling, relabelled
from tfrl.replay.n_step import NStep
from tfrl.replay.runs import Runs
from tfrl.replay.sequences import Blocks, SequenceReplay, Sequencing

_SHARE_RELABELLED = 0.8  # Four new goals for each real one, as in the paper.


def burn_in_of(config: Config) -> int:
    return newer_field(config, "burn_in", config.model["max_seq_len"] // 4)


class ReplayPlan:
    """The learner and each of Ape-X's runners make their own. `envs` are those in this process, if there are any."""

    def __init__(self, policy: Policy, envs: Envs | TensorEnvs | None, resources: contextlib.ExitStack) -> None:
        self._policy, self._config = policy, policy.config
        self._goals: Goals | None = None
        self._sequencing: Sequencing | None = None
        self._has_several_agents = bool(newer_field(self._config, "policies"))
        if newer_field(self._config, "hindsight"):
            if self._has_several_agents:
                raise ConfigError("hindsight is for one agent: PettingZoo's environments have no compute_reward.")
            if policy.is_recurrent:
                raise ConfigError(
                    "hindsight cannot go with a recurrent model (use_lstm): its stored states remember the real goal."
                )
            check_goal_space(policy.observation_space)
            self._goals = goals_of(envs, self._config, resources)
        elif policy.is_recurrent:
            lengths = self._config.model["max_seq_len"], burn_in_of(self._config), self._config["n_step"]
            self._sequencing = Sequencing(*lengths, self._config.gamma, policy.get_initial_state())
            steps = self.steps_read(self._config["train_batch_size"])
            size = steps * sum(leaf.nbytes for leaf in nests.flatten(spaces.zeros(policy.observation_space)))
            named = "model.max_seq_len={:,} with burn_in={:,}".format(*lengths)
            refuse_beyond_memory(2 * size + 32 * steps, f"A batch of {steps:,} steps", named)  # With their indices.

    @property
    def keeps_order(self) -> bool:
        """Whether replay holds single steps in time order, and sums their rewards only when it draws them."""
        return self._goals is not None or self._sequencing is not None

    def example_rows(self) -> Columns:
        """One blank row, to size replay by."""
        obs, actions = spaces.zeros(self._policy.observation_space, 1), spaces.zeros(self._policy.action_space, 1)
        numbers = {name: np.zeros(1, np.float32) for name in ("rewards", "discounts")}
        flags = {name: np.zeros(1, bool) for name in ("terminateds", "truncateds")}
        more = {} if self._sequencing is None else self._sequencing.bookkeeping()
        return {"obs": obs, "new_obs": obs, "actions": actions, **numbers, **flags, **more}

    def steps_read(self, batch_size: int) -> int:
        """How many steps a batch of that size takes from replay."""
        if (cut := self._sequencing) is not None:
            return max(batch_size // cut.length, 1) * (cut.burn_in + cut.length + cut.n_step)
        return batch_size * (self._config["n_step"] if self.keeps_order else 1)

    def rows_in(self, batch_size: int) -> int:
        """A batch holds whole sequences."""
        length = 1 if self._sequencing is None else self._sequencing.length
        return max(batch_size // length, 1) * length

    def adder(self, first_serial: int = 0) -> NStep | Runs:
        """What turns fragments into rows. Two that feed one buffer at once need serials that lie far apart."""
        if self._goals is not None:
            return Episodes(self._goals, self._config["n_step"])
        if self._sequencing is not None:
            return Blocks(self._sequencing, first_serial)
        return NStep(self._config["n_step"], self._config.gamma, pauses=self._has_several_agents)

    def buffer_class(self, is_remote: bool = False) -> Callable[..., ReplayBuffer]:
        """Takes the arguments of `ReplayBuffer`. The draws of one that `is_remote` go through `finished`."""
        if self._goals is not None:
            rule = "final" if self._config["hindsight"] == "final" else "future"
            share = newer_field(self._config, "hindsight_share", _SHARE_RELABELLED)
            finish = None if is_remote else functools.partial(relabelled, self._goals, self._config.gamma)
            return functools.partial(HindsightReplay, Relabelling(rule, share, self._config["n_step"]), finish)
        return ReplayBuffer if self._sequencing is None else functools.partial(SequenceReplay, self._sequencing)

    def finished(self, drawn: Columns) -> Columns:
        return drawn if self._goals is None else relabelled(self._goals, self._config.gamma, drawn)
