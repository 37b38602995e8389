"""Keras models, and the action distributions that read their outputs."""

import lazy_loader

# The names of `__init__.pyi`. They are listed again because lazy-loader reads no stub that leaves its package.
__getattr__, __dir__, __all__ = lazy_loader.attach(
    "tfrl",
    submod_attrs={
        "models.actor_critic": ["ActorCritic"],
        "models.passes": ["training_pass"],
        "models.q_networks": ["ActorQCritics", "QNetwork", "need_bounded_box", "need_discrete"],
        "models.recurrent": ["history"],
        "models.residual": ["FixedNorm", "ResidualTrunk"],
        "models.residual_critics": ["ResidualActorCritics"],
        "models.rl_module": ["fragment_outputs", "fragment_values"],
        "bandits.linear": [
            "DiscreteLinearModel",
            "DiscreteLinearModelThompsonSampling",
            "DiscreteLinearModelUCB",
            "ParametricLinearModelThompsonSampling",
            "ParametricLinearModelUCB",
        ],
    },
)
