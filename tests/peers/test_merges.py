"""Adapters that peft wrote, merged by the loader and by peft."""

import json

import peft
import pytest
import torch
from fused_forward import TOKENS
from safetensors.torch import load_file
from tiny_models import scramble, tiny_model
from transformers import AutoModelForCausalLM

LINEAR = {"target_modules": "all-linear"}
ENDS = ["embed_tokens", "lm_head"]
ADAPTERS = {
    "plain": ("llama", LINEAR),
    "rslora": ("llama", LINEAR | {"use_rslora": True}),
    "patterns": (
        "llama",
        LINEAR | {"rank_pattern": {"up_proj": 2}, "alpha_pattern": {r"layers\.1\..*_proj": 3}},
    ),
    "dora": ("llama", LINEAR | {"use_dora": True}),
    "dora-embedding": ("llama", {"target_modules": ENDS, "use_dora": True}),
    "dora-interleaved": ("neox", LINEAR | {"use_dora": True}),
    "packed-gate-and-up": ("glm", LINEAR),
    "embedding": ("llama", {"target_modules": ENDS}),
    "neox-head": ("neox", {"target_modules": r".*(embed_in|embed_out|lm_head)"}),
    "biases": ("llama-biases", LINEAR | {"bias": "all"}),
    "saved-modules": ("llama", LINEAR | {"modules_to_save": [*ENDS, "input_layernorm"]}),
    "fan-in-fan-out": ("neox", {"target_modules": ["dense"], "fan_in_fan_out": True}),
    "tied-head": ("llama-tied", {"target_modules": ["lm_head"]}),
    "tied-embedding": ("llama-tied", {"target_modules": ["embed_tokens"]}),
    "tied-saved-embedding": ("llama-tied", LINEAR | {"modules_to_save": ["embed_tokens"]}),
    "kept-tied": ("llama-tied", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "kept-tied-saved": (
        "llama-tied",
        LINEAR | {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
}


def adapted(kind, settings, folder, vocabulary=None):
    base = tiny_model(kind, folder / "model")
    if vocabulary:
        base.resize_token_embeddings(vocabulary)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=6, **settings)).eval()
    scramble(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(
        folder / "adapter", **({"save_embedding_layers": True} if vocabulary else {})
    )
    return model


def merge(loader, folder, out, *options):
    loader(
        "export", folder / "model", "--lora", folder / "adapter", "--out", folder / out, *options
    )
    return folder / out


def assert_runs_alike(folder, model):
    merged = AutoModelForCausalLM.from_pretrained(folder)
    with torch.no_grad():
        found, expected = merged(TOKENS[None]).logits, model(TOKENS[None]).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-4 * expected.abs().max().item())
    return merged


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_merge_is_pefts(loader, name, tmp_path):
    kind, settings = ADAPTERS[name]
    model = adapted(kind, settings, tmp_path)
    summary = loader.json("summary", tmp_path / "model", "--lora", tmp_path / "adapter")
    if "kept" not in name:
        counts = summary["trainable_params"], summary["total_params"]
        assert counts == model.get_nb_trainable_parameters()
    merged = assert_runs_alike(merge(loader, tmp_path, "whole", "--layout=hf"), model)
    # peft's own merge into a tied matrix changes both ends, unlike the model that was trained.
    if "tied" not in kind:
        expected = model.merge_and_unload().state_dict()
        torch.testing.assert_close(merged.state_dict(), expected, rtol=1e-5, atol=1e-6)

    ranks = merge(loader, tmp_path, "ranks", "--tp=6", "--pp=2")
    loader("export", ranks, "--out", tmp_path / "joined", "--layout=hf")
    joined, whole = (load_file(tmp_path / out / "model.safetensors") for out in ("joined", "whole"))
    torch.testing.assert_close(joined, whole, rtol=0, atol=0)


@pytest.mark.parametrize("saved", [None, ENDS])
@pytest.mark.parametrize("kind", ["llama", "llama-tied"])
def test_an_adapter_with_more_tokens(loader, kind, saved, tmp_path):
    model = adapted(kind, LINEAR | {"modules_to_save": saved}, tmp_path, vocabulary=107)
    merged = assert_runs_alike(merge(loader, tmp_path, "out", "--layout=hf"), model)
    assert merged.config.vocab_size == 107


EDITS = {
    "fewer-names": {"target_modules": ["q_proj", "proj"]},
    "expression": {"target_modules": r".*\.1\.mlp\.up_proj|q_proj"},
    "excluded-names": {"exclude_modules": ["0.self_attn.q_proj", "mlp.up_proj"]},
    "excluded-expression": {"exclude_modules": r".*\.[01]\..*"},
    "one-layer": {"layers_to_transform": 1},
    "layers-and-a-full-name": {
        "target_modules": ["q_proj", "model.layers.1.mlp.up_proj"],
        "layers_to_transform": [0, 2],
        "layers_pattern": ["h", "layers"],
    },
    "names-as-patterns": {
        "alpha_pattern": {"^layers.0.mlp.up_proj": 1, "1.mlp.up.proj": 2, r"mlp\.up_proj": 3}
    },
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edited_configuration_is_read_as_peft_reads_it(loader, name, tmp_path):
    adapted("llama", {"target_modules": ["q_proj", "up_proj"]}, tmp_path)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | EDITS[name]))
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    model = peft.PeftModel.from_pretrained(base, tmp_path / "adapter").eval()
    assert_runs_alike(merge(loader, tmp_path, "out", "--layout=hf"), model)
