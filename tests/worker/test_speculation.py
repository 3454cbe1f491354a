"""Drafts are those of a reference, and change no bit of the output."""

import json

import pytest
import torch
from support import tiny_models
from support.cli import generate_with_stats, lockstep
from support.kernel_sets import BEST_KERNEL_SET, KERNEL_SETS, using
from support.layouts import Layout, check_layouts, varied_rows
from support.llm import run
from support.mtp import FEW_TOKENS, Drafter
from support.paths import BIN
from support.tiny_models import random_tokens, save_model


@pytest.mark.parametrize("name", ["deepseek-v3", "deepseek-v3-halves"])
def test_the_mtp_layer_matches_the_reference(name, tmp_path):
    tokens = random_tokens(300, seed=4)
    expected = Drafter(name).save(tmp_path).logprobs(tokens)
    for kernel_set in KERNEL_SETS:
        printed = run(BIN / "draft_driver", tmp_path, *tokens, env=using(kernel_set)).stdout
        found = torch.tensor(json.loads(printed), dtype=torch.float64)
        assert found.shape == expected.shape
        worst = (found - expected).abs().max()
        print(f"{name}'s MTP layer, {kernel_set}: largest error {worst:.1e}")
        assert worst < 1e-4


def test_mtp_is_refused_if_only_the_config_has_the_layer(tmp_path):
    model = save_model("deepseek-v3", tmp_path)
    assert model.config.num_nextn_predict_layers == 1
    flags = ("-m", tmp_path, "--speculative-method", "mtp")
    refusal = lockstep("generate", *flags, "x", status=2).stderr
    assert "no multi-token-prediction layer" in refusal or "lacks model.layers.3." in refusal


def test_only_the_mtp_layer_may_have_experts(tmp_path):
    save_model("deepseek-v3", tmp_path, first_k_dense_replace=3)
    flags = ("-m", tmp_path, "--load-format", "dummy", "--seed", 1, "--dp", 2)
    expected, _ = generate_with_stats(varied_rows(5), tmp_path, *flags)
    rows, stats = generate_with_stats(
        varied_rows(5), tmp_path, *flags, "--speculative-method", "mtp"
    )
    assert rows == expected and len(stats["expert_load"]) == 1


def count_drafts(rows, propose, limit):
    """(accepted, rejected), had `propose(tokens, count)` drafted for these outputs."""
    accepted = proposed = 0
    for row in rows:
        prompt, output = row["prompt_token_ids"], row["outputs"][0]["token_ids"]
        done = 1
        while done < len(output):
            drafts = propose(prompt + output[:done], min(limit, len(output) - done - 1))
            proposed += len(drafts)
            for draft in drafts:
                if draft != output[done]:
                    break
                accepted += 1
                done += 1
            done += 1
    return accepted, proposed - accepted


def check_counts(folder, rows, method, propose, limit, *layout):
    flags = "--dtype float32 --temperature 0 --max-tokens 24 --ignore-eos".split()
    flags += ["--speculative-method", method, "--num-speculative-tokens", limit]
    outputs, stats = generate_with_stats(rows, folder, "-m", folder, *flags, *layout)
    expected = count_drafts(outputs, propose, limit)
    assert min(expected) > 0
    assert (stats["accepted_drafts"], stats["rejected_drafts"]) == expected


@pytest.mark.parametrize(("limit", "layout"), [(1, ""), (3, ""), (2, "--dp 2 --tp 2 --etp 2")])
def test_mtp_accepts_and_rejects_the_references_drafts(limit, layout, tmp_path):
    drafter = Drafter().save(tmp_path)
    rows = [
        {"prompt_token_ids": random_tokens(length, seed=length), "logit_bias": FEW_TOKENS}
        for length in (1, 30, 70)
    ]

    def propose(tokens, count):
        return drafter.greedy_drafts(tokens, count, FEW_TOKENS)

    check_counts(tmp_path, rows, "mtp", propose, limit, *layout.split())


