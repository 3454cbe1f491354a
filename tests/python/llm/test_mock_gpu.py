"""The package with a mock of the platform cuda, whose device's memory is the host's."""

import subprocess
import sys

import pytest
import torch
from support.mock_cuda import MOCK_GPU, MOCK_WITHOUT_A_DEVICE, without_plugins
from support.pretended_devices import CUDA, OTHER, pretend_tensors_are_on
from support.tiny_models import make_model

import lockstep


def use(env, monkeypatch):
    for name, value in env.items():
        monkeypatch.setenv(name, value)


@pytest.fixture
def on_device(monkeypatch):
    """Returns a function after which every tensor claims to be on that kind of device."""
    return lambda kind: pretend_tensors_are_on(kind, 1, monkeypatch)


@pytest.mark.parametrize("stored", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", ["qwen2", "deepseek-v3"])
def test_a_digest_of_device_tensors_equals_that_of_host_tensors(
    name, stored, on_device, monkeypatch
):
    # The experts are fused, and the matrices lie by columns.
    tensors = {
        name: value.t().contiguous().t() if value.ndim == 2 else value
        for name, value in make_model(name).state_dict().items()
    }
    wanted = lockstep.digest(tensors, stored)
    on_device(CUDA)
    use(MOCK_GPU, monkeypatch)
    assert lockstep.digest(tensors, stored) == wanted
    tensors["model.norm.weight"][3] += 1
    assert lockstep.digest(tensors, stored) != wanted


@pytest.mark.parametrize(
    ("env", "kind", "options", "cause"),
    [
        (
            MOCK_GPU,
            CUDA,
            {"quantization": "int8"},
            "int8 .* but lm_head.weight is on CUDA device 1",
        ),
        (MOCK_GPU, OTHER, {}, "host memory and CUDA devices, but lm_head.weight is on"),
        (MOCK_WITHOUT_A_DEVICE, CUDA, {}, "finds no device"),
    ],
)
def test_a_digest_names_what_it_cannot_read(env, kind, options, cause, on_device, monkeypatch):
    on_device(kind)
    use(env, monkeypatch)
    with pytest.raises(lockstep.InvalidArgument, match=cause):
        lockstep.digest({"lm_head.weight": torch.ones(4, 4)}, **options)


def test_a_digest_of_device_tensors_needs_the_plugin(tmp_path, monkeypatch):
    use(without_plugins(tmp_path), monkeypatch)
    program = f"""
from lockstep import _core
view = _core.Tensor.on_device(object(), 4096, "float32", [2, 2], [2, 1], ({CUDA}, 0))
_core.digest([_core.NamedTensor("lm_head.weight", view)], "auto", "none", "null", {{}})
"""
    errors = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True).stderr
    assert "lm_head.weight is on CUDA device 0, but this build lacks the plugin cuda" in errors


@pytest.mark.parametrize(
    ("options", "platform"), [({}, "cuda"), ({"dtype": "float32"}, "cpu"), ({"tp": 3}, "cpu")]
)
def test_the_platform_auto(options, platform, tiny_copy, tmp_path, monkeypatch, capfd):
    use(MOCK_GPU, monkeypatch)
    tiny_copy("qwen2")
    with lockstep.LLM(tmp_path, platform="auto", gpu_memory_utilization=0.5, **options) as llm:
        assert llm.plan()["platform"] == platform
        assert (llm.plan()["kernel_set"] == "mock") == (platform == "cuda")
    assert capfd.readouterr().err.count("the platform auto is") == 1
