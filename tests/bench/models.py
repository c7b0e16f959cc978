"""The benchmarks' inputs. Each is generated once, into a cache outside the checkout."""

import json
import math
import os
import shutil
import struct
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

from harness import BUILD

CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "loader/models"
CACHE.mkdir(parents=True, exist_ok=True)

# Arguments of make-model. The 1.3 GB and 13 GB models have the same widths.
SHAPES = {
    "llama-1b": "",
    "llama-tiny": "layers=1 hidden=64 heads=2 kv_heads=1 head_dim=32 ffn=64 vocab=64",
    "llama-1gib-tensor": "layers=1 hidden=8192 heads=8 kv_heads=4 ffn=65536 vocab=1000",
    "llama-70b-layer": "layers=1 hidden=8192 heads=64 kv_heads=8 head_dim=128 ffn=28672 vocab=64",
    "llama-1.3gb": "layers=2 hidden=4096 kv_heads=32 head_dim=128 ffn=11008",
    "llama-13gb": "layers=31 hidden=4096 kv_heads=32 head_dim=128 ffn=11008",
}
DEFAULT = os.environ.get("BENCH_MODEL", "llama-1b")


def cached(name: str, write: Callable[[Path], object]) -> Path:
    folder, partial = CACHE / name, CACHE / f"{name}.partial"
    if not folder.exists():
        print(f"Writing {folder}", file=sys.stderr)
        shutil.rmtree(partial, ignore_errors=True)
        partial.mkdir(parents=True)
        write(partial)
        os.sync()
        partial.rename(folder)
    return folder


def generated(name: str = DEFAULT) -> Path:
    program = BUILD / "bin/make-model"
    return cached(
        name, lambda out: subprocess.run([program, out, *SHAPES[name].split()], check=True)
    )


def granite() -> Path:
    """The one real model: a mixture of experts, from the hub."""
    from huggingface_hub import snapshot_download

    name = "ibm-granite/granite-3.1-1b-a400m-instruct"
    return Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))


def tensors_of(name: str) -> dict:
    from safetensors.torch import load_file

    return load_file(generated(name) / "model.safetensors")


def pickled(name: str = DEFAULT) -> Path:
    def write(out: Path) -> None:
        import torch

        torch.save({k: v.clone() for k, v in tensors_of(name).items()}, out / "pytorch_model.bin")
        shutil.copy(generated(name) / "config.json", out)

    return cached(f"{name}-bin", write)


def tensorized(name: str = DEFAULT) -> Path:
    def write(out: Path) -> None:
        from tensorizer import TensorSerializer

        serializer = TensorSerializer(str(out / "model.bin"))
        serializer.write_state_dict({k: v.clone() for k, v in tensors_of(name).items()})
        serializer.close()

    return cached(f"{name}-tensorizer", write)


def adapter(name: str = DEFAULT, rank: int = 16) -> Path:
    """A LoRA adapter on every linear layer, as peft's "all-linear" chooses them."""

    def write(out: Path) -> None:
        import torch
        from safetensors.torch import save_file

        torch.manual_seed(1)
        factors = {}
        for key, weight in tensors_of(name).items():
            if key.endswith("_proj.weight"):
                module = "base_model.model." + key.removesuffix(".weight")
                factors[f"{module}.lora_A.weight"] = torch.randn(rank, weight.shape[1]) / 50
                factors[f"{module}.lora_B.weight"] = torch.randn(weight.shape[0], rank) / 50
        save_file(factors, out / "adapter_model.safetensors")
        modules = sorted({key.split(".")[-3] for key in factors})
        config = {"peft_type": "LORA", "r": rank, "lora_alpha": 2 * rank, "target_modules": modules}
        (out / "adapter_config.json").write_text(json.dumps(config))

    return cached(f"{name}-lora-{rank}", write)


def many_tensors(count: int) -> Path:
    def write(out: Path) -> None:
        entries = {
            f"model.layers.{i // 10}.part.{i % 10}.weight": {
                "dtype": "F32",
                "shape": [2],
                "data_offsets": [8 * i, 8 * i + 8],
            }
            for i in range(count)
        }
        header = json.dumps(entries).encode()
        contents = struct.pack("<Q", len(header)) + header + bytes(8 * count)
        (out / "model.safetensors").write_bytes(contents)

    return cached(f"tensors-{count}", write)


def sharded_experts(layers: int = 160, hidden: int = 256) -> Path:
    """A Mixtral, of 2.1 GB by default, with a shard for each layer, whose headers are as long as
    those of the largest models. Its weights are holes, and take no room."""
    experts, ffn, vocabulary = 128, hidden // 4, 1000

    def layer(number: int) -> dict[str, list[int]]:
        shapes = {f"self_attn.{name}_proj": [hidden, hidden] for name in "qkvo"}
        shapes |= {f"{name}_layernorm": [hidden] for name in ("input", "post_attention")}
        shapes["block_sparse_moe.gate"] = [experts, hidden]
        for expert in range(experts):
            for name in ("w1", "w2", "w3"):
                shape = [hidden, ffn] if name == "w2" else [ffn, hidden]
                shapes[f"block_sparse_moe.experts.{expert}.{name}"] = shape
        named = {f"model.layers.{number}.{name}.weight": shape for name, shape in shapes.items()}
        if number == 0:
            named["model.norm.weight"] = [hidden]
            named["model.embed_tokens.weight"] = named["lm_head.weight"] = [vocabulary, hidden]
        return dict(sorted(named.items()))

    def write(out: Path) -> None:
        weight_map = {}
        for number in range(layers):
            name, entries, end = f"model-{number + 1:05}-of-{layers:05}.safetensors", {}, 0
            for key, shape in layer(number).items():
                start, end = end, end + 2 * math.prod(shape)
                entries[key] = {"dtype": "BF16", "shape": shape, "data_offsets": [start, end]}
                weight_map[key] = name
            header = json.dumps(entries, separators=",:").encode()
            header += b" " * (-len(header) % 8)
            (out / name).write_bytes(struct.pack("<Q", len(header)) + header)
            os.truncate(out / name, 8 + len(header) + end)
        config = {
            "architectures": ["MixtralForCausalLM"],
            "model_type": "mixtral",
            "num_hidden_layers": layers,
            "hidden_size": hidden,
            "intermediate_size": ffn,
            "num_attention_heads": 8,
            "num_key_value_heads": 8,
            "num_local_experts": experts,
            "num_experts_per_tok": 2,
            "vocab_size": vocabulary,
        }
        (out / "config.json").write_text(json.dumps(config))
        (out / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))

    return cached(f"experts-{layers}-shards-{hidden}-wide", write)


def configuration(layers: int) -> Path:
    """A config.json alone, with the widths of a 70B LLaMA."""
    config = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": 8192,
        "intermediate_size": 28672,
        "num_attention_heads": 64,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
        "torch_dtype": "bfloat16",
    }
    return cached(
        f"config-{layers}", lambda out: (out / "config.json").write_text(json.dumps(config))
    )


if __name__ == "__main__":
    print(generated())
