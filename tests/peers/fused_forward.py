"""Under torchrun, `fused_forward.py LOADER MODEL FOLDER` has each rank export its own slice, run
the reference decoder on it, and save the logits in FOLDER.
"""

import json
import subprocess
import sys
from pathlib import Path

import sdk_support  # noqa: F401
import torch
import torch.distributed as dist
from safetensors.torch import load_file
from weightloader.prove._decoder import logits_of
from weightloader.prove._rank import Rank

TOKENS = torch.tensor([3, 17, 5, 28, 11, 2, 19, 7])


def summed(x):
    dist.all_reduce(x)
    return x


def run_rank(loader, model, folder):
    dist.init_process_group("gloo")
    rank, tp = dist.get_rank(), dist.get_world_size()
    # No --rank: the loader takes it from torchrun's variables.
    command = [loader, "export", model, "--out", folder, "--tp", str(tp), "--dtype=fp32", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (written,) = report["files"]
    tensors = load_file(written)
    tensors.setdefault("lm_head", tensors["embedding"])
    logits = logits_of(Rank(tensors, report["model"], rank, tp, all_reduce=summed), TOKENS)
    torch.save(logits, Path(folder) / f"logits{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
