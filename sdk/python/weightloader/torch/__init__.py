"""PyTorch and transformers on the loader's memory."""

from ._files import load_file
from ._into import load_into
from ._pretrained import from_pretrained

__all__ = ["from_pretrained", "load_file", "load_into"]
