"""What a published template writes for a turn is parsed back into that turn."""

import json
import os
import random

import pytest
from support.chats import TOOLS, turn
from support.paths import LONG
from support.scripted_model import ENDS, ID_OF, sampling, saying
from text.replies import BERN, BOTH_TOOLS, QUESTION, calls_of, reply, source_of
from transformers import PreTrainedTokenizerFast

from lockstep import LLM, InvalidArgument, SamplingParams

TEXTS = ["Zürich", "12", "true", 'a "b" \\ {c', "two\n lines }", "[x] 🌧", "it's, f(x=1)", ""]

ONE_OF_EACH = ["qwen2_5", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think"]
ONE_OF_EACH += ["llama3_1", "deepseekv3", "deepseekv3_v4", "deepseekv3_v6", "mistral_medium_3_5"]
ONE_OF_EACH += ["mistral_list", "gptoss", "glm4moe", "glm4_7", "kimi", "olmo3_instruct", "granite4"]
OTHERS = ["qwen2_5_v2", "qwen3_v2", "qwen3_instruct_2507", "qwen3_instruct_2507_v2", "qwen3_vl"]
OTHERS += ["qwen3_coder_v2", "qwen3_coder_next", "qwen3_6", "llama3_2", "nemotron_3_nano"]
OTHERS += ["deepseekv3_v2", "deepseekv3_v5", "mistral_large_4", "glm5", "olmo3_instruct_v3"]
NAMES = [*ONE_OF_EACH, *(pytest.param(name, marks=pytest.mark.long) for name in OTHERS)]


@pytest.fixture(scope="module")
def reference(scripted):
    return PreTrainedTokenizerFast.from_pretrained(scripted)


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
    if name == "gptoss":  # Its template has no place for a text beside a call.
        message |= {"thinking": reasoning, "content": "" if calls else content}
    for index, function in enumerate(functions):
        id = f"functions.{function['name']}:{index}" if name == "kimi" else "call12345"
        message.setdefault("tool_calls", []).append(
            {"id": id, "type": "function", "function": function}
        )
    options = {"tools": BOTH_TOOLS, "chat_template": source_of(name), "tokenize": False}
    prompt = reference.apply_chat_template(QUESTION, add_generation_prompt=True, **options)
    whole = reference.apply_chat_template([*QUESTION, message], **options)
    common = len(os.path.commonprefix([prompt, whole]))
    if not whole.startswith(prompt):  # R1 opens the reasoning, and drops it from a finished turn.
        common = prompt.rindex("<think>")
        whole = f"{whole[:common]}{reasoning}\n</think>\n\n{whole[common:]}"
    if name.startswith("glm"):  # It stops at the next turn's role.
        return whole[common:], "<|observation|>" if calls else "<|user|>"
    end = next(end for end in [*ENDS, "<|call|>"] if whole.rstrip().endswith(end))
    return whole[common : whole.rindex(end)], end


@pytest.mark.parametrize("name", NAMES)
def test_turns_come_back_from_their_templates(llm, reference, name):
    rng = random.Random(name)
    for count in [0, 1, 1, 1 if name.startswith(("llama", "gptoss")) else 3] * (10 if LONG else 1):
        calls = [random_call(rng) for _ in range(count)]
        if name.startswith(("qwen", "glm")) and count > 1:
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
GLM_CITY = "<arg_key>city</arg_key>\n<arg_value>Bern</arg_value>"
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
        ("glm4moe", f"<tool_call>weather\n{GLM_CITY}", None, BERN),
        ("glm4moe", "<tool_call>weather\n<arg_key>city</arg_key></tool_call>", ..., []),
        ("glm4moe", f"<tool_call>weather please{GLM_CITY}</tool_call>", ..., []),
        (
            "olmo3_instruct",
            "<function_calls>weather(city='Bern',)</function_calls> f()",
            "f()",
            BERN,
        ),
        (
            "olmo3_instruct",
            f"<function_calls>note(place={PRINTED!r})",
            None,
            [("note", {"place": PRINTED})],
        ),
        ("olmo3_instruct", "<function_calls>weather('Bern')</function_calls>", ..., []),
        ("olmo3_instruct", "<function_calls>weather(city=Bern)</function_calls>", ..., []),
        ("olmo3_instruct", "weather(city='Bern')", ..., []),
        ("smollm3", f"<tool_call>\n{CALL}\n</tool_call>", None, BERN),
        ("phi4_mini", f"<|tool_call|>[{CALL}, {CALL}]<|/tool_call|>", None, BERN * 2),
        ("phi4_mini", f"functools[{CALL}]", None, BERN),
        ("phi4_mini", f"[{CALL}]", None, BERN),
        ("phi4_mini", "import functools", ..., []),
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


@pytest.mark.parametrize(
    ("name", "variables", "text", "reasoning", "content"),
    [
        ("glm4moe", {}, "\n<think>a</think>\nb", "a", "b"),
        ("glm4moe", {"enable_thinking": False}, "\nb", None, "b"),
        ("olmo3_think", {}, "a</think>\n\nb", "a", "b"),
        ("phi4_mini_reasoning", {}, "<think>\na\n</think>\n\nb", "a", "b"),
        ("smollm3", {}, "<think>\na\n</think>\nb", "a", "b"),
        ("granite3_3", {"thinking": True}, "<think>a</think><response>b</response>", "a", "b"),
        ("granite3_2", {}, "Here is my thought process:\na\nHere is my response:\nb", "a", "b"),
        ("granite3_3", {}, "<response>b</response>", None, "<response>b</response>"),
    ],
)
def test_each_familys_reasoning(llm, name, variables, text, reasoning, content):
    options = {"chat_template": source_of(name), "chat_template_kwargs": variables}
    message = reply(llm, saying(text), tools=None, **options).message
    assert (message.get("reasoning"), message["content"]) == (reasoning, content)


def test_glm_reasons_before_a_constraint_though_it_begins_with_a_line_break(llm):
    params = saying("\n<think>a</think>yes", structured_outputs={"choice": ["yes", "no"]})
    message = reply(llm, params, tools=None, chat_template=source_of("glm4moe")).message
    assert (message["reasoning"], message["content"]) == ("a", "yes")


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
    if name.startswith("olmo"):
        end = "<|im_end|>"  # Its template has the EOS only after a chat's last turn.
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


def prompt_of(llm, messages, name, **options):
    options |= {"use_tqdm": False, "chat_template": source_of(name)}
    return llm.chat(messages, SamplingParams(max_tokens=0), **options)[0].prompt


def test_glms_next_role_follows_whatever_ended_the_sample(llm):
    chat = [*QUESTION, turn("assistant", "No"), turn("user", "Why?")]
    for end, rest in [("<|user|>", ""), ("<|endoftext|>", "<|user|>")]:
        prompt = prompt_of(llm, chat, "glm4moe", required_prefix_token_ids=[ID_OF[end]])
        assert prompt == f"{end}{rest}\nWhy?<|assistant|>"


def test_kimis_calls_have_their_names_in_their_ids(llm):
    body = '<|tool_call_argument_begin|>{"city": "Bern"}<|tool_call_end|>'
    text = f"<|tool_call_begin|>functions.weather:7{body}" * 2
    message = reply(llm, saying(text), chat_template=source_of("kimi")).message
    own, repeated = (each["id"] for each in message["tool_calls"])
    assert own == "functions.weather:7" != repeated
    results = [turn("tool", "Sunny", tool_call_id=id) for id in (own, repeated)]
    prompt = prompt_of(llm, [*QUESTION, message, *results], "kimi", tools=TOOLS)
    for id in ("functions.weather:7", "functions.weather:1"):
        assert f"<|tool_call_begin|>{id}{body}" in prompt and f"## Return of {id}" in prompt


def test_phi_is_given_its_tools_in_the_system_message(llm, reference):
    functions = json.dumps([tool["function"] for tool in TOOLS], ensure_ascii=False)
    options = {"chat_template": source_of("phi4_mini"), "add_generation_prompt": True}
    for text in ["", "Be brief."]:
        chat = [turn("system", text, tools=functions), *QUESTION]
        ours = prompt_of(
            llm, [turn("system", text)] * bool(text) + QUESTION, "phi4_mini", tools=TOOLS
        )
        assert ours == reference.apply_chat_template(chat, tokenize=False, **options)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("granite", f"<|tool_call|>[{CALL}, {CALL}]"),
        ("granite3_3", f"<|tool_call|>[{CALL}]"),
        ("smollm3", f"<tool_call>\n{CALL}\n</tool_call>"),
        ("phi4_mini", f"<|tool_call|>[{CALL}]<|/tool_call|>"),
    ],
)
def test_a_template_that_reads_no_calls_is_shown_them_as_text(llm, name, text):
    options = {"tools": TOOLS, "chat_template": source_of(name)}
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
    "any": {
        "properties": {"a": SMALL, "b": SMALL, "c": {"$ref": "#/$defs/C"}},
        "$defs": {"C": SMALL},
    },
    "now": {"type": "object", "properties": {}},
}
STRICT_TOOLS = [
    {"type": "function", "function": {"name": name, "description": "Any", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]


@pytest.mark.parametrize("name", [*NAMES, "granite", "phi4_mini", "no parser"])
def test_required_calls_fit_their_schemas(llm, jsonschema, name):
    plain = "{{ tools | tojson }}{{ messages[0].content }}"
    options = {"chat_template": plain if name == "no parser" else source_of(name)}
    # Only the constraint guides the model's scripts away. Bias makes strings and reasoning end.
    bias = {ID_OF['"']: 3, ID_OF["</think>"]: 3, ID_OF[ENDS[0]]: 3}
    bias |= {ID_OF["<|end|>"]: 3, ID_OF["</arg_value>"]: 3}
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
