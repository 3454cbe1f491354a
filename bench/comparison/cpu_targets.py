"""The ratios that the CPU platform has to reach."""

from harness.workloads import START

from comparison.llama_cpp import LlamaCpp
from comparison.ours import LAYOUTS, LOCKSTEP
from comparison.python_peers import Vllm
from comparison.results import Result

# Lockstep's rate over a peer's, with AVX512-BF16 and with AVX2 alone.
ROLLOUT_OVER_PEER = {"smollm2-135m": (3.5, 2.2), "qwen2.5-0.5b": (2.8, 1.8)}
OVER_PEER = {"reasoning": (4.0, 3.0), "agent": (4.0, 3.0), "long": (2.5, 1.5)}
TP2_OVER_TWO_THREADS = 0.9
START_OVER_LLAMA_CPP = 1.5  # At most.


def target_over_peer(result: Result) -> float | None:
    is_rollout = result.workload == "rollout"
    targets = ROLLOUT_OVER_PEER[result.shape] if is_rollout else OVER_PEER.get(result.workload)
    if targets is None:
        return None
    if result.variant == "avx2" or "(AVX2)" in result.machine:
        return targets[1]
    return targets[0] if "AVX512_BF16" in result.machine else None


def target(result: Result) -> float | None:
    """There are targets only for the two usual shapes, in BF16 and at full size."""
    if result.shape not in ROLLOUT_OVER_PEER or result.variant == "int8" or result.scale != 1:
        return None
    if result.workload == START:
        return START_OVER_LLAMA_CPP
    if result.baseline.name == LOCKSTEP:
        return TP2_OVER_TWO_THREADS if result.ours.name == LAYOUTS["tp2"].name else None
    return target_over_peer(result) if result.baseline.name in (LlamaCpp.name, Vllm.title) else None


def verdict(result: Result) -> str:
    wanted = target(result)
    if wanted is None:
        return ""
    is_met = result.ratio <= wanted if result.workload == START else result.ratio >= wanted
    return f"{wanted:g}x, {'met' if is_met else 'missed'}"
