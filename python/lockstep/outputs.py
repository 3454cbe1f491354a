"""What LLM.generate() returns."""

import functools
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

from lockstep import _core
from lockstep.sampling_params import SamplingParams

__all__ = ["CompletionOutput", "Logprob", "RequestOutput"]

TokenText = Callable[[int], str | None]


@dataclass(slots=True)
class Logprob:
    logprob: float
    rank: int
    """1 + the number of likelier tokens."""
    decoded_token: str | None


@dataclass(slots=True)
class CompletionOutput:
    """One sample."""

    index: int
    text: str
    token_ids: list[int]
    logprobs: list[dict[int, Logprob]] | None
    """For each token: that token, and then the likeliest ones."""
    cumulative_logprob: float | None
    finish_reason: str | None
    """One of "stop", "length", "abort" and "tool_calls". In a stream it is None until the end."""
    stop_reason: int | str | None
    """The stop id or stop string, if it was one of those."""
    seed: int | None
    """With it, an n=1 request gives this sample again. None if greedy."""
    weight_version: int
    """The version of the weights that drew the last token."""
    token_weight_versions: list[int]
    """They differ only after an update with running="keep"."""
    adapter_version: int
    """The version of the request's adapter at the last token, or 0 without an adapter."""
    token_adapter_versions: list[int]
    routed_experts: Any = None
    """With return_routed_experts, a numpy array [all tokens but the last, layers, top_k]."""
    sampling_mask: list[list[int]] | None = None
    """With return_sampling_mask, the ids that each token could have been."""
    drawn_logprobs: list[float] | None = None
    """With return_drawn_logprobs, each token's in the distribution that it was drawn from."""
    parsed: dict[str, Any] | None = None
    """For a chat in which the model may call tools or reason: `message`, without its role."""

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's message as OpenAI's API gives it, ready to be added to the chat."""
        return {"role": "assistant", **(self.parsed or {"content": self.text})}

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass(slots=True)
class RequestOutput:
    request_id: str
    prompt: str | None
    """None if it was given as ids."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    """The first token has none."""
    num_cached_tokens: int
    outputs: list[CompletionOutput]
    finished: bool = True
    error: str | None = None
    """With return_errors=True, why this request has no outputs."""


def add_up(logprobs: Iterable[float], start: float = 0.0) -> float:
    """Unlike sum(), it gives the same bits however a stream is cut into pieces."""
    return functools.reduce(operator.add, logprobs, start)


def _position(token: int, found: _core.PositionLogprobs, text_of: TokenText) -> dict[int, Logprob]:
    entries = {token: Logprob(found.logprob, found.rank, text_of(token))}
    rank, previous = 0, None
    for place, (other, logprob) in enumerate(found.top, 1):
        if logprob != previous:
            rank, previous = place, logprob
        if other != token:
            entries[other] = Logprob(logprob, rank, text_of(other))
    return entries


def _positions(
    tokens: list[int], found: list[_core.PositionLogprobs], text_of: TokenText
) -> list[dict[int, Logprob]]:
    # An aborted request may have scored only the start of its prompt.
    return [_position(*pair, text_of) for pair in zip(tokens, found, strict=False)]


def _routes(routes: _core.RoutedExperts) -> Any:
    import numpy

    ids = numpy.array(routes.ids, numpy.int32)
    return ids.reshape(-1 if ids.size else 0, routes.layers, routes.top_k)


def _completion(
    sample: _core.CompletionOutput, params: SamplingParams, text_of: TokenText
) -> CompletionOutput:
    tokens, found = sample.token_ids, sample.logprobs
    has_logprobs = params.logprobs is not None
    return CompletionOutput(
        index=sample.index,
        text=sample.text if params.detokenize else "",
        token_ids=tokens,
        logprobs=_positions(tokens, found, text_of) if has_logprobs else None,
        cumulative_logprob=add_up(one.logprob for one in found) if has_logprobs else None,
        finish_reason=None if sample.finish_reason == "unfinished" else sample.finish_reason,
        stop_reason=sample.stop_reason,
        seed=sample.seed,
        weight_version=sample.weight_version,
        token_weight_versions=sample.token_weight_versions,
        adapter_version=sample.adapter_version,
        token_adapter_versions=sample.token_adapter_versions,
        routed_experts=_routes(sample.routed_experts) if params.return_routed_experts else None,
        sampling_mask=sample.sampling_mask if params.return_sampling_mask else None,
        drawn_logprobs=sample.drawn_logprobs if params.return_drawn_logprobs else None,
        parsed=sample.parsed,
    )


def from_core(
    output: _core.RequestOutput, prompt: str | None, params: SamplingParams, text_of: TokenText
) -> RequestOutput:
    if not params.detokenize:
        text_of = _no_text
    tokens = output.prompt_token_ids
    scores: list[dict[int, Logprob] | None] | None = None
    if params.prompt_logprobs is not None:
        scores = [None, *_positions(tokens[1:], output.prompt_logprobs, text_of)]
    return RequestOutput(
        request_id=str(output.id),
        prompt=prompt,
        prompt_token_ids=tokens,
        prompt_logprobs=scores,
        num_cached_tokens=output.num_cached_tokens,
        outputs=[_completion(sample, params, text_of) for sample in output.outputs],
        finished=output.is_last,
    )


def failed(prompt: str | None, cause: str) -> RequestOutput:
    return RequestOutput(
        request_id="",
        prompt=prompt,
        prompt_token_ids=[],
        prompt_logprobs=None,
        num_cached_tokens=0,
        outputs=[],
        error=cause,
    )


def _no_text(token: int) -> None:
    return None
