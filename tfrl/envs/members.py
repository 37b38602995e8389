"""Reaching an environment's methods and attributes by name, beneath any wrappers."""

import gymnasium
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv, VectorWrapper

from tfrl.errors import ConfigError


def has_member(env: object, name: str) -> bool:
    if _holder(env, name) is not None:
        return True
    inner = env.unwrapped if isinstance(env, VectorEnv) else None
    return isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name))


def find_member(env: object, name: str) -> object | None:
    """The outermost attribute of that name, if there is one."""
    return getattr(_holder(env, name), name, None)


def call_member(env: object, name: str, *args: object, **kwargs: object) -> object:
    """The result of a method, or without arguments the value of an attribute."""
    if (holder := _holder(env, name)) is None:
        raise ConfigError(f"The environment {env} has no method {name!r}.")
    if callable(member := getattr(holder, name)):
        return member(*args, **kwargs)
    if args or kwargs:
        raise ConfigError(f"The environment's {name} is no method. To set it, call set_wrapper_attr with its name.")
    return member


def call_each(env: VectorEnv, name: str, *args: object, **kwargs: object) -> list[object]:
    """`call_member` on each copy. Where one object steps them all, its one result stands for each."""
    inner = env.unwrapped
    # Asked first, since a subprocess in which a call fails is lost.
    if isinstance(inner, SyncVectorEnv | AsyncVectorEnv) and all(inner.call("has_wrapper_attr", name)):
        return list(inner.call(name, *args, **kwargs))
    return [call_member(env, name, *args, **kwargs)] * env.num_envs


def _holder(env: object, name: str) -> object | None:
    while not hasattr(env, name):
        if not isinstance(env, gymnasium.Wrapper | VectorWrapper):
            return None
        env = env.env
    return env
