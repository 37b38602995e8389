"""`OffPolicyAlgorithm`: the base of the algorithms that learn from a replay in their own process."""

import copy
from typing import ClassVar, cast

from tfrl.config import Config
from tfrl.replay import Replay
from tfrl.replay.buffer import ReplayBuffer
from tfrl.training.algorithm import Algorithm
from tfrl.training.compiled_loop import CompiledTrainer
from tfrl.training.off_policy import OffPolicyTrainer
from tfrl.training.off_policy_config import OffPolicyConfig
from tfrl.training.trainer import Trainer


class OffPolicyAlgorithm(Algorithm):
    """Learns from `self.replay`. Its policy's loss must give a `td_error` if replay is prioritised."""

    config_class: ClassVar[type[Config]] = OffPolicyConfig
    trainer_class: ClassVar[type[Trainer]] = CompiledTrainer
    config: OffPolicyConfig

    @property
    def replay(self) -> ReplayBuffer:
        """The trainer's replay. To set it gives each trainer a copy of its own, and the first one the object."""
        return cast(ReplayBuffer, cast(OffPolicyTrainer, self.trainer).replay)

    @replay.setter
    def replay(self, replay: Replay) -> None:
        for index, trainer in enumerate([self.trainer] if hasattr(self, "trainer") else self.trainers.values()):
            cast(OffPolicyTrainer, trainer).replay = copy.deepcopy(replay) if index else replay
