"""What each kind of constraint allows, what is refused, and how they meet the other fields."""

import json
import math
import re
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.worded_model import tiny_weights

from lockstep import LLM, InvalidArgument, SamplingParams

EOS = 2


def samples(llm, structure=None, **fields):
    params = SamplingParams(**{"n": 8, "seed": 1, "max_tokens": 60} | fields)
    params.structured_outputs = structure
    return llm.generate("Say:", params, use_tqdm=False)[0].outputs


def texts(llm, structure, **fields):
    found = samples(llm, structure, **fields)
    assert {sample.finish_reason for sample in found} == {"stop"}
    return {sample.text for sample in found}


@pytest.mark.parametrize(
    ("structure", "language"),
    [
        ({"regex": "a/?[bc]"}, {"ab", "ac", "a/b", "a/c"}),
        ({"regex": "^(é|)$"}, {"é", ""}),
        ({"choice": ["a", "ab", 'q"\\\x7f\n', "", "日本"]}, {"a", "ab", 'q"\\\x7f\n', "", "日本"}),
        ({"grammar": 'start: "<" A ">"\nA: /[12]/'}, {"<1>", "<2>"}),
        (
            {
                "grammar": '# a ::= b\nroot ::= my-x\n | "/\\"" [+\\]-]\n'
                'my-x ::= "\\u00e9#"{2} ( | "?")'
            },
            {"é#é#", "é#é#?", '/"+', '/"]', '/"-'},
        ),
        # A greedy lexer would take "ab", and then lack "abc".
        ({"grammar": 'root ::= ("a" | "ab") "bc"'}, {"abc", "abbc"}),
        ({"grammar": "root ::= [^\\x00-\\x60c-\\U0010FFFF]"}, {"a", "b"}),
        (
            {"json": {"items": {"const": 1}, "type": "array", "maxItems": 2}}
            | {"disable_any_whitespace": True},
            {"[]", "[1]", "[1,1]"},
        ),
        (
            {"json": '{"const": [1]}', "whitespace_pattern": "\t"},
            {"[1]", "[\t1]", "[1\t]", "[\t1\t]"},
        ),
    ],
)
def test_samples_are_the_whole_language_and_no_more(llm, structure, language):
    assert texts(llm, structure, n=100, temperature=50) == language


def dates(kind, pattern):
    return {"json": {"type": "string", "format": kind, "pattern": f"^({pattern})$"}}


def test_dates_and_times_are_real_ones(llm):
    def found(*schema):
        return set(map(json.loads, texts(llm, dates(*schema), n=60, temperature=50)))

    leap_days = found("date", "(0000|1900|2000|2023|2024)-02-29")
    assert leap_days == {"2000-02-29", "2024-02-29"}
    assert found("date", "000[01]-12-31") == {"0001-12-31"}
    assert found("time", "12:00:[56]0Z") == {"12:00:50Z"}
    assert found("date-time", "2023-02-2[89]T12:00:[56]0Z") == {"2023-02-28T12:00:50Z"}
    data = {"format": "date"}
    schema = {"properties": {"enum": {"const": data}}, "required": ["enum"], "maxProperties": 1}
    [text] = texts(llm, {"json": schema | {"type": "object"}, "whitespace_pattern": ""})
    assert json.loads(text) == {"enum": data}


def test_a_recursive_gbnf_grammar(llm):
    found = texts(llm, {"grammar": 'root ::= "(" root ")" | x\nx ::= [0-9] | "[" x "]"'}, n=40)
    for text in found:
        left, square, right = re.fullmatch(r"(\(*)(\[*)\d(.*)", text).groups()
        assert right == "]" * len(square) + ")" * len(left)
    assert max(map(len, found)) >= 5


def test_a_mask_has_exactly_the_tokens_that_continue_a_choice(llm):
    choices = ["the theory", "there", "then"]
    spelled = [llm.detokenize([token], skip_special_tokens=False) for token in range(49152)]
    for sample in samples(llm, {"choice": choices}, n=3, temperature=50, return_sampling_mask=True):
        for length, mask in enumerate(sample.sampling_mask):
            so_far = llm.detokenize(sample.token_ids[:length])
            rests = [choice[len(so_far) :] for choice in choices if choice.startswith(so_far)]
            starts = {rest[:end] for rest in rests for end in range(1, len(rest) + 1)}
            wanted = [token for token, text in enumerate(spelled) if text in starts]
            assert mask == [EOS] * (so_far in choices) + wanted


