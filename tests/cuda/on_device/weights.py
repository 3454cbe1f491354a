"""Updates from a trainer's tensors on the device, their digest, and sleep."""

import pytest
import torch
from safetensors.torch import load_file
from support.device_models import IS_REHEARSAL, MODELS, PLATFORM
from support.platforms import rollouts, start

import lockstep

DEVICE = "cpu" if IS_REHEARSAL else "cuda"
# A dense model with a tied head, and one with experts.
CHOSEN = list(MODELS) if IS_REHEARSAL else ["heads-of-64", "latent-attention"]


@pytest.fixture(scope="module", params=CHOSEN)
def folder(request, saved):
    return saved(request.param)


@pytest.fixture(scope="module")
def on_host(folder):
    return {name: -value for name, value in load_file(folder / "model.safetensors").items()}


@pytest.fixture(scope="module")
def wanted(folder, on_host):
    with engine(folder) as llm:
        before = rollouts(llm)
        llm.update_weights(on_host)
        after = rollouts(llm)
    assert after != before
    return after


def engine(folder, **options):
    return start(folder, PLATFORM, dtype="bfloat16", **options)


def on_device(tensors):
    """Matrices lie by columns, so that strides count."""
    return {name: value.to(DEVICE).t().contiguous().t() for name, value in tensors.items()}


@pytest.mark.parametrize("given", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
def test_a_digest_is_the_same_on_the_device(on_host, given, stored):
    tensors = {name: value.to(given) for name, value in on_host.items()}
    assert lockstep.digest(on_device(tensors), stored) == lockstep.digest(tensors, stored)


@pytest.mark.parametrize("tp", [1, 2])
def test_an_update_and_both_levels_of_sleep(folder, on_host, wanted, tp):
    tensors = on_device(on_host)
    with engine(folder, tp=tp) as llm:
        rollouts(llm)  # So that there are graphs, which must outlast all this.
        llm.update_weights(tensors)
        assert llm.weights_digest() == lockstep.digest(on_host)
        assert rollouts(llm) == wanted

        llm.sleep(level=1)
        llm.wake_up()
        assert rollouts(llm) == wanted

        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(lockstep.NotServing):
            rollouts(llm)
        llm.update_weights(tensors)
        assert rollouts(llm) == wanted

        name = next(name for name in tensors if "mlp" in name)
        with pytest.raises(lockstep.InvalidArgument, match="holds NaN or infinity"):
            llm.update_weights(tensors | {name: tensors[name] / 0})
        assert rollouts(llm) == wanted


if not IS_REHEARSAL:

    def test_an_update_comes_after_the_work_on_the_trainers_stream(folder, on_host):
        source = on_device(on_host)
        tensors = {name: torch.zeros_like(value) for name, value in source.items()}
        torch.cuda.synchronize()
        with engine(folder) as llm, torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(1 << 30)  # Cycles, so the copies are late by half a second.
            for name, value in tensors.items():
                value.copy_(source[name])
            llm.update_weights(tensors)
            assert llm.weights_digest() == lockstep.digest(on_host)
