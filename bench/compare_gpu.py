"""Compares the CUDA platform with the GPU baseline and the torch plugin, which take turns with it.

Each figure is printed beside its target, and the exit status is 1 unless all are met. The update
and sleep need the package: PYTHONPATH=build/python.
"""

import json
import sys
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median
from typing import Any

import torch
from baseline.model import ON_GPU, SHAPES, Model, Shape, set_up_torch
from baseline.timing import TimedJob, measure_ceilings
from comparison import gpu_targets
from comparison.gpu_targets import Figure
from harness.programs import BENCH, output_of
from harness.rounds import argument_parser
from harness.workloads import GPU_JOBS, Job

ONE_STREAM = "decode1"
TORCH_PLUGIN = "torch:cuda"
# Triton's interpreter would take hours over a real job.
REHEARSAL_JOB = Job(1, 4, 1, 2)


@dataclass(frozen=True)
class Comparison:
    program: Path
    platform: str
    rounds: int
    copy_bandwidth: float  # As torch reaches it.

    def bench(self, shape: Path, platform: str, workloads: list[str]) -> Any:
        if ON_GPU:
            torch.cuda.empty_cache()
        job = GPU_JOBS["prefill8192"]
        command = [self.program, "bench", "engine", "--json", "--repeats", 1, "-m", shape]
        command += ["--load-format", "dummy", "--platform", platform]
        command += ["--max-model-len", job.prompt_tokens + job.new_tokens]
        command += ["--kv-cache-tokens", 32768, "--workloads", ",".join(workloads)]
        return json.loads(
            output_of(command if ONE_STREAM in workloads else [*command, "--no-roofline"])
        )

    def against_baseline(self, shape: Path, model: Model) -> Iterator[Figure]:
        names = [*gpu_targets.OVER_BASELINE, ONE_STREAM]
        jobs = {
            name: TimedJob(model, name, GPU_JOBS[name] if ON_GPU else REHEARSAL_JOB, top_p=1)
            for name in names
        }
        turns = [
            (self.bench(shape, self.platform, names), {name: jobs[name].rate() for name in names})
            for _ in range(self.rounds)
        ]
        reports = [report for report, _ in turns]
        for name in names:
            ours = median_of(reports, name, "tokens_per_second")
            peer = median(rates[name] for _, rates in turns)
            detail = f"{ours:.0f} tokens/s against {peer:.0f}"
            if has_key(reports, name, "roofline_tokens_per_second"):
                detail += f"; roofline {median_of(reports, name, 'roofline_tokens_per_second'):.0f}"
            target = gpu_targets.OVER_BASELINE.get(name)
            yield Figure(f"{shape.name} {name} over the baseline", ours / peer, target, detail)
        yield self.bandwidth_share(shape, reports)

    def bandwidth_share(self, shape: Path, reports: list[Any]) -> Figure:
        """Of the higher of two measurements, so that a slow one of ours cannot flatter us."""
        name = f"{shape.name} one stream's share of bandwidth"
        target = gpu_targets.BANDWIDTH_SHARE.get(shape.name)
        if not has_key(reports, ONE_STREAM, "bandwidth_share"):
            return Figure(name, None, target, "the platform has no roofline of a device")
        own = median(report["roofline"]["bytes_per_second"] for report in reports)
        bandwidth = max(own, self.copy_bandwidth)
        share = median_of(reports, ONE_STREAM, "bandwidth_share") * own / bandwidth
        return Figure(name, share, target, f"of {bandwidth / 1e12:.2f} TB/s")

    def against_torch_plugin(self, shape: Path) -> Iterator[Figure]:
        name, target = f"{shape.name} rollout over the torch plugin", gpu_targets.OVER_TORCH_PLUGIN
        if not ON_GPU or TORCH_PLUGIN not in self.platforms():
            yield Figure(name, None, target, f"there is no platform {TORCH_PLUGIN}")
            return
        turns = [
            [self.bench(shape, platform, ["rollout"]) for platform in (self.platform, TORCH_PLUGIN)]
            for _ in range(self.rounds)
        ]
        sides = zip(*turns, strict=True)
        ours, peer = (median_of(list(side), "rollout", "tokens_per_second") for side in sides)
        yield Figure(name, ours / peer, target, f"{ours:.0f} tokens/s against {peer:.0f}")

    def platforms(self) -> list[str]:
        return list(json.loads(output_of([self.program, "info", "--json"]))["platforms"])

    def cycle(self, shape: Path, model: Model) -> Iterator[Figure]:
        from comparison.gpu_cycle import measure_cycle  # The rest needs no Python package of ours.

        torch.set_default_device(None)  # It takes time in every call that an update makes to torch.
        yield from measure_cycle(shape, model, self.platform, self.rounds)

    def of_shape(self, shape: Path, with_cycle: bool) -> Iterator[Figure]:
        model = Model(Shape.read(shape))
        yield from or_failure(shape.name, self.against_baseline(shape, model))
        if with_cycle:
            yield from or_failure(f"{shape.name} update and sleep", self.cycle(shape, model))

    def figures(self, shapes: list[Path]) -> Iterator[Figure]:
        """An update is timed on the last shape, and the torch plugin on the first."""
        for shape in shapes:
            yield from self.of_shape(shape, with_cycle=shape is shapes[-1])
        yield from or_failure("the torch plugin", self.against_torch_plugin(shapes[0]))


def has_key(reports: list[Any], workload: str, key: str) -> bool:
    return all(key in report["workloads"][workload] for report in reports)


def median_of(reports: list[Any], workload: str, key: str) -> float:
    return float(median(report["workloads"][workload][key] for report in reports))


def or_failure(name: str, figures: Iterator[Figure]) -> Iterator[Figure]:
    """A GPU's time is scarce, so what fails takes no other figure with it."""
    try:
        yield from figures
    except (Exception, SystemExit):
        traceback.print_exc()
        yield Figure(name, None, None, "it failed, as said above", has_failed=True)


def main() -> int:
    parser = argument_parser(__doc__)
    parser.add_argument("shapes", nargs="*", type=Path, help="folders with a Qwen's config.json")
    parser.add_argument("--program", type=Path, default=BENCH.parent / "build/bin/lockstep")
    parser.add_argument(
        "--rehearse",
        action="store_true",
        help="without a GPU and under TRITON_INTERPRET=1: run every step, and judge no figure",
    )
    args = parser.parse_args()
    if args.rehearse == ON_GPU:
        parser.error("--rehearse is for where torch sees no GPU" if ON_GPU else "torch sees no GPU")

    set_up_torch()
    print(torch.cuda.get_device_name() if ON_GPU else "A rehearsal, whose figures mean nothing")
    bandwidth = measure_ceilings()[0] if ON_GPU else 0
    comparison = Comparison(args.program, "cuda" if ON_GPU else "cpu", args.rounds, bandwidth)
    figures = []
    for figure in comparison.figures(args.shapes or SHAPES):
        print(figure if ON_GPU else replace(figure, target=None), flush=True)
        figures.append(figure)
    failed = sum(figure.has_failed for figure in figures)
    short = sum(figure.falls_short for figure in figures) if ON_GPU else 0
    print(f"{failed} measurements failed" + (f"; {short} targets are not met" if ON_GPU else ""))
    return 1 if failed or short else 0


if __name__ == "__main__":
    sys.exit(main())
