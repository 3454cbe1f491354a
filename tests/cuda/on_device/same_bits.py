"""Equal output bytes however the work is laid out, and closeness to the CPU platform."""

import functools
import json
from statistics import mean

import pytest
from support.cli import from_jsonl, generate, lockstep, to_jsonl
from support.device_models import IS_REHEARSAL, MODELS, PLATFORM, RECURRENT, ROUTED
from support.layouts import ROWS, Layout, varied_rows
from support.mtp import FEW_TOKENS
from support.tiny_models import random_tokens

# Several engines share the GPU.
ENGINE = ("--platform", PLATFORM, "--seed", 5, "--gpu-memory-utilization", 0.1)
# It crosses several of attention's spans.
LONG_PROMPT = 40 if IS_REHEARSAL else 900
# One run that hangs must leave time for the others.
LIMIT = {"timeout": 300 if IS_REHEARSAL else 60}

# The reference is one batch, with whole prompts and the prefix cache.
LAYOUTS = {
    "alone": Layout(batch=1),
    "chunked": Layout(chunk=33),
    "uncached": Layout(prefix_cache=False),
    "preempted": Layout(cramped=True),
    "eager": Layout(eager=True),
    "ngram": Layout(speculation="ngram", drafts=3),
    "tp2": Layout(tp=2),
    "tp3": Layout(tp=3, chunk=100),
    "pp2": Layout(pp=2),
    "dp2": Layout(dp=2),
}
# At any TP or DP above one the experts are spread over the ranks. This also cuts and moves them.
EXPERT_LAYOUT = Layout(tp=2, dp=2, etp=2, eplb_interval=8, redundant_experts=2)

each_model = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(scope="session")
def output(saved, tmp_path_factory):
    # The last row repeats itself, so that some of its drafts are accepted.
    repeating = {"prompt_token_ids": [5, 6, 7], "logit_bias": FEW_TOKENS, "max_tokens": 40}
    rows = [*varied_rows(12 if IS_REHEARSAL else ROWS), repeating | {"logprobs": 0}]
    stats = tmp_path_factory.mktemp("stats") / "stats.json"

    @functools.cache
    def run(model, layout, uses_library=True):
        flags = ["-m", saved(model), "-i", "-", "--stats", stats, *layout.flags(), *ENGINE]
        env = {} if uses_library else {"LOCKSTEP_CUDA_LIBRARY": "0"}
        text = lockstep("generate", *flags, input=to_jsonl(rows), env=env, **LIMIT).stdout
        layout.check_counters(json.loads(stats.read_text()))
        assert len(from_jsonl(text)) == len(rows)
        return text.split("\n")

    return run


def assert_same(found, wanted):
    differing = [index for index, row in enumerate(found) if row != wanted[index]]
    assert not differing, f"the first that differs:\n{found[differing[0]]}\n{wanted[differing[0]]}"


def scores(model, prompts, *flags):
    rows = [{"prompt_token_ids": prompt} for prompt in prompts]
    flags += ("--max-tokens", 0, "--prompt-logprobs", 0)
    scored = generate(rows, "-m", model, *flags, **LIMIT)
    return [row["prompt_logprobs"] for row in scored]


@each_model
def test_it_is_as_near_to_float32_as_the_cpu_platform_is(model, saved):
    prompts = [random_tokens(LONG_PROMPT, seed) for seed in range(3)]

    def run(*flags):
        return [value for row in scores(saved(model), prompts, *flags) for value in row[1:]]

    exact = run("--platform", "cpu", "--dtype", "float32", "--threads", 2)
    own, built_in = (
        mean(abs(a - b) for a, b in zip(run(*flags), exact, strict=True))
        for flags in (ENGINE, ("--platform", "cpu", "--threads", 2))
    )
    assert own < 1.5 * built_in


@each_model
def test_scoring_equals_sampling(model, saved):
    rows = [{"prompt_token_ids": random_tokens(length, 3)} for length in (1, LONG_PROMPT)]
    sampling = "-n 2 --temperature 0.7 --top-p 0.9 --max-tokens 12 --ignore-eos --logprobs 0"
    sampled = generate(rows, "-m", saved(model), *sampling.split(), *ENGINE, **LIMIT)
    samples = [(row["prompt_token_ids"], one) for row in sampled for one in row["outputs"]]
    texts = [prompt + one["token_ids"] for prompt, one in samples]
    scored = scores(saved(model), texts, "--max-num-batched-tokens", 300, *ENGINE)
    for (prompt, one), row in zip(samples, scored, strict=True):
        assert len(one["token_logprobs"]) == 12
        assert row[len(prompt) :] == one["token_logprobs"]


@each_model
def test_without_the_library(model, output):
    assert_same(output(model, Layout(), uses_library=False), output(model, Layout()))


CASES = [
    pytest.param(model, layout, id=f"{model}-{name}")
    for model in MODELS
    for name, layout in (LAYOUTS | ({"ep": EXPERT_LAYOUT} if model in ROUTED else {})).items()
    if not (layout.speculation and model in RECURRENT)
]


@pytest.mark.parametrize(("model", "layout"), CASES)
def test_a_layout(model, layout, output):
    assert_same(output(model, layout), output(model, Layout()))
