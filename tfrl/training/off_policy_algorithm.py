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
    """The base class of algorithms that keep past steps in a replay, and learn from random batches of them.

    A training step samples a fragment, adds it to `replay`, and makes the updates that its steps have earned, in one
    compiled call. A subclass needs only a `policy_class`. Its loss must give a `td_error` if replay is prioritised. The
    arguments are those of `Algorithm`.

    Replay lives in host memory, in each column's own dtype. Stacked frames are stored once, so 100,000 Atari steps take
    about 0.8 GB (peak memory, on synthetic frame stacks). A capacity that cannot fit is refused at the start.

    On a `tfrl.envs.TensorEnv`, replay lies in variables on the policy's device, and one compiled call samples, stores,
    draws and learns until the iteration ends, even with `rollout_fragment_length=1`. That holds for any policy, with
    n-step returns, masks and normalisers. It draws other rows than the ordinary loop would, and given the same rows it
    makes the same updates. Checkpoints pass between the two.

    - The ordinary loop runs with priorities, hindsight, a recurrent model, remote runners, a strategy,
      `compile="eager"`, images, a replay of over 512 MB, or a `trainer_class` of your own. So it does while a callback
      has `on_sample`, and for a last sample that is cut short.
    - A call takes only one sample if a callback has `on_episode_end`, or if you override `training_step`. Otherwise
      `stop()` and Ctrl-C wait for the iteration to end.
    - On a GPU, replay takes all its memory at the start, so set `replay_capacity` to no more than you need.

    Example:
        ```python
        class MyDQN(tfrl.OffPolicyAlgorithm):
            config_class = tfrl.DQNConfig
            policy_class = tfrl.DQNPolicy

        print(len(MyDQN("CartPole-v1").learn(2_000).replay))
        ```
    """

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
