from dataclasses import dataclass
from pathlib import Path

import pytest
from support.llm import bits

from lockstep import LLM


@dataclass
class Version:
    """A tiny model's checkpoint, and what an engine that starts from it gives."""

    folder: Path
    tensors: dict
    bits: list
    digest: str


def make_version(folder, seed, model="qwen2"):
    # Not at the top, which xdist's controller would run too, before it starts its workers.
    import torch
    from safetensors.torch import load_file, save_file
    from support import tiny_models

    tiny_models.save_model(model, folder)
    generator = torch.Generator().manual_seed(seed)
    # Multiples of 1/256 below 1 are the same in every dtype.
    tensors = {
        name: torch.randint(-100, 100, tensor.shape, generator=generator) / 256
        for name, tensor in load_file(folder / "model.safetensors").items()
    }
    save_file(tensors, folder / "model.safetensors")
    with LLM(folder) as llm:
        return Version(folder, tensors, bits(llm), llm.weights_digest())


@pytest.fixture(scope="session")
def a(tmp_path_factory):
    return make_version(tmp_path_factory.mktemp("a"), seed=1)


@pytest.fixture(scope="session")
def b(tmp_path_factory, a):
    version = make_version(tmp_path_factory.mktemp("b"), seed=2)
    assert version.bits != a.bits and version.digest != a.digest
    return version


@pytest.fixture(scope="session")
def moe_a(tmp_path_factory):
    return make_version(tmp_path_factory.mktemp("moe_a"), seed=1, model="deepseek-v3")


@pytest.fixture(scope="session")
def moe_b(tmp_path_factory, moe_a):
    version = make_version(tmp_path_factory.mktemp("moe_b"), seed=2, model="deepseek-v3")
    assert version.bits != moe_a.bits and version.digest != moe_a.digest
    return version


@pytest.fixture
def llm(a):
    """Two ranks that serve `a`."""
    with LLM(a.folder, tensor_parallel_size=2) as engine:
        yield engine
