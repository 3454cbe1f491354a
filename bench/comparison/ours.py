"""Lockstep as a contender."""

import json
import sys
import tempfile
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness.models import checkpoint
from harness.programs import busy_neighbour, output_of, seconds_until
from harness.workloads import START, START_PROMPT_TOKENS

from comparison.contender import Match, Measurement

LOCKSTEP = "Lockstep"


@dataclass(frozen=True)
class Layout:
    name: str = LOCKSTEP
    tp: int = 1
    dp: int = 1
    has_neighbour: bool = False


ONE_PROCESS = Layout()
LAYOUTS = {
    "tp2": Layout("TP=2", tp=2),
    "dp2": Layout("DP=2", dp=2),
    "neighbour": Layout("Beside a busy process", has_neighbour=True),
}


def memory_ratio(report: Any) -> float:
    needed = report["weight_bytes"] + report["peak_kv_bytes"] + 100e6
    return float(report["peak_resident_bytes"] / needed)


class Lockstep:
    def __init__(self, match: Match, program: Path, layout: Layout = ONE_PROCESS) -> None:
        self.name = layout.name
        self.match = match
        self.program = program
        self.layout = layout
        self.version = output_of([program, "--version"]).split()[-1]

    def takes(self, workload: str) -> bool:
        return self.layout == ONE_PROCESS or (self.match.variant, workload) == ("bf16", "rollout")

    def prepare(self, workloads: list[str]) -> None:
        if START in workloads:
            checkpoint(self.match.shape)

    def measure(self, workload: str) -> Measurement:
        with busy_neighbour() if self.layout.has_neighbour else nullcontext():
            return self.time_start() if workload == START else self.time_job(workload)

    def engine_flags(self) -> list[Any]:
        tp, dp = self.layout.tp, self.layout.dp
        flags = ["--tp", tp, "--dp", dp, "--threads", self.match.threads // (tp * dp)]
        return [*flags, "--quantization", "int8"] if self.match.variant == "int8" else flags

    def time_job(self, workload: str) -> Measurement:
        """The second of two runs, since the peers too have touched their caches' memory before."""
        command = [self.program, "bench", "engine", "--json", "--workloads", workload]
        command += ["--repeats", "2"]
        if self.match.scale < 1:  # compare_builds.py may run a build that lacks the flag.
            command += ["--scale", self.match.scale]
        command += ["-m", self.match.shape, "--load-format", "dummy"]
        env = {"LOCKSTEP_CPU_ISA": "avx2"} if self.match.variant == "avx2" else None
        report = json.loads(output_of([*command, *self.engine_flags()], env))
        result = report["workloads"][workload]
        if len(result["runs"]) < 2:
            sys.exit(f"{workload} has no rate, since its streams never all ran at once")
        rate, limit = result["runs"][-1], result.get("roofline_tokens_per_second")
        share = rate / limit if limit else None
        return Measurement(rate, self.version, report["kernel_set"], memory_ratio(report), share)

    def time_start(self) -> Measurement:
        """The weights come from a file, as the peer's do."""
        with tempfile.NamedTemporaryFile("w", suffix=".jsonl") as rows:
            row = {"prompt_token_ids": list(range(START_PROMPT_TOKENS)), "max_tokens": 1}
            print(json.dumps(row), file=rows, flush=True)
            command = [
                self.program,
                "generate",
                "-m",
                checkpoint(self.match.shape),
                "-i",
                rows.name,
            ]
            seconds = seconds_until('"outputs"', [*command, *self.engine_flags()])
        return Measurement(seconds, self.version)
