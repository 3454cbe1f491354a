"""gpt-oss's replies, in the spellings that the model has and its template does not."""

import json
import re

import pytest
from support.chats import TOOLS, turn
from support.scripted_model import ID_OF, saying
from text.replies import BERN, QUESTION, calls_of, reply, source_of

from lockstep import LLM, InvalidArgument, SamplingParams

GPT_OSS = {"chat_template": source_of("gptoss")}
NEXT = "<|end|><|start|>assistant"
THINK = "<|channel|>analysis<|message|>"
FINAL = "<|channel|>final<|message|>"
CITY = '<|message|>{"city": "Bern"}'
CALL = f"<|channel|>commentary to=functions.weather <|constrain|>json{CITY}"
PREAMBLE = f"{THINK}a{NEXT}<|channel|>commentary<|message|>b{NEXT}{CALL}"


def parts_of(message):
    return message.get("reasoning"), message["content"], calls_of(message)


@pytest.mark.parametrize("spelled_out", [False, True])
@pytest.mark.parametrize(
    ("text", "reasoning", "content", "calls"),
    [
        (f"{THINK} a\n{NEXT}{FINAL} b\n", " a\n", " b\n", []),
        (f"{FINAL}b", None, "b", []),
        (f"{THINK}a{NEXT}{THINK}b{FINAL}c", "a\nb", "c", []),
        ("<|channel|>final <|constrain|>json<|message|>{}", None, "{}", []),
        (PREAMBLE, "a", "b", BERN),
        (f" to=functions.weather<|channel|>commentary json{CITY}", None, None, BERN),
        (f"<|channel|>analysis to=functions.weather{CITY}", None, None, BERN),
        (f"{THINK}a{NEXT}<|channel|>comment", "a", "", []),
        ("No header, to be sure.", None, ..., []),
        ("<|channel|>final answer: 4", None, ..., []),
        ("<|channel|>analysis to=python code<|message|>print({})", None, ..., []),
        (CALL[:-1], None, ..., []),
    ],
)
def test_each_channel_has_its_field(llm, text, reasoning, content, calls, spelled_out):
    message = reply(llm, saying(text, spelled_out, "<|return|>"), **GPT_OSS).message
    assert parts_of(message) == (reasoning, text if content is ... else content, calls)


def test_a_call_stays_text_if_none_may_be_made(llm):
    sample = reply(llm, saying(CALL, end="<|call|>"), tool_choice="none", **GPT_OSS)
    assert (sample.message["content"], sample.finish_reason) == (CALL, "stop")


def test_a_message_is_continued(llm):
    def parts(text, field, **begun):
        chat = [*QUESTION, {"role": "assistant", "content": "", **begun}]
        return parts_of(
            reply(llm, saying(text), chat, continue_final_message=field, **GPT_OSS).message
        )

    assert parts(" b", True, content="a") == (None, " b", [])
    assert parts(f" b{NEXT}{FINAL}c", "reasoning", reasoning="a") == (" b", "c", [])


def test_a_turn_with_reasoning_a_text_and_a_call_can_be_sent_back(llm):
    message = reply(llm, saying(PREAMBLE, end="<|call|>"), **GPT_OSS).message
    chat = [*QUESTION, message, turn("tool", "Sunny")]
    tools = [{"type": "function", "function": {"name": "weather"}}]
    chats = [chat, [*chat, turn("assistant", "No."), *QUESTION]]
    waiting, answered = llm.chat(chats, SamplingParams(max_tokens=0), False, tools=tools, **GPT_OSS)
    assert f"{THINK}a\nb{NEXT} to=functions.weather" in waiting.prompt
    assert THINK not in answered.prompt


SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        ({"json": SCHEMA, "whitespace_pattern": ""}, r'\{"ok":(true|false)\}'),
        ({"regex": "[a/]\\/\n\\\\/\\d?"}, r"[a/]/\n\\/\d?"),
        ({"choice": ["yes", "no }"]}, "yes|no }"),
        ({"grammar": 'root ::= "a" [0-9]'}, "a[0-9]"),
        ({"grammar": 'start: rule_0 "}" // }\nrule_0: /b{1,2}/'}, "b{1,2}}"),
    ],
    ids=["json", "regex", "choice", "gbnf", "lark"],
)
def test_a_constraint_is_on_the_final_message(llm, constraint, pattern):
    params = SamplingParams(
        n=12, seed=1, max_tokens=300, temperature=1e6, structured_outputs=constraint
    )
    params.logit_bias = {ID_OF["<|end|>"]: 4 * params.temperature}
    samples = llm.chat(QUESTION, params, False, **GPT_OSS)[0].outputs
    assert {"reasoning" in sample.message for sample in samples} == {False, True}
    for sample in samples:
        assert sample.finish_reason == "stop"
        assert re.fullmatch(pattern, sample.message["content"]), sample.message


def test_with_a_schema_the_model_may_call_instead(llm):
    for text, end in [(CALL, "<|call|>"), (FINAL + '{"ok": true}', "<|return|>")]:
        params = saying(f"{THINK}a{NEXT}{text}", end=end, structured_outputs={"json": SCHEMA})
        reasoning, content, calls = parts_of(reply(llm, params, tools=TOOLS, **GPT_OSS).message)
        assert reasoning == "a"
        assert calls == BERN if text == CALL else json.loads(content) == {"ok": True}


def test_the_two_parsers_go_together(scripted):
    with LLM(scripted, reasoning_parser="none") as llm:
        assert reply(llm, saying(FINAL + "a"), tools=None, **GPT_OSS).text == "finala"
        with pytest.raises(InvalidArgument, match="needs both or neither"):
            reply(llm, saying(CALL), **GPT_OSS)
