"""Chat prompts are those of transformers' apply_chat_template."""

import copy
import itertools
import json
import random
import re
import unicodedata

import pytest
from huggingface_hub import snapshot_download
from jinja2 import TemplateError
from support.chats import TEMPLATES, TOOLS, call, parts, text_files_of, turn
from support.paths import GRANITE_3_3, GRANITE_4, LONG, SMOLLM3, TRAINED_MOE
from text.samples import random_text
from text.snippets import FAILURES, SNIPPETS, VARIABLES
from tokenizers import Tokenizer, models
from transformers import AutoTokenizer, PreTrainedTokenizerFast

OUR_FAMILIES = ("deepseek", "llama3", "qwen2", "qwen3", "smollm2")
OUR_FAMILIES += (
    "gemma.",
    "gemma3.",
    "glm4moe.",
    "gptoss.",
    "mistral.",
    "mistral_v2.",
    "olmo3_instruct.",
)
OUR_FAMILIES += ("mistral_medium_3_5.", "olmo3_think.", "phi3.", "phi3_5.", "phi4.", "phi4_mini.")

# The format of Llama 2's template, which TRL lacks.
LLAMA2_STYLE = (
    "{% set has_system = messages[0]['role'] == 'system' %}"
    "{% for m in (messages[1:] if has_system else messages) %}"
    "{% if (m['role'] == 'user') != (loop.index0 % 2 == 0) %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}"
    "{% set head = '<<SYS>>\\n' + messages[0]['content'] + '\\n<</SYS>>\\n\\n'"
    " if has_system and loop.first else '' %}"
    "{% if m['role'] == 'user' %}"
    "{{ bos_token + '[INST] ' + (head + m['content']).strip() + ' [/INST]' }}"
    "{% else %}{{ ' ' + m['content'].strip() + ' ' + eos_token }}{% endif %}{% endfor %}"
)

# And that of DeepSeek-V2's.
DEEPSEEK_V2_STYLE = (
    "{% set labels = {'system': '', 'user': 'User: ', 'assistant': 'Assistant: '} %}"
    "{{ bos_token }}{% for m in messages if m['role'] in labels %}"
    "{{ labels[m['role']] + m['content'] + (eos_token if m['role'] == 'assistant' else '\n\n') }}"
    "{% endfor %}{{ 'Assistant:' if not add_generation_prompt is false }}"
)

HELLO = [{"role": "user", "content": "Hello"}]
# For a template that shows no message.
SILENCE = [{"role": "user", "content": ""}]
FAILS = (TemplateError, ArithmeticError, SyntaxError, TypeError, ValueError)


def make_model(folder, config=(), files=()):
    """Writes a model's text files, and returns its tokenizer as transformers loads it."""
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", **dict(config)}
    for name, text in {"tokenizer_config.json": json.dumps(config), **dict(files)}.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return PreTrainedTokenizerFast.from_pretrained(folder)


def compare(driver, folder, reference, messages, add_generation_prompt=True, **variables):
    """Both give the same prompt, which is returned, or both fail."""
    request = {"messages": messages, "add_generation_prompt": add_generation_prompt}
    try:
        expected = reference.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=add_generation_prompt, **variables
        )
    except FAILS:
        with pytest.raises(driver.Error):
            driver.render(folder=folder, variables=variables, **request)
        return None
    assert driver.render(folder=folder, variables=variables, **request) == expected
    return expected


def without_recent_characters(text):
    """For lists and dicts: how Python prints these inside one depends on its own version."""
    return "".join(c for c in text if unicodedata.ucd_3_2_0.category(c) != "Cn")


def random_tool_use(rng, without):
    city = without_recent_characters(random_text(rng))
    arguments = {"city": city, "days": [1, 2.5], "exact": True, "near": {"x": None}}
    calls = [call(rng.choice([arguments, json.dumps(arguments)]))] * rng.choice([1, 1, 2])
    result = {"role": "tool", "tool_call_id": "call12345", "content": random_text(rng)}
    content = rng.choice(["", None, "" if "text beside calls" in without else random_text(rng)])
    return [{"role": "assistant", "content": content, "tool_calls": calls}] + [result] * len(calls)


