"""Log-probabilities against transformers. Run with -s to see the errors."""

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.cli import generate, lockstep, plan
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS, using
from support.paths import LONG
from support.reference import (
    CONVERSATIONS,
    check_bfloat16,
    check_chats,
    errors,
    run_chats,
    run_tiny,
)
from support.tiny_models import edit_config, save_model


@pytest.mark.parametrize("name", tiny_models.CONFIGS)
def test_a_tiny_model_matches_over_the_whole_vocabulary(name, tmp_path):
    model = save_model(name, tmp_path)
    for kernel_set in KERNEL_SETS:
        rows = run_tiny(tmp_path, "--dtype", "float32", env=using(kernel_set))
        worst = errors(model, rows).max()
        print(f"{name}, {kernel_set}: largest error {worst:.1e}")
        assert worst < 1e-4


@pytest.mark.parametrize(
    "name",
    [
        "llama",
        "qwen2",
        "qwen3",
        "deepseek-v2",
        "qwen3-moe",
        "granite-moe",
        "gemma3",
        "gpt-oss",
        "qwen3.5",
    ],
)
def test_a_tiny_model_in_bfloat16_is_no_further_off_than_transformers(name, tmp_path):
    model = save_model(name, tmp_path)
    check_bfloat16(name, tmp_path, model, lambda env: run_tiny(tmp_path, env=env))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_sharded_half_precision_checkpoints_load_exactly(dtype, tmp_path):
    model = tiny_models.make_model("qwen3")
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(parameter.to(dtype))
    model.save_pretrained(tmp_path / "whole")
    model.to(dtype).save_pretrained(tmp_path / "shards", max_shard_size="100KB")
    assert len(list((tmp_path / "shards").glob("*.safetensors"))) > 3
    for compute in ("float32", "bfloat16"):
        expected = run_tiny(tmp_path / "whole", "--dtype", compute)
        assert run_tiny(tmp_path / "shards", "--dtype", compute, "--tp", 2) == expected


@pytest.mark.parametrize("name", ["llama3", "deepseek-v2"])
@pytest.mark.parametrize("type_key", ["rope_type", "type"])
def test_the_old_config_spelling_means_the_same(name, type_key, tiny_copy, tmp_path):
    def to_old_spelling(config):
        rope = config.pop("rope_parameters")
        config["rope_theta"] = rope.pop("rope_theta")
        rope[type_key] = rope.pop("rope_type")
        config["rope_scaling"] = rope
        config["torch_dtype"] = config.pop("dtype")

    tiny_copy(name)
    expected = run_tiny(tmp_path)
    edit_config(tmp_path, to_old_spelling)
    assert run_tiny(tmp_path) == expected


def test_a_tied_head_may_be_stored_under_either_name_or_both(tiny_copy, tmp_path):
    tiny_copy("llama")
    expected = run_tiny(tmp_path)
    path = tmp_path / "model.safetensors"
    tensors = load_file(path)
    embedding = tensors.pop("model.embed_tokens.weight").clone()
    tensors = {name: tensor.clone() for name, tensor in tensors.items()}

    save_file(tensors | {"lm_head.weight": embedding}, path)
    assert run_tiny(tmp_path) == expected
    tensors["model.embed_tokens.weight"] = embedding
    save_file(tensors | {"lm_head.weight": embedding.clone()}, path)
    assert run_tiny(tmp_path) == expected
    save_file(tensors | {"lm_head.weight": embedding + 1}, path)
    assert "they differ" in lockstep("generate", "-m", tmp_path, "x", status=2).stderr


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"num_hidden_layers": 2}, "has no tensor model.layers.2."),
        ({"num_hidden_layers": 4}, "lacks model.layers.3."),
        ({"intermediate_size": 130}, "but the config implies"),
        ({"num_key_value_heads": 4}, "no multiple of num_key_value_heads"),
        ({"hidden_size": "wide"}, "hidden_size: expected an integer"),
        ({"max_position_embeddings": 2**24, "num_hidden_layers": 4096}, "set max_model_len to"),
        ({"hidden_act": "gelu"}, "the activation gelu"),
        ({"rope_parameters": {"rope_type": "dynamic"}}, "the rope type dynamic"),
        ({"layer_types": ["sliding_attention"] * 3}, "sliding_window is not set"),
        ({"layer_types": ["linear_attention"] * 3}, "layer_types has linear_attention"),
        ({"layer_types": ["sliding_attention"] * 2}, "layer_types has 2 entries"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised with awq"),
    ],
)
def test_a_config_that_cannot_be_honoured_is_refused(change, cause, tiny_copy, tmp_path):
    tiny_copy("qwen2")
    edit_config(tmp_path, lambda config: config.update(change))
    assert cause in lockstep("generate", "-m", tmp_path, "--tp", 2, "x", status=2).stderr


def test_a_nan_weight_is_refused_at_the_start(tmp_path):
    model = tiny_models.make_model("qwen2")
    model.model.layers[1].mlp.up_proj.weight.data[-1, -1] = torch.nan
    model.save_pretrained(tmp_path)
    refusal = lockstep("generate", "-m", tmp_path, "--tp", 2, "x", status=2).stderr
    assert "on rank 1: model.layers.1.mlp.up_proj.weight holds NaN" in refusal


def test_an_overflow_fails_its_request_alone(tmp_path):
    model = tiny_models.make_model("llama-biases")
    # Only token 7 has anything in the first column, which the norm's weight takes past infinity.
    model.model.embed_tokens.weight.data[:, 0] = 0
    model.model.embed_tokens.weight.data[7, 0] = 100
    model.model.layers[0].input_layernorm.weight.data[0] = 3e38
    model.save_pretrained(tmp_path)
    # The second request gets the block that the first has filled with NaN.
    rows = [{"prompt_token_ids": [7] * 20}, {"prompt_token_ids": [5]}]
    flags = ["-m", tmp_path, "--max-num-seqs", 1, "--temperature", 0, "--max-tokens", 2]
    broken, sound = generate(rows, *flags, status=1)
    assert "NaN" in broken["error"]
    assert sound["outputs"] == generate(rows[1:], *flags)[0]["outputs"]


@pytest.fixture(scope="module")
def reference(default_model):
    return transformers.AutoModelForCausalLM.from_pretrained(default_model, dtype=torch.float32)


class TestTheDefaultModel:
    def test_float32(self, default_model, reference):
        rows = run_chats(default_model, "--dtype", "float32", "--tp", 2)
        check_chats("the default model", default_model, reference, rows)

    def test_bfloat16(self, default_model, reference):
        """Without AVX512-BF16, transformers takes a minute over the long conversation."""

        def run(env):
            return run_chats(
                default_model, conversations=CONVERSATIONS[: 4 if LONG else 2], env=env
            )

        kernel_sets = KERNEL_SETS if LONG else [BEST_KERNEL_SET]
        check_bfloat16("the default model", default_model, reference, run, kernel_sets)

    def test_each_rank_holds_only_its_share(self, default_model):
        def weight_bytes(tp):
            return [rank["weight_bytes"] for rank in plan(default_model, "--tp", tp)["ranks"]]

        (whole,) = weight_bytes(1)
        assert whole < 1.01 * (default_model / "model.safetensors").stat().st_size
        assert max(weight_bytes(3)) < 1.01 * whole / 3
