"""LoRA adapters. See docs/python.md."""

from lockstep.lora.request import LoRARequest

__all__ = ["LoRARequest"]
