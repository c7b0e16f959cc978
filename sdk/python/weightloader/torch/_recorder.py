"""Lets an engine's own load_weights say where each weight goes, then reads them all at once."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from numbers import Integral
from types import EllipsisType, NoneType, TracebackType
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._options import PathLike, Report
from .._stored import Stored
from ._coverage import Coverage, Gap, unfilled_error
from ._notes import Notes, storage_address
from ._slices import CASTS, pack, span_of
from ._stand_in import StandIn, replace_stand_ins, stand_in

# None of these touches the elements of the tensor that it is called on.
_PROPERTIES = "T data device dtype is_cpu is_cuda is_meta itemsize layout mT nbytes ndim shape"
_QUERIES = "__len__ dim element_size is_contiguous is_floating_point numel size stride"
_VIEW_NAMES = (
    "chunk detach expand narrow permute select split squeeze t transpose unbind unflatten "
    "unsqueeze view"
)
_DESCRIPTIONS = {
    *(getattr(Tensor, name).__get__ for name in _PROPERTIES.split()),
    *(getattr(Tensor, name) for name in _QUERIES.split()),
}
_VIEWS = {
    getattr(owner, name)
    for name in _VIEW_NAMES.split()
    for owner in (Tensor, torch)
    if hasattr(owner, name)
}
_NUMBERS = frozenset([int])
_COPY, _GET_ITEM, _SET_ITEM = Tensor.copy_, Tensor.__getitem__, Tensor.__setitem__
_SET_DATA = Tensor.data.__set__
# These write every element of their first argument, and read none.
_OVERWRITES = {"copy_", "fill_", "zero_", "constant_", "normal_", "uniform_", "kaiming_uniform_"}


def _is_basic(index: object) -> bool:
    """Whether indexing with it gives a view."""
    if type(index) is tuple:
        return all(map(_is_basic, index))
    if type(index) is slice:
        return not any(isinstance(end, Tensor) for end in (index.start, index.stop, index.step))
    if type(index) in (int, NoneType, EllipsisType):
        return True
    return type(index) is not bool and isinstance(index, Integral)


def _tensors_in(values: Iterable[object]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            if type(value) is not StandIn:
                yield value
        elif isinstance(value, list | tuple):
            yield from _tensors_in(value)
        elif isinstance(value, slice):
            yield from _tensors_in((value.start, value.stop, value.step))


def _is_ordinary(tensor: Tensor) -> bool:
    """False for a subclass that may give operations another meaning."""
    kind = type(tensor)
    if kind is Tensor:
        return True
    hook = getattr(kind.__torch_function__, "__func__", kind.__torch_function__)
    usual = Tensor.__torch_function__.__func__, torch.nn.Parameter.__torch_function__
    return hook in usual and kind.__torch_dispatch__ is Tensor.__torch_dispatch__


def _is_reachable(tensor: Tensor) -> bool:
    """Whether the library can write it, with the result that PyTorch's copy_ would have."""
    return bool(
        _is_ordinary(tensor)
        and (tensor.is_cpu or (tensor.is_cuda and torch.version.hip is None))
        and tensor.layout is torch.strided
        and not (tensor.requires_grad and torch.is_grad_enabled())
        and not (tensor.is_conj() or tensor.is_neg())
        and not torch._C._len_torch_dispatch_stack()  # such a mode expects to see the copy
    )


