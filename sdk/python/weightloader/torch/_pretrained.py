"""A transformers model whose parameters are the loader's memory."""

from __future__ import annotations

import json
import re
import threading
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch.overrides import TorchFunctionMode

from .._api import load
from .._errors import ModelError, UsageError
from .._options import PathLike, Report
from ._files import as_torch
from ._layouts import brings_code, in_live_layout, stacks_experts
from ._names import Slot, pair_module

if TYPE_CHECKING:
    from transformers import PretrainedConfig, PreTrainedModel

# transformers changes the process's default dtype while it builds a model.
_BUILDING = threading.Lock()


class _WithoutWeights(TorchFunctionMode):  # type: ignore[misc]
    """On this thread, uninitialised tensors get no memory, and filling them does nothing.

    That is how layers make their weights. What a model computes, such as rotary frequencies, stays
    real, whichever release of transformers or model code builds it.
    """

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Iterable[type],
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        kwargs = kwargs or {}
        if func is torch.empty:
            return func(*args, **{**kwargs, "device": "meta"})
        name = getattr(func, "__name__", "")
        if name.endswith(("normal_", "uniform_", "fill_", "zero_", "constant_")):
            tensor = args[0] if args else kwargs.get("tensor")
            if isinstance(tensor, torch.Tensor) and tensor.is_meta:
                return tensor
        return func(*args, **kwargs)


def from_pretrained(
    model: PathLike,
    *,
    model_class: Any = None,
    trust_remote_code: bool = False,
    attn_implementation: str | None = None,
    **options: Any,
) -> PreTrainedModel:
    """A model in evaluation mode, with no random initialisation and no copy of its weights.

    `options` are those of `weightloader.load`. `model_class` is AutoModelForCausalLM by default, or
    AutoModelForImageTextToText for a model with a vision tower.
    """
    weights = in_live_layout(
        lambda settings: load(model, **settings),
        model,
        options,
        stacked=stacks_experts() and not (trust_remote_code and brings_code(model, options)),
    )
    info = weights.info
    if info["tp"] * info["pp"] > 1 or info["layout"] in ("fused", "vllm", "gguf"):
        raise UsageError(
            "a transformers model needs whole tensors with Hugging Face's names, so "
            "from_pretrained takes no tp, pp or engine's layout; use weightloader.load or load_into"
        )
    tensors = as_torch(weights)
    dtype = _main_dtype(tensors.values())
    config = _configuration(info, trust_remote_code)
    arguments: dict[str, Any] = {"dtype": dtype}
    if attn_implementation:
        arguments["attn_implementation"] = attn_implementation
    with _BUILDING, torch.device("cpu"), _WithoutWeights():
        live = _build(model_class or _usual_class(config), config, trust_remote_code, arguments)

    pairing = pair_module(live, weights)
    if live.base_model is live:  # a base model leaves the checkpoint's head unused
        inner = f"{live.base_model_prefix}."
        if any(name.startswith(inner) for name in weights):
            pairing.unexpected = [name for name in pairing.unexpected if name.startswith(inner)]
    pairing.require_complete(str(model))
    wide = _kept_in_fp32(live, dtype)
    for slot in pairing.slots:
        _assign(live, slot, tensors, any(re.search(pattern, slot.names[0]) for pattern in wide))
    _place_buffers(live, info)
    _read_generation_config(live, info)
    live.eval()
    return live


def _main_dtype(tensors: Iterable[torch.Tensor]) -> torch.dtype:
    """That of most of the weights. A checkpoint may keep a few, such as norms, wider."""
    sizes = {torch.float32: 0}
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            sizes[tensor.dtype] = sizes.get(tensor.dtype, 0) + tensor.numel()
    return max(sizes, key=lambda dtype: sizes[dtype])


def _configuration(info: Report, trust_remote_code: bool) -> PretrainedConfig:
    """From the report, which is up to date after an adapter, and is there for Meta's files too."""
    from transformers import CONFIG_MAPPING, AutoConfig

    if not info.get("config"):
        raise ModelError(f"{info['path']} has no config.json, which transformers needs")
    values = json.loads(info["config"], object_hook=_special_float)
    if values.get("model_type") == "mistral" and "layer_types" in values:  # as AutoConfig does
        values["model_type"] = "ministral"
    model_type = values.get("model_type")
    if trust_remote_code and values.get("auto_map") and "://" in info["folder"]:
        raise UsageError(
            f"transformers imports the code of {info['path']} only from a local folder; "
            "download the model, or leave out trust_remote_code"
        )
    if trust_remote_code and "AutoConfig" in values.get("auto_map", ()):
        config_class = type(AutoConfig.from_pretrained(info["folder"], trust_remote_code=True))
    elif model_type in CONFIG_MAPPING:
        config_class = CONFIG_MAPPING[model_type]
    else:
        raise ModelError(
            f"transformers does not know the model_type {model_type!r} of {info['path']}; "
            "if the model brings its own code, pass trust_remote_code=True"
        )
    config: PretrainedConfig = config_class.from_dict(values)
    config.name_or_path = info["folder"]
    return config


