"""Finds the parameters that a load left unwritten, wholly or in part."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

import torch

from .._errors import ModelError
from ._notes import storage_address
from ._slices import span_of

_NAMES_SHOWN = 12


class Gap(NamedTuple):
    name: str
    written: int  #: bytes
    nbytes: int
    #: Each index of the first axis has as many written. So it is with padded experts, and not with
    #: a missing one.
    even: bool

    def __str__(self) -> str:
        share = f" ({self.nbytes - self.written} of its {self.nbytes} bytes)"
        return self.name + (share if self.written else "")


def unfilled_error(gaps: list[Gap], advice: str) -> ModelError:
    names = ", ".join(map(str, gaps[:_NAMES_SHOWN]))
    more = f" and {len(gaps) - _NAMES_SHOWN} more" if len(gaps) > _NAMES_SHOWN else ""
    return ModelError(
        f"nothing filled {names}{more}. The checkpoint lacks these weights, or has them under "
        f"other names. If the engine sets them itself, {advice}"
    )


def _is_plain(tensor: torch.Tensor) -> bool:
    wraps = type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__
    lazy = torch.nn.parameter.is_lazy(tensor)
    return not (wraps or lazy or tensor.is_meta) and tensor.layout == torch.strided


class Coverage:
    def __init__(self, module: torch.nn.Module) -> None:
        self._module = module
        self._addresses = {name: tensor.data_ptr() for name, tensor in self._parameters()}
        #: By storage, then by first address: (the end of the last element, bytes written).
        self._writes: dict[int, dict[int, tuple[int, int]]] = defaultdict(dict)

    def add(self, storage: int, start: int, end: int, nbytes: int) -> None:
        writes = self._writes[storage]
        if start not in writes or writes[start][1] < nbytes:
            writes[start] = end, nbytes

    def add_tensor(self, tensor: torch.Tensor) -> None:
        if _is_plain(tensor) and tensor.numel() > 0:
            start = tensor.data_ptr()
            self.add(storage_address(tensor), start, start + span_of(tensor), tensor.nbytes)

    def gaps(self) -> list[Gap]:
        """A parameter that has other memory than at the start was made by the engine."""
        kept = (
            item
            for item in self._parameters()
            if self._addresses.get(item[0]) == item[1].data_ptr()
        )
        return [gap for name, tensor in kept if (gap := self._gap(name, tensor))]

    def _parameters(self) -> Iterable[tuple[str, torch.Tensor]]:
        named = self._module.named_parameters()
        return ((name, item.data) for name, item in named if _is_plain(item) and item.numel() > 0)

    def _gap(self, name: str, tensor: torch.Tensor) -> Gap | None:
        first = tensor.data_ptr()
        last = first + span_of(tensor)
        writes, run_end = [], first
        for start, (end, nbytes) in sorted(self._writes[storage_address(tensor)].items()):
            # What lies within an earlier run of bytes adds nothing.
            left, right = max(start, run_end), min(end, last)
            if left < right:
                share = nbytes * (right - left) // (end - start)
                writes.append((left - first, right - first, share))
                run_end = right if nbytes == end - start else run_end
        written = sum(nbytes for _, _, nbytes in writes)
        if written >= tensor.nbytes:
            return None
        return Gap(name, written, tensor.nbytes, written > 0 and _is_even(tensor, writes))


def _is_even(tensor: torch.Tensor, writes: list[tuple[int, int, int]]) -> bool:
    step = tensor.stride(0) * tensor.itemsize
    if not tensor.is_contiguous() or len(tensor) == 1:
        return True
    written = [0] * len(tensor)
    for start, end, nbytes in writes:
        reached = range(start // step, (end - 1) // step + 1)
        for index in reached:
            written[index] += nbytes // len(reached)
    return min(written) == max(written)