class _Watch(TorchFunctionMode):  # type: ignore[misc]
    """Sees each call that this thread makes to PyTorch."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.notes, self.coverage = Notes(), Coverage(module)

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if function in _DESCRIPTIONS:
            return function(*args, **kwargs) if kwargs else function(*args)
        kwargs = kwargs or {}
        if function in _VIEWS:
            if kwargs or not _NUMBERS.issuperset(map(type, args[1:])):
                for tensor in _tensors_in((*args[1:], *kwargs.values())):
                    self.notes.run_before_use(tensor)
        elif function is _COPY and len(args) > 1 and self._note(args[0], args[1]):
            return args[0]
        elif function is _SET_ITEM and _is_basic(args[1]):
            into = args[0][args[1]]
            if _is_ordinary(args[0]) and self._note(into, args[2]):
                return None
            self.before("copy_", (into, args[2]), kwargs)
        elif function is not _GET_ITEM or not (type(args[1]) is int or _is_basic(args[1])):
            if function == _SET_DATA and type(args[1]) is StandIn:
                args = args[0], args[1].real_tensor(args[0].is_inference())
            self.before(getattr(function, "__name__", ""), args, kwargs)
        return function(*args, **kwargs)

    def before(self, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        """Runs the notes that an operation depends on, and counts what it is about to write."""
        name = name.partition(".")[0]  # an operator's overload
        first = args[0] if args else kwargs.get("tensor")  # as torch.nn.init passes it
        overwritten = first if name in _OVERWRITES else None
        if self.notes.pending:
            for tensor in _tensors_in((*args, *kwargs.values())):
                self.notes.run_before_use(tensor, only_its_elements=tensor is overwritten)
        if name == "__setitem__" or name.startswith(("index_put_", "index_copy_", "scatter_")):
            overwritten = first  # which of its elements is not worked out
        for tensor in _tensors_in((overwritten, kwargs.get("out"))):
            self.coverage.add_tensor(tensor)

    def _note(self, into: Tensor, source: object) -> bool:
        """False if the copy has to run now."""
        if type(source) is not StandIn or not _is_reachable(into):
            return False
        contents, (shape, strides, offset) = source.contents, source.inner
        if contents.memory is not None:
            return False
        cast = 0
        if into.dtype is not source.dtype:
            exact = source.dtype is contents.dtype and not contents.stored.computed
            if not (exact and source.dtype in CASTS and (cast := CASTS.get(into.dtype, 0))):
                return False
        if shape != into.shape:
            try:
                strides = source.without_data(source.inner).expand(into.shape).stride()
            except RuntimeError:
                return False
        if nbytes := into.nbytes:
            storage, start = storage_address(into), into.data_ptr()
            end = start + span_of(into)
            row = pack(contents.position, offset, strides, cast, into)
            self.notes.add(contents.stored, row, into, storage, start, end)
            self.coverage.add(storage, start, end, nbytes)
        return True


class Recorder:
    """Fills a module through the engine's own loading code, and reads only what that code takes.

        with Recorder(engine) as recorder:
            engine.load_weights(recorder.stand_ins("model"))

    A stand-in has no data. Its copy into a real tensor is noted, and the notes run as one load at
    the end of the block. Any other use of it reads that one tensor, and any use of a tensor with
    notes pending runs them first.

    A parameter that nothing filled is then a ModelError, unless its name matches a shell pattern in
    `optional`. With `strict=False` it is only listed in `gaps`.
    """

    def __init__(
        self, module: torch.nn.Module, *, optional: Iterable[str] = (), strict: bool = True
    ) -> None:
        self._module, self._strict = module, strict
        self._optional = [optional] if isinstance(optional, str) else list(optional)
        self._watch = _Watch(module)
        self._opened: list[Stored] = []
        self.gaps: list[Gap] = []
        #: After the block: `bytes_read` from storage, `seconds`, and whether a `server` was used.
        self.report: Report = {}

    def stand_ins(
        self, model: PathLike, keep: Callable[[str], object] | None = None, **options: object
    ) -> Iterator[tuple[str, Tensor]]:
        """Gives (name, stand-in) for each stored tensor whose name `keep` accepts, by name."""
        stored, before = Stored(model, options), self._watch.before
        self._opened.append(stored)
        named = ((stored.entries[position].name, position) for position in stored.by_name())
        return (
            (name, stand_in(stored, at, before)) for name, at in named if not keep or keep(name)
        )

    def __enter__(self) -> Recorder:
        self._started = time.perf_counter()
        self._watch.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self._watch.__exit__(kind, error, traceback)
        try:
            if error is None:
                self._finish()
        finally:  # lets go of the files, or of the server
            self._watch.notes.pending.clear()
            self._opened.clear()

    def _finish(self) -> None:
        self._watch.notes.run_all()
        replace_stand_ins(self._module)
        self.report = {
            "bytes_read": sum(stored.bytes_read for stored in self._opened),
            "seconds": time.perf_counter() - self._started,
            "server": any("server" in stored.info for stored in self._opened),
        }
        self.gaps = [
            gap
            for gap in self._watch.coverage.gaps()
            if not any(fnmatchcase(gap.name, pattern) for pattern in self._optional)
        ]
        if self.gaps and self._strict:
            raise unfilled_error(self.gaps, "list them in `optional`")
