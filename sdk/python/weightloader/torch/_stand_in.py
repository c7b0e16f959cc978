"""Tensors that have a shape and strides, and read their values only if something needs them.

A stand-in has two geometries. PyTorch sees the outer one, which is what a real tensor would have.
The inner one says where the same elements are in the stored tensor. They differ after a clone:

    stored [2, 3]          w.t()                  w.t().contiguous()
    a b c                  outer strides (1, 3)   outer strides (2, 1)
    d e f                  inner strides (1, 3)   inner strides (1, 3)
"""

from __future__ import annotations

import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from .._stored import Stored
from ._slices import pack, torch_form

#: Told of an operation on real values before it runs: its name, arguments and keywords.
Watcher: TypeAlias = Callable[[str, Sequence[Any], dict[str, Any]], None]

aten = torch.ops.aten
# Which elements these choose does not depend on the strides, so they apply to both geometries.
_VIEWS = {
    aten._unsafe_view,
    aten.alias,
    aten.detach,
    aten.expand,
    aten.permute,
    aten.select,
    aten.slice,
    aten.split,
    aten.split_with_sizes,
    aten.squeeze,
    aten.t,
    aten.transpose,
    aten.unbind,
    aten.unsqueeze,
    aten.view,
}
_reading = threading.Lock()


class Geometry(NamedTuple):
    shape: Sequence[int]
    strides: Sequence[int]
    offset: int


class Contents:
    """What a stand-in shares with its views, as real tensors share their storage."""

    __slots__ = ("dtype", "inner", "memory", "outer", "position", "stored", "watch")

    def __init__(
        self,
        stored: Stored,
        position: int,
        watch: Watcher,
        dtype: torch.dtype,
        outer: Geometry,
        inner: Geometry,
    ) -> None:
        self.stored, self.position, self.watch = stored, position, watch
        self.dtype, self.outer, self.inner = dtype, outer, inner  # dtype is the stored one
        #: Once it is read, the engine may change it, so nothing is taken from the file any more.
        self.memory: torch.UntypedStorage | None = None

    def read(self) -> torch.UntypedStorage:
        with _reading:
            if self.memory is None:
                shape, strides, _ = self.outer
                tensor = torch.empty_strided(shape, strides, dtype=self.dtype, device="cpu")
                self.stored.run(
                    [pack(self.position, self.inner.offset, self.inner.strides, 0, tensor)]
                )
                self.memory = tensor.untyped_storage()
            return self.memory


def _on_real(method: str) -> Callable[..., Any]:
    """For the methods that reach a tensor's memory without an operator."""
    return lambda self, *args, **kwargs: getattr(self.real_tensor(), method)(*args, **kwargs)


