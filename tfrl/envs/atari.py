"""Atari games on ale-py's vector environment."""

from collections.abc import Mapping

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import AutoresetMode

from tfrl.envs.vector_env import VectorEnvAdapter
from tfrl.errors import ConfigError, import_extra

_ID_SETTINGS = {"game", "repeat_action_probability", "full_action_space", "max_num_frames_per_episode"}
_STICKY = {"repeat_action_probability": 0.25}  # The default of a single game. That of the vector environment is 0.


def is_standard(spec: EnvSpec) -> bool:
    """Whether `spec` is a game of ale-py's that asks for nothing which the standard preprocessing would replace."""
    if not str(spec.entry_point).startswith("ale_py") or spec.max_episode_steps or spec.additional_wrappers:
        return False
    # ale-py's own ids skip four frames, or two to four at random, or leave that to the preprocessing.
    skips_as_usual = spec.kwargs.get("frameskip", 4) in (4, (2, 5)) or spec.name.endswith("NoFrameskip")
    return skips_as_usual and spec.kwargs.keys() <= {*_ID_SETTINGS, "frameskip"}


def make(spec: EnvSpec, num_envs: int, env_config: Mapping[str, object]) -> VectorEnvAdapter:
    """ale-py's vector environment, with the standard preprocessing (Mnih et al. 2015).

    That is up to 30 no-ops and FIRE at the start, four frames a step with the last two max-pooled, 84x84 grey, and a
    stack of four. The id decides on sticky actions. Rewards stay unclipped, so that scores are true.

    `env_config` goes to `AtariVectorEnv`. Its `episodic_life` ends episodes for learning, not for the log.
    """
    vector_env = import_extra("ale_py.vector_env", "atari", "An Atari game")
    settings = _STICKY | {name: spec.kwargs[name] for name in spec.kwargs.keys() & _ID_SETTINGS} | dict(env_config)
    if settings.pop("reward_clipping", False):
        raise ConfigError("Set clip_rewards, not env_config's reward_clipping, so that scores stay true.")
    end_at_life_loss = bool(settings.pop("episodic_life", False))
    # It writes its autoreset mode into `metadata`, which would otherwise be the dict that every VectorEnv inherits.
    kind = type("AtariVectorEnv", (vector_env.AtariVectorEnv,), {"metadata": {}})
    try:
        env = kind(num_envs=num_envs, autoreset_mode=AutoresetMode.SAME_STEP, reward_clipping=False, **settings)
    except Exception as error:
        raise ConfigError(f"env_config does not suit {spec.id}: {error!r}") from error
    return VectorEnvAdapter(env, owned=True, end_at_life_loss=end_at_life_loss)
