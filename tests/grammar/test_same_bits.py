"""Constrained jobs give the same bytes on every layout, and with drafts."""

import json
import random

import pytest
from support.cli import from_jsonl, generate
from support.kernel_sets import BEST_KERNEL_SET
from support.layouts import Layout, check_layouts
from support.mtp import Drafter
from support.paths import BUILD
from support.tiny_models import random_tokens, save_model
from text.pipelines import FAMILIES, train

SCHEMA = {"type": "array", "items": {"enum": [1, "a", [None]]}, "minItems": 4}
STYLES = [
    {"json_schema": SCHEMA, "n": 3, "top_p": 0.9, "return_drawn_logprobs": True},
    {"regex": "(1[23]4){3,}", "temperature": 0, "min_tokens": 12},
    {"ebnf": 'root ::= "(" root ")" | [12]{4,9}', "top_k": 2, "frequency_penalty": 0.5, "n": 2},
    {"allowed_token_ids": [20, 21, 22], "bad_words": ["22"], "n": 4},
    {"structured_outputs": {"choice": ["x", "y"], "begins_after": "e"}},
    {},
]


def constrained_rows(count):
    draw = random.Random(1)
    shared = random_tokens(70, seed=0)
    return [
        {
            "prompt_token_ids": shared[: draw.choice((0, 32, 70))] + random_tokens(20, index + 1),
            "max_tokens": draw.randint(10, 40),
            "logprobs": 1,
        }
        | STYLES[index % len(STYLES)]
        for index in range(count)
    ]


@pytest.fixture(scope="module")
def model(made_once):
    def fill(folder):
        size = train(folder, FAMILIES["deepseek-v3"]).get_vocab_size()
        Drafter(vocab_size=size + 5, num_hidden_layers=2).save(folder)  # Some ids have no token.

    return made_once("drafter-with-tokenizer", fill)


def test_layouts(model, tmp_path):
    layouts = [
        Layout(tp=2, dp=2, chunk=20, cramped=True, platform="strict"),
        Layout(batch=2, prefix_cache=False, speculation="ngram", drafts=3),
        Layout(tp=2, speculation="mtp", drafts=2, cramped=True),
        Layout(platform="strict"),
        Layout(pp=2, platform="strict"),
    ]
    check_layouts(model, "bfloat16", BEST_KERNEL_SET, layouts, tmp_path, constrained_rows(36))
    rows = from_jsonl((tmp_path / "first.jsonl").read_text())
    reasons = {sample["finish_reason"] for row in rows for sample in row["outputs"]}
    assert reasons == {"stop", "length"}


def test_the_cuda_platform_masks_on_its_device_while_it_runs_ahead(tmp_path):
    size = train(tmp_path, FAMILIES["deepseek-v3"]).get_vocab_size()
    save_model("qwen3-yarn", tmp_path, vocab_size=size, num_hidden_layers=1)
    log = tmp_path / "log"
    env = {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/platforms")}
    flags = ("-m", tmp_path, "--platform", "cuda-emulator", "--seed", 1)
    prompt = {"prompt_token_ids": [5, 6], "max_tokens": 40, "logprobs": 0}
    rows = [prompt | STYLES[0] | {"json_schema": SCHEMA | {"maxItems": 4}}]
    rows[0]["guided_whitespace_pattern"] = " "
    alone = generate(rows, *flags, env=env | {"LOCKSTEP_EMULATOR_LOG": str(log)})
    assert all(len(json.loads(sample["text"])) == 4 for sample in alone[0]["outputs"])
    # While the host waits for a step's tokens, the next step's body is queued behind them.
    assert log.read_text().splitlines().count("wait 1") >= 10
    others = [prompt | style | {"max_tokens": 12} for style in STYLES[1:4]]
    assert generate(rows + others, *flags, "--tp", 2, env=env)[0] == alone[0]
