"""An hf export is a model to transformers, and a fused one is not."""

import pytest
import torch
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
