"""The two ways in which tokens mix, in torch and for gradients alone. See formulas.py."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

QUERIES_AT_ONCE = 256
DELTA_CHUNK = 64


@dataclass(frozen=True)
class Softmax:
    """As in the op PagedAttention."""

    scale: float
    window: int = 0
    soft_cap: float = 0
    sinks: Tensor | None = None


def attend(softmax: Softmax, lengths: Sequence[int], *heads: Tensor) -> Tensor:
    """Causal attention within each sequence, of queries, keys and values [tokens, heads, size]."""
    sequences = [torch.split(part, list(lengths)) for part in heads]
    if not softmax.soft_cap and softmax.sinks is None and not 0 < softmax.window < max(lengths):
        return _attend_fused(softmax.scale, lengths, sequences)
    # Only one run's scores exist at a time, in the backward pass too.
    runs = [
        checkpoint(_attend_run, softmax, q, k, v, first, softmax.sinks, use_reentrant=False)
        for q, k, v in zip(*sequences, strict=True)
        for first in range(0, max(len(q), 1), QUERIES_AT_ONCE)
    ]
    return torch.cat(runs).flatten(1)


def _attend_fused(
    scale: float, lengths: Sequence[int], sequences: list[tuple[Tensor, ...]]
) -> Tensor:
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
            q, k, v, is_causal=True, scale=scale, enable_gqa=True
        )
        for i, padded in zip(group, result.transpose(1, 2).unbind(), strict=True):
            outputs[i] = padded[: lengths[i]]
    return torch.cat([outputs[i] for i in range(len(lengths))]).flatten(1)


def _attend_run(
    softmax: Softmax, q: Tensor, k: Tensor, v: Tensor, first: int, sinks: Tensor | None
) -> Tensor:
    end = min(first + QUERIES_AT_ONCE, len(q))
    window = softmax.window or end
    earliest = max(first + 1 - window, 0)
    groups = torch.unflatten(q[first:end], 1, (k.shape[1], -1))
    scores = torch.einsum("qhgd,khd->hgqk", groups, k[earliest:end]).float() * softmax.scale
    if softmax.soft_cap:
        scores = (scores / softmax.soft_cap).tanh() * softmax.soft_cap
    positions = torch.arange(end, device=q.device)
    distances = positions[first:, None] - positions[earliest:]
    scores = scores.masked_fill((distances < 0) | (distances >= window), -torch.inf)
    total = scores.logsumexp(-1, keepdim=True)
    if sinks is not None:
        total = total.logaddexp(sinks.float().view(*scores.shape[:2], 1, 1))
    weights = (scores - total).exp().to(v.dtype)
    return torch.einsum("hgqk,khd->qhgd", weights, v[earliest:end]).flatten(1, 2)


def delta_rule(lengths: Sequence[int], *heads: Tensor) -> Tensor:
    """Of queries, keys, values, log-decays and betas, each [tokens, heads, size or 1]."""
    outputs = []
    for sequence in zip(*(torch.split(part, list(lengths)) for part in heads), strict=True):
        _, k, v, *_ = sequence
        state = v.new_zeros(v.shape[1], k.shape[2], v.shape[2])
        by_head = (torch.split(part.transpose(0, 1), DELTA_CHUNK, 1) for part in sequence)
        for chunk in zip(*by_head, strict=True):
            output, state = _delta_chunk(state, *chunk)
            outputs.append(output.transpose(0, 1))
    return torch.cat(outputs).flatten(1)


def _delta_chunk(
    state: Tensor, q: Tensor, k: Tensor, v: Tensor, log_decay: Tensor, beta: Tensor
) -> tuple[Tensor, Tensor]:
    """The engine's recurrence, solved for all of a chunk's tokens at once."""
    sums = log_decay.cumsum(1)
    is_past = torch.ones(q.shape[1], q.shape[1], dtype=torch.bool, device=q.device).tril()
    between = (sums - sums.mT).masked_fill(~is_past, -torch.inf).exp()
    # What a token writes depends on what the earlier ones wrote, which is a triangular system.
    writes = torch.linalg.solve_triangular(
        beta * (k @ k.mT * between).tril(-1),
        beta * (v - sums.exp() * (k @ state)),
        upper=False,
        unitriangular=True,
    )
    output = sums.exp() * (q @ state) + (q @ k.mT * between) @ writes
    whole = log_decay.sum(1, keepdim=True)
    return output, whole.exp() * state + (k * (whole - sums).exp()).mT @ writes
