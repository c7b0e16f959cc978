"""--load-format weightloader on tiny models, against vLLM's default loader."""

import families
import pytest
import variants
from engine import error_of, in_ci, needs, ours, parameters

# label: (family, job)
SETTINGS = {
    "llama pp 2": ("llama", {"pp": 2}),
    "mixtral pp 2": ("mixtral", {"pp": 2}),
    "qwen2 as float16": ("qwen2", {"tp": 2, "args": {"dtype": "float16"}}),
    "gpt2 as float32": ("gpt2", {"args": {"dtype": "float32"}}),
    "qwen2 for embeddings": ("qwen2", {"args": {"runner": "pooling", "convert": "embed"}}),
    "llama by transformers' code": ("llama", {"args": {"model_impl": "transformers"}}),
    "gemma3 without its tower": ("gemma3", {"args": {"language_model_only": True}}),
    "qwen3_moe after repacking": ("qwen3_moe", {"processed": True}),
}
FILES = {
    **{method: (variants.packed, method) for method in variants.PACKINGS},
    "shards": (variants.sharded, "qwen3_moe"),
    "pickle": (variants.pickled, "qwen3"),
}
# label: (family or packing, the tensors that are dropped, the parameter that the error names)
MISSING = {
    "norm": ("qwen2", "model.norm.weight", "model.norm.weight"),
    "matrix": ("qwen2", "model.layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"),
    "last part": ("qwen2", "model.layers.0.self_attn.v_proj.weight", "0.self_attn.qkv_proj.weight"),
    "bias": ("qwen2", "model.layers.0.self_attn.k_proj.bias", "0.self_attn.qkv_proj.bias"),
    "expert": ("qwen3_moe", "model.layers.1.mlp.experts.3.down_proj.weight", "w2_weight"),
    "head": ("qwen2", "lm_head.weight", "lm_head.weight"),
    "packed bias": ("gptq", "model.layers.0.self_attn.k_proj.bias", "0.self_attn.qkv_proj.bias"),
    "all packed biases": ("gptq", "*.bias", "0.self_attn.qkv_proj.bias"),
    "all scales": ("gptq", "*.scales", "0.self_attn.qkv_proj.scales"),
    "all int8 scales": ("compressed-tensors", "*.weight_scale", "qkv_proj.weight_scale"),
}
WRONG_OPTIONS = {
    "thread": "thread",
    "dtype": "takes no dtype: vLLM's --dtype",
    "lora": "NotFoundError",
}


def both(job):
    return [job, ours(job)]


def assert_same(results):
    expected, found = map(parameters, results)
    assert all(expected) and (len(expected) == 1 or expected[0] != expected[1])
    assert found == expected


@needs(lambda stock, family, tp: both(stock.job(family, tp)))
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("family", in_ci(families.FAMILIES, families.IN_CI))
def test_a_family_has_the_default_loaders_parameters(family, tp, results):
    assert_same(results)


@needs(lambda stock, family: both(stock.job(family, 2, ep=True)))
@pytest.mark.parametrize("family", in_ci(families.EXPERT_PARALLEL, ["qwen3_moe"]))
def test_expert_parallelism_gives_the_same_parameters(family, results):
    assert_same(results)


def setting_jobs(stock, label):
    family, job = SETTINGS[label]
    return both(job | {"model": stock.model(family)})


@needs(setting_jobs)
@pytest.mark.parametrize("label", in_ci(SETTINGS, ["llama pp 2", "qwen2 as float16"]))
def test_vllms_settings_give_the_same_parameters(label, results):
    assert_same(results)


@needs(lambda stock, label, tp: both({"model": stock.once(*FILES[label]), "tp": tp}))
@pytest.mark.parametrize("tp", [1, 2])
@pytest.mark.parametrize("label", in_ci(FILES, ["gptq"]))
def test_other_files_give_the_same_parameters(label, tp, results):
    assert_same(results)


def meddling_jobs(stock):
    return [stock.job("qwen2"), *both(stock.job("qwen2") | {"call": "scenarios:meddling"})]


@needs(meddling_jobs)
def test_vllm_may_compute_on_a_weight_and_read_a_parameter_in_mid_load(results):
    (plain,), (expected,), (found,) = map(parameters, results)
    changed = {name.split(".")[-2] for name in plain if plain[name] != expected[name]}
    assert changed == {"down_proj", "norm"}
    assert found == expected


def reload_jobs(stock, call):
    first, second = stock.job("qwen3_moe"), stock.once(variants.reseeded, "qwen3_moe")
    job = first | {"second": second, "call": f"scenarios:{call}"}
    return [first | {"processed": True}, *both(job)]


@needs(reload_jobs)
@pytest.mark.parametrize("call", ["reloading", "layer_by_layer"])
def test_a_reload_gives_the_same_parameters(call, results):
    before, expected, found = map(parameters, results)
    assert before != expected == found


def lacking(stock, label):
    return {"model": stock.once(variants.without, *MISSING[label][:2])}


@needs(lambda stock, label: [ours(lacking(stock, label))])
@pytest.mark.parametrize("label", in_ci(MISSING, ["last part", "all scales"]))
def test_a_missing_weight_is_named(label, results):
    error = error_of(*results)
    assert "ModelError: nothing filled" in error and MISSING[label][2] in error


@needs(lambda stock: [stock.job("qwen2"), ours(lacking(stock, "norm"), optional=["*.norm.weight"])])
def test_an_optional_weight_may_be_missing(results):
    (whole,), (found,) = map(parameters, results)
    assert [name for name in whole if found[name] != whole[name]] == ["model.norm.weight"]


@needs(lambda stock, key: [ours(stock.job("qwen2"), **{key: "fp16"})])
@pytest.mark.parametrize("key", WRONG_OPTIONS)
def test_a_wrong_option_is_named(key, results):
    assert WRONG_OPTIONS[key] in error_of(*results)
