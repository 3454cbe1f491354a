"""vLLM's CPU build as a peer."""

from pathlib import Path

import torch
import vllm
from harness.workloads import TEMPERATURE, TOP_P, Job

from comparison.worker import Prompts, serve


class Vllm:
    def __init__(self, model: Path, threads: int, dtype: str) -> None:
        self.llm = vllm.LLM(
            str(model),
            dtype=dtype,
            skip_tokenizer_init=True,
            max_model_len=1024,
            enable_prefix_caching=True,
            kv_cache_memory_bytes=2 << 30,
        )
        torch.set_num_threads(threads)
        self.version = f"{vllm.__version__} on torch {torch.__version__}"
        self.setting = "compiled, prefix caching"

    def generate(self, prompts: Prompts, job: Job) -> int:
        params = vllm.SamplingParams(
            n=job.samples,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            max_tokens=job.new_tokens,
            ignore_eos=True,
            detokenize=False,
        )
        inputs = [{"prompt_token_ids": prompt} for prompt in prompts]
        results = self.llm.generate(inputs, params, use_tqdm=False)
        return sum(len(sample.token_ids) for result in results for sample in result.outputs)


if __name__ == "__main__":
    serve(Vllm)
