"""Maps SGLang's engine arguments to the engine's options."""

import contextlib
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from lockstep import _core
from lockstep._convert.options import engine_options, platform_for, set_once
from lockstep._verl.bootstrap import count_ranks_on_host

_RENAMED = {
    "model_path": "model",
    "tokenizer_path": "tokenizer",
    "json_model_override_args": "hf_overrides",
    "random_seed": "seed",
    "context_length": "max_model_len",
    "tp_size": "tensor_parallel_size",
    "pp_size": "pipeline_parallel_size",
    "dp_size": "data_parallel_size",
    "max_running_requests": "max_num_seqs",
    "max_total_tokens": "kv_cache_tokens",
    "chunked_prefill_size": "max_num_batched_tokens",
    "disable_cuda_graph": "enforce_eager",
    "enable_memory_saver": "enable_sleep_mode",
    "dist_timeout": "timeout",
    "device": "platform",
    "lora_paths": "lora_modules",
    "mem_fraction_static": "gpu_memory_utilization",
}

# With these, SGLang reserves memory for adapters. Here each adapter brings its own.
_RESERVATIONS = ("max_loras_per_batch", "max_loaded_loras", "lora_target_modules")


def _with_our_names(keywords: Mapping[str, Any]) -> dict[str, Any]:
    given: dict[str, Any] = {}
    for name, value in keywords.items():
        if value is None or name in _RESERVATIONS:
            continue
        if name == "disable_radix_cache":
            set_once(given, "enable_prefix_caching", not value, name)
        else:
            set_once(given, _RENAMED.get(name, name), value, name)
    return given


def timeout_of(keywords: Mapping[str, Any]) -> float:
    """It is needed to connect, and only then can a wrong one be reported to every rank."""
    timeout = keywords.get("timeout", keywords.get("dist_timeout"))
    is_valid = isinstance(timeout, int | float) and 0 < timeout < 1e9
    return float(timeout) if is_valid else _core.EngineOptions().timeout


def trainer_ranks_on_host() -> int:
    with contextlib.suppress(_core.InvalidArgument):  # No launcher, as under Ray.
        if (launch := _core.read_launch_environment()).tells_local_size:
            return launch.local_size
    return count_ranks_on_host()


def _choose_device(given: dict[str, Any], place_on_host: int) -> None:
    """The trainer's own device, unless the options name one."""
    base, step = given.pop("base_gpu_id", None), given.pop("gpu_id_step", None)
    if "platform" in given:  # It may have come as SGLang's `device`.
        given["platform"] = platform_for(given["platform"])
    if given.get("platform", "cpu") in ("cpu", "torch:cpu"):
        return  # These have one device.
    if base is not None or step is not None:
        set_once(given, "first_device", (base or 0) + place_on_host * (step or 1), "base_gpu_id")
    elif torch.accelerator.is_available():
        given.setdefault("first_device", torch.accelerator.current_device_index())


def verl_options(keywords: Mapping[str, Any], ranks: list[int], nnodes: int) -> _core.EngineOptions:
    """For the engine on these global ranks. It lacks only the rendezvous."""
    if not isinstance(nnodes, int) or not 1 <= nnodes <= len(ranks):
        raise _core.InvalidArgument(f"nnodes is {nnodes!r}, for a mesh of {len(ranks)} ranks")
    given = _with_our_names(keywords)
    _choose_device(given, ranks.index(dist.get_rank()) % (len(ranks) // nnodes))
    defaults = {"logprobs_mode": "temperature_logprobs", "seed_stream": ranks[0]}
    defaults["generation_config"] = "neutral"  # There are no chats, so "auto" would only log.
    options = engine_options(**{**defaults, **given})
    stages = options.pipeline_parallel_size
    if stages < 1 or len(ranks) % stages != 0:
        raise _core.InvalidArgument(
            f"pipeline_parallel_size is {stages}, which must divide the mesh's {len(ranks)} ranks"
        )
    stage_size = len(ranks) // stages
    if not given.keys() & {"tensor_parallel_size", "tp"}:
        options.tensor_parallel_size = stage_size
    if (options.tensor_parallel_size, options.data_parallel_size) != (stage_size, 1):
        raise _core.InvalidArgument(
            f"the mesh makes this one replica with tensor_parallel_size={stage_size}; "
            "for data parallelism, give each replica its own slice of a 2-D mesh"
        )
    if options.external_launcher or options.rendezvous is not None:
        raise _core.InvalidArgument("the mesh takes the place of external_launcher and rendezvous")

    neighbours = trainer_ranks_on_host()
    if options.threads is None:
        options.threads = max(1, _core.allowed_cpus() // neighbours)
    if options.platform == "auto":
        options.platform = _core.plan_engine(options)["platform"]
        if options.platform == "cpu":
            options.first_device = None
    share = options.gpu_memory_utilization
    # The engines of a host share its memory. One that is out of range is left to be refused.
    if share is not None and 0 < share <= 1 and options.first_device is None:
        options.gpu_memory_utilization = share / max(1, neighbours // len(ranks))
    return options
