"""Windows, recurrent state and each family's own layers keep their bits on every layout."""

import pytest
from support.cli import lockstep
from support.kernel_sets import BEST_KERNEL_SET, SLOWER_KERNEL_SETS
from support.layouts import Layout, check_layouts, check_scoring
from support.paths import LONG
from support.tiny_models import CONFIGS

# The other tiny models only vary the configs of these.
FAMILIES = [
    *("mistral-window", "mixtral", "gemma2", "gemma3", "gpt-oss", "glm4-moe", "olmo2", "olmo3"),
    *("phi3", "phi4", "smollm3", "granite", "granite4", "qwen3-next", "qwen3.5", "qwen3.5-moe"),
]
EACH_CACHE = ["mistral-window", "gpt-oss", "qwen3.5"]
CHUNKED = Layout(tp=3, threads=2, chunk=50, prefix_cache=False, cramped=True)
LAYOUTS = [Layout(tp=2, cramped=True), CHUNKED, Layout(pp=2, chunk=50, cramped=True)]
MORE_LAYOUTS = [
    Layout(threads=2, batch=1, prefix_cache=False),
    Layout(chunk=7, eager=True),
    Layout(tp=2, dp=2, chunk=20, cramped=True, platform="strict"),
]


@pytest.mark.parametrize("name", CONFIGS if LONG else FAMILIES)
def test_each_family(name, tiny, tmp_path):
    layouts = LAYOUTS + (MORE_LAYOUTS if LONG or name in EACH_CACHE else [])
    check_layouts(tiny(name), "bfloat16", BEST_KERNEL_SET, layouts, tmp_path)


@pytest.mark.parametrize("name", EACH_CACHE)
@pytest.mark.parametrize("kernel_set", SLOWER_KERNEL_SETS)
def test_the_other_kernel_sets(name, kernel_set, tiny, tmp_path):
    check_layouts(tiny(name), "float32", kernel_set, [CHUNKED], tmp_path)


@pytest.mark.parametrize("name", EACH_CACHE)
def test_scoring_returns_the_sampled_logprobs_exactly(name, tiny):
    check_scoring(tiny(name))


def test_drafts_leave_a_windows_bits_alone(tiny, tmp_path):
    layout = Layout(chunk=33, cramped=True, speculation="ngram", drafts=3)
    check_layouts(tiny("gemma3"), "bfloat16", BEST_KERNEL_SET, [layout], tmp_path)


def test_experts_move_with_their_biases(tiny, tmp_path):
    layout = Layout(tp=2, dp=2, etp=2, eplb_interval=5, redundant_experts=3)
    check_layouts(tiny("gpt-oss"), "bfloat16", BEST_KERNEL_SET, [layout], tmp_path)


def test_a_recurrent_model_refuses_drafts(tiny):
    refusal = lockstep("info", "-m", tiny("qwen3.5"), "--speculative-method", "ngram", status=2)
    assert "cannot take back a wrong draft" in refusal.stderr
