"""A plain forward pass over the fused layout, from the weights and their description alone.

Under torchrun, `fused_forward.py LOADER MODEL FOLDER` has each rank export its own slice, run it,
and save the logits in FOLDER.
"""

import json
import subprocess
import sys
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as functional
from safetensors.torch import load_file

TOKENS = torch.tensor([3, 17, 5, 28, 11, 2, 19, 7])
ACTIVATIONS = {"silu": functional.silu, "gelu": functional.gelu}


def rotate(x, model):
    """x is [heads, tokens, head_dim]."""
    width = model["rotary_dim"]
    frequencies = float(model["rope_theta"]) ** (-torch.arange(0, width, 2) / width)
    angles = torch.arange(x.shape[1])[:, None] * frequencies
    if model["rotary_pairing"] == "halves":
        first, second = slice(0, width // 2), slice(width // 2, width)
    else:
        first, second = slice(0, width, 2), slice(1, width, 2)
    turned = x.clone()
    turned[..., first] = x[..., first] * angles.cos() - x[..., second] * angles.sin()
    turned[..., second] = x[..., second] * angles.cos() + x[..., first] * angles.sin()
    return turned


def forward(weights, model, tp=1, position=0):
    """The logits of TOKENS. With tp above 1, `weights` is one rank's slice."""

    def summed(x):
        if tp > 1:
            dist.all_reduce(x)
        return x

    def linear(x, name, combine=lambda y: y):
        return combine(x @ weights[f"{name}.weight"]) + weights.get(f"{name}.bias", 0)

    def norm(x, name):
        if model["norm"] == "layer":
            x = x - x.mean(-1, keepdim=True)
        x = x * torch.rsqrt(x.square().mean(-1, keepdim=True) + model["norm_eps"])
        return x * weights[f"{name}.weight"] + weights.get(f"{name}.bias", 0)

    def attention(x, layer):
        heads, kv_heads = model["heads"] // tp, max(model["kv_heads"] // tp, 1)
        qkv = linear(norm(x, f"{layer}.attn_norm"), f"{layer}.attn.qkv")
        qkv = qkv.view(len(x), -1, model["head_dim"]).transpose(0, 1)
        q, k, v = qkv.split([heads, kv_heads, kv_heads])
        k, v = (each.repeat_interleave(heads // kv_heads, 0) for each in (rotate(k, model), v))
        mixed = functional.scaled_dot_product_attention(rotate(q, model), k, v, is_causal=True)
        return linear(mixed.transpose(0, 1).flatten(1), f"{layer}.attn.out", summed)

    def feed_forward(x, layer):
        x, activation = norm(x, f"{layer}.ffn_norm"), ACTIVATIONS[model["activation"]]
        up = linear(x, f"{layer}.ffn.up")
        gated = f"{layer}.ffn.gate.weight" in weights
        inner = activation(linear(x, f"{layer}.ffn.gate")) * up if gated else activation(up)
        return linear(inner, f"{layer}.ffn.down", summed)

    block = len(weights["embedding"])
    mine = TOKENS // block == position
    x = summed(weights["embedding"][TOKENS % block] * mine[:, None])
    for layer in (f"layers.{number}" for number in range(model["layers"])):
        attended = x + attention(x, layer)
        x = attended + feed_forward(x if model["residual"] == "parallel" else attended, layer)
    head = weights["embedding" if model["tied"] else "lm_head"]
    logits = torch.zeros(len(x), block * tp)
    logits[:, position * block : (position + 1) * block] = norm(x, "final_norm") @ head.T
    return summed(logits)[:, : model["vocab"]]


def run_rank(loader, model, folder):
    dist.init_process_group("gloo")
    rank, tp = dist.get_rank(), dist.get_world_size()
    # No --rank: the loader takes it from torchrun's variables.
    command = [loader, "export", model, "--out", folder, "--tp", str(tp), "--dtype=fp32", "--json"]
    report = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
    (written,) = report["files"]
    logits = forward(load_file(written), report["model"], tp, rank)
    torch.save(logits, Path(folder) / f"logits{rank}.pt")
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(*sys.argv[1:])