def random_answer(rng):
    thought, text = random_text(rng), random_text(rng)
    fields = [
        {"content": text},
        {"content": f"<think>\n{thought}\n</think>\n\n{text}"},
        {"content": text, rng.choice(["reasoning_content", "thinking", "reasoning"]): thought},
    ]
    return {"role": "assistant", **rng.choice(fields)}


def random_chat(rng, without):
    with_tools = rng.random() < 0.5 and "tools" not in without
    messages = [{"role": "system", "content": random_text(rng)}] * rng.randrange(2)
    for _ in range(rng.randint(1, 3)):
        text = random_text(rng) + rng.choice(["", "{{ 6 * 7 }}{% endfor %}"])
        content = parts(without_recent_characters(text)) if rng.random() < 0.1 else text
        messages.append({"role": "user", "content": content})
        if with_tools and "calls" not in without and rng.random() < 0.7:
            messages += random_tool_use(rng, without)
        messages.append(random_answer(rng))
    variables = rng.choice([{}, {"enable_thinking": False}, {"thinking": True}])
    if with_tools:
        variables["tools"] = TOOLS
    return messages[: rng.choice([None, -1])], variables


def respell(message, content_form, arguments_as_text):
    message = copy.deepcopy(message)
    text = message["content"] or ""
    text = text if isinstance(text, str) else text[0]["text"]
    message["content"] = {"given": message["content"], "string": text, "parts": parts(text)}[
        content_form
    ]
    for function in (each["function"] for each in message.get("tool_calls", [])):
        given = function["arguments"]
        if isinstance(given, str) and not arguments_as_text:
            function["arguments"] = json.loads(given)
        elif isinstance(given, dict) and arguments_as_text:
            function["arguments"] = json.dumps(given, ensure_ascii=False)
    return message


def with_a_change(chat, place):
    """`place` is as refusals name it. The calls of a message change together."""
    chat = copy.deepcopy(chat)
    if place.startswith("tools"):
        chat["tools"][0]["function"]["name"] = "changed"
        return chat
    message = chat["conversation"][int(re.search(r"\d+", place)[0])]
    if "tool_calls" in place:
        for each in message["tool_calls"]:
            each["function"]["name"] = "changed"
    elif isinstance(message["content"], list):
        message["content"][0]["text"] += "changed"
    else:
        message["content"] += "changed"
    return chat


def places_in(messages, variables):
    yield from ["tools[0]"] * ("tools" in variables)
    for index, message in enumerate(messages):
        if (
            message["content"]
            and str(message["content"]).strip()
            and message["content"] != parts("")
        ):
            yield f"messages[{index}].content"
        if "tool_calls" in message:
            yield f"messages[{index}].tool_calls"


def compare_in_any_spelling(driver, folder, reference, rng, without):
    """Our prompt is transformers' for some spelling of the chat, and depends on each of its parts.

    Or else we name a part on which transformers' prompt doesn't depend. Returns the prompt.
    """
    messages, variables = random_chat(rng, without)
    options = {"add_generation_prompt": rng.random() < 0.7}

    def theirs(chat):
        try:
            return reference.apply_chat_template(**chat, tokenize=False, **options)
        except FAILS:
            return None

    def shows(chat, place):
        return theirs(with_a_change(chat, place)) != theirs(chat)

    chats = [
        {"conversation": [respell(message, *form) for message in messages], **variables}
        for form in itertools.product(["string", "given", "parts"], [False, True])
    ]
    try:
        ours = driver.render(folder=folder, messages=messages, variables=variables, **options)
    except driver.Error as error:
        if left_out := re.search(r"would leave out ([^,;]+)", str(error)):
            assert not all(shows(chat, left_out[1]) for chat in chats), error
        else:
            assert theirs(chats[0]) is None, error
        return None
    chat = next((chat for chat in chats if theirs(chat) == ours), None)
    assert chat and "'type': 'text'" not in ours, ours
    for place in places_in(messages, variables):
        assert shows(chat, place), place
    return ours


def compare_on_random_chats(driver, folder, reference, count, without=()):
    rng = random.Random(3)
    prompts = [
        compare_in_any_spelling(driver, folder, reference, rng, without) for _ in range(count)
    ]
    assert any(prompts), "the template refused every chat"


# What we give these templates in another place; see test_replies.py and test_harmony.py.
ADAPTED = {"gptoss": "text beside calls", "phi4_mini": "tools"}