def test_log_probabilities_are_raw_and_as_drawn(llm, worded):
    fields = {"temperature": 0.7, "top_k": 5, "logprobs": -1, "n": 1, "max_tokens": 6}
    regex = {"regex": "[a-z]{40}"}
    [sample] = samples(llm, regex, return_drawn_logprobs=True, **fields)
    with LLM(worded, threads=1, logprobs_mode="processed_logprobs") as processed:
        [again] = samples(processed, regex, return_sampling_mask=True, **fields)
    assert again.token_ids == sample.token_ids
    score = SamplingParams(max_tokens=0, prompt_logprobs=0)
    [scored] = llm.generate([llm.tokenize("Say:") + sample.token_ids], score, use_tqdm=False)
    for i, token in enumerate(sample.token_ids):
        raw, mask = sample.logprobs[i], again.sampling_mask[i]
        assert raw[token].logprob == scored.prompt_logprobs[i - 6][token].logprob
        assert sample.drawn_logprobs[i] == again.logprobs[i][token].logprob
        assert len(mask) == 5 and all(raw[other].decoded_token.isalpha() for other in mask)
        total = math.log(sum(math.exp(raw[other].logprob / 0.7) for other in mask))
        assert sample.drawn_logprobs[i] == pytest.approx(raw[token].logprob / 0.7 - total, abs=1e-4)


def test_a_sample_stops_only_where_its_text_is_whole(llm):
    one = llm.tokenize("1")[0]
    found = samples(llm, {"regex": r"[0-2]{3,9}"}, stop_token_ids=[one], logit_bias={one: 50})
    assert all(re.fullmatch("[02]{3}", s.text) and s.stop_reason == one for s in found)


def test_min_tokens_holds_until_nothing_else_may_follow(llm):
    eager = {"logit_bias": {EOS: 50}}
    assert {len(text) for text in texts(llm, {"regex": "[0-9]+"}, min_tokens=4, **eager)} == {4}
    assert texts(llm, {"regex": "7{1,2}"}, min_tokens=9, **eager) == {"77"}


@pytest.mark.parametrize("marker", ["<|im_start|>", "**", "*.*"])
def test_the_text_is_free_until_its_marker(llm, marker):
    pieces = ["<|im_start|>", "*", "**", "***", ".", ".*", "*.", ".**", "x"]
    bias = dict.fromkeys([EOS, *(llm.tokenize(piece)[0] for piece in pieces)], 30)
    structure = {"regex": "[0-9]{2}", "begins_after": marker}
    fields = {"logit_bias": bias, "n": 30, "max_tokens": 900, "skip_special_tokens": False}
    found = [text.partition(marker) for text in texts(llm, structure, temperature=2, **fields)]
    assert all(re.fullmatch("[0-9]{2}", after) for _, _, after in found)
    assert len({before for before, _, _ in found}) > 5


def test_only_a_sample_that_begins_with_the_opener_is_free(llm):
    structure = {"regex": "[0-2]", "begins_after": "!", "if_opened_by": "?"}
    allowed = [llm.tokenize(text)[0] for text in "01?!x"]
    found = texts(llm, structure, n=60, temperature=50, allowed_token_ids=allowed)
    assert all(re.fullmatch(r"(\?[^!]*!)?[01]", text) for text in found)
    assert "0" in found and any("x" in text for text in found)
    assert texts(llm, structure | {"if_opened_by": "12"}, n=60, temperature=50) == set("012")


def test_a_grammar_names_special_tokens_and_no_pattern_matches_them(llm):
    start = llm.tokenize("<|im_start|>")[0]
    [named] = samples(llm, {"grammar": 'start: <|im_start|> "7"'}, n=1)
    assert named.token_ids == [start, *llm.tokenize("7"), EOS]
    [free] = samples(llm, {"regex": "(?s).+"}, n=1, logit_bias={start: 50})
    assert start not in free.token_ids


def test_bad_words_and_allowed_token_ids(llm):
    one, two, cat, spaced_cat = (llm.tokenize(text)[0] for text in ("1", "2", "cat", " cat"))
    allowed = [one, two, cat, spaced_cat]
    fields = {"allowed_token_ids": allowed, "temperature": 50}
    assert {token for s in samples(llm, **fields) for token in s.token_ids} == set(allowed)
    text = "|".join(s.text for s in samples(llm, bad_words=["cat", "121"], **fields))
    assert set(re.findall("(?=([12]{3}))", text)) == {
        "111",
        "112",
        "122",
        "211",
        "212",
        "221",
        "222",
    }
    assert "cat" not in text
    assert texts(llm, {"regex": "[0-9]{2}"}, n=40, bad_words=["22"], **fields) == {"11", "12", "21"}


def test_a_processor_sees_the_mask_and_cannot_lift_it(llm):
    counts = set()

    def flatten(output, logits):
        counts.add(int(np.isfinite(np.asarray(logits)).sum()))
        logits[:] = 0
        return logits

    assert texts(llm, {"regex": "[0-2]"}, n=30, logits_processors=[flatten]) == {"0", "1", "2"}
    assert counts == {3, 1}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"structured_outputs": {"regex": "12"}, "bad_words": ["2"]}, "together allow no token"),
        ({"structured_outputs": {"grammar": 'start: "1" x\nx: x "2"'}}, "grammar cannot go on"),
    ],
)
def test_a_dead_end_fails_only_its_request(llm, fields, cause):
    good = SamplingParams(seed=1, structured_outputs={"regex": "[0-9]{9}"})
    bad = SamplingParams(n=2, **fields)
    outputs = llm.generate(["a"] * 3, [good, bad, good], use_tqdm=False, return_errors=True)
    assert "dead end after 1 tokens" in outputs[1].error and cause in outputs[1].error
    assert outputs[0].outputs == outputs[2].outputs and len(outputs[0].outputs[0].text) == 9


