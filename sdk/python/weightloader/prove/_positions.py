"""How attention learns where a token stands: rotation with its scalings, and ALiBi."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from ._rank import Rank, UnsupportedError


def rotate(layer: Rank, x: Tensor) -> Tensor:
    """x is [tokens, heads, head_dim]."""
    width, start = layer.model["rotary_dim"], layer.value("rotary_offset", 0)
    if not width:
        return x
    rows = torch.arange(start, start + width)
    pairings = {"halves": rows.view(2, -1), "adjacent": rows.view(-1, 2).T}
    first, second = layer.choice("rotary_pairing", pairings)
    frequencies, gain = _frequencies(layer, len(x))
    angles = torch.arange(len(x))[:, None, None] * frequencies
    cos, sin = angles.cos() * gain, angles.sin() * gain
    turned = x.clone()
    turned[..., first] = x[..., first] * cos - x[..., second] * sin
    turned[..., second] = x[..., second] * cos + x[..., first] * sin
    return turned


def _frequencies(layer: Rank, tokens: int) -> tuple[Tensor, float]:
    """One for each pair of rows, and what the rotated rows are multiplied by."""
    width, base = layer.model["rotary_dim"], float(layer.model["rope_theta"])
    exponents = -torch.arange(0, width, 2) / width
    plain = base**exponents
    rope = {k: v for k, v in layer.value("rope_scaling", {}).items() if v is not None}
    kind = rope.get("rope_type", rope.get("type", "default"))
    if kind in ("default", "linear", "proportional"):
        if kind == "proportional":
            plain[int(rope.get("partial_rotary_factor", 1) * width // 2) :] = 0
        return plain / rope.get("factor", 1), 1
    longest = layer.value("max_positions")
    if kind == "dynamic":
        stretch = rope["factor"] * (max(tokens / longest, 1) - 1) + 1
        return (base * stretch ** (width / (width - 2))) ** exponents, 1
    trained = rope.get("original_max_position_embeddings", longest)
    factor = rope.get("factor") or longest / trained
    if kind == "llama3":
        low, high = rope["low_freq_factor"], rope["high_freq_factor"]
        turns = plain * trained / (2 * math.pi)
        return torch.lerp(plain / factor, plain, ((turns - low) / (high - low)).clamp(0, 1)), 1
    if kind == "yarn":
        slowed = _yarn_ramp(rope, width, base, trained)
        return torch.lerp(plain, plain / factor, slowed), _yarn_gain(rope, factor)
    if kind == "longrope":
        length = "long" if tokens > trained else "short"
        gain = math.sqrt(1 + math.log(max(factor, 1)) / math.log(trained))
        gain = rope.get(f"{length}_mscale", rope.get("attention_factor", gain))
        return plain / torch.tensor(rope[f"{length}_factor"]), gain
    raise UnsupportedError(f"the decoder knows no rope_scaling of the type {kind!r}")


def _yarn_ramp(rope: dict[str, Any], width: int, base: float, trained: int) -> Tensor:
    """0 for pairs that turn often within the trained length, and 1 for those that turn seldom."""
    low, high = (
        width * math.log(trained / (turns * 2 * math.pi)) / (2 * math.log(base))
        for turns in (rope.get("beta_fast") or 32, rope.get("beta_slow") or 1)
    )
    if rope.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low, high = max(low, 0), min(high, width - 1)
    return ((torch.arange(width // 2) - low) / (high - low or 0.001)).clamp(0, 1)


def _yarn_gain(rope: dict[str, Any], factor: float) -> float:
    def gain(weight: float) -> float:
        return 0.1 * weight * math.log(max(factor, 1)) + 1

    if "attention_factor" in rope:
        return float(rope["attention_factor"])
    if rope.get("mscale") and rope.get("mscale_all_dim"):
        return gain(rope["mscale"]) / gain(rope["mscale_all_dim"])
    return gain(1)


def query_scales(layer: Rank, tokens: int) -> Tensor:
    """Some models sharpen the attention of late tokens."""
    positions, rope = torch.arange(tokens), layer.value("rope_scaling", {})
    if layer.value("temperature_scale"):
        steps = (positions + 1) // layer.model["temperature_floor"]
        return 1 + layer.model["temperature_scale"] * steps.log1p()
    if rope.get("llama_4_scaling_beta"):
        steps = positions // rope["original_max_position_embeddings"]
        return 1 + rope["llama_4_scaling_beta"] * steps.log1p()
    return torch.ones(tokens)


def alibi(layer: Rank, tokens: int) -> Tensor | float:
    """What is added to the scores, as [heads, 1, key]. Slopes follow the whole model's heads."""
    encodings = {"rotary": False, "learned": False, "alibi": True}
    if not layer.choice("position_encoding", encodings, "rotary"):
        return 0.0
    heads = layer.model["heads"]
    even = 2 ** int(math.log2(heads))
    steps = torch.cat([torch.arange(even) + 1, torch.arange(heads - even) + 0.5])
    slopes = (2 ** (-8 * steps / even)).chunk(layer.tp)[layer.position]
    return slopes[:, None, None] * torch.arange(tokens) * layer.value("alibi_scale", 1)
