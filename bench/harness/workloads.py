"""The work that `lockstep bench engine` times, for the peers to repeat."""

import json
from dataclasses import dataclass
from pathlib import Path

from harness.programs import output_of

TEMPERATURE = 0.8
TOP_P = 0.95


@dataclass(frozen=True)
class Job:
    prompts: int
    prompt_tokens: int
    samples: int
    new_tokens: int

    @property
    def streams(self) -> int:
        return self.prompts * self.samples


@dataclass(frozen=True)
class Workload(Job):
    """As the program defines it. Each turn adds `prompt_tokens`, and then a stream's length."""

    system_tokens: int
    turns: int
    lengths: list[int]  # Of each stream, prompt by prompt. The longest is `new_tokens`.
    counted_tokens: int  # What the rate counts.
    times_only_decoding: bool


def read_workloads(program: Path, scale: float = 1) -> dict[str, Workload]:
    listed = json.loads(output_of([program, "bench", "engine", "--list", "--scale", scale]))
    return {name: Workload(**fields) for name, fields in listed.items()}


# These are for the benchmarks that run without the program, and a test holds them to its list.
# A stream's first token comes from its prefill, so 128 decode steps make 129.
JOBS = {
    "prefill": Job(1, 512, 1, 1),
    "decode1": Job(1, 128, 1, 129),
    "decode8": Job(8, 128, 1, 129),
    "decode64": Job(64, 128, 1, 129),
    "rollout": Job(64, 128, 1, 128),
    "group": Job(8, 512, 8, 128),
}
GPU_JOBS = {
    "rollout": JOBS["rollout"],
    "group": JOBS["group"],
    "decode1": JOBS["decode1"],
    "decode64": JOBS["decode64"],
    "decode256": Job(256, 128, 1, 129),
    "prefill8192": Job(1, 8192, 1, 1),
}

# Measured in seconds from the start of the process to the first token; the jobs are in tokens/s.
START = "start"
START_PROMPT_TOKENS = 16

LONG_WORKLOADS = ["reasoning", "agent", "long"]
WORKLOADS = [*JOBS, *LONG_WORKLOADS, START]
