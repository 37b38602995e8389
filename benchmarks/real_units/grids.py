"""Random quantities, both as an environment draws them and as a solver holds them on an evenly spaced grid."""

from dataclasses import dataclass

import numpy as np
from scipy import special

# The tasks that never end show no clock, so their optimum is the best rule that ignores it, under this discount.
DISCOUNT = 0.99


def normal_chances(grid: np.ndarray, means: np.ndarray, deviation: float) -> np.ndarray:
    """Returns the chance [M, G] that each point of `grid` [G] is the nearest to a normal draw.

    Args:
        grid: The points. The first and the last take the tails.
        means: The mean of each of M draws.
        deviation: The standard deviation of the draws.
    """
    below = special.ndtr(((grid[:-1] + grid[1:]) / 2 - means[:, None]) / deviation)
    return np.diff(below, prepend=0.0, append=1.0)


def uniform_chances(grid: np.ndarray, low: float, high: float) -> np.ndarray:
    """Returns the chance [G] that each point of `grid` is the nearest to an even draw between `low` and `high`."""
    below = np.clip(((grid[:-1] + grid[1:]) / 2 - low) / (high - low), 0, 1)
    return np.diff(below, prepend=0.0, append=1.0)


@dataclass(frozen=True)
class Wandering:
    """A quantity that takes normal steps and is pulled back to its mean, such as a price.

    Args:
        mean: The value that it is pulled to.
        memory: The share of its distance from the mean that is left after a step.
        noise: The standard deviation of a step.
        low: The least value that it takes.
        high: The greatest value that it takes.
    """

    mean: float
    memory: float
    noise: float
    low: float
    high: float

    def after(self, value: float, rng: np.random.Generator) -> float:
        """Returns the value that follows `value`, with one draw from `rng`."""
        return min(max(rng.normal(self.mean + self.memory * (value - self.mean), self.noise), self.low), self.high)

    def chances(self, grid: np.ndarray) -> np.ndarray:
        """Returns the chance [from, to] of each move between the points of `grid`."""
        return normal_chances(grid, self.mean + self.memory * (grid - self.mean), self.noise)
