"""Sliding windows: what configs mean by them, and the memory that they save."""

import pytest
from support.cli import lockstep, plan
from support.reference import errors, run_tiny
from support.tiny_models import edit_config, load_model, random_tokens, save_model, shape

from lockstep import LLM, SamplingParams

MIDDLE_SLIDES = {"layer_types": ["full_attention", "sliding_attention", "full_attention"]}
SWITCHED_ON = {"sliding_window": 20, "use_sliding_window": True}


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("mistral", {"sliding_window": 2}),
        ("mistral", {"sliding_window": 32, "use_sliding_window": False}),
        ("mistral", {"sliding_window": 257}),
        ("mistral", {"sliding_window": 33} | MIDDLE_SLIDES),
        ("mixtral", {"sliding_window": 20}),
        ("qwen3", SWITCHED_ON | MIDDLE_SLIDES),
        ("qwen3-moe", SWITCHED_ON),
        ("smollm3", SWITCHED_ON | {"layer_types": None}),
        ("gemma3", {"layer_types": None, "sliding_window_pattern": 3}),
    ],
    ids=str,
)
def test_a_window_means_what_it_does_to_transformers(name, change, tiny_copy, tmp_path):
    tiny_copy(name)
    edit_config(tmp_path, lambda config: config.update(change))
    assert plan(tmp_path)["sliding_window"] == change.get("sliding_window", 45)
    assert errors(load_model(tmp_path), run_tiny(tmp_path, "--dtype", "float32")).max() < 1e-4


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type is sigmoid"),
        ("gemma3", {"attn_logit_softcapping": 5.0}, "attn_logit_softcapping is not supported"),
        ("olmo3", {"rope_parameters": {"rope_theta": 5.0}}, "move its keys into an object"),
        ("granite4", {"layer_types": ["mamba"] * 3}, "Mamba layers are not supported"),
        ("qwen3", {"sliding_window": 20} | MIDDLE_SLIDES, "use_sliding_window is not set"),
    ],
)
def test_what_programs_read_differently_is_refused(name, change, cause, tiny_copy, tmp_path):
    tiny_copy(name)
    edit_config(tmp_path, lambda config: config.update(change))
    assert cause in lockstep("info", "-m", tmp_path, status=2).stderr


def test_mistral_has_a_window_by_default(tmp_path):
    save_model("mistral", tmp_path, max_position_embeddings=8192)
    edit_config(tmp_path, lambda config: config.pop("sliding_window"))
    assert plan(tmp_path)["sliding_window"] == load_model(tmp_path).config.sliding_window


def test_a_whole_window_and_the_default_kv_heads_match_transformers(tmp_path):
    save_model("mistral", tmp_path, sliding_window=1024, **shape(34, 33, 16, 8, 6))
    edit_config(tmp_path, lambda config: config.pop("num_key_value_heads"))
    assert plan(tmp_path)["sliding_window"] == 0
    assert errors(load_model(tmp_path), run_tiny(tmp_path, "--dtype", "float32")).max() < 1e-4


def test_a_window_that_no_sequence_outgrows_changes_no_bits(tmp_path):
    save_model("mistral", tmp_path, sliding_window=400)
    assert plan(tmp_path, "--max-model-len", 400)["sliding_window"] == 0
    assert run_tiny(tmp_path, "--max-model-len", 400) == run_tiny(tmp_path)


def test_the_kv_stops_growing_past_the_window(tiny):
    def peak_bytes(llm, new_tokens):
        params = SamplingParams(max_tokens=new_tokens, ignore_eos=True)
        llm.generate({"prompt_token_ids": random_tokens(10, seed=0)}, params, use_tqdm=False)
        (rank,), stats = llm.plan()["ranks"], llm.stats()
        return (
            stats["peak_kv_tokens"] * rank["kv_bytes_per_token"]
            + stats["peak_window_tokens"] * rank["window_bytes_per_token"]
        )

    with LLM(tiny("mistral-window"), speculative_method="none") as llm:
        short, past, far_past = (peak_bytes(llm, tokens) for tokens in (20, 150, 1000))
    assert 0 < short < past == far_past
