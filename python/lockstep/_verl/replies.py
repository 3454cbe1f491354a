"""Runs queries, and gives their outputs the form of SGLang's replies."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from lockstep import _batch, _core
from lockstep._verl.requests import Query

Reply = dict[str, Any]


def _finish_reason(sample: _core.CompletionOutput) -> dict[str, Any]:
    if sample.finish_reason == _core.FinishReason.STOP:
        is_eos = sample.stop_reason is None
        return {"type": "stop", "matched": sample.token_ids[-1] if is_eos else sample.stop_reason}
    if sample.finish_reason == _core.FinishReason.LENGTH:
        return {"type": "length", "length": len(sample.token_ids)}
    return {"type": "abort"}


def _triples(pairs: Sequence[tuple[int, float]]) -> list[tuple[float, int, None]]:
    return [(logprob, token, None) for token, logprob in pairs]


def _logprob_fields(
    side: str,
    params: _core.SamplingParams,
    tokens: Sequence[int],
    positions: Sequence[_core.PositionLogprobs | None],
) -> dict[str, Any]:
    scored = zip(tokens, positions, strict=True)
    fields: dict[str, Any] = {
        f"{side}_token_logprobs": [(at and at.logprob, token, None) for token, at in scored]
    }
    if params.logprobs or params.prompt_logprobs:
        fields[f"{side}_top_logprobs"] = [at and _triples(at.top) for at in positions]
    if params.logprob_token_ids:
        fields[f"{side}_token_ids_logprobs"] = [at and _triples(at.listed) for at in positions]
    return fields


def _reply(
    query: Query, output: _core.RequestOutput, sample: _core.CompletionOutput, latency: float
) -> Reply:
    prompt, tokens, params = output.prompt_token_ids, sample.token_ids, query.params
    meta_info = {
        "id": uuid.uuid4().hex,
        "finish_reason": _finish_reason(sample),
        "prompt_tokens": len(prompt),
        "completion_tokens": len(tokens),
        "cached_tokens": output.num_cached_tokens,
        "e2e_latency": latency,
        "weight_version": sample.weight_version,
    }
    if sample.adapter_version:
        meta_info["adapter_version"] = sample.adapter_version
    if len(set(sample.token_weight_versions)) > 1:
        meta_info["token_weight_versions"] = sample.token_weight_versions
    if params.logprobs is not None or params.prompt_logprobs is not None:
        positions = [None, *output.prompt_logprobs]
        meta_info |= _logprob_fields("input", params, prompt[query.logprob_start :], positions)
    if params.logprobs is not None:
        meta_info |= _logprob_fields("output", params, tokens, sample.logprobs)
    return {"text": sample.text, "output_ids": tokens, "meta_info": meta_info}


def _failed_reply(cause: str) -> Reply:
    meta_info = {"id": uuid.uuid4().hex, "finish_reason": {"type": "abort", "message": cause}}
    return {"text": "", "output_ids": [], "meta_info": meta_info}


def run(engine: _core.Engine, queries: Sequence[Query], return_errors: bool) -> list[Reply]:
    """By prompt, then by sample."""
    started = time.monotonic()
    latencies: dict[int, float] = {}

    def on_end(index: int) -> None:
        latencies[index] = time.monotonic() - started

    outputs = _batch.run(engine, [query.request for query in queries], on_end, return_errors)
    replies = []
    for index, (query, output) in enumerate(zip(queries, outputs, strict=True)):
        if isinstance(output, _batch.Failure):
            replies += [_failed_reply(output.cause) for _ in range(query.params.n)]
        else:
            replies += [
                _reply(query, output, sample, latencies[index]) for sample in output.outputs
            ]
    return replies


def restore(result: Any) -> Any:
    """Gives a reply, or a list of them, the tuples back that JSON has made lists."""
    for reply in result if isinstance(result, list) else [result]:
        meta_info = reply["meta_info"]
        for name, values in meta_info.items():
            if name.endswith("_token_logprobs"):
                meta_info[name] = list(map(tuple, values))
            elif name.endswith("_logprobs"):
                meta_info[name] = [at and list(map(tuple, at)) for at in values]
    return result
