"""A plain decoder over the fused layout. It reads the description, and knows no model's name."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from ._attention import Cache, attention
from ._delta_net import delta_net
from ._feed_forward import ACTIVATIONS, feed_forward
from ._rank import Rank, soft_cap


def logits_of(rank: Rank, tokens: Tensor) -> Tensor:
    """[tokens, vocab], for one sequence. Every rank must make this call, and all get the same."""
    x = embedded = _embed(rank, tokens)
    cache: Cache = {}
    for number in range(rank.model["layers"]):
        layer = rank.layer(number)
        x = _blocks(layer, x, cache)
        if rank.value("layer_input"):
            gate = layer.choice("activation", ACTIVATIONS)(layer.linear(x, "layer_input.gate"))
            added = gate * _layer_input(rank, tokens, embedded, number)
            x = x + layer.norm(layer.linear(added, "layer_input.out"), "layer_input.norm")
        if layer.has("layer_scale"):
            x = x * layer.weight("layer_scale")
    return _head(rank, rank.norm(x, "final_norm"))


def _embed(rank: Rank, tokens: Tensor) -> Tensor:
    x = rank.look_up(tokens, rank.tensor("embedding")) * rank.value("embedding_scale", 1)
    if rank.has("embedding_up"):
        x = rank.linear(x, "embedding_up")
    if rank.value("position_encoding") == "learned":
        x = x + rank.weight("positions")[rank.value("position_offset", 0) :][: len(tokens)]
    return rank.norm(x, "embedding_norm")


def _layer_input(rank: Rank, tokens: Tensor, embedded: Tensor, number: int) -> Tensor:
    width = rank.model["layer_input"]
    own = slice(number * width, (number + 1) * width)
    looked_up = rank.look_up(tokens, rank.weight("layer_embedding.table")[:, own])
    projected = embedded @ rank.weight("layer_embedding.projection")[:, own]
    projected = rank.norm(projected / math.sqrt(rank.model["hidden"]), "layer_embedding.norm")
    return (projected + looked_up * math.sqrt(width)) / math.sqrt(2)


def _blocks(layer: Rank, x: Tensor, cache: Cache) -> Tensor:
    scale = layer.value("block_scale", 1)

    def attend(normed: Tensor) -> Tensor:
        y = delta_net(layer, normed) if layer.value("linear") else attention(layer, normed, cache)
        return layer.norm(y, "attn_out_norm") * scale

    def feed(x: Tensor, normed: Tensor) -> Tensor:
        return layer.norm(feed_forward(layer, x, normed), "ffn_out_norm") * scale

    def kept(x: Tensor, normed: Tensor) -> Tensor:
        source = layer.choice("residual_from", {"input": x, "normed": normed}, "input")
        return source * layer.value("residual_scale", 1)

    def sequential(x: Tensor) -> Tensor:
        normed = layer.norm(x, "attn_norm")
        x = kept(x, normed) + attend(normed)
        normed = layer.norm(x, "ffn_norm")
        return kept(x, normed) + feed(x, normed)

    def parallel(x: Tensor) -> Tensor:
        second = "ffn_norm" if layer.has("ffn_norm") else "attn_norm"
        return x + attend(layer.norm(x, "attn_norm")) + feed(x, layer.norm(x, second))

    def normed_after(x: Tensor) -> Tensor:
        x = layer.norm(x + attend(x), "attn_norm")
        return layer.norm(x + feed(x, x), "ffn_norm")

    styles = {style.__name__: style for style in (sequential, parallel, normed_after)}
    return layer.choice("residual", styles)(x)


def _head(rank: Rank, x: Tensor) -> Tensor:
    if rank.has("head_down"):
        x = rank.linear(x, "head_down")
    head = rank.tensor("lm_head")
    blocks = torch.zeros(len(x), rank.tp, len(head))
    blocks[:, rank.position] = x @ head.T + rank.bias("lm_head")
    logits = rank.all_reduce(blocks).flatten(1)[:, : rank.model["vocab"]]
    return soft_cap(logits * rank.value("logit_scale", 1), rank.value("logit_softcap"))
