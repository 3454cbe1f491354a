"""Collectives on arrays, objects and dictionaries of tensors."""

import pickle
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any, Self

from lockstep import _core
from lockstep._convert import arrays
from lockstep._convert.arrays import Array
from lockstep._convert.options import assign, choose

Sizes = Sequence[int] | None
TensorDict = dict[Any, Any]

_OPS = {op.name.lower(): op for op in _core.ReduceOp}


def _reduce_op(op: object) -> _core.ReduceOp:
    """Takes torch's ReduceOp too."""
    return choose("op", str(getattr(op, "name", op)).lower(), _OPS)


def _listed(sizes: Sizes) -> Sequence[int]:
    return [] if sizes is None else sizes


def _split(values: Mapping[Any, Any]) -> tuple[list[Any], dict[str, _core.Tensor]]:
    """Parts a dictionary into an outline that can be pickled, and its arrays by their position."""
    outline, tensors = [], {}
    for index, (key, value) in enumerate(values.items()):
        if library := arrays.library_of(value):
            tensors[str(index)] = arrays.to_tensor(value, f"the tensor {key!r}")
        outline.append((key, library, None if library else value))
    return outline, tensors


def _join(outline: list[Any], tensors: Mapping[str, _core.Tensor]) -> TensorDict:
    return {
        key: arrays.CONVERTERS[library](tensors[str(index)]) if library else value
        for index, (key, library, value) in enumerate(outline)
    }


class Collectives:
    """The calls of ProcessGroup and GroupCoordinator. All members make them in the same order.

    `src` and `dst` are ranks in the group. A result is the kind of array that was given. Objects
    travel as pickles, so take them only from processes that you trust.
    """

    def __init__(self, host: _core.Group) -> None:
        self._host = host
        self.world_size = host.size
        self.rank_in_group = host.rank

    @property
    def _device(self) -> _core.Group:
        """The group that carries arrays. Objects and bytes always go through `_host`."""
        return self._host

    def _result(self, x: Array, result: _core.Tensor) -> Array:
        return x if self.world_size == 1 else arrays.to_kind_of(x, result)

    def _next(self, dst: int | None) -> int:
        return (self.rank_in_group + 1) % self.world_size if dst is None else dst

    def _previous(self, src: int | None) -> int:
        return (self.rank_in_group - 1) % self.world_size if src is None else src

    def all_reduce(self, x: Array, op: str = "sum") -> Array:
        """`op` is sum, min, max or product. The input is left as it is."""
        return self._result(x, self._device.all_reduce(arrays.to_tensor(x), _reduce_op(op)))

    def all_gather(self, x: Array, dim: int = -1, sizes: Sizes = None) -> Array:
        """`sizes` has each member's extent along `dim`, if they differ."""
        return self._result(x, self._device.all_gather(arrays.to_tensor(x), dim, _listed(sizes)))

    def all_gatherv(self, x: Array, dim: int = 0, sizes: Sizes = None) -> Array:
        return self.all_gather(x, dim, sizes)

    def gather(self, x: Array, dst: int = 0, dim: int = -1, sizes: Sizes = None) -> Array | None:
        """Returns None except on `dst`."""
        result = self._device.gather(arrays.to_tensor(x), dst, dim, _listed(sizes))
        return None if result is None else self._result(x, result)

    def reduce_scatter(
        self, x: Array, dim: int = -1, op: str = "sum", sizes: Sizes = None
    ) -> Array:
        """Without `sizes`, the first (extent mod world_size) shares are one longer."""
        tensor = arrays.to_tensor(x)
        share = self._device.reduce_scatter(tensor, dim, _reduce_op(op), _listed(sizes))
        return self._result(x, share)

    def reduce_scatterv(self, x: Array, dim: int = -1, sizes: Sizes = None) -> Array:
        return self.reduce_scatter(x, dim, sizes=sizes)

    def all_to_all(
        self,
        input: Array,
        scatter_dim: int = 0,
        gather_dim: int = -1,
        scatter_sizes: Sizes = None,
        gather_sizes: Sizes = None,
    ) -> Array:
        """Sends piece i along `scatter_dim` to member i, and joins arrivals along `gather_dim`."""
        sizes = _listed(scatter_sizes), _listed(gather_sizes)
        joined = self._device.all_to_all(arrays.to_tensor(input), scatter_dim, gather_dim, *sizes)
        return self._result(input, joined)

    def broadcast(self, x: Array, src: int = 0) -> Array:
        """In place. Returns `x`."""
        self._device.broadcast(arrays.to_tensor(x), src)
        return x

    def barrier(self) -> None:
        self._host.barrier()

    def send(self, x: Array, dst: int | None = None) -> None:
        """By default to the next member. Waits for its recv()."""
        self._device.send(arrays.to_tensor(x), self._next(dst))

    def recv(self, size: Sequence[int] | Array, dtype: Any = None, src: int | None = None) -> Array:
        """By default from the previous member.

        Takes a shape and a dtype of torch's or numpy's, or an array to fill and no dtype.
        """
        x = size if dtype is None else arrays.empty(size, dtype)
        self._device.recv(arrays.to_tensor(x), self._previous(src))
        return x

    def broadcast_bytes(self, data: bytes | None = None, src: int = 0) -> bytes:
        return self._host.broadcast_bytes(data or b"", src)

    def all_gather_bytes(self, data: bytes) -> list[bytes]:
        return self._host.all_gather_bytes(data)

    def gather_bytes(self, data: bytes, dst: int = 0) -> list[bytes] | None:
        return self._host.gather_bytes(data, dst) or None

    def send_bytes(self, data: bytes, dst: int | None = None) -> None:
        self._host.send_bytes(data, self._next(dst))

    def recv_bytes(self, src: int | None = None) -> bytes:
        return self._host.recv_bytes(self._previous(src))

    def broadcast_object(self, obj: Any = None, src: int = 0) -> Any:
        if src == self.rank_in_group:
            self.broadcast_bytes(pickle.dumps(obj), src)
            return obj
        return pickle.loads(self.broadcast_bytes(None, src))

    def broadcast_object_list(self, obj_list: list[Any], src: int = 0) -> list[Any]:
        """In place."""
        obj_list[:] = self.broadcast_object(obj_list, src)
        return obj_list

    def all_gather_object(self, obj: Any) -> list[Any]:
        return [pickle.loads(data) for data in self.all_gather_bytes(pickle.dumps(obj))]

    def gather_object(self, obj: Any, dst: int = 0) -> list[Any] | None:
        gathered = self.gather_bytes(pickle.dumps(obj), dst)
        return None if gathered is None else [pickle.loads(data) for data in gathered]

    def send_object(self, obj: Any, dst: int | None = None) -> None:
        self.send_bytes(pickle.dumps(obj), dst)

    def recv_object(self, src: int | None = None) -> Any:
        return pickle.loads(self.recv_bytes(src))

    def broadcast_tensor_dict(
        self, tensor_dict: TensorDict | None = None, src: int = 0
    ) -> TensorDict:
        """Receivers need not know the keys or shapes. Values other than arrays are pickled."""
        if src != self.rank_in_group:
            return _join(self.broadcast_object(None, src), self._host.broadcast_tensors({}, src))
        if tensor_dict is None:
            raise _core.InvalidArgument(f"member {src} is the source, so it must give a dictionary")
        outline, tensors = _split(tensor_dict)
        self.broadcast_object(outline, src)
        self._host.broadcast_tensors(tensors, src)
        return tensor_dict

    def gather_tensor_dict(self, tensor_dict: TensorDict, dst: int = 0) -> list[TensorDict] | None:
        outline, tensors = _split(tensor_dict)
        outlines = self.gather_object(outline, dst)
        gathered = self._host.gather_tensors(tensors, dst)
        return None if outlines is None else list(map(_join, outlines, gathered))

    def send_tensor_dict(self, tensor_dict: TensorDict, dst: int | None = None) -> None:
        outline, tensors = _split(tensor_dict)
        self.send_object(outline, dst)
        self._host.send_tensors(tensors, self._next(dst))

    def recv_tensor_dict(self, src: int | None = None) -> TensorDict:
        return _join(self.recv_object(src), self._host.recv_tensors(self._previous(src)))

    def destroy(self) -> None:
        """Never waits for a peer, and may be repeated."""
        self._host.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()


