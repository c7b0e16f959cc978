"""Each newer model type, against transformers and peft."""

import json
import shutil

import peft
import pytest
import tiny_families
import torch
import transformers
from conftest import hub_model
from safetensors.torch import load_file, save_file
from sdk_support import weightloader
from tiny_families import some_in_ci
from tiny_models import scramble
from weightloader.torch import from_pretrained, load_into

TOKENS = torch.tensor([[1, 17, 80, 4, 33, 9, 61, 25]])
WITH_EXPERTS = [
    "mixtral",
    "qwen3_moe",
    "olmoe",
    "deepseek_v3",
    "granitemoe",
    "gpt_oss",
    "llama4_text",
    "qwen3_vl_moe",
    "qwen3_5_moe",
    "gemma4",
]

every_type = pytest.mark.parametrize("model_type", tiny_families.TYPES)
each_type = pytest.mark.parametrize("model_type", some_in_ci(tiny_families.TYPES))


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    """The folder of a type's tiny model, which is written once."""
    root = tmp_path_factory.mktemp("families")

    def folder(model_type):
        if not (root / model_type).exists():
            tiny_families.write(model_type, root / model_type)
        return root / model_type

    return folder


def as_transformers_loads(model_type, folder, **options):
    model, report = tiny_families.auto_class(model_type).from_pretrained(
        folder, output_loading_info=True, **options
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return model


def assert_same_state(found, expected, rtol=0, atol=0):
    torch.testing.assert_close(found.state_dict(), expected.state_dict(), rtol=rtol, atol=atol)


def logits(model):
    with torch.no_grad():
        return model(input_ids=TOKENS).logits


@every_type
def test_from_pretrained_gives_transformers_logits(saved, model_type):
    expected = as_transformers_loads(model_type, saved(model_type))
    found = from_pretrained(saved(model_type), device="cpu")
    assert type(found) is type(expected)
    assert_same_state(found, expected)
    torch.testing.assert_close(logits(found), logits(expected))


@each_type
def test_a_cast_keeps_wide_what_transformers_does(saved, model_type):
    expected = as_transformers_loads(model_type, saved(model_type), dtype=torch.bfloat16)
    assert_same_state(from_pretrained(saved(model_type), device="cpu", dtype="bf16"), expected)


@pytest.mark.full
def test_from_pretrained_on_granite():
    folder = hub_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    expected = as_transformers_loads("granitemoe", folder, dtype=torch.bfloat16)
    assert torch.equal(logits(from_pretrained(folder, device="cpu")), logits(expected))


def test_load_into_fills_stacked_experts(saved):
    expected = as_transformers_loads("mixtral", saved("mixtral"))
    found = transformers.AutoModelForCausalLM.from_config(expected.config)
    load_into(found, saved("mixtral"))
    assert_same_state(found, expected)


def test_a_type_with_no_plugin_keeps_its_stored_names(tmp_path):
    config = transformers.AutoConfig.for_model("olmo", **tiny_families.SIZES, intermediate_size=56)
    expected = transformers.AutoModelForCausalLM.from_config(config)
    expected.save_pretrained(tmp_path)
    assert_same_state(from_pretrained(tmp_path, device="cpu"), expected)


def test_a_fault_of_a_known_type_is_not_hidden_by_the_stored_names(saved, tmp_path):
    shutil.copytree(saved("qwen3"), tmp_path, dirs_exist_ok=True)
    tensors = load_file(tmp_path / "model.safetensors")
    del tensors["model.layers.1.self_attn.k_norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors")
    with pytest.raises(weightloader.ModelError, match=r"missing.*layers\.1\.self_attn\.k_norm"):
        from_pretrained(tmp_path, device="cpu")


def test_a_configuration_is_read_as_transformers_reads_it(saved, tmp_path):
    """Mistral with layer_types is Ministral, and sampling keys count without a file of theirs."""
    shutil.copytree(saved("ministral"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").unlink()
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "mistral", "do_sample": True, "temperature": 0.6, "top_p": 0.9}
    (tmp_path / "config.json").write_text(json.dumps(config))
    expected = as_transformers_loads("ministral", tmp_path)
    found = from_pretrained(tmp_path, device="cpu")
    assert type(found) is type(expected)
    for key in ("do_sample", "temperature", "top_p", "eos_token_id"):
        assert getattr(found.generation_config, key) == getattr(expected.generation_config, key)


@each_type
def test_an_export_of_ranks_joins_into_what_transformers_opens(loader, saved, model_type, tmp_path):
    source = saved(model_type)
    experts = loader.json("plan", source)["model"].get("experts")
    split = ["--tp=2", "--pp=2", *(["--ep=2"] if experts else [])]
    loader("export", source, "--out", tmp_path / "vllm", "--layout=vllm", *split)
    loader("export", tmp_path / "vllm", "--out", tmp_path / "fused", "--layout=fused", "--tp=2")
    loader("export", tmp_path / "fused", "--out", tmp_path / "hf", "--layout=hf")
    found = as_transformers_loads(model_type, tmp_path / "hf")
    assert_same_state(found, as_transformers_loads(model_type, source))


@each_type
def test_a_plan_needs_only_the_configuration(loader, saved, model_type, tmp_path):
    shutil.copy(saved(model_type) / "config.json", tmp_path)
    options = ["--layout=fused", "--max-memory=cpu=1GiB"]
    found, expected = (loader.json("plan", at, *options) for at in (tmp_path, saved(model_type)))
    assert (found["model"], found["devices"]) == (expected["model"], expected["devices"])


def check_merge(loader, model_type, base, folder, **settings):
    model = as_transformers_loads(model_type, base)
    model = peft.get_peft_model(model, peft.LoraConfig(r=3, lora_alpha=5, **settings))
    scramble(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(folder / "adapter")
    adapter = ["--lora", folder / "adapter"]
    summary = loader.json("summary", base, *adapter)
    assert summary["trainable_params"] == model.get_nb_trainable_parameters()[0]

    found = from_pretrained(base, device="cpu", lora=folder / "adapter")
    assert_same_state(found, model.merge_and_unload(), rtol=1e-5, atol=1e-6)
    experts = ["--ep=2"] if loader.json("plan", base)["model"].get("experts") else []
    loader("export", base, *adapter, "--out", folder / "ranks", "--tp=2", *experts)
    assert_same_state(from_pretrained(folder / "ranks", device="cpu"), found)
    loader("export", base, *adapter, "--out", folder / "stored", "--layout=raw")
    assert_same_state(from_pretrained(folder / "stored", device="cpu"), found)


@each_type
def test_an_adapter_merges_as_in_peft(loader, saved, model_type, tmp_path):
    check_merge(loader, model_type, saved(model_type), tmp_path, target_modules="all-linear")


@pytest.mark.parametrize("model_type", some_in_ci(WITH_EXPERTS))
@pytest.mark.parametrize("names", [["gate_up_proj", "down_proj"], ["down_proj"]], ids=len)
def test_an_adapter_on_experts_merges_as_in_peft(loader, saved, model_type, names, tmp_path):
    settings = {
        "target_modules": ["o_proj"] if model_type != "gemma4" else [],
        "target_parameters": [f"experts.{name}" for name in names],
        "rank_pattern": {"experts.down_proj": 2},
    }
    check_merge(loader, model_type, saved(model_type), tmp_path, **settings)


def test_an_adapter_on_a_parameter_that_is_stored_transposed(loader, saved, tmp_path):
    names = ["c_attn.weight", "c_proj.weight"]
    check_merge(loader, "gpt2", saved("gpt2"), tmp_path, target_modules=[], target_parameters=names)


@pytest.mark.parametrize(
    ("model_type", "module"),
    [
        ("mixtral", "experts"),
        ("gpt_oss", "experts"),
        ("deepseek_v3", "mlp.gate"),
        ("gemma3", "multi_modal_projector"),
    ],
)
def test_a_saved_module_may_have_tensors_of_any_name(loader, saved, model_type, module, tmp_path):
    settings = {"target_modules": ["o_proj"], "modules_to_save": [module]}
    check_merge(loader, model_type, saved(model_type), tmp_path, **settings)


@pytest.mark.parametrize(("model_type", "width"), [("mixtral", 24), ("gpt_oss", 48)])
def test_an_adapter_on_square_experts(loader, model_type, width, tmp_path):
    """One stack's shape cannot show which way its factors lie. The other's does."""
    tiny_families.write(model_type, tmp_path / "base", intermediate_size=width)
    names = ["experts.gate_up_proj", "experts.down_proj"]
    check_merge(
        loader, model_type, tmp_path / "base", tmp_path, target_modules=[], target_parameters=names
    )
