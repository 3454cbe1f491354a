"""Sampling and stopping, against transformers' logits and its logits processors."""

from collections import Counter

import pytest
import torch
import transformers
from scipy import stats
from support.cli import generate
from support.tiny_models import EOS, VOCABULARY, dense, logits_of, save_model

PROMPT = [5, 17, 17, 120, 64, 9]

SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_p": 0.8},
    {"temperature": 1.7, "top_k": 12},
    {"temperature": 0.9, "min_p": 0.1},
    {
        "temperature": 0.8,
        "min_p": 0.02,
        "top_k": 40,
        "top_p": 0.9,
        "repetition_penalty": 1.6,
        "presence_penalty": -0.7,
        "frequency_penalty": 0.4,
        "logit_bias": {"17": 3.5, "8": 2, str(EOS): 3},
        "min_tokens": 1,
    },
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("model")


@pytest.fixture(scope="module")
def model(folder):
    return save_model("llama-biases", folder)


@pytest.fixture
def run(model, folder):
    def run(settings, *flags):
        rows = [{"prompt_token_ids": PROMPT} | setting for setting in settings]
        result = generate(rows, "-m", folder, "--dtype", "float32", "--seed", 11, *flags)
        return [row["outputs"] for row in result]

    return run


def stated_logprobs(model, output, setting):
    """The distribution of the token after `output`, in the documented order."""
    ids = torch.tensor([PROMPT + output])
    logits = logits_of(model, PROMPT + output)[-1:]
    for token, bias in setting.get("logit_bias", {}).items():
        logits[0, int(token)] += bias
    if len(output) < setting.get("min_tokens", 0):
        logits[0, EOS] = -torch.inf
    repetition = setting.get("repetition_penalty", 1.0)
    logits = transformers.RepetitionPenaltyLogitsProcessor(repetition)(ids, logits)
    for token, count in Counter(output).items():
        logits[0, token] -= setting.get("presence_penalty", 0)
        logits[0, token] -= setting.get("frequency_penalty", 0) * count
    for warper in (
        transformers.TemperatureLogitsWarper(setting["temperature"]),
        transformers.MinPLogitsWarper(setting.get("min_p", 0)),
        transformers.TopKLogitsWarper(setting.get("top_k", VOCABULARY)),
        transformers.TopPLogitsWarper(setting.get("top_p", 1)),
    ):
        logits = warper(ids, logits)
    return logits[0].log_softmax(-1)


def fit(tokens, probabilities):
    """The p-value of a chi-squared test, with the rare tokens pooled."""
    observed = torch.bincount(torch.tensor(tokens), minlength=VOCABULARY).double()
    expected = probabilities * len(tokens)
    assert observed[expected == 0].sum() == 0
    rare = (expected > 0) & (expected < 10)
    bins = [[*counts[expected >= 10], counts[rare].sum()] for counts in (observed, expected)]
    return stats.chisquare(*(counts if rare.any() else counts[:-1] for counts in bins)).pvalue


def test_frequencies_fit_the_stated_distribution(model, run):
    results = run(SETTINGS, "-n", 16000, "--max-tokens", 1)
    for setting, outputs in zip(SETTINGS, results, strict=True):
        tokens = [output["token_ids"][0] for output in outputs]
        assert fit(tokens, stated_logprobs(model, [], setting).exp()) > 1e-3
    # The test can tell a temperature that is off by a tenth.
    tokens = [output["token_ids"][0] for output in results[0]]
    assert fit(tokens, stated_logprobs(model, [], {"temperature": 1.1}).exp()) < 1e-3


def test_a_draw_is_independent_of_the_one_before(model, run):
    setting = {"temperature": 1.0, "top_k": 4}
    (outputs,) = run([setting], "-n", 8000, "--max-tokens", 2, "--ignore-eos")
    for first in {output["token_ids"][0] for output in outputs}:
        second = [output["token_ids"][1] for output in outputs if output["token_ids"][0] == first]
        assert fit(second, stated_logprobs(model, [first], setting).exp()) > 1e-3


