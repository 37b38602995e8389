"""`Clock`: counts steps, and moves schedules."""

import numpy as np
import tensorflow as tf

from tfrl import schedules
from tfrl.graph.variables import Variables, as_tf
from tfrl.schedules import Schedule


class Clock:
    """A policy's count of steps. An algorithm or `observe` advances it; failing those, each update does."""

    def __init__(self, variables: Variables) -> None:
        self.timestep, self._device = variables.add("timestep", np.int64(0), "shared"), variables.device
        self.is_owned = False  # By an algorithm or a runner.
        self.has_observed = False
        self._noted: int | None = 0
        self.schedules: list[tuple[tf.Variable, Schedule]] = []

    def now(self) -> int:
        """The count, outside any trace."""
        with self._device.scope():
            return int(self.timestep)

    def release(self) -> None:
        """Frees the clock from its algorithm, so that updates count as steps again."""
        self.is_owned, self._noted = False, None

    @property
    def counts_updates(self) -> bool:
        """Whether each update is a step, since nothing else counts any. A trace holds for one answer only."""
        return not (self.is_owned or self.has_observed)

    def note_time(self) -> None:
        """Remembers the count, so that `look_for_driver` can tell whether a user has changed it since."""
        self._noted = self.now() if self.counts_updates else None

    def look_for_driver(self) -> None:
        """Stops counting updates if a user's loop has assigned to `timestep`, and so counts the steps itself."""
        if self.counts_updates and self._noted not in (None, self.now()):
            self.has_observed = True
        self._noted = None  # A call that raises may have counted some of its updates.

    def follow(self, variable: object, schedule: Schedule) -> None:
        """Makes a variable follow a parsed schedule. A constant is set once, and may then be assigned."""
        follower = as_tf(variable)
        with self._device.scope():
            follower.assign(tf.cast(schedules.value_at(schedule, self.timestep), follower.dtype))
        if not isinstance(schedule, float):
            self.schedules.append((follower, schedule))

    def finish(self, variable: tf.Variable) -> None:
        """Gives a variable the last value of its schedule, for good."""
        for follower, schedule in self.schedules:
            if follower is variable:
                with self._device.scope():
                    variable.assign(tf.cast(schedules.value_at(schedule, tf.constant(2**62, tf.int64)), variable.dtype))
        self.schedules = [pair for pair in self.schedules if pair[0] is not variable]

    def advance(self, steps: tf.Tensor | int) -> None:
        """Counts steps, and moves every schedule on. A tensor function."""
        with self._device.scope():
            timestep = self.timestep.assign_add(tf.cast(steps, tf.int64))
            for variable, schedule in self.schedules:
                variable.assign(tf.cast(schedules.value_at(schedule, timestep), variable.dtype))
