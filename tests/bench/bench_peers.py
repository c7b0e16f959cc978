"""loader beside other loaders, cold and cached, on a GPU if there is one.

PEERS=safetensors,tensorizer measures only those, by the names of their functions in peer_loaders.
"""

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
    FUSED,
    MANY,
    ROUNDS,
    CannotRun,
    Contestant,
    PeerProcess,
    Series,
    Verdicts,
    alternate,
    best_of,
    our_load,
    run_sections,
    spread,
    weights_of,
)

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
OURS = {OUR_PYTHON: ("weightloader_cast", [{}])}
# For each casting peer, our load that does the same job, and how many times as fast it must be
# from the page cache to host memory. Otherwise no peer may be faster.
COUNTERPARTS = {
    "PyTorch, fused fp16": ("loader, fused fp16", 6),
    "transformers, fp16": (OUR_PYTHON, 2),
}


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


def contestants(cold: bool) -> dict[str, Contestant]:
    model = models.generated()
    found = {
        "loader, raw": our_load(model, device(), layout="raw"),
        "loader, fused fp16": our_load(model, device(), **FUSED),
    }
    chosen = os.environ.get("PEERS")
    for name, (function, choices) in (OURS | RAW_PEERS | CASTING_PEERS).items():
        if chosen and function not in chosen.split(","):
            continue
        try:
            found[name] = tuned_peer(function, choices, cold)
        except (CannotRun, ImportError) as error:
            print(f"{name} cannot run on {device()}: {error}")
    return found


def counterpart(name: str) -> tuple[str, float] | None:
    return ("loader, raw", 1) if name in RAW_PEERS else COUNTERPARTS.get(name)


def print_table(field: dict[str, Contestant], results: dict[str, Series]) -> None:
    print("| | seconds | over loader | peak, MiB | settings |")
    print("| --- | ---: | ---: | ---: | --- |")
    for name, series in results.items():
        ours = results.get(pair[0]) if (pair := counterpart(name)) else None
        print(
            f"| {name} | {spread(series.seconds)} | {spread(series.ratios(ours)) if ours else ''} "
            f"| {series.peak_mib:.0f} | {field[name].settings} |"
        )


def size() -> str:
    return f"{weights_of(models.generated()).stat().st_size / 1e9:.1f} GB"


def draw(state: str, results: dict[str, Series]) -> None:
    """Keeps the other state's last medians, so that the two sections may run apart."""
    kept = BUILD / f"performance-{device()}.json"
    panels = json.loads(kept.read_text()) if kept.exists() else {}
    panels[state] = {name: series.median for name, series in results.items()}
    kept.write_text(json.dumps(panels))
    write_chart(BUILD / "performance.svg", f"Seconds to load {size()} to {device()}", panels)


def race(verdicts: Verdicts, cold: bool) -> None:
    state = "cold" if cold else "cached"
    field = contestants(cold)
    results = alternate(field, ROUNDS, cold)
    print(f"\n{size()} to {device()}, {state}, {CORES} cores, {ROUNDS} rounds\n")
    print_table(field, results)
    print()
    for name, series in results.items():
        if (pair := counterpart(name)) and pair[0] in results:
            target = pair[1] if device() == "cpu" and not cold else 1
            verdicts.at_least(f"{name} over ours", series.over(results[pair[0]]), target)
    draw(state, results)


def versions(_: Verdicts) -> None:
    installed = {
        package.name.replace("_", "-"): package.version for package in metadata.distributions()
    }
    print(", ".join(f"{name} {installed.get(name, 'absent')}" for name in ("torch", *RAW_PEERS)))


if __name__ == "__main__":
    races = {"cached": partial(race, cold=False), "cold": partial(race, cold=True)}
    run_sections({"versions": versions, **races})
