"""Ape-X (Horgan et al. 2018, arXiv:1803.00933): DQN and DDPG with many runners and sharded replay, on Ray."""

from typing import Any

import tfrl


class ApexDQNConfig(tfrl.ApexConfig, tfrl.DQNConfig, soft_defaults=True):
    """The fields of DQN and of the asynchronous loop."""

    defaults_with = {"hindsight": {"n_step": 3}, "unmarked_loss": {"n_step": 3}}  # Whatever DQN's own are.

    exploration_config: dict[str, Any] = {"type": "PerWorkerEpsilonGreedy"}


class ApexDDPGConfig(tfrl.ApexConfig, tfrl.DDPGConfig, soft_defaults=True):
    """The fields of DDPG and of the asynchronous loop."""

    training_intensity: float | None = 64.0
    exploration_config: dict[str, Any] = {"type": "PerWorkerOrnsteinUhlenbeckNoise", "random_timesteps": 1000}


class ApexDQN(tfrl.ApexAlgorithm):
    """Distributed Q-learning, for the actions that DQN takes."""

    config_class = ApexDQNConfig
    policy_class = tfrl.DQNPolicy
    config: ApexDQNConfig


class ApexDDPG(tfrl.ApexAlgorithm):
    """Distributed DDPG, for bounded `Box` actions."""

    config_class = ApexDDPGConfig
    policy_class = tfrl.DDPGPolicy
    config: ApexDDPGConfig
