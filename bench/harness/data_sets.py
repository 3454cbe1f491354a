"""Files of many cheap rows in each format that a job reads, and the memory that it then takes."""

import contextlib
import gzip
import json
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from harness.programs import process_kilobytes, running

MODEL = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 1,
    "num_hidden_layers": 1,
    "vocab_size": 64,
    "max_position_embeddings": 64,
}
ROW = '{"id": "row-%d", "prompt_token_ids": [5], "answer": "forty-two"}\n'
OPENAI_ROW = '{"custom_id": "row-%d", "url": "/v1/completions", "body": {"prompt": [5]}}\n'

# By name: the input's and the output's.
FORMATS = {
    "JSON Lines": ("in.jsonl", "out.jsonl"),
    "gzip": ("in.jsonl.gz", "out.jsonl"),
    "zstd": ("in.jsonl.zst", "out.jsonl"),
    "a JSON array": ("array.json", "out.jsonl"),
    "indented JSON": ("indented.json", "out.jsonl"),
    "CSV": ("in.csv", "out.jsonl"),
    "TSV": ("in.tsv", "out.jsonl"),
    "OpenAI's format": ("openai.jsonl", "out.jsonl"),
    "Parquet": ("in.parquet", "out.jsonl"),
    "Parquet output": ("in.jsonl", "out.parquet"),
}


def text_of(name: str, rows: int) -> str:
    def repeat(row: str) -> str:
        return "".join(row % index for index in range(rows))

    if name == "array.json":
        return f"[{repeat(ROW.rstrip() + ',')[:-1]}]"
    if name == "indented.json":
        return repeat(ROW.replace("{", "{\n  ").replace(", ", ",\n  ").replace("}", "\n}"))
    if name in ("in.csv", "in.tsv"):
        table = "id,prompt_token_ids,answer\n" + repeat("row-%d,[5],forty-two\n")
        return table if name == "in.csv" else table.replace(",", "\t")
    return repeat(OPENAI_ROW if name == "openai.jsonl" else ROW)


def write_input(path: Path, rows: int) -> None:
    if path.suffix == ".parquet":  # In one row group, which is the harder case.
        columns = {"id": [f"row-{index}" for index in range(rows)]}
        table = pa.table(columns | {"prompt_token_ids": [[5]] * rows})
        pq.write_table(table, path, row_group_size=rows)
        return
    content = text_of(path.name, rows).encode()
    if path.suffix == ".gz":
        content = gzip.compress(content, compresslevel=1)
    elif path.suffix == ".zst":
        content = pa.compress(content, "zstd", asbytes=True)
    path.write_bytes(content)


def peak_megabytes(program: Path, format_name: str, rows: int) -> float:
    """The job's, and that of the largest of the Python processes that it starts for Parquet."""
    package = str(program.resolve().parents[1] / "python")
    env = {"LOCKSTEP_PYTHON": sys.executable, "PYTHONPATH": package}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source, output = (folder / name for name in FORMATS[format_name])
        write_input(source, rows)
        (folder / "config.json").write_text(json.dumps(MODEL))
        command = [program, "generate", "-m", folder, "--load-format", "dummy", "--threads", 1]
        own = filters = 0
        with running([*command, "--max-tokens", 0, "-i", source, "-o", output], env) as job:
            while job.poll() is None:
                own = max(own, process_kilobytes(job.pid, "VmHWM"))
                with contextlib.suppress(OSError):
                    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
                    peaks = (process_kilobytes(child, "VmHWM") for child in children.split())
                    filters = max([filters, *peaks])
                time.sleep(0.02)
        return (own + filters) * 1024 / 1e6
