"""The defaults that differ with an LSTM or with hindsight."""

from tfrl.config import Config


def suit_defaults(config: Config) -> None:
    """Changes only what nobody chose."""
