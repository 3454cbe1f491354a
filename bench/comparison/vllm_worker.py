"""vLLM's CPU build as a peer."""

import itertools
from pathlib import Path

import torch
import vllm
from harness.workloads import TEMPERATURE, TOP_P, Workload

from comparison.worker import Prompts, random_tokens, serve


class Vllm:
    def __init__(self, model: Path, threads: int, dtype: str) -> None:
        self.llm = vllm.LLM(
            str(model),
            dtype=dtype,
            skip_tokenizer_init=True,
            max_model_len=-1,  # As much as the model and the cache allow.
            enable_prefix_caching=True,
            kv_cache_memory_bytes=2 << 30,
        )
        torch.set_num_threads(threads)
        self.version = f"{vllm.__version__} on torch {torch.__version__}"
        self.setting = "compiled, prefix caching"
        self.vocab_size = self.llm.llm_engine.model_config.get_vocab_size()
        self.ids = map(str, itertools.count())

    def submit(self, prompt: list[int], samples: int, new_tokens: int) -> str:
        params = vllm.SamplingParams(
            n=samples,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            max_tokens=new_tokens,
            ignore_eos=True,
            detokenize=False,
            output_kind=vllm.sampling_params.RequestOutputKind.FINAL_ONLY,
        )
        request = next(self.ids)
        self.llm.llm_engine.add_request(request, {"prompt_token_ids": prompt}, params)
        return request

    def generate(self, prompts: Prompts, job: Workload) -> int:
        """The requests are those that Lockstep gets, and a turn begins when the last has ended."""
        samples = job.samples if len(set(job.lengths)) == 1 else 1
        turns_left = {
            self.submit(prompts[stream // job.samples], samples, job.lengths[stream]): job.turns - 1
            for stream in range(0, job.streams, samples)
        }
        tokens = 0
        while turns_left:
            for result in self.llm.llm_engine.step():
                if not result.finished:
                    continue
                tokens += sum(len(sample.token_ids) for sample in result.outputs)
                if left := turns_left.pop(result.request_id):
                    prompt = [*result.prompt_token_ids, *result.outputs[0].token_ids]
                    prompt += random_tokens(job.prompt_tokens, self.vocab_size)
                    turns_left[self.submit(prompt, 1, job.new_tokens)] = left - 1
        return tokens


if __name__ == "__main__":
    serve(Vllm)
