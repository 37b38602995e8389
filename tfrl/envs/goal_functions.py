"""Finding `compute_reward` and `compute_terminated` in this process, wherever the environments are."""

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
    """Those of the first of `envs`. If they live in other processes, or are None, those of one more that is made."""
    env = _one_here(envs, config, resources)
    if not callable(compute_reward := find_member(env, "compute_reward")):
        raise ConfigError(
            f"hindsight needs the environment's compute_reward(achieved_goal, desired_goal, info), and {env} has none."
        )
    compute_terminated = find_member(env, "compute_terminated")
    compute_terminated = _leaving_no_trace(compute_terminated, env) if callable(compute_terminated) else None
    return Goals(_leaving_no_trace(compute_reward, env), compute_terminated, config.clip_rewards)


def _leaving_no_trace(function: GoalFunction, env: object) -> GoalFunction:
    """Some set attributes: the mazes of Gymnasium-Robotics pick their next goal on hearing that one was reached."""
    attributes = getattr(getattr(env, "unwrapped", env), "__dict__", {})

    def call(achieved: Nest, desired: Nest, info: Nest) -> Nest:
        before = dict(attributes)
        try:
            return function(achieved, desired, info)
        finally:
            attributes.update(before)

    return call


def _one_here(envs: Envs | TensorEnvs | None, config: Config, resources: contextlib.ExitStack) -> object:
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
