"""Callbacks for `algorithm.learn(callbacks=[...])`."""

from tfrl.training.callbacks import Callback, EarlyStopping, Evaluate, InfoMetrics

__all__ = ["Callback", "EarlyStopping", "Evaluate", "InfoMetrics"]
