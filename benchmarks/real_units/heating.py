"""An electric heater keeps a room comfortable, while the weather and the price of power wander.

The observation is the indoor and the outdoor temperature in kelvin, and the price in euros per kWh. The action is the
heater's power in watts. The reward is minus the cost of half an hour, which is a few hundredths of a euro. Only the
time limit ends an episode. The room stores heat, so it pays to heat ahead while power is cheap.
"""

import functools
from collections.abc import Callable

import gymnasium as gym
import numpy as np
from scipy import interpolate

from real_units.grids import DISCOUNT, Wandering, normal_chances, uniform_chances
from real_units.task import Choices, Solution, Task, bounded

EPISODE_STEPS = 96
KWH_PER_WATT = 0.5 / 1000  # A step lasts half an hour.
FULL_POWER_W = 1000.0
SETTINGS_W = np.linspace(0, FULL_POWER_W, 11)
LOSS_W_PER_K = 25.0  # The walls lose this much for each kelvin between indoors and outdoors.
KELVIN_PER_WATT = 0.004  # One watt warms the room by this much in a step.
DRAUGHT_K = 0.25  # Doors, people and sun move the temperature by this standard deviation in a step.
COMFORT_K = 294.0
DISCOMFORT_COST = 0.002  # This many euros are paid in a step for each squared kelvin away from comfort.
OUTDOOR = Wandering(mean=279.0, memory=0.97, noise=0.8, low=271.0, high=287.0)
PRICE = Wandering(mean=0.2, memory=0.7, noise=0.06, low=0.02, high=0.38)
INDOOR_K = (OUTDOOR.low, OUTDOOR.high + FULL_POWER_W / LOSS_W_PER_K)  # The heater cannot hold the room beyond these.
FIRST_INDOOR_K = (290.0, 296.0)
FIRST_OUTDOOR_K = (274.0, 284.0)
FIRST_PRICE = (0.1, 0.3)


def _unheated(indoor: float | np.ndarray, outdoor: float | np.ndarray) -> float | np.ndarray:
    """Returns the temperature that a step with the heater off leads to, before the draught."""
    return indoor - KELVIN_PER_WATT * LOSS_W_PER_K * (indoor - outdoor)


