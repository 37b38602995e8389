# The public names, for type checkers. `__init__.py` loads each on first use.
from ..bandits.envs import (
    ClassificationBanditEnv as ClassificationBanditEnv,
    LinearDiscreteEnv as LinearDiscreteEnv,
    ParametricItemRecoEnv as ParametricItemRecoEnv,
    SimpleContextualBandit as SimpleContextualBandit,
    WheelBanditEnv as WheelBanditEnv,
)
from .flat_actions import MultiDiscreteToDiscreteActionWrapper as MultiDiscreteToDiscreteActionWrapper
from .info_mask import ActionMaskFromInfo as ActionMaskFromInfo
from .tensor_env import TensorEnv as TensorEnv

__all__: list[str]
