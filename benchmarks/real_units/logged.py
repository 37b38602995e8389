"""The logs that a company would hold: a rule's actions with some noise, and what came of them."""

from dataclasses import dataclass

import numpy as np

from real_units import heating, inventory, seats
from real_units.task import Controller, Task, constant, score


@dataclass(frozen=True)
class Logged:
    """A task under the rule that runs it today.

    Args:
        task: The task.
        rule: The controller that is logged.
        noise: The standard deviation of what is added to each of its actions.
        episodes: The size of the log.
    """

    task: Task
    rule: Controller
    noise: float
    episodes: int

    def rows(self, seed: int) -> dict[str, np.ndarray]:
        """Returns the columns of a `tfrl.Dataset`. Each `seed` gives another log."""
        env, rng, steps = self.task.make(), np.random.default_rng(seed), []
        for episode in range(self.episodes):
            obs, ends = env.reset(seed=seed * self.episodes + episode)[0], [False]
            while not any(ends):
                noisy = self.rule(obs[None])[0] + rng.normal(0, self.noise)
                action = np.clip(noisy, *self.task.choices[[0, -1]]).astype(np.float32)
                new_obs, reward, *ends, _ = env.step(action)
                steps.append((obs, action, reward, *ends, new_obs))
                obs = new_obs
        names = ("obs", "actions", "rewards", "terminateds", "truncateds", "new_obs")
        return dict(zip(names, map(np.array, zip(*steps, strict=True)), strict=True))

    def gap_closed(self, controller: Controller, episodes: int = 200) -> float:
        """Returns the share of the way from the rule, without its noise, to the optimum that `controller` goes."""
        found, rule, best = (score(self.task, each, episodes) for each in (controller, self.rule, self.task.optimal()))
        return (found - rule) / (best - rule)


def _fill_to(kg: float) -> Controller:
    return lambda observations: np.clip(kg - observations[:, :1], 0, inventory.LARGEST_ORDER_KG)


LOGGED = {
    "overstocked": Logged(inventory.TASK, _fill_to(2400), 250, 200),
    # Here it pays to spend more today, so a learner gains nothing by being short-sighted.
    "understocked": Logged(inventory.TASK, _fill_to(500), 250, 200),
    "base-stock": Logged(inventory.TASK, inventory.base_stock, 250, 200),
    "thermostat": Logged(heating.TASK, heating.thermostat, 100, 200),
    "one-fare": Logged(seats.TASK, constant(220), 40, 1000),
}
