"""PyTorch and transformers on the loader's memory."""

from ._files import load_file
from ._into import load_into
from ._pretrained import from_pretrained
from ._recorder import Recorder
from ._slices import iter_tensors

__all__ = ["Recorder", "from_pretrained", "iter_tensors", "load_file", "load_into"]
