"""Replicas each read a share of a model, and exchange the rest by collectives."""

from __future__ import annotations

import hashlib
import json
import mmap
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from .. import _native
from .._errors import OutOfMemoryError, ReplicaError, UsageError
from .._model import Model, Progress
from .._options import Options, PathLike, Report, member_of
from .._tensors import Entry, Tensor, Weights
from ._fill import Target, fill, merged, wait_for_devices

_Result = TypeVar("_Result")

_ALIGNMENT = 256
_BROADCAST_BYTES = 1 << 30
_SAMPLE_TENSORS = 4
_SAMPLE_FRACTION = 0.01  # of the model, for all replicas together


class Replicas:
    """Every member makes the same calls in the same order."""

    def __init__(self, group: dist.ProcessGroup) -> None:
        self.group = group
        self.position, self.size = member_of(group, "replica_group")

    def together(self, step: Callable[[], _Result]) -> _Result:
        """Runs a local step. If it fails on any member, all raise, and none waits for it."""
        try:
            result = step()
        except BaseException as error:
            with suppress(ReplicaError):
                self._gather(f"{type(error).__name__}: {error}")
            raise
        for position, failure in enumerate(self._gather(None)):
            if failure is not None:
                raise ReplicaError(f"replica {position} failed: {failure}")
        return result

    def fill(self, targets: Sequence[Target], progress: Progress | None) -> Report:
        """As the plain `fill`, but each tensor is read by one member."""
        self._require_same(_describe(targets), "names, shapes, dtypes, ranks or kinds of device")
        sample = self._sample(targets)
        readers = self._assign([target for target in targets if id(target) not in sample])
        own = [*sample.values(), *(target for target, by in readers if by == self.position)]

        def read() -> tuple[Report, bytes]:
            report = fill(own, progress)
            return report, b"".join(bytes(item.memory.tolist()) for item in sample.values())

        report, sampled = self.together(read)
        self._require_same(sampled, "weights")
        self._exchange(readers)
        wait_for_devices(targets)
        return report

    def _sample(self, targets: Sequence[Target]) -> dict[int, Target]:
        """A few small tensors that all read, so that two checkpoints of one shape are not mixed."""
        total = sum(target.entry.nbytes for target in targets)
        limit = min(total * _SAMPLE_FRACTION / self.size / _SAMPLE_TENSORS, 1 << 16)
        small = [target for target in targets if 0 < target.entry.nbytes <= limit]
        step = max(1, len(small) // _SAMPLE_TENSORS)
        return {id(target): target for target in small[::-step][:_SAMPLE_TENSORS]}

    def _assign(self, targets: Sequence[Target]) -> list[tuple[Target, int]]:
        """Largest first, each to the member that has the least to read."""
        loads = [0] * self.size
        readers = []
        for target in sorted(targets, key=lambda target: -target.entry.nbytes):
            reader = loads.index(min(loads))
            loads[reader] += target.entry.nbytes
            readers.append((target, reader))
        return readers

    def _exchange(self, readers: Sequence[tuple[Target, int]]) -> None:
        sources = dist.get_process_group_ranks(self.group)
        try:
            pending = [
                dist.broadcast(piece, sources[reader], self.group, async_op=True)
                for target, reader in readers
                if target.entry.nbytes
                for piece in target.memory.split(_BROADCAST_BYTES)
            ]
            for work in pending:
                work.wait()
        except RuntimeError as error:
            raise ReplicaError(f"the exchange between replicas failed: {error}") from error

    def _require_same(self, data: bytes, what: str) -> None:
        digests = self._gather(hashlib.sha256(data).hexdigest())
        for position, digest in enumerate(digests):
            if digest != digests[0]:
                raise ReplicaError(
                    f"replicas 0 and {position} differ in their {what}; every member of "
                    "replica_group must load the same part of the same model in the same way"
                )

    def _gather(self, value: str | None) -> list[str | None]:
        values: list[str | None] = [None] * self.size
        try:
            dist.all_gather_object(values, value, self.group)
        except RuntimeError as error:
            raise ReplicaError(f"a replica is gone or cannot be reached: {error}") from error
        return values


def _describe(targets: Sequence[Target]) -> bytes:
    def row(target: Target) -> tuple[Any, ...]:
        entry, info = target.entry, target.model.info
        part = entry.rank % (info["tp"] * info["pp"])
        return entry.name, entry.dtype, entry.shape, part, target.memory.device.type

    return repr([row(target) for target in targets]).encode()


def open_directly(path: PathLike, options: Options, feature: str) -> Model:
    if options.settings().get("server"):
        raise UsageError(f"{feature} reads the files itself, so it cannot be used with server")
    return Model(path, options)


def _allocate(size: int, device: str) -> torch.Tensor:
    size = max(size, 1)
    if device != "cpu":
        return torch.empty(size, dtype=torch.uint8, device=device)
    try:
        pages = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise OutOfMemoryError(f"cannot allocate {size} bytes of host memory: {error}") from None
    with suppress(OSError):  # huge pages fill several times faster, where the kernel has them
        pages.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(pages, dtype=torch.uint8)


def _place(model: Model, entries: Sequence[Entry]) -> tuple[list[Tensor], list[Target]]:
    """Allocates one block for each device. Collectives take only memory that PyTorch knows."""
    offsets, sizes = {}, dict.fromkeys((entry.device for entry in entries), 0)
    for entry in entries:
        if not entry.alias_of:
            offsets[entry.rank, entry.name] = sizes[entry.device]
            sizes[entry.device] += -(-entry.nbytes // _ALIGNMENT) * _ALIGNMENT
    blocks = {device: _allocate(size, device) for device, size in sizes.items()}
    owners = {device: _native.adopt(torch.to_dlpack(block)) for device, block in blocks.items()}

    tensors, targets = [], []
    for entry in entries:
        block, offset = blocks[entry.device], offsets[entry.rank, entry.alias_of or entry.name]
        placed = {"_address": block.data_ptr() + offset, "_owner": owners[entry.device]}
        tensors.append(Tensor(**vars(entry) | placed))
        if not entry.alias_of:
            targets.append(Target(model, entry, block[offset : offset + entry.nbytes]))
    return tensors, targets


def load_shared(
    path: PathLike,
    options: Mapping[str, object],
    tp_group: dist.ProcessGroup | None,
    replica_group: dist.ProcessGroup,
    progress: Progress | None,
) -> Weights:
    """`weightloader.load` with a replica group."""

    def prepare() -> tuple[Report, list[Tensor], list[Target]]:
        model = open_directly(path, Options(options, tp_group), "replica_group")
        _, report, rows = _native.plan(model.handle)
        return json.loads(report), *_place(model, [Entry(*row) for row in rows])

    start = time.perf_counter()
    replicas = Replicas(replica_group)
    info, tensors, targets = replicas.together(prepare)
    filled = replicas.fill(targets, progress)
    return Weights(tensors, merged(info, filled, time.perf_counter() - start))
