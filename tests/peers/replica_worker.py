"""One of four processes under torchrun. It writes what it saw to OUT/RANK.json."""

import json
import os
import sys
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
import weightloader
from weightloader.torch import load_into

model, small, other, out = map(Path, sys.argv[1:])
dist.init_process_group("gloo", timeout=timedelta(seconds=120))
rank, world = dist.get_rank(), dist.group.WORLD
tp_group, _ = dist.new_subgroups_by_enumeration([[0, 1], [2, 3]])
replica_group, _ = dist.new_subgroups_by_enumeration([[0, 2], [1, 3]])


def load(path, **options):
    return weightloader.load(path, device="cpu", **options)


def same(found, expected):
    def bits(tensor):
        return torch.from_dlpack(tensor.as_bytes())

    return list(found) == list(expected) and all(
        found[name].shape == tensor.shape and torch.equal(bits(found[name]), bits(tensor))
        for name, tensor in expected.items()
    )


def failure(path, **options):
    try:
        load(path, **options)
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return None


def bytes_read_by_this_process():
    return int(Path("/proc/self/io").read_text().split()[1])


seen = {}
load(small, replica_group=world)  # so that imports are not counted below
before = bytes_read_by_this_process()
shared = load(model, replica_group=world)
seen["kernel_bytes"] = bytes_read_by_this_process() - before
seen["bytes_read"] = shared.info["bytes_read"]
seen["same"] = same(shared, load(model))

split = load(small, tp_group=tp_group, replica_group=replica_group, dtype="fp16")
seen["split"] = same(split, load(small, tp=2, rank=rank % 2, dtype="fp16"))
seen["staged"] = same(load(small, tp_group=tp_group, pp=2), load(small, tp=2, pp=2, rank=rank))

expected = {name: torch.from_dlpack(item) for name, item in load(small, layout="hf").items()}
filled = {name: torch.zeros_like(tensor) for name, tensor in expected.items()}
load_into(filled, small, replica_group=world)
seen["filled"] = all(torch.equal(filled[name], expected[name]) for name in expected)

seen["wrong_size"] = failure(small, tp_group=world, config={"tensor_parallel": {"autotp_size": 2}})
seen["wrong_rank"] = failure(small, tp_group=tp_group, rank=1 - rank % 2)
seen["absent"] = failure(out / "absent" if rank == 2 else small, replica_group=world)
seen["cancelled"] = failure(small, replica_group=world, progress=lambda *_: rank != 1)
seen["other_dtype"] = failure(small, replica_group=world, dtype="fp16" if rank == 3 else "bf16")
seen["other_weights"] = failure(other if rank == 3 else small, replica_group=world)


def report():
    (out / f"{rank}.json").write_text(json.dumps(seen))
    os._exit(0)  # a status of 0 keeps torchrun from stopping the others for us


seen["killed"] = failure(small, replica_group=world, progress=lambda *_: rank != 3 or report())
report()
