"""Drawing slots in proportion to their priorities."""

import numpy as np

# A NumPy call costs more than the arithmetic on a few hundred numbers, so the tree is wide and shallow:
# a million slots need two levels under a flat top.
_FANOUT = 16
_MAX_TOP = 4096
_MAX_STALE = 4096


class SumTree:
    """Draws slot i in proportion to `priority[i] ** alpha`, and knows the smallest priority.

    The sum tree of Schaul et al. (2016), "Prioritized Experience Replay", appendix B.2.1. A node is always
    recomputed from its children, never adjusted by a difference, so no error builds up and the whole tree
    is a function of `priorities`.
    """

    BYTES_PER_SLOT = 26  # Three float64 at the leaves, and a fifteenth more above them.

    def __init__(self, capacity: int, alpha: float) -> None:
        self._alpha = alpha
        # Within these bounds no power underflows to zero and no sum overflows.
        self._ceiling = 1e100 ** (1 / max(alpha, 1.0))
        self._floor = 1 / self._ceiling
        depth, top = 0, capacity
        while top > _MAX_TOP:
            depth, top = depth + 1, -(-top // _FANOUT)
        widths = [top * _FANOUT**level for level in range(depth, -1, -1)]  # Leaves first.
        self._sums = [np.zeros(width) for width in widths]
        self._minima = [np.full(width, np.inf) for width in widths]
        # [parents, fanout]: running sums over each parent's children.
        self._running = [np.zeros((width, _FANOUT)) for width in widths[1:]]
        self._top = np.zeros(top)
        self._stale: list[np.ndarray] = []
        self._num_stale = 0
        self._has_gaps = False

    @property
    def priorities(self) -> np.ndarray:
        """Each slot's priority, to be read only; infinity where none was set."""
        return self._minima[0]

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in (*self._sums, *self._minima, *self._running, self._top))

    def set(self, slots: np.ndarray, priorities: np.ndarray | float) -> None:
        """Gives `slots` [B] finite priorities. The caller must not change `slots` afterwards."""
        self._minima[0][slots] = np.minimum(np.maximum(priorities, self._floor), self._ceiling)
        self._note(slots)

    def clear(self, slots: np.ndarray) -> None:
        """Makes `slots` as they were before any `set`: they are never drawn."""
        self._minima[0][slots], self._has_gaps = np.inf, True
        self._note(slots)

    def _note(self, slots: np.ndarray) -> None:
        # Ancestors wait until they are read, so that several adds and an update share one pass.
        self._stale.append(slots)
        self._num_stale += len(slots)
        if self._num_stale > _MAX_STALE:
            self._refresh()

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Draws `count` slots independently. At least one slot must have been set."""
        self._refresh()
        # Each level has its own u in [0, 1), instead of a remainder that rounding could push past the last
        # child. As u * total < total, some running sum exceeds it, and the first to do so is not empty.
        uniforms = rng.random((len(self._sums), count))
        nodes = self._top.searchsorted(uniforms[0] * self._top[-1], side="right")
        for level, uniform in zip(reversed(self._running), uniforms[1:], strict=True):
            running = level.take(nodes, axis=0)  # [count, fanout]
            nodes = nodes * _FANOUT + (running > (uniform * running[:, -1])[:, None]).argmax(axis=1)
        return nodes

    def weights(self, slots: np.ndarray, beta: float) -> np.ndarray:
        """Importance weights `(N P(i)) ** -beta`, divided by that of the least likely slot."""
        self._refresh()
        ratios = self._minima[-1].min() / self.priorities.take(slots)
        return (ratios ** (self._alpha * beta)).astype(np.float32)

    def probabilities(self, slots: np.ndarray) -> np.ndarray:
        """The chance that one draw gives each of `slots`."""
        self._refresh()
        return self._sums[0][slots] / self._top[-1]

    def _refresh(self) -> None:
        if not self._stale:
            return
        nodes = np.concatenate(self._stale)
        self._stale, self._num_stale = [], 0
        powers = self.priorities.take(nodes) ** self._alpha
        self._sums[0][nodes] = np.where(powers < np.inf, powers, 0.0) if self._has_gaps else powers
        for level, stored in enumerate(self._running):
            # Repeated parents are cheaper to recompute than to find, until they outnumber the level.
            nodes = nodes // _FANOUT if len(nodes) < len(stored) else np.arange(len(stored))
            running = self._sums[level].reshape(-1, _FANOUT).take(nodes, axis=0).cumsum(axis=1)
            stored[nodes] = running
            self._sums[level + 1][nodes] = running[:, -1]
            minima = self._minima[level].reshape(-1, _FANOUT).take(nodes, axis=0)
            # NumPy reduces a short last axis several times slower than a first one.
            self._minima[level + 1][nodes] = np.ascontiguousarray(minima.T).min(axis=0)
        self._sums[-1].cumsum(out=self._top)
