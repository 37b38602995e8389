"""`RandomPolicy`: an opponent to measure against."""

from collections.abc import Mapping

import tensorflow as tf
from gymnasium import spaces as gym_spaces

from tfrl import nests
from tfrl.models.actor_critic import ActionHead
from tfrl.models.rl_module import RLModule
from tfrl.nests import Columns, Nest
from tfrl.policy.template import build_tf_policy


class _Indifferent(RLModule):
    def __init__(self, action_space: gym_spaces.Space) -> None:
        super().__init__()
        self.head = ActionHead(action_space, 0.0)

    def forward_train(self, batch: Mapping[str, Nest]) -> Columns:
        return {"action_dist_inputs": self.head(tf.zeros([tf.shape(nests.flatten(batch["obs"])[0])[0], 1]))}


RandomPolicy = build_tf_policy(
    "RandomPolicy",
    # Its warm-up of uniform draws never ends.
    get_default_config=lambda: {"exploration_config": {"random_timesteps": 2**53}},
    make_model=lambda policy, obs_space, action_space, config: _Indifferent(action_space),
)
RandomPolicy.__doc__ = """A policy that takes each allowed action equally often, as an opponent to measure against.

Among several agents, it does so in evaluation too. Its arguments are those of `Policy`.

Example:
    ```python
    ppo = tfrl.PPO("classic/tictactoe-v3", policies=["main"])
    ppo.add_policy("random", policy_class=tfrl.RandomPolicy)
    played = ppo.evaluate(10, policy_mapping_fn={"player_1": "main", "player_2": "random"})
    ```
"""
