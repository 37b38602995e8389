"""Makes environments from an id, a callable or an object. Subprocesses import this, so it loads no TensorFlow."""

import contextlib
import dataclasses
import functools
import importlib
import inspect
import re
import sys
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeGuard

import gymnasium
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from tfrl.config import Config, merge
from tfrl.config.options import copy_plain
from tfrl.envs import atari
from tfrl.envs.ids import explaining_failure, is_id, source_of
from tfrl.envs.multi_agent import MultiAgentEnvs, is_pettingzoo_env
from tfrl.envs.stepping import Envs, SyncEnvs
from tfrl.envs.subprocesses import SubprocessEnvs
from tfrl.envs.time_steps import GivesTimeSteps, TimeStepEnv, gives_time_steps
from tfrl.envs.vector_env import AsyncVectorEnvAdapter, VectorEnvAdapter
from tfrl.envs.wrappers import ActionMaskFromInfo, with_padded_lists, without_mission
from tfrl.errors import ConfigError
from tfrl.memory import refuse_beyond_memory
from tfrl.spaces import MASK_KEY
from tfrl.spaces.masks import has_mask, num_choices

if TYPE_CHECKING:
    from tfrl.envs.tensor_env import TensorEnv

# The least memory that an environment takes: as a few Python objects, an emulator, or a process with NumPy.
_OBJECT_BYTES, _ATARI_BYTES, _PROCESS_BYTES = 2000, 10**6, 20 * 10**6
_MOST_OBJECTS = 10**6  # Making them would take minutes, and each step of them all ten seconds.
SEVERAL_AGENTS = (
    "This is a PettingZoo environment. Only VPG, PPO, DQN, DDPG, TD3, SAC and their kin play several agents."
)
_CONFIG_PARAMETER = re.compile(r"_|\w*(config|conf|cfg|context|ctx)")


@dataclasses.dataclass
class TensorEnvs:
    """`num_envs` copies of the tensor environment `env`, cut at `time_limit` steps. A `TensorCollector` steps them."""

    env: "TensorEnv"
    num_envs: int
    time_limit: int | None
    owned = True

    def __post_init__(self) -> None:
        self.observation_space, self.action_space = self.env.observation_space, self.env.action_space

    def close(self) -> None:
        pass


class ObservationOptions(NamedTuple):
    """The settings that change each environment's observations: `action_mask_from_info` and `model.max_lengths`."""

    mask_from_info: bool
    max_lengths: dict[str, int]

    @classmethod
    def of(cls, config: Config) -> Self:
        return cls(config.get("action_mask_from_info") is True, dict(config.model.get("max_lengths", {})))


def fixed_num_envs(env: object) -> int | None:
    """The number of environments in an object that cannot be made again; None for an id or a callable."""
    if isinstance(env, VectorEnv):
        return env.num_envs
    return 1 if isinstance(env, gymnasium.Env) or is_pettingzoo_env(env) or _is_time_step_env(env) else None


def _check_count(num_envs: int, bytes_each: int) -> None:
    refuse_beyond_memory(num_envs * bytes_each, "Making them", f"num_envs={num_envs:,}")
    if num_envs > _MOST_OBJECTS:
        raise ConfigError(
            f"num_envs={num_envs:,} is too large. They need at least {num_envs * bytes_each / 1e9:,.1f} GB, and "
            f"are stepped one by one in Python. The most is {_MOST_OBJECTS:,}; for more, write a tfrl.envs.TensorEnv."
        )


def make_envs(config: Config, num_envs: int, subprocesses: bool) -> Envs | TensorEnvs:
    """`make_any_envs` for callers that have one agent. It refuses a PettingZoo environment."""
    envs = make_any_envs(config, num_envs, subprocesses)
    if isinstance(envs, MultiAgentEnvs):
        envs.close()
        raise ConfigError(SEVERAL_AGENTS)
    return envs


def make_multi_agent_envs(config: Config, num_envs: int, with_state: bool) -> MultiAgentEnvs:
    """More copies of a run's PettingZoo environment, ready to step. `with_state` is for a centralised critic."""
    envs = make_any_envs(config, num_envs, False)
    if not isinstance(envs, MultiAgentEnvs):
        envs.close()
        raise ConfigError("These policies play several agents, but the environment is not PettingZoo's.")
    envs.prepare(config.seed, config.get("action_mask_from_info") is True, with_state)
    return envs


