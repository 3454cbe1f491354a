"""Output files are equal, byte for byte, wherever the experts are and while they move."""

from dataclasses import replace

import pytest
from support.cli import generate
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS
from support.layouts import Layout, check_layouts, varied_rows
from support.tiny_models import MOE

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
    Layout(dp=2, pp=3, chunk=33, cramped=True),
]

# Each job lasts for many intervals, so its tokens come before, during and after moves.
BALANCED = [
    Layout(tp=2, eplb_interval=3),
    Layout(dp=3, eplb_interval=1, redundant_experts=4, eager=True),
    Layout(dp=2, tp=2, etp=2, eplb_interval=4, redundant_experts=3, platform="strict"),
    Layout(dp=2, pp=2, tp=2, etp=2, eplb_interval=4, redundant_experts=3, platform="strict"),
]


@pytest.fixture
def check(tiny, tmp_path):
    def run(name, dtype, layouts, kernel_set=BEST_KERNEL_SET):
        check_layouts(tiny(name), dtype, kernel_set, layouts, tmp_path)

    return run


@pytest.mark.parametrize(("name", "dtype"), [("deepseek-v2", "bfloat16"), ("qwen3-moe", "float32")])
def test_meshes(name, dtype, check):
    check(name, dtype, MESHES)


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_each_kernel_set(kernel_set, check):
    check("deepseek-v3", "float32", [Layout(dp=2, tp=2, etp=2, chunk=33)], kernel_set)


def test_eager_strict_chunked_and_preempted(check):
    check("deepseek-v3", "bfloat16", VARIANTS)


def test_rebalancing(check):
    check("deepseek-v3", "bfloat16", BALANCED)


def test_more_ranks_than_experts(check):
    check("qwen3-moe-sparse", "bfloat16", [Layout(dp=2, tp=3)])


def test_dummy_experts_are_the_same_on_every_layout(tiny_copy, tmp_path):
    tiny_copy("deepseek-v3")
    (tmp_path / "model.safetensors").unlink()
    flags = ("-m", tmp_path, "--load-format", "dummy", "--seed", 1)
    layout = ("--dp", 2, "--tp", 2, "--etp", 2)
    assert generate(varied_rows(5), *flags, *layout) == generate(varied_rows(5), *flags)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize("name", MOE)
def test_every_family_on_every_mesh(name, kernel_set, check):
    # Each family meets both dtypes, and so does each kernel set.
    dtype = ("bfloat16", "float32")[(list(MOE).index(name) + KERNEL_SETS.index(kernel_set)) % 2]
    spread = [mesh for mesh in MESHES if mesh.dp * mesh.tp > mesh.etp]
    balanced = [replace(mesh, eplb_interval=3, redundant_experts=3) for mesh in spread]
    check(name, dtype, MESHES + VARIANTS + balanced, kernel_set)
