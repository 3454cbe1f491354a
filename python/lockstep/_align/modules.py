"""Reaches a model's modules and parameters through the wrappers of FSDP2 and PEFT."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule

from lockstep._convert.arrays import is_sharded
from lockstep._core import InvalidArgument

Result = TypeVar("Result")


def refuse(what: str) -> NoReturn:
    raise InvalidArgument(f"an aligned model cannot have the engine's bits with {what}")


def plain_name(name: str) -> str:
    """A parameter's name as it was before the model was wrapped."""
    wrappers = {"base_layer", "_checkpoint_wrapped_module", "_orig_mod"}
    return ".".join(part for part in name.split(".") if part not in wrappers)


def check_wrapping(module: Any, compute: torch.dtype) -> None:
    if hasattr(module, "_fsdp_wrapped_module"):
        refuse("FullyShardedDataParallel; use fully_shard")
    if not isinstance(module, FSDPModule):
        return
    policy = module._get_fsdp_state()._mp_policy
    if policy.param_dtype not in (None, torch.float32, compute):
        refuse(f"FSDP's param_dtype={policy.param_dtype}, since the engine computes in {compute}")
    if policy.output_dtype not in (None, torch.float32):
        refuse(f"FSDP's output_dtype={policy.output_dtype}")


def call_as(module: nn.Module, forward: Callable[[Tensor], Result], x: Tensor) -> Result:
    """Calls the module with another forward method, so that its hooks run as they always do.

    FSDP's hooks gather the module's parameters. They also round floating inputs to the parameters'
    dtype, so a float32 residual passes them as the real part of a complex tensor.
    """
    is_hidden = isinstance(module, FSDPModule) and x.dtype == torch.float32
    previous = vars(module).get("forward")
    module.forward = lambda given: forward(given.real if is_hidden else given)
    try:
        result: Result = module(x.to(torch.complex64) if is_hidden else x)
        return result
    finally:
        set_forward(module, previous)


def set_forward(module: nn.Module, forward: Any) -> None:
    """None gives the module its class's method again."""
    module.forward = forward
    if forward is None:
        del module.forward


def checkpointer(layer: Any) -> Callable[..., Any] | None:
    """The function with which the trainer has asked for this layer to be checkpointed."""
    if not torch.is_grad_enabled():
        return None
    if getattr(layer, "gradient_checkpointing", False) and layer.training:
        return layer._gradient_checkpointing_func  # type: ignore[no-any-return]
    return getattr(layer, "checkpoint_fn", None)  # Of torch's checkpoint_wrapper.


@dataclass
class Parameters:
    """Those of one op. The last two tensors may be the A and B of a LoRA adapter."""

    tensors: list[Tensor] = field(default_factory=list)
    adapter_scale: float = 0.0

    @classmethod
    def of(cls, model: nn.Module, names: list[str], takes_adapter: bool) -> "Parameters":
        found = cls([_parameter(model, name, takes_adapter) for name in names])
        if takes_adapter:
            found._add_adapter(model, names[0].rpartition(".")[0])
        return found

    def _add_adapter(self, model: nn.Module, path: str) -> None:
        layer: Any = model.get_submodule(path)
        if not (names := _active_adapters(layer)):
            return
        name = names[0]
        if len(names) > 1:
            refuse(f"several active adapters on {path}")
        if name in layer.lora_variant or layer.lora_B[name].bias is not None:
            refuse(f"a variant of LoRA, such as DoRA or lora_bias, on {path}")
        if layer.training and getattr(layer.lora_dropout[name], "p", 0) > 0:
            refuse(f"lora_dropout on {path}; set it to 0")
        self.tensors += [_local(path, side[name].weight) for side in (layer.lora_A, layer.lora_B)]
        self.adapter_scale = float(layer.scaling[name])


def _active_adapters(layer: Any) -> list[str]:
    if not hasattr(layer, "base_layer") or layer.disable_adapters or layer.merged:
        return []
    present = {*layer.lora_A, *layer.lora_embedding_A}
    return [name for name in layer.active_adapters if name in present]


def _parameter(model: nn.Module, name: str, takes_adapter: bool) -> Tensor:
    path, _, attribute = name.rpartition(".")
    module: Any = model.get_submodule(path)
    if hasattr(module, "original_module"):
        refuse(f"PEFT's modules_to_save or trainable tokens on {path}")
    if hasattr(module, "base_layer"):
        if not hasattr(module, "lora_A"):
            refuse(f"{type(module).__module__} on {path}; only LoRA adapters are served")
        if _active_adapters(module) and not (takes_adapter and hasattr(module, "in_features")):
            refuse(f"an adapter on {path}")
        module = module.get_base_layer()
    return _local(name, getattr(module, attribute))


def _local(name: str, tensor: Tensor) -> Tensor:
    if is_sharded(tensor):
        refuse(
            f"{name} still sharded; apply fully_shard to whole decoder layers, the embedding, the "
            "last norm, the head and the model, and use no tensor parallelism in the trainer"
        )
    return tensor
