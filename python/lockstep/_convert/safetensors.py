"""Writes arrays as a safetensors stream, with one tensor's copy in memory at most."""

import json
import math
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from lockstep import _core
from lockstep._convert import arrays

# For each dtype, its name in the header and the bytes of one element.
_DTYPES = {
    "float64": ("F64", 8),
    "float32": ("F32", 4),
    "float16": ("F16", 2),
    "bfloat16": ("BF16", 2),
    "float8_e4m3fn": ("F8_E4M3", 1),
    "int64": ("I64", 8),
    "int32": ("I32", 4),
    "int8": ("I8", 1),
    "uint8": ("U8", 1),
}


class Stream:
    """All arrays are checked at once, and read only as their turn comes."""

    def __init__(self, pairs: Sequence[tuple[str, arrays.Array]]) -> None:
        entries: dict[str, Any] = {}
        end = 0
        for name, array in pairs:
            tensor = arrays.checked_tensor(name, array)
            if name in entries:
                raise _core.InvalidArgument(f"{name} is listed twice")
            dtype, element_bytes = _DTYPES[tensor.dtype]
            begin, end = end, end + element_bytes * math.prod(tensor.shape)
            entries[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": [begin, end]}
        header = json.dumps(entries).encode()
        self._header = struct.pack("<Q", len(header)) + header
        self._arrays = [array for name, array in pairs if math.prod(entries[name]["shape"])]
        self.size = len(self._header) + end

    def __iter__(self) -> Iterator[bytes | memoryview]:
        yield self._header
        yield from map(_bytes_of, self._arrays)


def _bytes_of(array: arrays.Array) -> bytes | memoryview:
    library = arrays.library_of(array)
    if library == "numpy":
        return memoryview(array.ravel().view("uint8"))
    if library == "torch":
        array = array.detach().cpu().contiguous().reshape(-1)
    elif not hasattr(array, "__dlpack__"):
        return memoryview(array).tobytes()
    tensor = arrays.to_tensor(array)
    bits = {"float16": "int16", "bfloat16": "int16", "float8_e4m3fn": "uint8"}.get(tensor.dtype)
    view = memoryview(tensor.export(bits))
    return view.cast("B") if view.c_contiguous else view.tobytes()
