"""Reads the environment variables with which a launcher places this process in a job."""

import os
from typing import Any

from lockstep import _core


def required_variable(name: str) -> str:
    if not (value := os.environ.get(name)):
        raise _core.InvalidArgument(f"{name} is not set; every rank needs it")
    return value


def number_variable(name: str, least: int, most: int) -> int:
    text = required_variable(name)
    if not (text.isdecimal() and least <= int(text) <= most):
        raise _core.InvalidArgument(f"{name} is {text!r}, and not a number from {least} to {most}")
    return int(text)


def data_parallel_options(data_parallel_size: object) -> dict[str, Any]:
    """The options that the VLLM_DP_* variables ask for, if any."""
    if not os.environ.get("VLLM_DP_SIZE") and os.environ.get("VLLM_DP_RANK", "0") in ("", "0"):
        return {}
    size = number_variable("VLLM_DP_SIZE", 1, 2**16)
    if size == 1:
        return {}
    # As in vLLM, 1 leaves it to the variables.
    if data_parallel_size not in (None, 1, size):
        raise _core.InvalidArgument(
            f"data_parallel_size is {data_parallel_size}, but VLLM_DP_SIZE is {size}"
        )
    rendezvous = _core.Rendezvous(
        host=os.environ.get("VLLM_DP_MASTER_IP") or "127.0.0.1",
        port=number_variable("VLLM_DP_MASTER_PORT", 1, 65535),
        process=number_variable("VLLM_DP_RANK", 0, size - 1),
        processes=size,
        prefix="replicas",
    )
    return {"data_parallel_size": size, "rendezvous": rendezvous}


def spread_over_launched_processes(options: _core.EngineOptions) -> None:
    """As in vLLM, launched processes that each ask for one rank each get a replica of their own."""
    ranks = options.world_size()
    if not options.external_launcher or ranks != 1:
        return
    if (world := _core.read_launch_environment().world).size > 1:
        options.external_launcher, options.data_parallel_size = False, world.size
        options.rendezvous = _core.Rendezvous(
            world.host, world.port, world.rank, world.size, f"{world.prefix}/replicas"
        )
