"""llama.cpp runs GGUF exports as transformers runs their sources, and its own files load."""

import copy
import shutil

import gguf
import llama_cpp
import numpy as np
import pytest
import tiny_tokenizers
import torch
import transformers
from conftest import hub_model
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file
from tiny_families import GRANITE, TOWER
from tiny_tokenizers import TEXT, TOKENS

pytestmark = llama_cpp.needs_llama_cpp

PROMPT = "The plan places each layer on one device"
SIZES = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": TOKENS + 8,
    "max_position_embeddings": 512,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 32, "sliding_window": 4}
GEMMA3 = GEMMA | {"num_hidden_layers": 6}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, **settings}}


BANDS = {"low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1 + i / 4 for i in range(8)], "long_factor": [9.0] * 8}
# A name starts with the model's type.
MODELS = {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 32} | rope("default"),
    "llama-bands": {"tie_word_embeddings": True} | rope("llama3", factor=8.0, **BANDS),
    "llama-linear": rope("linear", factor=4.0),
    "mistral": {"sliding_window": None},
    "mixtral": EXPERTS,
    "qwen2": {},
    "qwen2-yarn": rope("yarn", factor=4.0, original_max_position_embeddings=128),
    "qwen3": {"head_dim": 32},
    "qwen3_moe": {"num_experts": 5, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    | {"head_dim": 32, "norm_topk_prob": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA3,
    "gemma3": GEMMA3,
    "phi3": {},
    "phi3-partial": {"partial_rotary_factor": 0.5},
    "phi3-long": {"original_max_position_embeddings": 256} | rope("longrope", **FACTORS),
    "granite": GRANITE,
    "granitemoe": GRANITE | EXPERTS,
    "gpt_oss": EXPERTS | {"head_dim": 32, "sliding_window": 4} | rope("default"),
}


def write_model(name, folder, **changes):
    kind, settings = name.partition("-")[0], copy.deepcopy(SIZES | MODELS[name] | changes)
    maker = transformers.AutoModelForCausalLM
    if kind == "gemma3":
        settings = {"text_config": settings, "vision_config": TOWER, "image_token_index": TOKENS}
        maker = transformers.AutoModelForImageTextToText
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **settings)
    model = maker.from_config(config, attn_implementation="eager").eval()
    with torch.no_grad():
        for tensor in model.parameters():
            tensor.normal_(mean=0.7 if tensor.ndim == 1 and tensor.min() == 1 else 0, std=0.2)
    model.save_pretrained(folder)
    return model


def logits_of(model, tokens):
    with torch.no_grad():
        return model(input_ids=torch.tensor(tokens)[None].long()).logits[0, -1].numpy()


def assert_close(found, expected, tolerance=2e-3):
    np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * np.abs(expected).max())


def assert_runs_as(file, model, **options):
    tokens, logits = llama_cpp.last_logits(file, PROMPT)
    assert len(tokens) > 4  # longer than the windows
    assert_close(logits, logits_of(model, tokens), **options)


def reopened(loader, file, out):
    loader("export", file, "--out", out, "--dequantize", "--dtype", "fp32")
    return transformers.AutoModelForCausalLM.from_pretrained(out, attn_implementation="eager")


def export(loader, source, file, *options):
    loader("export", source, "--format", "gguf", "--out", file, *options)
    return file


def assert_same_tensors(ours, theirs):
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name] != theirs[name]] == []


def tokenizer_keys(keys):
    return {name: value for name, value in keys.items() if name.startswith("tokenizer.")}


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pieces")
    tiny_tokenizers.write_sentencepiece(folder)
    return folder / "tokenizer.model"


# ---- Tiny models ----


@pytest.mark.parametrize("name", MODELS)
def test_each_family_runs_in_llama_cpp_and_comes_back(loader, pieces, name, tmp_path):
    model = write_model(name, tmp_path / "model")
    shutil.copy(pieces, tmp_path / "model")
    file = export(loader, tmp_path / "model", tmp_path / "m.gguf")
    assert_runs_as(file, model)
    tokens = list(range(3, 20))
    back = reopened(loader, file, tmp_path / "back")
    assert_close(logits_of(back, tokens), logits_of(model, tokens), 1e-4)


