"""Runs the program that the engine recorded for a model, on that model's own parameters."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lockstep import _core
from lockstep._align.batch import Batch
from lockstep._align.custom_ops import run_op
from lockstep._align.kernels import Kernels
from lockstep._align.modules import Parameters, call_as, check_wrapping, checkpointer, refuse

Result = TypeVar("Result")
HEAD = "lm_head"


@dataclass(frozen=True)
class Segment:
    """The ops that stand for one module: the embedding, a decoder layer, the last norm or the head.

    Trainers shard and checkpoint by these modules. Each takes one tensor and gives one.
    """

    module: str
    ops: range


def _module_of(op: _core.ModelOp) -> str | None:
    if op.is_in_head and op.name == "Linear":
        return HEAD  # Its parameter has the embedding's name if the two are tied.
    if not op.parameters:
        return None
    layer = re.match(r".*?\.\d+(?=\.)", op.parameters[0])
    return layer[0] if layer else op.parameters[0].rpartition(".")[0]


def find_segments(ops: Sequence[_core.ModelOp]) -> list[Segment]:
    """An op without parameters goes with the op before it, but a Cast with the product that it
    feeds. The rotary angles go with none.
    """
    segments: list[Segment] = []
    for index, op in enumerate(ops):
        module = _module_of(ops[index + 1] if op.name == "Cast" else op)
        if segments and module in (None, segments[-1].module):
            segments[-1] = Segment(segments[-1].module, range(segments[-1].ops.start, index + 1))
        elif module is not None:
            segments.append(Segment(module, range(index, index + 1)))
    return segments


class Interpreter:
    """One forward pass."""

    def __init__(self, model: nn.Module, kernels: Kernels, batch: Batch) -> None:
        self.model, self.kernels, self.batch = model, kernels, batch
        *self._body, self._head = segments = find_segments(kernels.ops)
        # The angles need no gradient, and every layer reads them.
        shared = range(segments[0].ops.start)
        self._shared = {index: kernels.run(index, [], batch.lengths) for index in shared}

    def hidden_states(self) -> Tensor:
        """A row for each token, after the last norm."""
        x = self.batch.tokens
        for segment in self._body:
            module = self._module(segment)
            forward: Callable[[Tensor], Tensor] = partial(self._run, segment, self.batch.lengths)
            if checkpoint := checkpointer(module):
                forward = partial(checkpoint, forward)
            x = call_as(module, forward, x)
        return x

    def in_head(self, use: Callable[[Tensor], Result], hidden: Tensor) -> Result:
        """`use` gets the rows back, and may call logits() on them."""
        return call_as(self._module(self._head), use, hidden)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._run(self._head, [len(hidden)], hidden)

    def _module(self, segment: Segment) -> nn.Module:
        module = self.model.get_submodule(segment.module)
        check_wrapping(module, self.kernels.compute)
        return module

    def _run(self, segment: Segment, lengths: list[int], x: Tensor) -> Tensor:
        values = self._shared | {segment.ops.start - 1: x}
        last_readers = {read: i for i in segment.ops for read in self.kernels.ops[i].inputs}
        for index in segment.ops:
            reads = self.kernels.ops[index].inputs
            values[index] = self._apply(index, [values[read] for read in reads] or [x], lengths)
            for read in reads:
                if last_readers[read] == index:
                    values.pop(read, None)
        return values[segment.ops[-1]]

    def _apply(self, index: int, inputs: list[Tensor], lengths: list[int]) -> Tensor:
        op = self.kernels.ops[index]
        is_linear = op.name == "Linear"
        names = [f"{HEAD}.weight"] if is_linear and op.is_in_head else op.parameters
        if op.name == "Experts" and len(names) not in (2, 4):
            refuse("experts that are not fused; it needs transformers 5")
        parameters = Parameters.of(self.model, names, takes_adapter=is_linear)
        # These are at most one float32 operation, which has the same bits in any kernel.
        if op.name == "Add":
            return inputs[0] + inputs[1]
        if op.name == "Scale":
            return inputs[0] * op.settings["factor"]
        if op.name == "Cast":
            return inputs[0].to(self.kernels.compute)
        if op.name == "Columns":
            first, count, period = (int(op.settings[key]) for key in ("first", "count", "period"))
            return torch.unflatten(inputs[0], 1, (-1, period)).narrow(2, first, count).flatten(1)
        if op.name == "Embed":
            return self._embed(names[0], inputs[0], parameters.tensors[0])
        tensors = inputs + parameters.tensors
        output: Tensor = run_op(
            self.kernels.handle, index, tensors, lengths, parameters.adapter_scale
        )
        return output

    def _embed(self, name: str, tokens: Tensor, table: Tensor) -> Tensor:
        module: Any = self.model.get_submodule(name.rpartition(".")[0])
        rows = F.embedding(tokens, table, getattr(module, "padding_idx", None))
        return rows.to(self.kernels.compute).to(torch.float32)
