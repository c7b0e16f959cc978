"""Python values as the command line's options."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any, TypeAlias

from . import _native
from ._errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

PathLike: TypeAlias = str | os.PathLike[str]
Report: TypeAlias = dict[str, Any]

_REPEATABLE = {"plugin_dir", "root", "config"}


class Options:
    """An ldr_options. The library checks every key and value."""

    def __init__(self, values: Mapping[str, object], tp_group: ProcessGroup | None = None) -> None:
        self.handle = _native.options()
        for key, value in values.items():
            repeated = key in _REPEATABLE and isinstance(value, list | tuple)
            for item in value if repeated and isinstance(value, Iterable) else [value]:
                if item is not None:
                    self.set(key, item)
        if tp_group is not None:
            self._join(tp_group, values.get("rank"))

    def set(self, key: str, value: object) -> None:
        text = os.fsencode(_spell(key, value))
        if b"\0" in text:
            raise UsageError(f"the value of {key} holds a NUL character")
        _native.set_option(self.handle, key, text)

    def settings(self) -> Report:
        report: Report = json.loads(_native.settings(self.handle))
        return report

    def _join(self, group: ProcessGroup, stated_rank: object) -> None:
        """Takes tp and the rank from a process group."""
        import torch.distributed as dist

        position, size = member_of(group, "tp_group")
        try:
            self.set("tp", size)
        except UsageError as error:
            raise UsageError(f"tp_group has {size} processes, which sets tp: {error}") from None
        if stated_rank is not None:
            rank = int(str(stated_rank))
        else:
            # The group does not say which stage this is; the global rank does.
            rank = dist.get_rank() if self.settings()["pp"] > 1 else position
            self.set("rank", rank)
        if rank % size != position:
            raise UsageError(
                f"rank {rank} has tensor-parallel position {rank % size}, but this process is "
                f"number {position} of tp_group; pass rank=stage * tp + position"
            )


def member_of(group: ProcessGroup, argument: str) -> tuple[int, int]:
    """This process's number in a group, and the group's size."""
    import torch.distributed as dist

    position = dist.get_rank(group)
    if position < 0:
        raise UsageError(f"this process is not a member of {argument}")
    return position, dist.get_world_size(group)


def _spell(key: str, value: object) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, bytes | os.PathLike):
        return os.fsdecode(value)
    if isinstance(value, Mapping):
        if key == "config":
            return json.dumps(dict(value))
        return ",".join(f"{device}={size}" for device, size in value.items())
    if isinstance(value, list | tuple):
        items = ",".join(map(str, value))
        return f"cuda:{items}" if key == "device" else items
    if key == "device" and isinstance(value, int):
        return f"cuda:{value}"
    if key == "dtype":  # torch.float16, numpy.float16 or their names
        return str(getattr(value, "__name__", value)).removeprefix("torch.")
    return str(value)
