"""A checkpoint's tensors as they are stored, in its files or in a server's memory."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping

from . import _native
from ._errors import LoaderError, UsageError, emit_warnings
from ._options import Options, PathLike, Report
from ._tensors import Entry


def _raw(options: Mapping[str, object]) -> dict[str, object]:
    if options.get("layout") not in (None, "raw"):
        raise UsageError(f"tensors are read as stored here, not in the layout {options['layout']}")
    return {**options, "layout": "raw"}


class Stored:
    """With `server`, it attaches to that copy; if it cannot, it warns and opens the files."""

    def __init__(self, path: PathLike, options: Mapping[str, object]) -> None:
        self._options = Options(_raw(options))
        settings = self._options.settings()
        attached = (
            self._attach(path, options, settings["server"]) if settings.get("server") else None
        )
        self._handle, report, rows = attached or _native.open(
            os.fsencode(path), self._options.handle
        )
        self.info: Report = json.loads(report)
        self.entries = [Entry(*row) for row in rows]
        #: Its values are computed, so a cast would skip their rounding to the entry's dtype.
        self.computed = bool(
            settings["lora"] or settings["dequantize"] or settings["dtype"] != "auto"
        )
        self.bytes_read: int = self.info.get("bytes_read", 0)
        emit_warnings(self.info.get("warnings", ()))

    @staticmethod
    def _attach(
        path: PathLike, options: Mapping[str, object], server: str
    ) -> _native.Described | None:
        on_host = Options({**_raw(options), "device": "cpu"})
        try:
            return _native.attach(os.fsencode(path), on_host.handle, None)
        except LoaderError as error:
            emit_warnings([f"reading the files, as the server at {server} failed: {error}"])
            return None

    def by_name(self) -> list[int]:
        """The entries' positions in the order of their names, as safetensors lists them."""
        names = [entry.name for entry in self.entries]
        return sorted(range(len(names)), key=names.__getitem__)

    def run(self, slices: list[bytes]) -> None:
        """Runs rows in the form that native/slices.c describes."""
        report = json.loads(
            _native.load_slices(self._handle, self._options.handle, b"".join(slices))
        )
        self.bytes_read += report["bytes_read"]
        # Each call repeats the configuration's warnings.
        known = self.info.get("warnings", ())
        emit_warnings(warning for warning in report["warnings"] if warning not in known)


def list_tensors(model: PathLike, **options: object) -> dict[str, Entry]:
    """The stored tensors by name, with their dtypes and shapes. Reads only headers."""
    _, report, rows = _native.open(os.fsencode(model), Options(_raw(options)).handle)
    emit_warnings(json.loads(report).get("warnings", ()))
    return {row[0]: Entry(*row) for row in rows}