def make_envs_with_any_mask(
    config: Config, num_envs: int, subprocesses: bool, seed: int
) -> tuple[Envs | TensorEnvs | MultiAgentEnvs, Config]:
    """`make_any_envs` for a new run, which also looks for an action mask in the `info` of the first reset.

    `seed` is that of the run's first reset. Returns the environments and the config. If a mask is found, the config has
    `action_mask_from_info=True`, and the environments are made again under it.
    """
    envs = make_any_envs(config, num_envs, subprocesses)
    if not (isinstance(envs, Envs) and may_have_info_mask(config, envs.observation_space, envs.action_space)):
        return envs, config
    with contextlib.ExitStack() as unless_kept:
        unless_kept.callback(envs.close)
        if MASK_KEY not in envs.first_info(seed):
            unless_kept.pop_all()
            return envs, config
    config = merge(config, found={"action_mask_from_info": True})
    return make_any_envs(config, num_envs, subprocesses), config


def refuse_running_statistics(envs: Envs | TensorEnvs | MultiAgentEnvs) -> None:
    """Raises if a wrapper normalises observations, before anything is learned from them."""
    if isinstance(envs, Envs) and envs.has("obs_rms"):
        raise ConfigError(
            "The environment is wrapped in NormalizeObservation, or has an obs_rms of its own. Those statistics would "
            "reach no evaluation, checkpoint or export, and the policy is useless without them. Remove the wrapper, "
            "and any clipping after it: the policy normalises for itself (a model of your own, with "
            "normalize_observations=True)."
        )


def may_have_info_mask(config: Config, observation_space: gymnasium.Space, action_space: gymnasium.Space) -> bool:
    """Whether a mask in `info` would apply to these spaces, and `action_mask_from_info` is still unset."""
    is_applicable = num_choices(action_space) > 0 and not has_mask(observation_space)
    return config.get("action_mask_from_info", False) is None and is_applicable


def make_any_envs(config: Config, num_envs: int, subprocesses: bool) -> Envs | TensorEnvs | MultiAgentEnvs:
    """Makes the environments that a config names, of whatever kind.

    Args:
        config: Gives `env`, `env_config`, and the settings that change observations.
        num_envs: How many copies to make. A `VectorEnv` has its own number.
        subprocesses: Whether each Gymnasium environment gets a process of its own.
    """
    env, env_config = config.env, copy_plain(config.env_config)
    options = ObservationOptions.of(config)
    is_object = fixed_num_envs(env) is not None or _is_tensor_env(env)
    if is_object and (env_config or subprocesses):
        raise ConfigError('env_config and gym_env_vectorize_mode="async" need an id or a callable, not an object.')
    # A subprocess gets the spec, since the id may be registered in this process alone.
    source = source_of(env)
    if isinstance(source, EnvSpec) and atari.is_standard(source):
        if options.mask_from_info:
            raise ConfigError("action_mask_from_info is set, but Atari games have no masks.")
        if subprocesses:
            raise ConfigError('Atari games already run on ale-py\'s own threads. Remove the "async" mode.')
        _check_count(num_envs, _ATARI_BYTES)
        return atari.make(source, num_envs, env_config)
    make = functools.partial(make_one, source, env_config, options)
    first = _prepared(env, options) if is_object else make()
    if subprocesses:
        if is_pettingzoo_env(first):
            raise ConfigError('gym_env_vectorize_mode="async" is for Gymnasium. With PettingZoo, set num_env_runners.')
        if not isinstance(first, gymnasium.Env):
            raise ConfigError('gym_env_vectorize_mode="async" needs a callable that returns one gymnasium.Env.')
        first.close()
        _check_count(num_envs, _PROCESS_BYTES)
        return SubprocessEnvs(make, first, num_envs, config.sample_timeout_s)
    if isinstance(first, VectorEnv):
        if isinstance(first.unwrapped, AsyncVectorEnv):
            return AsyncVectorEnvAdapter(first, None if is_object else make, config.sample_timeout_s)
        return VectorEnvAdapter(first, owned=not is_object)
    if _is_tensor_env(first):
        return TensorEnvs(first, num_envs, first.max_episode_steps)
    is_tensor_id = is_id(env) and hasattr(first.unwrapped, "tensor_env")
    if is_tensor_id and not options.mask_from_info and not first.spec.additional_wrappers:
        return TensorEnvs(first.unwrapped.tensor_env, num_envs, first.spec.max_episode_steps)
    _check_count(num_envs, _OBJECT_BYTES)
    envs = [first, *(make() for _ in range(num_envs - 1))]
    if len({id(_innermost(each)) for each in envs}) < len(envs):
        raise ConfigError("The environment's callable returns the same object twice. Make a new one each time.")
    if is_pettingzoo_env(first):
        return MultiAgentEnvs(envs, not is_object, options.max_lengths)
    return SyncEnvs(envs, owned=not is_object)


