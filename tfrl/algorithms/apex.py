"""Ape-X (Horgan et al. 2018, arXiv:1803.00933): DQN and DDPG with many runners and sharded replay, on Ray."""

from typing import Any

import tfrl


class ApexDQNConfig(tfrl.ApexConfig, tfrl.DQNConfig, soft_defaults=True):
    """The settings of `ApexDQN`: those of DQN, and of the asynchronous loop."""

    defaults_with = {"hindsight": {"n_step": 3}, "unmarked_loss": {"n_step": 3}}  # Whatever DQN's own are.

    exploration_config: dict[str, Any] = {"type": "PerWorkerEpsilonGreedy"}


class ApexDDPGConfig(tfrl.ApexConfig, tfrl.DDPGConfig, soft_defaults=True):
    """The settings of `ApexDDPG`: those of DDPG, and of the asynchronous loop."""

    training_intensity: float | None = 64.0
    exploration_config: dict[str, Any] = {"type": "PerWorkerOrnsteinUhlenbeckNoise", "random_timesteps": 1000}


class ApexDQN(tfrl.ApexAlgorithm):
    """DQN with many runners and sharded replay on Ray, for discrete actions (Horgan et al. 2018, arXiv:1803.00933).

    Use it where the environment is slow and there are many cores. Each runner explores with an epsilon of its own.

    Args:
        env: A Gymnasium id, a callable that makes an environment, or a tensor environment. Each runner makes its own.
        config: An `ApexDQNConfig`, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        with tfrl.ApexDQN("CartPole-v1", num_env_runners=2) as apex:
            apex.learn(5_000)
        ```
    """

    config_class = ApexDQNConfig
    policy_class = tfrl.DQNPolicy
    config: ApexDQNConfig


class ApexDDPG(tfrl.ApexAlgorithm):
    """DDPG with many runners and sharded replay on Ray, for bounded `Box` actions (Horgan et al. 2018).

    Use it where the environment is slow and there are many cores. Each runner explores with noise of its own size.

    Args:
        env: A Gymnasium id, a callable that makes an environment, or a tensor environment. Each runner makes its own.
        config: An `ApexDDPGConfig`, or a dict of its settings.
        **fields: Settings, which overrule those of `config`.

    Example:
        ```python
        with tfrl.ApexDDPG("Pendulum-v1", num_env_runners=2) as apex:
            apex.learn(5_000)
        ```
    """

    config_class = ApexDDPGConfig
    policy_class = tfrl.DDPGPolicy
    config: ApexDDPGConfig