@pytest.mark.parametrize("name", ["llama", "gemma2", "phi3"])
def test_one_command_merges_an_adapter(loader, pieces, name, tmp_path):
    model = write_model(name, tmp_path / "model")
    shutil.copy(pieces, tmp_path / "model")
    base = export(loader, tmp_path / "model", tmp_path / "base.gguf")
    settings = LoraConfig(r=4, target_modules="all-linear", init_lora_weights=False)
    adapted = get_peft_model(model, settings).eval()
    adapted.save_pretrained(tmp_path / "lora")
    lora = ("--lora", tmp_path / "lora")
    assert_runs_as(export(loader, tmp_path / "model", tmp_path / "a.gguf", *lora), adapted)
    assert_runs_as(export(loader, base, tmp_path / "b.gguf", *lora), adapted)
    small = export(loader, tmp_path / "model", tmp_path / "c.gguf", *lora, "--quantize", "q8_0")
    assert_runs_as(small, adapted, tolerance=0.1)
    with pytest.raises(AssertionError):
        assert_runs_as(base, adapted, tolerance=0.1)


@pytest.mark.full
def test_each_family_has_the_converters_tensors(loader, pieces, smollm, tmp_path):
    # The converter takes gpt-oss only in MXFP4.
    files = {tmp_path / name: tmp_path / f"{name}.gguf" for name in MODELS if name != "gpt_oss"}
    for folder in files:
        byte_level = folder.name == "qwen3_moe"  # there it needs a tokenizer that it knows
        write_model(folder.name, folder, **({"vocab_size": 49152} if byte_level else {}))
        shutil.copy(smollm / "tokenizer.json" if byte_level else pieces, folder)
        if byte_level:
            (folder / "tokenizer_config.json").write_text(
                '{"tokenizer_class": "TokenizersBackend"}'
            )
    llama_cpp.convert("q8_0", files)
    for folder, file in files.items():
        ours = export(loader, folder, folder / "ours.gguf", "--quantize", "q8_0")
        ours, theirs = (llama_cpp.contents(path)[1] for path in (ours, file))
        if "rope_freqs.weight" in theirs:  # it computes them in fp32
            divisors = (np.frombuffer(t.pop("rope_freqs.weight")[2], "f4") for t in (ours, theirs))
            np.testing.assert_allclose(*divisors, rtol=1e-6)
        assert_same_tensors(ours, theirs)
        # In fp32, llama.cpp does not round the activations.
        plain = export(loader, file, folder / "plain.gguf", "--dequantize", "--dtype", "fp32")
        back = reopened(loader, file, folder / "back")
        assert_runs_as(plain, back)
        assert_runs_as(file, back, tolerance=0.1)


# ---- Tokenizers ----


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    folder = tmp_path_factory.mktemp("weights")
    write_model("mistral", folder)
    return folder


@pytest.mark.parametrize("splitter", tiny_tokenizers.SPLITTERS)
def test_byte_level_tokens(loader, weights, splitter, tmp_path):
    folder = shutil.copytree(weights, tmp_path / "model")
    tokenizer = tiny_tokenizers.write_byte_level(folder, splitter)
    file = export(loader, folder, tmp_path / "m.gguf")
    assert llama_cpp.contents(file)[0]["tokenizer.ggml.pre"][1] == splitter
    text = f"{TEXT}<think>so</s> on"
    assert llama_cpp.tokens(file, text) == tokenizer.encode(text).ids


@pytest.mark.parametrize("adds_space", [True, False])
def test_sentencepiece_tokens_from_either_file(loader, weights, adds_space, tmp_path):
    folder = shutil.copytree(weights, tmp_path / "model")
    expected = tiny_tokenizers.write_sentencepiece(folder, adds_space).encode(TEXT, add_bos=True)
    assert llama_cpp.tokens(export(loader, folder, tmp_path / "a.gguf"), TEXT) == expected
    options = {"add_bos_token": True, "add_prefix_space": adds_space}
    converted = transformers.LlamaTokenizer.from_pretrained(folder, **options)
    converted.save_pretrained(folder)
    (folder / "tokenizer.model").unlink()
    assert converted.encode(TEXT) == expected
    assert llama_cpp.tokens(export(loader, folder, tmp_path / "b.gguf"), TEXT) == expected


# ---- Files that llama.cpp makes ----


def decoded(tensor):
    kind, shape, data = tensor
    rows = np.frombuffer(data, np.uint8).reshape(*shape[:0:-1], -1)
    return torch.tensor(gguf.dequantize(rows, kind))


