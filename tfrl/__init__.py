"""Reinforcement learning and contextual bandits, native to TensorFlow 2 and Keras 3.

Names load on first use, so importing tfrl does not load TensorFlow.
"""

from tfrl._lazy import lazy_names
from tfrl.envs.registration import register as _register_envs

__version__ = "0.1.0"

_BY_MODULE = {
    ".algorithms.apex": ("ApexDDPG", "ApexDDPGConfig", "ApexDQN", "ApexDQNConfig"),
    ".algorithms.bandits": ("BanditTFPolicy", "LinTS", "LinTSConfig", "LinUCB", "LinUCBConfig"),
    ".algorithms.ddpg": ("DDPG", "DDPGConfig", "DDPGPolicy", "TD3", "TD3Config", "TD3Policy"),
    ".algorithms.dqn": ("DQN", "DQNConfig", "DQNPolicy"),
    ".algorithms.ppo": ("PPO", "PPOConfig", "PPOPolicy"),
    ".algorithms.sac": ("SAC", "SACConfig", "SACPolicy"),
    ".algorithms.vpg": ("VPG", "VPGConfig", "VPGPolicy"),
    ".config": ("Config", "option"),
    ".data.returns": ("masked_mean", "returns_to_go"),
    ".data.sample_batch": ("SampleBatch",),
    ".errors": (
        "CheckpointError",
        "ConfigError",
        "DataError",
        "MissingExtraError",
        "NonFiniteError",
        "TfrlError",
        "UnsupportedSpaceError",
    ),
    ".loading": ("load", "load_policy"),
    ".models.distributions": ("ActionDistribution",),
    ".models.rl_module": ("RLModule",),
    ".policy.mixins": ("AdaptiveKL", "ScheduledValues", "TargetNetwork"),
    ".policy.objectives": ("Loss", "Objective"),
    ".policy.policy": ("Policy",),
    ".policy.template": ("build_tf_policy",),
    ".schedules": ("Schedule",),
    ".training.algorithm": ("Algorithm",),
    **{f".{name}": (name,) for name in ("callbacks", "envs", "exploration", "models", "ope")},
}
_ALGORITHMS = ("VPG", "PPO", "DQN", "DDPG", "TD3", "SAC", "ApexDQN", "ApexDDPG", "LinUCB", "LinTS")

__all__, __getattr__, __dir__ = lazy_names(__name__, _BY_MODULE)

_register_envs()
