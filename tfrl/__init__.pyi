# The public names. Type checkers read this file, and `__init__.py` loads each name from it on first use.
from . import (
    callbacks as callbacks,
    envs as envs,
    exploration as exploration,
    losses as losses,
    models as models,
    ope as ope,
)
from .algorithms.apex import (
    ApexDDPG as ApexDDPG,
    ApexDDPGConfig as ApexDDPGConfig,
    ApexDQN as ApexDQN,
    ApexDQNConfig as ApexDQNConfig,
)
from .algorithms.appo import APPO as APPO, APPOConfig as APPOConfig, APPOPolicy as APPOPolicy
from .algorithms.bc import BC as BC, BCConfig as BCConfig, BCPolicy as BCPolicy
from .algorithms.cql import CQL as CQL, CQLConfig as CQLConfig, CQLPolicy as CQLPolicy
from .algorithms.ddpg import (
    DDPG as DDPG,
    TD3 as TD3,
    DDPGConfig as DDPGConfig,
    DDPGPolicy as DDPGPolicy,
    TD3Config as TD3Config,
    TD3Policy as TD3Policy,
)
from .algorithms.dqn import DQN as DQN, DQNConfig as DQNConfig, DQNPolicy as DQNPolicy
from .algorithms.flashsac import (
    FlashSAC as FlashSAC,
    FlashSACConfig as FlashSACConfig,
    FlashSACPolicy as FlashSACPolicy,
)
from .algorithms.iql import IQL as IQL, IQLConfig as IQLConfig, IQLPolicy as IQLPolicy
from .algorithms.ppo import PPO as PPO, PPOConfig as PPOConfig, PPOPolicy as PPOPolicy
from .algorithms.sac import SAC as SAC, SACConfig as SACConfig, SACPolicy as SACPolicy
from .algorithms.td3bc import TD3BC as TD3BC, TD3BCConfig as TD3BCConfig, TD3BCPolicy as TD3BCPolicy
from .algorithms.vpg import VPG as VPG, VPGConfig as VPGConfig, VPGPolicy as VPGPolicy
from .bandits.algorithms import (
    BanditTFPolicy as BanditTFPolicy,
    LinTS as LinTS,
    LinTSConfig as LinTSConfig,
    LinUCB as LinUCB,
    LinUCBConfig as LinUCBConfig,
)
from .config import Config as Config, option as option
from .data.returns import masked_mean as masked_mean, returns_to_go as returns_to_go
from .data.sample_batch import SampleBatch as SampleBatch
from .datasets.dataset import Dataset as Dataset
from .errors import (
    CheckpointError as CheckpointError,
    ConfigError as ConfigError,
    DataError as DataError,
    MissingExtraError as MissingExtraError,
    NonFiniteError as NonFiniteError,
    TfrlError as TfrlError,
    UnsupportedSpaceError as UnsupportedSpaceError,
)
from .live.live import Live as Live
from .loading import load as load, load_policy as load_policy
from .marker import normalized as normalized
from .models.distributions import ActionDistribution as ActionDistribution
from .models.rl_module import RLModule as RLModule
from .policy.descent import Loss as Loss, Objective as Objective
from .policy.mixins import (
    AdaptiveKL as AdaptiveKL,
    ScheduledValues as ScheduledValues,
    Scores as Scores,
    TargetNetwork as TargetNetwork,
)
from .policy.policy import Policy as Policy
from .policy.random_policy import RandomPolicy as RandomPolicy
from .policy.template import build_tf_policy as build_tf_policy
from .replay import Adder as Adder, Replay as Replay
from .replay.buffer import ReplayBuffer as ReplayBuffer
from .runners.collector import Collector as Collector, Rollout as Rollout
from .schedules import Schedule as Schedule
from .training.algorithm import Algorithm as Algorithm
from .training.apex import ApexAlgorithm as ApexAlgorithm, ApexConfig as ApexConfig
from .training.off_policy import OffPolicyTrainer as OffPolicyTrainer
from .training.off_policy_algorithm import OffPolicyAlgorithm as OffPolicyAlgorithm
from .training.off_policy_config import OffPolicyConfig as OffPolicyConfig
from .training.offline import OfflineAlgorithm as OfflineAlgorithm, OfflineConfig as OfflineConfig
from .training.trainer import Trainer as Trainer

__all__: list[str]
__version__: str
