"""Callbacks for `algorithm.learn(callbacks=[...])`."""

from tfrl.runners.episodes import Episode
from tfrl.training.callbacks import Callback, EarlyStopping, Evaluate, Export, InfoMetrics

__all__ = ["Callback", "EarlyStopping", "Episode", "Evaluate", "Export", "InfoMetrics"]
