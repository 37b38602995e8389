"""An airline sets each day's fare for the seats of one flight. Those who book late will pay more.

The observation is the days left and the seats left. The action is the fare in euros. The reward is the day's revenue,
which adds up to thousands. An episode terminates when the flight sells out or leaves. Selling out early gives up the
best customers, and a seat that flies empty earns nothing.
"""

import functools

import gymnasium as gym
import numpy as np
from scipy import stats

from real_units.task import Choices, Solution, Task, bounded

SALE_DAYS = 20
FIRST_SEATS = (20, 60)  # The sale starts with any number of seats in this range, both ends included.
LOWEST_FARE, HIGHEST_FARE = 50.0, 450.0
FARES = np.linspace(LOWEST_FARE, HIGHEST_FARE, 11)
VISITORS_PER_DAY = 8.0  # This is the mean of a Poisson distribution.
FIRST_BUDGET, LAST_BUDGET = 100.0, 320.0  # The scale of the visitors' budgets grows by the same factor each day.
BUDGET_SHAPE = 3.0  # Budgets follow a Weibull distribution of this shape.


def _budget_scale(days_left: int | np.ndarray) -> float | np.ndarray:
    return LAST_BUDGET * (FIRST_BUDGET / LAST_BUDGET) ** ((days_left - 1) / (SALE_DAYS - 1))


class Seats(gym.Env):
    """The sale, a day at a time. Each visitor whose budget covers the fare buys one seat, while there are any."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(np.float32([0, 0]), np.float32([SALE_DAYS, FIRST_SEATS[1]]))
        self.action_space = gym.spaces.Box(LOWEST_FARE, HIGHEST_FARE, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> tuple[np.ndarray, dict]:
        """Opens the sale. `seed` restarts the random draws, and `options` is not used."""
        super().reset(seed=seed)
        self._days = SALE_DAYS
        self._seats = int(self.np_random.integers(*FIRST_SEATS, endpoint=True))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, int]]:
        """Sells for a day at the fare `action`. The info holds how many seats were sold."""
        fare = bounded(action, LOWEST_FARE, HIGHEST_FARE)

        # Drawing the visitors rather than the buyers makes the draws the same at every fare.
        visitors = self.np_random.poisson(VISITORS_PER_DAY)
        budgets = _budget_scale(self._days) * self.np_random.weibull(BUDGET_SHAPE, visitors)
        sold = min(int(np.count_nonzero(budgets >= fare)), self._seats)

        self._seats -= sold
        self._days -= 1
        return self._observe(), fare * sold, self._seats == 0 or self._days == 0, False, {"sold": sold}

    def _observe(self) -> np.ndarray:
        return np.array([self._days, self._seats], np.float32)


def make() -> gym.Env:
    """Returns the sale that takes any fare from 50 to 450 euros."""
    return Seats()


def make_discrete() -> gym.Env:
    """Returns the sale that has 11 fares, 40 euros apart."""
    return Choices(make(), FARES)


def even_pace(observations: np.ndarray) -> np.ndarray:
    """Returns the fares [B, 1] that should sell an equal share of the seats in `observations` on each day left."""
    days, seats = np.maximum(observations.T, 1)  # A sale that has ended shows a zero.
    buying_share = np.minimum(seats / days / VISITORS_PER_DAY, 1)
    fares = _budget_scale(days) * np.log(1 / buying_share) ** (1 / BUDGET_SHAPE)
    return np.clip(fares, LOWEST_FARE, HIGHEST_FARE)[:, None]


@functools.cache
def solve() -> Solution:
    """Returns the optimum among fares in whole euros, by working back from the departure with no discount."""
    fares = np.arange(LOWEST_FARE, HIGHEST_FARE + 1)
    seats = np.arange(FIRST_SEATS[1] + 1)
    sold = np.minimum(seats[:, None], seats)  # This is [buyers, seats left].
    revenues = np.zeros(len(seats))
    best_fares = np.full((SALE_DAYS + 1, len(seats)), HIGHEST_FARE)
    for days in range(1, SALE_DAYS + 1):
        mean_buyers = VISITORS_PER_DAY * np.exp(-((fares / _budget_scale(days)) ** BUDGET_SHAPE))
        # This is [fare, buyers]. More buyers than the largest flight has seats are too rare to show in a float64.
        chances = stats.poisson.pmf(seats, mean_buyers[:, None])
        by_fare = fares[:, None] * (chances @ sold) + chances @ revenues[seats - sold]  # This is [fare, seats left].
        best_fares[days], revenues = fares[by_fare.argmax(axis=0)], by_fare.max(axis=0)

    def controller(observations: np.ndarray) -> np.ndarray:
        days_left, seats_left = np.rint(observations.T).astype(int)
        return best_fares[days_left, seats_left][:, None]

    return Solution(controller, float(revenues[FIRST_SEATS[0] :].mean()))


TASK = Task(make, make_discrete, FARES, even_pace, solve)
