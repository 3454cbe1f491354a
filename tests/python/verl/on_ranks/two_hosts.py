"""One engine on two hosts, with a rank on each."""

import os

import torch.distributed as dist
from support import trainer
from torch.distributed.tensor import Shard, distribute_tensor

MESH = trainer.make_mesh()
ALONE = trainer.make_mesh(dp=2, tp=1)["tp"]


def test_the_ranks_are_on_different_networks():
    assert len(set(trainer.of_all_ranks(os.readlink("/proc/self/ns/net")))) == 2


def test_shards_reach_an_engine_across_hosts_and_one_on_each():
    state = {
        name: distribute_tensor(tensor, MESH, [Shard(tensor.ndim - 1)], src_data_rank=None)
        for name, tensor in trainer.checkpoint().items()
    }
    from_disk = trainer.identity_from_disk(ALONE)
    for mesh in (MESH, ALONE):
        with trainer.start(mesh, nnodes=mesh.size(), load_format="dummy") as engine:
            engine.release_memory_occupation()
            engine.resume_memory_occupation()
            engine.update_weights_from_tensor(state)
            assert trainer.identity(engine) == from_disk
    dist.barrier()
