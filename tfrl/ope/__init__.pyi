# The public names. Type checkers read this file, and `__init__.py` loads each name from it on first use.
from .comparison import compare as compare
from .estimators import Estimate as Estimate, Estimates as Estimates, estimate as estimate
from .fitted import fitted_q as fitted_q

__all__: list[str]
