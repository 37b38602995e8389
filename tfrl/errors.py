"""The errors that tfrl raises for a cause that the user can mend."""

import difflib
import importlib
import warnings
from collections.abc import Iterable
from types import ModuleType


class TfrlError(Exception):
    """The base of tfrl's errors. The command line shows these without a traceback."""


class ConfigError(TfrlError, ValueError):
    """A setting, hook or model that is unknown, out of range or at odds with another."""


class UnsupportedSpaceError(TfrlError, ValueError):
    """An observation or action space that the policy cannot work with."""


class DataError(TfrlError, ValueError):
    """An observation, reward or batch with a wrong shape, a missing key or an illegal value."""


class NonFiniteError(TfrlError, FloatingPointError):
    """Learning produced NaN or infinity. That step was not applied; the message names any other that was."""


class CheckpointError(TfrlError, ValueError):
    """A checkpoint or export that cannot be read or written."""


class MissingExtraError(TfrlError, ImportError):
    """An optional dependency that is not installed."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which could not be imported ({error}). Install tfrl's "
            f"'{extra}' extra, tfrl[{extra}]: in a checkout, pip install '.[{extra}]'."
        ) from error


def warn_idle(setting: str, reason: str) -> None:
    """For a setting that is legal, but that the spaces or another setting leave nothing to act on."""
    warnings.warn(f"{setting} has no effect: {reason}.", UserWarning, stacklevel=3)


def suggest(name: object, known: Iterable[str]) -> str:
    """A sentence that points from a misspelt name to the nearest known one, or lists them."""
    names = sorted(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]!r}?" if close else f"Choose from: {', '.join(names)}."
