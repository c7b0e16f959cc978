"""What published checkpoints have and tiny ones lack, against transformers' reading of it."""

import json

import pytest
import tiny_families
import torch
import transformers
from safetensors.torch import load_file, save_file
from sdk_support import weightloader
from tiny_families import TYPES, WITH_TOWERS, some_in_ci

BUDGET = 1 << 44
PLAN = ("--max-memory", f"cpu={BUDGET}", "--layout", "hf")
# transformers builds no audio tower, and no Ministral at all, without these.
NEEDED = {"gemma4": {"audio_config": {}}, "ministral": {"head_dim": 128}}


def tensors_of(folder, **options):
    weights = weightloader.load(folder, device="cpu", **options)
    return {name: torch.from_dlpack(tensor) for name, tensor in weights.items()}


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def facts(model):
    """A description, without the ways in which two files may spell one scaling."""

    def plain(rope):
        repeats = ("type", "rope_theta", "max_position_embeddings")
        return rope and {key: value for key, value in rope.items() if key not in repeats}

    layers = model["per_layer"]
    if "rope_scaling" in layers:
        layers["rope_scaling"] = [plain(rope) for rope in layers["rope_scaling"]]
    return model | {"rope_scaling": plain(model["rope_scaling"])}


@pytest.mark.parametrize("model_type", some_in_ci(TYPES))
def test_absent_keys_take_the_defaults(loader, model_type, tmp_path):
    sparse = {"model_type": model_type} | NEEDED.get(model_type, {})
    if model_type in WITH_TOWERS:
        sparse |= {"text_config": {}, "vision_config": {}}
    (tmp_path / "config.json").write_text(json.dumps(sparse))
    described = loader.json("plan", tmp_path, *PLAN)["model"]
    counted = loader.json("summary", tmp_path, "--depth=1")["total_params"]

    config = transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        assert counted == tiny_families.auto_class(model_type).from_config(config).num_parameters()
    config.to_json_file(tmp_path / "config.json", use_diff=False)
    assert facts(described) == facts(loader.json("plan", tmp_path, *PLAN)["model"])


@pytest.mark.parametrize(
    "model_type",
    some_in_ci(
        ["mixtral", "qwen3_moe", "deepseek_v3", "granitemoe", "qwen3_vl_moe", "qwen3_5_moe"]
    ),
)
def test_experts_load_alike_stacked_and_apart(model_type, tmp_path):
    model = tiny_families.build(model_type)
    model.save_pretrained(tmp_path / "converted", max_shard_size="100KB")
    model.save_pretrained(tmp_path / "live", save_original_format=False, max_shard_size="100KB")
    live = tensors_of(tmp_path / "live", layout="fused")
    assert_same(tensors_of(tmp_path / "converted", layout="fused"), live)
    *_, last = (x for name, x in model.state_dict().items() if name.endswith("experts.down_proj"))
    assert_same(live["layers.3.experts.down.weight"], last.mT)


@pytest.mark.parametrize(
    ("model_type", "draft"),
    some_in_ci(
        [
            ("deepseek_v3", "model.layers.4."),
            ("glm4_moe", "model.layers.4."),
            ("qwen3_next", "mtp.layers.0."),
            ("qwen3_5_moe", "mtp.layers.0."),
        ]
    ),
)
def test_draft_layers_are_left_out(loader, model_type, draft, tmp_path):
    tiny_families.write(model_type, tmp_path)
    expected = tensors_of(tmp_path, layout="fused")
    stored = load_file(tmp_path / "model.safetensors")
    last = {n.partition(".layers.3.")[2]: x.clone() for n, x in stored.items() if ".layers.3." in n}
    stored |= {draft + name: x for name, x in last.items()}
    save_file(stored, tmp_path / "model.safetensors")
    with pytest.warns(weightloader.LoaderWarning, match="draft layers"):
        assert_same(tensors_of(tmp_path, layout="fused"), expected)
    assert tensors_of(tmp_path).keys() == stored.keys()

    save_file(stored | {"model.layers.5.stray": torch.ones(1)}, tmp_path / "model.safetensors")
    assert "stray" in loader(tmp_path, "--layout=hf", "--device=cpu", status=1).stderr


@pytest.mark.full
def test_gemma_4_with_its_audio_tower(tmp_path):
    config = tiny_families.configuration("gemma4")
    config.audio_config = transformers.Gemma4AudioConfig(
        hidden_size=16, num_hidden_layers=2, subsampling_conv_channels=[8, 6], output_proj_dims=10
    )
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path)
    stored = load_file(tmp_path / "model.safetensors")
    assert any("audio_tower" in name for name in stored)
    loaded = tensors_of(tmp_path, layout="hf")
    assert_same({name: loaded[name] for name in stored}, stored)


def cache_bytes(layer):
    if hasattr(layer, "recurrent_states"):
        state, recent = layer.recurrent_states[0], layer.conv_states[0]
        return state.nbytes + recent.float().nbytes  # the loader counts both as the wider
    if layer.keys is None:  # it reuses another layer's
        return 0
    total = layer.keys.nbytes + layer.values.nbytes
    # Between steps, a sliding layer keeps one token less than a step needs.
    return total + total // layer.keys.shape[-2] * layer.is_sliding


@pytest.mark.parametrize(
    "model_type",
    some_in_ci(
        [
            "qwen3",
            "falcon",
            "gemma3",
            "gemma4_text",
            "gemma4",
            "llama4_text",
            "deepseek_v3",
            "qwen3_next",
        ]
    ),
)
def test_the_context_is_as_large_as_transformers_cache(loader, model_type, tmp_path):
    model = tiny_families.write(model_type, tmp_path, dtype=torch.bfloat16)
    model.set_experts_implementation("eager")  # the default wants rows of 16 bytes
    with torch.no_grad():
        cache = model(input_ids=torch.full((3, 20), 5), use_cache=True).past_key_values
    (device,) = loader.json("plan", tmp_path, *PLAN, "--context=20", "--batch=3")["devices"]
    assert BUDGET - device["budget"] == sum(cache_bytes(layer) for layer in cache.layers)
