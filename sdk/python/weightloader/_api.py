"""load, plan and summary."""

from __future__ import annotations

import json
import os
from typing import TYPE_CHECKING

from . import _native
from ._errors import emit_warnings
from ._model import Model, Progress
from ._options import Options, PathLike, Report
from ._tensors import HOST, Tensor, Weights

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def load(
    model: PathLike,
    *,
    progress: Progress | None = None,
    tp_group: ProcessGroup | None = None,
    replica_group: ProcessGroup | None = None,
    **options: object,
) -> Weights:
    """Loads a folder, a weights file, or an `org/name` in the local Hugging Face cache.

    With `server=SOCKET`, attaches to the copy that `loader serve` holds.

    `progress(done, total)` is called with bytes, on this thread; it cancels the load by raising or
    by returning False. `tp_group` sets tp and the rank. The members of `replica_group` must all
    make this call: each reads a share, and they exchange the rest.
    """
    if replica_group is not None:
        from .torch._replicas import load_shared

        weights = load_shared(model, options, tp_group, replica_group, progress)
    else:
        weights = _load_alone(model, Options(options, tp_group), progress)
    emit_warnings(weights.info.get("warnings", ()))
    return weights


def _load_alone(model: PathLike, options: Options, progress: Progress | None) -> Weights:
    attached = bool(options.settings().get("server"))
    if attached:
        owner, report, rows = _native.attach(os.fsencode(model), options.handle, progress)
    else:
        owner, report, rows = _native.load(_native.plan(Model(model, options).handle)[0], progress)
    tensors = (Tensor(*row, owner, read_only=attached and row[-1] != HOST) for row in rows)
    return Weights(tensors, json.loads(report))


def plan(model: PathLike, *, tp_group: ProcessGroup | None = None, **options: object) -> Report:
    """What `loader plan --json` prints, `device_map` among it. Reads no weights."""
    opened = Model(model, Options(options, tp_group))
    report: Report = json.loads(_native.plan(opened.handle)[1])
    emit_warnings(report.get("warnings", ()))
    return report


def summary(model: PathLike, *, tp_group: ProcessGroup | None = None, **options: object) -> Report:
    """What `loader summary --json` prints. Reads no weights."""
    opened = Model(model, Options(options, tp_group))
    report: Report = json.loads(_native.summary(opened.handle))
    emit_warnings(opened.info.get("warnings", ()))
    return report
