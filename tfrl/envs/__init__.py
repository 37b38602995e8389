"""Environments that come with tfrl, and the classes with which to write or adapt your own.

Importing tfrl registers these ids with Gymnasium, so they also work with `gymnasium.make`:

| Id | What it is |
|---|---|
| `tfrl/CartPole-v1`, `tfrl/Pendulum-v1`, `tfrl/Acrobot-v1` | Gymnasium's tasks, step for step, as a `TensorEnv` |
| `tfrl/MountainCar-v0`, `tfrl/MountainCarContinuous-v0` | The same |
| `tfrl/CartPoleNoVelocity-v1` | CartPole with its velocities zeroed: a task for an LSTM |
| `tfrl/BitFlipping-v0` | A task for hindsight. Its `env_config` takes `bits`, 15 by default |
| `tfrl/SimpleContextualBandit-v0`, `tfrl/LinearBandit-v0` | Tasks for bandits |
| `tfrl/WheelBandit-v0`, `tfrl/ParametricItemReco-v0` | The same |
"""

import lazy_loader

# The names of `__init__.pyi`. They are listed again because lazy-loader reads no stub that leaves its package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "tfrl",
    submod_attrs={
        "envs.wrappers": ["MultiDiscreteToDiscreteActionWrapper", "ActionMaskFromInfo"],
        "envs.tensor_env": ["TensorEnv"],
        "envs.time_steps": ["TimeStepEnv"],
        "bandits.envs": [
            "ClassificationBanditEnv",
            "LinearDiscreteEnv",
            "ParametricItemRecoEnv",
            "SimpleContextualBandit",
            "WheelBanditEnv",
        ],
    },
)
