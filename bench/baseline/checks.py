"""Holds the baseline against transformers, so that it cannot be fast by being wrong."""

from typing import Any

import torch
from harness.workloads import TEMPERATURE, TOP_P, Job

from baseline.batch import Batch, sample
from baseline.model import DTYPE, EPSILON, ON_GPU, ROPE_THETA, Model, Shape

TINY_SHAPES = {
    "tiny-qwen2": Shape("qwen2", 192, 2, 6, 2, 32, 160, vocab=5000, tied=True),
    "tiny-qwen3": Shape("qwen3", 96, 2, 4, 2, 32, 160, vocab=5000, tied=False),
}


def in_transformers(model: Model) -> Any:
    """The same weights in float32."""
    import transformers

    s = model.shape
    config = transformers.AutoConfig.for_model(
        s.family, hidden_size=s.hidden, num_hidden_layers=s.layers, num_attention_heads=s.heads,
        num_key_value_heads=s.kv_heads, head_dim=s.head_dim, intermediate_size=s.mlp,
        vocab_size=s.vocab, rms_norm_eps=EPSILON, rope_theta=ROPE_THETA, tie_word_embeddings=False,
    )  # fmt: skip
    models: Any = transformers.AutoModelForCausalLM  # Its from_config() has no types.
    reference = models.from_config(config, dtype=torch.float32)
    reference.load_state_dict(model.named_tensors() | {"lm_head.weight": model.head})
    return reference.eval()


def check_model(name: str, s: Shape) -> None:
    """Runs a small group job as it is timed, and scores its tokens with transformers."""
    model, job = Model(s), Job(2, 62, 2, 70 if ON_GPU else 5)
    batch = Batch(model, job, TOP_P)
    prompts = torch.randint(s.vocab, (job.prompts, job.prompt_tokens))
    graph_logits = getattr(batch, "logits", None)  # Each replay writes these again.
    batch.prefill(prompts)
    batch.decode()
    tokens, logprobs = batch.history[:, 0].T.long(), batch.history[:, 1].T.view(torch.float)
    texts = torch.cat([prompts.repeat_interleave(job.samples, 0), tokens[:, :-1]], 1)
    expected = in_transformers(model)(texts).logits[:, -job.new_tokens :]
    last = batch.logits if graph_logits is None else graph_logits
    error = (last - expected[:, -1]).norm() / expected[:, -1].norm()
    gap = (logprobs - expected.log_softmax(2).gather(2, tokens[..., None])[..., 0]).abs().max()
    print(f"{name}: last logits off by {error:.1e} of their norm, log-probabilities by {gap:.1e}")
    if not (error < (3e-2 if ON_GPU else 1e-4) and gap < (0.15 if ON_GPU else 1e-3)):
        raise SystemExit(f"{name} differs from transformers")


def check_sampler() -> None:
    rows, logits = (32768 if ON_GPU else 200), torch.tensor([0.0, 2, -2, 1, 1.5], dtype=DTYPE)
    expected = (logits.float() / TEMPERATURE).softmax(0) * (logits >= 1)  # The nucleus.
    tokens, logprobs = torch.empty(rows, dtype=torch.int32), torch.empty(rows)
    sample(logits.repeat(rows, 1), TOP_P, torch.tensor([1]), tokens, logprobs)
    gap = (tokens.bincount(minlength=5) / rows - expected / expected.sum()).abs().max()
    print(f"sampler: the frequencies in {rows} draws are off by {gap:.1e}")
    if not gap < 2 * rows**-0.5:
        raise SystemExit("the sampler draws from another distribution")
