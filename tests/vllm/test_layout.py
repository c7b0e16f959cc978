"""--layout vllm at tp 2, against the parameters that vLLM's default loader gives each rank.

docs/vllm.md explains the two tables. Any difference that they lack fails, and so does one that
they list and that is gone.
"""

import re

import families
import pytest
import tiny_families
import torch
import weightloader
from engine import HERE, in_ci, needs, parameters
from safetensors.torch import load_file

WITHOUT_A_PLUGIN = ("cohere", "mamba2")
TYPES = [family for family in families.FAMILIES if family not in WITHOUT_A_PLUGIN]
TOWER = re.compile(r"vision|visual|multi_modal_projector")

NESTED = {"language_model.lm_head": "lm_head", "language_model.model.": "model.language_model."}
# From vLLM's words to the layout's.
RENAMED = {
    "gpt_bigcode": {"model.": "transformer."},
    "gpt_neox": {"model.": "gpt_neox.", "lm_head": "embed_out"},
    "gpt_oss": {".embedding.": ".embed_tokens.", ".attn.": ".self_attn."},
    "granitemoe": {".gate.": ".router.layer."},
    "phimoe": {".mlp.": ".block_sparse_moe.", ".router.": ".gate."},
    "qwen2_5_vl": {"language_model.": ""},
    **dict.fromkeys(("gemma4", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"), NESTED),
}
DELTA_NET = {f"in_proj_{part}" for part in ("qkvz", "ba", "qkv", "z", "b", "a")}
# The modules or parameters whose values differ, or that only one side has.
DIFFERENT = {
    "deepseek_v3": {"fused_qkv_a_proj", "q_a_proj", "kv_a_proj_with_mqa"},
    "gemma4": {"per_layer_model_projection"},
    "gemma4_text": {"per_layer_model_projection"},
    "gemma4_text-reusing": {"per_layer_model_projection"},
    "gemma4_text-keys": {"qkv_proj"},
    "glm": {"gate_up_proj"},
    "gpt_bigcode": {"c_fc", "c_proj"},
    "gpt_neox": {"query_key_value"},
    "gpt_oss": {"w2_bias"},
    "qwen3_5": DELTA_NET,
    "qwen3_5_moe": DELTA_NET,
}


def layouts_name(family, name):
    for old, new in {".routed_experts.": ".", **RENAMED.get(family, {})}.items():
        name = name.replace(old, new, 1)
    return name


def differences(family, model, ranks, **options):
    """Dtypes are left aside: vLLM widens some routers and decays."""
    found = set()
    for rank, (result, names) in enumerate(zip(ranks, parameters(ranks), strict=True)):
        loaded = weightloader.load(model, layout="vllm", tp=2, rank=rank, device="cpu", **options)
        ours = {name: torch.from_dlpack(item) for name, item in loaded.items() if not item.alias_of}
        theirs = {
            layouts_name(family, name): tensor
            for name, tensor in load_file(result["dump"]).items()
            if name in names or layouts_name(family, name) in ours  # which may be a buffer there
        }
        compared = [name for name in ours | theirs if not TOWER.search(name)]
        assert len(compared) > 8
        for name in compared:
            both = name in ours and name in theirs
            if not both or not torch.equal(ours[name].float(), theirs[name].float()):
                found.add(re.sub(r"\.(weight|bias)$", "", name).rpartition(".")[2])
    return found


@needs(lambda stock, family: [stock.job(family, 2)])
@pytest.mark.parametrize("family", in_ci(TYPES, families.IN_CI))
def test_the_layout_has_vllms_parameters(family, results, stock):
    assert differences(family, stock.model(family), *results) == DIFFERENT.get(family, set())


@needs(lambda stock, family: [stock.job(family, 2, ep=True)])
@pytest.mark.parametrize("family", in_ci(families.EXPERT_PARALLEL, ["qwen3_moe"]))
def test_with_ep_a_rank_has_vllms_experts(family, results, stock):
    expected = DIFFERENT.get(family, set()) - {"w2_bias"}
    assert differences(family, stock.model(family), *results, ep=2) == expected


def test_no_type_is_left_out():
    assert set(tiny_families.TYPES) <= set(TYPES)


def test_the_docs_list_every_difference():
    section = (HERE.parents[1] / "docs/vllm.md").read_text().partition("## The vllm layout")[2]
    words = {family.partition("-")[0] for family in RENAMED | DIFFERENT}.union(*DIFFERENT.values())
    assert {word for word in words if f"`{word}`" not in section} == set()
