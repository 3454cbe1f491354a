"""Runs queries, and gives their outputs the form of SGLang's replies."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from lockstep import _core
from lockstep._engine import batch
from lockstep._verl.requests import Query

Reply = dict[str, Any]


def _failed_reply(cause: str) -> Reply:
    meta_info = {"id": uuid.uuid4().hex, "finish_reason": {"type": "abort", "message": cause}}
    return {"text": "", "output_ids": [], "meta_info": meta_info}


def run(engine: _core.Engine, queries: Sequence[Query], return_errors: bool) -> list[Reply]:
    """By prompt, then by sample."""
    started = time.monotonic()
    latencies: dict[int, float] = {}

    def on_end(index: int) -> None:
        latencies[index] = time.monotonic() - started

    outputs = batch.run(engine, [query.request for query in queries], on_end, return_errors)
    replies = []
    for index, (query, output) in enumerate(zip(queries, outputs, strict=True)):
        if isinstance(output, batch.Failure):
            replies += [_failed_reply(output.cause) for _ in range(query.prompt.params.n)]
        else:
            replies += restore(query.prompt.replies(output, latencies[index]))
    return replies


def restore(result: Any) -> Any:
    """Gives a reply, or a list of them, SGLang's tuples where JSON has lists."""
    for reply in result if isinstance(result, list) else [result]:
        meta_info = reply["meta_info"]
        for name, values in meta_info.items():
            if name.endswith("_token_logprobs"):
                meta_info[name] = list(map(tuple, values))
            elif name.endswith("_logprobs"):
                meta_info[name] = [at and list(map(tuple, at)) for at in values]
    return result
