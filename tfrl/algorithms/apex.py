"""Ape-X (Horgan et al. 2018, arXiv:1803.00933): DQN and DDPG with many runners and sharded replay, on Ray."""

from typing import Any

from tfrl.algorithms.ddpg import DDPGConfig, DDPGPolicy
from tfrl.algorithms.dqn import DQNConfig, DQNPolicy
from tfrl.training.asynchronous import ApexAlgorithm, ApexConfig


class ApexDQNConfig(ApexConfig, DQNConfig):
    """The fields of DQN and of the asynchronous loop."""

    exploration_config: dict[str, Any] = {"type": "PerWorkerEpsilonGreedy"}


class ApexDDPGConfig(ApexConfig, DDPGConfig):
    """The fields of DDPG and of the asynchronous loop."""

    training_intensity: float | None = 64.0
    exploration_config: dict[str, Any] = {"type": "PerWorkerOrnsteinUhlenbeckNoise", "random_timesteps": 1000}


class ApexDQN(ApexAlgorithm):
    """Distributed Q-learning, for `Discrete` actions."""

    config_class = ApexDQNConfig
    policy_class = DQNPolicy


class ApexDDPG(ApexAlgorithm):
    """Distributed DDPG, for bounded `Box` actions."""

    config_class = ApexDDPGConfig
    policy_class = DDPGPolicy
