"""Fills the parameters of an existing module in place."""

from __future__ import annotations

import time
from collections.abc import Mapping

import torch
import torch.distributed as dist

from .._errors import ModelError, UsageError, emit_warnings
from .._model import Model, Progress
from .._options import Options, PathLike, Report
from .._tensors import Entry
from ._fill import Target, bytes_of, fill, merged, torch_dtype
from ._layouts import in_live_layout, stacks_experts
from ._names import Slot, pair, pair_module
from ._replicas import Replicas, open_directly

_CASTS = {torch.float16: "F16", torch.bfloat16: "BF16", torch.float32: "F32"}


class _Filling:
    """The reads that fill a module, and the copies that follow them."""

    def __init__(
        self, path: PathLike, options: Mapping[str, object], tp_group: dist.ProcessGroup | None
    ) -> None:
        self._path, self._options, self._tp_group = path, options, tp_group
        self.model = open_directly(path, Options(options, tp_group), "load_into")
        if len({entry.rank for entry in self.model.entries}) > 1:
            raise UsageError("load_into fills one rank; pass rank or tp_group")
        self.entries = _by_name(self.model)
        self._casts: dict[torch.dtype, tuple[Model, dict[str, Entry]]] = {}
        self.targets: list[Target] = []
        self._read: dict[tuple[str, torch.dtype], torch.Tensor] = {}
        self._copies: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._ties: list[tuple[list[str], torch.Tensor, torch.Tensor]] = []

    def add(self, slot: Slot) -> None:
        tensor = slot.tensor.detach()
        if tensor.is_meta or type(tensor) is not torch.Tensor or tensor.layout != torch.strided:
            raise UsageError(
                f"{slot.names[0]} has no plain memory to fill; give a module on the meta device "
                "some with to_empty(), and load before sharding or quantising"
            )
        first, *others = dict.fromkeys(item.alias_of or item.name for item in slot.stored.values())
        source = self._source(first, tensor, in_place=True)
        if source is not tensor:
            self._copies.append((tensor, source))
        for other in others:
            self._ties.append(([first, other], source, self._source(other, tensor, in_place=False)))

    def finish(self) -> None:
        for names, first, second in self._ties:
            if not torch.equal(bytes_of(first).cpu(), bytes_of(second).cpu()):
                raise ModelError(
                    f"the module ties {' and '.join(names)}, but {self._path} holds different "
                    "values for them; untie them in the module"
                )
        for tensor, source in self._copies:
            tensor.copy_(source)

    def _source(self, name: str, like: torch.Tensor, in_place: bool) -> torch.Tensor:
        """Where that stored tensor will be read to: `like` itself, if the library can write it."""
        if (name, like.dtype) not in self._read:
            model, entry = self._entry_as(name, like.dtype)
            reachable = like.is_contiguous() and like.device.type in ("cpu", "cuda")
            if not (in_place and reachable):
                like = torch.empty(like.shape, dtype=like.dtype, device="cpu")
            self.targets.append(Target(model, entry, bytes_of(like)))
            self._read[name, like.dtype] = like
        return self._read[name, like.dtype]

    def _entry_as(self, name: str, dtype: torch.dtype) -> tuple[Model, Entry]:
        """A model has one dtype setting, so it is opened once more for each cast."""
        model, entry = self.model, self.entries[name]
        if torch_dtype(entry.dtype) != dtype and dtype in _CASTS:
            if dtype not in self._casts:
                options = Options(self._options, self._tp_group)
                try:
                    options.set("dtype", dtype)
                except UsageError as error:
                    raise UsageError(f"{name} is {dtype} in the module: {error}") from None
                cast = Model(self._path, options)
                self._casts[dtype] = cast, _by_name(cast)
            model, entries = self._casts[dtype]
            entry = entries[name]
        if torch_dtype(entry.dtype) != dtype:
            raise ModelError(
                f"{name} is {entry.dtype} in {self._path} and {dtype} in the module; only floats "
                "are cast, and only to float16, bfloat16 or float32"
            )
        return model, entry


def _by_name(model: Model) -> dict[str, Entry]:
    return {entry.name: entry for entry in model.entries}


def load_into(
    module: torch.nn.Module | Mapping[str, torch.Tensor],
    model: PathLike,
    *,
    strict: bool = True,
    progress: Progress | None = None,
    tp_group: dist.ProcessGroup | None = None,
    replica_group: dist.ProcessGroup | None = None,
    **options: object,
) -> Report:
    """Reads `model` straight into a module's tensors, each in its own dtype and on its own device.

    Without `layout`, names are those of `hf`, or of `transformers` for one of its models. Nothing
    is written until every name and shape has been checked; after a later failure the contents are
    undefined.
    Returns the load's report, with the `missing` and `unexpected` names that `strict=False` allows.
    """

    def prepare() -> tuple[_Filling, Report, list[torch.Tensor]]:
        filling = in_live_layout(
            lambda settings: _Filling(model, settings, tp_group),
            model,
            options,
            stacked=type(module).__module__.startswith("transformers.") and stacks_experts(),
        )
        if isinstance(module, torch.nn.Module):
            pairing = pair_module(module, filling.entries)
        else:
            pairing = pair(module, filling.entries)
        if strict:
            pairing.require_complete(str(model))
        for slot in pairing.slots:
            filling.add(slot)
        names = {"missing": pairing.missing, "unexpected": pairing.unexpected}
        return filling, {**filling.model.info, **names}, [slot.tensor for slot in pairing.slots]

    start = time.perf_counter()
    replicas = None if replica_group is None else Replicas(replica_group)
    filling, info, written = replicas.together(prepare) if replicas else prepare()
    for tensor in written:  # so that autograd refuses a graph that saved the old values
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
    filled = (replicas.fill if replicas else fill)(filling.targets, progress)
    with torch.inference_mode():
        filling.finish()
    report = merged(info, filled, time.perf_counter() - start)
    emit_warnings(report["warnings"])
    return report
