# The public names, for type checkers. `__init__.py` loads each on first use.
from ..bandits.linear import (
    DiscreteLinearModel as DiscreteLinearModel,
    DiscreteLinearModelThompsonSampling as DiscreteLinearModelThompsonSampling,
    DiscreteLinearModelUCB as DiscreteLinearModelUCB,
    ParametricLinearModelThompsonSampling as ParametricLinearModelThompsonSampling,
    ParametricLinearModelUCB as ParametricLinearModelUCB,
)
from .actor_critic import ActorCritic as ActorCritic
from .passes import training_pass as training_pass
from .q_networks import (
    ActorQCritics as ActorQCritics,
    QNetwork as QNetwork,
    need_bounded_box as need_bounded_box,
    need_discrete as need_discrete,
)
from .recurrent import history as history
from .residual import FixedNorm as FixedNorm, ResidualTrunk as ResidualTrunk
from .residual_critics import ResidualActorCritics as ResidualActorCritics
from .rl_module import fragment_outputs as fragment_outputs, fragment_values as fragment_values

__all__: list[str]
