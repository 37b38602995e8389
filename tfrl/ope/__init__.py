"""Off-policy evaluation: what a policy would have earned, from the logs of another."""

import lazy_loader

# Only `fitted_q` needs TensorFlow.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
