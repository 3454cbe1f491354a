"""The speeds that Lockstep aims at, over its peers', on a CPU with AVX512-BF16 and VNNI."""

from comparison.results import Result
from comparison.workloads import JOBS


def for_each_job(*ratios: float) -> dict[str, float]:
    return dict(zip(JOBS, ratios, strict=True))


INT8 = for_each_job(4, 1.2, 3, 4, 4, 4)
TARGETS: dict[tuple[str, str, str], dict[str, float]] = {
    ("smollm2-135m", "bf16", "llama.cpp"): for_each_job(2.1, 1.1, 2.2, 2.8, 2.7, 4),
    ("qwen2.5-0.5b", "bf16", "llama.cpp"): for_each_job(2, 1, 1.8, 2, 2, 2.5),
    ("smollm2-135m", "int8", "llama.cpp"): INT8,
    ("qwen2.5-0.5b", "int8", "llama.cpp"): INT8,
    ("deepseek-v2-lite-3", "bf16", "llama.cpp"): {"rollout": 1.5},
    ("deepseek-v2-lite-3", "bf16", "transformers"): {"rollout": 4},
}


def target(result: Result) -> float:
    """Where no ratio is set, the aim is to be ahead."""
    peer = result.baseline.name.split()[0]  # Its precision may follow.
    return TARGETS.get((result.shape, result.variant, peer), {}).get(result.workload, 1)


def verdict(result: Result) -> str:
    aim = target(result)
    return f"{aim:g}x" if result.ratio >= aim else f"{aim:g}x, missed"
