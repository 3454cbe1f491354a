"""Each of the engine's ops in torch, for its gradient alone.

A backward pass evaluates the formula at the inputs that the engine's kernels gave, and has autograd
differentiate it. Rounding counts as the identity, as it does in any training in mixed precision.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep._align import mixing


@dataclass(frozen=True)
class Context:
    settings: dict[str, float]
    lengths: Sequence[int]
    products: torch.dtype  # In which matrices are multiplied. All else is float32.
    output: Tensor | None  # The kernel's own, for an op that makes a choice.


def _normalise(context: Context, x: Tensor, scale: Tensor, prefix: str = "") -> Tensor:
    epsilon, offset = (context.settings[prefix + name] for name in ("epsilon", "offset"))
    return F.rms_norm(x.float(), scale.shape, scale.float() + offset, epsilon)


def _rotate(heads: Tensor, angles: Tensor) -> Tensor:
    """With n frequencies, element i < n of each head turns with element i + n."""
    cosines, sines = angles[:, None].chunk(2, -1)
    turned = angles.shape[-1]
    first, second = heads[..., :turned].float().chunk(2, -1)
    rest = heads[..., turned:].float()
    return torch.cat([first * cosines - second * sines, second * cosines + first * sines, rest], -1)


def _as_cached(context: Context, x: Tensor) -> Tensor:
    """FP8 moves a value too far for its gradient to be taken at the unrounded one."""
    if not context.settings["is_fp8"]:
        return x
    largest = torch.finfo(torch.float8_e4m3fn).max
    rounded = x.detach().bfloat16().clamp(-largest, largest).to(torch.float8_e4m3fn)
    return x + (rounded.to(x.dtype) - x.detach())


def _attend(context: Context, *heads: Tensor, sinks: Tensor | None = None) -> Tensor:
    settings = context.settings
    window, soft_cap = int(settings["window"]), settings.get("soft_cap", 0)
    softmax = mixing.Softmax(settings["scale"], window, soft_cap, sinks)
    # The keys' gradients nearly cancel in their bias, which torch's CPU kernel blurs in bfloat16.
    dtype = torch.float32 if heads[0].is_cpu else context.products
    return mixing.attend(softmax, context.lengths, *(x.to(dtype) for x in heads))


def rms_norm(context: Context, x: Tensor, scale: Tensor) -> Tensor:
    return _normalise(context, x, scale)


def gated_silu(context: Context, gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate.float()) * up.float()


def gated_gelu(context: Context, gate: Tensor, up: Tensor) -> Tensor:
    return F.gelu(gate.float(), approximate="tanh") * up.float()


def sigmoid_gate(context: Context, gate: Tensor, x: Tensor) -> Tensor:
    return gate.sigmoid() * x.float()


def gated_head_norm(context: Context, gate: Tensor, x: Tensor, scale: Tensor) -> Tensor:
    heads = _normalise(context, torch.unflatten(x, 1, (-1, len(scale))), scale)
    return gated_silu(context, gate, heads.flatten(1))


def soft_cap(context: Context, x: Tensor) -> Tensor:
    return (x / context.settings["cap"]).tanh() * context.settings["cap"]


def attention(context: Context, q: Tensor, k: Tensor, v: Tensor, *optional: Tensor) -> Tensor:
    """The others are the angles, two norms and the sinks, of which a layer may lack any."""
    settings, rest = context.settings, list(optional)
    q, k, v = (torch.unflatten(x, 1, (-1, int(settings["head_dim"]))) for x in (q, k, v))
    sinks = rest.pop() if settings["has_sinks"] else None
    if "key_epsilon" in settings:
        k = _normalise(context, k, rest.pop(), "key_")
        q = _normalise(context, q, rest.pop(), "query_")
    if rest:
        q, k = _rotate(q, rest[0]), _rotate(k, rest[0])
    return _attend(context, q, _as_cached(context, k), _as_cached(context, v), sinks=sinks)


def causal_convolution(context: Context, *tensors: Tensor) -> Tensor:
    *inputs, kernel = tensors
    x, taps = torch.cat(inputs, -1), kernel[:, 0].float().T
    positions = torch.cat([torch.arange(length, device=x.device) for length in context.lengths])
    terms = [
        x.roll(back, 0) * (positions >= back)[:, None] * taps[-1 - back]
        for back in range(len(taps))
    ]
    return F.silu(sum(terms[1:], terms[0]))


def delta_rule(
    context: Context, qkv: Tensor, b: Tensor, a: Tensor, log_rate: Tensor, step_bias: Tensor
) -> Tensor:
    heads, key_heads, size = (
        b.shape[1],
        *(int(context.settings[n]) for n in ("key_heads", "key_dim")),
    )
    qk = torch.unflatten(qkv[:, : 2 * key_heads * size], 1, (-1, size))
    qk = qk * (qk.square().sum(-1, keepdim=True) + context.settings["epsilon"]).rsqrt()
    q, k = qk.repeat_interleave(heads // key_heads, 1).chunk(2, 1)
    v = torch.unflatten(qkv[:, 2 * key_heads * size :], 1, (heads, -1))
    log_decay = -log_rate.float().exp() * F.softplus(a + step_bias.float())
    gates = log_decay[..., None], b.sigmoid()[..., None]
    return mixing.delta_rule(context.lengths, q * size**-0.5, k, v, *gates)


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

    latent = _as_cached(context, _normalise(context, kv[:, :latent_dim], norm))
    expanded = F.linear(latent.to(products), expansion.to(products))
    expanded = torch.unflatten(expanded, 1, (heads, -1))
    shared_key = _as_cached(context, rotate(kv[:, None, latent_dim:])).expand(-1, heads, -1)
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


def _stacked_expert(context: Context, x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    products = context.products
    inner = gated_silu(context, *F.linear(x, gate_up.to(products)).chunk(2, -1))
    return F.linear(inner.to(products), down.to(products))


def _clamped_expert(
    context: Context, x: Tensor, gate_up: Tensor, down: Tensor, first_bias: Tensor, bias: Tensor
) -> Tensor:
    """gpt-oss's, whose matrices are [inputs, outputs] with the gate's and up's columns in turn."""
    products, limit = context.products, context.settings["limit"]
    both = (x @ gate_up.to(products)).float() + first_bias
    gate, up = both[:, 0::2].clamp(max=limit), both[:, 1::2].clamp(-limit, limit)
    inner = gate * (gate * context.settings["alpha"]).sigmoid() * (up + 1)
    return (inner.to(products) @ down.to(products)).float() + bias


