"""The forms that a prompt can take."""

import json
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypedDict

from lockstep import _core


class TextPrompt(TypedDict):
    prompt: str


class TokensPrompt(TypedDict):
    prompt_token_ids: list[int]


PromptType = str | TextPrompt | TokensPrompt | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]


class ParsedPrompt(NamedTuple):
    text: str | None
    """For the output."""
    content: str | list[int]
    """For the engine."""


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


def _parse(prompt: object) -> ParsedPrompt:
    if isinstance(prompt, str | bytes):
        return ParsedPrompt(_text(prompt), _text(prompt))
    if not isinstance(prompt, Mapping):
        return ParsedPrompt(None, _token_ids(prompt))
    given = {key: value for key, value in prompt.items() if value is not None}
    if not given or given.keys() - {"prompt", "prompt_token_ids"}:
        raise _core.InvalidArgument(
            f"a prompt has the keys {list(given)}; only prompt and prompt_token_ids are supported"
        )
    text = _text(given["prompt"]) if "prompt" in given else None
    if "prompt_token_ids" in given:
        return ParsedPrompt(text, _token_ids(given["prompt_token_ids"]))
    return _parse(text)


def parse_prompts(prompts: Any) -> list[ParsedPrompt]:
    """Takes one prompt or several."""
    if isinstance(prompts, str | bytes | Mapping) or not hasattr(prompts, "__iter__"):
        return [_parse(prompts)]
    several = list(prompts)
    if several and isinstance(several[0], int):
        return [_parse(several)]
    return [_parse(prompt) for prompt in several]


def _with_plain_content(message: object) -> Mapping[str, Any]:
    """OpenAI's list of parts becomes the string that text templates expect."""
    if not isinstance(message, Mapping):
        raise _core.InvalidArgument(f"a message must be a dict, not {message!r:.80}")
    parts = message.get("content")
    if not isinstance(parts, list):
        return dict(message)
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise _core.InvalidArgument(
            'only parts such as {"type": "text", "text": "Hi"} are supported'
        )
    return {**message, "content": "\n".join(part["text"] for part in parts)}


def _to_json(value: object) -> str:
    try:
        return _text(json.dumps(value, ensure_ascii=False, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise _core.InvalidArgument(f"a chat must be JSON: {error}") from None


def render_chats(
    engine: _core.Engine, messages: Any, variables: Mapping[str, Any], add_generation_prompt: bool
) -> list[ParsedPrompt]:
    """Takes one conversation or several."""
    is_one = len(messages) > 0 and not isinstance(messages[0], list | tuple)
    prompts = []
    for conversation in [messages] if is_one else messages:
        plain = [_with_plain_content(message) for message in conversation]
        chat = _core.Chat(_to_json(plain), _to_json(variables), add_generation_prompt)
        text = engine.apply_chat_template(chat)
        prompts.append(ParsedPrompt(text, engine.tokenize(text, add_special_tokens=False)))
    return prompts
