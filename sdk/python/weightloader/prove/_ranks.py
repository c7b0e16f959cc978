"""Runs the decoder on every rank of a load, with a thread for each."""

from __future__ import annotations

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from .. import Weights
from ._decoder import logits_of
from ._rank import Rank


def ranks_of(weights: Weights, ep: int) -> list[Rank]:
    model = dict(weights.info["model"])
    if model.get("sliding_window") and "window" not in model.get("per_layer", {}):
        # A 1.0 plugin has no values for each layer.
        first, window = model.get("sliding_from_layer") or 0, model["sliding_window"]
        windows = [None] * first + [window] * (model["layers"] - first)
        model["per_layer"] = model.get("per_layer", {}) | {"window": windows}
    tensors = (
        {name: torch.from_dlpack(tensor) for name, tensor in weights.of_rank(number).items()}
        for number in weights.ranks
    )
    return [Rank(own, model, at, len(weights.ranks), ep) for at, own in enumerate(tensors)]


def run_together(ranks: list[Rank], tokens: Tensor) -> list[Tensor]:
    """Each rank's logits."""
    barrier, terms = threading.Barrier(len(ranks)), [torch.empty(0)] * len(ranks)

    def all_reduce(position: int, x: Tensor) -> Tensor:
        terms[position] = x
        barrier.wait()
        total = torch.stack(terms).sum(0)
        barrier.wait()
        return total

    def run(rank: Rank) -> Tensor | None:
        try:
            return logits_of(replace(rank, all_reduce=partial(all_reduce, rank.position)), tokens)
        except threading.BrokenBarrierError:
            return None  # another rank has the cause
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(len(ranks)) as pool:
        return list(pool.map(run, ranks))
