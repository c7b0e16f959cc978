"""loader beside the limit and the peers, cold and cached, on a GPU if there is one."""

import json
import os
import subprocess
from functools import cache, partial
from importlib import metadata

import models
from chart import write_chart
from harness import (
    BUILD,
    CORES,
    CannotRun,
    Contestant,
    PeerProcess,
    Series,
    Verdicts,
    alternate,
    best_of,
    native,
    our_load,
    run_sections,
    weights_of,
)

ROUNDS = int(os.environ.get("ROUNDS", "7"))
FUSED = {"layout": "fused", "dtype": "fp16"}
MANY = max(16, 2 * CORES)

# Each peer's name, its function in peer_loaders, and the settings of which it gets its best.
RAW_PEERS = {
    "safetensors": ("safetensors", [{"backend": "mmap"}, {"backend": "pread"}]),
    "fastsafetensors": (
        "fastsafetensors",
        [{"threads": CORES, "block_mib": 64}, {"threads": MANY, "block_mib": 64}],
    ),
    "runai-model-streamer": ("runai_model_streamer", [{"threads": CORES}, {"threads": MANY}]),
    "tensorizer": ("tensorizer", [{"threads": CORES}, {"threads": MANY}]),
    "instanttensor": ("instanttensor", [{}]),
    "transformers": ("transformers", [{}]),
}
CASTING_PEERS = {
    "PyTorch, fused fp16": (
        "pytorch_fused",
        [{"one_pass": True, "threads": 1}, {"one_pass": False, "threads": CORES}],
    ),
    "transformers, fp16": ("transformers_cast", [{}]),
}
OUR_PYTHON = "weightloader from_pretrained, fp16"


@cache
def device() -> str:
    command = [BUILD / "bin/loader", "plan", "--json", models.generated("llama-tiny")]
    plan = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    return "cpu" if plan["devices"][0]["id"] == "cpu" else "cuda:0"


@cache
def peer_processes() -> list[PeerProcess]:
    return [PeerProcess(huge_pages=False), PeerProcess(huge_pages=True)]


def peer(function: str, settings: dict, process: PeerProcess) -> Contestant:
    source = models.tensorized if function == "tensorizer" else models.generated
    inputs = {"inputs": {"model": source()}, "warm_up": {"model": source("llama-tiny")}}
    run = partial(process.ask, peer=function, device=device(), settings=settings, **inputs)
    words = [f"{k}={v}" for k, v in settings.items()] + ["huge pages"] * process.huge_pages
    return Contestant(run, weights_of(source()), ", ".join(words))


def tuned_peer(function: str, choices: list[dict], cold: bool) -> Contestant:
    if function == "fastsafetensors" and device() != "cpu":
        choices = [*choices, choices[-1] | {"gds": True}]
    return best_of((peer(function, s, p) for s in choices for p in peer_processes()), cold)


def limit(cold: bool) -> Contestant:
    """Into fresh host memory; for a GPU, into one buffer a thread, as storage alone."""
    file = weights_of(models.generated())
    choices = [("buffered", CORES, 2), ("buffered", CORES, 16), ("buffered", MANY, 4)]
    if cold:
        choices += [("direct", 4, 16), ("direct", 8, 4), ("direct", MANY, 4), ("direct", 32, 8)]
    discard = [] if device() == "cpu" else ["discard"]
    reads = (
        Contestant(
            partial(native, "read", file, *c, *discard), file, "{}, {} threads, {} MiB".format(*c)
        )
        for c in choices
    )
    return best_of(reads, cold, tries=2)


def contestants(cold: bool) -> dict[str, Contestant]:
    model = models.generated()
    found = {
        "loader, raw": our_load(model, device(), layout="raw"),
        "limit": limit(cold),
        "loader, fused fp16": our_load(model, device(), **FUSED),
    }
    ours = {OUR_PYTHON: ("weightloader_cast", [{}])}
    for name, (function, choices) in (ours | RAW_PEERS | CASTING_PEERS).items():
        try:
            found[name] = tuned_peer(function, choices, cold)
        except (CannotRun, ImportError) as error:
            print(f"{name} cannot run on {device()}: {error}")
    return found


def print_table(field: dict[str, Contestant], results: dict[str, Series]) -> None:
    print("| | median, s | range, s | over the limit | peak, MiB | settings |")
    print("| --- | ---: | ---: | ---: | ---: | --- |")
    for name, series in results.items():
        print(
            f"| {name} | {series.median:.3f} | {min(series.seconds):.2f}-{max(series.seconds):.2f} "
            f"| {series.over(results['limit']):.2f} | {series.peak_mib:.0f} "
            f"| {field[name].settings} |"
        )


