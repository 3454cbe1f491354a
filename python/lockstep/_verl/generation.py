"""Runs a call of VerlEngine.generate().

The C++ code behind the server's /generate reads the arguments and writes the replies. This module
adds what only Python can pass: images as objects, and logit processors as callables.
"""

import time
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from lockstep import _core
from lockstep._convert.images import is_several
from lockstep._engine import batch
from lockstep._verl.processors import Processors

Reply = dict[str, Any]


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    """Keeps the nesting of lists, which says what belongs to which prompt."""
    return [_map(convert, item) for item in value] if is_several(value) else convert(value)


class _Objects:
    """Keeps images, callables and custom_params in Python. The C++ code sees a number for each."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def with_numbers(self, arguments: Mapping[str, Any]) -> dict[str, Any]:
        return {
            **arguments,
            "image_data": _map(self._keep, arguments["image_data"]),
            "custom_logit_processor": _map(self._keep, arguments["custom_logit_processor"]),
            "sampling_params": _map(self._keep_custom_params, arguments["sampling_params"]),
        }

    def find(self, number: object) -> Any:
        return self._kept[number] if isinstance(number, int) else number

    def _keep(self, value: object) -> int | None:
        if value is None:
            return None
        self._kept.append(value)
        return len(self._kept) - 1

    def _keep_custom_params(self, params: object) -> object:
        if not isinstance(params, Mapping):
            return params
        return {**params, "custom_params": self._keep(params.get("custom_params"))}


def _request(
    prompt: _core.SglangPrompt, objects: _Objects, processors: Processors
) -> _core.Request | batch.Failure:
    if prompt.refusal:
        return batch.Failure(prompt.refusal)
    custom_params = objects.find(prompt.custom_params)
    return batch.make_request(
        prompt.token_ids,
        prompt.params,
        [objects.find(image) for image in prompt.images],
        logits_processor=processors.resolve(objects.find(prompt.processor), custom_params),
        processor_argument=custom_params,
        lora=prompt.lora,
        lora_source=prompt.lora_source,
        priority=prompt.priority,
    )


def _failed_reply(cause: str) -> Reply:
    meta_info = {"id": uuid.uuid4().hex, "finish_reason": {"type": "abort", "message": cause}}
    return {"text": "", "output_ids": [], "meta_info": meta_info}


def generate(engine: _core.Engine, return_errors: bool, **arguments: Any) -> Reply | list[Reply]:
    """The replies, by prompt and then by sample. They hold only what JSON can."""
    objects, processors = _Objects(), Processors(engine)
    prompts, is_batch = _core.read_sglang_call(engine, objects.with_numbers(arguments))
    requests = [_request(prompt, objects, processors) for prompt in prompts]
    started = time.monotonic()
    latencies: dict[int, float] = {}

    def on_end(index: int) -> None:
        latencies[index] = time.monotonic() - started

    outputs = batch.run(engine, requests, on_end, return_errors)
    replies = []
    for index, (prompt, output) in enumerate(zip(prompts, outputs, strict=True)):
        if isinstance(output, batch.Failure):
            replies += [_failed_reply(output.cause) for _ in range(prompt.params.n)]
        else:
            replies += prompt.replies(output, latencies[index])
    return replies if is_batch or len(replies) > 1 else replies[0]


def with_tuples(result: Reply | list[Reply]) -> Reply | list[Reply]:
    """SGLang gives each log-probability as a tuple, where JSON has a list."""
    for reply in result if isinstance(result, list) else [result]:
        meta_info = reply["meta_info"]
        for name, values in meta_info.items():
            if name.endswith("_token_logprobs"):
                meta_info[name] = list(map(tuple, values))
            elif name.endswith("_logprobs"):
                meta_info[name] = [at and list(map(tuple, at)) for at in values]
    return result
