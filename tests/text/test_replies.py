"""What a published template writes for a turn is parsed back into that turn."""

import json
import os
import random

import pytest
from huggingface_hub import snapshot_download
from support.chats import TEMPLATES, TOOLS, turn
from support.paths import LONG, TRAINED_MOE
from support.scripted_model import ENDS, ID_OF, sampling, saying
from transformers import PreTrainedTokenizerFast

from lockstep import LLM, InvalidArgument, SamplingParams

QUESTION = [turn("user", "Will it rain?")]
NOTE = {
    "type": "object",
    "properties": {
        "text": {"type": "string", "description": "Any"},
        "count": {"type": "integer", "description": "Any"},
        "urgent": {"type": "boolean", "description": "Any"},
        "place": {"type": "object", "description": "Any"},
    },
}
BOTH_TOOLS = [
    *TOOLS,
    {"type": "function", "function": {"name": "note", "description": "Notes.", "parameters": NOTE}},
]
TEXTS = ["Zürich", "12", "true", 'a "b" \\ {c', "two\n lines }", "[x] 🌧", ""]

# The format of Mistral 7B v0.3's template, which TRL lacks.
MISTRAL_LIST_STYLE = (
    "{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}'
    "{% endfor %}]</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)
ONE_OF_EACH = ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think"]
ONE_OF_EACH += ["llama3_1", "deepseekv3", "deepseekv3_v4", "deepseekv3_v6", "mistral_medium_3_5"]
ONE_OF_EACH += ["mistral_list"]
OTHERS = ["qwen2_5_v2", "qwen3_v2", "qwen3_instruct_2507", "qwen3_instruct_2507_v2", "qwen3_vl"]
OTHERS += ["qwen3_coder_v2", "qwen3_coder_next", "qwen3_6", "llama3_2", "nemotron_3_nano"]
OTHERS += ["deepseekv3_v2", "deepseekv3_v5", "mistral_large_4"]
NAMES = [*ONE_OF_EACH, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)]


def source_of(name):
    if name == "mistral_list":
        return MISTRAL_LIST_STYLE
    if name == "granite":
        folder = snapshot_download(TRAINED_MOE, allow_patterns=["*.json"])
        return PreTrainedTokenizerFast.from_pretrained(folder).chat_template
    # DeepSeek's templates write calls, but leave it to their user to describe the tools.
    tools = "{{ tools | tojson }}" if name.startswith("deepseek") else ""
    return tools + (TEMPLATES / f"{name}.jinja").read_text()


@pytest.fixture(scope="module")
def llm(scripted):
    with LLM(scripted, threads=1) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(scripted):
    return PreTrainedTokenizerFast.from_pretrained(scripted)


def reply(llm, params, messages=QUESTION, tools=BOTH_TOOLS, **options):
    return llm.chat(messages, params, use_tqdm=False, tools=tools, **options)[0].outputs[0]


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]


def random_call(rng):
    note = {"text": rng.choice(TEXTS), "count": rng.randrange(-9, 9), "urgent": rng.random() < 0.5}
    note["place"] = {"near": [None, rng.choice(TEXTS)]}
    weather = {"city": rng.choice(TEXTS), "days": [1, 2.5]}
    return rng.choice([("note", note), ("note", note), ("weather", weather), ("note", {})])


def as_written_by(reference, name, calls, content, reasoning):
    """What the model must say for its template to show this turn, and the turn's last token."""
    spell = (
        (lambda value: json.dumps(value)) if name.startswith("deepseek") else lambda value: value
    )
    functions = [{"name": tool, "arguments": spell(arguments)} for tool, arguments in calls]
    message = turn("assistant", content, reasoning_content=reasoning)
    if calls:
        message["tool_calls"] = [
            {"id": "call12345", "type": "function", "function": function} for function in functions
        ]
    options = {"tools": BOTH_TOOLS, "chat_template": source_of(name), "tokenize": False}
    prompt = reference.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    whole = reference.apply_chat_template([*QUESTION, message], **options)
    common = len(os.path.commonprefix([prompt, whole]))
    if not whole.startswith(prompt):  # R1 opens the reasoning, and drops it from a finished turn.
        common = prompt.rindex("<think>")
        whole = f"{whole[:common]}{reasoning}\n</think>\n\n{whole[common:]}"
    end = next(end for end in ENDS if whole.rstrip().endswith(end))
    return whole[common : whole.rindex(end)], end


