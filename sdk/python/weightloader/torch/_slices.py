"""Reads views of stored tensors into PyTorch's memory."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch

from .._errors import ModelError
from .._options import PathLike
from .._stored import Stored
from .._tensors import HOST, Entry
from ._fill import torch_dtype

#: The library's casts, numbered as in native/slices.c; 0 moves bits.
CASTS = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
_HEADER_FIELDS = 8
_BATCH_BYTES = 64 << 20


class Row(NamedTuple):
    """A packed slice, taken apart again."""

    tensor: int
    offset: int
    cast: int
    address: int
    span: int
    device: int
    element_bytes: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    data_strides: tuple[int, ...]


@cache
def _layout(ndim: int) -> struct.Struct:
    return struct.Struct(f"{_HEADER_FIELDS + 3 * ndim}q")


def span_of(tensor: torch.Tensor) -> int:
    """Bytes from the first element to the end of the last."""
    if tensor.is_contiguous():
        return int(tensor.nbytes)
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return int((last + 1) * tensor.itemsize)


def pack(tensor: int, offset: int, strides: Sequence[int], cast: int, into: torch.Tensor) -> bytes:
    """The slice that fills `into` from that view of the stored tensor at position `tensor`."""
    device = HOST if into.is_cpu else into.get_device()
    shape = into.shape
    header = tensor, offset, cast, into.data_ptr(), span_of(into), device, into.itemsize, len(shape)
    return _layout(len(shape)).pack(*header, *shape, *strides, *into.stride())


def unpack(row: bytes) -> Row:
    numbers = struct.unpack(f"{len(row) // 8}q", row)
    ndim, axes = numbers[_HEADER_FIELDS - 1], numbers[_HEADER_FIELDS:]
    return Row._make((*numbers[: _HEADER_FIELDS - 1], *(axes[i * ndim :][:ndim] for i in range(3))))


def torch_form(entry: Entry) -> tuple[torch.dtype, tuple[int, ...]]:
    """PyTorch counts pairs of 4-bit floats."""
    dtype, shape = torch_dtype(entry.dtype), entry.shape
    if entry.dtype == "F4" and shape and shape[-1] % 2 == 0:
        dtype, shape = getattr(torch, "float4_e2m1fn_x2", None), (*shape[:-1], shape[-1] // 2)
    if dtype is None:
        raise ModelError(f"{entry.name} is {entry.dtype}, which PyTorch does not have")
    return dtype, shape


def _read_whole(stored: Stored, positions: list[int]) -> list[tuple[str, torch.Tensor]]:
    tensors, rows = [], []
    for position in positions:
        dtype, shape = torch_form(stored.entries[position])
        tensor = torch.empty(shape, dtype=dtype, device="cpu")
        tensors.append((stored.entries[position].name, tensor))
        rows.append(pack(position, 0, tensor.stride(), 0, tensor))
    stored.run(rows)
    return tensors


def _batches(stored: Stored, positions: list[int]) -> Iterator[list[int]]:
    batch: list[int] = []
    size = 0
    for position in positions:
        size += stored.entries[position].nbytes
        if batch and size > _BATCH_BYTES:
            yield batch
            batch, size = [], stored.entries[position].nbytes
        batch.append(position)
    if batch:
        yield batch


def _stream(stored: Stored, positions: list[int]) -> Iterator[tuple[str, torch.Tensor]]:
    for batch in _batches(stored, positions):
        tensors = _read_whole(stored, batch)[::-1]
        while tensors:
            yield tensors.pop()


def iter_tensors(
    model: PathLike, keep: Callable[[str], object] | None = None, **options: object
) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives (name, tensor) for each stored tensor whose name `keep` accepts, sorted by name.

    It reads 64 MiB ahead, or one tensor if that is larger. Each tensor has its own host memory.
    """
    stored = Stored(model, options)
    kept = [at for at in stored.by_name() if keep is None or keep(stored.entries[at].name)]
    return _stream(stored, kept)
