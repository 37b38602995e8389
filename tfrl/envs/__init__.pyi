# The public names, for type checkers. `__init__.py` loads each on first use.
from ..bandits.envs import (
    ClassificationBanditEnv as ClassificationBanditEnv,
    LinearDiscreteEnv as LinearDiscreteEnv,
    ParametricItemRecoEnv as ParametricItemRecoEnv,
    SimpleContextualBandit as SimpleContextualBandit,
    WheelBanditEnv as WheelBanditEnv,
)
from .tensor_env import TensorEnv as TensorEnv
from .time_steps import TimeStepEnv as TimeStepEnv
from .wrappers import (
    ActionMaskFromInfo as ActionMaskFromInfo,
    MultiDiscreteToDiscreteActionWrapper as MultiDiscreteToDiscreteActionWrapper,
)

__all__: list[str]
