"""The layout that fits a live module, where the caller states none."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

from .._errors import ModelError
from .._model import Model
from .._options import Options, PathLike, Report

Result = TypeVar("Result")

# The options that decide which files are read and which plugin reads them.
_OF_FINDING = ("plugin", "plugin_dir", "root", "config", "allow_unused")


def in_live_layout(
    attempt: Callable[[dict[str, Any]], Result],
    model: PathLike,
    options: Mapping[str, object],
    stacked: bool,
) -> Result:
    """Calls `attempt` with the options and a layout. A model with no plugin keeps its stored names.

    `stacked` asks for the form that transformers 5 has in memory, rather than the published one.
    """
    if options.get("layout"):
        return attempt(dict(options))
    try:
        return attempt({**options, "layout": "transformers" if stacked else "hf"})
    except ModelError:
        if options.get("lora") or _describe(model, options)["plugin"]:
            raise
    return attempt({**options, "layout": "raw"})


def stacks_experts() -> bool:
    import transformers

    return int(transformers.__version__.split(".")[0]) >= 5


def brings_code(model: PathLike, options: Mapping[str, object]) -> bool:
    """A model's own code has the names of its files."""
    return bool(json.loads(_describe(model, options).get("config") or "{}").get("auto_map"))


def _describe(model: PathLike, options: Mapping[str, object]) -> Report:
    return Model(model, Options({key: options.get(key) for key in _OF_FINDING})).info
