# The public names. Type checkers read this file, and `__init__.py` loads each name from it on first use.
from .bandits import (
    ClassificationBanditEnv as ClassificationBanditEnv,
    LinearDiscreteEnv as LinearDiscreteEnv,
    ParametricItemRecoEnv as ParametricItemRecoEnv,
    SimpleContextualBandit as SimpleContextualBandit,
    WheelBanditEnv as WheelBanditEnv,
)
from .flat_actions import MultiDiscreteToDiscreteActionWrapper as MultiDiscreteToDiscreteActionWrapper
from .tensor_env import TensorEnv as TensorEnv

__all__: list[str]
