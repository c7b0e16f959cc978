"""Trains a tiny model for a step under each ZeRO stage, and saves DeepSpeed's checkpoints.

Usage: write_zero.py FOLDER RANKS... For each count of ranks, FOLDER/<run>-<ranks> gets a checkpoint
and, beside it, <run>-<ranks>.pt with what zero_to_fp32 makes of it. Ranks are forked, so that the
slow imports happen once.
"""

import multiprocessing
import os
import sys
from pathlib import Path

os.environ |= {"DS_ACCELERATOR": "cpu", "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
os.environ |= {"TORCHDYNAMO_DISABLE": "1"}

import deepspeed
import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from torch import nn

RUNS = {
    f"stage{stage}-{name}": {"zero_optimization": {"stage": stage, **options}, **precision}
    for stage, options in [
        (1, {}),
        (2, {}),
        (3, {"sub_group_size": 100, "stage3_param_persistence_threshold": 0}),
    ]
    for name, precision in [("fp32", {}), ("bf16", {"bf16": {"enabled": True}})]
}


class Model(nn.Module):
    """Sizes that no count of ranks divides, with frozen and tied parameters and buffers."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(29, 7)
        self.frozen = nn.Linear(7, 11).requires_grad_(False)
        self.convolution = nn.Conv1d(11, 5, 3, padding=1)
        self.narrow = nn.Linear(5, 1)
        self.wide = nn.Linear(1, 7)
        self.head = nn.Linear(7, 29, bias=False)
        self.head.weight = self.embedding.weight
        self.register_buffer("offset", torch.randn(7))
        self.register_buffer("steps", torch.arange(3))

    def forward(self, tokens):
        hidden = self.frozen(self.embedding(tokens))
        hidden = self.convolution(hidden.transpose(1, 2)).transpose(1, 2)
        return self.head(self.wide(self.narrow(hidden))).float().square().mean()


def train_and_save(folder, settings):
    torch.manual_seed(1)
    model = Model()
    trained = [p for p in model.parameters() if p.requires_grad]
    groups = [
        {"params": [p for p in trained if p.ndim > 1]},
        {"params": [p for p in trained if p.ndim <= 1], "weight_decay": 0.0},
    ]
    engine, *_ = deepspeed.initialize(
        model=model,
        optimizer=torch.optim.AdamW(groups, lr=0.01),
        config={"train_micro_batch_size_per_gpu": 2, **settings},
    )
    engine.backward(engine(torch.randint(29, (2, 6))))
    engine.step()
    engine.save_checkpoint(folder)
    engine.destroy()


def run_rank(root, rank, ranks):
    os.environ |= {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": str(ranks)}
    # Its shared-memory collectives would be compiled on first use; gloo needs no compiler.
    sys.modules["deepspeed.comm.torch"].build_shm_op = lambda: None
    torch.distributed.init_process_group(
        "gloo", init_method=f"file://{root}/store-{ranks}", rank=rank, world_size=ranks
    )
    for name, settings in RUNS.items():
        folder = root / f"{name}-{ranks}"
        train_and_save(folder, settings)
        torch.distributed.barrier()
        if rank == 0:
            torch.save(get_fp32_state_dict_from_zero_checkpoint(folder), f"{folder}.pt")
    torch.distributed.barrier()


def main():
    root = Path(sys.argv[1]).resolve()
    context = multiprocessing.get_context("fork")
    for ranks in map(int, sys.argv[2:]):
        processes = [
            context.Process(target=run_rank, args=(root, rank, ranks), daemon=True)
            for rank in range(ranks)
        ]
        for process in processes:
            process.start()
        for process in processes:
            process.join(timeout=240)
            if process.exitcode != 0:
                sys.exit(f"a rank of {ranks} ended with {process.exitcode}")


if __name__ == "__main__":
    main()
