"""The default speculation. A lone sample has one row in each step, so no time that the engine
measures can stop its first drafts, and these tests ask only whether there were any."""

import sys

import pytest
from support.llm import PROMPTS, run
from support.mtp import FEW_TOKENS
from support.paths import BUILD, ROOT
from support.tiny_models import load_model

from lockstep import LLM, SamplingParams, StructuredOutputsParams


def roll_out(llm, **changes):
    fields = {"seed": 2, "max_tokens": 100, "logprobs": 2} | changes
    outputs = llm.generate(PROMPTS[1:], SamplingParams(**fields), use_tqdm=False)
    return outputs[0].outputs


def test_a_rollout_outlasts_sleep_and_an_update(tiny):
    with LLM(tiny("qwen3")) as llm:
        first = roll_out(llm, ignore_eos=True, max_tokens=20)
        assert llm.stats()["accepted_drafts"] == 0
        llm.sleep(level=2)
        llm.update_weights(load_model(tiny("qwen3")).state_dict())
        llm.wake_up()
        llm.reset_prefix_cache()
        (second,) = roll_out(llm, ignore_eos=True, max_tokens=20)
        assert (second.token_ids, second.logprobs) == (first[0].token_ids, first[0].logprobs)
        assert llm.stats()["accepted_drafts"] > 0


def check_drafts_change_nothing(folder, styles, **options):
    """The last styles meet drafts of other samples, and of outputs that ended elsewhere."""
    with LLM(folder, speculative_method="none", **options) as plain:
        expected = [roll_out(plain, **style) for style in styles]
    with LLM(folder, **options) as llm:
        for style, outputs in zip(styles, expected, strict=True):
            assert roll_out(llm, **style) == outputs == roll_out(llm, **style), style
        assert llm.stats()["accepted_drafts"] > 0


@pytest.mark.parametrize("name", ["mistral-window", "qwen3-moe-sparse"])
def test_drafts_change_nothing_in_a_small_cache(name, tiny):
    few = {"logit_bias": FEW_TOKENS}
    styles = [
        {"ignore_eos": True},
        few | {"temperature": 0, "frequency_penalty": 0.3, "repetition_penalty": 1.1},
        few | {"n": 3, "temperature": 0.5, "prompt_logprobs": 1},
        few | {"n": 2, "min_tokens": 9, "stop_token_ids": [7]},
    ]
    check_drafts_change_nothing(tiny(name), styles, kv_cache_tokens=256)


def test_drafts_change_nothing_of_stop_strings_and_grammars(worded):
    def matching(regex):
        return {"structured_outputs": StructuredOutputsParams(regex=regex), "max_tokens": 30}

    styles = [matching("[a-c ]+!"), matching("[a-c ]+!") | {"stop": "b "}, matching("[a-b]{9}")]
    check_drafts_change_nothing(worded, styles)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("qwen3.5", {}),
        ("qwen3", {"pp": 2}),
        ("qwen3", {"platform": "strict"}),
        ("qwen3", {"enable_prefix_caching": False}),
        ("qwen3-moe-sparse", {"dp": 2}),
    ],
)
def test_where_an_earlier_rollout_gives_no_drafts(name, options, tiny, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    with LLM(tiny(name), num_speculative_tokens=4, **options) as llm:
        for _ in range(3):
            roll_out(llm, ignore_eos=True, max_tokens=20)
        assert llm.stats()["acceptance_rate"] is None


def test_the_benchmark_finds_equal_outputs(worded):
    flags = ("--model", worded, "--rounds", 1, "--max-tokens", 12, "--only", "second epoch")
    table = run(sys.executable, ROOT / "bench/speculation.py", *flags).stdout
    rows = [line.strip("| ").split(" | ") for line in table.splitlines() if "epoch" in line]
    assert len(rows) == 2 and "same seeds" in rows[1][0] and float(rows[1][-1]) > 0
