"""Says which kernels the CUDA platform's time goes to, for some shapes and jobs.

In a graph a kernel starts before the last one has ended, so each is charged from that one's end to
its own. It needs the package: PYTHONPATH=build/python.
"""

import argparse
import random
import re
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from baseline.model import SHAPES
from harness.rounds import seconds
from harness.workloads import GPU_JOBS, TEMPERATURE, TOP_P, Job
from torch.profiler import DeviceType, ProfilerActivity, profile

from lockstep import LLM, SamplingParams

IDLE = "(idle)"
LEAST_SHARE = 0.004


def run_job(llm: LLM, job: Job) -> None:
    prompts = [random.choices(range(1000), k=job.prompt_tokens) for _ in range(job.prompts)]
    params = SamplingParams(
        n=job.samples,
        temperature=TEMPERATURE,
        top_p=TOP_P,
        max_tokens=job.new_tokens,
        ignore_eos=True,
    )
    llm.generate(prompts, params, use_tqdm=False)


def short_name(kernel: str) -> str:
    ours = re.search(r"\w+Kernel(<[^>]*>)?", kernel)
    return ours[0] if ours else kernel[:70]


def microseconds_by_kernel(action: Callable[[], None]) -> dict[str, list[float]]:
    with profile(activities=[ProfilerActivity.CUDA]) as profiler:
        action()
    events = profiler.profiler.kineto_results.events()
    spans = sorted(
        (event.end_ns(), event.start_ns(), event.name())
        for event in events
        if event.device_type() == DeviceType.CUDA
    )
    times = defaultdict(list)
    now = spans[0][1]
    for end, start, name in spans:
        if start > now:
            times[IDLE].append((start - now) / 1e3)
        times[short_name(name)].append((end - max(start, now)) / 1e3)
        now = end
    return times


def report(llm: LLM, title: str, job: Job) -> None:
    run_job(llm, job)
    plain = seconds(lambda: run_job(llm, job))
    times = microseconds_by_kernel(lambda: run_job(llm, job))
    total = sum(map(sum, times.values()))
    print(f"{title}: {plain * 1e3:.1f} ms, and {total / 1e3:.1f} ms under the profiler")
    for name, each in sorted(times.items(), key=lambda item: -sum(item[1])):
        if (share := sum(each) / total) >= LEAST_SHARE:
            print(f"  {share:6.1%} {len(each):7} x {sum(each) / len(each):8.1f} us  {name}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, help="folders with a config.json")
    parser.add_argument("--jobs", nargs="+", choices=GPU_JOBS, default=list(GPU_JOBS))
    args = parser.parse_args()
    longest = max(job.prompt_tokens + job.new_tokens for job in GPU_JOBS.values())
    options = {"load_format": "dummy", "max_model_len": longest, "kv_cache_tokens": 1 << 17}
    for shape in args.shapes or SHAPES:
        with LLM(shape, platform="cuda", **options) as llm:
            for name in args.jobs:
                report(llm, f"{shape.name} {name}", GPU_JOBS[name])


if __name__ == "__main__":
    main()
