"""Which actions the networks of Q-learning can give, and what to use for the others."""

from gymnasium import spaces as gym_spaces

from tfrl import spaces
from tfrl.errors import UnsupportedSpaceError


def _are_choices(space: gym_spaces.Space) -> bool:
    return all(isinstance(leaf, gym_spaces.Discrete | gym_spaces.MultiDiscrete) for _, leaf in spaces.leaves(space))


def need_discrete(policy: object, obs_space: object, action_space: gym_spaces.Space, config: object) -> None:
    """A `validate_spaces` for policies that value each choice of each part of an action."""
    if not _are_choices(action_space):
        advice = "Use PPO, or SAC or TD3 if it has bounds." if isinstance(action_space, gym_spaces.Box) else "Use PPO."
        if isinstance(action_space, gym_spaces.MultiBinary):
            advice = "Declare it as a MultiDiscrete of 2s, or use PPO."
        raise UnsupportedSpaceError(
            f"DQN needs a Discrete action space, a MultiDiscrete or a nest of those, not {action_space}. {advice}"
        )


def need_bounded_box(policy: object, obs_space: object, action_space: gym_spaces.Space, config: object) -> None:
    """A `validate_spaces` for policies whose actor gives actions in [-1, 1]."""
    if not isinstance(action_space, gym_spaces.Box):
        advice = f"Use {'DQN or ' if _are_choices(action_space) else ''}PPO. From data, use BC."
        if isinstance(action_space, gym_spaces.Discrete):
            advice = "Use DQN, SAC or PPO. From data, use CQL or BC."
        raise UnsupportedSpaceError(
            f"DDPG, TD3, IQL and TD3BC need Box actions, and SAC Box or Discrete ones, not {action_space}. {advice}"
        )
    if not spaces.is_bounded(action_space).all():
        raise UnsupportedSpaceError(
            f"DDPG, TD3, SAC, IQL and TD3BC need finite action bounds, and {action_space} is unbounded. "
            "Give the space the bounds that a real action has."
        )