class ProcessGroup(Collectives):
    """A stateless group, or a coordinator's cpu_group or device_group."""

    @property
    def rank(self) -> int:
        """The same as rank_in_group."""
        return self.rank_in_group

    @property
    def backend(self) -> str:
        """The backend that carries its calls, such as "shm" or "nccl"."""
        return self._host.backend

    def recent_calls(self) -> str:
        """The group's last few calls, one on each line, with the oldest first."""
        return self._host.recent_calls()


def core_group(group: Collectives) -> _core.Group:
    if not isinstance(group, Collectives):
        raise _core.InvalidArgument(
            f"expected a group of lockstep.distributed, but got a {type(group).__name__}"
        )
    return group._host


def world_options(host: str, port: int, rank: int, size: int, prefix: str) -> _core.WorldOptions:
    options = _core.WorldOptions()
    for name, value in {"host": host, "port": port, "rank": rank, "size": size}.items():
        assign(options, name, value)
    options.prefix = prefix
    return options


def seconds(timeout: float | timedelta) -> float:
    return timeout.total_seconds() if isinstance(timeout, timedelta) else timeout


def backend_options(options: Mapping[str, object] | None) -> dict[str, str]:
    return {key: str(value) for key, value in (options or {}).items()}


def stateless_init_process_group(
    host: str,
    port: int,
    rank: int,
    world_size: int,
    backend: str = "auto",
    timeout: float | timedelta = 300,
    platform: str = "cpu",
    options: Mapping[str, object] | None = None,
    *,
    prefix: str = "",
    device: int | None = None,
    secret: str = "",
) -> ProcessGroup:
    """A group that is unrelated to any other in the process. Returns when all have joined.

    Rank 0 serves the store at that address, unless one is there. Groups that form at the same time
    on one store need different prefixes. On a platform with devices, this member takes the one
    numbered `device`; by default its place among the host's members that see the same devices.

    Members on several hosts need one `secret`, LOCKSTEP_JOB_SECRET or launcher.
    """
    world = world_options(host, port, rank, world_size, f"stateless/{prefix}")
    world.secret = secret
    world.timeout = seconds(timeout)
    group_options = _core.GroupOptions(backend, backend_options(options), platform, device)
    return ProcessGroup(_core.Group.stateless(world, group_options))
