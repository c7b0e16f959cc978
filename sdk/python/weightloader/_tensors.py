"""Loaded tensors, which other libraries take through DLPack."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import NoReturn

from . import _native
from ._options import Report

HOST = -1
_DLPACK_CPU, _DLPACK_CUDA = 1, 2

# DLPack's code, bits and lanes. The 6-bit floats are absent: no consumer reads them packed.
_DLPACK_TYPES = {
    **{f"I{bits}": (0, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"U{bits}": (1, bits, 1) for bits in (8, 16, 32, 64)},
    **{f"F{bits}": (2, bits, 1) for bits in (16, 32, 64)},
    "BF16": (4, 16, 1),
    "C64": (5, 64, 1),
    "BOOL": (6, 8, 1),
    "F8_E4M3": (10, 8, 1),
    "F8_E4M3FNUZ": (11, 8, 1),
    "F8_E5M2": (12, 8, 1),
    "F8_E5M2FNUZ": (13, 8, 1),
    "F8_E8M0": (14, 8, 1),
    "F4": (17, 4, 2),
}


@dataclass(frozen=True, eq=False)
class Entry:
    """A tensor of a model or a plan."""

    name: str
    dtype: str  #: as safetensors spells it: "BF16", "F32", ...
    shape: tuple[int, ...]
    rank: int
    nbytes: int
    alias_of: str | None  #: for a tied head, the tensor whose memory it shares
    _address: int = field(repr=False)
    _device: int = field(repr=False)

    @property
    def device(self) -> str:
        """As PyTorch spells it: "cpu" or "cuda:N"."""
        return "cpu" if self._device == HOST else f"cuda:{self._device}"


@dataclass(frozen=True, eq=False)
class Tensor(Entry):
    """Row-major memory for `torch.from_dlpack`, `numpy.from_dlpack` and their like.

    The memory of a load is freed when no Tensor, and no array made from one, is left.
    """

    _owner: _native.Handle = field(repr=False)
    read_only: bool = False  #: true of GPU memory that a server holds

    def data_ptr(self) -> int:
        """The address on `device`."""
        return self._address

    def as_bytes(self) -> Tensor:
        """The same memory as a vector of U8, for consumers that lack the dtype."""
        return replace(self, dtype="U8", shape=(self.nbytes,))

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CPU, 0) if self._device == HOST else (_DLPACK_CUDA, self._device)

    def __dlpack__(
        self,
        *,
        stream: object = None,  # a load leaves no work pending, so any stream may go ahead
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        device = self.__dlpack_device__()
        if dl_device is not None and tuple(dl_device) != device:
            raise BufferError(f"{self.name} is on {self.device}; take it there, then move it")
        if copy and self._device != HOST:
            raise BufferError(f"{self.name} is on {self.device}; take it as it is, then copy it")
        dtype, shape = self._dlpack_layout()
        versioned = max_version is not None and max_version[0] >= 1
        flags = (versioned, self.read_only, bool(copy))
        return _native.to_dlpack(
            self._owner, self._address, self.nbytes, device, dtype, shape, *flags
        )

    def _dlpack_layout(self) -> tuple[tuple[int, int, int], tuple[int, ...]]:
        if self.dtype.startswith(("Q", "IQ", "MXFP4")) and self.nbytes:  # ggml's blocks, as bytes
            rows = self.shape[:-1]
            return _DLPACK_TYPES["U8"], (*rows, self.nbytes // math.prod(rows))
        dtype = _DLPACK_TYPES.get(self.dtype)
        if dtype is not None:
            lanes = dtype[2]
            if lanes == 1:
                return dtype, self.shape
            if self.shape and self.shape[-1] % lanes == 0:
                return dtype, (*self.shape[:-1], self.shape[-1] // lanes)
        raise BufferError(
            f"DLPack cannot describe {self.name} ({self.dtype} {list(self.shape)}); use as_bytes()"
        )

    def __reduce__(self) -> NoReturn:
        raise TypeError("a Tensor is an address in this process; pickle an array made from it")


class Weights(Mapping[str, Tensor]):
    """The tensors of one rank by name: the only rank that was loaded, or else the lowest."""

    def __init__(self, tensors: Iterable[Tensor], info: Report, rank: int | None = None) -> None:
        self._all = list(tensors)
        #: What `loader load --json` prints.
        self.info = info
        #: Every rank that this load holds.
        self.ranks = sorted({tensor.rank for tensor in self._all}) or [0]
        self.rank = self.ranks[0] if rank is None else rank
        self._by_name = {tensor.name: tensor for tensor in self._all if tensor.rank == self.rank}

    def of_rank(self, rank: int) -> Weights:
        """The tensors of another rank that this load holds."""
        if rank not in self.ranks:
            raise KeyError(f"rank {rank} was not loaded; these were: {self.ranks}")
        return Weights(self._all, self.info, rank)

    def __getitem__(self, name: str) -> Tensor:
        return self._by_name[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._by_name)

    def __len__(self) -> int:
        return len(self._by_name)

    def __repr__(self) -> str:
        return f"<Weights: {len(self)} tensors of rank {self.rank}, {self.info['layout']} layout>"
