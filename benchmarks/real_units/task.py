"""What every task offers, and how a controller is scored on one."""

from collections.abc import Callable
from dataclasses import dataclass

import gymnasium as gym
import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

# A controller maps observations [B, d] to continuous actions [B, 1].
Controller = Callable[[np.ndarray], np.ndarray]

FIRST_SEED = 10_000


@dataclass(frozen=True)
class Solution:
    """What dynamic programming finds for a task.

    Args:
        controller: The best controller.
        expected_return: The mean undiscounted return that the solver's own model predicts for that controller.
    """

    controller: Controller
    expected_return: float


@dataclass(frozen=True, eq=False)
class Task:
    """A task with one bounded action, in a continuous and a discrete version.

    Args:
        make: Makes the continuous environment.
        make_discrete: Makes the discrete environment.
        choices: The continuous action that each discrete choice stands for, in rising order from bound to bound.
        rule: The controller that a textbook would give.
        solve: Solves the continuous task.
    """

    make: Callable[[], gym.Env]
    make_discrete: Callable[[], gym.Env]
    choices: np.ndarray
    rule: Controller
    solve: Callable[[], Solution]

    def optimal(self) -> Controller:
        """Returns the best controller of the continuous task."""
        return self.solve().controller

    def to_continuous(self, chosen: ArrayLike) -> np.ndarray:
        """Returns the continuous actions [B, 1] for the discrete choices in `chosen`, which is [B]."""
        return self.choices[np.reshape(chosen, (-1, 1))]

    def to_discrete(self, actions: np.ndarray) -> np.ndarray:
        """Returns the discrete choices [B] that lie nearest to the continuous `actions`, which are [B, 1]."""
        return np.abs(actions - self.choices).argmin(axis=1)


class Choices(gym.ActionWrapper):
    """The discrete version of an environment with one continuous action.

    Args:
        env: The continuous environment.
        choices: The continuous action that each discrete choice stands for.
    """

    def __init__(self, env: gym.Env, choices: np.ndarray) -> None:
        super().__init__(env)
        self.action_space = gym.spaces.Discrete(len(choices))
        self._actions = choices.astype(np.float32)[:, None]

    def action(self, action: int) -> np.ndarray:
        """Returns the continuous action [1] for the choice `action`."""
        return self._actions[action]


def bounded(action: ArrayLike, low: float, high: float) -> float:
    """Returns the one number in `action`, held between `low` and `high`."""
    return min(max(float(np.asarray(action).item()), low), high)


def returns(
    task: Task, controller: Controller, episodes: int = 200, on_info: Callable[[dict], object] = id
) -> np.ndarray:
    """Returns the undiscounted return of each of a fixed set of episodes.

    No task's random draws depend on its actions, so all controllers meet the same luck.

    Args:
        task: The task to run.
        controller: What to act with. It is called once for each step, and row i is always episode i. An episode that
            has ended keeps its last observation, so the batch never changes shape.
        episodes: How many episodes to run side by side.
        on_info: Gets the `info` of each step.
    """
    envs = [task.make() for _ in range(episodes)]
    observations = np.stack([env.reset(seed=FIRST_SEED + index)[0] for index, env in enumerate(envs)])
    totals, running = np.zeros(episodes), np.ones(episodes, bool)
    while running.any():
        actions = np.reshape(controller(observations.copy()), (episodes, 1))
        for index in np.flatnonzero(running):
            observations[index], reward, terminated, truncated, info = envs[index].step(actions[index])
            on_info(info)
            totals[index] += reward
            running[index] = not (terminated or truncated)
    return totals


def score(task: Task, controller: Controller, episodes: int = 200) -> float:
    """Returns the mean undiscounted return of `controller` on the first `episodes` fixed episodes of `task`."""
    return float(returns(task, controller, episodes).mean())


def constant(action: float) -> Controller:
    """Returns the controller that always takes `action`."""
    return lambda observations: np.full((len(observations), 1), action)


def at_random(task: Task, seed: int = 0) -> Controller:
    """Returns a controller that draws evenly from the actions of `task`, with a generator that starts from `seed`."""
    rng = np.random.default_rng(seed)
    return lambda observations: rng.uniform(task.choices[0], task.choices[-1], (len(observations), 1))


def best_constant(task: Task, episodes: int = 200) -> float:
    """Returns the constant action that scores best on the first `episodes` fixed episodes of `task`."""
    low, high = task.choices[0], task.choices[-1]
    found = optimize.minimize_scalar(
        lambda action: -score(task, constant(action), episodes),
        bounds=(low, high),
        options={"xatol": (high - low) / 200},
    )
    return float(found.x)


def baselines(task: Task, episodes: int = 200) -> dict[str, float]:
    """Returns the scores to compare a learner with, on the first `episodes` fixed episodes of `task`.

    "rounded optimum" takes the discrete choice nearest to the best action, so the discrete version can reach it.
    """
    optimal = task.optimal()
    controllers = {
        "optimum": optimal,
        "rounded optimum": lambda observations: task.to_continuous(task.to_discrete(optimal(observations))),
        "rule": task.rule,
        "best constant": constant(best_constant(task, episodes)),
        "random": at_random(task),
    }
    return {name: score(task, controller, episodes) for name, controller in controllers.items()}
