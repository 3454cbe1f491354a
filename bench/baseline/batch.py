"""The baseline's passes over one job."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
import triton
from harness.workloads import TEMPERATURE, Job
from torch import Tensor

from baseline.kernels import (
    add_norm_kernel,
    decode_attention_kernel,
    race_kernel,
    rotary_kernel,
    swiglu_kernel,
    winner_kernel,
)
from baseline.model import DTYPE, EPSILON, ON_GPU, ROPE_THETA, Model


def nucleus_floors(logits: Tensor, top_p: float) -> Tensor:
    """Each row's least logit within the nucleus. Tokens that tie with it stay."""
    ranked = logits.sort(descending=True).values
    mass = (ranked.float() / TEMPERATURE).softmax(1).cumsum(1)
    return ranked.gather(1, torch.searchsorted(mass, mass[:, -1:] * top_p))


def sample(logits: Tensor, top_p: float, seed: Tensor, tokens: Tensor, logprobs: Tensor) -> None:
    rows, vocab = logits.shape
    floors = nucleus_floors(logits, top_p) if top_p < 1 else None
    count = triton.cdiv(vocab, 2048)
    parts = torch.empty(rows, count, 3)
    race_kernel[count, rows](logits, floors, seed, parts, vocab, TEMPERATURE, 2048)
    block = triton.next_power_of_2(count)
    winner_kernel[(rows,)](logits, parts, count, tokens, logprobs, vocab, block)


def add_norm(x: Tensor, residual: Tensor, weight: Tensor) -> Tensor:
    rows, width = x.shape
    block = triton.next_power_of_2(width)
    add_norm_kernel[(rows,)](x, residual, weight, width, EPSILON, block, num_warps=8)
    return x


def swiglu(gate_up: Tensor) -> Tensor:
    rows, width = len(gate_up), gate_up.size(1) // 2
    out = gate_up.new_empty(rows, width)
    swiglu_kernel[triton.cdiv(width, 1024), rows](gate_up, out, width, 1024)
    return out


class Batch:
    """One job's cache, outputs and graph. A prompt's keys lie in the slot of its first sample."""

    def __init__(self, model: Model, job: Job, top_p: float) -> None:
        self.model, self.job, self.top_p = model, job, top_p
        s = model.shape
        self.capacity = 16 * triton.cdiv(job.prompt_tokens + job.new_tokens, 16)
        self.cache = torch.empty(
            s.layers, job.streams, 2 * s.kv_heads, self.capacity, s.head_dim, dtype=DTYPE
        )
        frequencies = ROPE_THETA ** -(torch.arange(0, s.head_dim, 2) / s.head_dim)
        radians = torch.outer(torch.arange(self.capacity), frequencies)
        self.angles = torch.cat([radians.cos(), radians.sin()], 1)
        self.slots = torch.arange(job.streams, dtype=torch.int32)
        self.positions = torch.zeros_like(self.slots)
        self.seed = torch.randint(1 << 40, (1,))
        # The newest tokens, and the bits of their log-probabilities; then those of every step.
        self.newest = torch.zeros(2, job.streams, dtype=torch.int32)
        self.history = torch.zeros(job.new_tokens, 2, job.streams, dtype=torch.int32)
        self.step: Callable[[], None] = self.decode_step
        if ON_GPU and job.new_tokens > 1:
            self.decode_step()  # Compiles the kernels.
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self.decode_step()
            self.step = graph.replay

    def prefill(self, prompts: Tensor) -> None:
        job = self.job
        slots = self.slots[:: job.samples].repeat_interleave(job.prompt_tokens)
        positions = torch.arange(job.prompt_tokens, dtype=torch.int32).repeat(job.prompts)
        hidden = self.forward(prompts.flatten(), slots, positions, self.attend_to_prompts)
        last = hidden[job.prompt_tokens - 1 :: job.prompt_tokens]
        self.draw(last.repeat_interleave(job.samples, 0))
        self.positions.fill_(job.prompt_tokens)
        self.history[0] = self.newest

    def decode(self) -> None:
        for index in range(1, self.job.new_tokens):
            self.step()
            self.history[index] = self.newest

    def decode_step(self) -> None:
        self.draw(self.forward(self.newest[0], self.slots, self.positions, self.attend_to_cache))
        self.positions += 1

    def draw(self, hidden: Tensor) -> None:
        self.logits = F.linear(hidden, self.model.head)
        sample(self.logits, self.top_p, self.seed, self.newest[0], self.newest[1].view(torch.float))
        self.seed += 1

    def forward(
        self, tokens: Tensor, slots: Tensor, positions: Tensor, attend: Callable[..., Tensor]
    ) -> Tensor:
        s = self.model.shape
        x = F.embedding(tokens, self.model.embedding)
        residual = torch.zeros_like(x)
        for layer, cache in zip(self.model.layers, self.cache, strict=True):
            qkv = F.linear(add_norm(x, residual, layer.attention_norm), layer.qkv, layer.bias)
            rotary_kernel[triton.cdiv(s.heads + 2 * s.kv_heads, 16), len(tokens)](
                qkv, layer.head_norms, self.angles, cache, slots, positions, self.capacity,
                s.heads, s.kv_heads, s.head_dim, EPSILON, 16,
            )  # fmt: skip
            x = add_norm(F.linear(attend(qkv, cache), layer.out), residual, layer.mlp_norm)
            x = F.linear(swiglu(F.linear(x, layer.gate_up)), layer.down)
        return add_norm(x, residual, self.model.norm)

    def attend_to_prompts(self, qkv: Tensor, _cache: Tensor) -> Tensor:
        s = self.model.shape
        heads = qkv.view(self.job.prompts, self.job.prompt_tokens, -1, s.head_dim).transpose(1, 2)
        q, k, v = torch.split(heads, [s.heads, s.kv_heads, s.kv_heads], 1)
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        return out.transpose(1, 2).reshape(len(qkv), -1)

    def attend_to_cache(self, qkv: Tensor, cache: Tensor) -> Tensor:
        s, job = self.model.shape, self.job
        out = qkv.new_empty(job.streams, s.qkv_widths[0])
        decode_attention_kernel[job.streams, s.kv_heads](
            qkv, cache, self.positions, out, self.capacity, job.prompt_tokens, job.samples,
            s.heads, s.kv_heads, s.head_dim, 64,
        )  # fmt: skip
        return out
