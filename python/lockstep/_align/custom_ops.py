"""The engine's kernels as torch's custom ops, with their backward passes."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lockstep._align.formulas import FORMULAS, Context
from lockstep._align.kernels import Kernels

Gradients = list[Tensor | None]


@torch.library.custom_op("lockstep::run_op", mutates_args=())
def run_op(
    kernels: int, index: int, tensors: list[Tensor], lengths: list[int], adapter_scale: float
) -> Tensor:
    return Kernels.by_handle[kernels].run(index, tensors, lengths, adapter_scale)


def _keep_for_op(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    handle, index, tensors, ctx.lengths, ctx.adapter_scale = inputs
    ctx.kernels = Kernels.by_handle[handle]
    ctx.op = ctx.kernels.ops[index]
    ctx.dtypes = [tensor.dtype for tensor in tensors]
    ctx.wanted = [tensor.requires_grad for tensor in tensors]
    formula = FORMULAS.get(ctx.op.name)
    count = formula.rounded_inputs if formula else 0
    kept = [tensor.to(ctx.kernels.compute) for tensor in tensors[:count]] + tensors[count:]
    ctx.save_for_backward(output if formula and formula.keeps_output else None, *kept)


def _linear_gradients(ctx: Any, upstream: Tensor, tensors: list[Tensor]) -> Gradients:
    """By hand, since autograd would first repeat the product."""
    products, wanted = ctx.kernels.products, ctx.wanted
    dy, x = upstream.to(products), tensors[0].to(products)
    rows = ctx.kernels.rows_of(ctx.op)

    def padded(own: Tensor) -> Tensor:
        """The op may have only some rows of a module that stacks several matrices."""
        if len(own) == len(tensors[1]):
            return own
        return F.pad(own, (0, 0) * (own.dim() - 1) + (rows.start, len(tensors[1]) - rows.stop))

    dx = dy @ tensors[1][rows].to(products) if wanted[0] else None
    gradients = [padded(dy.T @ x) if wanted[1] else None]
    if len(ctx.op.parameters) == 2:
        gradients.append(padded(upstream.sum(0)))
    if len(tensors) > 1 + len(ctx.op.parameters):
        a, b = tensors[-2].to(products), tensors[-1][rows].to(products)
        inner = dy @ b * ctx.adapter_scale
        gradients += [inner.T @ x, padded(dy.T @ (x @ a.T * ctx.adapter_scale))]
        dx = None if dx is None else dx.addmm_(inner, a)
    return [dx, *gradients]


def _formula_gradients(
    ctx: Any, upstream: Tensor, tensors: list[Tensor], output: Tensor | None
) -> Gradients:
    formula = FORMULAS[ctx.op.name]
    # Widened here and not in the formula, so that their gradients are not rounded on the way.
    count = formula.rounded_inputs
    tensors = [tensor.float() for tensor in tensors[:count]] + tensors[count:]
    leaves = [x.detach().requires_grad_(on) for x, on in zip(tensors, ctx.wanted, strict=True)]
    with torch.enable_grad():
        context = Context(ctx.op.settings, ctx.lengths, ctx.kernels.products, output)
        result = formula.function(context, *leaves)
    wanted = [leaf for leaf in leaves if leaf.requires_grad]
    found = iter(torch.autograd.grad(result, wanted, upstream.to(result.dtype), allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]


def _op_backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    output, *tensors = ctx.saved_tensors
    # The gradients are taken at the quantised weights, and go straight through the rounding.
    tensors = ctx.kernels.quantized(ctx.op, tensors)
    with torch.autocast(upstream.device.type, enabled=False):
        if ctx.op.name == "Linear":
            gradients = _linear_gradients(ctx, upstream, tensors)
        else:
            gradients = _formula_gradients(ctx, upstream, tensors, output)
    return None, None, gradients, None, None


run_op.register_autograd(_op_backward, setup_context=_keep_for_op)


@torch.library.custom_op("lockstep::score", mutates_args=())
def score(
    kernels: int,
    logits: Tensor,
    tokens: Tensor,
    temperature: float,
    top_k: int,
    top_p: float,
    min_p: float,
) -> Tensor:
    """The log-probability of each row's token, as the engine's sampler reports it."""
    return Kernels.by_handle[kernels].score(logits, tokens, temperature, top_k, top_p, min_p)


def truncated(logits: Tensor, temperature: float, top_k: int, top_p: float, min_p: float) -> Tensor:
    """The logits over the temperature, with -inf for the tokens that cannot be drawn."""
    logits = logits / (temperature or 1)
    if temperature == 0 or (top_k <= 0 and top_p == 1 and min_p == 0):
        return logits
    ranked, order = logits.detach().sort(dim=-1, descending=True, stable=True)
    weights = (ranked - ranked[:, :1]).exp().double()
    if top_k > 0:
        weights[:, top_k:] = 0
    weights[weights < min_p] = 0
    before = weights.cumsum(-1) - weights
    dropped = (weights == 0) | (before >= top_p * weights.sum(-1, keepdim=True))
    return logits.masked_fill(dropped.scatter(1, order, dropped), -torch.inf)


def _keep_for_score(ctx: Any, inputs: Sequence[Any], output: Tensor) -> None:
    _, logits, tokens, *ctx.distribution = inputs
    ctx.save_for_backward(logits, tokens)


def _score_backward(ctx: Any, upstream: Tensor) -> tuple[Any, ...]:
    logits, tokens = ctx.saved_tensors
    upstream = upstream[:, None] / (ctx.distribution[0] or 1)
    gradient = truncated(logits, *ctx.distribution).softmax(-1).mul_(-upstream)
    return None, gradient.scatter_add_(1, tokens[:, None], upstream), None, None, None, None, None


score.register_autograd(_score_backward, setup_context=_keep_for_score)
