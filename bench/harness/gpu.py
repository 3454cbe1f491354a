"""Time and memory on a GPU. Without one, as in a rehearsal, only the time can be had."""

import gc
from collections.abc import Callable

import torch

from harness import rounds


def seconds(action: Callable[[], object]) -> float:
    """Until the device has finished too."""
    wait = torch.cuda.synchronize if torch.cuda.is_available() else torch.cpu.synchronize

    def finish() -> None:
        action()
        wait()

    wait()
    return rounds.seconds(finish)


def used_bytes() -> int:
    """As the driver counts them for the whole device, so that nothing is overlooked."""
    gc.collect()  # Or torch's garbage could pass for memory that the engine holds.
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info()
    return int(total - free)
