"""Output files are equal, byte for byte, wherever the experts are and while they move."""

from dataclasses import replace

import pytest
from support.cli import generate
from support.kernel_sets import KERNEL_SETS
from support.layouts import Layout, check_layouts, varied_rows
from support.tiny_models import MOE, save_model

# With the single rank that check_layouts compares them with, these are seven.
MESHES = [
    Layout(dp=dp, tp=tp, etp=etp)
    for dp, tp, etp in [(1, 2, 1), (1, 2, 2), (2, 1, 1), (3, 1, 1), (2, 2, 4), (2, 4, 2)]
]

VARIANTS = [
    Layout(threads=2, chunk=13, eager=True),
    Layout(tp=3, etp=3, cramped=True, prefix_cache=False),
    Layout(dp=2, tp=2, etp=2, chunk=20, platform="strict"),
    Layout(dp=2, tp=4, etp=2, eager=True),
]

# Each job lasts for many intervals, so its tokens come before, during and after moves.
BALANCED = [
    Layout(tp=2, eplb_interval=3),
    Layout(dp=3, eplb_interval=1, redundant_experts=4, eager=True),
    Layout(dp=2, tp=2, etp=2, eplb_interval=4, redundant_experts=3, platform="strict"),
]


def check(name, dtype, kernel_set, layouts, folder):
    save_model(name, folder / "model")
    check_layouts(folder / "model", dtype, kernel_set, layouts, folder)


@pytest.mark.parametrize(("name", "dtype"), [("deepseek-v2", "bfloat16"), ("qwen3-moe", "float32")])
def test_meshes(name, dtype, tmp_path):
    check(name, dtype, KERNEL_SETS[-1], MESHES, tmp_path)


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_each_kernel_set(kernel_set, tmp_path):
    check("deepseek-v3", "float32", kernel_set, [Layout(dp=2, tp=2, etp=2, chunk=33)], tmp_path)


def test_eager_strict_chunked_and_preempted(tmp_path):
    check("deepseek-v3", "bfloat16", KERNEL_SETS[-1], VARIANTS, tmp_path)


def test_rebalancing(tmp_path):
    check("deepseek-v3", "bfloat16", KERNEL_SETS[-1], BALANCED, tmp_path)


def test_more_ranks_than_experts(tmp_path):
    check("qwen3-moe-sparse", "bfloat16", KERNEL_SETS[-1], [Layout(dp=2, tp=3)], tmp_path)


def test_dummy_experts_are_the_same_on_every_layout(tmp_path):
    save_model("deepseek-v3", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    flags = ("-m", tmp_path, "--load-format", "dummy", "--seed", 1)
    layout = ("--dp", 2, "--tp", 2, "--etp", 2)
    assert generate(varied_rows(5), *flags, *layout) == generate(varied_rows(5), *flags)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("name", MOE)
def test_every_family_on_every_mesh(name, dtype, kernel_set, tmp_path):
    spread = [mesh for mesh in MESHES if mesh.dp * mesh.tp > mesh.etp]
    balanced = [replace(mesh, eplb_interval=3, redundant_experts=3) for mesh in spread]
    check(name, dtype, kernel_set, MESHES + VARIANTS + balanced, tmp_path)
