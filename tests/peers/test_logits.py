"""The fused tensors, run as an engine would run them, give transformers' logits."""

import json
import os
import subprocess
import sys
from pathlib import Path

import fused_forward
import pytest
import torch
from fused_forward import TOKENS
from safetensors.torch import load_file
from tiny_models import tiny_model
from transformers import AutoModelForCausalLM
from weightloader.prove import prove


def logits_of(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with torch.no_grad():
        return model(TOKENS[None]).logits[0]


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=2e-4 * expected.abs().max().item())


def assert_same_tensors(found, expected):
    found, expected = load_file(found), load_file(expected)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", ["smollm", "pythia", "gpt2"])
def test_real_weights(request, name):
    report = prove(request.getfixturevalue(name))
    assert report["result"] == "same", report["runs"]


def test_gpt2_loads_raw_as_safetensors_reads_it(loader, gpt2, tmp_path):
    assert loader.json("export", gpt2, "--out", tmp_path)["layout"] == "raw"
    assert_same_tensors(tmp_path / "model.safetensors", gpt2 / "model.safetensors")


def test_a_raw_export_of_a_trainers_state_is_still_a_model(loader, tmp_path):
    state = tiny_model("llama", tmp_path / "model").state_dict()
    torch.save({"model": state, "step": torch.tensor(7)}, tmp_path / "model/last.ckpt")
    loader("export", tmp_path / "model/last.ckpt", "--out", tmp_path / "raw", "--layout=raw")
    loader("export", tmp_path / "raw", "--out", tmp_path / "hf", "--layout=hf")
    assert_same_tensors(tmp_path / "hf/model.safetensors", tmp_path / "model/model.safetensors")


def write_meta_shards(model, folder, embedding_axis):
    def paired(weight):
        return weight.view(-1, 2, 6, 48).transpose(1, 2).reshape(weight.shape)

    state = model.state_dict()
    whole = {
        "tok_embeddings": (state["model.embed_tokens.weight"], embedding_axis),
        "norm": (state["model.norm.weight"], None),
        "output": (state["lm_head.weight"], 0),
    }
    for number, layer in enumerate(model.model.layers):
        for name, entry in {
            "attention.wq": (paired(layer.self_attn.q_proj.weight), 0),
            "attention.wk": (paired(layer.self_attn.k_proj.weight), 0),
            "attention.wv": (layer.self_attn.v_proj.weight, 0),
            "attention.wo": (layer.self_attn.o_proj.weight, 1),
            "feed_forward.w1": (layer.mlp.gate_proj.weight, 0),
            "feed_forward.w2": (layer.mlp.down_proj.weight, 1),
            "feed_forward.w3": (layer.mlp.up_proj.weight, 0),
            "attention_norm": (layer.input_layernorm.weight, None),
            "ffn_norm": (layer.post_attention_layernorm.weight, None),
        }.items():
            whole[f"layers.{number}.{name}"] = entry
    for shard in range(2):
        tensors = {
            f"{name}.weight": (weight if axis is None else weight.chunk(2, axis)[shard]).detach()
            for name, (weight, axis) in whole.items()
        }
        torch.save(tensors, folder / f"consolidated.{shard:02}.pth")
    # F is trunc(0.55 * trunc(8 * 48 / 3)) = 70, rounded up to 72.
    params = {"dim": 48, "n_layers": 3, "n_heads": 6, "n_kv_heads": 2, "head_dim": 12}
    params |= {"vocab_size": -1, "multiple_of": 8, "ffn_dim_multiplier": 0.55, "norm_eps": 1e-6}
    (folder / "params.json").write_text(json.dumps(params))


@pytest.mark.parametrize("embedding_axis", [0, 1])
def test_meta_shards_export_to_a_transformers_model(loader, embedding_axis, tmp_path):
    model = tiny_model("llama", tmp_path / "unused")
    model.resize_token_embeddings(100)
    write_meta_shards(model, tmp_path, embedding_axis)
    loader("export", tmp_path, "--out", tmp_path / "out", "--layout", "hf")
    assert torch.equal(logits_of(tmp_path / "out"), model(TOKENS[None]).logits[0])


def torchrun(ranks, *command):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return launch([*launcher, *local, *command], GLOO_SOCKET_IFNAME="lo")


def mpirun(ranks, *command):
    local = ["--mca", "btl", "self", "--mca", "oob_tcp_if_include", "lo"]
    return launch(
        ["mpirun", "--allow-run-as-root", "--oversubscribe", *local, "-n", ranks, *command]
    )


def launch(command, **variables):
    return subprocess.run(
        [str(word) for word in command],
        env=os.environ | variables,
        capture_output=True,
        text=True,
        timeout=300,
        check=False,
    )


def test_torchrun_ranks_run_their_own_slices(loader, smollm, tmp_path):
    result = torchrun(3, Path(fused_forward.__file__), loader.path, smollm, tmp_path)
    assert result.returncode == 0, result.stderr
    expected = logits_of(smollm)
    for rank in range(3):
        assert_close(torch.load(tmp_path / f"logits{rank}.pt"), expected)


def test_mpirun_ranks_export_a_set_that_merges(loader, smollm, tmp_path):
    result = mpirun(6, loader.path, "export", smollm, "--out", tmp_path / "set", "--tp=3", "--pp=2")
    assert result.returncode == 0, result.stderr
    loader("export", tmp_path / "set", "--out", tmp_path / "merged", "--layout", "hf")
    assert_same_tensors(tmp_path / "merged/model.safetensors", smollm / "model.safetensors")


@pytest.mark.parametrize("launcher", [mpirun, lambda n, *words: torchrun(n, "--no-python", *words)])
def test_a_failing_rank_fails_the_job_and_is_named(loader, launcher, tmp_path):
    model = tiny_model("llama", tmp_path / "model")
    with torch.no_grad():
        model.lm_head.weight[-1, 0] = 1e6
    model.save_pretrained(tmp_path / "model")
    result = launcher(2, loader.path, tmp_path / "model", "--tp=2", "--dtype=fp16", "--device=cpu")
    assert result.returncode != 0
    (message,) = (line for line in result.stderr.splitlines() if "overflows" in line)
    assert "rank 1" in message
