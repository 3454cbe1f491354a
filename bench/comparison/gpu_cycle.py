"""Measures an update from a trainer's tensors on the GPU, and the memory that sleep frees there."""

from collections.abc import Iterator
from pathlib import Path

import torch
from baseline.model import ON_GPU, Model
from harness.gpu import seconds, used_bytes
from harness.rounds import medians

from comparison import gpu_targets
from comparison.gpu_targets import Figure
from lockstep import LLM, SamplingParams

GIB = 2**30


def measure_update(llm: LLM, model: Model, label: str, rounds: int) -> Figure:
    tensors = model.named_tensors()
    # One piece, since a copy of each tensor would be bound by its launches and flatter the update.
    source = model.norm.new_empty(sum(tensor.numel() for tensor in tensors.values()))
    target = torch.empty_like(source)
    times = medians(
        lambda: {
            "update": seconds(lambda: llm.update_weights(tensors)),
            "copy": seconds(lambda: target.copy_(source)),
        },
        rounds,
        warm_up=True,
    )
    update, copy = times["update"], times["copy"]
    detail = f"{update * 1e3:.1f} ms against {copy * 1e3:.1f}"
    name = f"{label} update, in copies' time"
    return Figure(name, update / copy, gpu_targets.UPDATE_IN_COPIES, detail, is_upper_bound=True)


def measure_sleep(llm: LLM, label: str, used_before: int) -> Figure:
    awake = used_bytes()
    llm.sleep(level=2)
    taken, freed = awake - used_before, awake - used_bytes()
    detail = f"{freed / GIB:.2f} GiB of {taken / GIB:.2f}"
    return Figure(
        f"{label} share freed by sleep", freed / taken, gpu_targets.FREED_BY_SLEEP, detail
    )


def measure_cycle(shape: Path, model: Model, platform: str, rounds: int) -> Iterator[Figure]:
    used_before = used_bytes() if ON_GPU else 0
    # The rest is for the two buffers of the copy.
    options = {"load_format": "dummy", "max_model_len": 1024, "gpu_memory_utilization": 0.4}
    with LLM(shape, platform=platform, **options) as llm:
        yield measure_update(llm, model, shape.name, rounds)
        prompts = [[first] * 128 for first in range(64)]
        llm.generate(prompts, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        if ON_GPU:
            yield measure_sleep(llm, shape.name, used_before)
