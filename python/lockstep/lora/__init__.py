"""LoRA adapters. See docs/reference/python.md."""

from lockstep.lora.request import LoRARequest

__all__ = ["LoRARequest"]
