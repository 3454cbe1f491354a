"""Describes what a rank holds of a trainer's tensors, as boxes in the whole tensors."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed._shard.sharded_tensor.api import ShardedTensor
from torch.distributed.tensor import DTensor, Shard
from torch.distributed.tensor.placement_types import _StridedShard

from lockstep import _core
from lockstep._convert.arrays import Array, NamedTensors, each_pair, named_tensor

Runs = list[range]
"""The indices that a shard holds along one axis of the whole tensor, in its own order."""

Piece = tuple[torch.Tensor, Sequence[int]]
"""Values, and their offset in the whole tensor."""


def _chunk(runs: Runs, chunks: int, index: int) -> Runs:
    """Cuts as torch.chunk does: all chunks are full until the indices run out."""
    size = -(-sum(map(len, runs)) // chunks)
    start, stop = index * size, (index + 1) * size
    kept = []
    for run in runs:
        kept.append(run[max(start, 0) : max(stop, 0)])
        start, stop = start - len(run), stop - len(run)
    return [run for run in kept if run]


def _runs_per_axis(name: str, tensor: DTensor, coordinate: Sequence[int]) -> list[Runs]:
    axes = [[range(extent)] for extent in tensor.shape]
    cuts = zip(tensor.placements, tensor.device_mesh.shape, coordinate, strict=True)
    for placement, shards, index in cuts:
        if placement.is_replicate():
            continue
        if not isinstance(placement, Shard | _StridedShard):
            raise _core.InvalidArgument(
                f'the tensor "{name}" has the placement {placement!r}; '
                "redistribute it to Shard or Replicate"
            )
        # FSDP over TP shards each of TP's `split_factor` blocks on its own.
        blocks = int(placement.split_factor) if isinstance(placement, _StridedShard) else 1
        parts = [_chunk(axes[placement.dim], blocks, block) for block in range(blocks)]
        axes[placement.dim] = [run for part in parts for run in _chunk(part, shards, index)]
    return axes


def _with_local_slices(runs: Runs) -> Iterator[tuple[int, slice]]:
    start = 0
    for run in runs:
        yield run.start, slice(start, start + len(run))
        start += len(run)


def _pieces_of_dtensor(name: str, tensor: DTensor) -> Iterator[Piece]:
    coordinate = tensor.device_mesh.get_coordinate()
    if coordinate is None:
        return
    axes = _runs_per_axis(name, tensor, coordinate)
    local = tensor.detach().to_local()  # type: ignore[attr-defined]
    if hasattr(local, "wait"):  # The result of a collective that may still be running.
        local = local.wait()
    expected = [sum(map(len, runs)) for runs in axes]
    if list(local.shape) != expected and (local.numel() > 0 or all(expected)):
        raise _core.InvalidArgument(
            f'the shard of "{name}" has the shape {list(local.shape)}, '
            f"but its placements {tensor.placements} give {expected}"
        )
    for box in itertools.product(*map(_with_local_slices, axes)):
        yield local[tuple(part for _, part in box)], [offset for offset, _ in box]


@dataclass
class LocalShards:
    """This rank's part of some tensors. It refers to their memory, and copies nothing."""

    tensors: list[_core.NamedTensor] = field(default_factory=list)
    holders: set[int] = field(default_factory=set)  # The global ranks that hold the other parts.

    @classmethod
    def of(cls, named_tensors: NamedTensors) -> Self:
        shards = cls()
        for name, tensor in each_pair(named_tensors):
            shards._add(name, tensor)
        return shards

    def _add(self, name: str, tensor: Array) -> None:
        if isinstance(tensor, DTensor):
            self.holders.update(tensor.device_mesh.mesh.flatten().tolist())
            self._add_pieces(name, tensor, list(_pieces_of_dtensor(name, tensor)))
        elif isinstance(tensor, ShardedTensor):
            self.holders.update(dist.get_process_group_ranks(tensor._process_group))
            shards = tensor.local_shards()
            self._add_pieces(name, tensor, [(s.tensor, s.metadata.shard_offsets) for s in shards])
        else:
            self.tensors.append(named_tensor(name, tensor))

    def _add_pieces(self, name: str, whole: Array, pieces: list[Piece]) -> None:
        shape = list(whole.size())
        # A rank that holds nothing still names the tensor, as its peers do.
        origin = [0] * len(shape)
        for values, offset in pieces or [(torch.empty(origin, dtype=whole.dtype), origin)]:
            self.tensors.append(named_tensor(name, values, (shape, offset)))
