"""`make bench-vllm`: a real vLLM's load_weights, with its own loaders and with this one."""
# ruff: noqa: E402 - the path and the environment are set before vLLM is imported

import gc
import multiprocessing
import os
import re
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import models
from harness import BUILD, HERE, Contestant, Sample, Verdicts, alternate, run_sections

sys.path[:0] = [str(HERE.parent / "vllm"), str(BUILD / "python")]
import engine

os.environ.update(engine.VARIABLES, VLLM_LOGGING_LEVEL="ERROR")

import engine_worker
import torch
from safetensors.torch import save_file
from scenarios import bytes_read_by
from transformers import AutoConfig

ROUNDS = int(os.environ.get("ROUNDS", 5))
EXPERTS, LAYERS, WIDTH = 128, 255, 64  # 100,218 tensors


def write_many_experts(folder: Path) -> None:
    matrices = [f"self_attn.{part}_proj" for part in "qkvo"]
    matrices += [
        f"mlp.experts.{i}.{m}_proj" for i in range(EXPERTS) for m in ("gate", "up", "down")
    ]
    norms = ["input_layernorm", "post_attention_layernorm", "self_attn.q_norm", "self_attn.k_norm"]
    layer = dict.fromkeys(matrices, (WIDTH, WIDTH)) | dict.fromkeys(norms, (WIDTH,))
    layer["mlp.gate"] = (EXPERTS, WIDTH)
    shapes = {f"model.layers.{i}.{name}": layer[name] for i in range(LAYERS) for name in layer}
    shapes |= dict.fromkeys(["model.embed_tokens", "lm_head"], (WIDTH, WIDTH))
    shapes["model.norm"] = (WIDTH,)
    ones = partial(torch.ones, dtype=torch.bfloat16)
    save_file(
        {f"{name}.weight": ones(shapes[name]) for name in shapes}, folder / "model.safetensors"
    )
    sizes = ("hidden_size", "head_dim", "moe_intermediate_size", "vocab_size")
    AutoConfig.for_model(
        "qwen3_moe",
        architectures=["Qwen3MoeForCausalLM"],
        dtype="bfloat16",
        num_hidden_layers=LAYERS,
        num_experts=EXPERTS,
        num_attention_heads=1,
        num_key_value_heads=1,
        **dict.fromkeys(sizes, WIDTH),
    ).save_pretrained(folder)


def memory(key: str) -> int:
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure_rank(config, rank: int, folder: str, answers) -> None:
    engine_worker.join(config, rank, Path(folder) / "rendezvous")
    with engine_worker.using(config):
        loader, model = engine_worker.create(config)
        Path("/proc/self/clear_refs").write_text("5")  # resets the peak
        resident, read, start = memory("VmRSS"), bytes_read_by("self"), time.perf_counter()
        loader.load_weights(model, config.model_config)
        seconds = time.perf_counter() - start
    size = sum(parameter.nbytes for parameter in model.parameters())
    answers.put(Sample(seconds, size, memory("VmHWM") - resident, bytes_read_by("self") - read))


def measure(config) -> Sample:
    """In new processes, one for each rank. Gives the rank that read most."""
    fork = multiprocessing.get_context("fork")
    answers = fork.SimpleQueue()
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            fork.Process(target=measure_rank, args=(config, rank, folder, answers))
            for rank in range(config.parallel_config.world_size)
        ]
        engine_worker.run_to_the_end(ranks)
    return max((answers.get() for _ in ranks), key=lambda sample: sample.read_bytes)


def contestants(model: Path, *formats: str, tp: int = 1) -> dict[str, Contestant]:
    jobs = {
        name: {"model": str(model), "tp": tp, "args": {"load_format": name}} for name in formats
    }
    configs = {name: engine_worker.configure(job) for name, job in jobs.items()}
    gc.freeze()
    weights = model / "model.safetensors"
    return {name: Contestant(partial(measure, configs[name]), weights) for name in formats}


def show(title: str, results: dict) -> None:
    print(f"{title}, medians of {ROUNDS}")
    for name, series in results.items():
        spread = f"{min(series.seconds):.2f}-{max(series.seconds):.2f}"
        print(f"  {name:<16}{series.median:6.2f} s ({spread}), {series.overhead_mib:.0f} MiB more")


def speed(verdicts: Verdicts, cold: bool) -> None:
    results = alternate(
        contestants(models.granite(), "auto", "runai_streamer", "weightloader"), ROUNDS, cold
    )
    show(f"load_weights of Granite 3.1 1B-A400M, {'cold' if cold else 'cached'}", results)
    default, runai, ours = results.values()
    verdicts.at_least("the default's time over ours", default.over(ours), 2)
    verdicts.at_least("runai_streamer's time over ours", runai.over(ours), 1)
    verdicts.at_most("peak memory beyond the parameters", ours.overhead_mib, 128, " MiB")


def ranks(verdicts: Verdicts) -> None:
    (ours,) = contestants(models.granite(), "weightloader", tp=2).values()
    share = ours.run().read_bytes / ours.file.stat().st_size
    verdicts.at_most("Granite at tp 2: what a rank reads of the file", 100 * share, 70, " %")


def recording(verdicts: Verdicts) -> None:
    model = models.cached("many-experts", write_many_experts)
    results = alternate(contestants(model, "auto", "weightloader"), ROUNDS, cold=False)
    show("load_weights of 100,000 small tensors", results)
    verdicts.at_most(
        "our time over the default's", results["weightloader"].over(results["auto"]), 1.3
    )


if __name__ == "__main__":
    cached, cold = partial(speed, cold=False), partial(speed, cold=True)
    run_sections({"cached": cached, "cold": cold, "ranks": ranks, "recording": recording})