@pytest.mark.parametrize(
    ("structure", "cause"),
    [
        ({"json": {"type": "array", "uniqueItems": True}}, "JSON schema.*uniqueItems"),
        ({"json": {"properties": {"a": {"not": {"const": 1}}}}}, '"not"'),
        ({"json": {"if": {"const": 1}, "then": False}}, '"if"'),
        ({"json": {"oneOf": [{"type": "integer"}, {"minimum": 3}]}}, "oneOf"),
        ({"json": {"type": "string", "format": "colour"}}, "colour"),
        ({"json": {"type": "object", "minProperties": 2}}, "minProperties"),
        ({"json": {"x-guidance": {"lenient": True}}}, "x-guidance"),
        ({"json": {"$ref": "other.json"}}, "other.json"),
        ({"json": {"type": "integer", "minimum": 2, "maximum": 1}}, "Unsatisfiable"),
        ({"json": {"properties": dict.fromkeys(map(str, range(2001)), True)}}, "limit of 2000"),
        ({"json": "{'type': 'object'}"}, "JSON schema cannot be used"),
        ({"json": "[]"}, "expected an object"),
        ({"regex": "(a"}, "(?s)regex cannot be used.*unclosed"),
        ({"regex": "(?=a)"}, "look-around"),
        ({"regex": "a\\"}, "lone backslash"),
        ({"regex": "a\0b"}, "NUL"),
        ({"regex": r"[^\s\S]"}, "no token"),
        ({"regex": "a" * 2**18 + "a"}, "at most 262144 bytes"),
        ({"regex": ""}, "empty"),
        ({"choice": []}, "empty"),
        ({"regex": "a", "choice": ["a"]}, "one of"),
        ({"begins_after": "a"}, "one of"),
        ({"structural_tag": "{}"}, "structural_tag.*not supported"),
        ({"json_object": True, "disable_additional_properties": True}, "additionalProperties"),
        ({"grammar": "start: other"}, "other"),
        ({"grammar": 'a ::= "a"'}, "no rule named root"),
        ({"grammar": 'root ::= "a"\n  b'}, "line 2: there is no rule b"),
        ({"grammar": 'root ::= "a"\nroot ::= "b"'}, "defined twice"),
        ({"grammar": 'root ::= "a'}, "ends within"),
        ({"grammar": 'root ::= "a" ;'}, "line 1: expected"),
    ],
)
def test_a_bad_grammar_is_refused_with_its_cause(llm, structure, cause):
    with pytest.raises(InvalidArgument, match=cause):
        samples(llm, structure)


def test_other_refusals(llm):
    for fields, cause in [
        ({"structure": {"regex": "a"}, "ignore_eos": True}, "ignore_eos"),
        ({"allowed_token_ids": [49152]}, "allowed_token_ids is out of range"),
        ({"allowed_token_ids": []}, "allowed_token_ids: it is empty"),
        ({"bad_words": [""]}, "bad_words"),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            samples(llm, **fields)


def chain_of_refs(length):
    links = {f"{i:x}": {"items": {"$ref": f"#/$defs/{i + 1:x}"}} for i in range(length)}
    schema = {"type": "null", "$ref": "#/$defs/0", "$defs": links | {f"{length:x}": {}}}
    return json.dumps(schema)


@pytest.mark.parametrize(
    "structure",
    [
        {
            "grammar": "start: a0\n"
            + "".join(f"a{i}:a{i + 1}\n" for i in range(19000))
            + 'a19000:"null"'
        },
        {
            "grammar": "start: A0\n"
            + "".join(f"A{i}:A{i + 1}\n" for i in range(19000))
            + 'A19000:"null"'
        },
        {"json": chain_of_refs(1990)},
    ],
)
def test_a_long_chain_of_rules_does_not_overflow_the_stack(llm, structure):
    assert texts(llm, structure, n=1) == {"null"}


def test_a_request_that_is_kept_through_an_update_keeps_its_place(worded):
    begun, updated = threading.Event(), threading.Event()

    def dawdle(output, logits):
        if len(output) > 2:
            begun.set()
        updated.wait(0.01)
        return logits

    pattern = "(1[ab]2[cd]){200}"
    with LLM(worded, threads=1) as llm, ThreadPoolExecutor(1) as pool:
        fields = {"n": 1, "max_tokens": 900, "logits_processors": [dawdle]}
        future = pool.submit(samples, llm, {"regex": pattern}, **fields)
        assert begun.wait(60)
        llm.update_weights(tiny_weights(seed=1), running="keep")
        updated.set()
        [sample] = future.result()
    assert re.fullmatch(pattern, sample.text) and len(set(sample.token_weight_versions)) == 2
