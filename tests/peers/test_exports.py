"""An hf export is a model to transformers, and a fused one is not."""

import pytest
import torch
from safetensors.torch import load_file
from sdk_support import weightloader
from transformers import AutoModelForCausalLM, AutoTokenizer


def test_transformers_opens_a_sharded_hf_export(loader, smollm, tmp_path):
    options = ["--layout", "hf", "--dtype", "fp32", "--max-shard-size", "200MB"]
    loader("export", smollm, "--out", tmp_path, *options)
    assert len(list(tmp_path.glob("model-*.safetensors"))) == 3
    model, report = AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype="auto", output_loading_info=True
    )
    assert not any(report.values()), report
    original = AutoModelForCausalLM.from_pretrained(smollm, dtype=torch.float32)
    torch.testing.assert_close(model.state_dict(), original.state_dict(), rtol=0, atol=0)
    assert model.generation_config.eos_token_id == original.generation_config.eos_token_id

    chat = [{"role": "user", "content": "What is the capital of France?"}]
    ours, theirs = (AutoTokenizer.from_pretrained(folder) for folder in (tmp_path, smollm))
    assert ours.apply_chat_template(chat) == theirs.apply_chat_template(chat)

    loader("export", smollm, "--out", tmp_path, "--force")
    assert [path.name for path in tmp_path.iterdir()] == ["model.safetensors"]
    with pytest.raises((OSError, ValueError), match=r"config\.json"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


OWN_LAYOUT = """
otherwise: hf
tensors: [
  {name: "blocks.{layer}.kvq", roles: ["attn.k", "attn.v", "attn.q"]}
  {name: "blocks.{layer}.down", roles: ["ffn.down"], transpose: true}
]
"""


@pytest.mark.parametrize("own", [False, True], ids=["vllm", "file"])
def test_an_engines_layout_exports_back_to_the_original(loader, smollm, own, tmp_path):
    original = load_file(smollm / "model.safetensors")
    layout = tmp_path / "mine.hjson" if own else "vllm"
    (tmp_path / "mine.hjson").write_text(OWN_LAYOUT)
    name = "blocks.7.kvq.weight" if own else "model.layers.7.self_attn.qkv_proj.weight"
    parts = [
        original[f"model.layers.7.self_attn.{x}_proj.weight"] for x in ("kvq" if own else "qkv")
    ]
    weights = weightloader.load(smollm, layout=layout, device="cpu")
    assert torch.equal(torch.from_dlpack(weights[name]), torch.cat(parts))

    loader("export", smollm, "--out", tmp_path / "ranks", "--layout", layout, "--tp=3")
    (tmp_path / "mine.hjson").unlink()
    loader("export", tmp_path / "ranks", "--out", tmp_path / "back", "--layout=hf")
    back = load_file(tmp_path / "back/model.safetensors")
    torch.testing.assert_close(back, original, rtol=0, atol=0)
