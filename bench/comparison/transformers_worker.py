"""transformers' `generate` as a peer."""

from pathlib import Path
from typing import Any

import torch
import transformers
from harness.workloads import TEMPERATURE, TOP_P, Job

from comparison.worker import WARM_UP, Prompts, serve, tokens_per_second

# batched_mm is no candidate: it copies an expert's weights for each token.
EXPERTS_IMPLEMENTATIONS = ["eager", "grouped_mm"]


class Transformers:
    def __init__(self, model: Path, threads: int, dtype: str) -> None:
        torch.set_num_threads(threads)
        self.version = f"{transformers.__version__} on torch {torch.__version__}"
        self.model: Any = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
        self.model.generation_config.eos_token_id = None
        self.setting = self.model.config._attn_implementation
        if hasattr(self.model.config, "n_routed_experts"):
            best = max(EXPERTS_IMPLEMENTATIONS, key=self.pilot)
            self.model.set_experts_implementation(best)
            self.setting += f", {best} experts"

    def pilot(self, implementation: str) -> float:
        self.model.set_experts_implementation(implementation)
        # The first run also pays for page faults and for oneDNN's kernels.
        return max(tokens_per_second(self, WARM_UP, self.model.config.vocab_size) for _ in range(2))

    def shared_cache(self, prompts: torch.Tensor, samples: int) -> Any:
        """num_return_sequences would compute a prompt again for each of its samples."""
        cache = self.model.base_model(prompts[:, :-1], use_cache=True).past_key_values
        cache.batch_repeat_interleave(samples)
        return cache

    @torch.inference_mode()
    def generate(self, prompts: Prompts, job: Job) -> int:
        distinct = torch.tensor(prompts)
        streams = distinct.repeat_interleave(job.samples, dim=0)
        output = self.model.generate(
            streams,
            attention_mask=torch.ones_like(streams),
            past_key_values=self.shared_cache(distinct, job.samples) if job.samples > 1 else None,
            do_sample=True,
            temperature=TEMPERATURE,
            top_p=TOP_P,
            top_k=0,
            max_new_tokens=job.new_tokens,
        )
        return int(output.numel() - streams.numel())


if __name__ == "__main__":
    serve(Transformers)
