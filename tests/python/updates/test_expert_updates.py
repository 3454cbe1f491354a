"""Experts update in both spellings, wherever they are."""

import random

import pytest
import torch
from safetensors.torch import load_file
from support.llm import assert_serves, bits
from support.paths import LONG
from support.tiny_models import load_model, save_model

from lockstep import LLM, InvalidArgument, NotServing, digest

MESHES = [(1, 1, 1), (1, 3, 1), (2, 2, 2), *([(1, 2, 2), (3, 1, 1), (2, 4, 2)] if LONG else [])]
EXPERTS = "model.layers.2.mlp.experts"


def start(folder, dp, tp, etp, **options):
    sizes = {"data_parallel_size": dp, "tensor_parallel_size": tp}
    return LLM(folder, **sizes, expert_tensor_parallel_size=etp, **options)


@pytest.fixture(scope="module")
def fused_b(moe_b):
    state = load_model(moe_b.folder).state_dict()
    assert f"{EXPERTS}.gate_up_proj" in state and f"{EXPERTS}.0.up_proj.weight" in moe_b.tensors
    return state


@pytest.mark.parametrize("mesh", MESHES, ids=str)
def test_updating_equals_starting_from_there(moe_a, moe_b, fused_b, mesh):
    shuffled = list(moe_a.tensors.items())
    random.Random(0).shuffle(shuffled)
    with start(moe_a.folder, *mesh) as llm:
        assert_serves(llm, moe_a)
        llm.update_weights(fused_b)
        assert_serves(llm, moe_b)
        llm.sleep(level=2)
        llm.update_weights(iter(shuffled))
        llm.wake_up()
        assert_serves(llm, moe_a)
        llm.update_weights_from_disk(moe_b.folder)
        assert_serves(llm, moe_b)


@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize(
    "name", ["deepseek-v2", "deepseek-v3", "qwen3-moe", "granite-moe", "mixtral", "gpt-oss"]
)
def test_a_live_state_dict_has_the_digest_and_the_bits_of_its_file(name, dtype, tmp_path):
    state = save_model(name, tmp_path).state_dict()
    expected = digest(load_file(tmp_path / "model.safetensors"), dtype)
    assert digest(state, dtype) == expected
    with LLM(tmp_path, dtype=dtype) as llm:
        assert llm.weights_digest() == expected
        from_file = bits(llm)
    with start(tmp_path, 1, 2, 1, dtype=dtype, load_format="dummy") as llm:
        llm.update_weights(state)
        assert (llm.weights_digest(), bits(llm)) == (expected, from_file)


def test_the_digest_tells_experts_apart(moe_b, fused_b):
    name = f"{EXPERTS}.down_proj"
    assert digest(fused_b) == moe_b.digest
    assert digest(fused_b | {name: fused_b[name].roll(1, 0)}) != moe_b.digest


def test_one_expert_may_come_alone_and_be_the_only_one_missing(moe_a, moe_b):
    name = f"{EXPERTS}.14.up_proj.weight"
    with start(moe_a.folder, 2, 1, 1) as llm:
        llm.update_weights({name: moe_b.tensors[name]})
        assert llm.weights_digest() == digest(moe_a.tensors | {name: moe_b.tensors[name]})

        llm.sleep(level=2)
        llm.update_weights({key: value for key, value in moe_b.tensors.items() if key != name})
        llm.wake_up()
        with pytest.raises(NotServing, match=EXPERTS):
            bits(llm)
        llm.update_weights({name: moe_b.tensors[name]})
        assert_serves(llm, moe_b)


def test_a_faulty_expert_leaves_the_old_version(moe_a, moe_b, fused_b):
    gate_up, down = f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"
    spoilt = fused_b[down].clone()
    spoilt[-1, -1, -1] = torch.nan
    faults = [
        {gate_up: fused_b[gate_up][:-1]},
        {down: torch.cat([fused_b[down], fused_b[down][:1]])},
        {gate_up: fused_b[gate_up].transpose(1, 2)},
        {down: spoilt},
        {f"{EXPERTS}.15.down_proj.weight": fused_b[down][0]},
        {f"{EXPERTS}.3.down_proj.weight": fused_b[down][3]},  # It is in the fused tensor too.
    ]
    with start(moe_a.folder, 2, 1, 1) as llm:
        for fault in faults:
            with pytest.raises(InvalidArgument, match=EXPERTS):
                llm.update_weights(fused_b | fault)
            assert_serves(llm, moe_a)
