"""Picks the collector for environments that are in this process."""

from tfrl.envs.making import TensorEnvs
from tfrl.envs.stepping import Envs
from tfrl.policy.policy import Policy
from tfrl.runners.gymnasium_collector import GymnasiumCollector
from tfrl.runners.tensor_collector import TensorCollector


def local_collector(
    policy: Policy, envs: Envs | TensorEnvs, seed: int | None, explore: bool = True
) -> GymnasiumCollector | TensorCollector:
    if isinstance(envs, TensorEnvs):
        return TensorCollector(policy, envs, seed, explore)
    return GymnasiumCollector(policy, envs, seed, explore)
