"""Whole engines on the emulator: near to transformers, and the same bytes on every layout."""

import json
from dataclasses import replace

import pytest
import torch
import transformers
from support import tiny_adapters, tiny_models, tiny_vlm
from support.cli import generate, lockstep, to_jsonl
from support.layouts import Layout, varied_rows
from support.mtp import FEW_TOKENS, Drafter
from support.paths import LONG
from support.reference import errors
from support.tiny_models import random_tokens

# Between them, these have every op.
FEW = ["llama", "qwen3", "deepseek-v3", "gemma2", "gpt-oss", "qwen3-next"]
MODELS = list(tiny_models.CONFIGS) if LONG else FEW
SCORING = "--logprobs 0 --prompt-logprobs 0 --ignore-eos --seed 1".split()
EMULATED = Layout(platform="cuda-emulator")


def assert_as_near_as_the_cpu(label, reference, run, emulator):
    """Each platform is measured on its own samples, against transformers in float32."""
    own, built_in = (errors(reference, run(*flags)).mean() for flags in (emulator, ()))
    print(f"{label}: mean error {own:.4f}, the CPU platform's {built_in:.4f}")
    assert own < 1.25 * built_in


@pytest.mark.parametrize("name", MODELS)
def test_it_is_as_near_to_transformers_as_the_cpu_platform(name, tiny, emulator):
    # Rounding may send a token to another expert, which moves the rest of its prompt. One long
    # prompt would then compare only the two platforms' luck.
    draws = 3 if LONG and name in tiny_models.MOE else 1
    # One token, both sides of a block's edge, and more than one span of keys.
    rows = [
        {"prompt_token_ids": random_tokens(length, length + 1000 * draw)}
        for draw in range(draws)
        for length in (1, 31, 33, 270)
    ]

    def run(*flags):
        return generate(rows, "-m", tiny(name), *SCORING, "--max-tokens", 8, *flags)

    assert_as_near_as_the_cpu(name, tiny_models.load_model(tiny(name)), run, emulator)


def short_rows():
    """Every style of sampling. The first row crosses a span's edge while it decodes."""
    rows = [row | {"max_tokens": 4} for row in varied_rows(6)]
    rows[0]["max_tokens"] = 9
    shared = rows[0]["prompt_token_ids"][:70]
    return [*rows, {"prompt_token_ids": [*shared, 5], "max_tokens": 3, "logprobs": 0}]


def run_layout(model, layout, rows, folder, *flags, env=None):
    stats = folder / "stats.json"
    options = ("-m", model, "-i", "-", "--seed", 5, "--stats", stats, *layout.flags(), *flags)
    text = lockstep("generate", *options, input=to_jsonl(rows), env=env, timeout=3600).stdout
    layout.check_counters(json.loads(stats.read_text()))
    assert text.count("\n") == len(rows)
    return text


def assert_same_bytes(model, changes, rows, folder, *flags):
    """The changed layouts also take the emulator's other schedule."""
    first = run_layout(model, EMULATED, rows, folder, *flags)
    for change in changes:
        layout, env = replace(EMULATED, **change), {"LOCKSTEP_EMULATOR_REVERSED": "1"}
        assert run_layout(model, layout, rows, folder, *flags, env=env) == first, change


@pytest.mark.parametrize(
    "name", MODELS if LONG else ["llama", "deepseek-v3", "gpt-oss", "qwen3-next"]
)
def test_equal_bytes_alone_in_a_batch_chunked_cached_and_on_three_ranks(
    name, tiny, emulator, tmp_path
):
    changes = [
        {"batch": 1, "prefix_cache": False},
        {"tp": 2, "chunk": 45},
        {"tp": 3, "eager": True},
        {"pp": 3, "tp": 2, "chunk": 100},
    ]
    assert_same_bytes(tiny(name), changes, short_rows(), tmp_path)