def experts(context: Context, x: Tensor, routes: Tensor, *fused: Tensor) -> Tensor:
    products = context.products
    expert: Callable[..., Tensor] = _stacked_expert
    if "limit" in context.settings:
        # Rounded as the kernel had them, or the clamp would cut in other places than it did there.
        expert, fused = _clamped_expert, tuple(tensor.to(x.dtype) for tensor in fused)
    chosen, weights = routes.chunk(2, -1)
    order = chosen.flatten().argsort()
    rows = order // chosen.shape[1]
    counts = chosen.flatten().long().bincount(minlength=len(fused[0])).tolist()
    inputs = x.float()[rows].to(products).split(counts)  # type: ignore[no-untyped-call]
    each = zip(inputs, *(tensor.unbind() for tensor in fused), strict=True)
    outputs = [expert(context, *own) for own in each]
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
    "GatedGelu": Formula(gated_gelu, rounded_inputs=2),
    "SigmoidGate": Formula(sigmoid_gate),
    "GatedHeadNorm": Formula(gated_head_norm),
    "SoftCap": Formula(soft_cap),
    "CausalConvolution": Formula(causal_convolution),
    "DeltaRule": Formula(delta_rule),
    "Attention": Formula(attention, rounded_inputs=3),
    "LatentAttention": Formula(latent_attention, rounded_inputs=2),
    "Route": Formula(route, keeps_output=True),
    "Experts": Formula(experts),
}
