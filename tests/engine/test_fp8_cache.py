"""--kv-cache-dtype fp8. tests/cpu compares its attention with the plain one, bit for bit."""

import json

import pytest
from support.cli import lockstep
from support.kernel_sets import BEST_KERNEL_SET, SLOWER_KERNEL_SETS
from support.layouts import Layout, check_layouts
from support.paths import ROOT
from support.reference import errors, run_tiny
from support.tiny_models import save_model

FP8 = ("--kv-cache-dtype", "fp8")
CHUNKED = Layout(tp=3, threads=2, chunk=50, prefix_cache=False, cramped=True)


@pytest.mark.parametrize("name", ["llama", "deepseek-v3", "gpt-oss"])
def test_the_bits_are_the_same_on_every_layout(name, tiny, tmp_path):
    layouts = [CHUNKED, Layout(pp=2, chunk=7)]
    check_layouts(tiny(name), "bfloat16", BEST_KERNEL_SET, layouts, tmp_path, flags=FP8)


@pytest.mark.parametrize("kernel_set", SLOWER_KERNEL_SETS)
def test_the_other_kernel_sets(kernel_set, tiny, tmp_path):
    check_layouts(tiny("deepseek-v3"), "bfloat16", kernel_set, [CHUNKED], tmp_path, flags=FP8)


def test_a_tiny_model_is_near_transformers_but_not_the_same(tmp_path):
    model = save_model("llama-biases", tmp_path)
    exact = errors(model, run_tiny(tmp_path)).mean()
    assert exact < errors(model, run_tiny(tmp_path, *FP8)).mean() < 0.05


def test_it_takes_half_the_memory():
    plain, fp8 = (
        json.loads(
            lockstep("info", "-m", ROOT / "bench/shapes/qwen3-0.6b", "--json", *flags).stdout
        )["plan"]["ranks"][0]
        for flags in [(), FP8]
    )
    assert 2 * fp8["kv_bytes_per_token"] == plain["kv_bytes_per_token"]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--dtype", "float32"], "needs the dtype bfloat16"),
        (["--platform", "cuda", "--device-memory", "80"], "has no KV cache in fp8"),
    ],
)
def test_what_cannot_honour_it_refuses_it(flags, cause, tiny):
    assert cause in lockstep("info", "-m", tiny("llama"), *FP8, *flags, status=2).stderr
