"""One policy's acting, for all the agents whose turn it is."""

import dataclasses

import numpy as np

from tfrl import nests
from tfrl.envs.stepping import each_row
from tfrl.envs.views import AgentId, Leaves, stacked
from tfrl.errors import DataError
from tfrl.graph.numpy_function import SplitFunction
from tfrl.nests import Nest
from tfrl.policy.actor import Actor
from tfrl.runners.multi_agent.rows import Move


@dataclasses.dataclass(slots=True)
class Trajectory:
    """One agent, from its first turn to its end."""

    agent: AgentId
    policy_id: str
    env: int
    slot: int
    obs: Leaves
    state: Leaves | None
    carry: Leaves | None = None  # None until it has acted.
    move: Move | None = None  # Its last, while that waits to become a row.
    reward: float = 0.0  # Since that move.


class Acting:
    """Lasts for one sample, of about `num_steps` steps of `num_envs` environments."""

    def __init__(self, actor: Actor, explore: bool, num_envs: int, num_steps: int, first_carry: Nest) -> None:
        self._actor, self._explore, self._num_envs, self._num_steps = actor, explore, num_envs, num_steps
        self._carry_nest, self._first_carry = first_carry, nests.flatten(first_carry)
        self._steppers: dict[int, SplitFunction] = {}

    def __call__(self, turns: list[Trajectory]) -> list[Nest]:
        """Each one's action, from one call."""
        # Each size of batch is traced anew, so the first turn is repeated up to one of a few sizes.
        size = self._num_envs << ((len(turns) - 1) // self._num_envs).bit_length()
        filled = turns + turns[:1] * (size - len(turns))
        obs, carry = self._observations(filled), self._carry_nest
        if self._first_carry:
            parts = zip(*(each.carry or self._first_carry for each in filled), strict=True)
            carry = nests.unflatten_as(carry, [np.array(part) for part in parts])
        if size not in self._steppers:
            self._steppers[size] = self._actor.stepper(self._explore, obs, carry, self._num_steps, waits=False)
        starts = np.array([each.carry is None for each in filled])
        (actions, carry), packed = self._steppers[size].call(obs, carry, starts)
        call, carried = {"actions": actions, "packed": packed}, nests.flatten(carry)
        for place, each in enumerate(turns):
            each.move, each.reward = (each.obs, each.state, call, place), 0.0
            each.carry = tuple([leaf[place] for leaf in carried]) if carried else ()
        return each_row(actions)[: len(turns)]

    def _observations(self, turns: list[Trajectory]) -> Nest:
        codec = self._actor.codec
        try:
            return codec.check_obs(stacked(codec.observation_space, [each.obs for each in turns]))
        except DataError:
            for each in turns:  # To say whose it is.
                codec.check_obs(stacked(codec.observation_space, [each.obs]), f"The observation of {each.agent!r}")
            raise