@pytest.mark.parametrize("name", NAMES)
def test_turns_come_back_from_their_templates(llm, reference, name):
    rng = random.Random(name)
    for count in [0, 1, 1, 1 if name.startswith("llama") else 3] * (10 if LONG else 1):
        calls = [random_call(rng) for _ in range(count)]
        if name.startswith("qwen") and count > 1:
            calls[0] = ("note", {"text": "</tool_call>"})
        content, reasoning = rng.choice(["Let me see.", "" if calls else "No."]), "Hmm,\nrain?"
        text, end = as_written_by(reference, name, calls, content, reasoning)
        params = saying(text, spelled_out=rng.random() < 0.5, end=end)
        sample = reply(llm, params, chat_template=source_of(name))
        assert calls_of(sample.message) == calls, text
        assert (sample.message["content"] or "") == (content if content in text else "")
        assert sample.message.get("reasoning", "") == (reasoning if reasoning in text else "")
        assert sample.finish_reason == ("tool_calls" if calls else "stop")


CALL = '{"name": "weather", "arguments": {"city": "Bern"}}'
BERN = [("weather", {"city": "Bern"})]
PRINTED = {"near": [None, True, "it's", 'a "None"\n', "\\'\"\x07"]}


@pytest.mark.parametrize(
    ("name", "text", "content", "calls"),
    [
        ("qwen2_5", f"<tool_call>{CALL}</tool_call>\nDone. ", "Done. ", BERN),
        ("qwen2_5", f"A\n<tool_call>{CALL}</tool_call>\nB", "A\nB", BERN),
        ("qwen2_5", f"<tool_call>\n{CALL}", None, BERN),
        ("qwen2_5", f'<tool_call>{{"a\n<tool_call>{CALL}</tool_call>', '<tool_call>{"a\n', BERN),
        ("qwen2_5", f"<tool_call>{CALL[:-1]}</tool_call>", ..., []),
        ("qwen2_5", f'<tool_call>{CALL[:-1]}, "why": 1}}</tool_call>', ..., []),
        ("qwen2_5", " It ends as a marker begins: <tool", ..., []),
        ("qwen3", "Write <think> first.", ..., []),
        (
            "qwen3_coder",
            "<tool_call><function=note><parameter=place>"
            + repr(PRINTED)
            + "</parameter></function></tool_call>",
            None,
            [("note", {"place": PRINTED})],
        ),
        ("qwen3_coder", "<tool_call><function=note><parameter=text></tool_call>", ..., []),
        ("llama3_1", f"<|python_tag|>{CALL}; {CALL}", None, BERN * 2),
        ("llama3_1", '{"name": "Ada"}', ..., []),
        ("llama3_1", f"For example: {CALL}", ..., []),
        ("llama3_1", "<|python_tag|>print(1)", ..., []),
        ("granite", f"<|tool_call|>[{CALL}, {CALL}]", None, BERN * 2),
        ("granite", f"Sure. <tool_call>[{CALL}]", "Sure.", BERN),
        ("granite", f'<|tool_call|>[{CALL}, {{"name', '{"name', BERN),
        ("granite", "[1, 2]", ..., []),
        ("mistral_medium_3_5", '[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Bern"}', None, BERN),
    ],
)
def test_what_is_no_call_stays_text(llm, name, text, content, calls):
    message = reply(llm, saying(text), chat_template=source_of(name)).message
    assert (message["content"], calls_of(message)) == (text if content is ... else content, calls)


def test_a_sample_that_is_cut_short(llm):
    text = f"<think>Hm</think><tool_call>{CALL}</tool_call><tool_call>{CALL}"
    sample = reply(llm, saying(text, end=""))
    assert (sample.finish_reason, calls_of(sample.message)) == ("length", BERN)
    assert sample.message["content"] == f"<tool_call>{CALL}"
    assert sample.text == f"Hm{CALL}{CALL}", "the text skips special tokens as it always does"
    message = reply(llm, saying(text, max_tokens=2)).message
    assert (message["reasoning"], message["content"]) == ("H", "")


