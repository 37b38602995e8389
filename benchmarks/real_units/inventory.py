"""A shop buys one good by the kilogram, at a price that wanders, to meet a demand that follows the week.

The observation is the stock in kg, the price of 100 kg, and today's mean demand in kg. The action is the order in kg.
The reward is minus the day's cost, which is in the thousands. Only the time limit ends an episode.
"""

import functools

import gymnasium as gym
import numpy as np
from scipy import special

from real_units.grids import DISCOUNT, Wandering, uniform_chances
from real_units.task import Choices, Solution, Task, bounded

EPISODE_DAYS = 91
STORE_KG = 5000.0
LARGEST_ORDER_KG = 2500.0
PALLETS_KG = 250.0 * np.arange(11)
STORAGE_COST = 0.2  # This is paid for each kg that is still in the store at night.
SHORTAGE_COST = 4.5  # This is paid for each kg that was asked for and not there.
MEAN_DEMAND_KG = (700.0, 750.0, 800.0, 900.0, 1200.0, 1000.0, 400.0)  # Each weekday has its own.
DEMAND_SHAPE = 8.0  # Demand follows a gamma distribution of this shape.
PRICE = Wandering(mean=300.0, memory=0.6, noise=40.0, low=150.0, high=450.0)
FIRST_STOCK_KG = (0.0, 2000.0)
FIRST_PRICE = (250.0, 350.0)
COVER = 1.4  # The textbook rule stocks this many times the mean demand.


class Inventory(gym.Env):
    """The shop, a day at a time. An order arrives before the customers do, and those who find nothing do not return."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(
            np.float32([0, PRICE.low, min(MEAN_DEMAND_KG)]), np.float32([STORE_KG, PRICE.high, max(MEAN_DEMAND_KG)])
        )
        self.action_space = gym.spaces.Box(0.0, LARGEST_ORDER_KG, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> tuple[np.ndarray, dict]:
        """Starts on a random weekday. `seed` restarts the random draws, and `options` is not used."""
        super().reset(seed=seed)
        self._stock = self.np_random.uniform(*FIRST_STOCK_KG)
        self._price = self.np_random.uniform(*FIRST_PRICE)
        self._weekday = int(self.np_random.integers(7))
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        """Orders `action` kg, or as much as fits. The info holds the cost, and the demand and lost sales in kg."""
        bought = min(bounded(action, 0.0, LARGEST_ORDER_KG), STORE_KG - self._stock)
        on_offer = self._stock + bought

        demand = self.np_random.gamma(DEMAND_SHAPE, MEAN_DEMAND_KG[self._weekday] / DEMAND_SHAPE)
        sold = min(demand, on_offer)
        lost = demand - sold
        self._stock = on_offer - sold
        cost = bought * self._price / 100 + STORAGE_COST * self._stock + SHORTAGE_COST * lost

        self._price = PRICE.after(self._price, self.np_random)
        self._weekday = (self._weekday + 1) % 7
        return self._observe(), -cost, False, False, {"cost": cost, "lost": lost, "demand": demand}

    def _observe(self) -> np.ndarray:
        return np.array([self._stock, self._price, MEAN_DEMAND_KG[self._weekday]], np.float32)


def make() -> gym.Env:
    """Returns the shop that orders any amount up to 2,500 kg."""
    return gym.wrappers.TimeLimit(Inventory(), EPISODE_DAYS)


def make_discrete() -> gym.Env:
    """Returns the shop that orders 0 to 10 pallets of 250 kg."""
    return Choices(make(), PALLETS_KG)


def base_stock(observations: np.ndarray) -> np.ndarray:
    """Returns the orders [B, 1] that fill up to `COVER` times the mean demand in `observations`, at any price."""
    stock, _, mean_demand = observations.T
    return np.clip(COVER * mean_demand - stock, 0, LARGEST_ORDER_KG)[:, None]


def _mean_left_over(offered: np.ndarray) -> np.ndarray:
    """Returns the mean stock at night [weekday, *offered.shape] when `offered` kg are there in the morning."""
    mean = np.reshape(MEAN_DEMAND_KG, (7,) + (1,) * offered.ndim)
    offered = np.maximum(offered, 0)
    ratio = offered * DEMAND_SHAPE / mean
    return offered * special.gammainc(DEMAND_SHAPE, ratio) - mean * special.gammainc(DEMAND_SHAPE + 1, ratio)


def _night_chances(stocks: np.ndarray) -> np.ndarray:
    """Returns the chance [weekday, offered, left] of each of `stocks` at night.

    An amount between two points of the grid is split between them, so that the mean stays exact.
    """
    # The mean of what is left above a point falls, from that point to the next, by the spacing times the chance of
    # being counted at the next point or higher.
    above = _mean_left_over(stocks[:, None] - stocks)
    higher = -np.diff(above) / np.diff(stocks)
    return -np.diff(higher, prepend=1.0, append=0.0)


@functools.cache
def solve() -> Solution:
    """Returns the optimum, which fills the store up to a level that depends on the weekday and the price."""
    stocks = np.linspace(0, STORE_KG, 201)
    prices = np.linspace(PRICE.low, PRICE.high, 61)
    night_chances, price_chances = _night_chances(stocks), PRICE.chances(prices)

    # The tables below are [weekday, stock, price], or broadcast to that.
    left = _mean_left_over(stocks)[..., None]
    lost = np.reshape(MEAN_DEMAND_KG, (7, 1, 1)) - (stocks[:, None] - left)
    selling_cost = STORAGE_COST * left + SHORTAGE_COST * lost
    worth = stocks[:, None] * prices / 100
    here = np.arange(len(stocks))[:, None]
    furthest = here + round(LARGEST_ORDER_KG / stocks[1])

    def cost_of_levels(costs: np.ndarray, discount: float) -> np.ndarray:
        """Returns the cost from now on of offering each stock, as if all of it were bought today."""
        tomorrow = night_chances @ np.roll(costs, -1, axis=0) @ price_chances.T
        return worth + selling_cost + discount * tomorrow

    def cost_of_filling(level_costs: np.ndarray, levels: np.ndarray) -> np.ndarray:
        """Returns the cost from now on of each stock, when the order gets as near to `levels` as it can."""
        return np.take_along_axis(level_costs, np.clip(levels, here, furthest), axis=1) - worth

    # The cost is convex in the level, so the best order goes towards the cheapest level. A full store sells out
    # within about a week, so the levels settle long before the costs do.
    costs = np.zeros((7, len(stocks), len(prices)))
    for _ in range(60):
        level_costs = cost_of_levels(costs, DISCOUNT)
        levels = level_costs.argmin(axis=1, keepdims=True)
        costs = cost_of_filling(level_costs, levels)

    episode_costs = np.zeros_like(costs)
    for _ in range(EPISODE_DAYS):
        episode_costs = cost_of_filling(cost_of_levels(episode_costs, 1.0), levels)
    first_stock, first_price = uniform_chances(stocks, *FIRST_STOCK_KG), uniform_chances(prices, *FIRST_PRICE)
    expected_cost = first_stock @ episode_costs.mean(axis=0) @ first_price

    def controller(observations: np.ndarray) -> np.ndarray:
        stock, price, mean_demand = observations.T
        weekday = np.abs(mean_demand[:, None] - MEAN_DEMAND_KG).argmin(axis=1)
        level = np.choose(weekday, [np.interp(price, prices, stocks[each]) for each in levels[:, 0]])
        return np.clip(level - stock, 0, LARGEST_ORDER_KG)[:, None]

    return Solution(controller, -float(expected_cost))


TASK = Task(make, make_discrete, PALLETS_KG, base_stock, solve)
