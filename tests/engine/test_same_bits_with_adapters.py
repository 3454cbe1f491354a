"""A request has the same bits alone, and among other adapters' and the base model's."""

import itertools

import pytest
from support import tiny_adapters
from support.cli import generate
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS
from support.layouts import ROWS, Layout, check_layouts, varied_rows
from support.mtp import FEW_TOKENS, Drafter
from support.paths import LONG
from support.tiny_adapters import save_adapters
from support.tiny_models import load_model, random_tokens, save_model

# check_layouts compares them with one rank that runs all rows at once.
ALONE_AND_MIXED = [Layout(tp=tp, batch=1) for tp in (1, 2, 3)] + [Layout(tp=2), Layout(tp=3)]
OTHERS = [
    Layout(threads=3, chunk=7, eager=True, prefix_cache=False),
    Layout(tp=5, threads=2, chunk=33, cramped=True),
    Layout(tp=2, dp=2, platform="strict", speculation="ngram", drafts=3),
    Layout(pp=3, tp=2, chunk=33, speculation="ngram", drafts=3),
]


def mixed_rows(names, count=ROWS if LONG else 24):
    """Neighbours differ in their adapter, and share prefixes. Some are easy to guess."""
    rows = varied_rows(count)
    for row in rows[::7]:
        row["logit_bias"] = FEW_TOKENS
    choices = [{"lora": name} for name in names] + [{}]
    return [row | choice for row, choice in zip(rows, itertools.cycle(choices))]


def check(model, folder, dtype, kernel_set, layouts, configs=tiny_adapters.CONFIGS, flags=()):
    flags = [*flags, *save_adapters(model, folder, configs)]
    check_layouts(folder / "model", dtype, kernel_set, layouts, folder, mixed_rows(configs), flags)


@pytest.mark.parametrize("kernel_set", KERNEL_SETS if LONG else KERNEL_SETS[-1:])
def test_alone_and_mixed(kernel_set, tmp_path):
    model = save_model("llama", tmp_path / "model")
    check(model, tmp_path, "bfloat16", kernel_set, ALONE_AND_MIXED)


@pytest.mark.parametrize(
    "flags", [[], pytest.param(["--quantization", "int8"], marks=pytest.mark.long)]
)
def test_chunked_preempted_and_speculating(flags, tmp_path):
    model = save_model("llama-biases", tmp_path / "model")
    dtype = "bfloat16" if flags else "float32"
    check(model, tmp_path, dtype, BEST_KERNEL_SET, OTHERS, flags=flags)


def test_with_shared_experts_and_a_prediction_layer(tmp_path):
    model = Drafter().save(tmp_path / "model").model
    configs = {"a": {"r": 5, "target_modules": ["q_b_proj", "o_proj", "lm_head"]}}
    layouts = [Layout(dp=2, tp=2, etp=2, speculation="mtp", drafts=2, eplb_interval=4)]
    check(model, tmp_path, "float32", BEST_KERNEL_SET, layouts, configs)


def test_loading_adapters_changes_no_bit_of_the_base_model(tmp_path):
    flags = save_adapters(save_model("llama", tmp_path), tmp_path)
    rows = mixed_rows(tiny_adapters.CONFIGS, 18)
    mixed = generate(rows, "-m", tmp_path, "--seed", 1, *flags)
    plain = generate(mixed_rows([], 18), "-m", tmp_path, "--seed", 1)
    assert [a == b for a, b in zip(mixed, plain, strict=True)] == ["lora" not in r for r in rows]


def test_scoring_returns_the_sampled_logprobs_exactly(tmp_path):
    flags = ["-m", tmp_path, *save_adapters(save_model("llama", tmp_path), tmp_path)]
    row = {"prompt_token_ids": random_tokens(40, seed=3), "lora": "patterns"}
    (sampled,) = generate([row], *flags, "--max-tokens", 30, "--ignore-eos", "--logprobs", 0)
    (output,) = sampled["outputs"]
    row["prompt_token_ids"] += output["token_ids"]
    (scored,) = generate([row], *flags, "--tp", 3, "--max-tokens", 0, "--prompt-logprobs", 0)
    assert scored["prompt_logprobs"][40:] == output["token_logprobs"]


@pytest.mark.long
def test_the_default_model(default_model, tmp_path):
    configs = {f"rank-{r}": {"r": r, "target_modules": "all-linear"} for r in (8, 16)}
    flags = save_adapters(load_model(default_model), tmp_path, configs, strength=0.1)
    rows = mixed_rows(configs, 18)
    check_layouts(
        default_model, "bfloat16", BEST_KERNEL_SET, ALONE_AND_MIXED, tmp_path, rows, flags
    )