@pytest.mark.parametrize("mode", ["raw", "temperature", "processed"])
def test_each_logprobs_mode_reports_its_distribution(model, run, mode):
    flags = (
        "--logprobs-mode",
        f"{mode}_logprobs",
        "--logprobs=-1",
        "--max-tokens",
        24,
        "--ignore-eos",
    )
    for setting, (output,) in zip(SETTINGS, run(SETTINGS, *flags), strict=True):
        reported = {
            "raw": {"temperature": 1.0},
            "temperature": {"temperature": setting["temperature"]},
            "processed": setting,
        }[mode]
        tokens = output["token_ids"]
        expected = torch.stack([stated_logprobs(model, tokens[:i], reported) for i in range(24)])
        found = dense(output["top_logprobs"])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
        assert output["token_logprobs"] == found[range(24), tokens].tolist()


def test_greedy_equals_transformers(model, run):
    ((output,),) = run([{"temperature": 0, "repetition_penalty": 1.5, "max_tokens": 30}])
    expected = model.generate(
        torch.tensor([PROMPT]), max_new_tokens=30, do_sample=False, repetition_penalty=1.5
    )
    assert PROMPT + output["token_ids"] == expected[0].tolist()


def test_seeded_samples_differ_and_repeat(run):
    settings = [{"n": 8, "seed": 100}, {"seed": 103}, {"n": 2}, {"n": 2}]
    flags = ("--max-tokens", 12, "--ignore-eos")
    group, (single,), *unseeded = results = run(settings, *flags)
    assert [output["seed"] for output in group] == list(range(100, 108))
    assert single == group[3] | {"index": 0}
    assert len({tuple(output["token_ids"]) for output in sum(unseeded, group)}) == 12
    assert run(settings, *flags) == results


def test_stop_tokens_and_lengths(run):
    wants_eos = {"logit_bias": {str(EOS): 100}}
    wants_nine = {"logit_bias": {"9": 100}, "stop_token_ids": [9]}
    cases = [
        (wants_eos, 1, "stop", None),
        (wants_eos | {"min_tokens": 3}, 4, "stop", None),
        (wants_eos | {"ignore_eos": True}, 8, "length", None),
        (wants_nine | {"ignore_eos": True}, 1, "stop", 9),
        (wants_nine | {"min_tokens": 7}, 8, "stop", 9),
        (wants_nine | {"min_tokens": 8}, 8, "length", None),
        ({"max_tokens": 0}, 0, "length", None),
        ({"max_tokens": 1000, "ignore_eos": True}, 14, "length", None),
        ({"prompt_token_ids": [VOCABULARY - 1] * 20}, 0, "length", None),
    ]
    results = run([case[0] for case in cases], "--max-tokens", 8, "--max-model-len", 20)
    for (setting, *expected), (output,) in zip(cases, results, strict=True):
        found = [len(output["token_ids"]), output["finish_reason"], output["stop_reason"]]
        assert found == expected, setting


def test_stop_strings_cut_the_text(default_model):
    def outputs(*settings):
        rows = [{"prompt": "Count: one, two, three,"} | setting for setting in settings]
        result = generate(rows, "-m", default_model, "--temperature", 0, "--max-tokens", 12)
        return [row["outputs"][0] for row in result]

    (whole,) = outputs({})
    assert whole["text"].startswith(" four, five, six")
    cut, kept, late, by_id = outputs(
        {"stop": ["never", "ve, si"]},
        {"stop": "ve, si", "include_stop_str_in_output": True},
        {"stop": ",", "min_tokens": 3},
        {"stop_token_ids": [whole["token_ids"][2]]},
    )
    assert (cut["text"], cut["finish_reason"], cut["stop_reason"]) == (
        " four, fi",
        "stop",
        "ve, si",
    )
    assert cut["token_ids"] == whole["token_ids"][:5]
    assert kept["text"] == " four, five, si"
    assert late["text"] == " four, five"
    assert (by_id["text"], by_id["token_ids"]) == (" four,", whole["token_ids"][:3])
