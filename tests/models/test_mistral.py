"""Where Mistral's config means something else than Llama's."""

import pytest
from support.cli import lockstep
from support.reference import errors, run_tiny
from support.tiny_models import edit_config, load_model, save_model, shape


@pytest.mark.parametrize(
    "change",
    [
        {"sliding_window": 1023},
        {"sliding_window": 16, "use_sliding_window": False},
        {"sliding_window": 1024, "rope_parameters": {"rope_type": "linear", "factor": 2.0}},
    ],
    ids=str,
)
def test_a_window_that_a_request_could_outgrow_is_refused(change, tiny_copy, tmp_path):
    tiny_copy("mistral")
    edit_config(tmp_path, lambda config: config.update(change))
    refusal = lockstep("info", "-m", tmp_path, status=2).stderr
    assert f"sliding_window is {change['sliding_window']}," in refusal


def test_the_default_window_is_refused(tmp_path):
    save_model("mistral", tmp_path, max_position_embeddings=8192)
    edit_config(tmp_path, lambda config: config.pop("sliding_window"))
    window = load_model(tmp_path).config.sliding_window
    refusal = lockstep("info", "-m", tmp_path, status=2).stderr
    assert f"sliding_window is {window} by default" in refusal


def test_a_whole_window_and_the_default_kv_heads_match_transformers(tmp_path):
    save_model("mistral", tmp_path, sliding_window=1024, **shape(34, 33, 16, 8, 6))
    edit_config(tmp_path, lambda config: config.pop("num_key_value_heads"))
    assert errors(load_model(tmp_path), run_tiny(tmp_path, "--dtype", "float32")).max() < 1e-4
