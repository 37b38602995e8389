"""Validated settings: the one source of keyword arguments, flags, help, presets and saved JSON."""

from tfrl.config.base import Config as Config
from tfrl.config.options import Option as Option, option as option
from tfrl.config.resolution import merge as merge, resolve as resolve
