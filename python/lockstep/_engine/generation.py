"""Runs one batch of prompts on an engine."""

import contextlib
import functools
import inspect
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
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


@contextlib.contextmanager
def caused_by_first_of(errors: Sequence[Exception]) -> Iterator[None]:
    """Gives the engine's error the traceback of a logits processor that has raised."""
    try:
        yield
    except _core.Error as error:
        if errors:
            raise error from errors[0]
        raise


def params_for(
    engine: _core.Engine, params: Params, prompts: Sequence[ParsedPrompt]
) -> list[SamplingParams]:
    """One for each prompt."""
    count = len(prompts)
    if params is None:
        is_chat = any(isinstance(prompt.content, _core.Chat) for prompt in prompts)
        params = sampling_params.defaults_of(engine, is_chat)
    if isinstance(params, SamplingParams):
        return [params] * count
    if not isinstance(params, Sequence) or not all(isinstance(p, SamplingParams) for p in params):
        raise _core.InvalidArgument("sampling_params must be a SamplingParams or a list of them")
    if len(params) != count:
        raise _core.InvalidArgument(f"there are {count} prompts, but {len(params)} SamplingParams")
    return list(params)


def priorities_for(given: Iterable[int] | None, count: int) -> list[int]:
    try:
        priorities = [0] * count if given is None else [operator.index(one) for one in given]
    except TypeError:
        raise _core.InvalidArgument("priority must be an integer for each prompt") from None
    if len(priorities) != count:
        raise _core.InvalidArgument(f"there are {count} prompts, but {len(priorities)} priorities")
    if any(priority.bit_length() > 63 for priority in priorities):
        raise _core.InvalidArgument("a priority must fit in 64 bits")
    return priorities


def make_request(
    prompt: ParsedPrompt,
    params: SamplingParams,
    adapter: Choice,
    max_model_len: int,
    errors: list[Exception],
    **fields: Any,
) -> _core.Request | batch.Failure:
    """What its logits processors raise will be added to `errors`."""
    functions = params.logits_processors
    return batch.make_request(
        prompt.content,
        sampling_params.to_core(params, max_model_len),
        prompt.images,
        logits_processor=_logits_processor(functions, errors) if functions else None,
        lora=adapter.name,
        lora_source=adapter.source,
        **fields,
    )


def _progress_bar(use_tqdm: UseTqdm, total: int) -> Any:
    if not use_tqdm:
        return contextlib.nullcontext()
    from tqdm.auto import tqdm

    make = use_tqdm if callable(use_tqdm) else tqdm
    return make(total=total, desc="Processed prompts", dynamic_ncols=True)


def token_texts(engine: _core.Engine) -> outputs.TokenText:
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
    priority: Iterable[int] | None,
    use_tqdm: UseTqdm,
    return_errors: bool,
) -> list[outputs.RequestOutput]:
    each = params_for(engine, params, prompts)
    priorities = priorities_for(priority, len(prompts))
    max_model_len = engine.plan()["max_model_len"]
    errors: list[Exception] = []
    requests, texts = [], []
    for prompt, own, adapter, place in zip(prompts, each, adapters, priorities, strict=True):
        texts.append(prompt_text(engine, prompt, adapter.name))
        requests.append(make_request(prompt, own, adapter, max_model_len, errors, priority=place))

    with _progress_bar(use_tqdm, len(requests)) as bar, caused_by_first_of(errors):
        results = batch.run(engine, requests, lambda _: bar is None or bar.update(), return_errors)

    text_of = token_texts(engine)
    return [
        outputs.failed(text, result.cause)
        if isinstance(result, batch.Failure)
        else outputs.from_core(result, text, own, text_of)
        for result, text, own in zip(results, texts, each, strict=True)
    ]
