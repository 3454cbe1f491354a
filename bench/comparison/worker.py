"""The loop of a peer that runs in a Python of its own. It loads once, then times jobs on request.

Arguments: the model's folder, the number of threads and the dtype. A line of input names a job.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from harness.workloads import JOBS, Job

REPLY = "worker's reply: "  # Libraries print to standard output too.
WARM_UP = Job(64, 2, 1, 2)

Prompts = list[list[int]]


class Engine(Protocol):
    version: str
    setting: str

    def generate(self, prompts: Prompts, job: Job) -> int:
        """Returns the number of new tokens."""


def tokens_per_second(engine: Engine, job: Job, vocab_size: int) -> float:
    # New prompts each time, so that a prefix cache finds nothing.
    prompts = [random.choices(range(vocab_size), k=job.prompt_tokens) for _ in range(job.prompts)]
    start = time.perf_counter()
    tokens = engine.generate(prompts, job)
    seconds = time.perf_counter() - start
    if tokens != job.streams * job.new_tokens:
        sys.exit(f"{job} gave {tokens} new tokens")
    return tokens / seconds


def reply(message: object) -> None:
    print(REPLY + json.dumps(message), flush=True)


def serve(load: Callable[[Path, int, str], Engine]) -> None:
    model, threads, dtype = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    engine = load(model, threads, dtype)
    tokens_per_second(engine, WARM_UP, vocab_size)
    reply([engine.version, engine.setting])
    for line in sys.stdin:
        reply(tokens_per_second(engine, JOBS[line.strip()], vocab_size))
