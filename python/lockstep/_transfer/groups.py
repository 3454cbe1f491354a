"""The process groups over which a trainer broadcasts. The trainer is their rank 0."""

from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import BroadcastOptions, PrefixStore, Store
from torch.distributed import distributed_c10d as c10d

_TO_CONNECT = timedelta(minutes=1)


def join_as_sglang(
    store: Store, name: str, backend: str, rank: int, size: int, timeout: timedelta
) -> Any:
    """SGLang's clients make their group with this private function, whose keys we must match."""
    helper: Any = c10d._new_process_group_helper
    prefixed = PrefixStore(name, store)
    return helper(size, rank, [], dist.Backend(backend), prefixed, name, timeout=timeout)[0]


def offer(store: Store, rank: int, device: torch.device) -> None:
    """Tells the other member of a pair what this one can use."""
    gpu = str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else ""
    store.set(f"gpu/{rank}", gpu)
    store.set(f"torch/{rank}", torch.__version__)


def agreed_backend(store: Store) -> str:
    """NCCL refuses two ranks on one GPU."""
    gpus = {store.get(f"gpu/{rank}") for rank in (0, 1)}
    return "nccl" if len(gpus - {b""}) == 2 else "gloo"


def join_pair(store: Store, backend: str, rank: int, timeout: timedelta) -> Any:
    """A bare backend, since torch would try to split a group off the trainer's default one."""
    prefixed = PrefixStore("group", store)
    if backend == "gloo":
        return dist.ProcessGroupGloo(prefixed, rank, 2, _TO_CONNECT)
    options: Any = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    return dist.ProcessGroupNCCL(prefixed, rank, 2, options)


def broadcast(group: Any, tensor: torch.Tensor, timeout: timedelta) -> Any:
    """Starts a broadcast from the trainer, and returns its work."""
    options = BroadcastOptions()
    options.rootRank = 0
    options.timeout = timeout
    return group.broadcast([tensor], options)
