"""How memory is divided among the full, windowed and recurrent layers."""

import pytest
from support.cli import lockstep

from lockstep import LLM

SHARE = 0.001
LONG_CONTEXT = {"hf_overrides": {"max_position_embeddings": 1 << 20}, "max_model_len": 1 << 20}


def sizes(folder, **options):
    """The plan, the bytes of its full pool and of its other one, and what the share leaves."""
    with LLM(folder, max_num_seqs=4096, **options) as llm:
        plan = llm.plan()
    (rank,) = plan["ranks"]
    windows = plan["window_cache_tokens"] * rank["window_bytes_per_token"]
    bounded = windows + plan["recurrent_states"] * rank["state_bytes"]
    share = options.get("gpu_memory_utilization", 1) * plan["available_bytes"]
    room = share - rank["weight_bytes"] - rank["scratch_bytes"]
    return plan, plan["kv_cache_tokens"] * rank["kv_bytes_per_token"], bounded, room


@pytest.mark.parametrize("name", ["mistral-window", "gpt-oss", "qwen3.5"])
def test_the_caches_together_fill_their_share(name, tiny):
    _, full, bounded, room = sizes(tiny(name), gpu_memory_utilization=SHARE)
    assert 0.95 * room < full + bounded <= room


@pytest.mark.parametrize("name", ["gemma3", "qwen3.5"])
def test_a_context_that_does_not_fit_the_share_leaves_the_other_pool_its_half(name, tiny):
    plan, _, bounded, room = sizes(tiny(name), gpu_memory_utilization=SHARE, **LONG_CONTEXT)
    assert plan["kv_cache_tokens"] < plan["max_model_len"]
    assert 0.45 * room < bounded <= 0.5 * room


def test_by_default_they_leave_half_of_the_memory(tiny):
    wide = {"linear_key_head_dim": 512, "linear_value_head_dim": 512, "head_dim": 4096}
    plan, full, bounded, room = sizes(tiny("qwen3.5"), hf_overrides=wide, load_format="dummy")
    assert 0.49 * room < full + bounded <= 0.5 * room
    assert plan["max_running_samples"] == plan["recurrent_states"] < 4096


def test_kv_cache_tokens_bounds_the_other_pools(tiny):
    assert sizes(tiny("qwen3.5"), kv_cache_tokens=256)[0]["recurrent_states"] == 8
    assert sizes(tiny("mistral-window"), kv_cache_tokens=256)[0]["window_cache_tokens"] == 256


def test_windows_that_do_not_fit_are_refused(tiny):
    wide = '{"head_dim": 65536, "num_hidden_layers": 8}'
    flags = ["--hf-overrides", wide, "--max-num-seqs", 4096, "--kv-cache-tokens", 1_000_000]
    refusal = lockstep("info", "-m", tiny("mistral-window"), *flags, status=2).stderr
    assert "set kv_cache_tokens to" in refusal
