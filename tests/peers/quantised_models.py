"""Quantised models of random codes. At full size each decodes to 2.2 GB."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path

import gguf
import numpy as np
import torch
from safetensors.torch import save_file

Tensors = dict[str, torch.Tensor]
GROUP = 128
RANDOM = np.random.default_rng(1)

LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "num_hidden_layers": 22,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 64,
    "vocab_size": 32000,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
# The published widths, with fewer layers and experts.
GPT_OSS = LLAMA | {
    "architectures": ["GptOssForCausalLM"],
    "model_type": "gpt_oss",
    "num_hidden_layers": 2,
    "hidden_size": 2880,
    "intermediate_size": 2880,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 1000,
    "num_local_experts": 21,
    "num_experts_per_tok": 4,
}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_attention_heads": 8,
    "num_key_value_heads": 2,
    "vocab_size": 100,
    "num_local_experts": 5,
}


def random_bytes(*shape: int) -> np.ndarray:
    return RANDOM.integers(0, 256, shape, np.uint8)


def words(rows: int, columns: int) -> torch.Tensor:
    return torch.from_numpy(random_bytes(rows, 4 * columns)).view(torch.int32)


def floats(*shape: int, dtype: torch.dtype = torch.bfloat16) -> torch.Tensor:
    return (torch.from_numpy(RANDOM.random(shape, np.float32)) / 100 + 0.001).to(dtype)


def projections(config: dict) -> dict[str, tuple[int, int]]:
    """The outputs and inputs of each linear of a layer."""
    hidden, ffn = config["hidden_size"], config["intermediate_size"]
    queries = config["num_attention_heads"] * config["head_dim"]
    keys = config["num_key_value_heads"] * config["head_dim"]
    return {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "mlp.gate_proj": (ffn, hidden),
        "mlp.up_proj": (ffn, hidden),
        "mlp.down_proj": (hidden, ffn),
    }


def llama_layer(pack: Callable[[int, int], Tensors], config: dict) -> Tensors:
    return {
        f"{module}.{name}": tensor
        for module, shape in projections(config).items()
        for name, tensor in pack(*shape).items()
    }


def fp8(outputs: int, inputs: int) -> Tensors:
    no_nan = torch.from_numpy(random_bytes(outputs, inputs) & 0xF7)
    return {
        "weight": no_nan.view(torch.float8_e4m3fn),
        "weight_scale_inv": floats(outputs // GROUP, inputs // GROUP, dtype=torch.float32),
    }


def awq(outputs: int, inputs: int) -> Tensors:
    return {
        "qweight": words(inputs, outputs // 8),
        "qzeros": words(inputs // GROUP, outputs // 8) & 0x77777777,
        "scales": floats(inputs // GROUP, outputs, dtype=torch.float16),
    }


def gptq(outputs: int, inputs: int) -> Tensors:
    groups = torch.arange(inputs, dtype=torch.int32) // GROUP
    return awq(outputs, inputs) | {"qweight": words(inputs // 8, outputs), "g_idx": groups}


def gpt_oss_layer(config: dict) -> Tensors:
    experts, hidden = config["num_local_experts"], config["hidden_size"]
    ffn = config["intermediate_size"]
    layer = {"self_attn.sinks": floats(config["num_attention_heads"])}
    plain = {name: shape for name, shape in projections(config).items() if "self_attn" in name}
    for module, shape in (plain | {"mlp.router": (experts, hidden)}).items():
        layer |= {f"{module}.weight": floats(*shape), f"{module}.bias": floats(shape[0])}
    for name, outputs, inputs in (("gate_up_proj", 2 * ffn, hidden), ("down_proj", hidden, ffn)):
        grid = (experts, outputs, inputs // 32)
        layer[f"mlp.experts.{name}_blocks"] = torch.from_numpy(random_bytes(*grid, 16))
        layer[f"mlp.experts.{name}_scales"] = torch.from_numpy(random_bytes(*grid) % 8 + 120)
        layer[f"mlp.experts.{name}_bias"] = floats(experts, outputs)
    return layer


def write_safetensors(
    layer: Callable[[dict], Tensors], quantisation: dict, config: dict, out: Path
) -> None:
    hidden = config["hidden_size"]
    tensors = {
        "model.embed_tokens.weight": floats(config["vocab_size"], hidden),
        "lm_head.weight": floats(config["vocab_size"], hidden),
        "model.norm.weight": floats(hidden),
    }
    for number in range(config["num_hidden_layers"]):
        norms = {f"{x}_layernorm.weight": floats(hidden) for x in ("input", "post_attention")}
        tensors |= {f"model.layers.{number}.{k}": v for k, v in (layer(config) | norms).items()}
    save_file(tensors, out / "model.safetensors")
    (out / "config.json").write_text(json.dumps(config | {"quantization_config": quantisation}))


def write_gguf(kind: gguf.GGMLQuantizationType, config: dict, out: Path) -> None:
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    writer = gguf.GGUFWriter(out / "model.gguf", "llama")
    writer.add_block_count(layers)
    writer.add_context_length(2048)
    writer.add_embedding_length(hidden)
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_rope_dimension_count(config["head_dim"])
    writer.add_layer_norm_rms_eps(1e-5)
    ends = ("model.embed_tokens", "lm_head")
    matrices = dict.fromkeys(ends, (config["vocab_size"], hidden))
    norms = ["model.norm"]
    for number in range(layers):
        matrices |= {f"model.layers.{number}.{k}": v for k, v in projections(config).items()}
        norms += [f"model.layers.{number}.{x}_layernorm" for x in ("input", "post_attention")]
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
    values, size = gguf.GGML_QUANT_SIZES[kind]
    for name, (outputs, inputs) in matrices.items():
        blocks = random_bytes(outputs, inputs // values, size)
        blocks[..., 1] = blocks[..., 3] = 0x14  # the high bytes of its fp16 factors
        writer.add_tensor(
            f"{names.get_name(name)}.weight", blocks.reshape(outputs, -1), raw_dtype=kind
        )
    for name in norms:
        writer.add_tensor(f"{names.get_name(name)}.weight", np.ones(hidden, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def llama_writer(
    pack: Callable[[int, int], Tensors], **quantisation: object
) -> Callable[[dict, Path], None]:
    return partial(write_safetensors, partial(llama_layer, pack), quantisation)


WRITERS = {
    "fp8": llama_writer(fp8, quant_method="fp8", weight_block_size=[GROUP, GROUP]),
    "q8_0": partial(write_gguf, gguf.GGMLQuantizationType.Q8_0),
    "gptq": llama_writer(gptq, quant_method="gptq", bits=4, group_size=GROUP, sym=False),
    "awq": llama_writer(awq, quant_method="awq", bits=4, group_size=GROUP),
    "mxfp4": partial(write_safetensors, gpt_oss_layer, {"quant_method": "mxfp4"}),
    "q4_k": partial(write_gguf, gguf.GGMLQuantizationType.Q4_K),
}


def write(encoding: str, tiny: bool, out: Path) -> None:
    WRITERS[encoding]((GPT_OSS if encoding == "mxfp4" else LLAMA) | (TINY if tiny else {}), out)
