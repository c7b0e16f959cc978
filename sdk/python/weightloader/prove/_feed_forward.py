"""Feed-forward blocks: dense, and mixtures of experts with their routing."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.nn import functional

from ._rank import Rank

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": functional.silu,
    "swish": functional.silu,
    "gelu": functional.gelu,
    "gelu_new": partial(functional.gelu, approximate="tanh"),
    "gelu_fast": partial(functional.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
    "relu2": lambda x: x.relu().square(),
}


def feed_forward(layer: Rank, x: Tensor, normed: Tensor) -> Tensor:
    if not (layer.value("experts") and layer.value("sparse", True)):
        return _dense(layer, normed, "ffn")
    if layer.has("ffn.up"):  # the experts run beside it, with norms of their own
        scale = layer.weight("router.input_scale") / math.sqrt(layer.model["hidden"])
        routed = _experts(layer, layer.norm(x, "experts_norm"), layer.normalise(x) * scale)
        dense = layer.norm(_dense(layer, normed, "ffn"), "dense_out_norm")
        return dense + layer.norm(routed, "experts_out_norm")
    routed = _experts(layer, normed, normed)
    if not layer.value("shared_ffn"):
        return routed
    gate = layer.linear(normed, "shared_gate").sigmoid() if layer.has("shared_gate") else 1
    return routed + _dense(layer, normed, "shared") * gate


def _inner(layer: Rank, block: str, project: Callable[[str], Tensor]) -> Tensor:
    """What `down` takes."""
    up = project(f"{block}.up")
    if layer.value("activation") == "swiglu_oai":
        limit = layer.model["swiglu_limit"]
        gate = project(f"{block}.gate").clamp(max=limit)
        return gate * (gate * layer.model["swiglu_alpha"]).sigmoid() * (up.clamp(-limit, limit) + 1)
    activation = layer.choice("activation", ACTIVATIONS)
    if layer.has(f"{block}.gate"):
        return activation(project(f"{block}.gate")) * up
    return activation(up)


def _dense(layer: Rank, x: Tensor, block: str) -> Tensor:
    return layer.summed_linear(_inner(layer, block, partial(layer.linear, x)), f"{block}.down")


def _experts(layer: Rank, x: Tensor, router_input: Tensor) -> Tensor:
    shares = _route(layer, layer.linear(router_input, "router"))
    run, piece = divmod(layer.position, layer.tp // layer.ep)
    total = torch.zeros_like(x)
    for expert, share in enumerate(shares.T.tensor_split(layer.ep)[run]):
        chosen = share != 0
        before, after = share[chosen, None], 1
        if not layer.value("router_weighs_input"):
            before, after = after, before
        inner = _inner(layer, "experts", partial(_project, layer, x[chosen] * before, expert))
        # Every rank with a piece of the expert holds this bias, and one of them adds it.
        bias = layer.bias("experts.down", expert) * (piece == 0)
        total[chosen] += (inner @ layer.weight("experts.down")[expert] + bias) * after
    return layer.all_reduce(total)


def _project(layer: Rank, x: Tensor, expert: int, role: str) -> Tensor:
    return x @ layer.weight(role)[expert] + layer.bias(role, expert)


def _route(layer: Rank, logits: Tensor) -> Tensor:
    """[tokens, experts]: how much each expert counts, which is 0 unless it was chosen."""
    scorers: dict[str, Callable[[Tensor], Tensor]] = {
        "softmax": lambda logits: _best(layer, logits.softmax(-1)),
        "sigmoid": lambda logits: _best(layer, logits.sigmoid()),
        "sparsemixer": partial(_sparse_mixer, layer),
    }
    shares = layer.choice("router_scores", scorers)(logits)
    if layer.model["router_normalises"]:
        shares = shares / shares.sum(-1, keepdim=True)
    if layer.has("router.expert_scale"):
        shares = shares * layer.weight("router.expert_scale")
    return shares * layer.value("router_scale", 1)


def _is_top(x: Tensor, count: int) -> Tensor:
    return torch.zeros_like(x, dtype=torch.bool).scatter(-1, x.topk(count).indices, True)


def _best(layer: Rank, scores: Tensor) -> Tensor:
    merit = scores + layer.weight("router.correction") if layer.has("router.correction") else scores
    if layer.value("router_groups", 1) > 1:
        groups = merit.unflatten(1, (layer.model["router_groups"], -1))
        counted = layer.choice("router_group_score", {"max": 1, "top2": 2})
        allowed = _is_top(groups.topk(counted).values.sum(-1), layer.model["router_top_groups"])
        merit = groups.masked_fill(~allowed[..., None], -math.inf).flatten(1)
    return scores * _is_top(merit, layer.model["experts_per_token"])


def _sparse_mixer(layer: Rank, logits: Tensor) -> Tensor:
    """The best expert that is left gets its softmax among those that come close to it."""
    shares, left = torch.zeros_like(logits), logits
    for _ in range(layer.model["experts_per_token"]):
        best, chosen = left.amax(-1, keepdim=True), _is_top(left, 1)
        far = (best - logits) / logits.abs().maximum(best) > 2 * layer.model["router_jitter"]
        shares += left.masked_fill(far, -math.inf).softmax(-1) * chosen
        left = left.masked_fill(chosen, -math.inf)
    return shares
