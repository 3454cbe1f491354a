"""The tensors of a trainer's model that TRL's own walk over its parameters does not give."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from lockstep._convert.adapters import config_json

ADAPTER = "trl-policy"
"""The name under which an engine serves the adapter that is being trained."""


class Adapter(NamedTuple):
    tensors: dict[str, Tensor]
    config: str


def _whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach()


def saved_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """They are weights too, such as the bias of DeepSeek-V3's router."""
    for path, module in model.named_modules():
        for name, buffer in module.named_buffers(path, recurse=False):
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set:
                yield name, _whole(buffer)


def base_parameters(model: Any) -> list[tuple[str, nn.Parameter]]:
    """Those of a PEFT model that belong to no adapter."""
    return [pair for pair in model.named_parameters() if model.prefix not in pair[0]]


def unmerged_weights(model: Any) -> Iterator[tuple[str, Tensor]]:
    return ((name, _whole(parameter)) for name, parameter in base_parameters(model))


def active_adapter(model: Any) -> Adapter:
    from peft import get_peft_model_state_dict  # Only those who train adapters have it.

    name = model.active_adapter
    found = get_peft_model_state_dict(model, adapter_name=name, save_embedding_layers=False)
    tensors = {key: _whole(tensor).to("cpu", copy=True) for key, tensor in found.items()}
    return Adapter(tensors, config_json(model.peft_config[name]))
