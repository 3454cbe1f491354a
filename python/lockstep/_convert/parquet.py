"""Turns Parquet into JSON Lines, and a job's results into Parquet, for `lockstep generate`.

That program runs this one as a filter, and shows the last line of its standard error if it fails.
"""

import base64
import json
import sys
import uuid
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, time, timedelta
from decimal import Decimal
from typing import Any, BinaryIO

try:
    import pyarrow as pa
    import pyarrow.parquet as pq
except ImportError as missing:
    sys.exit(f"Parquet needs pyarrow ({missing}); run `pip install 'pyarrow>=27,<28'`")

ROWS_PER_READ = 64  # Rows with images are large.
READ_BUFFER_BYTES = 1 << 20
JSON_BYTES_PER_GROUP = 8 << 20
MAX_FIELDS = 256  # An object with more keys is likelier a mapping than a record.
LARGEST_EXACT_IN_DOUBLE = 1 << 53


@dataclass(frozen=True)
class Numeral:
    """A number that neither a double nor 64 bits can hold."""

    text: str


def _plain(value: object) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, date | time):
        return value.isoformat()
    if isinstance(value, timedelta | uuid.UUID):
        return str(value)
    raise TypeError(f"JSON cannot hold {value!r:.80}")


_encode = json.JSONEncoder(ensure_ascii=False, separators=(",", ":"), default=_plain).encode


def to_json(value: object) -> str:
    """The json module cannot write a decimal but by rounding it."""
    if isinstance(value, Numeral):
        return value.text
    if isinstance(value, Decimal):
        return f"{value:f}"
    try:
        return _encode(value)
    except TypeError:
        if isinstance(value, list):
            return f"[{','.join(map(to_json, value))}]"
        if not isinstance(value, dict):
            raise
        return f"{{{','.join(f'{_encode(str(k))}:{to_json(v)}' for k, v in value.items())}}}"


def read(sink: BinaryIO) -> None:
    source = pq.ParquetFile(
        pa.OSFile("/dev/stdin"),
        buffer_size=READ_BUFFER_BYTES,
        pre_buffer=False,
        page_checksum_verification=True,
    )
    names = source.schema_arrow.names
    if len(set(names)) < len(names):
        raise ValueError(f"two of the columns {names} have one name")
    for batch in source.iter_batches(ROWS_PER_READ, use_threads=False):
        rows = batch.to_pylist(maps_as_pydicts="strict")
        sink.write("".join(f"{to_json(row)}\n" for row in rows).encode())


class Shape:
    """The one type that holds a column's values exactly. Without one, they are JSON text."""

    def __init__(self) -> None:
        self.kinds: set[type] = set()
        self.has_large_integer = False
        self.parts: dict[str, Shape] = {}  # A list has one.

    def add(self, value: object) -> None:
        if value is None:
            return
        self.kinds.add(type(value))
        if isinstance(value, int):
            self.has_large_integer |= abs(value) > LARGEST_EXACT_IN_DOUBLE
        elif isinstance(value, list):
            for item in value:
                self._part("").add(item)
        elif isinstance(value, dict) and len(self.parts) <= MAX_FIELDS:
            for key, member in value.items():
                self._part(key).add(member)

    def _part(self, key: str) -> "Shape":
        return self.parts.get(key) or self.parts.setdefault(key, Shape())

    def _is_record(self) -> bool:
        return self.kinds == {dict} and 0 < len(self.parts) <= MAX_FIELDS

    def _scalar_type(self) -> Any:
        if self.kinds == {int, float} and not self.has_large_integer:
            return pa.float64()
        if len(self.kinds) != 1:
            return None
        types = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
        return types.get(next(iter(self.kinds)))

    def arrow_type(self) -> Any:
        if self.kinds == {list}:
            return pa.list_(self._part("").arrow_type())
        if self._is_record():
            return pa.struct({key: part.arrow_type() for key, part in self.parts.items()})
        return self._scalar_type() or pa.string()

    def fit(self, value: Any) -> object:
        if value is None:
            return None
        if self.kinds == {list}:
            return [self._part("").fit(item) for item in value]
        if self._is_record():
            return {key: self.parts[key].fit(member) for key, member in value.items()}
        return to_json(value) if self._scalar_type() is None else value