def judge_host(verdicts: Verdicts, results: dict[str, Series], cold: bool) -> None:
    raw, fused, plain = results["loader, raw"], results["loader, fused fp16"], results["limit"]
    verdicts.at_most("raw over the limit", raw.over(plain), 1.1)
    verdicts.at_most("fused fp16 over the limit", fused.over(plain), 1.1 if cold else 1.4)
    if not cold:
        verdicts.at_least("PyTorch over fused fp16", results["PyTorch, fused fp16"].over(fused), 6)


def judge_gpu(verdicts: Verdicts, results: dict[str, Series]) -> None:
    upload, size = native("upload"), results["limit"].samples[0].bytes
    upload_seconds = size * upload.seconds / upload.bytes
    print(f"The second limit, a pinned copy of as many bytes to the GPU: {upload_seconds:.3f} s")
    slower = max(upload_seconds, results["limit"].median)
    for name in ("loader, raw", "loader, fused fp16"):
        share = 100 * slower / results[name].median
        verdicts.at_least(f"{name}: speed over the slower limit", share, 90, "%")


def draw(state: str, results: dict[str, Series]) -> None:
    """Keeps the other state's last medians, so that the two sections may run apart."""
    kept = BUILD / f"performance-{device()}.json"
    panels = json.loads(kept.read_text()) if kept.exists() else {}
    panels[state] = {name: series.median for name, series in results.items()}
    kept.write_text(json.dumps(panels))
    write_chart(BUILD / "performance.svg", f"Seconds to load 2.2 GB to {device()}", panels)


def race(verdicts: Verdicts, cold: bool) -> None:
    state = "cold" if cold else "cached"
    field = contestants(cold)
    results = alternate(field, ROUNDS, cold)
    print(f"\n2.2 GB to {device()}, {state}, {CORES} cores, {ROUNDS} rounds\n")
    print_table(field, results)
    print()
    if device() == "cpu":
        judge_host(verdicts, results, cold)
    else:
        judge_gpu(verdicts, results)
    leads = {n: results[n].over(results["loader, raw"]) for n in RAW_PEERS if n in results}
    fastest = min(leads, key=leads.get)
    verdicts.at_least(f"the fastest peer, {fastest}, over raw", leads[fastest], 1)
    lead = results["transformers, fp16"].over(results[OUR_PYTHON]) if OUR_PYTHON in results else 0
    verdicts.at_least("transformers over our from_pretrained, with a cast", lead, 2)
    draw(state, results)


def scale(verdicts: Verdicts) -> None:
    names = ("llama-1.3gb", "llama-13gb")
    jobs = {name: our_load(models.generated(name), **FUSED) for name in names}
    small, large = alternate(jobs, 5, cold=True).values()
    print(f"\nFused fp16 to cpu, cold: 1.3 GB {small.median:.3f} s, 13 GB {large.median:.3f} s")
    per_byte = large.over(small) * small.samples[0].bytes / large.samples[0].bytes
    verdicts.at_most("13 GB over 1.3 GB, per byte", per_byte, 1.15)
    verdicts.at_most("1.3 GB: peak memory above the weights", small.overhead_mib, 128, " MiB")
    verdicts.at_most("13 GB: peak memory above the weights", large.overhead_mib, 128, " MiB")


def latency(verdicts: Verdicts) -> None:
    jobs = {
        delay: our_load(models.generated(), faults=f"read_microseconds={delay}", **FUSED)
        for delay in (0, 5000)
    }
    prompt, delayed = alternate(jobs, ROUNDS, cold=True).values()
    print(f"\nFused fp16 to cpu, cold: {prompt.median:.3f} s, 5 ms a read {delayed.median:.3f} s")
    verdicts.at_least("speed with the latency over without", 100 * prompt.over(delayed), 80, "%")


def versions(_: Verdicts) -> None:
    installed = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions()
    }
    print(", ".join(f"{name} {installed.get(name, 'absent')}" for name in ("torch", *RAW_PEERS)))


if __name__ == "__main__":
    races = {"cached": partial(race, cold=False), "cold": partial(race, cold=True)}
    run_sections({"versions": versions, **races, "scale": scale, "latency": latency})
