"""Runs one batch of prompts on an engine."""

import contextlib
import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from lockstep import _core, outputs, sampling_params
from lockstep._convert import arrays
from lockstep._convert.chats import prompt_text
from lockstep._engine import batch
from lockstep._engine.adapter_cache import Choice
from lockstep.inputs import ParsedPrompt
from lockstep.sampling_params import SamplingParams

Params = SamplingParams | Sequence[SamplingParams] | None
UseTqdm = bool | Callable[..., Any]


def _takes_prompt(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.default is parameter.empty for parameter in parameters) == 3


def _logits_processor(
    functions: Sequence[Callable[..., Any]], errors: list[Exception]
) -> _core.LogitsProcessor:
    """Adapts vLLM's processors, which take one row. What they raise is added to `errors`."""
    chain = [(function, _takes_prompt(function)) for function in functions]

    def process(logits: _core.Tensor, rows: Sequence[_core.LogitsRow]) -> None:
        try:
            for values, row in zip(arrays.to_default_kind(logits), rows, strict=True):
                for function, takes_prompt in chain:
                    history = (row.prompt, row.output) if takes_prompt else (row.output,)
                    if (result := function(*history, values)) is None:
                        raise TypeError("a logits processor must return the logits")
                    values[:] = result
        except Exception as error:
            errors.append(error)
            raise

    return _core.LogitsProcessor(process)


def _one_for_each(
    params: SamplingParams | Sequence[SamplingParams], count: int
) -> list[SamplingParams]:
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise _core.InvalidArgument("sampling_params must be a SamplingParams or a list of them")
    if len(params) != count:
        raise _core.InvalidArgument(f"there are {count} prompts, but {len(params)} SamplingParams")
    return list(params)


def _progress_bar(use_tqdm: UseTqdm, total: int) -> Any:
    if not use_tqdm:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    make = use_tqdm if callable(use_tqdm) else tqdm
    return make(total=total, desc="Processed prompts", dynamic_ncols=True)


def _token_texts(engine: _core.Engine) -> Callable[[int], str | None]:
    @functools.cache
    def text_of(token: int) -> str | None:
        try:
            return engine.detokenize([token], skip_special_tokens=False)
        except _core.InvalidArgument:
            return None  # The model has no tokenizer.

    return text_of


def generate(
    engine: _core.Engine,
    prompts: Sequence[ParsedPrompt],
    params: Params,
    adapters: Sequence[Choice],
    use_tqdm: UseTqdm,
    return_errors: bool,
) -> list[outputs.RequestOutput]:
    if params is None:
        is_chat = any(isinstance(prompt.content, _core.Chat) for prompt in prompts)
        params = sampling_params.defaults_of(engine, is_chat)
    each = _one_for_each(params, len(prompts))
    max_model_len = engine.plan()["max_model_len"]
    errors: list[Exception] = []
    requests, texts = [], []
    for prompt, own, adapter in zip(prompts, each, adapters, strict=True):
        texts.append(prompt_text(engine, prompt, adapter.name))
        converted = sampling_params.to_core(own, max_model_len)
        functions = own.logits_processors
        processor = _logits_processor(functions, errors) if functions else None
        requests.append(
            batch.make_request(
                prompt.content,
                converted,
                prompt.images,
                logits_processor=processor,
                lora=adapter.name,
                lora_source=adapter.source,
            )
        )

    with _progress_bar(use_tqdm, len(requests)) as bar:
        try:
            results = batch.run(
                engine, requests, lambda _: bar is None or bar.update(), return_errors
            )
        except _core.Error as error:
            if errors:
                raise error from errors[0]
            raise

    text_of = _token_texts(engine)
    return [
        outputs.failed(text, result.cause)
        if isinstance(result, batch.Failure)
        else outputs.from_core(result, text, own, text_of)
        for result, text, own in zip(results, texts, each, strict=True)
    ]
