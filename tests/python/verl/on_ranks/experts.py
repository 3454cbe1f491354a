"""Updates of a mixture of experts from a trainer's fused, sharded tensors."""

import pytest
from support import trainer
from support.trainer import checkpoint, identity, load_model, start
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

import lockstep

MESH = trainer.make_mesh()
MODEL = "deepseek-v3"


@pytest.fixture(scope="module")
def from_disk():
    found = trainer.identity_from_disk(MESH, MODEL)
    assert found[0] == lockstep.digest(checkpoint(MODEL))
    return found


@pytest.fixture(params=[1, MESH.size()], ids="etp{}".format)
def engine(request, from_disk):
    options = {"load_format": "dummy", "expert_tensor_parallel_size": request.param}
    with start(MESH, MODEL, **options) as engine:
        assert trainer.bits(engine) != from_disk[1]
        yield engine


def test_fsdp2_after_a_release(engine, from_disk, monkeypatch):
    state = trainer.with_fsdp(load_model(MODEL), MESH).state_dict()
    fused = state["model.layers.1.mlp.experts.gate_up_proj"]
    assert isinstance(fused, DTensor) and fused.ndim == 3
    monkeypatch.delattr(DTensor, "redistribute")  # Nothing is gathered.
    engine.release_memory_occupation()
    engine.resume_memory_occupation()
    engine.update_weights_from_tensor(state)
    assert identity(engine) == from_disk


# Shards of the rows cut through gate and up, and through each head's keys and values.
@pytest.mark.parametrize("dim", [-2, -1])
def test_shards_of_rows_and_of_columns(engine, from_disk, dim):
    state = {
        name: distribute_tensor(
            tensor, MESH, [Shard(max(tensor.ndim + dim, 0))], src_data_rank=None
        )
        for name, tensor in load_model(MODEL).state_dict().items()
    }
    engine.update_weights_from_tensor(state)
    assert identity(engine) == from_disk
