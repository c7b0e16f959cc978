"""Tiny checkpoints that are sharded, packed, damaged or adapted."""

import json
import re
import shutil
from fnmatch import fnmatchcase

import families
import peft
import torch
from safetensors.torch import load_file, save_file

GROUP = 32
HIDDEN = families.SIZES["hidden_size"]
LINEAR = re.compile(r"(.*_proj)\.weight")
SIZES = {"intermediate_size": 256}


def rewrite(folder, change, **config):
    path = folder / "model.safetensors"
    save_file(change(load_file(path)), path, {"format": "pt"})
    settings = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(settings | config))
    return folder


def sharded(family, folder):
    families.build(family).save_pretrained(folder, max_shard_size="200KB")
    return folder


def pickled(family, folder):
    model = families.build(family)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def reseeded(family, folder):
    return families.write(family, folder, seed=1)


def without_weights(model, folder):
    shutil.copy(model / "config.json", folder)
    return folder


def without(kind, pattern, folder):
    """A family or a packing, less the tensors whose names match."""

    def drop(tensors):
        return {name: item for name, item in tensors.items() if not fnmatchcase(name, pattern)}

    return rewrite((packed if kind in PACKINGS else families.write)(kind, folder), drop)


def tied_with_head(equal, folder):
    """Its configuration says that the head is tied, and it stores one all the same."""

    def set_head(tensors):
        embedding = tensors["model.embed_tokens.weight"]
        return tensors | {"lm_head.weight": embedding.clone() if equal else embedding + 1}

    return rewrite(families.write("qwen2", folder), set_head, tie_word_embeddings=True)


def eagle(folder):
    """A draft for the tiny LLaMA which, like the published ones, has no embedding or head."""

    def as_draft(tensors):
        kept = {name.removeprefix("model."): item for name, item in tensors.items()}
        for name in ("embed_tokens", "layers.0.input_layernorm", "norm"):
            del kept[f"{name}.weight"]
        return kept | {"fc.weight": torch.randn(HIDDEN, 2 * HIDDEN).bfloat16()}

    return rewrite(families.write("llama", folder, num_hidden_layers=1), as_draft)


def with_draft_layer(folder):
    """A DeepSeek-V3 whose last stored layer is for speculative decoding."""

    def add(tensors):
        vocabulary, norm = tensors["lm_head.weight"].shape, (HIDDEN,)
        shapes = dict.fromkeys(("enorm", "hnorm", "shared_head.norm"), norm)
        shapes |= dict.fromkeys(("embed_tokens", "shared_head.head"), vocabulary)
        shapes["eh_proj"] = HIDDEN, 2 * HIDDEN
        for name, shape in shapes.items():
            tensors[f"model.layers.2.{name}.weight"] = torch.randn(shape).bfloat16()
        return tensors

    families.write("deepseek_v3", folder, num_hidden_layers=3)
    return rewrite(folder, add, num_hidden_layers=2, num_nextn_predict_layers=1)


def words(*shape):
    return torch.randint(-(2**31), 2**31, shape, dtype=torch.int32)


def gptq(outputs, inputs):
    return {
        "qweight": words(inputs // 8, outputs),
        "qzeros": words(inputs // GROUP, outputs // 8),
        "scales": torch.rand(inputs // GROUP, outputs).half(),
        "g_idx": torch.arange(inputs, dtype=torch.int32) // GROUP,
    }


def awq(outputs, inputs):
    return {
        "qweight": words(inputs, outputs // 8),
        "qzeros": words(inputs // GROUP, outputs // 8),
        "scales": torch.rand(inputs // GROUP, outputs).half(),
    }


def int8(outputs, inputs):
    return {
        "weight": torch.randint(-128, 128, (outputs, inputs), dtype=torch.int8),
        "weight_scale": torch.rand(1),
    }


EIGHT_BITS = {"num_bits": 8, "type": "int", "symmetric": True}
PACKINGS = {
    "gptq": (gptq, {"bits": 4, "group_size": GROUP, "desc_act": False, "sym": True}),
    "awq": (awq, {"bits": 4, "group_size": GROUP, "zero_point": True, "version": "gemm"}),
    "compressed-tensors": (
        int8,
        {
            "format": "int-quantized",
            "ignore": ["lm_head"],
            "config_groups": {
                "group_0": {
                    "targets": ["Linear"],
                    "weights": EIGHT_BITS | {"strategy": "tensor"},
                    "input_activations": EIGHT_BITS | {"strategy": "token", "dynamic": True},
                }
            },
        },
    ),
}


def packed(method, folder):
    """A Qwen2 whose linear layers are random bits in that method's tensors."""
    make, settings = PACKINGS[method]

    def pack(tensors):
        for match in [match for name in tensors if (match := LINEAR.fullmatch(name))]:
            parts = make(*tensors.pop(match[0]).shape)
            tensors |= {f"{match[1]}.{part}": tensor for part, tensor in parts.items()}
        return tensors

    families.write("qwen2", folder, **SIZES)
    return rewrite(folder, pack, quantization_config={"quant_method": method, **settings})


def adapted(family, folder):
    """Gives a model, an adapter, and what peft makes of both. The factors are small multiples of
    1/8, so that their products are exact and the order of a sum cannot matter."""
    model = families.build(family)
    families.save(family, model, folder / "base")
    config = peft.LoraConfig(r=4, target_modules="all-linear", fan_in_fan_out=family == "gpt2")
    model = peft.get_peft_model(model.float(), config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if "lora_" in name:
                parameter.copy_(torch.randint(-2, 3, parameter.shape) / 8)
    model.save_pretrained(folder / "adapter")
    families.save(family, model.merge_and_unload().bfloat16(), folder / "merged")
    return folder / "base", folder / "adapter", folder / "merged"
