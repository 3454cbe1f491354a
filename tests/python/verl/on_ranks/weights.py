"""Updates from each kind of trainer tensor, on any number of ranks."""

import random

import pytest
import torch
import torch.distributed as dist
from support import trainer
from support.trainer import checkpoint, identity, load_model, start
from torch.distributed.fsdp import FullyShardedDataParallel, StateDictType
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor

import lockstep

MESH = trainer.make_mesh()


@pytest.fixture(scope="module")
def from_disk():
    return trainer.identity_from_disk(MESH)


@pytest.fixture
def engine(from_disk):
    with start(MESH, load_format="dummy") as engine:
        assert engine.weights_digest() != from_disk[0]
        assert trainer.bits(engine) != from_disk[1]  # This also fills the prefix cache.
        yield engine


def test_the_engine_from_disk_is_the_same_on_every_rank_and_layout(from_disk):
    assert from_disk[0] == lockstep.digest(checkpoint())
    assert trainer.of_all_ranks(from_disk) == [from_disk] * MESH.size()
    alone = trainer.make_mesh(dp=MESH.size(), tp=1)["tp"]
    assert trainer.identity_from_disk(alone) == from_disk


@pytest.mark.parametrize("form", [dict, list, iter])
def test_fsdp2(engine, from_disk, form, monkeypatch):
    state = trainer.with_fsdp(load_model(), MESH).state_dict()
    monkeypatch.delattr(DTensor, "redistribute")  # Nothing is gathered.
    assert engine.update_weights_from_tensor(form(state.items())) == engine.weight_version == 1
    assert identity(engine) == from_disk


@pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::UserWarning")
def test_fsdp1(engine, from_disk):
    model = FullyShardedDataParallel(load_model(), device_id=torch.device("cpu"))
    with FullyShardedDataParallel.state_dict_type(model, StateDictType.SHARDED_STATE_DICT):
        state = model.state_dict()
    assert {type(tensor).__name__ for tensor in state.values()} == {"ShardedTensor"}
    engine.update_weights_from_tensor(state, load_format="direct")
    assert identity(engine) == from_disk


def test_plain_tensors(engine, from_disk):
    engine.update_weights_from_tensor(load_model().named_parameters())
    assert identity(engine) == from_disk


@pytest.mark.parametrize("seed", range(3))
def test_any_placement_in_any_order(engine, from_disk, seed):
    rng = random.Random(seed)
    state = []
    for name, tensor in checkpoint().items():
        placement = rng.choice([Replicate(), *map(Shard, range(tensor.ndim))])
        state.append((name, distribute_tensor(tensor, MESH, [placement], src_data_rank=None)))
    rng.shuffle(state)
    engine.update_weights_from_tensor(iter(state) if seed % 2 else state)
    assert identity(engine) == from_disk


@pytest.mark.parametrize("quantization", ["int8", "fp8"])
def test_rows_and_blocks_that_come_in_pieces(quantization):
    state = {
        name: distribute_tensor(tensor, MESH, [Shard(tensor.ndim - 1)], src_data_rank=None)
        for name, tensor in checkpoint().items()
    }
    with start(MESH, load_format="dummy", quantization=quantization) as engine:
        engine.update_weights_from_tensor(state)
        assert engine.weights_digest() == lockstep.digest(checkpoint(), quantization=quantization)


def test_ranks_that_hold_nothing(engine, from_disk):
    last = dist.DeviceMesh("cpu", [MESH.size() - 1])
    state = {
        name: distribute_tensor(tensor, last, [Shard(0)], src_data_rank=None)
        for name, tensor in checkpoint().items()
    }
    engine.update_weights_from_tensor(state)
    assert identity(engine) == from_disk


def test_released_weights_must_be_sent_again(engine, from_disk):
    state = trainer.with_fsdp(load_model(), MESH).state_dict()
    for _ in range(2):
        engine.release_memory_occupation()
        with pytest.raises(lockstep.NotServing):
            trainer.bits(engine)
        engine.resume_memory_occupation(["weights"])
        engine.update_weights_from_tensor(
            {n: t for n, t in state.items() if n != "model.norm.weight"}
        )
        engine.resume_memory_occupation(["kv_cache"])
        with pytest.raises(lockstep.NotServing, match="model.norm.weight"):
            trainer.bits(engine)
        engine.update_weights_from_tensor({"model.norm.weight": state["model.norm.weight"]})
        assert identity(engine) == from_disk
    engine.release_memory_occupation(["kv_cache"])
    engine.resume_memory_occupation()
    assert identity(engine) == from_disk