class StandIn(torch.Tensor):  # type: ignore[misc]
    contents: Contents
    inner: Geometry

    __torch_function__ = torch._C._disabled_torch_function_impl

    def real_tensor(self, inference: bool = False) -> torch.Tensor:
        """Reads all of the contents, unless that is done, and gives this view of them."""
        with torch.inference_mode(inference):
            return torch.empty(0, dtype=self.dtype, device="cpu").set_(
                self.contents.read(), self.storage_offset(), self.shape, self.stride()
            )

    def without_data(self, geometry: Geometry | None = None) -> torch.Tensor:
        shape, strides, offset = geometry or _geometry_of(self)
        size = offset + 1 + sum(count * step for count, step in zip(shape, strides, strict=True))
        return torch.empty(size, dtype=self.dtype, device="meta").as_strided(shape, strides, offset)

    def narrow(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Engines narrow nearly every weight, and the way through the dispatcher is slow."""
        if kwargs or [*map(type, args)] != [int, int, int] or self.contents.memory is not None:
            return super().narrow(*args, **kwargs)
        axis, start, length = args
        shape = list(self.inner.shape)
        if not (0 <= axis < len(shape) and 0 <= start <= start + length <= shape[axis]):
            return super().narrow(*args)
        with torch._C.DisableTorchFunction():
            seen = _geometry_of(self)
            shape[axis] = length
            outer, inner = (
                Geometry(shape, strides, offset + start * strides[axis])
                for _, strides, offset in (seen, self.inner)
            )
            return _make(self.contents, self.dtype, outer, inner)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        first = args[0] if args else None
        if type(first) is StandIn:
            if operator is aten.clone.default and first.contents.memory is None:
                return _clone(first, kwargs)
            if operator.overloadpacket in _VIEWS:
                views = _view(operator, first, args[1:], kwargs)
                if views is not None:
                    return views
        if operator is aten.copy_.default and args[0].is_meta:
            return operator(args[0], args[1].without_data())
        # In inference mode, operators such as reshape arrive whole.
        if torch.is_inference_mode_enabled():
            result = operator.decompose(*args, **kwargs)
            if result is not NotImplemented:
                return result
        return _compute(operator, args, kwargs)

    __array__ = _on_real("__array__")
    __deepcopy__ = _on_real("__deepcopy__")
    __dlpack__ = _on_real("__dlpack__")
    __reduce_ex__ = _on_real("__reduce_ex__")
    __repr__ = _on_real("__repr__")
    data_ptr = _on_real("data_ptr")
    numpy = _on_real("numpy")
    storage = _on_real("storage")
    tolist = _on_real("tolist")
    untyped_storage = _on_real("untyped_storage")


def _geometry_of(tensor: torch.Tensor) -> Geometry:
    return Geometry(tensor.shape, tensor.stride(), tensor.storage_offset())


def _make(contents: Contents, dtype: torch.dtype, outer: Geometry, inner: Geometry) -> StandIn:
    if (
        torch.is_inference_mode_enabled()
    ):  # a view may not be an inference tensor unless its base is
        with torch.inference_mode(False):
            return _make(contents, dtype, outer, inner)
    made: StandIn = torch.Tensor._make_wrapper_subclass(StandIn, *outer, dtype=dtype, device="cpu")
    made.contents, made.inner = contents, inner
    return made


def stand_in(stored: Stored, position: int, watch: Watcher) -> StandIn:
    dtype, shape = torch_form(stored.entries[position])
    whole = Geometry(shape, [math.prod(shape[axis + 1 :]) for axis in range(len(shape))], 0)
    return _make(Contents(stored, position, watch, dtype, whole, whole), dtype, whole, whole)


def _clone(original: StandIn, kwargs: dict[str, Any]) -> StandIn:
    outer = _geometry_of(aten.empty_like(original.without_data(), **kwargs))
    old = original.contents
    contents = Contents(old.stored, old.position, old.watch, old.dtype, outer, original.inner)
    return _make(contents, original.dtype, outer, original.inner)


def _view(operator: Any, base: StandIn, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """None if the result is no strided view of the stored tensor's elements."""
    outer = inner = operator(base.without_data(), *args, **kwargs)
    if base.contents.memory is None and base.contents.inner is not base.contents.outer:
        try:
            inner = operator(base.without_data(base.inner), *args, **kwargs)
        except RuntimeError:
            return None

    def wrap(seen: torch.Tensor, stored: torch.Tensor) -> StandIn:
        return _make(base.contents, seen.dtype, _geometry_of(seen), _geometry_of(stored))

    if isinstance(outer, torch.Tensor):
        return wrap(outer, inner) if outer.itemsize == base.itemsize else None
    return list(map(wrap, outer, inner))


def _compute(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    stand_ins: dict[int, tuple[torch.Tensor, StandIn]] = {}

    def make_real(tensor: StandIn) -> torch.Tensor:
        real = tensor.real_tensor()
        stand_ins[id(real)] = real, tensor
        return real

    real_args, real_kwargs = tree_map_only(StandIn, make_real, (args, kwargs))
    for watch in {tensor.contents.watch for _, tensor in stand_ins.values()}:
        watch(operator.overloadpacket.__name__, real_args, real_kwargs)
    result = operator(*real_args, **real_kwargs)
    if id(result) not in stand_ins:
        return result
    # It worked in place, and may have changed the shape, as squeeze_ does, or even the storage.
    changed = stand_ins[id(result)][1]
    if _geometry_of(changed) != _geometry_of(result) or changed.data_ptr() != result.data_ptr():
        old = changed.contents
        changed.contents = Contents(
            old.stored, old.position, old.watch, old.dtype, old.outer, old.inner
        )
        changed.contents.memory = result.untyped_storage()
        with torch._C._DisableTorchDispatch():
            aten.set_(
                changed,
                result.untyped_storage(),
                result.storage_offset(),
                result.shape,
                result.stride(),
            )
    return changed


def replace_stand_ins(root: torch.nn.Module) -> None:
    """Gives real tensors to modules that kept stand-ins as parameters, buffers or attributes."""
    replaced: dict[StandIn, torch.Tensor] = {}
    for module in root.modules():
        for slots in (module._parameters, module._buffers, vars(module)):
            for name, tensor in [item for item in slots.items() if type(item[1]) is StandIn]:
                if tensor not in replaced:
                    real = tensor.real_tensor()
                    if slots is module._parameters:
                        real = torch.nn.Parameter(real, tensor.requires_grad)
                    own = ("contents", "inner", "_is_param")
                    vars(real).update(item for item in vars(tensor).items() if item[0] not in own)
                    replaced[tensor] = real
                slots[name] = replaced[tensor]
