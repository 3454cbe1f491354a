"""SGLang's custom logit processors: callables, and the built-in ones by name."""

import functools
from collections.abc import Callable, Mapping, Sequence
from types import SimpleNamespace
from typing import Any

import torch

from lockstep import _core
from lockstep._convert.arrays import to_torch
from lockstep._convert.options import choose

Processor = Callable[[torch.Tensor, list[Any]], torch.Tensor]

_REQUEST_KEY = "__req__"
_THINKING_MARKS = {
    "think_start_token_id": "<think>",
    "think_end_token_id": "</think>",
    "newline_token_id": "\n",
}


class _RowParams(dict[str, Any]):
    """`custom_params`, which as in SGLang also give the row's tokens to whoever asks for them."""

    def __init__(self, row: _core.LogitsRow) -> None:
        super().__init__(row.argument)
        self._request = SimpleNamespace(origin_input_ids=row.prompt, output_ids=row.output)

    def __missing__(self, key: str) -> Any:
        if key != _REQUEST_KEY:
            raise KeyError(key)
        return self._request

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key == _REQUEST_KEY else super().get(key, default)


def _call(function: Processor, logits: _core.Tensor, rows: Sequence[_core.LogitsRow]) -> None:
    params = [None if row.argument is None else _RowParams(row) for row in rows]
    target = to_torch(logits)
    with torch.no_grad():
        # A copy, since the function may keep what it gets and the engine's memory won't last.
        result = torch.as_tensor(_not_none(function(target.clone(), params)))
        if result.shape != target.shape:
            raise ValueError(
                f"custom_logit_processor got logits {list(target.shape)} "
                f"and returned {list(result.shape)}"
            )
        target.copy_(result)


def _not_none(result: object) -> object:
    if result is None:
        raise ValueError("custom_logit_processor returned None; it must return the logits")
    return result


def _integer(name: str, value: object) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**31:
        raise _core.InvalidArgument(f"{name} in custom_params cannot be {value!r}")
    return value


def _ban_tokens(engine: _core.Engine, params: Mapping[str, Any]) -> _core.LogitsProcessor:
    tokens = params.get("token_ids")
    if not isinstance(tokens, list | tuple | set):
        raise _core.InvalidArgument('custom_params must have "token_ids", the list of ids to ban')
    return _core.ban_tokens([_integer("one of token_ids", token) for token in tokens])


def _thinking_mark(engine: _core.Engine, params: Mapping[str, Any], key: str) -> int:
    if key in params:
        return _integer(key, params[key])
    text = _THINKING_MARKS[key]
    tokens = engine.tokenize(text, add_special_tokens=False)
    if len(tokens) != 1:
        raise _core.InvalidArgument(
            f"{text!r} is no token of this model; put {key} in custom_params"
        )
    return tokens[0]


def _limit_thinking(
    engine: _core.Engine, params: Mapping[str, Any]
) -> _core.LogitsProcessor | None:
    if "thinking_budget" not in params:
        raise _core.InvalidArgument('custom_params must have "thinking_budget"; None is no limit')
    if params["thinking_budget"] in (None, -1):
        return None
    budget = _integer("thinking_budget", params["thinking_budget"])
    start, end, newline = (_thinking_mark(engine, params, key) for key in _THINKING_MARKS)
    return _core.limit_thinking(budget, start, end, newline)


# SGLang has a class for each model, since the ids of <think> and </think> differ. Here those ids
# come from the tokenizer, so one function serves all three names.
_BUILT_IN = {
    "DisallowedTokensLogitsProcessor": _ban_tokens,
    "ThinkingBudgetLogitProcessor": _limit_thinking,
    "Qwen3ThinkingBudgetLogitProcessor": _limit_thinking,
    "DeepSeekR1ThinkingBudgetLogitProcessor": _limit_thinking,
}


class Processors:
    """The processors of one batch. Requests that share a callable reach it in a single call."""

    def __init__(self, engine: _core.Engine) -> None:
        self._engine = engine
        self._wrapped: dict[int, _core.LogitsProcessor] = {}

    def resolve(self, given: object, params: object) -> _core.LogitsProcessor | None:
        if params is not None and not isinstance(params, Mapping):
            raise _core.InvalidArgument(f"custom_params is a {type(params).__name__}, not a dict")
        if given is None:
            return None
        if callable(given):
            wrapped = _core.LogitsProcessor(functools.partial(_call, given))
            return self._wrapped.setdefault(id(given), wrapped)
        if isinstance(given, str) and given.startswith("{"):
            raise _core.InvalidArgument(
                "custom_logit_processor is never unpickled; pass the callable, not its to_str()"
            )
        return choose("custom_logit_processor", given, _BUILT_IN)(self._engine, params or {})
