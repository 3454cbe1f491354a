"""python -m support.forked_ranks RANKS ARGUMENT...: runs pytest on each rank of a job.

The ranks get torchrun's variables. But they are forked once the trainer's libraries are imported,
which takes each of torchrun's processes longer than all of its checks.
"""

import os
import sys

import pytest
import torch.distributed.fsdp
import torch.multiprocessing
import transformers.models.llama.modeling_llama  # noqa: F401
from support.ranks import free_port


def run_rank(rank, arguments):
    os.environ["RANK"] = os.environ["LOCAL_RANK"] = str(rank)
    torch.set_num_threads(1)
    sys.exit(pytest.main(arguments))


def main(ranks, *arguments):
    port = free_port()
    os.environ.update(WORLD_SIZE=ranks, LOCAL_WORLD_SIZE=ranks)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", TORCHELASTIC_RESTART_COUNT="0")
    job = torch.multiprocessing.start_processes(
        run_rank, [list(arguments)], int(ranks), join=False, start_method="fork"
    )
    # The store must outlast every rank. Its thread starts only now, since a fork would lose it.
    _store = torch.distributed.TCPStore("127.0.0.1", port, is_master=True)
    while not job.join():
        pass


if __name__ == "__main__":
    main(*sys.argv[1:])
