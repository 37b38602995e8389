"""Keras models, and the action distributions that read their outputs."""

from tfrl._lazy import lazy_names

__all__, __getattr__, __dir__ = lazy_names(
    __name__,
    {
        ".actor_critic": ("ActorCritic",),
        ".linear": (
            "DiscreteLinearModel",
            "DiscreteLinearModelThompsonSampling",
            "DiscreteLinearModelUCB",
            "ParametricLinearModelThompsonSampling",
            "ParametricLinearModelUCB",
        ),
        ".q_networks": ("ActorQCritics", "QNetwork"),
    },
)
