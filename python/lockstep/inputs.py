"""The forms that a prompt can take."""

import contextlib
import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, NotRequired, TypedDict

from lockstep import _core, _images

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

_IMAGE_PARTS = ("image", "image_url", "image_pil", "input_image")


class ParsedPrompt(NamedTuple):
    text: str | None
    """For the output."""
    content: str | list[int] | _core.Chat
    """For the engine."""
    images: Sequence[_images.AnyImage] = ()


def _text(text: object) -> str:
    if not isinstance(text, str):
        raise _core.InvalidArgument(f"a prompt's text must be a str, not {type(text).__name__}")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise _core.InvalidArgument(f"the prompt is not valid Unicode: {error}") from None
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


def _images_in(data: object) -> list[_images.AnyImage]:
    if not isinstance(data, Mapping) or data.keys() - {"image"}:
        raise _core.InvalidArgument(f'multi_modal_data must be {{"image": ...}}, not {data!r:.80}')
    return _images.as_list(data.get("image"))


def _parse(prompt: object) -> ParsedPrompt:
    if isinstance(prompt, str | bytes):
        return ParsedPrompt(_text(prompt), _text(prompt))
    if not isinstance(prompt, Mapping):
        return ParsedPrompt(None, _token_ids(prompt))
    given = {key: value for key, value in prompt.items() if value is not None}
    images = _images_in(given.pop("multi_modal_data", {}))
    if not given or given.keys() - {"prompt", "prompt_token_ids"}:
        raise _core.InvalidArgument(
            f"a prompt has the keys {list(prompt)}; it needs prompt or prompt_token_ids, "
            "and may have multi_modal_data"
        )
    text = _text(given["prompt"]) if "prompt" in given else None
    if "prompt_token_ids" in given:
        return ParsedPrompt(text, _token_ids(given["prompt_token_ids"]), images)
    return ParsedPrompt(text, _text(text), images)


def parse_prompts(prompts: Any) -> list[ParsedPrompt]:
    """Takes one prompt or several."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [_parse(prompts)]
    several = list(prompts)
    if several and isinstance(several[0], int):
        return [_parse(several)]
    return [_parse(prompt) for prompt in several]


def _is_text(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(part.get("text"), str)


def _json_part(part: Any, images: list[_images.AnyImage]) -> dict[str, Any]:
    """An image that JSON cannot hold moves to `images`, and leaves a bare part behind."""
    if _is_text(part):
        return {"type": "text", **part}
    if not isinstance(part, Mapping) or part.get("type", "image") not in _IMAGE_PARTS:
        raise _core.InvalidArgument(f"a message's parts must be text or images, not {part!r:.80}")
    for key in ("image", "image_pil", "path"):
        image = part.get(key)
        if image is not None and (key == "image_pil" or not isinstance(image, str)):
            images.append(image)
            return {"type": "image"}
    return dict(part)


def _json_message(message: object, images: list[_images.AnyImage]) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise _core.InvalidArgument(f"a message must be a dict, not {message!r:.80}")
    parts = message.get("content")
    if not isinstance(parts, list):
        return dict(message)
    if all(map(_is_text, parts)):  # Text templates expect a string.
        return {**message, "content": "\n".join(part["text"] for part in parts)}
    return {**message, "content": [_json_part(part, images) for part in parts]}


def _to_json(value: object) -> str:
    try:
        return _text(json.dumps(value, ensure_ascii=False))
    except (TypeError, ValueError) as error:
        raise _core.InvalidArgument(f"a chat must be JSON: {error}") from None


def render_chats(
    engine: _core.Engine, messages: Any, variables: Mapping[str, Any], add_generation_prompt: bool
) -> list[ParsedPrompt]:
    """Takes one conversation or several."""
    is_one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
    prompts = []
    for conversation in [messages] if is_one else messages:
        images: list[_images.AnyImage] = []
        plain = [_json_message(message, images) for message in conversation]
        chat = _core.Chat(_to_json(plain), _to_json(variables), add_generation_prompt)
        text = None
        with contextlib.suppress(_core.InvalidArgument):  # Its request will fail for that cause.
            text = engine.apply_chat_template(chat)
        prompts.append(ParsedPrompt(text, chat, images))
    return prompts