def test_equal_bytes_with_preemption_lookup_and_ranks_that_share_a_device(
    tiny, emulator, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOCKSTEP_EMULATOR_DEVICES", "1")
    repeating = {"logit_bias": FEW_TOKENS, "max_tokens": 40, "logprobs": 0, "n": 2}
    rows = [{"prompt_token_ids": random_tokens(40, 0) + [i]} | repeating for i in range(4)]
    changes = [{"cramped": True}, {"speculation": "ngram", "drafts": 3, "tp": 2}, {"pp": 2}]
    assert_same_bytes(tiny("llama-yarn"), changes, rows, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("name", ["gemma3", "mistral-window", "qwen3.5"])
def test_equal_bytes_with_windows_and_states_under_preemption(name, tiny, emulator, tmp_path):
    sampling = {"max_tokens": 40, "logprobs": 0, "ignore_eos": True, "n": 2}
    rows = [{"prompt_token_ids": random_tokens(40, 0) + [i]} | sampling for i in range(4)]
    assert_same_bytes(tiny(name), [{"cramped": True}], rows, tmp_path)


def few_rows():
    prefix = random_tokens(33, 0)
    common = {"logit_bias": FEW_TOKENS, "logprobs": 0, "ignore_eos": True}
    return [{"prompt_token_ids": [*prefix, i], "max_tokens": 4 + 3 * i} | common for i in range(4)]


def test_equal_bytes_with_experts_that_are_cut_shared_and_moved(tiny, emulator, tmp_path):
    # A full step of both replicas takes two rounds through the experts.
    change = {"dp": 2, "tp": 2, "etp": 2, "chunk": 30, "eplb_interval": 3, "redundant_experts": 2}
    assert_same_bytes(
        tiny("deepseek-v3-halves"), [change, {"dp": 2, "pp": 2}], few_rows(), tmp_path
    )


def test_equal_bytes_with_a_prediction_layer(emulator, tmp_path):
    Drafter().save(tmp_path / "model")
    changes = [{"speculation": "mtp", "drafts": 2, "dp": 2}]
    assert_same_bytes(tmp_path / "model", changes, few_rows(), tmp_path)


def prompt_scores(rows, *flags):
    scored = generate(rows, "--max-tokens", 0, "--prompt-logprobs", 0, *flags)
    return torch.tensor([value for row in scored for value in row["prompt_logprobs"][1:]])


def assert_near_and_the_same_on_two_ranks(rows, flags, emulator):
    exact = prompt_scores(rows, *flags, "--dtype", "float32")
    own = prompt_scores(rows, *flags, *emulator)
    assert (own - exact).abs().mean() < 1.5 * (prompt_scores(rows, *flags) - exact).abs().mean()
    chunked = ("--tp", 2, "--max-num-batched-tokens", 24)
    assert torch.equal(prompt_scores(rows, *flags, *emulator, *chunked), own)


# In the last two, several products take rows of one tensor, and share its adapter.
@pytest.mark.parametrize(
    ("model", "names"),
    [
        ("qwen2", ["all-linear", "patterns"]),
        ("qwen3.5", ["all-linear"]),
        pytest.param("phi3", ["all-linear"], marks=pytest.mark.long),
    ],
)
def test_adapters_in_one_batch(model, names, tiny, emulator, tmp_path):
    configs = {name: tiny_adapters.CONFIGS[name] for name in names}
    tiny_adapters.save_adapters(tiny_models.load_model(tiny(model)), tmp_path, configs)
    rows = [{"prompt_token_ids": random_tokens(30, 1)}]
    rows += [rows[0] | {"lora": name} for name in configs]
    modules = [word for name in configs for word in ("--lora-modules", f"{name}={tmp_path / name}")]
    assert_near_and_the_same_on_two_ranks(rows, ("-m", tiny(model), *modules), emulator)


def test_an_image(vlm, emulator, tmp_path):
    tiny_vlm.random_image(60, 50).save(tmp_path / "image.png")
    rows = [{"prompt": "<image>What is this?", "images": [str(tmp_path / "image.png")]}]
    flags = ("-m", vlm, "--allowed-local-media-path", tmp_path)
    assert_near_and_the_same_on_two_ranks(rows, flags, emulator)


def test_scoring_equals_sampling(tiny, emulator):
    flags = ("-m", tiny("qwen3-yarn"), *emulator)
    sampling = "-n 2 --temperature 0.7 --top-p 0.9 --max-tokens 12".split()
    prompt = random_tokens(250, 3)
    (row,) = generate([{"prompt_token_ids": prompt}], *SCORING, *sampling, *flags)
    for sample in row["outputs"]:
        scores = prompt_scores([{"prompt_token_ids": prompt + sample["token_ids"]}], *flags)
        assert torch.equal(scores[-12:], torch.tensor(sample["token_logprobs"]))


@pytest.mark.long
def test_the_default_models_trained_weights(default_model, emulator, tmp_path):
    story = (
        "The river runs past the old mill, and in the spring the water rises so high that the "
        "miller has to carry his sacks of flour up to the loft. The capital of France is"
    )
    rows = [{"prompt": story}, {"prompt": story + " Paris, and that of Italy is"}]
    flags = (*SCORING, "--temperature", 0, "--max-tokens", 3)
    reference = transformers.AutoModelForCausalLM.from_pretrained(
        default_model, dtype=torch.float32
    )

    def run(*platform):
        output = generate(rows, "-m", default_model, *flags, *platform, timeout=3600)
        assert "Rome" in output[1]["outputs"][0]["text"]
        return output

    assert_as_near_as_the_cpu("the default model", reference, run, emulator)
    flags = ("--logprobs", 0, "--temperature", 0, "--max-tokens", 2)
    changes = [{"batch": 1, "tp": 2}, {"tp": 3, "chunk": 24, "prefix_cache": False}]
    assert_same_bytes(default_model, changes, rows, tmp_path, *flags)