def real_templates():
    for path in sorted(TEMPLATES.glob("*.jinja")):
        if path.name.startswith(OUR_FAMILIES):
            yield pytest.param(path, 200 if LONG else 30, id=path.stem)
        else:
            yield pytest.param(path, 30, id=path.stem, marks=pytest.mark.long)


@pytest.mark.parametrize(("path", "count"), list(real_templates()))
def test_real_templates(driver, tmp_path, path, count):
    reference = make_model(tmp_path, files={"chat_template.jinja": path.read_text()})
    without = [part for family, part in ADAPTED.items() if path.name.startswith(family)]
    compare_on_random_chats(driver, tmp_path, reference, count, without)


@pytest.mark.parametrize(
    ("repository", "without", "variables"),
    [
        (SMOLLM3, ["calls"], {"xml_tools": TOOLS, "python_tools": TOOLS}),
        (
            GRANITE_3_3,
            ["calls"],
            {"documents": [{"doc_id": 1, "text": "Rain"}], "controls": {"citations": True}},
        ),
        (GRANITE_4, [], {"documents": [{"doc_id": 1, "text": "Rain"}], "tools": TOOLS}),
    ],
)
def test_templates_on_the_hub(driver, repository, without, variables):
    folder = text_files_of(repository)
    reference = AutoTokenizer.from_pretrained(folder)
    compare_on_random_chats(driver, folder, reference, 200 if LONG else 30, without)
    assert compare(driver, folder, reference, HELLO, **variables)


@pytest.mark.parametrize(
    "name",
    [
        "smollm2",
        "llama3_1",
        "qwen3",
        "qwen3_5_think",
        "deepseekv3_v6",
        "gemma3",
        "glm4moe",
        "gptoss",
    ],
)
def test_a_final_message_is_continued_as_in_transformers(driver, tmp_path, name):
    reference = make_model(tmp_path, {"chat_template": (TEMPLATES / f"{name}.jinja").read_text()})
    rng = random.Random(5)
    continued = 0
    for _ in range(200 if LONG else 20):
        final = random_answer(rng) | rng.choice([{}, {}, {"content": ""}, {"role": "user"}])
        final["content"] += rng.choice(["", " ", "\n", "\u2003"])
        field = rng.choice(sorted(final.keys() - {"role"}))
        ours = {"messages": [*HELLO, final], "variables": {}, "add_generation_prompt": False}
        try:
            expected = reference.apply_chat_template(
                [*HELLO, final], tokenize=False, continue_final_message=field
            )
        except FAILS:
            with pytest.raises(driver.Error):
                driver.render(folder=tmp_path, continued_field=field, **ours)
        else:
            assert driver.render(folder=tmp_path, continued_field=field, **ours) == expected
            continued += 1
    assert continued


def test_trl_still_has_our_families():
    for name in ["llama3", "llama3_1", "llama3_2", "qwen2_5", "qwen3", "deepseekv3", "smollm2"]:
        assert (TEMPLATES / f"{name}.jinja").exists()


def test_llama2_style(driver, tmp_path):
    reference = make_model(tmp_path, {"chat_template": LLAMA2_STYLE})
    compare_on_random_chats(driver, tmp_path, reference, 30)


def test_deepseek_v2_style(driver, tmp_path):
    config = {"chat_template": DEEPSEEK_V2_STYLE}
    for name, place in {"bos_token": "begin", "eos_token": "end"}.items():
        config[name] = {"__type": "AddedToken", "content": f"<｜{place}▁of▁sentence｜>"}
    reference = make_model(tmp_path, config)
    prompt = compare(driver, tmp_path, reference, HELLO)
    assert prompt == "<｜begin▁of▁sentence｜>User: Hello\n\nAssistant:"
    compare_on_random_chats(driver, tmp_path, reference, 30)


def test_granite(driver):
    folder = snapshot_download(TRAINED_MOE, allow_patterns=["*.json"])
    reference = AutoTokenizer.from_pretrained(folder)
    # Its template drops calls, so we write them into the content; see test_replies.py.
    compare_on_random_chats(driver, folder, reference, 30, without=["calls"])
    documents = [{"text": "Rain at noon."}, {"text": "Föhn from the south."}]
    for variables in [{}, {"tools": TOOLS}, {"controls": {"citations": True, "length": "short"}}]:
        assert compare(driver, folder, reference, HELLO, documents=documents, **variables)


