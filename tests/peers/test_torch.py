"""weightloader.torch against safetensors and transformers."""

import json

import pytest
import safetensors.torch
import torch
import transformers
from sdk_support import serving, weightloader
from weightloader.torch import from_pretrained, load_file, load_into

PROMPT = torch.tensor([[1, 4093, 198, 1780, 314, 260, 3575, 282, 4649, 47]])
SMALL = {
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_attention_heads": 4,
    "num_hidden_layers": 2,
    "vocab_size": 53,
}


def generated(model):
    return model.generate(PROMPT, max_new_tokens=8, min_new_tokens=8, do_sample=False).tolist()


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        pair = (item.reshape(-1).contiguous().view(torch.uint8) for item in (found[name], tensor))
        assert torch.equal(*pair), name


def small_model(folder=None, family="Llama", seed=0, **changes):
    torch.manual_seed(seed)
    config = getattr(transformers, f"{family}Config")(**SMALL | changes)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    if folder:
        model.save_pretrained(folder)
    return model


def test_load_file_is_a_drop_in(tmp_path):
    names = "float64 bfloat16 float16 int64 uint16 complex64 float8_e4m3fn float8_e5m2"
    names += " float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu float4_e2m1fn_x2"
    bits = torch.arange(96, dtype=torch.uint8).reshape(3, 32)
    tensors = {name: bits.clone().view(getattr(torch, name)) for name in names.split()}
    tensors |= {"flags": bits > 9, "scalar": torch.tensor(1.5), "empty": torch.zeros(0, 3)}
    path = tmp_path / "weights.safetensors"
    safetensors.torch.save_file(tensors, path)
    assert_same_tensors(load_file(path), safetensors.torch.load_file(path))
    assert_same_tensors(load_file(str(path), device=torch.device("cpu")), tensors)
    assert load_file(path, "meta")["flags"].is_meta

    module = {name: torch.empty_like(tensor) for name, tensor in tensors.items()}
    del module["float4_e2m1fn_x2"]
    load_into(module, path, layout="raw", strict=False)
    assert_same_tensors(module, {name: tensors[name] for name in module})


def test_from_pretrained_generates_transformers_tokens(smollm, loader, tmp_path):
    reference = transformers.AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    expected = generated(reference)
    random_state = torch.get_rng_state()
    model = from_pretrained(smollm, dtype=torch.float32, device="cpu")
    assert torch.equal(torch.get_rng_state(), random_state)
    assert generated(model) == expected
    assert_same_tensors(model.state_dict(), reference.state_dict())
    assert_same_tensors(dict(model.named_buffers()), dict(reference.named_buffers()))
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert model.generation_config.to_diff_dict() == reference.generation_config.to_diff_dict()
    assert not model.training
    # PyTorch can resize memory of its own, and no other.
    assert not any(item.untyped_storage().resizable() for item in model.parameters())

    with serving(loader.path, tmp_path / "s", smollm.parents[2]):
        attached = from_pretrained(smollm, dtype="fp32", device="cpu", server=tmp_path / "s")
    assert generated(attached) == expected


@pytest.mark.parametrize("family", ["GPTNeoX", "Qwen2", "Glm"])
def test_from_pretrained_gives_each_familys_logits(family, tmp_path):
    changes = {} if family == "GPTNeoX" else {"num_key_value_heads": 2, "pad_token_id": 0}
    reference = small_model(tmp_path, family, **changes)
    model = from_pretrained(tmp_path, device="cpu")
    assert type(model) is type(reference)
    assert torch.equal(model(PROMPT % 53).logits, reference(PROMPT % 53).logits)

    empty = small_model(None, family, seed=1, **changes)
    load_into(empty, tmp_path)
    assert_same_tensors(empty.state_dict(), reference.state_dict())


def test_from_pretrained_takes_a_class_and_its_model_trains_and_saves(tmp_path):
    reference = small_model(tmp_path, tie_word_embeddings=False)
    base = from_pretrained(tmp_path, model_class=transformers.AutoModel, device="cpu")
    assert_same_tensors(base.state_dict(), reference.model.state_dict())
    with pytest.raises(weightloader.ModelError, match=r"lacks score\.weight"):
        from_pretrained(tmp_path, model_class=transformers.LlamaForSequenceClassification)
    with pytest.raises(weightloader.UsageError, match="no tp"):
        from_pretrained(tmp_path, tp=2, device="cpu")

    model = from_pretrained(tmp_path, device="cpu", attn_implementation="eager")
    assert model.config._attn_implementation == "eager"
    model(PROMPT % 53, labels=PROMPT % 53).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1).step()
    assert not torch.equal(model.lm_head.weight, reference.lm_head.weight)
    model.save_pretrained(tmp_path / "trained")
    assert_same_tensors(load_file(tmp_path / "trained"), model.state_dict())


def test_a_tied_model_that_stores_two_different_matrices_keeps_both(tmp_path):
    reference = small_model(tmp_path, tie_word_embeddings=False)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    model = from_pretrained(tmp_path, device="cpu")
    model.tie_weights()
    assert_same_tensors(model.state_dict(), reference.state_dict())
    with pytest.raises(weightloader.ModelError, match="different values"):
        load_into(small_model(tie_word_embeddings=True), tmp_path)


def test_load_into_fills_in_place_whatever_the_dtype_and_strides(tmp_path):
    stored = small_model(tmp_path, tie_word_embeddings=True).state_dict()
    module = small_model(seed=1, tie_word_embeddings=False).to(torch.bfloat16)
    module.model.norm.float()
    module.model.layers[0].half()
    up = module.model.layers[1].mlp.up_proj
    up.weight = torch.nn.Parameter(up.weight.detach().t().contiguous().t())
    before = {name: (item.data_ptr(), item._version) for name, item in module.named_parameters()}

    report = load_into(module, tmp_path)
    live = module.state_dict()
    assert_same_tensors(live, {name: stored[name].to(live[name].dtype) for name in live})
    for name, item in module.named_parameters():
        assert item.data_ptr() == before[name][0] and item._version > before[name][1]
    assert report["missing"] == report["unexpected"] == []


def test_load_into_refuses_before_it_writes(tmp_path):
    small_model(tmp_path)
    deeper = small_model(seed=1, num_hidden_layers=3)
    before = {name: tensor.clone() for name, tensor in deeper.state_dict().items()}
    with pytest.raises(weightloader.ModelError, match=r"lacks model\.layers\.2\."):
        load_into(deeper, tmp_path)
    with pytest.raises(weightloader.UsageError, match=r"float32 in the module.*fp16"):
        load_into(deeper, tmp_path, dtype="fp16", strict=False)
    assert_same_tensors(deeper.state_dict(), before)
    assert len(load_into(deeper, tmp_path, strict=False)["missing"]) == 9

    with pytest.raises(weightloader.ModelError, match=r"\[48, 32\] in the module, but \[40, 32\]"):
        load_into(small_model(intermediate_size=48), tmp_path)
    with pytest.raises(weightloader.ModelError, match="no place for"):
        load_into(small_model(num_hidden_layers=1), tmp_path)
    with pytest.raises(weightloader.UsageError, match="to_empty"):
        load_into(small_model().to("meta"), tmp_path)
    with pytest.raises(weightloader.ModelError, match="only floats are cast"):
        load_into({"model.norm.weight": torch.zeros(32, dtype=torch.int32)}, tmp_path, strict=False)
