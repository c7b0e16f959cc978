"""Decoding to bf16, beside a plain read of the result and beside each format's Python tool."""

import os
import sys
from functools import partial
from pathlib import Path

import models
from harness import (
    CORES,
    PEER_TESTS,
    ROUNDS,
    Contestant,
    PeerProcess,
    Verdicts,
    alternate,
    native,
    plain_read,
    run_sections,
    spread,
    weights_of,
)

sys.path.append(str(PEER_TESTS))

import quantised_models

# The most that each may take over the plain read, and its tool.
ENCODINGS = {
    "fp8": (1.3, "transformers"),
    "q8_0": (1.3, "gguf-py"),
    "gptq": (1.5, "GPTQModel"),
    "awq": (1.5, "AutoAWQ"),
    "mxfp4": (1.5, "transformers"),
    "q4_k": (1.5, "gguf-py"),
}
RESULT_BYTES = 2_200_000_000
CHOSEN = os.environ.get("ENCODINGS", "").split() or list(ENCODINGS)


def quantised(encoding: str, tiny: bool = False) -> Path:
    """Its one weights file."""
    name = f"{encoding}-{'tiny' if tiny else '1b'}"
    folder = models.cached(name, partial(quantised_models.write, encoding, tiny))
    return next(folder.glob("model.*"))


def decoding(encoding: str) -> Contestant:
    file = quantised(encoding)
    options = {"device": "cpu", "dequantize": "true", "dtype": "bf16"}
    return Contestant(partial(native, "load", file, **options), file, memory=RESULT_BYTES)


def against_plain_read(verdicts: Verdicts) -> None:
    jobs = {encoding: decoding(encoding) for encoding in CHOSEN}
    jobs["plain"] = plain_read(weights_of(models.generated("llama-1b")), cold=False)
    results = alternate(jobs, ROUNDS, cold=False)
    plain = results.pop("plain")
    print(f"Decoding to bf16 in host memory, cached, {CORES} cores, {ROUNDS} rounds")
    print(f"  plain read of the result ({jobs['plain'].settings}): {spread(plain.seconds)} s")
    for name, series in results.items():
        sizes = plain.samples[0].bytes / series.samples[0].bytes
        ratios = spread([ratio * sizes for ratio in series.ratios(plain)])
        print(f"  {name}: {spread(series.seconds)} s, {ratios} times as long for each byte")
        ratio = series.over(plain) * sizes
        verdicts.at_most(f"{name} over the plain read", ratio, ENCODINGS[name][0])
        verdicts.at_most(f"{name}: peak memory above the weights", series.overhead_mib, 128, " MiB")


def against_tools(verdicts: Verdicts) -> None:
    rounds = min(ROUNDS, 3)
    print(f"The same against each format's tool, on huge pages too, {rounds} rounds")
    python = PeerProcess(huge_pages=True)
    for name in CHOSEN:
        file = quantised(name)
        request = {
            "peer": f"quantisers.{name}",
            "device": "cpu",
            "settings": {},
            "inputs": {"file": file},
            "warm_up": {"file": quantised(name, tiny=True)},
        }
        tool = Contestant(partial(python.ask, **request), file, memory=RESULT_BYTES)
        ours, theirs = alternate({"ours": decoding(name), "tool": tool}, rounds, False).values()
        what = f"{name}: {ENCODINGS[name][1]}, in {theirs.median:.1f} s, over loader"
        verdicts.at_least(what, theirs.over(ours), 5)


if __name__ == "__main__":
    run_sections({"read": against_plain_read, "tools": against_tools})
