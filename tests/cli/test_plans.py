"""What `lockstep info` works out from config.json alone."""

import json
import re

import pytest
from support.cli import generate, lockstep, plan
from support.mock_cuda import MOCK_WITHOUT_A_DEVICE
from support.paths import ROOT

SHAPES = ROOT / "bench/shapes"
ROOMY = ("--device-memory", 10_000)

# The bytes of all tensors in each model's files on the hub. DeepSeek's hold its prediction layer,
# of 15 GB, which an engine loads only to speculate with it.
PUBLISHED = {
    "deepseek-v3": (688_574_839_360, ("--speculative-method", "mtp")),
    "qwen3-235b-a22b": (470_187_269_120, ()),
    "gpt-oss-120b": (65_248_815_744, ()),
}

# Each keeps one layer of every kind, with all its experts.
CUTS = {
    "deepseek-v3": {"num_hidden_layers": 2, "first_k_dense_replace": 1},
    "qwen3-235b-a22b": {"num_hidden_layers": 2},
    "gpt-oss-120b": {
        "num_hidden_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"],
    },
}


def layouts(model, devices, *flags, **options):
    printed = lockstep("info", "--json", "-m", model, "--devices", devices, *flags, **options)
    return {
        tuple(one[f"{axis}_parallel_size"] for axis in ("data", "pipeline", "tensor")): one
        for one in json.loads(printed.stdout)["layouts"]
    }


@pytest.mark.parametrize("name", PUBLISHED)
def test_the_planned_weights_have_the_published_size(name):
    published, flags = PUBLISHED[name]
    (rank,) = plan(SHAPES / name, *ROOMY, *flags)["ranks"]
    print(f"{name}: {rank['weight_bytes'] / published:.4f} of the published size")
    assert rank["weight_bytes"] == pytest.approx(published, rel=0.02)


@pytest.mark.long
@pytest.mark.serial
@pytest.mark.parametrize("name", CUTS)
def test_a_cut_at_full_width_runs_with_the_same_bits_on_two_ranks(name):
    """DeepSeek's takes 17 GB."""
    flags = [
        "-m",
        SHAPES / name,
        "--load-format",
        "dummy",
        "--hf-overrides",
        json.dumps(CUTS[name]),
    ]
    flags += ["--max-model-len", 256, "--max-num-batched-tokens", 32, "--seed", 1]
    rows = [{"prompt_token_ids": list(range(5, 45)), "n": 2, "max_tokens": 3, "logprobs": 0}]
    (whole,) = generate(rows, *flags, "--ignore-eos", timeout=1800)
    assert [len(sample["token_logprobs"]) for sample in whole["outputs"]] == [3, 3]
    # Ranks on one host get equal shares of its memory, and DeepSeek's two layers differ widely.
    layout = "--tp" if name == "deepseek-v3" else "--pp"
    assert generate(rows, *flags, "--ignore-eos", layout, 2, timeout=1800) == [whole]


def test_stages_divide_the_layers_and_the_head_counts_with_the_last():
    whole = plan(SHAPES / "smollm2-135m")["ranks"][0]
    first, last = plan(SHAPES / "smollm2-135m", "--pp", 2)["ranks"]
    # The head is as large as 8 of the 30 layers, and is the embedding too.
    assert [(rank["first_layer"], rank["layers"]) for rank in (first, last)] == [(0, 19), (19, 11)]
    assert first["kv_bytes_per_token"] + last["kv_bytes_per_token"] == whole["kv_bytes_per_token"]
    held_twice = first["weight_bytes"] + last["weight_bytes"] - whole["weight_bytes"]
    assert held_twice == pytest.approx(2 * 49152 * 576, rel=1e-3)


