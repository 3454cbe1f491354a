"""Mixtures of experts: their checkpoints, options, load and memory, and a trained one."""

import pytest
import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file, save_file
from support import tiny_models
from support.cli import generate, generate_with_stats, lockstep, plan
from support.layouts import varied_rows
from support.paths import ROOT, TRAINED_MOE
from support.reference import PROMPTS, check_bfloat16, check_chats, run_chats, run_tiny
from support.routing import expert_load
from support.tiny_models import edit_config, load_model, save_model

V2_LITE = ROOT / "bench/shapes/deepseek-v2-lite-3"


def refusal(folder, *args):
    return lockstep("generate", "-m", folder, *args, "-i", "-", input="x\n", status=2).stderr


def test_router_biases_stay_float32_in_a_bfloat16_engine(tmp_path):
    model = tiny_models.make_model("deepseek-v3")
    for bias in tiny_models.router_biases(model):
        bias += 100  # No choice changes, but bfloat16 would keep only steps of 0.5.
    model.save_pretrained(tmp_path)
    check_bfloat16("deepseek-v3", tmp_path, model, lambda env: run_tiny(tmp_path, env=env))


@pytest.mark.parametrize("name", ["deepseek-v2", "deepseek-v3", "qwen3-moe", "granite-moe"])
def test_both_spellings_load_from_files(name, tmp_path):
    model = save_model(name, tmp_path)
    path = tmp_path / "model.safetensors"
    assert not any(key.endswith("gate_up_proj") for key in load_file(path))
    expected = run_tiny(tmp_path)

    fused = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    assert any(key.endswith("gate_up_proj") for key in fused)
    save_file(fused, path)
    assert run_tiny(tmp_path, "--tp", 2, "--dp", 2, "--etp", 2) == expected


def test_qwen3s_published_name_for_the_number_of_experts(tiny_copy, tmp_path):
    tiny_copy("qwen3-moe")
    expected = run_tiny(tmp_path)
    edit_config(tmp_path, lambda config: config.update(num_experts=config.pop("num_local_experts")))
    assert run_tiny(tmp_path) == expected


def test_a_checkpoint_that_lacks_another_ranks_expert_is_refused(tiny_copy, tmp_path):
    tiny_copy("deepseek-v2")
    path, name = tmp_path / "model.safetensors", "model.layers.2.mlp.experts.10.up_proj.weight"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items() if key != name}, path)
    assert "model.layers.2.mlp.experts" in refusal(tmp_path, "--dp", 2)


@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("deepseek-v2", "--tp 2 --etp 4", "doesn't divide"),
        ("deepseek-v2", "--dp 3 --etp 2", "doesn't divide"),
        ("llama", "--tp 2 --etp 2", "has no experts"),
        ("llama", "--tp 2 --enable-eplb", "has no experts"),
        ("deepseek-v2", "--tp 2 --num-redundant-experts 2", "needs enable_eplb"),
        ("deepseek-v2", "--tp 2 --eplb-interval 5", "needs enable_eplb"),
        ("deepseek-v2", "--speculative-method mtp", "no multi-token-prediction layer"),
        ("llama", "--speculative-method mtp", "no multi-token-prediction layer"),
        ("llama", "--speculative-method none --num-speculative-tokens 2", "does not go with"),
    ],
)
def test_impossible_options_are_refused_with_the_reason(name, flags, cause, tiny_copy, tmp_path):
    tiny_copy(name)
    assert cause in refusal(tmp_path, *flags.split())


@pytest.mark.parametrize(
    ("name", "dp", "tp", "etp"),
    [("deepseek-v2", 1, 1, 1), ("deepseek-v3", 1, 3, 1), ("qwen3-moe-sparse", 2, 2, 2)],
)
def test_the_reported_load_is_that_of_transformers_routers(name, dp, tp, etp, tmp_path):
    model = save_model(name, tmp_path)
    rows = [{"prompt_token_ids": prompt} for prompt in PROMPTS]
    # With prompt log-probabilities, the last layer runs on every token too.
    flags = "--dtype float32 --prompt-logprobs 0 --max-tokens 1".split()
    layout = ("--dp", dp, "--tp", tp, "--etp", etp)
    _, stats = generate_with_stats(rows, tmp_path, "-m", tmp_path, *flags, *layout)

    expected = expert_load(model, PROMPTS)
    assert stats["expert_load"] == expected.tolist()
    per_rank = stats["expert_load_per_rank"]
    assert len(per_rank) == dp * tp // etp
    assert sum(per_rank) == expected.sum() and min(per_rank) > 0


class TestTheWidthsOfDeepSeekV2Lite:
    @pytest.mark.parametrize("layout", ["--tp 2", "--dp 2", "--tp 2 --etp 2"])
    def test_each_of_two_ranks_holds_half_of_the_experts(self, layout):
        layers, experts, matrices = 2, 64, 3
        routed_bytes = layers * experts * matrices * 2048 * 1408 * torch.bfloat16.itemsize
        (whole,) = plan(V2_LITE)["ranks"]
        assert whole["expert_bytes"] == pytest.approx(routed_bytes, rel=0.01)

        halves = plan(V2_LITE, *layout.split())["ranks"]
        assert len(halves) == 2
        for half in halves:
            assert half["expert_bytes"] == pytest.approx(routed_bytes / 2, rel=0.01)
            assert half["weight_bytes"] < whole["weight_bytes"] - 0.49 * routed_bytes

    @pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
    def test_the_cache_takes_576_values_per_token_and_layer(self, dtype, size):
        layout = ("--dp", 2, "--tp", 4, "--etp", 2)
        # At the model's own length, the eight caches would have to fit in the free memory.
        ranks = plan(V2_LITE, "--dtype", dtype, "--max-model-len", 64, *layout)["ranks"]
        assert [rank["kv_bytes_per_token"] for rank in ranks] == [576 * 3 * size] * 8

    @pytest.mark.long
    def test_dummy_weights_give_the_same_bits_on_two_ranks(self):
        flags = ("-m", V2_LITE, "--load-format", "dummy", "--seed", 1, "--max-model-len", 512)
        expected = generate(varied_rows(6), *flags)
        assert generate(varied_rows(6), *flags, "--tp", 2) == expected
        assert generate(varied_rows(6), *flags, "--dp", 2, "--etp", 2) == expected


@pytest.mark.long
def test_a_trained_model():
    folder = snapshot_download(TRAINED_MOE, allow_patterns=["*.json", "*.safetensors"])
    # The engine ends before the reference loads: each takes over 5 GB.
    rows = run_chats(folder, "--dtype", "float32", "--tp", 2, timeout=900)
    check_chats(TRAINED_MOE, folder, load_model(folder), rows)
