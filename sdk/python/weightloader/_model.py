"""An opened model: its headers are read, and its names and shapes are checked."""

from __future__ import annotations

import json
import os
from collections.abc import Callable
from typing import TypeAlias

from . import _native
from ._options import Options, PathLike, Report
from ._tensors import Entry

Progress: TypeAlias = Callable[[int, int], object]


class Model:
    def __init__(self, path: PathLike, options: Options) -> None:
        self.handle, report, rows = _native.open(os.fsencode(path), options.handle)
        self.info: Report = json.loads(report)
        self.entries = [Entry(*row) for row in rows]
