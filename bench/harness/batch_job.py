"""Runs `lockstep generate` on some rows, and reads what it reports about itself."""

import json
import random
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.programs import output_of
from harness.workloads import TEMPERATURE, TOP_P, Job

Row = dict[str, Any]
SMALLEST_VOCABULARY = 49152


@dataclass(frozen=True)
class Report:
    stats: dict[str, Any]
    decode_ops: list[dict[str, Any]]  # From the trace, in order.
    output: str

    @property
    def rows(self) -> list[Row]:
        return [json.loads(line) for line in self.output.split("\n")[:-1]]

    @property
    def decode_microseconds(self) -> float:
        first, last = self.decode_ops[0], self.decode_ops[-1]
        return float(last["ts"] + last["dur"] - first["ts"])

    def share_of_decoding(self, op: str | None = None) -> float:
        """Of one op, or of all."""
        durations = [event["dur"] for event in self.decode_ops if op in (None, event["name"])]
        return float(sum(durations)) / self.decode_microseconds


def rows_of(job: Job, **fields: Any) -> list[Row]:
    """The prompts are random, so that the prefix cache finds nothing."""
    sampling = {"temperature": TEMPERATURE, "top_p": TOP_P, "ignore_eos": True}
    sampling |= {"n": job.samples, "max_tokens": job.new_tokens, **fields}
    tokens = range(SMALLEST_VOCABULARY)
    return [
        {"prompt_token_ids": random.choices(tokens, k=job.prompt_tokens), **sampling}
        for _ in range(job.prompts)
    ]


def run_job(program: Path, rows: list[Row], flags: list[Any], traces: bool = False) -> Report:
    with tempfile.TemporaryDirectory() as folder:
        source, stats, trace = (Path(folder) / name for name in ("rows.jsonl", "stats", "trace"))
        source.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        command = [program, "generate", "-i", source, "--stats", stats, *flags]
        command += ["--speculative-method", "none"]  # Its gain would differ between the jobs.
        output = output_of([*command, "--trace", trace] if traces else command)
        events = json.loads(trace.read_text())["traceEvents"] if traces else []
        decode_ops = [event for event in events if event.get("cat") == "decode"]
        return Report(json.loads(stats.read_text()), decode_ops, output)
