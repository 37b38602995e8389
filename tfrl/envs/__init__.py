"""Environments: making and stepping them, and those that come with tfrl."""

from tfrl._lazy import lazy_names

__all__, __getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".bandits": (
            "ClassificationBanditEnv",
            "LinearDiscreteEnv",
            "ParametricItemRecoEnv",
            "SimpleContextualBandit",
            "WheelBanditEnv",
        ),
        ".flat_actions": ("MultiDiscreteToDiscreteActionWrapper",),
        ".tensor_env": ("TensorEnv",),
    },
)
