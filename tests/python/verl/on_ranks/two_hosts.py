"""One engine on two hosts, with a rank on each."""

import os
import time

import torch.distributed as dist
from support import trainer
from torch.distributed.tensor import Shard, distribute_tensor

from lockstep import _core
from lockstep._verl import bootstrap
from lockstep._verl.options import verl_options

MESH = trainer.make_mesh()
ALONE = trainer.make_mesh(dp=2, tp=1)["tp"]


def test_the_ranks_are_on_different_networks():
    assert len(set(trainer.of_all_ranks(os.readlink("/proc/self/ns/net")))) == 2


def test_each_host_counts_its_ranks_if_the_launcher_does_not_tell(monkeypatch):
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    options = verl_options({"mem_fraction_static": 0.5}, [dist.get_rank()], nnodes=1)
    assert (options.threads, options.gpu_memory_utilization) == (_core.allowed_cpus(), 0.5)


def test_ranks_meet_whatever_their_counts_of_restarts_and_the_notes_of_the_dead(monkeypatch):
    monkeypatch.setenv("TORCHELASTIC_RESTART_COUNT", str(dist.get_rank()))
    board = bootstrap._Board("0,1/0")
    board.post("invitation", "old")
    board.post("old/1", {"network": "gone", "address": "10.0.0.2", "reply_to": "nobody"})
    dist.barrier()
    while dist.get_rank() == 0 and board.read("old/1")["reply_to"] == "nobody":
        time.sleep(0.01)  # Rank 1 is to answer the old invitation first.
    meeting = bootstrap.meet([0, 1], timeout=60)
    assert len(set(trainer.of_all_ranks((meeting.host, meeting.port, meeting.secret)))) == 1
    assert len(meeting.secret) == 32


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
