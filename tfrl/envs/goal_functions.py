"""Finds an environment's `compute_reward` and `compute_terminated`, which hindsight calls in this process."""

import contextlib

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfrl.config import Config
from tfrl.envs.making import TensorEnvs, make_envs
from tfrl.envs.stepping import Envs, SyncEnvs, find_member
from tfrl.envs.subprocesses import SubprocessEnvs
from tfrl.envs.vector_env import VectorEnvAdapter
from tfrl.errors import ConfigError
from tfrl.nests import Nest
from tfrl.replay.goals import GoalFunction, Goals


def goals_of(envs: Envs | TensorEnvs | None, config: Config, resources: contextlib.ExitStack) -> Goals:
    """The goal functions of the first environment.

    Args:
        envs: The run's environments. If they are None or in other processes, one more is made here.
        config: Names the environment, and gives `clip_rewards`.
        resources: Closes an environment that is made here.
    """
    env = _local_env(envs, config, resources)
    if not callable(compute_reward := find_member(env, "compute_reward")):
        raise ConfigError(
            f"hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), and {env} has none."
        )
    compute_terminated = find_member(env, "compute_terminated")
    compute_terminated = _restoring_attributes(compute_terminated, env) if callable(compute_terminated) else None
    return Goals(_restoring_attributes(compute_reward, env), compute_terminated, config.clip_rewards)


def _restoring_attributes(function: GoalFunction, env: object) -> GoalFunction:
    """Wraps `function` so that it leaves the attributes of `env` as they were.

    The mazes of Gymnasium-Robotics, for example, pick their next goal when they are told that one was reached.
    """
    attributes = getattr(getattr(env, "unwrapped", env), "__dict__", {})

    def call(achieved: Nest, desired: Nest, info: Nest) -> Nest:
        before = dict(attributes)
        try:
            return function(achieved, desired, info)
        finally:
            attributes.update(before)

    return call


def _local_env(envs: Envs | TensorEnvs | None, config: Config, resources: contextlib.ExitStack) -> object:
    """An object in this process on which to look for the goal functions."""
    if envs is None or isinstance(envs, SubprocessEnvs):
        envs = make_envs(config, 1, False)
        resources.callback(envs.close)
        if isinstance(envs, Envs):
            envs.reset(config.drawn_seed)
    if isinstance(envs, SyncEnvs):
        return envs.envs[0]
    if isinstance(envs, TensorEnvs):
        return envs.env
    if not isinstance(envs, VectorEnvAdapter):
        return envs
    inner = envs.env.unwrapped
    if find_member(envs.env, "compute_reward") is not None or not isinstance(inner, SyncVectorEnv | AsyncVectorEnv):
        return envs.env
    if isinstance(inner, SyncVectorEnv):
        return inner.envs[0]
    spare: gymnasium.Env = resources.enter_context(inner.env_fns[0]())
    spare.reset(seed=config.drawn_seed)
    return spare
