"""Weights as dictionaries of PyTorch tensors."""

from __future__ import annotations

from typing import Any

import torch

from .._api import load
from .._options import PathLike
from .._tensors import Weights


def as_torch(weights: Weights) -> dict[str, torch.Tensor]:
    """Without a copy. A tied head is the same object as the embedding."""
    held = {name: torch.from_dlpack(item) for name, item in weights.items() if not item.alias_of}
    return {name: held[item.alias_of or name] for name, item in weights.items()}


def named_device(device: object) -> object:
    """To PyTorch "cuda" is the current GPU, and to the loader it is all of them."""
    if str(device) == "cuda" and torch.cuda.is_available():
        return torch.cuda.current_device()
    return "cpu" if str(device).startswith("cpu:") else device


def load_file(
    filename: PathLike,
    device: str | int | torch.device = "cpu",
    *,
    backend: str | None = None,
    **options: Any,
) -> dict[str, torch.Tensor]:
    """A drop-in for `safetensors.torch.load_file`, which also reads every other format.

    `backend` is accepted for its sake and ignored.
    """
    native = isinstance(device, int) or torch.device(device).type in ("cpu", "cuda")
    first_device = named_device(device) if native else "cpu"
    tensors = as_torch(load(filename, **{"layout": "raw", "device": first_device, **options}))
    return tensors if native else {name: tensor.to(device) for name, tensor in tensors.items()}
