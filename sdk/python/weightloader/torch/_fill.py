"""Reads tensors of a model into memory that PyTorch owns."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import torch

from .. import _native
from .._model import Model, Progress
from .._options import Report
from .._tensors import HOST, Entry


@dataclass
class Target:
    model: Model
    entry: Entry
    memory: torch.Tensor  #: a vector of the entry's bytes, on the host or a CUDA device


@cache
def torch_dtype(name: str) -> torch.dtype | None:
    """From safetensors' spelling."""
    special = {"BF16": "bfloat16", "BOOL": "bool", "F8_E4M3": "float8_e4m3fn"}
    special["F8_E8M0"] = "float8_e8m0fnu"
    kinds = {"F": "float", "I": "int", "U": "uint", "C": "complex"}
    return getattr(torch, special.get(name) or kinds.get(name[0], "") + name[1:].lower(), None)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """A view of a contiguous tensor."""
    return tensor.detach().as_strided((tensor.numel(),), (1,)).view(torch.uint8)


def wait_for_devices(targets: Sequence[Target]) -> None:
    for device in {target.memory.device for target in targets if target.memory.is_cuda}:
        torch.cuda.synchronize(device)


def fill(targets: Sequence[Target], progress: Progress | None) -> Report:
    """Gives `bytes_read` and `warnings`, summed over the models."""
    wait_for_devices(targets)
    total: Report = {"bytes_read": 0, "warnings": []}
    for model in dict.fromkeys(target.model for target in targets):
        rows = [_destination(target) for target in targets if target.model is model]
        report = json.loads(_native.load_into(model.handle, rows, progress))
        total["bytes_read"] += report["bytes_read"]
        total["warnings"] += report.get("warnings", ())
    return total


def merged(info: Report, filled: Report, seconds: float) -> Report:
    """A load's report, from a model's or a plan's and from what `fill` gave."""
    warnings = list(dict.fromkeys([*info.get("warnings", ()), *filled["warnings"]]))
    return {**info, **filled, "warnings": warnings, "seconds": seconds}


def _destination(target: Target) -> tuple[int, str, int, int, int]:
    memory = target.memory
    device = memory.device.index if memory.is_cuda else HOST
    return target.entry.rank, target.entry.name, memory.data_ptr(), memory.numel(), device
