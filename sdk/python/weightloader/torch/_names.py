"""Pairs the tensors of a live module with those of a checkpoint."""

from __future__ import annotations

import difflib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from .._errors import ModelError
from .._tensors import Entry

# GPT-NeoX's head is `embed_out` on disk, and `lm_head` in the live model since transformers 5.
_SAME_MODULES = {"lm_head": "embed_out", "embed_out": "lm_head"}
_NAMES_SHOWN = 5


@dataclass
class Slot:
    """One live tensor: its names, which are several if it is tied, and the stored ones for them."""

    tensor: torch.Tensor
    names: list[str]
    stored: dict[str, Entry]


@dataclass
class Pairing:
    slots: list[Slot]  #: those that the checkpoint fills
    missing: list[str]  #: parameters that it does not
    unexpected: list[str]  #: stored tensors that have no place

    def require_complete(self, path: str) -> None:
        faults = []
        if self.missing:
            faults.append(f"it lacks {_listed(self.missing, self.unexpected)}")
        if self.unexpected:
            faults.append(f"the module has no place for {_listed(self.unexpected, [])}")
        if faults:
            raise ModelError(f"{path} does not fit the module: {'; '.join(faults)}")


def _listed(names: list[str], others: list[str]) -> str:
    shown = []
    for name in names[:_NAMES_SHOWN]:
        nearest = difflib.get_close_matches(name, others, n=1)
        shown.append(f"{name} (nearest: {nearest[0]})" if nearest else name)
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def _spellings(name: str, base_prefix: str) -> Iterator[str]:
    name = ".".join(part for part in name.split(".") if part != "_orig_mod")  # torch.compile's
    yield name
    first, dot, rest = name.partition(".")
    if first in _SAME_MODULES:
        yield _SAME_MODULES[first] + dot + rest
    if base_prefix:
        yield rest if first == base_prefix else f"{base_prefix}.{name}"


def pair(
    live: Mapping[str, torch.Tensor],
    entries: Mapping[str, Entry],
    optional: Collection[str] = (),
    base_prefix: str = "",
) -> Pairing:
    """Names in `optional` may be absent from the checkpoint. Shapes must agree."""
    slots: dict[int, Slot] = {}
    for name, tensor in live.items():
        slot = slots.setdefault(id(tensor), Slot(tensor, [], {}))
        slot.names.append(name)
        for spelling in (name, *_spellings(name, base_prefix)):
            if entry := entries.get(spelling):
                if entry.shape != tuple(tensor.shape):
                    raise ModelError(
                        f"{name} has the shape {list(tensor.shape)} in the module, "
                        f"but {list(entry.shape)} in the checkpoint"
                    )
                slot.stored[name] = entry
                break
    used = {entry.name for slot in slots.values() for entry in slot.stored.values()}
    used |= {entries[name].alias_of or name for name in used}
    unfilled = (slot.names[0] for slot in slots.values() if not slot.stored)
    return Pairing(
        [slot for slot in slots.values() if slot.stored],
        [name for name in unfilled if name not in optional],
        [name for name, entry in entries.items() if name not in used and not entry.alias_of],
    )


def pair_module(module: torch.nn.Module, entries: Mapping[str, Entry]) -> Pairing:
    """Buffers that the module computes itself are filled only where the checkpoint has them."""
    state = module.state_dict(keep_vars=True)
    live = {name: value for name, value in state.items() if isinstance(value, torch.Tensor)}
    buffers = {name for name, _ in module.named_buffers(remove_duplicate=False)}
    return pair(live, entries, buffers, getattr(module, "base_model_prefix", ""))
