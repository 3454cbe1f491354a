"""Turns the arguments of SGLang's `generate` into requests, by the rules of the server's route."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lockstep import _core
from lockstep._convert.images import is_several
from lockstep._engine import batch
from lockstep._verl.processors import Processors


class Query(NamedTuple):
    request: _core.Request | batch.Failure
    prompt: _core.SglangPrompt
    """It gives the replies their form."""


def _map(convert: Callable[[Any], Any], value: Any) -> Any:
    """Keeps the nesting of lists, which says what belongs to which prompt."""
    return [_map(convert, item) for item in value] if is_several(value) else convert(value)


class _Objects:
    """Images, callables and custom_params stay in Python, and numbers stand for them in a call."""

    def __init__(self) -> None:
        self._kept: list[object] = []

    def keep(self, value: object) -> int | None:
        if value is None:
            return None
        self._kept.append(value)
        return len(self._kept) - 1

    def keep_custom_params(self, params: object) -> object:
        if not isinstance(params, Mapping):
            return params
        return {**params, "custom_params": self.keep(params.get("custom_params"))}

    def find(self, number: object) -> Any:
        return self._kept[number] if isinstance(number, int) else number


def parse(engine: _core.Engine, **arguments: Any) -> tuple[list[Query], bool]:
    """A query per prompt, and whether they came as a batch."""
    objects, processors = _Objects(), Processors(engine)
    for name in ("image_data", "custom_logit_processor"):
        arguments[name] = _map(objects.keep, arguments[name])
    arguments["sampling_params"] = _map(objects.keep_custom_params, arguments["sampling_params"])

    def query(prompt: _core.SglangPrompt) -> Query:
        if prompt.refusal:
            return Query(batch.Failure(prompt.refusal), prompt)
        custom_params = objects.find(prompt.custom_params)
        request = batch.make_request(
            prompt.token_ids,
            prompt.params,
            [objects.find(image) for image in prompt.images],
            logits_processor=processors.resolve(objects.find(prompt.processor), custom_params),
            processor_argument=custom_params,
            lora=prompt.lora,
            lora_source=prompt.lora_source,
        )
        return Query(request, prompt)

    prompts, is_batch = _core.read_sglang_call(engine, arguments)
    return [query(prompt) for prompt in prompts], is_batch
