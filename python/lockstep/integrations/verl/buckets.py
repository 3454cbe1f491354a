"""Carries tensors to another process of the host, through one buffer that both have mapped."""

import inspect
import os
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.multiprocessing.reductions import reduce_tensor

_ALIGNMENT = 16


@dataclass
class _HostMemory:
    path: str
    size: int

    def open(self) -> torch.Tensor:
        return torch.from_file(self.path, shared=True, size=self.size, dtype=torch.uint8)


@dataclass
class _CudaMemory:
    rebuild: Any
    arguments: tuple[Any, ...]

    def open(self) -> torch.Tensor:
        call = inspect.signature(self.rebuild).bind(*self.arguments)
        call.arguments["storage_device"] = 0  # The receiver sees the sender's GPU as its first.
        buffer: torch.Tensor = self.rebuild(*call.args)
        return buffer


class _Entry(NamedTuple):
    name: str
    dtype: torch.dtype
    shape: torch.Size
    offset: int

    def within(self, buffer: torch.Tensor) -> torch.Tensor:
        end = self.offset + self.shape.numel() * self.dtype.itemsize
        return buffer[self.offset : end].view(self.dtype).view(self.shape)


class Bucket(NamedTuple):
    """What the receiver must be told. It is small, and can be pickled."""

    entries: list[_Entry]
    new_memory: _HostMemory | _CudaMemory | None


class Packer:
    """The sender's end. The buffer grows if a single tensor is larger than `size`."""

    def __init__(self, size: int, on_gpu: bool) -> None:
        self._size, self._on_gpu = size, on_gpu
        self._buffer = torch.empty(0, dtype=torch.uint8)
        # This memory has no name, so it outlasts no process and needs no room in /dev/shm.
        self._file = os.memfd_create("lockstep-bucket")
        self._bucket, self._end = Bucket([], None), 0

    def has_room_for(self, tensor: torch.Tensor) -> bool:
        return not self._bucket.entries or self._end + tensor.nbytes <= len(self._buffer)

    def add(self, name: str, tensor: torch.Tensor) -> None:
        """Copies the tensor, whose own memory verl may reuse for the next."""
        if not self._bucket.entries and len(self._buffer) < max(self._size, tensor.nbytes):
            self._bucket = Bucket([], self._allocate(max(self._size, tensor.nbytes)))
        entry = _Entry(name, tensor.dtype, tensor.shape, self._end)
        entry.within(self._buffer).copy_(tensor.detach())
        self._bucket.entries.append(entry)
        self._end += tensor.nbytes + -tensor.nbytes % _ALIGNMENT

    def take(self) -> Bucket:
        """Add nothing more until the receiver has finished with this bucket."""
        if self._on_gpu:
            torch.cuda.current_stream().synchronize()
        bucket, self._bucket, self._end = self._bucket, Bucket([], None), 0
        return bucket

    def close(self) -> None:
        """The receiver should have let go by now, or torch keeps the GPU's memory for it."""
        del self._buffer
        os.close(self._file)
        if self._on_gpu:
            torch.cuda.ipc_collect()  # type: ignore[no-untyped-call]
            torch.cuda.empty_cache()

    def _allocate(self, size: int) -> _HostMemory | _CudaMemory:
        if self._on_gpu:
            self._buffer = torch.empty(size, dtype=torch.uint8, device="cuda")
            return _CudaMemory(*reduce_tensor(self._buffer))  # type: ignore[no-untyped-call]
        os.ftruncate(self._file, size)
        memory = _HostMemory(f"/proc/{os.getpid()}/fd/{self._file}", size)
        self._buffer = memory.open()
        return memory


class Unpacker:
    """The receiver's end."""

    def __init__(self) -> None:
        self.close()

    def tensors(self, bucket: Bucket) -> list[tuple[str, torch.Tensor]]:
        """Views of the buffer, which the sender overwrites with the next bucket."""
        if bucket.new_memory is not None:
            self._buffer = bucket.new_memory.open()
        return [(entry.name, entry.within(self._buffer)) for entry in bucket.entries]

    def close(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
