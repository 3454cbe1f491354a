"""A model's ops on one device. They take and give tensors, and know nothing of gradients."""

import itertools
import tempfile
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from lockstep import _core
from lockstep._convert.arrays import to_tensor


@dataclass(frozen=True)
class Description:
    """All that decides a model's ops."""

    config: str
    shapes: dict[str, list[int]]
    dtype: str
    platform: str | None
    max_model_len: int | None = None
    quantization: str = "none"
    kv_cache_dtype: str = "auto"


class Kernels:
    # A custom op's arguments are tensors and numbers, so it finds us by a number.
    by_handle: "weakref.WeakValueDictionary[int, Kernels]" = weakref.WeakValueDictionary()
    _handles = itertools.count()

    def __init__(self, description: Description, device: torch.device) -> None:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(description.config, "utf-8")
            self._core = _core.ModelOps(
                folder,
                description.shapes,
                description.dtype,
                description.platform or device.type,
                device.index or 0,
                torch.get_num_threads(),
                description.max_model_len,
                description.quantization,
                description.kv_cache_dtype,
            )
        self.ops = self._core.ops
        self.device = device
        self.compute = torch.float32 if description.dtype == "float32" else torch.bfloat16
        # On other CPUs torch has to emulate BF16 products, many times slower than float32 ones.
        is_slow = device.type == "cpu" and self._core.kernel_set not in ("avx512", "amx")
        self.products = torch.float32 if is_slow else self.compute
        self.handle = next(self._handles)
        self.by_handle[self.handle] = self

    @staticmethod
    def rows_of(linear: _core.ModelOp) -> slice:
        return slice(linear.first_row, linear.first_row + linear.width)

    def quantized(self, op: _core.ModelOp, tensors: Sequence[Tensor]) -> list[Tensor]:
        """The tensors of run(), with each parameter's values as a quantised engine holds them."""
        held = list(tensors)
        for index in op.quantized:
            given = held[len(op.inputs) + index]
            dtype = torch.promote_types(given.dtype, self.compute)
            output = held[len(op.inputs) + index] = torch.empty_like(given, dtype=dtype)
            self._core.quantize(op.parameters[index], to_tensor(given), to_tensor(output))
        return held

    def run(
        self, index: int, tensors: Sequence[Tensor], lengths: Sequence[int], scale: float = 0
    ) -> Tensor:
        """The tensors are the op's inputs, its parameters, and then any adapter's A and B."""
        op = self.ops[index]
        first = len(op.inputs)
        end = first + len(op.parameters)
        inputs = [to_tensor(tensor.contiguous()) for tensor in tensors[:first]]
        weights = [to_tensor(tensor) for tensor in self.quantized(op, tensors)[first:end]]
        adapter = None
        if len(tensors) > end:
            adapter = to_tensor(tensors[-2]), to_tensor(tensors[-1][self.rows_of(op)]), scale
        dtype = getattr(torch, op.dtype)
        output = torch.empty(sum(lengths), op.width, dtype=dtype, device=self.device)
        self._core.run(index, inputs, weights, lengths, adapter, to_tensor(output))
        return output

    def score(
        self, logits: Tensor, tokens: Tensor, temperature: float, top_k: int, *shares: float
    ) -> Tensor:
        """`shares` are top_p and min_p."""
        view = to_tensor(logits.contiguous())
        logprobs = self._core.score(view, tokens.tolist(), temperature, top_k, *shares)
        return torch.tensor(logprobs, dtype=torch.float32, device=self.device)
