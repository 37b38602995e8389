"""`PolicyView`: lets a `training_step` that was written for one policy serve each of several."""

import copy
import inspect

from tfrl.nests import Nest
from tfrl.replay.buffer import ReplayBuffer
from tfrl.training.trainer import Trainer

_OF_THE_WHOLE_RUN = "save", "get_state", "set_state"  # They need its metrics and config, not one policy's.


class PolicyView:
    """Stands in for an algorithm as the `self` of its methods, with one trainer's policy, config, metrics and group.

    The attributes that the algorithm has from its `__init__` are shared. Those that are made through a view are that
    view's own. The first view keeps its own on the algorithm, where the rest of a program finds them.

    Args:
        algorithm: The algorithm.
        trainer: One of its trainers.
        first: The view of its first trainer, unless this is that one.
    """

    trainer: Trainer
    _algorithm: object
    _is_first: bool
    # All the views of an algorithm have the same two:
    _firsts_own: set[str]  # The attributes that the first view has made.
    _blank_buffers: dict[str, ReplayBuffer]  # As the algorithm's `__init__` left them.

    def __init__(self, algorithm: object, trainer: Trainer, first: "PolicyView | None") -> None:
        common = {name: vars(first)[name] for name in ("_firsts_own", "_blank_buffers") if first is not None}
        vars(self).update(
            {"_firsts_own": set(), "_blank_buffers": {}} | common, _algorithm=algorithm, _is_first=not first
        )
        own = {name: getattr(trainer, name) for name in ("policy", "config", "metrics", "env_runner_group")}
        vars(self).update(own, trainer=trainer)

    @property  # type: ignore[misc]
    def __class__(self) -> type:  # For `super()` and `isinstance`.
        return type(self._algorithm)

    @property
    def env_steps(self) -> int:
        return self.trainer.env_steps

    def __getattr__(self, name: str) -> Nest:
        if name in _OF_THE_WHOLE_RUN:
            return getattr(self._algorithm, name)
        if self._is_on_algorithm(name):
            return vars(self._algorithm)[name]
        found = inspect.getattr_static(type(self._algorithm), name)
        return found.__get__(self, type(self._algorithm)) if hasattr(found, "__get__") else found

    def __setattr__(self, name: str, value: object) -> None:
        # A `history` that is set is an ordinary attribute of the user's.
        if isinstance(found := getattr(type(self._algorithm), name, None), property) and name != "history":
            found.__set__(self, value)
        elif name in vars(self) or not (self._is_first or self._is_on_algorithm(name)):
            vars(self)[name] = value
        else:
            self._firsts_own.update({name} - vars(self._algorithm).keys())
            setattr(self._algorithm, name, value)

    def _is_on_algorithm(self, name: str) -> bool:
        return name in vars(self._algorithm) and (self._is_first or name not in self._firsts_own)

    def own_attributes(self) -> dict[str, object]:
        """Those that it holds, which include a replay buffer for each that the algorithm made in its `__init__`."""
        for name, each in vars(self._algorithm).items():
            if isinstance(each, ReplayBuffer) and name not in {*self._firsts_own, *self._blank_buffers}:
                self._blank_buffers[name] = copy.deepcopy(each)
        for name in () if self._is_first else self._blank_buffers.keys() - vars(self).keys():
            vars(self)[name] = copy.deepcopy(self._blank_buffers[name])
        return vars(self._algorithm if self._is_first else self)
