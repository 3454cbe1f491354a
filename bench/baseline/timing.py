"""Times the baseline, and the device's limits as torch reaches them."""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from harness.gpu import seconds
from harness.workloads import Job

from baseline.batch import Batch
from baseline.model import Model, random_matrix


class TimedJob:
    """A workload of `lockstep bench engine`, counted as that counts it."""

    def __init__(self, model: Model, name: str, job: Job, top_p: float) -> None:
        self.name = name
        self.batch = Batch(model, job, top_p)
        self.batch.prefill(
            torch.zeros(job.prompts, job.prompt_tokens, dtype=torch.long)
        )  # Warms up.

    def rate(self) -> float:
        """Tokens per second, from prompts on the host to tokens and log-probabilities there."""
        batch, job = self.batch, self.batch.job
        size = job.prompts, job.prompt_tokens
        prompts = torch.randint(batch.model.shape.vocab, size, device="cpu")
        prefill = seconds(lambda: batch.prefill(prompts.to(batch.cache.device)))
        decode = seconds(batch.decode) + seconds(batch.history.cpu)
        if self.name.startswith("decode"):
            return job.streams * (job.new_tokens - 1) / decode
        tokens = (
            prompts.numel() if self.name.startswith("prefill") else job.streams * job.new_tokens
        )
        return tokens / (prefill + decode)


def measure_ceilings() -> tuple[float, float]:
    """Bytes per second of a copy, both read and written, and FLOP/s of a large product."""
    source = random_matrix(1 << 15, 1 << 15)
    target, square = torch.empty_like(source), random_matrix(8192, 8192)

    def best(action: Callable[[], object]) -> float:
        return min(seconds(lambda: [action() for _ in range(8)]) for _ in range(3)) / 8

    bandwidth = 2 * source.nbytes / best(lambda: target.copy_(source))
    return bandwidth, 2 * 8192**3 / best(lambda: F.linear(square, square))
