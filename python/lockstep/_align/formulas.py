"""Each of the engine's ops in torch, for its gradient alone.

A backward pass evaluates the formula at the inputs that the engine's kernels gave, and has autograd
differentiate it. Rounding counts as the identity, as it does in any training in mixed precision.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor


@dataclass(frozen=True)
class Context:
    settings: dict[str, float]
    lengths: Sequence[int]
    products: torch.dtype  # In which matrices are multiplied. All else is float32.
    output: Tensor | None  # The kernel's own, for an op that makes a choice.


def _normalise(x: Tensor, scale: Tensor, epsilon: float) -> Tensor:
    return F.rms_norm(x.float(), scale.shape, scale.float(), epsilon)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """Element i of each head turns with element i + half."""
    cosines, sines = angles[:, None].chunk(2, -1)
    first, second = heads.float().chunk(2, -1)
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines], -1)


def _attend(context: Context, *heads: Tensor) -> Tensor:
    """Causal attention within each sequence, of queries, keys and values [tokens, heads, size]."""
    lengths = context.lengths
    sequences = [part.to(context.products).split(list(lengths)) for part in heads]  # type: ignore[no-untyped-call]
    outputs: dict[int, Tensor] = {}
    # Sequences whose lengths are within a factor of two go together, padded on the right.
    by_length = sorted(range(len(lengths)), key=lengths.__getitem__)
    for _, members in itertools.groupby(by_length, lambda i: (lengths[i] - 1).bit_length()):
        group = list(members)
        pads = {i: (0, 0, 0, 0, 0, lengths[group[-1]] - lengths[i]) for i in group}
        q, k, v = (
            torch.stack([F.pad(part[i], pads[i]) for i in group]).transpose(1, 2)
            for part in sequences
        )
        result = F.scaled_dot_product_attention(
            q, k, v, is_causal=True, scale=context.settings["scale"], enable_gqa=True
        )
        for i, padded in zip(group, result.transpose(1, 2).unbind(), strict=True):
            outputs[i] = padded[: lengths[i]]
    return torch.cat([outputs[i] for i in range(len(lengths))]).flatten(1)


def rms_norm(context: Context, x: Tensor, scale: Tensor) -> Tensor:
    return _normalise(x, scale, context.settings["epsilon"])


def gated_silu(context: Context, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate.float()) * up.float()


def attention(
    context: Context, q: Tensor, k: Tensor, v: Tensor, angles: Tensor, *norms: Tensor
) -> Tensor:
    settings = context.settings
    q, k, v = (torch.unflatten(x, 1, (-1, int(settings["head_dim"]))) for x in (q, k, v))
    if norms:
        q = _normalise(q, norms[0], settings["query_epsilon"])
        k = _normalise(k, norms[1], settings["key_epsilon"])
    return _attend(context, _rotate(q, angles), _rotate(k, angles), v)


def latent_attention(
    context: Context, q: Tensor, kv: Tensor, angles: Tensor, norm: Tensor, expansion: Tensor
) -> Tensor:
    settings, products = context.settings, context.products
    heads, latent_dim = int(settings["heads"]), int(settings["latent_dim"])
    q = torch.unflatten(q, 1, (heads, -1)).float()
    plain_dim = q.shape[-1] - angles.shape[-1]

    def rotate(part: Tensor) -> Tensor:
        if settings["rotates_neighbours"]:  # Queries and keys are reordered alike.
            part = torch.cat([part[..., 0::2], part[..., 1::2]], -1)
        return _rotate(part, angles)

    latent = _normalise(kv[:, :latent_dim], norm, settings["epsilon"])
    expanded = F.linear(latent.to(products), expansion.to(products))
    expanded = torch.unflatten(expanded, 1, (heads, -1))
    shared_key = rotate(kv[:, None, latent_dim:]).expand(-1, heads, -1)
    queries = torch.cat([q[..., :plain_dim], rotate(q[..., plain_dim:])], -1)
    keys = torch.cat([expanded[..., :plain_dim], shared_key], -1)
    return _attend(context, queries, keys, expanded[..., plain_dim:])


def route(context: Context, logits: Tensor, *bias: Tensor) -> Tensor:
    """The choice of experts is the kernel's. The bias only steers that choice."""
    settings = context.settings
    assert context.output is not None
    chosen = context.output.detach().chunk(2, -1)[0]
    scores = logits.sigmoid() if settings["is_sigmoid"] else logits.softmax(-1)
    weights = scores.gather(1, chosen.long())
    if settings["normalises"]:
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-20)
    return torch.cat([chosen, weights * settings["scale"]], -1)


def experts(context: Context, x: Tensor, routes: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    products = context.products
    chosen, weights = routes.chunk(2, -1)
    order = chosen.flatten().argsort()
    rows = order // chosen.shape[1]
    counts = chosen.flatten().long().bincount(minlength=len(down)).tolist()
    inputs = x.float()[rows].to(products).split(counts)  # type: ignore[no-untyped-call]
    outputs = []
    for own, first, second in zip(inputs, gate_up.unbind(), down.unbind(), strict=True):
        inner = gated_silu(context, *F.linear(own, first.to(products)).chunk(2, -1))
        outputs.append(F.linear(inner.to(products), second.to(products)))
    weighted = torch.cat(outputs) * weights.flatten()[order, None]
    return weighted.new_zeros(x.shape).index_add(0, rows, weighted)


@dataclass(frozen=True)
class Formula:
    function: Callable[..., Tensor]
    # So many of its first inputs are kept in the compute dtype, which halves their memory.
    rounded_inputs: int = 0
    keeps_output: bool = False


FORMULAS = {
    "RmsNorm": Formula(rms_norm),
    "GatedSilu": Formula(gated_silu, rounded_inputs=2),
    "Attention": Formula(attention, rounded_inputs=3),
    "LatentAttention": Formula(latent_attention, rounded_inputs=2),
    "Route": Formula(route, keeps_output=True),
    "Experts": Formula(experts),
}
