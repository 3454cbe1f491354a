"""LoRARequest, at the path where programs written for vLLM import it."""

import os
from dataclasses import dataclass, field


@dataclass(frozen=True)
class LoRARequest:
    """The adapter that a prompt runs with.

    It is loaded from `lora_path` on first use, and again when its name comes with another id or
    path. Without a path, the name must be loaded already.
    """

    lora_name: str
    lora_int_id: int = 1
    lora_path: str | os.PathLike[str] = ""
    load_inplace: bool = field(default=False, kw_only=True)
    """Loads it again in each call, for a folder that a trainer saves over."""
