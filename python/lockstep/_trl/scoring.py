"""Has a trainer take its log-probabilities from an aligned model."""

from typing import Any

import torch
from torch import Tensor

from lockstep import alignment
from lockstep._align.modules import refuse

SCORE, LOSS = "_get_per_token_logps_and_entropies", "_compute_loss"


class Hooks:
    def __init__(self, trainer: Any) -> None:
        self.trainer = trainer
        self.scored = torch.empty(0)

    def score(self, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor | None, None]:
        logprobs, entropies = _score(self.trainer, *args, **kwargs)
        self.scored = logprobs.detach()
        return logprobs, entropies, None

    def compute_loss(self, model: Any, inputs: dict[str, Any]) -> Any:
        """TRL logs the gap only with use_vllm, and not always of the pass with the gradient."""
        trainer = self.trainer
        loss = getattr(type(trainer), LOSS)(trainer, model, inputs)
        if (sampled := inputs.get("sampling_per_token_logps")) is not None:
            is_sampled = inputs["completion_mask"] * inputs.get("tool_mask", 1) != 0
            gap = (self.scored - sampled).where(is_sampled & ~sampled.isnan(), 0).abs().max()
            metrics = trainer._metrics["train" if trainer.model.training else "eval"]
            metrics["sampling/max_logprob_gap"].append(trainer.accelerator.gather(gap).max().item())
        return loss


def _score(
    trainer: Any,
    model: Any,
    input_ids: Tensor,
    attention_mask: Tensor,
    logits_to_keep: int,
    batch_size: int | None = None,
    compute_entropy: bool = False,
    compute_aux_loss: bool = False,
    sampling_mask: Tensor | None = None,
    **images: Any,
) -> tuple[Tensor, Tensor | None]:
    """The last `logits_to_keep` columns are the completions."""
    if compute_aux_loss:
        refuse("a load-balancing loss; set router_aux_loss_coef=0")
    if given := [name for name, value in images.items() if value is not None]:
        refuse(given[0])
    first = input_ids.shape[1] - logits_to_keep
    mask = attention_mask.clone()
    mask[:, :first] = 0
    if sampling_mask is not None:
        sampling_mask = torch.nn.functional.pad(sampling_mask, (0, 0, first, 0), value=-1)
    size = batch_size or len(input_ids)
    parts = [
        alignment.token_logprobs(
            model,
            input_ids[rows],
            attention_mask[rows],
            mask=mask[rows],
            temperature=trainer.temperature,
            sampling_mask=None if sampling_mask is None else sampling_mask[rows],
            entropy=compute_entropy,
        )
        for rows in (slice(start, start + size) for start in range(0, len(input_ids), size))
    ]
    entropies = [part.entropy for part in parts if part.entropy is not None]
    logprobs = torch.cat([part.logprobs for part in parts])[:, first:]
    return logprobs, torch.cat(entropies)[:, first:] if entropies else None
