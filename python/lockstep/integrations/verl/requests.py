"""Converts verl's requests to ours, and our outputs to verl's."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

from verl.workers.rollout.replica import TokenOutput
from verl.workers.rollout.utils import get_vision_placeholder_token_ids

from lockstep import InvalidArgument, Logprob, RequestOutput, RequestOutputKind, SamplingParams
from lockstep._convert.options import set_once

_FIELDS = {field.name for field in dataclasses.fields(SamplingParams)} - {"output_kind"}


def banned_tokens(model_config: Any) -> list[int]:
    """What verl could not decode or train on: the padding of the vocabulary, and placeholders."""
    size = model_config.hf_config.get_text_config().vocab_size
    padding = range(len(model_config.tokenizer), size) if model_config.tokenizer else ()
    return [*padding, *get_vision_placeholder_token_ids(model_config.processor)]


def _defaults(config: Any, prompt_length: int) -> dict[str, Any]:
    # verl's tensors have room for this much. A later turn's prompt has used some of it.
    room = config.prompt_length + config.response_length - prompt_length
    return {
        "max_tokens": max(1, min(config.response_length, room)),
        "temperature": config.temperature,
        "top_k": config.top_k,
        "top_p": config.top_p,
        "ignore_eos": config.ignore_eos,
        "return_routed_experts": config.enable_rollout_routing_replay,
    }


def sampling_params(
    requested: Mapping[str, Any], config: Any, prompt_length: int, banned: list[int]
) -> SamplingParams:
    given = {key: value for key, value in requested.items() if value is not None}
    if "max_new_tokens" in given:
        set_once(given, "max_tokens", given.pop("max_new_tokens"), "max_new_tokens")
    if unknown := given.keys() - _FIELDS:
        raise InvalidArgument(f"sampling_params has unknown keys: {', '.join(sorted(unknown))}")
    if given.get("n", 1) != 1:
        raise InvalidArgument("a request of verl's has one sample; set rollout.n for more")
    given["logprobs"] = 0 if given.get("logprobs") else None  # verl's is a boolean.
    given["logit_bias"] = {**given.get("logit_bias", {}), **dict.fromkeys(banned, -math.inf)}
    given.setdefault("detokenize", bool(given.get("stop")))
    return SamplingParams(
        **_defaults(config, prompt_length) | given, output_kind=RequestOutputKind.FINAL_ONLY
    )


def check_media(config: Any, images: list[Any], **others: object) -> None:
    for name, value in others.items():
        if value:
            raise InvalidArgument(f"{name} is not supported; a prompt may have text and images")
    if config.limit_images and len(images) > config.limit_images:
        raise InvalidArgument(
            f"the prompt has {len(images)} images, and rollout.limit_images is "
            f"{config.limit_images}"
        )


def aborted(step: int | None) -> TokenOutput:
    return TokenOutput(token_ids=[], stop_reason="aborted", extra_fields={"global_steps": step})


def _best(position: dict[int, Logprob], count: int) -> list[int]:
    """With a count of 0, the position holds only the prompt's own token."""
    return sorted(position, key=lambda token: (-position[token].logprob, token))[: count or 1]


def _teachers_scores(output: RequestOutput, count: int) -> dict[str, Any]:
    """Row i is about token i + 1, so the last row is padding."""
    positions = [position for position in output.prompt_logprobs or () if position]
    ids = [_best(position, count) for position in positions]
    scores = [[at[token].logprob for token in row] for at, row in zip(positions, ids, strict=True)]
    width = len(ids[0]) if ids else count or 1
    return {"prompt_ids": [*ids, [0] * width], "prompt_logprobs": [*scores, [0.0] * width]}


def token_output(output: RequestOutput, params: SamplingParams, step: int | None) -> TokenOutput:
    (sample,) = output.outputs
    was_aborted = sample.finish_reason == "abort"
    if was_aborted and not sample.token_ids:
        return aborted(step)
    extra = {"global_steps": step, "num_cached_tokens": output.num_cached_tokens}
    if params.prompt_logprobs is not None:
        extra |= _teachers_scores(output, params.prompt_logprobs)
    log_probs = None
    if sample.logprobs is not None:
        pairs = zip(sample.logprobs, sample.token_ids, strict=True)
        log_probs = [position[token].logprob for position, token in pairs]
    return TokenOutput(
        token_ids=sample.token_ids,
        log_probs=log_probs,
        routed_experts=sample.routed_experts,
        stop_reason="aborted" if was_aborted else "completed",
        extra_fields=extra,
    )