@pytest.mark.parametrize(
    "mix",
    ["Q4_K_M"]
    + [
        pytest.param(mix, marks=pytest.mark.full)
        for mix in ("Q2_K", "Q3_K_L", "Q5_K_S", "Q6_K", "Q4_1", "Q5_0", "IQ4_XS", "MXFP4_MOE")
    ],
)
def test_quantised_and_split_by_llama_cpp(loader, pieces, mix, tmp_path):
    write_model("mixtral", tmp_path / "model", hidden_size=256, intermediate_size=256)
    shutil.copy(pieces, tmp_path / "model")
    whole = tmp_path / "whole.gguf"
    llama_cpp.program(
        "quantize", export(loader, tmp_path / "model", tmp_path / "a.gguf"), whole, mix
    )
    (tmp_path / "parts").mkdir()
    split = ("--split-max-tensors", 9, "--no-tensor-first-split")
    llama_cpp.program("gguf-split", *split, whole, tmp_path / "parts/m")
    keys, tensors = llama_cpp.contents(whole)

    options = ("--layout", "gguf", "--dequantize", "--dtype", "fp32")
    loader("export", tmp_path / "parts", "--out", tmp_path / "floats", *options)
    expected = {name: decoded(tensor) for name, tensor in tensors.items()}
    found = load_file(tmp_path / "floats/model.safetensors")
    torch.testing.assert_close(found, expected, rtol=0, atol=0)

    joined = llama_cpp.contents(export(loader, tmp_path / "parts", tmp_path / "joined.gguf"))
    assert_same_tensors(joined[1], tensors)
    assert tokenizer_keys(joined[0]) == tokenizer_keys(keys)


def test_gpt_oss_in_blocks_names_the_layout_that_holds_it(loader, pieces, tmp_path):
    write_model("gpt_oss", tmp_path)
    shutil.copy(pieces, tmp_path)
    file = tmp_path / "packed.gguf"
    llama_cpp.program("quantize", export(loader, tmp_path, tmp_path / "a.gguf"), file, "MXFP4_MOE")
    assert "--layout gguf" in loader(file, "--device=cpu", status=1).stderr
    loader("export", file, "--layout=gguf", "--out", tmp_path / "out")
    name = "blk.1.ffn_up_exps.weight"
    found = load_file(tmp_path / "out/model.safetensors")[name]
    assert found.numpy().tobytes() == llama_cpp.contents(file)[1][name][2]


def test_the_public_vocabulary_files_open(loader):
    files = sorted((llama_cpp.CONVERTER / "models").glob("*.gguf"))
    assert len(files) > 15
    for file in files:
        assert loader.json(file, "--layout", "raw", "--device", "cpu")["tensors"] == 0


# ---- Real models ----


@pytest.mark.full
def test_smollm_is_what_the_converter_makes(loader, smollm, tmp_path):
    ours = export(loader, smollm, tmp_path / "ours.gguf", "--quantize", "q8_0")
    theirs = tmp_path / "theirs.gguf"
    llama_cpp.convert("q8_0", {smollm: theirs})
    (our_keys, our_tensors), (keys, tensors) = map(llama_cpp.contents, (ours, theirs))
    assert_same_tensors(our_tensors, tensors)
    # The other general keys are labels, from the folder's name and the model's card.
    general = [f"general.{name}" for name in ("architecture", "file_type", "quantization_version")]
    compared = [name for name in our_keys | keys if name.startswith(("llama.", "tokenizer."))]
    assert [name for name in general + compared if our_keys.get(name) != keys.get(name)] == []
    text = llama_cpp.generate(ours, "The capital of France is", 32)
    assert "Paris" in text
    assert text == llama_cpp.generate(theirs, "The capital of France is", 32)


@pytest.mark.full
def test_llama_cpp_runs_granite_with_its_experts(loader, tmp_path):
    folder = hub_model("ibm-granite/granite-3.1-1b-a400m-instruct")
    file = export(loader, folder, tmp_path / "granite.gguf", "--quantize", "q8_0")
    assert "Paris" in llama_cpp.generate(file, "The capital of France is", 8)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    chat = tokenizer.apply_chat_template([{"role": "user", "content": TEXT}], tokenize=False)
    assert llama_cpp.tokens(file, chat) == tokenizer.encode(chat)
    file.unlink()