def _special_float(value: dict[str, Any]) -> object:
    """transformers 5 writes infinity as {"__float__": "Infinity"}."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def _usual_class(config: PretrainedConfig) -> Any:
    import transformers

    with_tower = type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    if with_tower and hasattr(config, "vision_config"):
        return transformers.AutoModelForImageTextToText
    return transformers.AutoModelForCausalLM


def _build(
    model_class: Any, config: PretrainedConfig, trust_remote_code: bool, arguments: dict[str, Any]
) -> PreTrainedModel:
    live: PreTrainedModel
    if hasattr(model_class, "from_config"):
        live = model_class.from_config(config, trust_remote_code=trust_remote_code, **arguments)
    else:
        live = model_class._from_config(config, **arguments)
    return live


def _kept_in_fp32(live: PreTrainedModel, dtype: torch.dtype) -> list[str]:
    """Patterns of the tensors that transformers widens as it loads, though not as it builds."""
    kept = list(live._keep_in_fp32_modules_strict or ()) if dtype.itemsize == 2 else []
    if dtype == torch.float16:
        kept += live._keep_in_fp32_modules or ()
    return [pattern.replace("*", ".*") for pattern in kept]


def _assign(
    live: PreTrainedModel, slot: Slot, tensors: Mapping[str, torch.Tensor], wide: bool
) -> None:
    """Tied names stay one parameter, unless the checkpoint holds different values for them."""
    made: list[torch.Tensor] = []
    first = next(iter(slot.stored.values()))
    dtype = torch.float32 if wide else slot.tensor.dtype
    for name in slot.names:
        value = tensors[slot.stored.get(name, first).name].to(dtype)
        if not (made and _same(made[0], value)):
            if isinstance(slot.tensor, torch.nn.Parameter):
                value = torch.nn.Parameter(value, slot.tensor.requires_grad)
            made.insert(0, value)
        parent, _, attribute = name.rpartition(".")
        setattr(live.get_submodule(parent), attribute, made[0])
    if len(made) > 1:  # or a later tie_weights() would drop one of them
        live.config.tie_word_embeddings = False
        for name in slot.names:
            getattr(live, "all_tied_weights_keys", {}).pop(name, None)


def _same(first: torch.Tensor, second: torch.Tensor) -> bool:
    if first.device != second.device:
        return False
    return bool(first.data_ptr() == second.data_ptr() or torch.equal(first, second))


def _place_buffers(live: PreTrainedModel, info: Report) -> None:
    for name, buffer in live.named_buffers():
        if buffer.is_meta:
            raise ModelError(f"{info['path']} lacks {name}, and the model does not compute it")
    devices = {parameter.device for parameter in live.parameters()}
    if len(devices) == 1:
        live.to(devices.pop())
    else:
        _dispatch(live, info)


def _dispatch(live: PreTrainedModel, info: Report) -> None:
    """Has accelerate move the inputs from device to device."""
    try:
        from accelerate import dispatch_model
    except ImportError:
        raise UsageError(
            f"{info['path']} is spread over several devices, and running it so needs accelerate; "
            "install that, or name one device"
        ) from None
    modules = dict(live.named_modules())
    device_map = {name: device for name, device in info["device_map"].items() if name in modules}
    dispatch_model(live, device_map, skip_keys=live._skip_keys_device_placement)


def _read_generation_config(live: PreTrainedModel, info: Report) -> None:
    from transformers import GenerationConfig

    if not live.can_generate():
        return
    if info.get("generation_config"):  # of a model behind a URL
        live.generation_config = GenerationConfig.from_dict(json.loads(info["generation_config"]))
    elif Path(info["folder"], "generation_config.json").is_file():
        live.generation_config = GenerationConfig.from_pretrained(info["folder"])
    else:  # older files keep sampling keys in config.json, and the configuration class drops them
        values = json.loads(info["config"], object_hook=_special_float)
        live.generation_config = GenerationConfig.from_model_config(values)
