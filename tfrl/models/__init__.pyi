# The public names. Type checkers read this file, and `__init__.py` loads each name from it on first use.
from .actor_critic import ActorCritic as ActorCritic
from .linear import (
    DiscreteLinearModel as DiscreteLinearModel,
    DiscreteLinearModelThompsonSampling as DiscreteLinearModelThompsonSampling,
    DiscreteLinearModelUCB as DiscreteLinearModelUCB,
    ParametricLinearModelThompsonSampling as ParametricLinearModelThompsonSampling,
    ParametricLinearModelUCB as ParametricLinearModelUCB,
)
from .q_networks import ActorQCritics as ActorQCritics, QNetwork as QNetwork

__all__: list[str]
