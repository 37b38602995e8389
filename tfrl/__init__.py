"""Reinforcement learning and contextual bandits, native to TensorFlow 2 and Keras 3.

Names load on first use, so importing tfrl does not load TensorFlow.
"""

import lazy_loader

from tfrl.backend import explaining_imports as _explaining_imports, pausing_collection as _pausing_collection
from tfrl.envs.registration import register as _register_envs
from tfrl.models.registration import register as _register_models

__version__ = "0.3.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
__getattr__ = _explaining_imports()(_pausing_collection()(_load))

_register_envs()
_register_models()
