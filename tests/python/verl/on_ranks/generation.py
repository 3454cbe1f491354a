"""generate(), against transformers in float32."""

import numpy
import pytest
import torch
import torch.distributed as dist
from support import trainer
from support.tiny_models import EOS, VOCABULARY, logits_of
from support.trainer import PROMPTS, start
from transformers import AutoTokenizer

MESH = trainer.make_mesh()
GREEDY = {"temperature": 0, "max_new_tokens": 8, "ignore_eos": True}
PROMPT = PROMPTS[1]


@pytest.fixture(scope="module")
def engine():
    with start(MESH, dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def worded():
    with start(MESH, "worded", dtype="float32") as engine:
        yield engine


@pytest.fixture(scope="module")
def model():
    return trainer.load_model()


@pytest.fixture(scope="module")
def tokenizer():
    return AutoTokenizer.from_pretrained(trainer.folder("worded"))


def tokens(engine, prompt=PROMPT, processor=None, **params):
    arguments = {"sampling_params": GREEDY | params, "custom_logit_processor": processor}
    return engine.generate(input_ids=prompt, **arguments)["output_ids"]


def triples(logprobs, ids):
    return [(pytest.approx(logprobs[i].item(), abs=1e-4), i, None) for i in ids]


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("start_len", [None, -1, 0, 17, len(PROMPT) - 1])
def test_every_logprob_field(engine, model, temperature, start_len):
    listed = [200, 3, 77]
    reply = engine.generate(
        input_ids=PROMPT,
        # None of top_k, the penalty and the bias may show in the log-probabilities.
        sampling_params=GREEDY
        | {"temperature": temperature, "top_k": 5, "presence_penalty": 1, "logit_bias": {"3": 2}},
        return_logprob=True,
        logprob_start_len=start_len,
        top_logprobs_num=4,
        token_ids_logprob=listed,
    )
    assert trainer.of_all_ranks(reply) == [reply] * MESH.size()

    sequence = PROMPT + reply["output_ids"]
    logits = logits_of(model, sequence)
    first = len(PROMPT) - 1 if start_len in (None, -1) else start_len
    sides = {
        "input": (range(first + 1, len(PROMPT)), 1, [(None, PROMPT[first], None)], [None]),
        "output": (range(len(PROMPT), len(sequence)), temperature or 1, [], []),
    }
    for side, (positions, divisor, no_value, no_list) in sides.items():
        rows = {at: (logits[at - 1] / divisor).log_softmax(-1) for at in positions}
        chosen = [triples(row, [sequence[at]])[0] for at, row in rows.items()]
        best = [triples(row, row.topk(4).indices.tolist()) for row in rows.values()]
        asked = [triples(row, listed) for row in rows.values()]
        assert reply["meta_info"][f"{side}_token_logprobs"] == no_value + chosen
        assert reply["meta_info"][f"{side}_top_logprobs"] == no_list + best
        assert reply["meta_info"][f"{side}_token_ids_logprobs"] == no_list + asked


def test_scoring_gives_the_bits_of_sampling(engine):
    params = GREEDY | {"temperature": 1}
    sampled = engine.generate(input_ids=PROMPT, sampling_params=params, return_logprob=True)
    scored = engine.generate(
        input_ids=PROMPT + sampled["output_ids"],
        sampling_params={"max_new_tokens": 0},
        return_logprob=True,
        logprob_start_len=len(PROMPT) - 1,
    )
    meta_info = scored["meta_info"]
    assert meta_info["input_token_logprobs"][1:] == sampled["meta_info"]["output_token_logprobs"]
    assert scored["output_ids"] == meta_info["output_token_logprobs"] == []
    assert meta_info["finish_reason"] == {"type": "length", "length": 0}


def test_a_reply_and_its_defaults(engine):
    tokens(engine)
    reply = engine.generate(input_ids=PROMPT, sampling_params={"ignore_eos": True})
    meta_info = reply["meta_info"]
    assert len(reply["output_ids"]) == 128
    assert isinstance(meta_info.pop("id"), str) and meta_info.pop("e2e_latency") > 0
    assert 0 < meta_info.pop("cached_tokens") < len(PROMPT)
    assert meta_info == {
        "finish_reason": {"type": "length", "length": 128},
        "prompt_tokens": len(PROMPT),
        "completion_tokens": 128,
        "weight_version": 0,
    }


def test_a_batch_is_flat_by_prompt_then_sample(engine):
    params = [GREEDY | {"temperature": 1, "n": n, "sampling_seed": 5} for n in (2, 3)]
    replies = engine.generate(
        input_ids=PROMPTS,
        sampling_params=params,
        return_logprob=[False, True],
        token_ids_logprob=[None, [4]],
    )
    alone = [
        tokens(engine, prompt, temperature=1, sampling_seed=5 + sample)
        for prompt, n in zip(PROMPTS, (2, 3), strict=True)
        for sample in range(n)
    ]
    assert [reply["output_ids"] for reply in replies] == alone
    has_lists = ["output_token_ids_logprobs" in reply["meta_info"] for reply in replies]
    assert has_lists == [False, False, True, True, True]
    assert len({reply["meta_info"]["id"] for reply in replies}) == 5
    assert len(engine.generate(input_ids=PROMPT, sampling_params=params[0])) == 2
    assert len(engine.generate(input_ids=[PROMPT], sampling_params=GREEDY)) == 1
    assert engine.generate(input_ids=[]) == engine.generate([]) == []


def test_only_the_first_rank_gives_arguments_and_they_may_be_arrays(engine):
    expected = tokens(engine)
    for ids in (torch.tensor([PROMPT]), [numpy.array(PROMPT)]):
        arguments = {"input_ids": ids, "sampling_params": GREEDY} if dist.get_rank() == 0 else {}
        assert engine.generate(**arguments)[0]["output_ids"] == expected


def test_stop_tokens(engine):
    first = tokens(engine)[0]
    ends = [{"stop_token_ids": {first}}, {"logit_bias": {EOS: 99}}]
    ends = [end | {"ignore_eos": False} for end in ends]
    for params, matched in zip(ends, (first, EOS), strict=True):
        reply = engine.generate(input_ids=PROMPT, sampling_params=GREEDY | params)
        assert reply["meta_info"]["finish_reason"] == {"type": "stop", "matched": matched}
        assert reply["output_ids"] == [matched]
    assert tokens(engine, **ends[1], min_new_tokens=3)[3:] == [EOS]


def test_text_and_stop_strings(worded, tokenizer):
    reply = worded.generate("Grüße, 世界", GREEDY)
    assert reply["output_ids"] == tokens(worded, tokenizer("Grüße, 世界")["input_ids"])
    assert reply["text"] == tokenizer.decode(reply["output_ids"], skip_special_tokens=True)
    stop = reply["text"][6:9]
    cut = reply["text"].index(stop)
    for keep, end in ((False, cut), (True, cut + len(stop))):
        stopped = worded.generate("Grüße, 世界", GREEDY | {"stop": stop, "no_stop_trim": keep})
        assert stopped["text"] == reply["text"][:end]
        assert stopped["meta_info"]["finish_reason"] == {"type": "stop", "matched": stop}


def test_a_callable_gets_each_row_with_its_params(engine, model):
    calls = []

    def force(logits, params):
        calls.append((logits.clone(), params))
        for row, custom in enumerate(params):
            logits[row, custom["token"] + len(custom["__req__"].output_ids)] = 1e4
        return logits

    params = [GREEDY | {"custom_params": {"token": token}} for token in (20, 90)]
    replies = engine.generate(
        input_ids=[PROMPT] * 3,
        sampling_params=[*params, GREEDY],
        custom_logit_processor=[force, force, None],
    )
    expected = [list(range(20, 28)), list(range(90, 98)), tokens(engine)]
    assert [reply["output_ids"] for reply in replies] == expected
    if dist.get_rank() == 0:
        logits, given = calls[0]
        assert given[0] == {"token": 20} and logits.shape == (len(given), VOCABULARY)
        assert torch.allclose(logits[0].double(), logits_of(model, PROMPT)[-1], atol=1e-4)
    else:
        assert not calls


def test_banned_tokens(engine, model):
    *banned, next_best = logits_of(model, PROMPT)[-1].topk(6).indices.tolist()
    name = "DisallowedTokensLogitsProcessor"
    output = tokens(engine, processor=name, custom_params={"token_ids": banned})
    assert output[0] == next_best and not set(output) & set(banned)


@pytest.mark.parametrize("temperature", [0, 0.7])
def test_logprobs_come_after_a_processor(engine, model, temperature):
    logits = logits_of(model, PROMPT)[-1]
    banned = logits.topk(5).indices.tolist()
    params = {"temperature": temperature, "max_new_tokens": 1}
    reply = engine.generate(
        input_ids=PROMPT,
        sampling_params=params | {"custom_params": {"token_ids": banned}},
        custom_logit_processor="DisallowedTokensLogitsProcessor",
        return_logprob=True,
        token_ids_logprob=banned[:1],
    )
    logits[banned] = -torch.inf
    expected = (logits / (temperature or 1)).log_softmax(-1)
    assert reply["meta_info"]["output_token_logprobs"] == triples(expected, reply["output_ids"])
    assert reply["meta_info"]["output_token_ids_logprobs"] == [[(-torch.inf, banned[0], None)]]


def test_a_thinking_budget(worded, tokenizer):
    prompt = tokenizer("Why?<think>")["input_ids"]
    free = tokens(worded, prompt)
    name = "Qwen3ThinkingBudgetLogitProcessor"
    limited = tokens(worded, prompt, name, custom_params={"thinking_budget": 3})
    assert limited[:5] == free[:3] + tokenizer("\n</think>")["input_ids"]
    assert tokens(worded, prompt, name, custom_params={"thinking_budget": None}) == free
    own_marks = {"thinking_budget": 0, "think_end_token_id": 9, "newline_token_id": 8}
    assert tokens(worded, prompt, "ThinkingBudgetLogitProcessor", custom_params=own_marks)[:2] == [
        8,
        9,
    ]
