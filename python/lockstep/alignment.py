"""Gives a trainer's forward pass the engine's bits. See docs/guides/align.md."""

import json
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from lockstep._align.forward import ATTRIBUTE, Alignment, aligned_forward, refused_backbone
from lockstep._align.kernels import Description
from lockstep._align.logprobs import Scoring, TokenLogprobs
from lockstep._align.modules import plain_name, set_forward
from lockstep._convert.options import Quantization, split_quantization
from lockstep._core import InvalidArgument

__all__ = ["TokenLogprobs", "align", "token_logprobs"]


def _language_model(model: Any) -> Any:
    """It may be inside wrappers, such as PEFT's or DistributedDataParallel."""
    modules = model.modules() if isinstance(model, torch.nn.Module) else []
    found = next((module for module in modules if isinstance(module, PreTrainedModel)), None)
    if found is None or not hasattr(found, "lm_head"):
        name = type(model if found is None else found).__name__
        raise InvalidArgument(f"a {name} is not a causal language model of transformers")
    return found


def _undo(model: Any) -> None:
    alignment: Alignment | None = getattr(model, ATTRIBUTE, None)
    if alignment is None or not alignment.is_enabled:
        return
    alignment.is_enabled = False
    set_forward(model.base_model, alignment.backbones_forward)
    # If someone has wrapped our method since, it stays, and passes each call on.
    if getattr(model.forward, "func", None) is aligned_forward:
        set_forward(model, alignment.models_forward)
        delattr(model, ATTRIBUTE)


def _install(model: Any, alignment: Alignment) -> None:
    if earlier := getattr(model, ATTRIBUTE, None):
        alignment.models_forward = earlier.models_forward
    else:
        alignment.models_forward = vars(model).get("forward")
        # Unlike a bound method, this can be pickled. accelerate looks for __func__, and would
        # otherwise tie every copy of the model to this one's weights.
        model.forward = partial(aligned_forward, model)
        model.forward.__func__ = aligned_forward
    alignment.backbones_forward = vars(model.base_model).get("forward")
    model.base_model.forward = refused_backbone
    setattr(model, ATTRIBUTE, alignment)


def align(
    model: torch.nn.Module,
    enabled: bool = True,
    *,
    dtype: str = "bfloat16",
    platform: str | None = None,
    max_model_len: int | None = None,
    quantization: Quantization = None,
    kv_cache_dtype: str = "auto",
) -> None:
    """Makes the model's forward pass run the engine's kernels, or with enabled=False its own again.

    `dtype` and `kv_cache_dtype` are the engine's. So is `max_model_len`, which matters only to a
    model with LongRoPE. By default the platform is that of the device of the model's inputs.
    `quantization` is the engine's option, or the quantization_config of its checkpoint.
    """
    inner = _language_model(model)
    _undo(inner)
    if not enabled:
        return
    tensors = [*inner.named_parameters(), *inner.named_buffers()]
    shapes = {plain_name(name): list(tensor.shape) for name, tensor in tensors}
    method, published = split_quantization(quantization)
    config = inner.config.to_json_string()
    if published is not None:
        config = json.dumps(json.loads(config) | {"quantization_config": published})
    alignment = Alignment(
        Description(config, shapes, dtype, platform, max_model_len, method, kv_cache_dtype)
    )
    alignment.kernels(torch.device("cpu"))  # So that a model that cannot be aligned fails here.
    _install(inner, alignment)


def token_logprobs(
    model: torch.nn.Module,
    input_ids: Tensor,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    mask: Tensor | None = None,
    temperature: float = 1.0,
    top_k: int = 0,
    top_p: float = 1.0,
    min_p: float = 0.0,
    sampling_mask: Tensor | None = None,
    entropy: bool = False,
    chunk_tokens: int = 256,
) -> TokenLogprobs:
    """Each token's log-probability given the tokens before it, as the engine's sampler reports it.

    `mask` chooses the tokens to score; by default that is all but the first of each sequence.
    `sampling_mask` [batch, width, most] lists the ids that each could have been, padded with -1.
    Logits exist for only `chunk_tokens` tokens at a time, in the backward pass too.
    """
    alignment = getattr(_language_model(model), ATTRIBUTE, None)
    if alignment is None or not alignment.is_enabled:
        raise InvalidArgument("token_logprobs needs an aligned model; call lockstep.align first")
    if chunk_tokens < 1:
        raise InvalidArgument(f"chunk_tokens must be at least 1, not {chunk_tokens}")
    if sampling_mask is not None and temperature == 0:
        raise InvalidArgument("greedy tokens are scored over all ids, so give no sampling_mask")
    distribution = float(temperature), top_k, float(top_p), float(min_p)
    scoring = Scoring(mask, *distribution, sampling_mask, entropy, chunk_tokens)
    # Through the model's own call, so that the hooks of FSDP and DDP run.
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    return TokenLogprobs(*model(**inputs, position_ids=position_ids, lockstep_scoring=scoring))