@torch.no_grad()
def save_counting_model(folder):
    """A model whose best token is the last one plus 1."""
    model = tiny_models.make_model("qwen3")
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    model.model.norm.weight.fill_(1)
    model.lm_head.weight.copy_(model.model.embed_tokens.weight.roll(1, 0))
    model.save_pretrained(folder)


def look_up(tokens, count):
    for size in (4, 3, 2):
        ends = [
            end for end in range(size, len(tokens)) if tokens[end - size : end] == tokens[-size:]
        ]
        if ends:
            (end,) = ends  # The prompts leave no choice between equal matches.
            return tokens[end : end + count]
    return []


@pytest.mark.parametrize("limit", [1, 4])
def test_ngram_proposes_what_followed_the_longest_match(limit, tmp_path):
    save_counting_model(tmp_path)
    run_up = list(range(10, 27))
    prompts = [
        [*run_up, 80, 81, 82, 83, 10],
        # Shorter matches, before and after the longest, lead astray.
        [11, 12, 90, 91, *run_up, 95, 11, 12, 92, 93, 10, 11],
        [11, 12, 13, 90, *run_up, 95, 11, 12, 13, 92, 10, 11, 12],
        [100],
    ]
    check_counts(tmp_path, [{"prompt_token_ids": ids} for ids in prompts], "ngram", look_up, limit)


def guessable_rows():
    """The usual rows, and more of each style whose output has only a few tokens."""
    styles = [
        {"temperature": 0, "logprobs": 2},
        {"n": 3, "temperature": 0.8, "logprobs": 0, "prompt_logprobs": 0},
        {"top_k": 2, "top_p": 0.9, "logprobs": 1},
        {"repetition_penalty": 1.02, "frequency_penalty": 0.4, "presence_penalty": 1.0},
        {"temperature": 0, "frequency_penalty": 0.3, "logprobs": 0},
        {"min_tokens": 9, "stop_token_ids": [7], "logprobs": 0},
    ]
    rows = varied_rows(40)
    for index, style in enumerate(styles * 4):
        prompt = random_tokens(3 + 2 * index, seed=100 + index)
        row = {"prompt_token_ids": prompt, "max_tokens": 1 + 2 * index, "logit_bias": FEW_TOKENS}
        rows.append(row | style)
    return rows


def drafting_layouts(method):
    return [
        Layout(speculation=method),
        Layout(speculation=method, drafts=3, tp=2, cramped=True),
        Layout(speculation=method, drafts=5, chunk=13, eager=True, prefix_cache=False),
        Layout(speculation=method, drafts=2, dp=2, tp=2, platform="strict"),
    ]


def check_mtp(dtype, kernel_set, layouts, folder):
    Drafter().save(folder / "model")
    check_layouts(folder / "model", dtype, kernel_set, layouts, folder, guessable_rows())


def test_mtp_changes_no_bit(tmp_path):
    balanced = {"dp": 2, "tp": 2, "etp": 2, "eplb_interval": 3, "redundant_experts": 3}
    layouts = [Layout(speculation=method, drafts=2, **balanced) for method in ("mtp", "ngram")]
    check_mtp("bfloat16", BEST_KERNEL_SET, drafting_layouts("mtp") + layouts, tmp_path)


def test_ngram_changes_no_bit_of_a_dense_model(tiny, tmp_path):
    layouts, rows = drafting_layouts("ngram"), guessable_rows()
    check_layouts(tiny("qwen3"), "float32", BEST_KERNEL_SET, layouts, tmp_path, rows)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_speculation_changes_no_bit_on_any_kernel_set(method, dtype, kernel_set, tmp_path):
    largest = Layout(speculation=method, drafts=3, dp=2, tp=4, etp=2)
    check_mtp(dtype, kernel_set, [*drafting_layouts(method), largest], tmp_path)
