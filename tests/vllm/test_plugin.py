"""--load-format weightloader on tiny models, against vLLM's default loader.

vLLM starts once, for all of the jobs. Each test then looks at its own results.
"""

import subprocess
import time
from contextlib import contextmanager

import families
import pytest
import torch
import variants
from engine import BUILD, load_models, ours, parameters, require_vllm

EXPERT_PARALLEL = {"enable_expert_parallel": True}
# label: (family, job)
SETTINGS = {
    **{f"{name} tp {tp}": (name, {"tp": tp}) for name in families.FAMILIES for tp in (1, 2)},
    **{
        f"{name} ep 2": (name, {"tp": 2, "args": EXPERT_PARALLEL})
        for name in ("qwen3_moe", "granitemoe", "gpt_oss", "llama4_text")
    },
    "llama pp 2": ("llama", {"pp": 2}),
    "mixtral pp 2": ("mixtral", {"pp": 2}),
    "qwen2 as float16": ("qwen2", {"tp": 2, "args": {"dtype": "float16"}}),
    "gpt2 as float32": ("gpt2", {"args": {"dtype": "float32"}}),
    "qwen2 for embeddings": ("qwen2", {"args": {"runner": "pooling", "convert": "embed"}}),
    "llama by transformers' code": ("llama", {"args": {"model_impl": "transformers"}}),
    "qwen3_moe after repacking": ("qwen3_moe", {"processed": True}),
}
PACKED = [f"{method} tp {tp}" for method in variants.PACKINGS for tp in (1, 2)]
OTHERS = ["shards", "pickle", "reloading", "layer_by_layer"]
# label: (family, the stored tensor that is dropped, the parameter that the error names)
MISSING = {
    "norm": ("qwen2", "model.norm.weight", "model.norm.weight"),
    "matrix": ("qwen2", "model.layers.1.mlp.down_proj.weight", "layers.1.mlp.down_proj.weight"),
    "last part": ("qwen2", "model.layers.0.self_attn.v_proj.weight", "0.self_attn.qkv_proj.weight"),
    "part of a bias": (
        "qwen2",
        "model.layers.0.self_attn.k_proj.bias",
        "0.self_attn.qkv_proj.bias",
    ),
    "expert": ("qwen3_moe", "model.layers.1.mlp.experts.3.down_proj.weight", "w2_weight"),
    "head": ("qwen2", "lm_head.weight", "lm_head.weight"),
}
WRONG_OPTIONS = {
    "thread": "thread",
    "dtype": "takes no dtype: vLLM's --dtype",
    "lora": "NotFoundError",
}


def both(label, job):
    return {f"default {label}": job, label: ours(job)}


@contextmanager
def serving(folder):
    command = [BUILD / "bin/loader", "serve", "--socket", folder / "socket", "--root", folder]
    with subprocess.Popen(command) as server:
        try:
            while not (folder / "socket").exists():
                assert server.poll() is None, "the server ended"
                time.sleep(0.02)
            yield server
        finally:
            server.terminate()


def comparisons(folder):
    jobs = {}
    for label, (family, job) in SETTINGS.items():
        jobs |= both(label, job | {"model": folder / family})
    for label in PACKED:
        method, _, tp = label.split()
        model = variants.packed(method, folder / label)
        jobs |= both(label, {"model": model, "tp": int(tp)})

    model = families.build("qwen3_moe")
    model.save_pretrained(folder / "shards", max_shard_size="200KB")
    jobs |= both("shards", {"model": folder / "shards", "tp": 2})
    model = families.build("qwen3")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder / "pickle")
    torch.save(model.state_dict(), folder / "pickle/pytorch_model.bin")
    jobs |= both("pickle", {"model": folder / "pickle", "tp": 2})

    second = families.write("qwen3_moe", folder / "second", seed=1)
    for call in ("reloading", "layer_by_layer"):
        job = {"model": folder / "qwen3_moe", "second": second, "call": f"scenarios:{call}"}
        jobs |= both(call, job)
    return jobs


def failures(folder):
    jobs = {}
    for label, (family, name, _) in MISSING.items():
        jobs[f"no {label}"] = ours({"model": variants.without(family, name, folder / label)})
    jobs["optional norm"] = ours({"model": folder / "norm"}, optional=["*.norm.weight"])
    for key in WRONG_OPTIONS:
        jobs[f"wrong {key}"] = ours({"model": folder / "qwen2"}, **{key: "fp16"})
    return jobs


def restarts(folder, server):
    job = {
        "model": folder / "granitemoe",
        "call": "scenarios:counting_reads",
        "others": [server.pid],
    }
    jobs = {label: ours(job, server=folder / "socket") for label in ("start", "restart")}
    return jobs | {"server down": ours(job, server=folder / "no-socket")}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    require_vllm()
    folder = tmp_path_factory.mktemp("vllm")
    for family in families.FAMILIES:
        families.write(family, folder / family)
    return folder


@pytest.fixture(scope="module")
def results(folder):
    with serving(folder) as server:
        jobs = comparisons(folder) | failures(folder) | restarts(folder, server)
        return load_models(jobs)


@pytest.mark.parametrize("label", [*SETTINGS, *PACKED, *OTHERS])
def test_parameters_are_the_default_loaders(label, results):
    expected = parameters(results, f"default {label}")
    assert all(expected) and (len(expected) == 1 or expected[0] != expected[1])
    assert parameters(results, label) == expected


def test_a_reload_changes_the_parameters(results):
    assert parameters(results, "reloading") != parameters(results, "qwen3_moe after repacking")


@pytest.mark.parametrize("label", MISSING)
def test_a_missing_weight_is_named(label, results):
    last_line = results[f"no {label}"][0]["error"].splitlines()[-1]
    assert "ModelError: nothing filled" in last_line and MISSING[label][2] in last_line


def test_an_optional_weight_may_be_missing(results):
    (found,), (whole,) = parameters(results, "optional norm"), parameters(results, "qwen2 tp 1")
    assert [name for name in whole if found[name] != whole[name]] == ["model.norm.weight"]


@pytest.mark.parametrize("key", WRONG_OPTIONS)
def test_a_wrong_option_is_named(key, results):
    assert WRONG_OPTIONS[key] in results[f"wrong {key}"][0]["error"].splitlines()[-1]


def test_a_restart_through_the_server_reads_no_weights(results, folder):
    size = (folder / "granitemoe/model.safetensors").stat().st_size
    for label in ("start", "restart", "server down"):
        assert parameters(results, label) == parameters(results, "default granitemoe tp 1")
    assert results["start"][0]["read"] >= size
    assert results["restart"][0]["read"] < size / 20  # headers and the socket's messages
    assert results["restart"][0]["warnings"] == []


def test_without_its_server_it_warns_and_reads_the_files(results):
    (warning,) = results["server down"][0]["warnings"]
    assert warning.startswith("reading the files, as the server at") and "no-socket" in warning
