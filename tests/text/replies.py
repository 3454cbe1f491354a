"""The templates and tools of the tests that take replies apart."""

import functools
import json

from support.chats import TEMPLATES, TOOLS, text_files_of, turn
from support.paths import GRANITE_3_3, GRANITE_4, SMOLLM3, TRAINED_MOE
from transformers import PreTrainedTokenizerFast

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
BERN = [("weather", {"city": "Bern"})]

# The format of Mistral 7B v0.3's template, which TRL lacks.
MISTRAL_LIST_STYLE = (
    "{{ tools | tojson }}{% for m in messages %}"
    "{% if m.role == 'user' %}[INST]{{ m.content }}[/INST]"
    "{% elif m.tool_calls %}[TOOL_CALLS] [{% for c in m.tool_calls %}"
    '{{ (c.function | tojson)[:-1] }}, "id": "{{ c.id }}"}{{ "" if loop.last else ", " }}'
    "{% endfor %}]</s>{% elif m.role == 'tool' %}[TOOL_RESULTS]{{ m.content }}[/TOOL_RESULTS]"
    "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}"
)

# And that of Kimi-K2's, which shows a call's id and not its name.
KIMI_STYLE = (
    "<|im_system|>tool_declare<|im_middle|>{{ tools | tojson(separators=(',', ':')) }}<|im_end|>"
    "{% for m in messages %}<|im_{{ m.role }}|>{{ m.get('name') or m.role }}<|im_middle|>"
    "{% if m.role == 'tool' %}## Return of {{ m.tool_call_id }}\n{% endif %}{{ m.content or '' }}"
    "{% if m.get('tool_calls') %}<|tool_calls_section_begin|>{% for c in m.tool_calls %}"
    "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>{{ c.function.arguments | tojson }}"
    "<|tool_call_end|>{% endfor %}<|tool_calls_section_end|>{% endif %}<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_assistant|>assistant<|im_middle|>{% endif %}"
)
STAND_INS = {"mistral_list": MISTRAL_LIST_STYLE, "kimi": KIMI_STYLE}
STAND_INS["granite3_2"] = "Begin with 'Here is my thought process:'. {{ messages[0].content }}"
ON_THE_HUB = {
    "granite": TRAINED_MOE,
    "granite3_3": GRANITE_3_3,
    "granite4": GRANITE_4,
    "smollm3": SMOLLM3,
}


@functools.cache
def source_of(name):
    if name in STAND_INS:
        return STAND_INS[name]
    if name in ON_THE_HUB:
        return PreTrainedTokenizerFast.from_pretrained(
            text_files_of(ON_THE_HUB[name])
        ).chat_template
    # DeepSeek's templates write calls, but leave it to their user to describe the tools.
    tools = "{{ tools | tojson }}" if name.startswith("deepseek") else ""
    return tools + (TEMPLATES / f"{name}.jinja").read_text()


def reply(llm, params, messages=QUESTION, tools=BOTH_TOOLS, **options):
    return llm.chat(messages, params, use_tqdm=False, tools=tools, **options)[0].outputs[0]


def calls_of(message):
    functions = [call["function"] for call in message.get("tool_calls", [])]
    return [(function["name"], json.loads(function["arguments"])) for function in functions]
