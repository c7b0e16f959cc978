"""Copies that were noted and have yet to run, by the storage that they write."""

from __future__ import annotations

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from .. import _native
from .._errors import DeviceError, UsageError
from .._stored import Stored
from ._slices import pack, span_of, unpack

# Below this, a copy through host memory costs less than preparing a GPU for a load.
_SMALL_BYTES = 1 << 20
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def storage_address(tensor: torch.Tensor) -> int:
    return int(tensor.data_ptr() - tensor.storage_offset() * tensor.itemsize)


@dataclass
class _Pending:
    stored: Stored
    memory: torch.Tensor  #: any view of the storage, which it keeps alive
    start: int  #: the rows write only between these two addresses
    end: int
    rows: dict[int, bytes] = field(default_factory=dict)  #: by address, in the engine's order


class Notes:
    def __init__(self) -> None:
        self.pending: dict[int, _Pending] = {}
        self._lock = threading.RLock()

    def add(
        self, stored: Stored, row: bytes, into: torch.Tensor, storage: int, start: int, end: int
    ) -> None:
        with self._lock:
            pending = self.pending.get(storage)
            if pending and (pending.stored is not stored or start in pending.rows):
                self._run_early(storage)
                pending = None
            if pending is None:
                # A view of its own: the engine may give `into` another storage.
                pending = self.pending[storage] = _Pending(stored, into.data, start, end)
                if not into.is_inference():  # so that autograd refuses a graph of the old values
                    torch.autograd.graph.increment_version(into)
            pending.rows[start] = row
            pending.start, pending.end = min(pending.start, start), max(pending.end, end)

    def run_before_use(self, tensor: torch.Tensor, only_its_elements: bool = False) -> None:
        try:
            storage = storage_address(tensor)
        except RuntimeError:  # it has no storage of its own, and may wrap any tensor
            storage = 0
        with self._lock:
            if storage == 0 and tensor.numel() > 0 and not tensor.is_meta:
                self.run_all()
            elif pending := self.pending.get(storage):
                start = tensor.data_ptr()
                apart = start >= pending.end or start + span_of(tensor) <= pending.start
                if tensor.numel() > 0 and not (only_its_elements and apart):
                    self._run_early(storage)

    def run_all(self) -> None:
        with self._lock:
            for stored in dict.fromkeys(item.stored for item in self.pending.values()):
                _run(stored, [item for item in self.pending.values() if item.stored is stored])
            self.pending.clear()

    def _run_early(self, storage: int) -> None:
        pending = self.pending[storage]
        if pending.end - pending.start <= _SMALL_BYTES and len(pending.rows) <= 8:
            for row in pending.rows.values():
                _copy_through_host(pending.stored, row, pending.memory)
        else:
            _run(pending.stored, [pending])
        del self.pending[storage]


def _run(stored: Stored, storages: Sequence[_Pending]) -> None:
    for device in {item.memory.device for item in storages if item.memory.is_cuda}:
        torch.cuda.synchronize(device)
    for item in storages:
        if item.memory.is_cpu:
            _native.prefer_huge_pages(item.start, item.end)
    rows = [row for item in storages for row in item.rows.values()]
    _run_in_order(stored, rows, [item.memory for item in storages for _ in item.rows])


def _run_in_order(stored: Stored, rows: list[bytes], memories: list[torch.Tensor]) -> None:
    """The library refuses rows that overlap, of which the later must win, and memory that it
    cannot reach. Halving the list finds them."""
    try:
        stored.run(rows)
        return
    except (UsageError, DeviceError):
        pass
    if len(rows) == 1:
        _copy_through_host(stored, rows[0], memories[0])
        return
    half = len(rows) // 2
    _run_in_order(stored, rows[:half], memories[:half])
    _run_in_order(stored, rows[half:], memories[half:])


def _copy_through_host(stored: Stored, packed: bytes, memory: torch.Tensor) -> None:
    row = unpack(packed)
    dtype = _INTEGERS[row.element_bytes]
    values = torch.empty(row.shape, dtype=dtype, device="cpu")
    stored.run([pack(row.tensor, row.offset, row.strides, row.cast, values)])
    offset = (row.address - storage_address(memory)) // row.element_bytes
    into = torch.empty(0, dtype=dtype, device=memory.device)
    into.set_(memory.untyped_storage(), offset, row.shape, row.data_strides).copy_(values)
