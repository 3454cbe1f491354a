"""An engine on the CUDA platform's emulator takes a trainer's shards from each rank's device."""

import pytest
import torch
from support import trainer
from support.paths import BUILD
from support.pretended_devices import CUDA, pretend_tensors_are_on
from support.trainer import checkpoint, identity, load_model, start
from torch.distributed.tensor import DTensor

import lockstep

MESH = trainer.make_mesh()
MODEL = "deepseek-v3"


def test_fsdp2_after_a_release(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    digest = lockstep.digest(checkpoint(MODEL))
    state = trainer.with_fsdp(load_model(MODEL), MESH).state_dict()
    with start(MESH, MODEL, device="cuda-emulator", base_gpu_id=0) as engine:
        from_disk = identity(engine)
        assert from_disk[0] == digest
        pretend_tensors_are_on(CUDA, MESH.get_rank(), monkeypatch)
        monkeypatch.delattr(DTensor, "redistribute")  # Nothing is gathered.
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(state)
        assert identity(engine) == from_disk

        broken = state | {"model.norm.weight": state["model.norm.weight"] * torch.inf}
        with pytest.raises(lockstep.InvalidArgument, match="holds NaN or infinity"):
            engine.update_weights_from_tensor(broken)
        assert engine.weights_digest() == digest
