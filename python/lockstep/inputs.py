"""The forms that a prompt can take."""

import numbers
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from lockstep import _core
from lockstep._convert.images import AnyImage, image_list

__all__ = ["PromptType", "TextPrompt", "TokensPrompt"]


class TextPrompt(TypedDict):
    prompt: str
    multi_modal_data: NotRequired[Mapping[str, Any]]
    """{"image": one or a list}"""


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]
    multi_modal_data: NotRequired[Mapping[str, Any]]


PromptType = str | TextPrompt | TokensPrompt | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class ParsedPrompt(NamedTuple):
    text: str | None
    """What the output shows as its prompt."""
    content: str | list[int] | _core.Chat
    """What the engine gets."""
    images: Sequence[AnyImage] = ()


def checked_text(text: object) -> str:
    if not isinstance(text, str):
        raise _core.InvalidArgument(f"a prompt's text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _core.InvalidArgument(f"the prompt is not valid Unicode: {error}") from None
    return text


def checked_id(text: object, what: str = "request_id") -> str:
    if not isinstance(text, str):
        raise _core.InvalidArgument(f"{what} must be a str, not {type(text).__name__}")
    return text


def _token_ids(given: Any) -> list[int]:
    try:
        tokens = [operator.index(token) for token in given]
    except TypeError:
        raise _core.InvalidArgument(
            f'a prompt is a str or {{"prompt_token_ids": [integers]}}, not {given!r:.80}'
        ) from None
    if (largest := max(tokens, key=abs, default=0)).bit_length() > 31:
        raise _core.InvalidArgument(f"the token id {largest} in the prompt is out of range")
    return tokens


def _images_in(data: object) -> list[AnyImage]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise _core.InvalidArgument(f'multi_modal_data must be {{"image": ...}}, not {data!r:.80}')
    return image_list(data.get("image"))


def _parse(prompt: object) -> ParsedPrompt:
    if isinstance(prompt, str | bytes):
        return ParsedPrompt(checked_text(prompt), checked_text(prompt))
    if not isinstance(prompt, Mapping):
        return ParsedPrompt(None, _token_ids(prompt))
    given = {key: value for key, value in prompt.items() if value is not None}
    images = _images_in(given.pop("multi_modal_data", {}))
    if not given or given.keys() - {"prompt", "prompt_token_ids"}:
        raise _core.InvalidArgument(
            f"a prompt has the keys {list(prompt)}; it needs prompt or prompt_token_ids, "
            "and may have multi_modal_data"
        )
    text = checked_text(given["prompt"]) if "prompt" in given else None
    if "prompt_token_ids" in given:
        return ParsedPrompt(text, _token_ids(given["prompt_token_ids"]), images)
    return ParsedPrompt(text, checked_text(text), images)


def parse_prompts(prompts: Any) -> list[ParsedPrompt]:
    """Takes one prompt or several."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [_parse(prompts)]
    several = list(prompts)
    if several and isinstance(several[0], numbers.Integral):
        return [_parse(several)]
    return [_parse(prompt) for prompt in several]
