"""Decoding and encoding, against each format's own tools."""

import json

import bitsandbytes
import gguf
import peft
import pytest
import quantised_models
import quantisers
import tiny_families
import torch
from compressed_tensors import ModelCompressor
from compressed_tensors import quantization as ct
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import load_file
from tiny_models import scramble
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    BitsAndBytesConfig,
    CompressedTensorsConfig,
    FineGrainedFP8Config,
)
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

TOKENS = torch.tensor([[5, 9, 33, 2, 71, 18]])
# Every side is whole blocks of 128.
BLOCKS = {"num_hidden_layers": 2, "hidden_size": 256, "head_dim": 64, "intermediate_size": 384}


def exported(loader, model, out, *options):
    loader("export", model, "--out", out, *options)
    return load_file(out / "model.safetensors")


def assert_same_bits(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        bits = (x.contiguous().flatten().view(torch.uint8) for x in (found[name], tensor))
        assert torch.equal(*bits), name


def linears(model):
    return {name: module for name, module in model.named_modules() if name.endswith("_proj")}


# ---- Decoding ----


@pytest.mark.parametrize("encoding", ["fp8", "gptq", "awq", "mxfp4"])
def test_random_codes_decode_as_in_their_tool(loader, encoding, tmp_path):
    quantised_models.write(encoding, True, tmp_path)
    dtype = torch.float16 if encoding == "awq" else torch.bfloat16
    options = ["--dequantize", "--dtype", str(dtype).removeprefix("torch.")]
    expected = getattr(quantisers, encoding)(tmp_path / "model.safetensors")
    found = exported(loader, tmp_path, tmp_path / "out", *options)
    assert_same_bits(found, {name: tensor.to(dtype) for name, tensor in expected.items()})


@pytest.mark.parametrize("encoding", ["q8_0", "q4_k"])
def test_random_blocks_decode_as_in_gguf_py(loader, encoding, tmp_path):
    quantised_models.write(encoding, True, tmp_path)
    file = tmp_path / "model.gguf"
    found = exported(
        loader, file, tmp_path / "out", "--dequantize", "--dtype=bf16", "--layout=gguf"
    )
    # This layout keeps norms in fp32.
    assert_same_bits({name: x.bfloat16() for name, x in found.items()}, quantisers.q8_0(file))


SCHEMES = {
    "fp8-tensor": {"num_bits": 8, "type": "float", "strategy": "tensor"},
    "fp8-channel": {"num_bits": 8, "type": "float", "strategy": "channel"},
    "int8-channel": {"num_bits": 8, "strategy": "channel"},
    "int4-group": {"num_bits": 4, "strategy": "group", "group_size": 32},
    "int4-zero-points": {"num_bits": 4, "strategy": "group", "group_size": 64, "symmetric": False},
    "int8-zero-points": {"num_bits": 8, "strategy": "group", "group_size": 64, "symmetric": False},
    "int2-group": {"num_bits": 2, "strategy": "group", "group_size": 32},
}


def compress(model, weights, folder):
    """Rounds to the nearest code, and saves as llm-compressor does."""
    arguments = ct.QuantizationArgs(**weights)
    scheme = ct.QuantizationScheme(targets=["Linear"], weights=arguments)
    config = ct.QuantizationConfig(config_groups={"all": scheme}, ignore=["lm_head"])
    ct.apply_quantization_config(model, config)
    for module in linears(model).values():
        runs = module.weight.data.reshape(*module.weight_scale.shape, -1)
        scale, zero = calculate_qparams(runs.amin(-1), runs.amax(-1), arguments)
        module.weight_scale.data.copy_(scale)
        if not arguments.symmetric:
            module.weight_zero_point.data.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return compressor


@pytest.mark.parametrize("name", SCHEMES)
def test_compressed_tensors_decode_as_in_their_tool(loader, name, tmp_path):
    model = tiny_families.build("qwen3", **BLOCKS)
    compress(model, SCHEMES[name], tmp_path).decompress_model(model)
    expected = {k: v for k, v in model.state_dict().items() if ".weight_" not in k}
    assert_same_bits(exported(loader, tmp_path, tmp_path / "out", "--dequantize"), expected)
    loader("export", tmp_path, "--tp=2", "--out", tmp_path / "ranks")
    joined = exported(loader, tmp_path / "ranks", tmp_path / "joined")
    assert_same_bits(joined, load_file(tmp_path / "model.safetensors"))


def in_four_bits(folder, kind, double=False):
    """The live model, which is also saved as `base` in `folder`."""
    tiny_families.write("qwen3", folder / "plain", **BLOCKS)
    config = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=double
    )
    model = AutoModelForCausalLM.from_pretrained(
        folder / "plain", quantization_config=config, device_map="cpu"
    )
    model.save_pretrained(folder / "base")
    return model


