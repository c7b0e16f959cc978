"""Attention, grouped or latent. Queries, keys and values are [tokens, the rank's heads, width]."""

from __future__ import annotations

import math
from typing import TypeAlias

import torch
from torch import Tensor

from ._positions import alibi, query_scales, rotate
from ._rank import Rank, soft_cap

#: For each window, the keys and values of the last layer that made its own.
Cache: TypeAlias = dict[int | None, tuple[Tensor, Tensor]]


def attention(layer: Rank, x: Tensor, cache: Cache) -> Tensor:
    heads = layer.model["heads"] // layer.tp
    if layer.value("kv_rank"):
        q, k, v, gate = *_latent(layer, x, heads), None
    else:
        q, k, v, gate = _grouped(layer, x, heads, cache)
    k, v = (each.repeat_interleave(heads // each.shape[1], 1) for each in (k, v))
    scale = layer.value("attention_scale", 1 / math.sqrt(layer.model["head_dim"]))
    scores = torch.einsum("qhd,khd->hqk", q, k) * scale * query_scales(layer, len(x))[:, None]
    scores = soft_cap(scores, layer.value("attention_softcap")) + alibi(layer, len(x))
    scores = scores.masked_fill(~_visible(layer, len(x)), -math.inf)
    if layer.has("attn.sinks"):
        sinks = layer.weight("attn.sinks")[:, None, None].expand(heads, len(x), 1)
        scores = torch.cat([scores, sinks], -1)
    mixed = torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., : len(x)], v)
    if gate is not None:
        mixed = mixed * gate.sigmoid()
    return layer.summed_linear(mixed.flatten(1), "attn.out")


def _visible(layer: Rank, tokens: int) -> Tensor:
    """[query, key]"""
    query, key = torch.arange(tokens)[:, None], torch.arange(tokens)
    visible = (query - key).abs() < layer.value("window", tokens)
    chunk = layer.value("chunk", tokens)
    visible &= query // chunk == key // chunk
    return visible & (key <= query) if layer.value("causal", True) else visible


def _grouped(
    layer: Rank, x: Tensor, heads: int, cache: Cache
) -> tuple[Tensor, Tensor, Tensor, Tensor | None]:
    width, kv_heads = layer.model["head_dim"], max(layer.model["kv_heads"] // layer.tp, 1)
    qkv = layer.linear(x, "attn.qkv").unflatten(1, (-1, width))
    if layer.value("query_gate"):
        q, gate, kv = qkv[:, : 2 * heads : 2], qkv[:, 1 : 2 * heads : 2], qkv[:, 2 * heads :]
    else:
        q, gate, kv = qkv[:, :heads], None, qkv[:, heads:]
    if not layer.value("reuses_cache"):
        k, v = (kv, kv) if layer.value("values_are_keys") else kv.split([kv_heads, kv_heads], 1)
        v = layer.normalise(v) if layer.value("value_norm") else v
        k = _prepare(layer, k, "attn.norm.k", layer.model["kv_heads"])
        cache[layer.value("window")] = k, _clamp(layer, v)
    q = _prepare(layer, q, "attn.norm.q", layer.model["heads"])
    return q, *cache[layer.value("window")], gate


def _clamp(layer: Rank, x: Tensor) -> Tensor:
    limit = layer.value("qkv_limit", math.inf)
    return x.clamp(-limit, limit)


def _prepare(layer: Rank, x: Tensor, role: str, all_heads: int) -> Tensor:
    """Queries or keys, normed and rotated."""
    kinds = {kind: kind for kind in ("none", "head", "each_head", "wide", "weightless")}
    kind = layer.choice("qk_norm", kinds, "none")
    if kind in ("head", "each_head"):
        x = layer.norm(x, role, layer.value("qk_norm_eps"))
    elif kind == "wide":
        x = _wide_norm(layer, x, role, all_heads)
    x = rotate(layer, _clamp(layer, x))
    return layer.normalise(x) if kind == "weightless" else x


def _wide_norm(layer: Rank, x: Tensor, role: str, all_heads: int) -> Tensor:
    """The mean runs over every rank's heads. A rank holds the weights of its own, or of all."""
    mean = layer.all_reduce(x.square().mean((1, 2), keepdim=True)) / layer.tp
    weight = layer.weight(role).view(-1, x.shape[2])
    if len(weight) == all_heads:
        weight = weight[layer.position * all_heads // layer.tp :][: x.shape[1]]
    eps = layer.value("qk_norm_eps", layer.model["norm_eps"])
    return x * torch.rsqrt(mean + eps) * (weight + layer.value("norm_offset", 0))


def _latent(layer: Rank, x: Tensor, heads: int) -> tuple[Tensor, Tensor, Tensor]:
    """A key is a part that is made from the latent vector, then one that all heads share."""
    model, eps = layer.model, layer.value("qk_norm_eps")
    q = layer.norm(layer.linear(x, "attn.q_down"), "attn.q_norm", eps) if model["q_rank"] else x
    q = layer.linear(q, "attn.q_up").unflatten(1, (heads, -1))
    down = layer.linear(x, "attn.kv_down")
    latent, shared = down.split([model["kv_rank"], model["rotary_dim"]], -1)
    kv = layer.linear(layer.norm(latent, "attn.kv_norm", eps), "attn.kv_up")
    k, v = kv.unflatten(1, (heads, -1)).split([model["rotary_offset"], model["value_dim"]], -1)
    k = torch.cat([k, shared[:, None].expand(-1, heads, -1)], -1)
    return rotate(layer, q), rotate(layer, k), v
