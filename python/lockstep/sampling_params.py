"""How a request is sampled."""

import copy
import dataclasses
import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lockstep import _core

__all__ = ["RequestOutputKind", "SamplingParams", "StructuredOutputsParams"]

_LONGEST = 2**30


@dataclasses.dataclass
class StructuredOutputsParams:
    """What a sample's text must be (docs/reference/structured-output.md). Set one kind."""

    json: str | Mapping[str, Any] | type | None = None
    """A JSON schema, or a pydantic model."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's notation or in GBNF."""
    json_object: bool | None = None
    _: dataclasses.KW_ONLY
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None
    begins_after: str | None = None
    """The text is free until it holds this, such as "</think>"."""
    if_opened_by: str | None = None
    """With this token, such as "<think>", only a sample that begins with it is free at first."""


class RequestOutputKind(enum.Enum):
    """What AsyncLLM yields. LLM returns the final output in any case."""

    CUMULATIVE = 0
    """All that has been generated so far."""
    DELTA = 1
    """What is new since the last output."""
    FINAL_ONLY = 2
    """One output, at the end."""


@dataclasses.dataclass(kw_only=True)
class SamplingParams:
    """vLLM's names and defaults (docs/reference/sampling.md). Bad values raise InvalidArgument."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    """With None or -1, each request derives one of its own."""
    max_tokens: int | None = 16
    """None goes on to the model's length limit, and 0 only scores the prompt."""
    min_tokens: int = 0
    truncate_prompt_tokens: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | Mapping[str, Any] | None = None
    bad_words: Sequence[str] | None = None
    allowed_token_ids: Sequence[int] | None = None
    return_drawn_logprobs: bool = False
    return_routed_experts: bool = False
    return_sampling_mask: bool = False
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE
    detokenize: bool = True
    """If false, outputs have no text."""
    logits_processors: Sequence[Callable[..., Any]] | None = None
    """Each maps (output ids, logits), or (prompt ids, output ids, logits), to new logits."""

    def __post_init__(self) -> None:
        to_core(self)

    def clone(self) -> "SamplingParams":
        return copy.deepcopy(self)


def _structure_fields(given: StructuredOutputsParams | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(given, StructuredOutputsParams | Mapping):
        raise _core.InvalidArgument("structured_outputs must be a StructuredOutputsParams")
    fields = dict(given if isinstance(given, Mapping) else vars(given))
    if hasattr(fields.get("json"), "model_json_schema"):
        fields["json"] = fields["json"].model_json_schema()
    return fields


def to_core(params: SamplingParams, max_model_len: int = _LONGEST) -> _core.SamplingParams:
    values = dict(vars(params))  # With any attribute that was added later, so as to refuse it.
    if not isinstance(values.pop("output_kind"), RequestOutputKind):
        raise _core.InvalidArgument("output_kind must be a member of lockstep.RequestOutputKind")
    if not values.pop("detokenize") and params.stop:
        raise _core.InvalidArgument("stop strings need detokenize=True")
    if not all(map(callable, values.pop("logits_processors") or ())):
        raise _core.InvalidArgument("logits_processors must be a list of callables")
    if params.max_tokens is None:
        values["max_tokens"] = max(max_model_len, params.min_tokens)
    if params.structured_outputs is not None:
        values["structured_outputs"] = _structure_fields(params.structured_outputs)
    replay = [values.pop(name) for name in ("return_routed_experts", "return_sampling_mask")]
    if not all(isinstance(flag, bool) for flag in replay):
        raise _core.InvalidArgument("return_routed_experts and return_sampling_mask are bools")
    converted = _core.SamplingParams(values)
    converted.return_routed_experts, converted.return_sampling_mask = replay
    return converted


def defaults_of(engine: _core.Engine, is_chat: bool) -> SamplingParams:
    fields = _core.default_sampling_fields(engine, is_chat)
    return SamplingParams(
        **{name: value for name, value in fields.items() if value not in ([], {})}
    )
