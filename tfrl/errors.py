"""The errors that tfrl raises for a cause that the user can mend."""

import contextlib
import contextvars
import difflib
import importlib
import re
import warnings
from collections.abc import Collection, Iterable, Iterator
from types import ModuleType

LARGEST = 1e18  # A larger reward, cost or unbounded observation is refused. Its square just fits float32.

# While a checkpoint is opened: the settings that the caller changes.
_overrides = contextvars.ContextVar[Collection[str] | None]("overrides", default=None)
# Control codes but the tab and the newline, marks that reverse the direction of text, and what UTF-8 cannot encode.
_UNPRINTABLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with each character that a terminal would obey written out, as `\\x1b` is."""
    return _UNPRINTABLE.sub(lambda match: ascii(match[0])[1:-1], text)


class TfrlError(Exception):
    """The base class of tfrl's errors, each of which has a cause that you can mend.

    The command line shows these without a traceback. It is raised itself when an environment in a subprocess fails or
    falls silent, and when a closed algorithm is used.
    """

    def __str__(self) -> str:
        return printable(super().__str__())  # It may quote keys, ids and paths.


class ConfigError(TfrlError, ValueError):
    """A setting, hook or model that is unknown, out of range or at odds with another. It is a `ValueError`."""


class UnsupportedSpaceError(TfrlError, ValueError):
    """An observation or action space that the policy cannot work with. It is a `ValueError`."""


class DataError(TfrlError, ValueError):
    """An observation, reward, batch or table that cannot be used. It is a `ValueError`.

    The usual causes are a wrong shape, a missing key, NaN, a huge number, and an action mask that allows nothing.
    """


class NonFiniteError(TfrlError, FloatingPointError):
    """Learning produced NaN or infinity. It is a `FloatingPointError`.

    That step was not applied. Where a policy has several losses, the message names any whose step was.
    """


class CheckpointError(TfrlError, ValueError):
    """A checkpoint or export that cannot be read or written. It is a `ValueError`."""


class MissingExtraError(TfrlError, ImportError):
    """An optional dependency that is not installed. It is an `ImportError`, and names the extra to install."""


def import_extra(module: str, extra: str, purpose: str) -> ModuleType:
    """Imports an optional dependency, or says which extra brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise MissingExtraError(
            f"{purpose} needs {module}, which could not be imported ({error}). Install tfrl's "
            f"'{extra}' extra, tfrl[{extra}]: in a checkout, pip install '.[{extra}]'."
        ) from error


@contextlib.contextmanager
def reopening(overrides: Collection[str] = ()) -> Iterator[None]:
    """Inside, a saved run is made again. Its settings, but for `overrides`, were judged when they were chosen."""
    token = _overrides.set(overrides)
    try:
        with warnings.catch_warnings():  # A saved setting that is idle may also be an earlier default.
            spared = "".join(f"(?!{re.escape(name)})" for name in overrides)
            warnings.filterwarnings("ignore", rf"{spared}[\w.]+ has no effect", UserWarning)
            yield
    finally:
        _overrides.reset(token)


def is_saved(setting: str) -> bool:
    """Whether a setting comes from the checkpoint that is being opened."""
    return (overrides := _overrides.get()) is not None and setting.partition(".")[0] not in overrides


def warn_idle(setting: str, reason: str) -> None:
    """For a setting that is legal, but that the spaces or another setting leave nothing to act on."""
    warnings.warn(printable(f"{setting} has no effect: {reason}."), UserWarning, stacklevel=3)


def refuse_new(message: str, setting: str = "") -> None:
    """Refuses a new run that would go wrong. One that was saved so must still open, and gets a warning."""
    if not is_saved(setting):
        raise ConfigError(message)
    warnings.warn(printable(message), UserWarning, stacklevel=3)


def suggest(name: object, known: Iterable[str], lead: str = "Choose from") -> str:
    """A sentence that points from a misspelt name to the nearest known one, or lists them after `lead`."""
    names = sorted(known)
    by_lower = {candidate.lower(): candidate for candidate in names}
    close = difflib.get_close_matches(str(name).lower(), by_lower, n=1)
    return f"Did you mean {by_lower[close[0]]!r}?" if close else f"{lead}: {', '.join(names)}."
