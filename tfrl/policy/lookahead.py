"""`Lookahead`: the call that learns brings back what the next sample needs, so that acting makes no call at all."""

import tensorflow as tf

from tfrl.graph import packing, seeds
from tfrl.graph.light import Light, Split
from tfrl.nests import Columns

_MOST_JOINED = 4096  # Numbers. To copy a larger variable into one vector costs more than an output of its own.


class Lookahead:
    """Expects each exploring sample to be like the last. With or without it, a sample computes the same bits."""

    def __init__(self, stream: tf.Variable) -> None:
        self._stream = stream
        self.trace_key: tuple[Light, int] | None = None  # The last sample's evaluator, and its number of steps.
        self._kept: Columns | None = None

    def expect(self, sample: tuple[Light, int] | None) -> None:
        if self.trace_key != sample:
            self.drop()
            self.trace_key = sample

    def stepper(self, light: Light, num_steps: int) -> Split:
        self.expect((light, num_steps))
        kept, self._kept = self._kept, None
        if kept is None:
            return light.bound(light.read(), seeds.taken(self._stream, num_steps))
        return light.bound(packing.unpack(kept["variables"]), seeds.taken(self._stream, num_steps, kept["seeds"]))

    def look(self) -> Columns:
        """Reads the variables, and takes the seeds. A tensor function, whose arrays must then be given to `keep`."""
        if self.trace_key is None:
            return {}
        light, num_steps = self.trace_key
        variables = packing.pack(light.read(), 0, _MOST_JOINED)
        return {"variables": variables, "seeds": seeds.reserve(self._stream, num_steps)}

    def keep(self, found: Columns) -> None:
        self._kept = found or None

    def drop(self) -> None:
        """Gives the seeds back. It must come before any code that may change a variable, act or save."""
        if self._kept is not None and self.trace_key is not None:
            self._kept = None
            seeds.reserve(self._stream, -self.trace_key[1])
