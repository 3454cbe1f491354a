"""Converts between users' arrays and the binding's tensors, without copying.

To recognise an array, it looks for torch and numpy in sys.modules and imports neither. A caller
that holds one of their arrays has imported the library already.
"""

import array as builtin_array
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from lockstep import _core

T = TypeVar("T")

Array = Any
"""A torch tensor, a numpy array, or anything else that offers DLPack or the buffer protocol."""

NamedTensors = Mapping[str, Array] | Iterable[tuple[str, Array]]

# DLPack's device types. torch knows none for an NPU, so all but CUDA count as the generic one.
_CUDA, _OTHER_DEVICE = 2, 12


def _is_a(value: object, module: str, name: str) -> bool:
    kind = getattr(sys.modules.get(module), name, None)
    return kind is not None and isinstance(value, kind)


def is_sharded(array: Array) -> bool:
    """Whether it is a DTensor or a ShardedTensor, whose values may lie in other processes."""
    return _is_a(array, "torch.distributed.tensor", "DTensor") or _is_a(
        array, "torch.distributed._shard.sharded_tensor", "ShardedTensor"
    )


def _view_of_device(array: Array) -> _core.Tensor:
    # The engine reads it from another thread, and so perhaps on another stream.
    sys.modules["torch"].accelerator.current_stream(array.device).synchronize()
    device = _CUDA if array.is_cuda else _OTHER_DEVICE, array.device.index
    dtype = str(array.dtype).removeprefix("torch.")
    layout = list(array.shape), array.stride()
    return _core.Tensor.on_device(array, array.data_ptr(), dtype, *layout, device)


def on_this_stream(work: Callable[[], T]) -> Callable[[], T]:
    """For work that reads this thread's tensors on another: torch's streams belong to threads."""
    torch = sys.modules.get("torch")
    device = torch and torch.accelerator.current_accelerator()
    if not (torch and device and torch.get_device_module(device).is_initialized()):
        return work
    stream = torch.accelerator.current_stream()

    def on_stream() -> T:
        with stream:
            return work()

    return on_stream


def _view_of_torch(array: Array) -> _core.Tensor:
    if is_sharded(array):
        raise _core.InvalidArgument(
            f"it is a {type(array).__name__}; give it to VerlEngine, or pass its whole value"
        )
    if array.is_meta:
        raise _core.InvalidArgument("it is on the device meta, which holds no values")
    if array.layout != sys.modules["torch"].strided:
        raise _core.InvalidArgument(f"its layout is {array.layout}; pass tensor.to_dense()")
    # DLPack refuses a tensor that requires a gradient, and drops a pending negation.
    array = array.detach().resolve_neg()
    return _core.Tensor(array) if array.is_cpu else _view_of_device(array)


def to_tensor(array: Array, what: str = "the array") -> _core.Tensor:
    """A view of its memory. `what` names it in errors."""
    try:
        if _is_a(array, "torch", "Tensor"):
            return _view_of_torch(array)
        if _is_a(array, "numpy", "ndarray") and array.dtype.name == "bfloat16":
            return _core.Tensor(array.view("int16"), "bfloat16")  # ml_dtypes has no DLPack.
        return _core.Tensor(array)
    except _core.InvalidArgument as error:
        raise _core.InvalidArgument(f"{what} cannot be used: {error}") from None


def checked_tensor(name: str, array: Array) -> _core.Tensor:
    if not isinstance(name, str):
        raise _core.InvalidArgument(f"a tensor's name must be a str, not {type(name).__name__}")
    return to_tensor(array, f'the tensor "{name}"')


def named_tensor(
    name: str, array: Array, shard: tuple[Sequence[int], Sequence[int]] | None = None
) -> _core.NamedTensor:
    """`shard` is the whole tensor's shape, and the offset of `array` in it."""
    return _core.NamedTensor(name, checked_tensor(name, array), shard)


def each_pair(named_tensors: NamedTensors) -> Iterator[tuple[str, Array]]:
    try:
        pairs = iter(named_tensors.items() if isinstance(named_tensors, Mapping) else named_tensors)
    except TypeError as error:
        raise _core.InvalidArgument(
            f"named_tensors is a {type(named_tensors).__name__}, not a dict or iterable of pairs"
        ) from error
    for pair in pairs:
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise _core.InvalidArgument(
                f"expected pairs of a name and a tensor, but got a {type(pair).__name__}"
            )
        yield pair[0], pair[1]


def each_tensor(named_tensors: NamedTensors) -> Iterator[_core.NamedTensor]:
    for name, array in each_pair(named_tensors):
        yield named_tensor(name, array)


def to_torch(tensor: _core.Tensor) -> Array:
    from torch.utils.dlpack import from_dlpack

    return from_dlpack(tensor.export())


def to_numpy(tensor: _core.Tensor) -> Array:
    import numpy

    if tensor.dtype == "bfloat16":
        import ml_dtypes

        return numpy.asarray(tensor.export("int16")).view(ml_dtypes.bfloat16)
    return numpy.asarray(tensor.export())


def to_default_kind(tensor: _core.Tensor) -> Array:
    """A torch tensor if the program uses torch, else a numpy array if it can, else a memoryview."""
    if "torch" in sys.modules:
        return to_torch(tensor)
    try:
        return to_numpy(tensor)
    except ImportError:
        return memoryview(tensor.export("int16" if tensor.dtype == "bfloat16" else None))


CONVERTERS = {"torch": to_torch, "numpy": to_numpy}


def library_of(value: object) -> str | None:
    """The key in CONVERTERS of the library that the value is from, if there is one."""
    if _is_a(value, "torch", "Tensor"):
        return "torch"
    return "numpy" if _is_a(value, "numpy", "ndarray") else None


def empty(shape: Sequence[int], dtype: Any) -> Array:
    """A torch tensor for a dtype of torch's, and otherwise a numpy array."""
    if _is_a(dtype, "torch", "dtype"):
        return sys.modules["torch"].empty(tuple(shape), dtype=dtype, device="cpu")
    import numpy

    return numpy.empty(shape, dtype)


def to_kind_of(given: Array, tensor: _core.Tensor) -> Array:
    """The tensor as an array of the library that `given` is from. A buffer gives a memoryview."""
    if library := library_of(given):
        return CONVERTERS[library](tensor)
    if hasattr(given, "__array_namespace__"):
        return given.__array_namespace__().from_dlpack(tensor.export())
    if isinstance(given, builtin_array.array):
        return builtin_array.array(given.typecode, bytes(tensor.export()))
    return memoryview(tensor.export()) if tensor.dtype != "bfloat16" else tensor.export()
