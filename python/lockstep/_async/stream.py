"""Turns the pieces of a request's output into what its generator yields."""

import asyncio
import dataclasses
from typing import Any

from lockstep import _core, outputs
from lockstep.inputs import ParsedPrompt
from lockstep.outputs import CompletionOutput, RequestOutput, TokenText
from lockstep.sampling_params import RequestOutputKind, SamplingParams

# A piece with more tokens and log-probabilities than this is converted on another thread.
_MOST_VALUES_ON_THE_LOOP = 1024


def _joined_message(earlier: dict[str, Any], news: dict[str, Any]) -> dict[str, Any]:
    """Its texts and its list of calls add up."""
    whole = dict(earlier)
    for key, more in news.items():
        if more:
            whole[key] = whole[key] + more if whole.get(key) else more
    whole["content"] = whole["content"] or (None if "tool_calls" in whole else "")
    return whole


def _joined(earlier: CompletionOutput, news: CompletionOutput) -> CompletionOutput:
    whole: dict[str, Any] = {"text": earlier.text + news.text}
    for field in dataclasses.fields(news):
        if isinstance(values := getattr(news, field.name), list):
            whole[field.name] = getattr(earlier, field.name) + values
    if earlier.parsed and news.parsed:
        whole["parsed"] = _joined_message(earlier.parsed, news.parsed)
    if news.routed_experts is not None:
        import numpy

        parts = [one.routed_experts for one in (earlier, news) if one.routed_experts.size]
        whole["routed_experts"] = numpy.concatenate(parts or [news.routed_experts])
    return dataclasses.replace(news, **whole)


class Stream:
    """No output changes once it has been yielded."""

    def __init__(
        self,
        engine: _core.Engine,
        request_id: str,
        prompt: ParsedPrompt,
        params: SamplingParams,
        text_of: TokenText,
    ) -> None:
        self._engine = engine
        self.prompt_text = prompt.text
        self._request_id = request_id
        self._prompt = prompt
        self._params = params
        self._text_of = text_of
        self._first: RequestOutput | None = None
        self._samples: dict[int, CompletionOutput] = {}

    async def output_for(self, piece: _core.RequestOutput | None) -> RequestOutput:
        if piece is None:
            return self._never_run()
        if piece.size > _MOST_VALUES_ON_THE_LOOP:
            return await asyncio.to_thread(self._convert, piece)
        return self._convert(piece)

    def _convert(self, piece: _core.RequestOutput) -> RequestOutput:
        output = outputs.from_core(piece, self.prompt_text, self._params, self._text_of)
        output.request_id = self._request_id
        is_delta = self._params.output_kind is RequestOutputKind.DELTA
        if self._first is None:
            self._first = dataclasses.replace(output)
        else:
            output.prompt_token_ids = self._first.prompt_token_ids
            output.num_cached_tokens = self._first.num_cached_tokens
            output.prompt_logprobs = None if is_delta else self._first.prompt_logprobs
        for news in output.outputs:
            earlier = self._samples.get(news.index)
            if earlier and earlier.cumulative_logprob is not None and news.logprobs is not None:
                pairs = zip(news.token_ids, news.logprobs, strict=True)
                news.cumulative_logprob = outputs.add_up(
                    (scores[token].logprob for token, scores in pairs), earlier.cumulative_logprob
                )
            self._samples[news.index] = news if is_delta or not earlier else _joined(earlier, news)
        if not is_delta:
            output.outputs = [self._samples[index] for index in sorted(self._samples)]
        return output

    def _never_run(self) -> RequestOutput:
        ids = self._prompt.content
        output = self._convert(
            _core.RequestOutput.aborted(self._params.n, self._engine.weight_version())
        )
        output.prompt_token_ids = ids if isinstance(ids, list) else []
        return output