def test_the_traffic_is_that_of_the_models_dimensions():
    hidden, inner, layers, vocabulary = 576, 1536, 30, 49152
    found = {key: one["traffic"] for key, one in layouts(SHAPES / "smollm2-135m", 2).items()}
    nothing = {"tensor_bytes": 0, "expert_bytes": 0, "pipeline_bytes": 0, "exchanges": 0}
    # A layer gathers its heads and its inner values in BF16, and two results in FP32.
    gathered = layers * (2 * (hidden + inner) + 2 * 4 * hidden)
    ends = 2 * 4 * hidden + 4 * vocabulary // 2
    assert found == {
        (2, 1, 1): nothing,
        (1, 2, 1): nothing | {"pipeline_bytes": 4 * hidden, "exchanges": 2},
        (1, 1, 2): nothing | {"tensor_bytes": gathered + ends, "exchanges": 4 * layers + 2},
    }
    # In each of two layers, half of a token's 6 experts are on the other rank.
    shared = plan(SHAPES / "deepseek-v2-lite-3", "--dp", 2, *ROOMY)["traffic"]
    assert shared == nothing | {"expert_bytes": 2 * 3 * (2 + 4) * 2048, "exchanges": 4}


def test_each_listed_layout_has_the_plan_that_it_has_alone(tiny):
    model, flags = tiny("deepseek-v3"), ("--device-memory", 1)
    listed = layouts(model, 6, *flags)
    assert len(listed) == 9
    assert "the model has only 3 layers" in listed.pop((1, 6, 1))["obstacle"]
    whole = plan(model)["ranks"][0]
    for (dp, pp, tp), one in listed.items():
        assert one.pop("obstacle") is None
        assert one == plan(model, "--dp", dp, "--pp", pp, "--tp", tp, *flags)
        assert sum(rank["expert_bytes"] for rank in one["ranks"]) == whole["expert_bytes"]
    assert list(layouts(model, 6, "--tp", 3, *flags)) == [(2, 1, 3), (1, 2, 3)]


def test_a_host_without_a_gpu_plans_for_some():
    model, no_gpu = SHAPES / "qwen3-8b", {"env": MOCK_WITHOUT_A_DEVICE}
    flags = ("--platform", "cuda", "--max-model-len", 4096)
    lockstep("info", "-m", model, *flags, status=2, **no_gpu)
    listed = layouts(model, 2, *flags, "--device-memory", 16, **no_gpu)
    assert "does not fit in memory" in listed.pop((2, 1, 1))["obstacle"]
    for one in listed.values():
        taken = (
            rank["weight_bytes"]
            + rank["scratch_bytes"]
            + one["kv_cache_tokens"] * rank["kv_bytes_per_token"]
            for rank in one["ranks"]
        )
        assert 0.89 * 16e9 < max(taken) <= 0.9 * 16e9
    small = lockstep("info", "-m", model, *flags, "--devices", 2, "--device-memory", 4, **no_gpu)
    assert "No layout fits" in small.stdout


def test_the_text_shows_windows_states_and_stages(tiny):
    def text(name, *flags):
        return lockstep("info", "-m", tiny(name), *flags).stdout

    assert re.search(r"window cache +up to \d+ tokens.*in windows", text("gpt-oss"), re.DOTALL)
    assert re.search(r"states +up to \d+.*a state", text("qwen3.5"), re.DOTALL)
    assert re.search(
        r"DP 1 x PP 2 x TP 1.* between stages.* layers", text("llama", "--pp", 2), re.DOTALL
    )
    assert re.search(
        r"3 of 3 fit.*DP +PP +TP .* states", text("qwen3.5", "--devices", 2), re.DOTALL
    )


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--devices", 0), "devices is 0"),
        (("--devices", 4, "--tp", 3), "no layout of 4 devices"),
        (("--devices", 2, "--enable-eplb"), "has no experts"),
        (("--device-memory", 0), "--device-memory is in GB"),
    ],
)
def test_bad_questions_are_refused(flags, cause):
    assert cause in lockstep("info", "-m", SHAPES / "smollm2-135m", *flags, status=2).stderr
