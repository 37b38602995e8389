"""Gymnasium ids for the built-in environments. `import tfrl` runs this, so it loads no TensorFlow."""

import gymnasium

# id: class, time limit, the return that counts as solved
_BUILT_IN = {
    "tfrl/CartPole-v1": ("CartPole", 500, 475.0),
    "tfrl/Pendulum-v1": ("Pendulum", 200, None),
    "tfrl/Acrobot-v1": ("Acrobot", 500, -100.0),
    "tfrl/MountainCar-v0": ("MountainCar", 200, -110.0),
    "tfrl/MountainCarContinuous-v0": ("MountainCarContinuous", 999, 90.0),
}

# id: where its TensorEnv class is, as "module:name"
TENSOR_ENVS: dict[str, str] = {
    env_id: f"tfrl.envs.classic_control:{name}" for env_id, (name, _, _) in _BUILT_IN.items()
}

# id: entry point
_ORDINARY_ENVS = {
    "tfrl/CartPoleNoVelocity-v1": "tfrl.envs.wrappers:cartpole_without_velocity",
    "tfrl/BitFlipping-v0": "tfrl.envs.bit_flipping:BitFlipping",
    "tfrl/SimpleContextualBandit-v0": "tfrl.bandits.envs:SimpleContextualBandit",
    "tfrl/LinearBandit-v0": "tfrl.bandits.envs:LinearDiscreteEnv",
    "tfrl/WheelBandit-v0": "tfrl.bandits.envs:WheelBanditEnv",
    "tfrl/ParametricItemReco-v0": "tfrl.bandits.envs:ParametricItemRecoEnv",
}


def register() -> None:
    """Makes the ids known to `gymnasium.make`. Calling it again changes nothing."""
    for env_id, entry_point in _ORDINARY_ENVS.items():
        if env_id not in gymnasium.registry:
            gymnasium.register(env_id, entry_point)
    for env_id, (_, max_episode_steps, reward_threshold) in _BUILT_IN.items():
        if env_id not in gymnasium.registry:
            # The limit goes to Gymnasium's wrapper and not to the view, so that make() can lengthen it.
            gymnasium.register(
                env_id,
                entry_point="tfrl.envs.tensor_env:GymnasiumView",
                kwargs={"tensor_env": TENSOR_ENVS[env_id]},
                max_episode_steps=max_episode_steps,
                reward_threshold=reward_threshold,
            )
