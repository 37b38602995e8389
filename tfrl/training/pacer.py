"""`Pacer`: owes updates for steps."""

from collections.abc import Iterator, Sequence
from fractions import Fraction

from tfrl.storage.state import Json


class Pacer:
    """Each step after the first `free_steps` earns `rate` updates. A fraction of one is carried over, exactly."""

    def __init__(self, rate: Fraction, free_steps: int) -> None:
        self._rate, self._free_steps = rate, free_steps
        self.owed = Fraction(0)

    def earn(self, before: int, now: int) -> None:
        """Counts the steps between two readings of a counter."""
        self.owed += self._rate * max(now - max(before, self._free_steps), 0)

    def pay(self, updates: int) -> None:
        self.owed = max(self.owed - updates, Fraction(0))

    def runs(self, lengths: Sequence[int]) -> Iterator[int]:
        """Pays what is owed in runs of these lengths, longest first, and yields each."""
        for length in sorted(lengths, reverse=True):
            while self.owed >= length:
                self.owed -= length
                yield length

    def get_state(self) -> Json:
        return {"updates_owed": self.owed.as_integer_ratio()}

    def set_state(self, state: Json) -> None:
        self.owed = Fraction(*state["updates_owed"])
