"""Experts in the vllm layout: the cost of each tensor, and the speed on a real model."""

import resource
from dataclasses import replace
from functools import partial
from pathlib import Path

import models
from harness import (
    ROUNDS,
    Contestant,
    Sample,
    Verdicts,
    alternate,
    native,
    our_load,
    plain_read,
    run_sections,
    spread,
    weights_of,
)

# Experts of 2 KiB, so that the work for each tensor outweighs its bytes. A layer has 384.
HIDDEN, FEW_LAYERS, MANY_LAYERS = 64, 26, 261


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def load_in_cpu_time(model: Path, layout: str) -> Sample:
    before = cpu_seconds()
    sample = native("load", model, device="cpu", layout=layout, io="buffered")
    return replace(sample, seconds=cpu_seconds() - before)


def many_tensors(verdicts: Verdicts) -> None:
    cases = {
        "100,000 into vllm": (MANY_LAYERS, "vllm"),
        "100,000 into raw": (MANY_LAYERS, "raw"),
        "10,000 into vllm": (FEW_LAYERS, "vllm"),
    }
    jobs = {
        name: Contestant(partial(load_in_cpu_time, models.sharded_experts(layers, HIDDEN), layout))
        for name, (layers, layout) in cases.items()
    }
    alternate(jobs, 1, cold=False)  # fills the page cache
    results = alternate(jobs, ROUNDS, cold=False)
    print("CPU seconds to load expert tensors")
    for name, series in results.items():
        print(f"  {name}: {spread(series.seconds)}")
    many, raw, few = results.values()
    verdicts.at_most("vllm over raw", many.over(raw), 2)
    verdicts.at_most("100,000 tensors over 10,000", many.over(few), 12)
    verdicts.at_most("peak memory above the weights", many.overhead_mib, 256, " MiB")


def granite(verdicts: Verdicts) -> None:
    model = models.granite()
    jobs = {
        "read": plain_read(weights_of(model), cold=False),
        "vllm": our_load(model, layout="vllm"),
    }
    read, ours = alternate(jobs, ROUNDS, cold=False).values()
    print(
        f"Granite 3.1 1B-A400M, cached: {spread(ours.seconds)} s, {spread(ours.ratios(read))} reads"
    )
    verdicts.at_most("vllm over a plain read", ours.over(read), 1.2)


if __name__ == "__main__":
    run_sections({f.__name__: f for f in (many_tensors, granite)})
