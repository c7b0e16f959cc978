"""From safetensors to a Q8_0 GGUF, beside llama.cpp's converter, each timed as a whole command."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import models
from harness import (
    BUILD,
    ROUNDS,
    CannotRun,
    Contestant,
    Sample,
    Verdicts,
    alternate,
    run_sections,
    spread,
    weights_of,
)
from huggingface_hub import snapshot_download

CONVERTER = models.CACHE.parent / "llama.cpp-converter/convert_hf_to_gguf.py"
MODELS = {
    "smollm": "HuggingFaceTB/SmolLM2-135M-Instruct",
    "granite": "ibm-granite/granite-3.1-1b-a400m-instruct",
}


def writing(*command: object) -> Sample:
    """Runs a command that takes the file to write as its last argument."""
    with tempfile.TemporaryDirectory(dir=models.CACHE) as folder, tempfile.TemporaryFile() as log:
        # GNU time starts it, since a child of this process would inherit its peak of memory.
        peak = Path(folder, "peak")
        words = [shutil.which("time"), "-f%M", "-o", peak, *command, f"{folder}/model.gguf"]
        started = time.perf_counter()
        done = subprocess.run([str(word) for word in words], stdout=log, stderr=log, check=False)
        seconds = time.perf_counter() - started
        if done.returncode:
            raise CannotRun(os.pread(log.fileno(), 1 << 20, 0)[-2000:].decode(errors="replace"))
        return Sample(seconds, 0, 1024 * int(peak.read_text()))


def converting(verdicts: Verdicts, name: str) -> None:
    model = Path(snapshot_download(name, allow_patterns=["*.json", "model*.safetensors"]))
    commands = {
        "loader": (
            BUILD / "bin/loader",
            "export",
            model,
            "--format=gguf",
            "--quantize=q8_0",
            "--out",
        ),
        "converter": (sys.executable, CONVERTER, model, "--outtype=q8_0", "--outfile"),
    }
    jobs = {k: Contestant(partial(writing, *v), weights_of(model)) for k, v in commands.items()}
    results = alternate(jobs, ROUNDS, cold=False)
    print(f"{name} to a Q8_0 GGUF, cached, {ROUNDS} rounds")
    for who, series in results.items():
        print(f"  {who}: {spread(series.seconds)} s, {series.peak_mib:.0f} MiB")
    ours, theirs = results.values()
    print(f"  the converter takes {spread(theirs.ratios(ours))} times as long")
    verdicts.at_least("speed over the converter's", theirs.over(ours), 10)
    verdicts.at_most("peak memory", ours.peak_mib, 128, " MiB")


if __name__ == "__main__":
    run_sections({key: partial(converting, name=name) for key, name in MODELS.items()})
