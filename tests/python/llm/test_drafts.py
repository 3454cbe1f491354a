"""Speculation beside logits processors, stop strings, updates and sleep."""

import pytest
from support.llm import PROMPTS, scores
from support.mtp import FEW_TOKENS, Drafter
from text.pipelines import FAMILIES, train

from lockstep import LLM, SamplingParams, digest


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("mtp")


@pytest.fixture(scope="module", autouse=True)
def drafter(folder):
    size = train(folder, FAMILIES["deepseek-v3"]).get_vocab_size()
    return Drafter(vocab_size=size).save(folder)


def speculating(folder, method="mtp", **options):
    return LLM(folder, speculative_method=method, num_speculative_tokens=3, **options)


def samples(llm, **changes):
    fields = {"n": 4, "seed": 2, "max_tokens": 40, "logprobs": 0, "logit_bias": FEW_TOKENS}
    outputs = llm.generate(PROMPTS, SamplingParams(**fields | changes), use_tqdm=False)
    return [
        (sample.finish_reason, sample.stop_reason, sample.text, scores(sample))
        for output in outputs
        for sample in output.outputs
    ]


def drafts_of_a_run(llm, expected):
    """(accepted, rejected)."""
    before = llm.stats()
    assert samples(llm) == expected
    after = llm.stats()
    return tuple(after[name] - before[name] for name in ("accepted_drafts", "rejected_drafts"))


def shun_the_token_before_last(output, logits):
    if len(output) > 1:
        logits[output[-2]] -= 1.5
    return logits


@pytest.mark.parametrize("method", ["mtp", "ngram"])
def test_processors_stop_strings_and_the_length_limit(folder, method):
    def outcomes(llm):
        stop = llm.detokenize([5, 6, 7])
        stopped = samples(llm, stop=[stop], min_tokens=8)
        assert any(reason == stop for _, reason, *_ in stopped)
        processed = samples(llm, logits_processors=[shun_the_token_before_last])
        return stopped, processed, samples(llm, max_tokens=None)

    with LLM(folder, max_model_len=128, speculative_method="none") as plain:
        expected = outcomes(plain)
    with speculating(folder, method, max_model_len=128, tensor_parallel_size=2) as llm:
        assert outcomes(llm) == expected
        assert llm.stats()["accepted_drafts"] > 0 and llm.stats()["rejected_drafts"] > 0


def test_without_mtp_the_layer_is_ignored_in_files_and_updates(folder, drafter):
    state = drafter.model.state_dict()
    with LLM(folder, speculative_method="none") as llm:
        expected = samples(llm)
        assert llm.weights_digest() == digest(state)
        llm.sleep(level=2)
        llm.update_weights(state | drafter.layer_tensors())
        llm.wake_up()
        assert llm.weights_digest() == digest(state)
        assert drafts_of_a_run(llm, expected) == (0, 0)


def test_drafts_pause_while_the_layer_lacks_its_weights(folder, drafter):
    with LLM(folder, speculative_method="none") as plain:
        expected = samples(plain)
    with speculating(folder, tensor_parallel_size=2) as llm:
        counts = drafts_of_a_run(llm, expected)
        assert min(counts) > 0

        llm.sleep(level=1)
        llm.wake_up()
        assert drafts_of_a_run(llm, expected) == counts

        llm.sleep(level=2)
        llm.update_weights(drafter.model.state_dict())
        llm.wake_up()
        assert drafts_of_a_run(llm, expected) == (0, 0)

        llm.update_weights(drafter.layer_tensors())
        assert drafts_of_a_run(llm, expected) == counts
