"""Turns the arguments of SGLang's `generate` into requests."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lockstep import _adapters, _batch, _core, _images
from lockstep._options import assign, set_once
from lockstep._verl.processors import Processors

_RENAMED = {
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "sampling_seed": "seed",
    "no_stop_trim": "include_stop_str_in_output",
}
_DEFAULT_MAX_NEW_TOKENS = 128


@dataclass
class Query:
    """A request, and what its replies need to know of it."""

    request: _core.Request | _batch.Failure
    params: _core.SamplingParams
    logprob_start: int  # The first position of the input lists; -1 is the last.


def _plain(value: Any) -> Any:
    """Lists and numbers in place of tuples, sets, arrays and tensors."""
    if hasattr(value, "tolist"):
        return value.tolist()
    return [_plain(item) for item in value] if isinstance(value, list | tuple | set) else value


def _is_nested(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, list | None) for item in value)


def _prompts(prompt: Any, input_ids: Any) -> tuple[list[Any], bool]:
    """All prompts, and whether they came as a batch."""
    if (prompt is None) == (input_ids is None):
        raise _core.InvalidArgument("give either prompt or input_ids")
    if prompt is None:
        is_batch = _is_nested(input_ids) or input_ids == []
        prompts = input_ids if is_batch else [input_ids]
        if not all(isinstance(ids, list) and all(type(i) is int for i in ids) for ids in prompts):
            raise _core.InvalidArgument("input_ids must be a list of token ids, or a list of those")
    else:
        is_batch = isinstance(prompt, list)
        prompts = prompt if is_batch else [prompt]
        if not all(isinstance(text, str) for text in prompts):
            raise _core.InvalidArgument("prompt must be a str, or a list of them")
    return prompts, is_batch


def _per_item(name: str, value: Any, count: int) -> list[Any]:
    is_list = _is_nested(value) if name == "token_ids_logprob" else isinstance(value, list)
    if not is_list:
        return [value] * count
    if len(value) != count:
        raise _core.InvalidArgument(f"{name} has {len(value)} items for {count} prompts")
    return list(value)


def _token_id(key: Any) -> Any:
    """The keys of logit_bias are strings in SGLang, as in JSON."""
    return int(key) if isinstance(key, str) and key.isdecimal() else key


def _sampling_params(given: Mapping[str, Any]) -> _core.SamplingParams:
    fields: dict[str, Any] = {}
    for name, value in given.items():
        if value is not None and name != "custom_params":
            set_once(fields, _RENAMED.get(name, name), _plain(value), name)
    if isinstance(fields.get("stop"), str):
        fields["stop"] = [fields["stop"]]
    if isinstance(bias := fields.get("logit_bias"), Mapping):
        fields["logit_bias"] = {_token_id(key): value for key, value in bias.items()}
    params = _core.SamplingParams()
    params.max_tokens = _DEFAULT_MAX_NEW_TOKENS
    for name, value in fields.items():
        assign(params, name, value)
    params.validate()  # A bad `n` is the call's error: it decides how many replies there are.
    return params


def _ask_for_logprobs(params: _core.SamplingParams, item: Mapping[str, Any], length: int) -> int:
    """Returns the first position of the input lists, in a prompt of at most that length."""
    top, start = item["top_logprobs_num"] or 0, item["logprob_start_len"]
    if start in (None, -1):
        start = -1
    elif not isinstance(start, int) or not 0 <= start < length:
        raise _core.InvalidArgument(
            f"logprob_start_len is {start!r}, in a prompt of at most {length} tokens"
        )
    if not isinstance(top, int) or top < -1:
        raise _core.InvalidArgument(f"top_logprobs_num cannot be {top!r}")
    assign(params, "logprobs", top)
    assign(params, "logprob_token_ids", item["token_ids_logprob"] or [])
    if 0 <= start < length - 1:
        params.prompt_logprobs, params.prompt_logprobs_start = top, start
    return start


def _images_per_item(image_data: Any, count: int, is_batch: bool) -> list[list[_images.AnyImage]]:
    """A single prompt takes a whole list. In a batch, a list has an image or a list for each."""
    given = _images.as_list(image_data)
    is_per_item = (is_batch and given and _images.is_several(image_data)) or _is_nested(given)
    each = _per_item("image_data", given, count) if is_per_item else [given] * count
    return [_images.as_list(images) for images in each]


def _adapter_name(engine: _core.Engine, lora_path: Any) -> str:
    """SGLang takes an adapter's name here. The path that it was loaded from will do too."""
    if lora_path is None:
        return ""
    given, adapters = _adapters.checked_path(lora_path), engine.adapters()
    if given in adapters or not given:
        return given
    return next((name for name, adapter in adapters.items() if adapter["source"] == given), given)


def _query(engine: _core.Engine, processors: Processors, item: Mapping[str, Any]) -> Query:
    given = {} if item["sampling_params"] is None else item["sampling_params"]
    if not isinstance(given, Mapping):
        raise _core.InvalidArgument(f"sampling_params is a {type(given).__name__}, not a dict")
    params = _sampling_params(given)
    prompt = item["prompt"]
    tokens = engine.tokenize(prompt) if isinstance(prompt, str) else prompt
    start = params.prompt_logprobs_start if params.prompt_logprobs is not None else -1
    if item["return_logprob"]:
        # Only the engine knows how long the prompt is with its images, and it checks the start too.
        length = engine.plan()["max_model_len"] if item["images"] else len(tokens)
        start = _ask_for_logprobs(params, item, length)
    custom_params = given.get("custom_params")
    processor = processors.resolve(item["custom_logit_processor"], custom_params)
    adapter = _adapter_name(engine, item["lora_path"])
    try:
        request = _batch.make_request(
            tokens,
            params,
            item["images"],
            logits_processor=processor,
            processor_argument=custom_params,
            lora=adapter,
        )
    except TypeError:
        raise _core.InvalidArgument("input_ids has an id outside the vocabulary") from None
    return Query(request, params, start)


def parse(
    engine: _core.Engine, prompt: Any, input_ids: Any, image_data: Any, **arguments: Any
) -> tuple[list[Query], bool]:
    """A query per prompt, and whether they came as a batch."""
    prompts, is_batch = _prompts(_plain(prompt), _plain(input_ids))
    columns = {"prompt": prompts, "images": _images_per_item(image_data, len(prompts), is_batch)}
    for name, value in arguments.items():
        columns[name] = _per_item(name, _plain(value), len(prompts))
    for name in ("top_logprobs_num", "token_ids_logprob"):
        if any(columns[name]) and not any(columns["return_logprob"]):
            raise _core.InvalidArgument(f"{name} needs return_logprob=True")
    processors = Processors(engine)
    items = ({name: column[i] for name, column in columns.items()} for i in range(len(prompts)))
    return [_query(engine, processors, item) for item in items], is_batch