@pytest.mark.parametrize("double", [False, True])
@pytest.mark.parametrize("kind", ["nf4", "fp4"])
def test_four_bits_decode_as_in_bitsandbytes(loader, kind, double, tmp_path):
    model = in_four_bits(tmp_path, kind, double)
    found = exported(loader, tmp_path / "base", tmp_path / "out", "--dequantize")
    for name, module in linears(model).items():
        weight = module.weight
        expected = bitsandbytes.functional.dequantize_4bit(weight.data, weight.quant_state)
        # Whether it fuses the multiply-add of a nested scale depends on the processor.
        tolerance = 1e-6 if double else 0
        torch.testing.assert_close(found[f"{name}.weight"], expected, rtol=tolerance, atol=0)


@pytest.mark.parametrize("dora", [False, True])
def test_a_qlora_merge_runs_as_peft_does(loader, dora, tmp_path):
    base = in_four_bits(tmp_path, "nf4", double=True)
    settings = peft.LoraConfig(r=4, lora_alpha=6, target_modules="all-linear", use_dora=dora)
    model = peft.get_peft_model(base, settings)
    scramble(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path / "adapter")
    options = [tmp_path / "base", "--lora", tmp_path / "adapter", "--out", tmp_path / "out"]
    assert "--dequantize" in loader("export", *options, status=1).stderr
    loader("export", *options, "--dequantize")
    merged = AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    # Outside training, bitsandbytes multiplies in bf16 on processors that can.
    found, expected = merged(TOKENS).logits, model.train()(TOKENS).logits
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-3 * expected.abs().max().item())


# ---- Encoding ----


def by_compressed_tensors(name, weight):
    arguments = ct.QuantizationArgs(**SCHEMES["fp8-channel"])
    scale, zero = calculate_qparams(weight.amin(1, True), weight.amax(1, True), arguments)
    codes = ct.quantize(weight, scale, zero, arguments, dtype=torch.float8_e4m3fn)
    return {name: codes, f"{name}_scale": scale}


def by_transformers(name, weight):
    class Quantizer:
        quantization_config = FineGrainedFP8Config()

    return Fp8Quantize(Quantizer).convert({name: weight})


def by_gguf_py(kind):
    return lambda name, weight: {name: torch.from_numpy(gguf.quantize(weight.numpy(), kind))}


ENCODERS = {
    "fp8": by_compressed_tensors,
    "fp8-block": by_transformers,
    "q8_0": by_gguf_py(gguf.GGMLQuantizationType.Q8_0),
    "q4_0": by_gguf_py(gguf.GGMLQuantizationType.Q4_0),
}


@pytest.mark.parametrize("encoding", ENCODERS)
def test_encoding_gives_the_tools_bytes(loader, encoding, tmp_path):
    model = tiny_families.write("qwen3", tmp_path, dtype=torch.bfloat16, **BLOCKS)
    expected = dict(model.state_dict())
    for name, module in linears(model).items():
        expected |= ENCODERS[encoding](f"{name}.weight", module.weight.data.float())
    assert_same_bits(exported(loader, tmp_path, tmp_path / "out", "--quantize", encoding), expected)


def opened(model_type, folder, **options):
    model, report = tiny_families.auto_class(model_type).from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True, **options
    )
    assert not any(report.values()), report
    return model


def experts_apart(weights):
    """Llama 4's stacks, as the modules that transformers makes of them under compressed-tensors."""
    apart = {}
    for name, tensor in weights.items():
        stem, _, stack = name.rpartition(".")
        if not stem.endswith("feed_forward.experts"):
            apart[name] = tensor
            continue
        roles = stack.split("_")[:-1]
        for role, part in zip(roles, tensor.chunk(len(roles), dim=-1), strict=True):
            apart |= {f"{stem}.{i}.{role}_proj.weight": weight.T for i, weight in enumerate(part)}
    return apart


