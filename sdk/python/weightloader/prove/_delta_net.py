"""The gated delta net: linear attention, in which each value head keeps one matrix as its state."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional

from ._feed_forward import ACTIVATIONS
from ._rank import Rank

_LENGTH_EPS = 1e-6


def delta_net(layer: Rank, x: Tensor) -> Tensor:
    key_dim, value_dim = layer.model["delta_key_dim"], layer.model["delta_value_dim"]
    repeats = layer.model["delta_value_heads"] // layer.model["delta_key_heads"]
    q, k = (_unit(_convolved(layer, x, name, key_dim)) for name in "qk")
    q, k = (each.repeat_interleave(repeats, 1) for each in (q / math.sqrt(key_dim), k))
    v = _convolved(layer, x, "v", value_dim)
    rate = layer.linear(x, "delta.in.b").sigmoid()
    step = functional.softplus(layer.linear(x, "delta.in.a") + layer.weight("delta.step_offset"))
    decay = torch.exp(-layer.weight("delta.log_decay").exp() * step)

    state, y = torch.zeros(v.shape[1], key_dim, value_dim), torch.empty_like(v)
    for t in range(len(x)):
        state = state * decay[t, :, None, None]
        error = v[t] - torch.einsum("hk,hkv->hv", k[t], state)
        state = state + torch.einsum("h,hk,hv->hkv", rate[t], k[t], error)
        y[t] = torch.einsum("hk,hkv->hv", q[t], state)

    y = layer.normalise(y) * layer.weight("delta.norm")
    gate = functional.silu(layer.linear(x, "delta.in.z"))
    return layer.summed_linear(y.flatten(1) * gate, "delta.out")


def _convolved(layer: Rank, x: Tensor, name: str, width: int) -> Tensor:
    """A projection whose channels are each mixed with their own past: [tokens, heads, width]."""
    channels = layer.linear(x, f"delta.in.{name}").T
    padded = functional.pad(channels, (layer.model["delta_conv"] - 1, 0))
    mixed = functional.conv1d(padded, layer.weight(f"delta.conv.{name}"), groups=len(channels))
    return layer.choice("activation", ACTIVATIONS)(mixed.T).unflatten(1, (-1, width))


def _unit(x: Tensor) -> Tensor:
    return x * torch.rsqrt(x.square().sum(-1, keepdim=True) + _LENGTH_EPS)
