"""Tensors that have a shape and strides, and read their values only if something needs them.

A stand-in has two geometries. PyTorch sees the outer one, which is what a real tensor would have.
The inner one says where the same elements are in the stored tensor. They differ after a clone:

    stored [2, 3]          w.t()                  w.t().contiguous()
    a b c                  outer strides (1, 3)   outer strides (2, 1)
    d e f                  inner strides (1, 3)   inner strides (1, 3)
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

import torch
from torch.utils._pytree import tree_map_only

from .._stored import Stored
from ._slices import pack, torch_form

#: Told of an operation on real values before it runs: its name, arguments and keywords.
Watcher: TypeAlias = Callable[[str, Sequence[Any], dict[str, Any]], None]
#: Shape, strides and offset.
Geometry: TypeAlias = tuple[torch.Size, tuple[int, ...], int]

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
_CPU = torch.device("cpu")
_make_wrapper = torch.Tensor._make_wrapper_subclass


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
                _, stored_strides, offset = self.inner
                self.stored.run([pack(self.position, offset, stored_strides, 0, tensor)])
                self.memory = tensor.untyped_storage()
            return self.memory


def _on_real(method: str) -> Callable[..., Any]:
    """For the methods that reach a tensor's memory without an operator."""
    return lambda self, *args, **kwargs: getattr(self.real_tensor(), method)(*args, **kwargs)


def _narrowed(geometry: Geometry, axis: int, start: int, length: int) -> Geometry:
    shape, strides, offset = geometry
    if length == shape[axis]:
        return geometry
    narrow = torch.Size((*shape[:axis], length, *shape[axis + 1 :]))
    return narrow, strides, offset + start * strides[axis]


def _unsqueezed(geometry: Geometry) -> Geometry:
    shape, strides, offset = geometry
    return torch.Size((1, *shape)), (shape[0] * strides[0], *strides), offset


def _selected(geometry: Geometry, index: int) -> Geometry:
    shape, strides, offset = geometry
    return shape[1:], strides[1:], offset + index * strides[0]


class StandIn(torch.Tensor):  # type: ignore[misc]
    """An engine may have 100,000 of these. What it does with each is answered here directly: the
    way through PyTorch's dispatcher and back costs ten times as much."""

    __slots__ = ("contents", "dtype", "inner", "ndim", "outer", "shape")
    contents: Contents
    dtype: torch.dtype
    inner: Geometry
    ndim: int
    outer: Geometry
    shape: torch.Size
    device = _CPU

    __torch_function__ = torch._C._disabled_torch_function_impl

    def real_tensor(self, inference: bool = False) -> torch.Tensor:
        """Reads all of the contents, unless that is done, and gives this view of them."""
        with torch.inference_mode(inference):
            shape, strides, offset = self.outer
            tensor = torch.empty(0, dtype=self.dtype, device="cpu")
            return tensor.set_(self.contents.read(), offset, shape, strides)

    def without_data(self, geometry: Geometry | None = None) -> torch.Tensor:
        shape, strides, offset = geometry or self.outer
        size = offset + 1 + sum(count * step for count, step in zip(shape, strides, strict=True))
        return torch.empty(size, dtype=self.dtype, device="meta").as_strided(shape, strides, offset)

    def follow(self, real: torch.Tensor) -> None:
        """After PyTorch has given it that tensor's geometry. Its earlier views stay as they are."""
        self.outer = self.inner = geometry = _geometry_of(real)
        self.dtype, self.shape, self.ndim = real.dtype, real.shape, real.ndim
        old = self.contents
        self.contents = Contents(old.stored, old.position, old.watch, old.dtype, geometry, geometry)
        self.contents.memory = real.untyped_storage()

    @property
    def data(self) -> torch.Tensor:
        return super().data

    @data.setter
    def data(self, tensor: torch.Tensor) -> None:
        real = tensor.real_tensor() if type(tensor) is StandIn else tensor
        torch.Tensor.data.__set__(self, real)
        self.follow(real)

    def dim(self) -> int:
        return self.ndim

    def narrow(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        if len(args) == 3 and not kwargs:
            axis, start, length = args
            plain = type(axis) is type(start) is type(length) is int and 0 <= axis < self.ndim
            if plain and 0 <= start <= start + length <= self.shape[axis]:
                return self._derive(_narrowed, axis, start, length)
        return super().narrow(*args, **kwargs)

    def unsqueeze(self, dim: Any) -> torch.Tensor:
        if type(dim) is int and dim == 0 < self.ndim:
            return self._derive(_unsqueezed)
        return super().unsqueeze(dim)

    def unbind(self, dim: Any = 0) -> Any:
        if type(dim) is int and dim == 0 < self.ndim:
            return tuple([self._derive(_selected, index) for index in range(self.shape[0])])
        return super().unbind(dim)

    def _derive(self, view: Callable[..., Geometry], *args: int) -> StandIn:
        outer = view(self.outer, *args)
        same = self.inner is self.outer or self.contents.memory is not None
        return _make(self.contents, self.dtype, outer, outer if same else view(self.inner, *args))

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
    return tensor.size(), tensor.stride(), tensor.storage_offset()


def _make(contents: Contents, dtype: torch.dtype, outer: Geometry, inner: Geometry) -> StandIn:
    if torch.is_inference_mode_enabled():  # a view may be an inference tensor only if its base is
        with torch.inference_mode(False):
            return _make(contents, dtype, outer, inner)
    shape, strides, offset = outer
    made: StandIn = _make_wrapper(StandIn, shape, strides, offset, None, dtype, device=_CPU)
    made.contents, made.outer, made.inner = contents, outer, inner
    made.dtype, made.shape, made.ndim = dtype, shape, len(shape)
    return made


@lru_cache(maxsize=1024)
def _contiguous(shape: tuple[int, ...]) -> Geometry:
    return _geometry_of(torch.empty(shape, device="meta"))


def stand_in(stored: Stored, position: int, watch: Watcher) -> StandIn:
    dtype, shape = torch_form(stored.entries[position])
    whole = _contiguous(shape)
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
    if changed.outer != _geometry_of(result) or changed.data_ptr() != result.data_ptr():
        with torch._C._DisableTorchDispatch():
            aten.set_(
                changed,
                result.untyped_storage(),
                result.storage_offset(),
                result.shape,
                result.stride(),
            )
        changed.follow(result)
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
                    vars(real).update(vars(tensor))
                    vars(real).pop("_is_param", None)
                    replaced[tensor] = real
                slots[name] = replaced[tensor]
