"""`Limit`: how one of a policy's `constraints` fared, and by how much several were broken."""

import math
from collections.abc import Iterable
from typing import NamedTuple

from tfrl.metrics import readable


class Limit(NamedTuple):
    """A cost's mean for each step, beside the most that it may be."""

    name: str
    mean: float  # NaN if it was never seen.
    limit: float
    policy_id: str | None = None

    @property
    def excess(self) -> float:
        """From 0, if it is kept, to 1. It does not depend on the cost's unit."""
        if math.isnan(self.mean):
            return 1.0
        return 0.0 if self.mean <= self.limit else (self.mean - self.limit) / (abs(self.mean) + abs(self.limit))

    def __str__(self) -> str:
        owner = "" if self.policy_id is None else f" of {self.policy_id}"
        verdict = "ABOVE" if self.excess else "within"
        return f"{self.name!r}{owner} {readable(self.mean)}, {verdict} its limit of {readable(self.limit)}"


def violation(limits: Iterable[Limit]) -> float:
    """0 if all are kept. Of two policies that break some, the one with less is nearer to keeping them."""
    return sum(each.excess for each in limits)
