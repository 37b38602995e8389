"""Off-policy evaluation: what a bandit policy would have earned, from the logs of another."""

from tfrl.ope.estimators import Estimate, Estimates, estimate

__all__ = ["Estimate", "Estimates", "estimate"]
