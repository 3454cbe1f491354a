"""Turns conversations into JSON. The engine checks their messages and applies the template."""

import contextlib
import json
import os
from collections.abc import Mapping, Sequence
from typing import Any

from lockstep import _core
from lockstep._convert.images import AnyImage
from lockstep.inputs import ParsedPrompt, checked_text


def _is_sequence(value: object) -> bool:
    """pandas reads a list in Parquet as a numpy array, and a column as a Series."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) > 0


def _json_part(part: Any, images: list[AnyImage]) -> Any:
    """An image that JSON cannot hold moves to `images`, and leaves a bare part behind."""
    if not isinstance(part, Mapping) or part.get("type") not in (None, "image", "image_pil"):
        return part
    for key in ("image", "image_pil", "path"):
        image = part.get(key)
        if image is not None and (key == "image_pil" or not isinstance(image, str)):
            images.append(image)
            return {"type": "image"}
    return part


def _json_message(message: Any, images: list[AnyImage]) -> Any:
    if not isinstance(message, Mapping) or not _is_sequence(message.get("content")):
        return message
    return {**message, "content": [_json_part(part, images) for part in message["content"]]}


def _without_nones(value: Any) -> Any:
    """Parquet gives each dict of a column the keys of all the others too, with None for values."""
    if isinstance(value, dict):
        return {key: _without_nones(item) for key, item in value.items() if item is not None}
    return list(map(_without_nones, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return _without_nones(value.tolist())
    raise TypeError(f"it holds a {type(value).__name__}")


def _to_json(value: object) -> str:
    try:
        return checked_text(json.dumps(value, ensure_ascii=False, default=_plain))
    except (TypeError, ValueError) as error:
        raise _core.InvalidArgument(f"a chat must be JSON: {error}") from None


def _conversations(messages: Any) -> list[Any]:
    if not _is_sequence(messages):
        raise _core.InvalidArgument(f"messages must be a list, not {messages!r:.80}")
    given = list(messages)
    return given if all(map(_is_sequence, given)) else [given]


def _prefixes(given: Any, count: int) -> list[Any]:
    """One list of token ids, or one for each conversation."""
    is_nested = _is_sequence(given) and any(map(_is_sequence, given))
    prefixes = [None] * count if given is None else list(given) if is_nested else [given]
    if len(prefixes) != count:
        raise _core.InvalidArgument(
            f"there are {count} conversations, but required_prefix_token_ids for {len(prefixes)}"
        )
    return prefixes


def parse_chats(
    messages: Any,
    *,
    chat_template: str | os.PathLike[str] | None = None,
    add_generation_prompt: bool | None = None,
    continue_final_message: bool | str = False,
    required_prefix_token_ids: Sequence[int] | Sequence[Sequence[int]] | None = None,
    tool_choice: str | Mapping[str, Any] = "auto",
    parallel_tool_calls: bool = True,
    tools: Sequence[Mapping[str, Any]] | None = None,
    chat_template_kwargs: Mapping[str, Any] | None = None,
) -> list[ParsedPrompt]:
    """Takes one conversation or several."""
    variables = dict(chat_template_kwargs or {})
    if tools is not None:
        variables["tools"] = tools
    variables_json, template = _to_json(variables), os.fspath(chat_template or "")
    turn = {
        "add_generation_prompt": add_generation_prompt,
        "continue_final_message": continue_final_message,
        "tool_choice": tool_choice,
        "parallel_tool_calls": parallel_tool_calls,
    }
    prompts = []
    conversations = _conversations(messages)
    prefixes = _prefixes(required_prefix_token_ids, len(conversations))
    for conversation, prefix in zip(conversations, prefixes, strict=True):
        images: list[AnyImage] = []
        plain = [_json_message(message, images) for message in conversation]
        own_turn = {**turn, "required_prefix_token_ids": prefix}
        chat = _core.Chat(_to_json(plain), variables_json, template, own_turn)
        prompts.append(ParsedPrompt(None, chat, images))
    return prompts


def prompt_text(engine: _core.Engine, prompt: ParsedPrompt, lora: str) -> str | None:
    """The prompt as text. For a chat it depends on the adapter, which may have its own template."""
    if isinstance(prompt.content, _core.Chat):
        with contextlib.suppress(_core.InvalidArgument):  # Its request will fail for that cause.
            return engine.apply_chat_template(prompt.content, lora)
    return prompt.text