def test_default_model(driver, default_model):
    compare_on_random_chats(driver, default_model, AutoTokenizer.from_pretrained(default_model), 30)


def test_a_long_conversation_is_within_the_limits(driver, tmp_path):
    reference = make_model(tmp_path, {"chat_template": (TEMPLATES / "qwen3.jinja").read_text()})
    exchange = [turn(role, "word " * 200) for role in ("user", "assistant")]
    assert compare(driver, tmp_path, reference, exchange * 2000)


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        ("gptoss", [turn("developer", "Be brief"), *HELLO], None),
        ("smollm2", [turn("developer", "Be brief")], [turn("system", "Be brief")]),
        ("smolvlm", HELLO, [turn("user", parts("Hello"))]),
        ("smolvlm", [turn("user", parts("a", "b"))], None),
        ("qwen2_5_vl", [turn("user", parts("a", "b"))], None),
        ("qwen3", [*HELLO, turn("assistant", None, tool_calls=[call('{"cut off')])], None),
        (
            "qwen3",
            [*HELLO, turn("assistant", None, refusal="No")],
            [*HELLO, turn("assistant", "No")],
        ),
    ],
)
def test_messages_take_the_form_that_the_template_reads(driver, tmp_path, name, given, wanted):
    reference = make_model(tmp_path, {"chat_template": (TEMPLATES / f"{name}.jinja").read_text()})
    ours = driver.render(folder=tmp_path, messages=given, variables={}, add_generation_prompt=False)
    assert ours == reference.apply_chat_template(wanted or given, tokenize=False)


def test_documents_that_would_be_left_out_are_refused(driver, default_model):
    request = {"messages": HELLO, "add_generation_prompt": True}
    with pytest.raises(driver.Error, match=r"would leave out documents\[0\]"):
        driver.render(folder=default_model, variables={"documents": [{"text": "Rain"}]}, **request)


@pytest.mark.parametrize("source", SNIPPETS + FAILURES, ids=lambda source: source[:40])
def test_language(driver, tmp_path, source):
    reference = make_model(tmp_path, {"chat_template": source})
    prompt = compare(driver, tmp_path, reference, SILENCE, **VARIABLES)
    assert (prompt is None) == (source in FAILURES)


def test_white_space_control(driver, tmp_path):
    rng = random.Random(4)
    reference = make_model(tmp_path)

    def random_part():
        left, right = rng.choices(["", "", "-", "+"], k=2)
        tags = [f"{{%{left} set x = 1 {right}%}}", f"{{#{left} x {right}#}}", f"{{{{{left} 1 }}}}"]
        return rng.choice([*tags, "{{ 2 -}}", "\n", "\n", "\r\n", " ", " ", "\t", "\u00a0", "a"])

    for _ in range(300):
        reference.chat_template = "".join(random_part() for _ in range(12))
        (tmp_path / "chat_template.jinja").write_text(reference.chat_template)
        assert compare(driver, tmp_path, reference, SILENCE) is not None


TOKENS = "{{ bos_token }}|{{ eos_token }}|{{ pad_token }}|{{ unk_token is defined }}"
NAMED = [{"name": "tool_use", "template": "for tools"}, {"name": "default", "template": "plain"}]
TOKEN_MAP = {"special_tokens_map.json": json.dumps({"eos_token": {"content": "</map>"}})}


@pytest.mark.parametrize(
    ("config", "files"),
    [
        ({"chat_template": NAMED}, {}),
        ({"chat_template": "config"}, {"chat_template.jinja": "file"}),
        ({}, {"chat_template.jinja": "plain", "additional_chat_templates/tool_use.jinja": "tools"}),
        ({"chat_template": TOKENS, "pad_token": {"__type": "AddedToken", "content": "<p>"}}, {}),
        ({"chat_template": TOKENS, "bos_token": None}, TOKEN_MAP),
        ({"chat_template": TOKENS, "added_tokens_decoder": {}}, TOKEN_MAP),
    ],
)
def test_where_templates_and_tokens_come_from(driver, tmp_path, config, files):
    reference = make_model(tmp_path, config, files)
    for variables in [{}, {"tools": [{"type": "browser"}]}, {"eos_token": "<mine>"}]:
        assert compare(driver, tmp_path, reference, SILENCE, **variables)
