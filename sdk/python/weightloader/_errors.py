"""One exception for each status of the library. Each carries the library's message."""

import sys
import warnings
from collections.abc import Iterable


class LoaderError(Exception):
    """The base of every error that this package defines."""


class UsageError(LoaderError, ValueError):
    """An argument, an option or the configuration is wrong."""


class NotFoundError(LoaderError, FileNotFoundError):
    """The model, the adapter or one of their files is missing."""


class ModelError(LoaderError):
    """The model is damaged or incomplete, or cannot be loaded as asked."""


class InputOutputError(LoaderError, OSError):
    """A read, a write or a connection failed."""


class OutOfMemoryError(LoaderError, MemoryError):
    """The model does not fit, or an allocation failed."""


class DeviceError(LoaderError):
    """A GPU or its driver is absent or failed."""


class DeniedError(LoaderError, PermissionError):
    """A file lies outside every `root`."""


class CancelledError(LoaderError):
    """The progress callback returned False."""


class ReplicaError(LoaderError):
    """Another member of `replica_group` failed, or is loading something else."""


class LoaderWarning(UserWarning):
    """A warning of the library."""


_BY_STATUS: dict[int, type[LoaderError]] = {
    1: UsageError,
    2: NotFoundError,
    3: ModelError,
    4: InputOutputError,
    5: OutOfMemoryError,
    6: DeviceError,
    7: DeniedError,
    8: CancelledError,
}


def from_status(status: int, message: bytes) -> LoaderError:
    """The native module calls this with the fields of an ldr_error."""
    return _BY_STATUS.get(status, LoaderError)(message.decode(errors="replace"))


def emit_warnings(messages: Iterable[str]) -> None:
    """Issues warnings from the line that called into this package."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").split(".")[0] == __package__:
        frame, level = frame.f_back, level + 1
    for message in messages:
        warnings.warn(message, LoaderWarning, stacklevel=level)
