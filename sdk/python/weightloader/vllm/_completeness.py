"""Tells a missing weight from memory that vLLM leaves unwritten on purpose."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.layers.vocab_parallel_embedding import VocabParallelEmbedding

from ..torch._coverage import Gap, unfilled_error

_WEIGHT_SCALES = ("scales", "weight_scale", "weight_scale_inv")


class ZeroedMemory(TorchFunctionMode):  # type: ignore[misc]
    """Notes the memory that starts as zeros while a model is built. Padding does."""

    def __init__(self) -> None:
        super().__init__()
        self._addresses: set[int] = set()

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        result = function(*args, **kwargs or {})
        if function in (torch.zeros, torch.zeros_like, torch.Tensor.zero_):
            self._addresses.add(result.data_ptr())
        elif function is torch.empty:  # which may reuse freed zeros
            self._addresses.discard(result.data_ptr())
        return result

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.data_ptr() in self._addresses


def _pads_experts(module: torch.nn.Module) -> bool:
    config = getattr(module, "moe_config", None)
    sizes = ("hidden_dim", "intermediate_size_per_partition")
    return config is not None and any(
        getattr(config, f"{size}_unpadded", None) not in (None, getattr(config, size))
        for size in sizes
    )


def _matrix_of(module: torch.nn.Module) -> torch.Tensor:
    return max(module.parameters(recurse=False), key=lambda item: item.nbytes)


def _is_quantisation_detail(module: torch.nn.Module, parameter: torch.Tensor) -> bool:
    """Scales, zero points and indices, as opposed to the packed matrix."""
    method = getattr(module, "quant_method", None)
    if method is None or "Unquantized" in type(method).__name__:
        return False
    bias = getattr(module, "bias", None)
    return parameter is not bias and bool(parameter.nbytes < _matrix_of(module).nbytes)


def _scales_packed_matrix(module: torch.nn.Module, name: str) -> bool:
    """A matrix that is still in floats gets its scales after the load."""
    matrix = _matrix_of(module)
    packed = matrix.itemsize == 1 or not matrix.is_floating_point()
    return packed and name.endswith(_WEIGHT_SCALES)


def _is_intended(
    model: torch.nn.Module, gap: Gap, claimed: bool, kind_is_stored: bool, zeroed: ZeroedMemory
) -> bool:
    module = model.get_submodule(gap.name.rpartition(".")[0])
    parameter = model.get_parameter(gap.name)
    method = getattr(module, "quant_method", None)
    # The cache's scales have defaults, and a layer that is quantised now is checked by vLLM.
    if isinstance(method, BaseKVCacheMethod) or getattr(method, "uses_meta_device", False):
        return True
    detail = _is_quantisation_detail(module, parameter)
    if gap.written == 0:
        unused = detail and not kind_is_stored and not _scales_packed_matrix(module, gap.name)
        return claimed or unused
    if hasattr(module, "moe_config"):
        return gap.even and (detail or _pads_experts(module) or parameter.ndim < 2)
    # A matrix that was joined before it was quantised has one scale for all its parts.
    return (detail and parameter.ndim <= 1) or zeroed.holds(parameter)


def comes_from_main_model(draft: torch.nn.Module, gap: Gap) -> bool:
    """A draft model that stores no embedding, head or map of token ids uses the main model's."""
    path, _, name = gap.name.rpartition(".")
    vocabulary = isinstance(draft.get_submodule(path), VocabParallelEmbedding)
    return gap.written == 0 and (vocabulary or name == "draft_id_to_target_id")


def require_filled(
    model: torch.nn.Module, gaps: list[Gap], loaded: Collection[str] | None, zeroed: ZeroedMemory
) -> None:
    """`loaded` is what the model's load_weights returned: the names that it has dealt with."""
    untouched = {gap.name for gap in gaps if gap.written == 0}
    stored_kinds = {
        name.rpartition(".")[2] for name, _ in model.named_parameters() if name not in untouched
    }
    missing = [
        gap
        for gap in gaps
        if not _is_intended(
            model,
            gap,
            gap.name in (loaded or ()),
            gap.name.rpartition(".")[2] in stored_kinds,
            zeroed,
        )
    ]
    if missing:
        raise unfilled_error(missing, 'list them under "optional" in --model-loader-extra-config')