def _parse_integer(text: str) -> object:
    is_short = len(text) <= len(str(-(1 << 63))) and -(1 << 63) <= int(text) < 1 << 63
    return int(text) if is_short else Numeral(text)


def _parse_real(text: str) -> object:
    return float(text) if Decimal(repr(float(text))) == Decimal(text) else Numeral(text)


_decode_labels = json.JSONDecoder(parse_int=_parse_integer, parse_float=_parse_real).decode


def split_row(line: bytes) -> tuple[dict[str, Any], bytes]:
    """The row's index, id and extra, which come first, and the JSON of the rest."""
    end = line.rindex(b',"error":"' if line.endswith(b'"}\n') else b',"prompt_token_ids":[')
    return _decode_labels(line[:end].decode() + "}"), b"{" + line[end + 1 :]


def result_types() -> dict[str, Any]:
    tokens, logprobs = pa.list_(pa.int32()), pa.list_(pa.float32())
    top = pa.list_(pa.list_(pa.struct({"token_id": pa.int32(), "logprob": pa.float32()})))
    sample = {"index": pa.int32(), "text": pa.string(), "token_ids": tokens}
    sample |= {"token_logprobs": logprobs, "top_logprobs": top, "finish_reason": pa.string()}
    sample |= {"stop_reason": pa.string(), "stop_token_id": pa.int32(), "seed": pa.int64()}
    sample |= {"drawn_logprobs": logprobs}
    function = pa.struct(dict.fromkeys(["name", "arguments"], pa.string()))
    call = pa.struct({"id": pa.string(), "type": pa.string(), "function": function})
    message = dict.fromkeys(["role", "content", "reasoning", "reasoning_content"], pa.string())
    sample["message"] = pa.struct(message | {"tool_calls": pa.list_(call)})
    return {
        "prompt_token_ids": tokens,
        "prompt_logprobs": logprobs,
        "prompt_top_logprobs": top,
        "outputs": pa.list_(pa.struct(sample)),
        "error": pa.string(),
    }


def _pairs_as_records(holder: dict[str, Any], key: str) -> None:
    if key in holder:
        holder[key] = [best and list(map(tuple, best)) for best in holder[key]]


def to_results(text: bytes) -> dict[str, Any]:
    """A row's JSON, with values that suit result_types()."""
    results: dict[str, Any] = json.loads(text)
    _pairs_as_records(results, "prompt_top_logprobs")
    for sample in results.get("outputs", []):
        _pairs_as_records(sample, "top_logprobs")
        if isinstance(sample["stop_reason"], int):
            sample["stop_token_id"] = sample.pop("stop_reason")
    return results


def to_record(line: bytes, shapes: dict[str, Shape]) -> dict[str, Any]:
    labels, rest = split_row(line)
    return {key: shapes[key].fit(value) for key, value in labels.items()} | to_results(rest)


def groups_of(source: BinaryIO) -> Iterator[list[bytes]]:
    source.seek(0)
    while lines := source.readlines(JSON_BYTES_PER_GROUP):
        yield lines


def write(source: BinaryIO, sink: BinaryIO) -> None:
    """It reads the rows twice, since a type must suit the last of them too."""
    shapes = {"index": Shape(), "id": Shape(), "extra": Shape()}
    shapes["index"].add(0)
    for line in source:
        for key, value in split_row(line)[0].items():
            shapes[key].add(value)
    schema = pa.schema({key: shape.arrow_type() for key, shape in shapes.items()} | result_types())
    with pq.ParquetWriter(sink, schema, compression="zstd", write_page_checksum=True) as writer:
        for lines in groups_of(source):
            records = [to_record(line, shapes) for line in lines]
            writer.write_table(pa.Table.from_pylist(records, schema))


def main(action: str) -> None:
    """The action "check" only shows that pyarrow can be imported."""
    try:
        if action == "read":
            read(sys.stdout.buffer)
        elif action == "write":
            write(sys.stdin.buffer, sys.stdout.buffer)
        sys.stdout.buffer.flush()
    except (pa.ArrowException, OSError, TypeError, ValueError, KeyError) as error:
        sys.exit(" ".join(str(error).split()))


if __name__ == "__main__":
    main(sys.argv[1])
