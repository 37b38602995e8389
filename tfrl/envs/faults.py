"""The error for an environment that fails in another process."""

import contextlib
from collections.abc import Callable

from gymnasium.vector.utils import CloudpickleWrapper

from tfrl.errors import TfrlError


class EnvError(TfrlError):
    """An environment's process raised, died or hung. Unlike tfrl's other errors, a new environment may mend it."""


def raised_elsewhere(message: str, traceback: str, packed: bytes | None) -> Exception:
    """The error for an exception that came through a pipe. `except` clauses for its own class still catch it."""
    cause = None
    with contextlib.suppress(Exception):  # An exception with arguments of its own often cannot be made again.
        wrapper: CloudpickleWrapper = CloudpickleWrapper.__new__(CloudpickleWrapper)
        wrapper.__setstate__(packed or b"")
        cause = wrapper.fn
    error = cause if isinstance(cause, TfrlError) else _of_both_kinds(message, cause)
    error.add_note(traceback)
    return error


def _of_both_kinds(message: str, cause: object) -> EnvError:
    error = EnvError(message)
    if isinstance(cause, Exception):
        with contextlib.suppress(TypeError):  # Not every class can be a base.
            kind = _joined_class(type(cause))
            error = kind.__new__(kind)
            vars(error).update(vars(cause))
            error.args = (message,)
        error.__cause__ = cause
    return error


def _joined_class(kind: type[Exception]) -> type[EnvError]:
    def as_plain(error: EnvError) -> tuple[Callable[..., EnvError], tuple[object, ...]]:
        return _of_both_kinds, (str(error), error.__cause__)

    members = {"__str__": Exception.__str__, "__reduce__": as_plain, "__module__": __name__}
    return type("EnvError", (EnvError, kind), members)
