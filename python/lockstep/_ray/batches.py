"""A batch of Ray Data, in either format, as plain values and as columns for the output."""

import math
from collections.abc import Mapping, Sequence
from typing import Any, Protocol

import numpy as np
import pyarrow as pa

from lockstep import _core
from lockstep._convert.parquet import LARGEST_EXACT_IN_DOUBLE, to_json


class Batch(Protocol):
    names: list[str]

    def __len__(self) -> int: ...

    def row(self, index: int, names: Sequence[str]) -> dict[str, Any]:
        """Raises ValueError for a value that cannot be told exactly."""

    def key_column(self, name: str) -> Any:
        """This and data_column() have the same type in all batches of a data set."""

    def data_column(self, names: Sequence[str]) -> Any: ...


class _ArrowBatch:
    def __init__(self, table: Any) -> None:
        self._table = table
        self.names: list[str] = table.column_names

    def __len__(self) -> int:
        return len(self._table)

    def row(self, index: int, names: Sequence[str]) -> dict[str, Any]:
        return {name: self._cell(index, name) for name in names}

    def _cell(self, index: int, name: str) -> Any:
        value = self._table[name][index].as_py(maps_as_pydicts="strict")
        return value.tolist() if isinstance(value, np.ndarray) else value  # One of Ray's tensors.

    def key_column(self, name: str) -> Any:
        return self._table[name]

    def data_column(self, names: Sequence[str]) -> Any:
        return self._table.select(names).to_struct_array()


def _plain(value: Any) -> Any:
    """Undoes what numpy does to a column if some row of the batch has a null in it: that null
    becomes NaN and each integer a float, at any depth."""
    if isinstance(value, np.datetime64 | np.timedelta64):
        return _plain(value.astype(f"{value.dtype.char}8[us]").item())
    if isinstance(value, np.ndarray):
        return value.tolist() if value.dtype.kind in "iub" else list(map(_plain, value))
    if isinstance(value, np.generic):
        return _plain(value.item())
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < LARGEST_EXACT_IN_DOUBLE
        return int(value) if is_whole else None if math.isnan(value) else value
    if isinstance(value, list):
        is_map = bool(value) and all(isinstance(item, tuple) for item in value)
        return _plain(dict(value)) if is_map else list(map(_plain, value))
    if isinstance(value, dict):
        return {key: _plain(member) for key, member in value.items()}
    return value


def _is_rounded(value: object) -> bool:
    return isinstance(value, float) and value.is_integer()


class _NumpyBatch:
    """Its arrays do not tell their columns' types: one of nulls alone might hold texts or lists."""

    def __init__(self, columns: Mapping[str, Any]) -> None:
        self._columns = columns
        self.names = list(columns)

    def __len__(self) -> int:
        return len(self._columns[self.names[0]]) if self.names else 0

    def row(self, index: int, names: Sequence[str]) -> dict[str, Any]:
        row = self._values(index, names)
        for name, value in row.items():
            if _is_rounded(value):
                raise ValueError(
                    f'{name}: numpy has rounded it to {value!r}; use batch_format="pyarrow"'
                )
        return row

    def _values(self, index: int, names: Sequence[str]) -> dict[str, Any]:
        return {name: _plain(self._columns[name][index]) for name in names}

    def key_column(self, name: str) -> Any:
        column = np.asarray(self._columns[name])
        keys = list(map(_plain, column))
        if column.dtype.kind in "iuf":
            kind = pa.uint64() if column.dtype == np.uint64 else pa.int64()
            return pa.array([key if isinstance(key, int) else None for key in keys], kind)
        texts = [key if key is None or isinstance(key, str) else to_json(key) for key in keys]
        return pa.array(texts, pa.string())

    def data_column(self, names: Sequence[str]) -> Any:
        texts = [to_json(self._values(index, names)) for index in range(len(self))]
        return pa.array(texts, pa.string())


def open_batch(batch: object) -> Batch:
    if isinstance(batch, pa.Table):
        return _ArrowBatch(batch)
    if isinstance(batch, Mapping):
        return _NumpyBatch(batch)
    raise _core.InvalidArgument(
        f'a batch cannot be a {type(batch).__name__}; batch_format must be "pyarrow" or "numpy"'
    )
