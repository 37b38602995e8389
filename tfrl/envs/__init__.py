"""Environments: making and stepping them, and those that come with tfrl."""

import lazy_loader

# The names of `__init__.pyi`. They are listed again because lazy-loader reads no stub that leaves its package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "tfrl",
    submod_attrs={
        "envs.wrappers": ["MultiDiscreteToDiscreteActionWrapper", "ActionMaskFromInfo"],
        "envs.tensor_env": ["TensorEnv"],
        "bandits.envs": [
            "ClassificationBanditEnv",
            "LinearDiscreteEnv",
            "ParametricItemRecoEnv",
            "SimpleContextualBandit",
            "WheelBanditEnv",
        ],
    },
)
