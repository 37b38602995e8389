"""Callbacks for `algorithm.learn(callbacks=[...])`."""

from tfrl.runners.episodes import Episode
from tfrl.training.built_in_callbacks import EarlyStopping, Evaluate, Export, InfoMetrics
from tfrl.training.callbacks import Callback

__all__ = ["Callback", "EarlyStopping", "Episode", "Evaluate", "Export", "InfoMetrics"]
