"""What one tensor-parallel rank has: its fused tensors, the description, and an all-reduce."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, TypeVar

import torch
from torch import Tensor

Choice = TypeVar("Choice")


class UnsupportedError(Exception):
    """The comparison cannot be made, which says nothing about the plugin."""


@dataclass(frozen=True)
class Rank:
    tensors: Mapping[str, Tensor]
    model: Mapping[str, Any]
    position: int = 0
    tp: int = 1
    ep: int = 1
    all_reduce: Callable[[Tensor], Tensor] = lambda x: x
    prefix: str = ""
    used: set[str] = field(default_factory=set)

    def layer(self, number: int) -> Rank:
        """The same rank, with that layer's tensors and values in front."""
        own = {key: values[number] for key, values in self.model.get("per_layer", {}).items()}
        return replace(self, model={**self.model, **own}, prefix=f"layers.{number}.")

    def value(self, key: str, default: Any = None) -> Any:
        found = self.model.get(key)
        return default if found is None else found

    def choice(self, key: str, known: Mapping[str, Choice], default: str | None = None) -> Choice:
        found = self.value(key, default)
        if found not in known:
            raise UnsupportedError(f"the decoder knows no {key} {found!r}, only {', '.join(known)}")
        return known[found]

    def tensor(self, name: str) -> Tensor:
        name = self.prefix + name
        if name not in self.tensors:
            raise UnsupportedError(f"the decoder needs the tensor {name}, which the plugin lacks")
        self.used.add(name)
        return self.tensors[name]

    def has(self, role: str) -> bool:
        return f"{self.prefix}{role}.weight" in self.tensors

    def weight(self, role: str) -> Tensor:
        return self.tensor(f"{role}.weight")

    def bias(self, role: str, expert: int | None = None) -> Tensor | float:
        if f"{self.prefix}{role}.bias" not in self.tensors:
            return 0.0
        bias = self.tensor(f"{role}.bias")
        return bias if expert is None else bias[expert]

    def linear(self, x: Tensor, role: str) -> Tensor:
        return x @ self.weight(role) + self.bias(role)

    def summed_linear(self, x: Tensor, role: str) -> Tensor:
        """For a matrix that ranks divide by its inputs. Each of them holds the whole bias."""
        return self.all_reduce(x @ self.weight(role)) + self.bias(role)

    def look_up(self, tokens: Tensor, table: Tensor) -> Tensor:
        """Rows of a table that ranks divide by vocabulary."""
        mine = tokens // len(table) == self.position
        return self.all_reduce(table[tokens % len(table)] * mine[:, None])

    def normalise(self, x: Tensor, eps: float | None = None) -> Tensor:
        if self.choice("norm", {"rms": False, "layer": True}):
            x = x - x.mean(-1, keepdim=True)
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + (eps or self.model["norm_eps"]))

    def norm(self, x: Tensor, role: str, eps: float | None = None) -> Tensor:
        """A norm that the model lacks changes nothing."""
        if not self.has(role):
            return x
        scale = self.weight(role) + self.value("norm_offset", 0)
        return self.normalise(x, eps) * scale + self.bias(role)


def soft_cap(x: Tensor, cap: float | None) -> Tensor:
    return torch.tanh(x / cap) * cap if cap else x
