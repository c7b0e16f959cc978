"""How each format's own Python tool decodes a whole model, as a dictionary of tensors.

AutoAWQ and GPTQModel cannot be imported whole beside a current transformers without many more
packages, and peft would try to if it saw them. So each is kept out of the path, and only the file
that decodes is run.
"""

import importlib
import os
import sys
import types
from functools import cache, partial
from pathlib import Path
from unittest import mock

import torch
from safetensors.torch import load_file

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
FOLDER = CACHE / "loader/peers/quantisers"


def import_alone(name, unused=()):
    """Imports a module without running its packages, or the modules that are `unused`."""
    modules = {module: mock.MagicMock() for module in unused}
    words = name.split(".")
    for count in range(1, len(words)):
        package = modules[".".join(words[:count])] = types.ModuleType(words[count - 1])
        package.__path__ = [str(FOLDER.joinpath(*words[:count]))]
    sys.modules.update(modules)
    try:
        return importlib.import_module(name)
    finally:
        for module in [key for key in sys.modules if key.split(".")[0] == words[0]]:
            del sys.modules[module]


@cache
def autoawq():
    return import_alone("awq.utils.packing_utils")


@cache
def gptqmodel():
    unused = ("gptqmodel.quantization.dtype", "gptqmodel.utils.logger")
    return import_alone("gptqmodel.utils.model_dequant", unused)


def decoded(file, decode, weight, values, *others):
    """Each tensor whose name ends in `values` is decoded, with those that end in `others`."""
    stored, results = load_file(file), {}
    for stem in [name.removesuffix(values) for name in stored if name.endswith(values)]:
        results[stem + weight] = decode(*(stored.pop(stem + end) for end in (values, *others)))
    return results | {name: tensor.clone() for name, tensor in stored.items()}


def fp8(file, device="cpu"):
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize

    decode = partial(Fp8Dequantize(None)._dequantize_one, output_dtype=torch.bfloat16)
    return decoded(file, decode, "_proj.weight", "_proj.weight", "_proj.weight_scale_inv")


def gptq(file, device="cpu"):
    settings = {"bits": 4, "checkpoint_format": "gptq"}
    tensors = gptqmodel().convert_gptq_file(file, torch.bfloat16, settings, device)
    return {name: x if "_proj" in name else x.clone() for name, x in tensors.items()}


def awq(file, device="cpu"):
    """It computes in the dtype of the scales, so its weights are fp16."""

    def decode(values, zeros, scales):
        return autoawq().dequantize_gemm(values, zeros, scales, 4, 128).t().contiguous()

    return decoded(file, decode, "weight", "qweight", "qzeros", "scales")


def mxfp4(file, device="cpu"):
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    return decoded(file, convert_moe_packed_tensors, "", "_blocks", "_scales")


def q8_0(file, device="cpu"):
    import gguf

    return {
        tensor.name: torch.from_numpy(gguf.dequantize(tensor.data, tensor.tensor_type)).bfloat16()
        for tensor in gguf.GGUFReader(file, "c").tensors
    }


q4_k = q8_0
