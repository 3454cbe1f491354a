"""Measures what scheduling takes of the time while many requests wait, and how the time grows.

One call of LLM.generate submits all the requests at once. They are as short as can be, so that the
model's steps hide as little as possible. The driver is the rest of the process: Python, the checks
of the requests, the queue and the delivery of outputs. It works beside the steps.
"""

import random
from pathlib import Path

from harness.batch_job import SMALLEST_VOCABULARY
from harness.programs import BENCH
from harness.report import report
from harness.rounds import Figures, argument_parser, medians, positive, seconds
from harness.workloads import TEMPERATURE

from lockstep import LLM, SamplingParams

PROMPT_TOKENS = 2
NEW_TOKENS = 3


def seconds_by_thread() -> dict[str, float]:
    tasks = Path("/proc/self/task").iterdir()
    return {task.name: int((task / "schedstat").read_text().split()[0]) / 1e9 for task in tasks}


def run(llm: LLM, requests: int) -> tuple[float, float, float]:
    """Returns the seconds of the whole job, of the leader's scheduling and of the driver."""
    tokens = range(SMALLEST_VOCABULARY)
    prompts = [random.choices(tokens, k=PROMPT_TOKENS) for _ in range(requests)]
    params = SamplingParams(temperature=TEMPERATURE, max_tokens=NEW_TOKENS, ignore_eos=True)
    scheduled, before = llm.stats()["scheduling_seconds"], seconds_by_thread()
    whole = seconds(lambda: llm.generate(prompts, params, use_tqdm=False))
    busy = sorted(now - before.get(name, 0) for name, now in seconds_by_thread().items())
    driver = sum(busy[: -llm.plan()["threads"]])  # The busiest threads are the model's.
    return whole, llm.stats()["scheduling_seconds"] - scheduled, driver


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--shape", type=Path, default=BENCH / "shapes/smollm2-135m")
    parser.add_argument("--requests", type=positive, default=10_000)
    args = parser.parse_args()
    few = max(args.requests // 10, 1)

    def one_round(llm: LLM) -> Figures:
        short, _, _ = run(llm, few)
        whole, scheduling, driver = run(llm, args.requests)
        return {
            f"% of the time of {args.requests:,} requests in scheduling": 100 * scheduling / whole,
            "The driver's CPU time, in % of that time": 100 * driver / whole,
            f"That time over the time of {few:,} requests": whole / short,
        }

    with LLM(args.shape, load_format="dummy") as llm:
        run(llm, few)  # The first steps touch new memory.
        report(medians(lambda: one_round(llm), args.rounds))


if __name__ == "__main__":
    main()
