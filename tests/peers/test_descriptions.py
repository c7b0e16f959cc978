"""Configurations as people write them, described by the loader and read by transformers."""

import json
from pathlib import Path
from typing import Any

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

SIZES = {
    "num_hidden_layers": 4,
    "hidden_size": 256,
    "num_attention_heads": 32,
    "intermediate_size": 96,
    "vocab_size": 101,
}
LINEAR = {"rope_type": "linear", "factor": 2.0}
FULL, SLIDING = "full_attention", "sliding_attention"
TYPES = ["llama", "mistral", "qwen2", "gpt_neox", "glm"]
EVERY_TYPE: dict[str, dict[str, Any]] = {
    "sizes": {},
    "old-type-key": {"rope_parameters": {"type": "linear", "factor": 2.0, "rope_theta": 5e5}},
    "base-inside-scaling": {"rope_scaling": LINEAR | {"rope_theta": 5e5}},
    "both-spellings": {"rope_scaling": LINEAR, "rope_parameters": {"rope_theta": 5e5}},
    "empty-scaling": {"rope_scaling": {}, "rope_parameters": LINEAR},
    "default-scaling": {"rope_scaling": {"rope_type": "default"}},
    "base-at-the-top": {"rope_theta": 5e5, "rotary_emb_base": 2e4, "rope_parameters": LINEAR},
    "yarn-without-length": {"rope_scaling": {"type": "yarn", "factor": 4.0}},
}
CASES: dict[str, dict[str, Any]] = {
    f"{kind}-{name}": {"model_type": kind} | SIZES | keys
    for kind in TYPES
    for name, keys in EVERY_TYPE.items()
}
CASES |= {f"{kind}-no-keys": {"model_type": kind} for kind in TYPES}
CASES |= {
    name: {"model_type": name.split("-")[0]} | SIZES | keys
    for name, keys in {
        "llama-stray-window": {"sliding_window": 16},
        "mistral-no-window": {"sliding_window": None},
        "mistral-layer-types": {"head_dim": 8, "layer_types": [FULL, FULL, SLIDING, SLIDING]},
        "mistral-no-sliding-layer": {"head_dim": 8, "layer_types": [FULL] * 4},
        "qwen2-window-off": {"sliding_window": 16},
        "qwen2-default-window": {"use_sliding_window": True, "max_window_layers": 1},
        "qwen2-layer-types": {"use_sliding_window": True, "layer_types": [FULL] + [SLIDING] * 3},
        "qwen2-null-heads": {"num_key_value_heads": None},
        "gpt_neox-share": {"rotary_pct": 0.5},
        "gpt_neox-share-inside": {"rope_scaling": LINEAR | {"partial_rotary_factor": 1.0}},
        "glm-share-inside": {"rope_scaling": LINEAR | {"partial_rotary_factor": 0.25}},
    }.items()
}


def as_transformers_reads(folder: Path) -> dict[str, Any]:
    config = AutoConfig.from_pretrained(folder)
    rope = config.rope_parameters
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    window = None if config.model_type == "llama" else getattr(config, "sliding_window", None)
    layers = getattr(config, "layer_types", None) or [SLIDING if window else FULL]
    return {
        "layers": config.num_hidden_layers,
        "hidden": config.hidden_size,
        "heads": config.num_attention_heads,
        "kv_heads": getattr(config, "num_key_value_heads", config.num_attention_heads),
        "head_dim": head_dim,
        "ffn": config.intermediate_size,
        "vocab": config.vocab_size,
        "tied": config.tie_word_embeddings,
        "norm_eps": getattr(config, "rms_norm_eps", None) or config.layer_norm_eps,
        "activation": config.hidden_act,
        "max_positions": config.max_position_embeddings,
        "rope_theta": rope["rope_theta"],
        "rotary_dim": int(head_dim * rope.get("partial_rotary_factor", 1)),
        "scaling": None if rope["rope_type"] == "default" else (rope["rope_type"], rope["factor"]),
        "window": (window, layers.index(SLIDING)) if SLIDING in layers else None,
    }


@pytest.mark.parametrize("name", CASES)
def test_the_description_is_what_transformers_reads(loader: Any, name: str, tmp_path: Path) -> None:
    (tmp_path / "config.json").write_text(json.dumps(CASES[name]))
    expected = as_transformers_reads(tmp_path)
    model = loader.json("plan", tmp_path, "--max-memory", "cpu=1TiB")["model"]
    scaling, first = model["rope_scaling"], model.get("sliding_from_layer")
    model["scaling"] = scaling and (
        scaling.get("rope_type", scaling.get("type")),
        scaling["factor"],
    )
    slides = first is not None and first < model["layers"]
    model["window"] = (model["sliding_window"], first) if slides else None
    assert {key: model[key] for key in expected} == expected


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
TINY = {
    "num_hidden_layers": 2,
    "hidden_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "intermediate_size": 16,
    "moe_intermediate_size": 16,
    "vocab_size": 50,
    "pad_token_id": 0,
    "max_position_embeddings": 512,
}
# Keys that the models' code reads, though their configuration classes may not list them: what
# else the configuration needs, the key, and the types to try it on.
UNLISTED = {
    "is_causal": ({}, False, [*TYPES, "qwen3", "mixtral", "gemma3_text", "phi3"]),
    "original_max_position_embeddings": (
        {"rope_scaling": YARN},
        16,
        ["llama", "mistral", "qwen2", "glm", "qwen3", "mixtral"],
    ),
    "layer_types": (
        {"sliding_window": 4, "use_sliding_window": True, "max_window_layers": 0},
        [FULL, SLIDING],
        [*TYPES, "qwen3", "qwen3_moe", "mixtral", "ministral3", "phi3", "phimoe", "starcoder2"],
    ),
}


@pytest.mark.parametrize(
    ("key", "kind"), [(key, kind) for key, (_, _, kinds) in UNLISTED.items() for kind in kinds]
)
def test_a_key_changes_the_description_if_it_changes_the_logits(
    loader: Any, key: str, kind: str, tmp_path: Path
) -> None:
    def read(keys: dict[str, Any]) -> tuple[dict[str, Any], torch.Tensor]:
        (tmp_path / "config.json").write_text(json.dumps({"model_type": kind} | TINY | keys))
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path)).eval()
        logits = model(torch.arange(40)[None], use_cache=False).logits
        return loader.json("plan", tmp_path, "--max-memory", "cpu=1GiB")["model"], logits

    needed, value, _ = UNLISTED[key]
    (before, old_logits), (after, new_logits) = read(needed), read(needed | {key: value})
    assert (before == after) == torch.equal(old_logits, new_logits)
