"""`Lookahead`: the call that learns brings back what the next sample needs, so that acting makes no call at all."""

import tensorflow as tf

from tfrl.graph import packing, seeds
from tfrl.graph.light import Light, Split
from tfrl.nests import Columns

_MOST_JOINED = 4096  # Numbers. To copy a larger variable into one vector costs more than an output of its own.


class Lookahead:
    """Expects each exploring sample to be like the last. With or without it, a sample computes the same bits.

    If it has looked several times, the next sample may stand for as many: each part acts with its own variables.
    """

    def __init__(self, stream: tf.Variable) -> None:
        self._stream = stream
        self.trace_key: tuple[Light, int] | None = None  # The last sample's evaluator, and its number of steps.
        self._num_kept = 0
        self._kept: Columns = {}

    def expect(self, sample: tuple[Light, int] | None) -> None:
        if self.trace_key != sample:
            self.drop()
            self.trace_key = sample

    def stepper(self, light: Light, num_steps: int) -> Split:
        count = self._num_kept
        if not count or self.trace_key != (light, num_steps / count):
            self.drop()
            self.trace_key = light, num_steps
            return light.bound([light.read()], seeds.taken(self._stream, num_steps))
        kept, self._kept, self._num_kept = self._kept, {}, 0
        variables = packing.unpack(kept["variables"]).items()
        versions = [{name: values[index] for name, values in variables} for index in range(count)]
        return light.bound(versions, seeds.taken(self._stream, num_steps, kept["seeds"][count - 1]), num_steps // count)

    def look(self) -> Columns:
        """Reads the variables, and takes the seeds. A tensor function, whose arrays must then be given to `keep`."""
        if self.trace_key is None:
            return {}
        light, num_steps = self.trace_key
        variables = packing.pack(light.read(), 0, _MOST_JOINED)
        return {"variables": variables, "seeds": seeds.reserve(self._stream, num_steps)}

    def keep(self, found: Columns, count: int) -> None:
        """What so many calls of `look` gave, stacked."""
        self._kept, self._num_kept = found, count if found else 0

    def drop(self) -> None:
        """Gives the seeds back. It must come before any code that may change a variable, act or save."""
        if (count := self._num_kept) and self.trace_key is not None:
            self._kept, self._num_kept = {}, 0
            seeds.reserve(self._stream, -count * self.trace_key[1])
