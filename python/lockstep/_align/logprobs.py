"""Scores tokens a chunk at a time, so that a whole batch's logits never exist."""

from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from lockstep._align.batch import spread
from lockstep._align.custom_ops import score, truncated
from lockstep._align.interpreter import Interpreter
from lockstep._core import InvalidArgument


class TokenLogprobs(NamedTuple):
    """Both have the shape of input_ids, and hold 0 for a token that was not scored."""

    logprobs: Tensor
    entropy: Tensor | None


@dataclass(frozen=True)
class Scoring:
    """The arguments of token_logprobs, on their way through a model's wrappers."""

    mask: Tensor | None
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    sampling_mask: Tensor | None
    entropy: bool
    chunk_tokens: int

    def run(self, interpreter: Interpreter, hidden: Tensor) -> TokenLogprobs:
        batch = interpreter.batch
        scored = self._scored(spread(batch.positions > 0, batch.is_token), batch.is_token)
        rows = batch.row_numbers()[scored]
        allowed = None if self.sampling_mask is None else self.sampling_mask[scored]
        chunks = partial(self._score_chunks, interpreter, batch.tokens[rows], allowed)
        logprobs, *entropy = interpreter.in_head(chunks, hidden[rows - 1])
        return TokenLogprobs(
            spread(logprobs, scored), spread(entropy[0], scored) if entropy else None
        )

    def _scored(self, is_predicted: Tensor, is_token: Tensor) -> Tensor:
        for name, given in (("mask", self.mask), ("sampling_mask", self.sampling_mask)):
            dims = 2 if name == "mask" else 3
            if given is not None and (given.dim() != dims or given.shape[:2] != is_token.shape):
                raise InvalidArgument(
                    f"{name} has the shape {list(given.shape)}, not {list(is_token.shape)}"
                )
        return is_predicted if self.mask is None else is_predicted & (self.mask != 0)

    def _score_chunks(
        self, interpreter: Interpreter, tokens: Tensor, allowed: Tensor | None, hidden: Tensor
    ) -> list[Tensor]:
        score_chunk = partial(self._score_chunk, interpreter)
        if torch.is_grad_enabled() and len(tokens) > self.chunk_tokens:
            score_chunk = partial(checkpoint, score_chunk, use_reentrant=False)
        parts = (hidden, tokens) if allowed is None else (hidden, tokens, allowed)
        chunks = zip(*(torch.split(part, self.chunk_tokens) for part in parts), strict=True)
        results = [score_chunk(*chunk) for chunk in chunks]
        return [torch.cat(column) for column in zip(*results, strict=True)]

    def _score_chunk(
        self,
        interpreter: Interpreter,
        hidden: Tensor,
        tokens: Tensor,
        allowed: Tensor | None = None,
    ) -> list[Tensor]:
        logits = interpreter.logits(hidden)
        if allowed is not None:
            logits = _restricted(logits, allowed)
        distribution = self.temperature, self.top_k, self.top_p, self.min_p
        results = [score(interpreter.kernels.handle, logits, tokens, *distribution)]
        if self.entropy:
            results.append(_entropy(truncated(logits, *distribution)))
        return results


def _restricted(logits: Tensor, allowed: Tensor) -> Tensor:
    """`allowed` lists ids for each row, padded with -1. A row that lists none allows all."""
    width = logits.shape[1]
    if (allowed >= width).any():
        raise InvalidArgument(f"sampling_mask has an id outside the vocabulary of {width}")
    is_banned = (allowed >= 0).any(1, keepdim=True).repeat(1, width + 1)
    is_banned.scatter_(1, allowed.long().where(allowed >= 0, width), False)
    return logits.masked_fill(is_banned[:, :width], -torch.inf)


def _entropy(logits: Tensor) -> Tensor:
    logprobs = logits.log_softmax(-1)
    return -(logprobs.exp() * logprobs.where(logprobs > -torch.inf, 0)).sum(-1)
