"""Validated settings: the one source of keyword arguments, flags, help, presets and saved JSON."""

from tfrl.config.base import Config
from tfrl.config.options import Option, option

__all__ = ["Config", "Option", "option"]
