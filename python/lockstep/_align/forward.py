"""The forward method of an aligned model."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import CausalLMOutputWithPast

from lockstep._align.batch import Batch, spread
from lockstep._align.interpreter import Interpreter
from lockstep._align.kernels import Description, Kernels
from lockstep._align.logprobs import Scoring
from lockstep._align.modules import call_as, check_wrapping, refuse
from lockstep._core import InvalidArgument

ATTRIBUTE = "_lockstep_alignment"

_FOR_TRL = "for TRL, call lockstep.integrations.trl.align(trainer)"
_TO_GENERATE = "a KV cache, as in generate(); sample from an engine, or pass enabled=False to align"
_REFUSED_ARGUMENTS = {
    "cache": _TO_GENERATE,
    "past_key_values": _TO_GENERATE,
    "cache_position": _TO_GENERATE,
    "use_cache": _TO_GENERATE,
    "inputs_embeds": "inputs_embeds",
    "pixel_values": "images",
    "pixel_values_videos": "videos",
    "output_attentions": "output_attentions",
    "output_hidden_states": "output_hidden_states",
    "output_router_logits": "output_router_logits, which a load-balancing loss asks for",
    "fused_lm_head": f"TRL's own head; {_FOR_TRL}",
}


@dataclass
class Alignment:
    description: Description
    is_enabled: bool = True
    # The methods that were replaced, or None for their classes' own.
    models_forward: Any = None
    backbones_forward: Any = None
    _kernels: dict[torch.device, Kernels] = field(default_factory=dict)

    def kernels(self, device: torch.device) -> Kernels:
        if device not in self._kernels:
            self._kernels = {device: Kernels(self.description, device)}
        return self._kernels[device]

    def __getstate__(self) -> dict[str, Any]:
        """A copy of the model makes kernels of its own."""
        return vars(self) | {"_kernels": {}}


def _check_arguments(model: Any, others: dict[str, Any]) -> None:
    config = model.config.get_text_config()
    for name, what in _REFUSED_ARGUMENTS.items():
        value = others.get(name)
        if value is None and name.startswith("output_"):
            value = getattr(config, name, None)
        if value is not None and value is not False:
            refuse(what)
    for name in ("attention_dropout", "resid_pdrop", "router_jitter_noise"):
        if model.training and getattr(config, name, 0):
            refuse(f"{name}; set it to 0")


def _check_boundaries(batch: Batch, others: dict[str, Any]) -> None:
    """Collators also state the ends of packed sequences in these two ways."""
    stated = {}
    if (ends := others.get("cu_seq_lens_q")) is not None:
        stated["cu_seq_lens_q"] = ends.flatten().diff().tolist()
    if (numbers := others.get("seq_idx")) is not None:
        rows = (row[kept] for row, kept in zip(numbers, batch.is_token, strict=True))
        counts = (row.unique_consecutive(return_counts=True)[1].tolist() for row in rows)
        stated["seq_idx"] = [count for own in counts for count in own]
    for name, lengths in stated.items():
        if lengths != batch.lengths:
            refuse(f"{name} alone; give packed sequences by their position_ids too")


def aligned_forward(
    model: Any,
    input_ids: Tensor | None = None,
    attention_mask: Tensor | None = None,
    position_ids: Tensor | None = None,
    *,
    labels: Tensor | None = None,
    logits_to_keep: int | Tensor = 0,
    lockstep_scoring: Scoring | None = None,
    **others: Any,
) -> Any:
    alignment: Alignment = getattr(model, ATTRIBUTE)
    if not alignment.is_enabled:
        previous = alignment.models_forward or partial(type(model).forward, model)
        others |= {"attention_mask": attention_mask, "position_ids": position_ids}
        return previous(input_ids, labels=labels, logits_to_keep=logits_to_keep, **others)
    _check_arguments(model, others)
    if input_ids is None:
        raise InvalidArgument("an aligned model needs input_ids")
    kernels = alignment.kernels(input_ids.device)
    for module in (model, model.base_model):
        check_wrapping(module, kernels.compute)
    batch = Batch.of(input_ids, attention_mask, position_ids)
    _check_boundaries(batch, others)
    interpreter = Interpreter(model, kernels, batch)
    with torch.autocast(input_ids.device.type, enabled=False):
        hidden = call_as(model.base_model, lambda _: interpreter.hidden_states(), input_ids)
        if lockstep_scoring is not None:
            return lockstep_scoring.run(interpreter, hidden)
        logits = _kept_logits(interpreter, hidden, logits_to_keep)
    loss = None
    if labels is not None:
        loss = model.loss_function(logits, labels, logits.shape[-1], **others)
    output = CausalLMOutputWithPast(loss=loss, logits=logits)
    return output.to_tuple() if others.get("return_dict") is False else output


def _kept_logits(interpreter: Interpreter, hidden: Tensor, keep: int | Tensor) -> Tensor:
    batch = interpreter.batch
    columns = slice(-keep, None) if isinstance(keep, int) else keep
    places = batch.is_token[:, columns]
    rows = hidden[batch.row_numbers()[:, columns][places]]
    return spread(interpreter.in_head(interpreter.logits, rows), places)


def refused_backbone(*args: Any, **kwargs: Any) -> Any:
    """Its caller would go on to compute logits in its own way, and nobody would notice."""
    refuse(f"a call of its backbone alone; use lockstep.token_logprobs, or {_FOR_TRL}")
