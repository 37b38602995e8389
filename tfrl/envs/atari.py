"""Atari games, on ale-py's own vector environment.

It does the standard preprocessing (Mnih et al. 2015): up to 30 no-ops and FIRE at the start, four frames a
step with the last two max-pooled, 84x84 grey, a stack of four. The id decides on sticky actions. Rewards stay
whole, so that scores are true; the policy's `clip_rewards` clips them for learning.
"""

import re
from collections.abc import Mapping
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from tfrl.envs.stepping import Vectorized
from tfrl.errors import ConfigError, import_extra

_FROM_THE_ID = ("game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode")


def is_atari(env: Any) -> bool:
    return isinstance(env, str) and re.match(r"ale_py:|ALE/|\w+NoFrameskip-v\d$", env) is not None


def make_atari(spec: EnvSpec, num_envs: int, env_config: Mapping[str, Any]) -> Vectorized:
    """`env_config` goes to `AtariVectorEnv`. Its `episodic_life` ends episodes for learning, not for the log."""
    vector_env = import_extra("ale_py.vector_env", "atari", "An Atari game")
    settings = {name: spec.kwargs[name] for name in _FROM_THE_ID if name in spec.kwargs} | dict(env_config)
    if settings.pop("reward_clipping", False):
        raise ConfigError("Set clip_rewards, not env_config's reward_clipping, so that scores stay true.")
    end_at_life_loss = settings.pop("episodic_life", False)
    try:
        env = vector_env.AtariVectorEnv(
            num_envs=num_envs, autoreset_mode=AutoresetMode.SAME_STEP, reward_clipping=False, **settings
        )
    except Exception as error:
        raise ConfigError(f"env_config does not suit {spec.id}: {error!r}") from error
    return Vectorized(env, owned=True, end_at_life_loss=end_at_life_loss)
