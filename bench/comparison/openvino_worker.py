"""OpenVINO GenAI's continuous batching as a peer."""

from pathlib import Path

import numpy as np
import openvino
import openvino_genai as genai
from harness.workloads import TEMPERATURE, TOP_P, Job

from comparison.worker import Prompts, serve


def precisions(dtype: str) -> tuple[str, str]:
    """Of the arithmetic and of the cache. The weights are BF16 in any case."""
    has_bf16 = "BF16" in openvino.Core().get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    # Without the CPU's help it cannot compute in BF16, nor read a BF16 cache.
    return ("bf16", "bf16") if dtype == "bfloat16" and has_bf16 else ("f32", "f16")


class OpenVino:
    def __init__(self, model: Path, threads: int, dtype: str) -> None:
        self.version = genai.__version__.split("-")[0]
        arithmetic, cache = precisions(dtype)
        self.setting = f"prefix caching, {arithmetic} arithmetic, {cache} cache"
        scheduler = genai.SchedulerConfig()
        scheduler.enable_prefix_caching = True
        scheduler.max_num_batched_tokens = 512
        scheduler.cache_size = 2  # In GB: no job is preempted, or waits for the cache to grow.
        properties = {
            "INFERENCE_NUM_THREADS": threads,
            "ENABLE_HYPER_THREADING": True,  # Or it may leave some of its CPUs unused.
            "INFERENCE_PRECISION_HINT": arithmetic,
            "KV_CACHE_PRECISION": cache,  # The default is 8 bits.
        }
        self.pipeline = genai.ContinuousBatchingPipeline(model, scheduler, "CPU", properties)

    def generate(self, prompts: Prompts, job: Job) -> int:
        config = genai.GenerationConfig(
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            num_return_sequences=job.samples,
            max_new_tokens=job.new_tokens,
            ignore_eos=True,
            eos_token_id=0,  # It needs one even so, and the model has no tokenizer.
        )
        inputs = [openvino.Tensor(np.array([prompt], np.int64)) for prompt in prompts]
        results = self.pipeline.generate(inputs, [config] * len(inputs))
        return sum(len(sample) for result in results for sample in result.m_generation_ids)


if __name__ == "__main__":
    serve(OpenVino)