@pytest.mark.parametrize("spelled_out", [False, True])
def test_a_marker_may_be_a_stop_string(llm, spelled_out):
    text = f"See.<tool_call>{CALL}</tool_call>More"
    at_closer = reply(llm, saying(text, spelled_out, stop="</tool_call>"))
    assert (calls_of(at_closer.message), at_closer.message["content"]) == (BERN, "See.")
    assert (at_closer.finish_reason, at_closer.stop_reason) == ("tool_calls", "</tool_call>")
    assert reply(llm, saying(text, spelled_out, stop="<tool_call>")).message["content"] == "See."


def test_half_a_character_stays_before_its_marker(llm):
    first, second = llm.tokenize("é")
    opener, closer, end = (ID_OF[marker] for marker in ("<think>", "</think>", ENDS[0]))
    for rest, parts in [([ID_OF["b"]], ("\ufffd", "b")), ([second], ("é", ""))]:
        message = reply(llm, sampling([opener, first, closer, *rest, end])).message
        assert (message["reasoning"], message["content"]) == parts


def test_reasoning_follows_the_prompt(llm):
    def parts(text, messages=QUESTION, **options):
        message = reply(llm, saying(text), messages, None, **options).message
        return message.get("reasoning"), message["content"]

    def begun(**fields):
        return [*QUESTION, {"role": "assistant", "content": "", **fields}]

    off = {"chat_template_kwargs": {"enable_thinking": False}}
    assert parts("<think>a</think>b") == ("a", "b")
    assert parts("<think>a</think>b", **off) == (None, "ab")
    assert parts("[THINK]a[/THINK]b", chat_template=source_of("mistral_medium_3_5")) == ("a", "b")
    assert parts(" b", begun(content="a"), continue_final_message=True) == (None, " b")
    for messages, field in [(begun(content="<think>a"), True), (begun(reasoning="a"), "reasoning")]:
        assert parts(" b</think>c", messages, continue_final_message=field) == (" b", "c")


def test_parsers_can_be_named(scripted):
    params = saying(f"<think>a</think>{CALL}", spelled_out=True)
    with LLM(scripted, tool_call_parser="llama3_json", reasoning_parser="deepseek_r1") as llm:
        message = reply(llm, params, chat_template=source_of("qwen2_5")).message
        assert (message["reasoning"], calls_of(message)) == ("a", BERN)
    with LLM(scripted, enable_auto_tool_choice=False, reasoning_parser="none") as llm:
        text = f"<think>a</think><tool_call>{CALL}</tool_call>"
        assert reply(llm, saying(text, spelled_out=True)).message["content"] == text
    with pytest.raises(InvalidArgument, match=r'"pythonic"; it must be auto, none or .*hermes'):
        LLM(scripted, tool_call_parser="pythonic")


@pytest.mark.parametrize("name", [*NAMES, "granite"])
def test_a_later_turn_extends_the_sampled_tokens(llm, reference, name):
    options = {"use_tqdm": False, "tools": BOTH_TOOLS, "chat_template": source_of(name)}
    if name == "granite":
        text, end = f"<|tool_call|>[{CALL}]", "<|end_of_text|>"
    else:
        text, end = as_written_by(reference, name, BERN, "", "Hmm.")
    result = turn("tool", f"Sunny{end}", tool_call_id="call12345")
    for said in [end, ""]:
        (first,) = llm.chat(QUESTION, saying(text, spelled_out=True, end=said), **options)
        sample = first.outputs[0]
        ids = {"prompt_token_ids": first.prompt_token_ids, "generation_token_ids": sample.token_ids}
        chats = [[*QUESTION, sample.message | more, result] for more in ({}, ids)]
        as_text, exact = llm.chat(chats, SamplingParams(max_tokens=0), **options)
        sampled = first.prompt_token_ids + sample.token_ids + [ID_OF[end]] * (not said)
        # What the template writes after the turn, which is the last but one that ends so.
        rest = as_text.prompt[as_text.prompt.rindex(end, 0, as_text.prompt.index("Sunny")) :]
        assert exact.prompt_token_ids == sampled + llm.tokenize(rest)[1:]
        assert exact.prompt == llm.detokenize(exact.prompt_token_ids, skip_special_tokens=False)