class Heating(gym.Env):
    """The room, half an hour at a time. Discomfort is counted at the temperature that a step ends with."""

    def __init__(self) -> None:
        self.observation_space = gym.spaces.Box(
            np.float32([INDOOR_K[0], OUTDOOR.low, PRICE.low]), np.float32([INDOOR_K[1], OUTDOOR.high, PRICE.high])
        )
        self.action_space = gym.spaces.Box(0.0, FULL_POWER_W, (1,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict[str, object] | None = None) -> tuple[np.ndarray, dict]:
        """Starts near comfort. `seed` restarts the random draws, and `options` is not used."""
        super().reset(seed=seed)
        self._indoor = self.np_random.uniform(*FIRST_INDOOR_K)
        self._outdoor = self.np_random.uniform(*FIRST_OUTDOOR_K)
        self._price = self.np_random.uniform(*FIRST_PRICE)
        return self._observe(), {}

    def step(self, action: np.ndarray) -> tuple[np.ndarray, float, bool, bool, dict[str, float]]:
        """Heats with `action` watts. The info holds the bill and the discomfort, both in euros."""
        power = bounded(action, 0.0, FULL_POWER_W)
        bill = power * KWH_PER_WATT * self._price

        heated = _unheated(self._indoor, self._outdoor) + KELVIN_PER_WATT * power
        self._indoor = bounded(self.np_random.normal(heated, DRAUGHT_K), *INDOOR_K)
        discomfort = DISCOMFORT_COST * (self._indoor - COMFORT_K) ** 2

        self._outdoor = OUTDOOR.after(self._outdoor, self.np_random)
        self._price = PRICE.after(self._price, self.np_random)
        return self._observe(), -(bill + discomfort), False, False, {"bill": bill, "discomfort": discomfort}

    def _observe(self) -> np.ndarray:
        return np.array([self._indoor, self._outdoor, self._price], np.float32)


def make() -> gym.Env:
    """Returns the room whose heater takes any power up to 1,000 W."""
    return gym.wrappers.TimeLimit(Heating(), EPISODE_STEPS)


def make_discrete() -> gym.Env:
    """Returns the room whose heater has 11 settings, 100 W apart."""
    return Choices(make(), SETTINGS_W)


def _power_to_reach(target: float | np.ndarray, observations: np.ndarray) -> np.ndarray:
    """Returns the power [B, 1] that gets as near to the temperature `target` as one step can."""
    indoor, outdoor, _ = observations.T
    return np.clip((target - _unheated(indoor, outdoor)) / KELVIN_PER_WATT, 0, FULL_POWER_W)[:, None]


def thermostat(observations: np.ndarray) -> np.ndarray:
    """Returns the power [B, 1] that brings the rooms in `observations` to comfort, at any price."""
    return _power_to_reach(COMFORT_K, observations)


@functools.cache
def solve() -> Solution:
    """Returns the optimum, which heats up to a temperature that depends on the weather and the price."""
    spacing = 0.2
    indoors = np.arange(INDOOR_K[0], INDOOR_K[1] + spacing / 2, spacing)
    outdoors = np.linspace(OUTDOOR.low, OUTDOOR.high, 33)
    prices = np.linspace(PRICE.low, PRICE.high, 19)
    draught_chances = normal_chances(indoors, indoors, DRAUGHT_K)
    outdoor_chances, price_chances = OUTDOOR.chances(outdoors), PRICE.chances(prices)

    # The tables below are [indoor, outdoor, price], or broadcast to that.
    indoor = indoors[:, None, None]
    discomfort = DISCOMFORT_COST * (indoor - COMFORT_K) ** 2
    euros_per_kelvin = prices * KWH_PER_WATT / KELVIN_PER_WATT
    coldest = _unheated(indoor, outdoors[:, None])
    warmest = coldest + KELVIN_PER_WATT * FULL_POWER_W

    def cost_of_targets(costs: np.ndarray, discount: float) -> np.ndarray:
        """Returns the cost from now on of heating to each temperature, as if all its heat were bought now."""
        later = discomfort + discount * (outdoor_chances @ costs @ price_chances.T)
        return euros_per_kelvin * indoor + np.tensordot(draught_chances, later, axes=1)

    def heating_to(targets: np.ndarray) -> Callable[[np.ndarray], np.ndarray]:
        """Returns the map from the costs of targets to the costs of states, when the heater aims for `targets`."""
        position = (np.clip(targets, coldest, warmest) - indoors[0]) / spacing
        below = np.minimum(position.astype(int), len(indoors) - 2)
        share = position - below
        return lambda target_costs: (
            (1 - share) * np.take_along_axis(target_costs, below, axis=0)
            + share * np.take_along_axis(target_costs, below + 1, axis=0)
            - euros_per_kelvin * coldest
        )

    # The cost is convex in the target, so the best power goes towards the cheapest target. The room loses a tenth of
    # its spare heat in a step, so the targets settle long before the costs do.
    costs = np.zeros((len(indoors), len(outdoors), len(prices)))
    for _ in range(30):
        target_costs = cost_of_targets(costs, DISCOUNT)
        targets = indoors[target_costs.argmin(axis=0)]
        heat = heating_to(targets)
        costs = heat(target_costs)

    episode_costs = np.zeros_like(costs)
    for _ in range(EPISODE_STEPS):
        episode_costs = heat(cost_of_targets(episode_costs, 1.0))
    by_indoor = episode_costs @ uniform_chances(prices, *FIRST_PRICE) @ uniform_chances(outdoors, *FIRST_OUTDOOR_K)
    expected_cost = by_indoor @ uniform_chances(indoors, *FIRST_INDOOR_K)

    # An observation at a bound may lie just outside the grid, because it was rounded to float32.
    target_at = interpolate.RegularGridInterpolator((outdoors, prices), targets, bounds_error=False, fill_value=None)

    def controller(observations: np.ndarray) -> np.ndarray:
        return _power_to_reach(target_at(observations[:, 1:]), observations)

    return Solution(controller, -float(expected_cost))


TASK = Task(make, make_discrete, SETTINGS_W, thermostat, solve)
