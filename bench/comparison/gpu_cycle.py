"""Measures an update from a trainer's tensors on the GPU, and the memory that sleep frees there."""

import gc
from collections.abc import Iterator
from pathlib import Path
from statistics import median

import torch
from baseline.model import ON_GPU, Model
from baseline.timing import seconds

from comparison import gpu_targets
from comparison.gpu_targets import Figure
from lockstep import LLM, SamplingParams

GIB = 2**30


def free_bytes() -> int:
    """As the driver counts them, so that nothing that the engine took is overlooked."""
    gc.collect()  # Or the baseline's garbage could pass for memory that sleep has freed.
    torch.cuda.empty_cache()
    return int(torch.cuda.mem_get_info()[0])


def measure_update(llm: LLM, model: Model, label: str, rounds: int) -> Figure:
    tensors = model.named_tensors()
    # One piece, since a copy of each tensor would be bound by its launches and flatter the update.
    source = model.norm.new_empty(sum(tensor.numel() for tensor in tensors.values()))
    target = torch.empty_like(source)
    times = [
        (seconds(lambda: llm.update_weights(tensors)), seconds(lambda: target.copy_(source)))
        for _ in range(rounds + 1)
    ]
    update, copy = (median(side) for side in zip(*times[1:], strict=True))
    detail = f"{update * 1e3:.1f} ms against {copy * 1e3:.1f}"
    name = f"{label} update, in copies' time"
    return Figure(name, update / copy, gpu_targets.UPDATE_IN_COPIES, detail, is_upper_bound=True)


def measure_sleep(llm: LLM, label: str, free_before: int) -> Figure:
    awake = free_bytes()
    llm.sleep(level=2)
    taken, freed = free_before - awake, free_bytes() - awake
    detail = f"{freed / GIB:.2f} GiB of {taken / GIB:.2f}"
    return Figure(
        f"{label} share freed by sleep", freed / taken, gpu_targets.FREED_BY_SLEEP, detail
    )


def measure_cycle(shape: Path, model: Model, platform: str, rounds: int) -> Iterator[Figure]:
    free_before = free_bytes() if ON_GPU else 0
    # The rest is for the two buffers of the copy.
    options = {"load_format": "dummy", "max_model_len": 1024, "gpu_memory_utilization": 0.4}
    with LLM(shape, platform=platform, **options) as llm:
        yield measure_update(llm, model, shape.name, rounds)
        prompts = [[first] * 128 for first in range(64)]
        llm.generate(prompts, SamplingParams(max_tokens=4, ignore_eos=True), use_tqdm=False)
        if ON_GPU:
            yield measure_sleep(llm, shape.name, free_before)
