"""Loads LLM checkpoints into host or GPU memory, in the layout that an engine wants.

Options are those of the `loader` command: `--max-memory 0=24GiB` is `max_memory="0=24GiB"`.
PyTorch is needed only by `weightloader.torch` and for process groups.
"""

from . import _native
from ._api import load, plan, summary
from ._errors import (
    CancelledError,
    DeniedError,
    DeviceError,
    InputOutputError,
    LoaderError,
    LoaderWarning,
    ModelError,
    NotFoundError,
    OutOfMemoryError,
    ReplicaError,
    UsageError,
)
from ._stored import list_tensors
from ._tensors import Entry, Tensor, Weights

__version__: str = _native.version()

__all__ = [
    "CancelledError",
    "DeniedError",
    "DeviceError",
    "Entry",
    "InputOutputError",
    "LoaderError",
    "LoaderWarning",
    "ModelError",
    "NotFoundError",
    "OutOfMemoryError",
    "ReplicaError",
    "Tensor",
    "UsageError",
    "Weights",
    "list_tensors",
    "load",
    "plan",
    "summary",
]
