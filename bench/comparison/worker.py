"""The loop of a peer that runs in a Python of its own. It loads once, then times jobs on request.

Arguments: the model's folder, the number of threads and the dtype. A line of input is a workload,
as JSON.
"""

import json
import random
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Protocol

from harness.workloads import Workload

REPLY = "worker's reply: "  # Libraries print to standard output too.
WARM_UP = Workload(64, 2, 1, 2, 0, 1, [2] * 64, 128, False)

Prompts = list[list[int]]


class Engine(Protocol):
    version: str
    setting: str

    def generate(self, prompts: Prompts, job: Workload) -> int:
        """Takes the prompts of the first turn, and returns the number of new tokens."""


def random_tokens(count: int, vocab_size: int) -> list[int]:
    """New ones each time, so that a prefix cache finds nothing from an earlier run."""
    return random.choices(range(vocab_size), k=count)


def tokens_per_second(engine: Engine, job: Workload, vocab_size: int) -> float:
    system = random_tokens(job.system_tokens, vocab_size)
    prompts = [system + random_tokens(job.prompt_tokens, vocab_size) for _ in range(job.prompts)]
    start = time.perf_counter()
    tokens = engine.generate(prompts, job)
    seconds = time.perf_counter() - start
    if tokens != job.turns * sum(job.lengths):
        sys.exit(f"{job} gave {tokens} new tokens")
    return job.counted_tokens / seconds


def reply(message: object) -> None:
    print(REPLY + json.dumps(message), flush=True)


def serve(load: Callable[[Path, int, str], Engine]) -> None:
    model, threads, dtype = Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3]
    vocab_size = json.loads((model / "config.json").read_text())["vocab_size"]
    engine = load(model, threads, dtype)
    tokens_per_second(engine, WARM_UP, vocab_size)
    reply([engine.version, engine.setting])
    for line in sys.stdin:
        reply(tokens_per_second(engine, Workload(**json.loads(line)), vocab_size))
