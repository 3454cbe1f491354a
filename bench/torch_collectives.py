"""Times torch's Gloo by the method of `lockstep bench comm`, with fewer calls.

The arguments are a new file for the store, and sizes in bytes. bench/compare_comm.py starts it.
"""

import json
import os
import sys
import time
from statistics import median

import torch
import torch.distributed as dist

WARM_UP, CALLS = 5, 25


def measure(gathers: bool, size: int) -> float:
    """The slowest rank's median, in microseconds."""
    tensor = torch.empty(size // 4)
    gathered = torch.empty(dist.get_world_size() * tensor.numel())
    seconds = []
    for call in range(WARM_UP + CALLS):
        tensor.fill_(call)
        dist.barrier()
        start = time.perf_counter()
        if gathers:
            dist.all_gather_into_tensor(gathered, tensor)
        else:
            dist.all_reduce(tensor)
        seconds.append(time.perf_counter() - start)
    slowest = torch.tensor(median(seconds[WARM_UP:]))
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest) * 1e6


def main() -> None:
    store_file, *sizes = sys.argv[1:]
    torch.set_num_threads(1)
    rank, ranks = (int(os.environ[f"OMPI_COMM_WORLD_{name}"]) for name in ("RANK", "SIZE"))
    dist.init_process_group("gloo", f"file://{store_file}", rank=rank, world_size=ranks)
    results = [
        {"bytes": size, "all_reduce_us": measure(False, size), "all_gather_us": measure(True, size)}
        for size in map(int, sizes)
    ]
    if rank == 0:
        print(json.dumps({"results": results}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