def _innermost(env: gymnasium.Env) -> object:
    return env.unwrapped.env if isinstance(env.unwrapped, TimeStepEnv) else env.unwrapped


def make_one(env: object, env_config: Mapping[str, Any], options: ObservationOptions) -> Any:
    """Makes one environment from an id, a spec or a callable, with `env_config`, and applies `options` to it."""
    env = source_of(env)
    if isinstance(env, EnvSpec):
        with explaining_failure(env.id, bool(env_config)):
            made: object = gymnasium.make(env, **env_config)
    elif callable(env):
        made = _bound(env, env_config)()
    else:
        hint = " Pass its parallel_env or env." if inspect.ismodule(env) and hasattr(env, "env") else ""
        raise ConfigError(
            "An environment is a Gymnasium id, a callable that returns an Env, an Env, a VectorEnv, a "
            f"tfrl.envs.TensorEnv, a dm_env.Environment or a TF-Agents PyEnvironment, not {env!r}.{hint}"
        )
    if fixed_num_envs(made) is None and not _is_tensor_env(made):
        raise ConfigError(
            "The environment's callable must return a gymnasium.Env, or an environment of PettingZoo, dm_env or "
            f"TF-Agents, not {made!r}."
        )
    return _prepared(made, options)


def _prepared(env: object, options: ObservationOptions) -> Any:
    if is_pettingzoo_env(env):  # This wrapper's reset does not say whose turn it is, so it is taken off.
        wrapper = importlib.import_module("pettingzoo.utils.conversions").turn_based_aec_to_parallel_wrapper
        return env.aec_env if isinstance(env, wrapper) else env
    if _is_time_step_env(env):
        env = TimeStepEnv(env)
    if isinstance(env, gymnasium.Env):
        env = without_mission(env)
        return with_padded_lists(ActionMaskFromInfo(env) if options.mask_from_info else env, options.max_lengths)
    if options.mask_from_info:
        raise ConfigError("action_mask_from_info needs single environments. Wrap each in tfrl.envs.ActionMaskFromInfo.")
    if options.max_lengths:
        raise ConfigError("model.max_lengths pads the lists of single environments. Pass a callable that makes one.")
    return env


def takes_settings(env: object, env_config: Mapping[str, object]) -> bool:
    """Whether `env` is a callable that can be given `env_config`."""
    if fixed_num_envs(env) is not None or not callable(env):
        return False
    try:
        _bound(env, env_config)
    except ConfigError:
        return False
    return True


def _bound(make: Callable[..., object], env_config: Mapping[str, object]) -> Callable[[], object]:
    """`make` with `env_config` as keyword arguments; or, as in RLlib, as one dict, if its parameter is named so."""
    signature = inspect.signature(make)
    try:
        signature.bind(**env_config)
    except TypeError as error:
        if not _CONFIG_PARAMETER.fullmatch(next(iter(signature.parameters), "")):
            raise ConfigError(
                f"env_config, {dict(env_config)}, does not suit {make!r}: {error}. It gets env_config as keyword "
                "arguments, or as one dict if its first parameter is named config or env_config."
            ) from None
        return functools.partial(make, copy_plain(dict(env_config)))
    return functools.partial(make, **env_config)


def _is_time_step_env(env: object) -> TypeGuard[GivesTimeSteps]:
    """A `TensorEnv` that was once a `TFEnvironment` may have kept the methods that give its specs."""
    return gives_time_steps(env) and not _is_tensor_env(env)


def _is_tensor_env(env: object) -> bool:
    """`isinstance(env, TensorEnv)`, without importing TensorFlow."""
    module = sys.modules.get("tfrl.envs.tensor_env")
    return module is not None and isinstance(env, module.TensorEnv)