def assert_same_weights(loader, model_type, folder, settings):
    """transformers must decode the export to the weights that loader does."""
    loader("export", folder, "--dequantize", "--out", folder / "decoded")
    found = opened(model_type, folder, quantization_config=settings).state_dict()
    expected = experts_apart(opened(model_type, folder / "decoded").state_dict())
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def in_fp8(loader, model_type, encoding, folder, **sizes):
    tiny_families.write(model_type, folder, **sizes)
    loader("export", folder, "--quantize", encoding, "--out", folder / encoding)
    return folder / encoding


def few_in_ci(types, few):
    return [pytest.param(name, marks=[] if name in few else pytest.mark.full) for name in types]


# GPT-2 stores every matrix transposed.
OPENED = [name for name in tiny_families.TYPES if name != "gpt2"]


@pytest.mark.parametrize("model_type", few_in_ci(OPENED, ["mixtral", "gemma3", "phimoe", "llama4"]))
def test_transformers_opens_an_fp8_export(loader, model_type, tmp_path):
    export = in_fp8(loader, model_type, "fp8", tmp_path)
    assert opened(model_type, export)(TOKENS).logits.isfinite().all()
    stated = json.loads((export / "config.json").read_text())["quantization_config"]
    settings = CompressedTensorsConfig(**stated, dequantize=True)
    assert_same_weights(loader, model_type, export, settings)


def test_llama4s_experts_are_encoded_one_by_one_and_stay_apart(loader, tmp_path):
    model = tiny_families.write("llama4_text", tmp_path)
    found = exported(loader, tmp_path, tmp_path / "fp8", "--quantize", "fp8")
    expected = {}
    for name, weight in experts_apart(model.state_dict()).items():
        expected |= by_compressed_tensors(name, weight) if ".experts." in name else {}
    assert_same_bits({k: v for k, v in found.items() if ".experts." in k}, expected)
    for ep in (1, 2):
        ranks = tmp_path / f"ranks{ep}"
        loader("export", tmp_path / "fp8", "--tp=2", "--ep", ep, "--out", ranks)
        assert_same_bits(exported(loader, ranks, tmp_path / f"joined{ep}"), found)


# transformers stacks the experts of all three. The hf layout does so only for gpt-oss, and for
# Llama 4 in q8_0.
@pytest.mark.parametrize("model_type", ["mixtral", "llama4_text", "gpt_oss"])
def test_the_summary_has_the_bytes_that_quantising_gives(loader, model_type, tmp_path):
    tiny_families.write(model_type, tmp_path, hidden_size=64, intermediate_size=64)
    for encoding in ("fp8", "q8_0"):
        tensors = exported(loader, tmp_path, tmp_path / encoding, "--quantize", encoding)
        summary = loader.json("summary", tmp_path, "--quantize", encoding)
        assert summary["bytes"] == sum(tensor.nbytes for tensor in tensors.values())


IN_BLOCKS = ["qwen3", "qwen3_moe", "phi3", "mixtral", "phimoe", "gpt_oss", "granitemoe", "llava"]


@pytest.mark.parametrize("model_type", few_in_ci(IN_BLOCKS, ["qwen3_moe"]))
def test_transformers_opens_an_export_of_fp8_blocks(loader, model_type, tmp_path, monkeypatch):
    export = in_fp8(loader, model_type, "fp8-block", tmp_path, **BLOCKS)
    assert_same_weights(loader, model_type, export, FineGrainedFP8Config(dequantize=True))
    # With a GPU it keeps the codes, and only then reads the list of skipped modules.
    monkeypatch.setattr(FineGrainedFP8HfQuantizer, "validate_environment", lambda *_, **__: None)
    dtypes = {parameter.dtype for parameter in opened(model_type, export).parameters()}
    assert dtypes == {torch.float32, torch.float8_e4m3fn}


@pytest.mark.full
def test_a_real_model_answers_in_fp8(loader, smollm, tmp_path):
    loader("export", smollm, "--quantize", "fp8", "--out", tmp_path)
    model, tokenizer = opened("llama", tmp_path), AutoTokenizer.from_pretrained(tmp_path)
    chat = [{"role": "user", "content": "What is the capital of France?"}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    assert "Paris" in tokenizer.decode(model.generate(**prompt, max_new_tokens=8)[0])