def test_granite_is_shown_its_own_calls(llm):
    options = {"tools": TOOLS, "chat_template": source_of("granite")}
    text = f"<|tool_call|>[{CALL}, {CALL}]"
    message = reply(llm, saying(text), **options).message
    chats = [
        [*QUESTION, said, turn("tool", "Sunny")] for said in (message, turn("assistant", text))
    ]
    parsed, written = llm.chat(chats, SamplingParams(max_tokens=0), use_tqdm=False, **options)
    assert parsed.prompt == written.prompt


def test_token_ids_that_cannot_be_extended(llm):
    def refusal(messages, **options):
        with pytest.raises(InvalidArgument) as error:
            reply(llm, SamplingParams(max_tokens=0), messages, None, **options)
        return str(error.value)

    said = turn("assistant", "No", prompt_token_ids=[1], generation_token_ids=[2])
    assert "needs an assistant's message" in refusal(QUESTION, required_prefix_token_ids=[1])
    assert "messages[1].prompt_token_ids" in refusal([*QUESTION, said | {"prompt_token_ids": None}])
    assert "out of range" in refusal([*QUESTION, said], required_prefix_token_ids=[10**6])
    assert "cannot be continued" in refusal([*QUESTION, said], continue_final_message=True)


def test_a_template_without_an_end_of_turn_loses_no_text(llm):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}\n\n{% endfor %}assistant: "
    chat = [*QUESTION, turn("assistant", "No"), turn("user", "a</s>b")]
    options = {"chat_template": source, "required_prefix_token_ids": [40, 41]}
    (output,) = llm.chat(chat, SamplingParams(max_tokens=0), use_tqdm=False, **options)
    assert output.prompt_token_ids == [40, 41, *llm.tokenize("\n\nuser: a</s>b\n\nassistant: ")]


SMALL = {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = {
    "get": {"properties": {"unit": {"enum": ["C", "F"]}, "day": SMALL}, "required": ["day"]},
    "get_all": {
        "type": "object",
        "properties": {"days": {"type": "array", "items": {"$ref": "#/$defs/Day"}, "maxItems": 2}},
        "required": ["days"],
        "$defs": {"Day": SMALL},
    },
    "code": {
        "properties": {"zip": {"type": "string", "pattern": "^[0-9]{4}$"}},
        "required": ["zip"],
    },
    "note": {"properties": {"text": {"type": "string"}}, "required": ["text"]},
    "now": {"type": "object", "properties": {}},
}
STRICT_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


@pytest.mark.parametrize("name", [*NAMES, "granite", "no parser"])
def test_required_calls_fit_their_schemas(llm, jsonschema, name):
    plain = "{{ tools | tojson }}{{ messages[0].content }}"
    options = {"chat_template": plain if name == "no parser" else source_of(name)}
    # Only the constraint guides the model's scripts away. Bias makes strings and reasoning end.
    bias = {ID_OF['"']: 3, ID_OF["</think>"]: 3, ID_OF[ENDS[0]]: 3}
    params = SamplingParams(n=60 if LONG else 12, seed=1, max_tokens=300, temperature=1e6)
    params.logit_bias = {id: value * params.temperature for id, value in bias.items()}
    for choice in ["required", {"type": "function", "function": {"name": "get"}}]:
        chat = llm.chat(QUESTION, params, False, tools=STRICT_TOOLS, tool_choice=choice, **options)
        ended = [sample for sample in chat[0].outputs if sample.finish_reason != "length"]
        assert ended
        for sample in ended:
            calls = calls_of(sample.message)
            assert calls and sample.message["content"] is None, sample.message
            assert choice == "required" or [tool for tool, _ in calls] == ["get"]
            for tool, arguments in calls:
                jsonschema.validate(arguments, SCHEMAS[tool])
