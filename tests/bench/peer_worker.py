"""Measures peers for harness.PeerProcess: one JSON request a line, one JSON answer a line."""

import contextlib
import gc
import importlib
import json
import os
import re
import sys
import time
from pathlib import Path

import torch

MODULES = [
    "safetensors.torch",
    "fastsafetensors",
    "runai_model_streamer",
    "tensorizer",
    "instanttensor",
    "transformers.models.llama.modeling_llama",
    "transformers.models.auto.modeling_auto",
    "peft",
    "weightloader.torch",
]
REUSED_BYTES = 48 << 20  # of a load's tensors may lie in heap that the process already had


def memory(key):
    return int(re.search(rf"{key}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) * 1024


def measure(peer, device, settings, inputs, warm_up):
    module, _, name = peer.rpartition(".")
    function = getattr(importlib.import_module(module or "peer_loaders"), name)

    def load(arguments):
        tensors = function(device=device, **arguments, **settings)
        if device != "cpu":
            torch.cuda.synchronize()
        return tensors.values() if isinstance(tensors, dict) else tensors

    # A tiny model first, so that late imports and a GPU's context stay out of the time.
    load(warm_up)
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    resident, anonymous = memory("VmRSS"), memory("RssAnon")
    start = time.perf_counter()
    tensors = load(inputs)
    seconds = time.perf_counter() - start
    size = sum(tensor.nbytes for tensor in tensors)
    if device == "cpu" and memory("RssAnon") - anonymous < size - REUSED_BYTES:
        raise RuntimeError("its tensors are not in memory of its own")
    return {"seconds": seconds, "bytes": size, "peak_bytes": memory("VmHWM") - resident}


def main():
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for module in MODULES:
        with contextlib.suppress(Exception):  # it fails again when measured, and is then listed
            importlib.import_module(module)
    gc.freeze()
    print("{}", file=answers)
    for line in sys.stdin:
        if os.fork() == 0:
            try:
                answer = measure(**json.loads(line))
            except Exception as error:
                answer = {"error": f"{type(error).__name__}: {error}"}
            print(json.dumps(answer), file=answers)
            os._exit(0)
        if status := os.wait()[1]:
            print(json.dumps({"error": f"it crashed with status {status}"}), file=answers)


if __name__ == "__main__":
    main()
    os._exit(0)  # some peers complain when the interpreter shuts down
