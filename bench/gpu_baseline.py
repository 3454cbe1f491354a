"""Runs the GPU baseline (bench/baseline) alone.

    python bench/gpu_baseline.py [SHAPE ...]          # Tokens per second.
    python bench/gpu_baseline.py --check [SHAPE ...]  # Against transformers; by default tiny.

With TRITON_INTERPRET=1, --check runs on a CPU in float32.
"""

import argparse
import statistics
from pathlib import Path

import torch
import triton
from baseline.checks import TINY_SHAPES, check_model, check_sampler
from baseline.model import ON_GPU, SHAPES, Model, Shape, set_up_torch
from baseline.timing import TimedJob, measure_ceilings
from harness.workloads import GPU_JOBS, TOP_P


def median_rate(job: TimedJob, repeats: int) -> float:
    return statistics.median(job.rate() for _ in range(repeats))


def report(folders: list[Path], repeats: int) -> None:
    bandwidth, flops = measure_ceilings()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, Triton {triton.__version__}")
    print(f"copy {bandwidth / 1e12:.2f} TB/s, product {flops / 1e12:.0f} TFLOP/s; tokens/s:")
    print(f"{'shape':<14}{'job':<13}{f'top-p {TOP_P}':>11}{'no top-p':>11}")
    for folder in folders:
        model = Model(Shape.read(folder))
        for name, job in GPU_JOBS.items():
            rates = [median_rate(TimedJob(model, name, job, p), repeats) for p in (TOP_P, 1)]
            print(f"{folder.name:<14}{name:<13}{rates[0]:11.0f}{rates[1]:11.0f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("shapes", nargs="*", type=Path, help="folders with a Qwen's config.json")
    parser.add_argument("--check", action="store_true", help="compare with transformers")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    if not ON_GPU and not args.check:
        parser.error("timing needs a CUDA device")

    set_up_torch()
    if not args.check:
        return report(args.shapes or SHAPES, args.repeats)
    check_sampler()
    shapes = {folder.name: Shape.read(folder) for folder in args.shapes} or TINY_SHAPES
    for name, shape in shapes.items():
        check_model(name, shape)


if __name__ == "__main__":
    main()
