"""verl has no platform for CPUs, but takes one as a plugin. Ray's GPUs are then only a count."""

import contextlib
import sys
import types

import torch
from verl.plugin.platform.platform_cuda import PlatformCUDA
from verl.plugin.platform.platform_manager import PlatformRegistry


def nothing(*arguments, **keywords):
    return 0


DEVICE = types.SimpleNamespace(
    is_available=lambda: False,
    get_device_name=lambda: "CPU",
    mem_get_info=lambda: (0, 0),
    get_rng_state=torch.get_rng_state,
    set_rng_state=torch.set_rng_state,
    **dict.fromkeys("empty_cache synchronize memory_allocated memory_reserved".split(), nothing),
    **dict.fromkeys("max_memory_allocated max_memory_reserved".split(), nothing),
)


@PlatformRegistry.register(platform="cpu")
class Cpu(PlatformCUDA):
    device_name = "cpu"
    vendor_name = "any"
    device_module = DEVICE
    set_allocator_settings = empty_cache = synchronize = manual_seed = manual_seed_all = nothing

    def is_available(self):
        return True

    def current_device(self):
        return "cpu"  # verl hands this to Tensor.to(), where a number would mean a GPU.

    def communication_backend_name(self):
        return "gloo"

    def nvtx_range(self, message):
        return contextlib.nullcontext()


# verl asks for "cpu:gloo,<device>:<backend>", and torch refuses a device that is named twice.
def init_process_group(backend=None, *, original=torch.distributed.init_process_group, **keywords):
    return original(backend="gloo", **keywords)


torch.distributed.init_process_group = init_process_group

# verl imports a class from any TRL that it finds, and the shared environment's no longer has it.
sys.modules["trl"] = None
