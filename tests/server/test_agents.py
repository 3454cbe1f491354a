"""Tool calls and reasoning through OpenAI's SDK, and in the other front ends."""

import asyncio
import json
import sys
from typing import Literal

import openai
import pyarrow.parquet as pq
import pydantic
import pytest
from huggingface_hub import snapshot_download
from openai.types.chat import ChatCompletion, ChatCompletionChunk
from openai.types.responses import Response, ResponseStreamEvent
from support import cli
from support.chats import TEMPLATES, TOOLS, WEATHER, turn
from support.paths import GRANITE_4, TRAINED_MOE
from support.scripted_model import ID_OF
from support.server import serving

from lockstep import LLM, AsyncLLM, SamplingParams

QUESTION = [turn("user", "Will it rain?")]
CHAT = {"model": "", "messages": QUESTION, "tools": TOOLS, "temperature": 0, "max_tokens": 64}
RESPONSE = {"model": "", "tools": [{"type": "function", **WEATHER}], "temperature": 0}
CITIES = ['{"city": "Zürich"}', '{"city": "Bern"}']


class Forecast(pydantic.BaseModel):
    sky: Literal["sunny", "cloudy"]


@pytest.fixture(scope="module")
def server(scripted):
    flags = ["--enable-auto-tool-choice", "--tool-call-parser", "hermes"]
    # With two replicas, the parsed outputs travel between processes too.
    with serving(scripted, *flags, "--reasoning-parser", "qwen3", "--dp", 2) as running:
        yield running


def run_tool_loop(create, tools, **options):
    """Returns the replies. It checks that each prompt extends the tokens of the last reply."""
    messages, replies, tokens = [turn("user", "What is the weather in Paris?")], [], []
    while not replies or replies[-1].choices[0].message.tool_calls:
        assert len(replies) < 4
        extra = {"return_token_ids": True, "required_prefix_token_ids": tokens}
        more = {} if replies else options
        reply = create(**CHAT | {"messages": messages, "tools": tools} | more, extra_body=extra)
        assert reply.prompt_token_ids[: len(tokens)] == tokens
        tokens = reply.prompt_token_ids + reply.choices[0].token_ids
        replies.append(reply)
        messages.append(reply.choices[0].message)
        for call in reply.choices[0].message.tool_calls or []:
            messages.append(turn("tool", "Sunny, 25 degrees.", tool_call_id=call.id))
    return replies


def test_a_tool_loop(sdk):
    calling, answering = run_tool_loop(sdk.chat.completions.create, TOOLS)
    ChatCompletion.model_validate(calling.to_dict())
    message = calling.choices[0].message
    assert (message.reasoning_content, message.content) == ("I need a forecast.", "Let me look.")
    assert [call.function.arguments for call in message.tool_calls] == CITIES
    assert len({call.id for call in message.tool_calls}) == 2
    assert calling.choices[0].finish_reason == "tool_calls"
    message = answering.choices[0].message
    assert (message.reasoning, message.content) == ("Now I know.", "It is sunny.")
    assert answering.choices[0].finish_reason == "stop"


def said(choice):
    message = choice.message
    calls = [(call.id, call.function.name, call.function.arguments) for call in message.tool_calls]
    return message.reasoning, message.content, calls, choice.finish_reason


def test_a_stream_adds_up_to_the_whole_reply(sdk):
    whole = said(sdk.chat.completions.create(**CHAT).choices[0])
    state = openai.lib.streaming.chat.ChatCompletionStreamState()
    for chunk in sdk.chat.completions.create(**CHAT, n=2, stream=True):
        state.handle_chunk(ChatCompletionChunk.model_validate(chunk.to_dict()))
    assert [said(choice) for choice in state.get_final_completion().choices] == [whole, whole]


def test_harmony_in_both_apis_whole_and_streamed(scripted):
    flags = ["--tool-call-parser", "openai", "--reasoning-parser", "openai_gptoss"]
    begin = {"extra_body": {"logit_bias": {ID_OF["<|channel|>"]: 100}}}
    with serving(scripted, *flags, "--chat-template", TEMPLATES / "gptoss.jinja") as server:
        sdk = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none")
        reasoning, content, calls, reason = whole = said(
            sdk.chat.completions.create(**CHAT, **begin).choices[0]
        )
        assert (reasoning, content, reason) == ("I need a forecast.", "Let me look.", "tool_calls")
        assert [call[1:] for call in calls] == [("weather", CITIES[1])]
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in sdk.chat.completions.create(**CHAT, **begin, stream=True):
            state.handle_chunk(chunk)
        assert said(state.get_final_completion().choices[0]) == whole

        with sdk.responses.stream(**RESPONSE, input=QUESTION, **begin) as stream:
            response = stream.get_final_response()
        thought, _, call = response.output
        assert (thought.content[0].text, response.output_text) == (reasoning, content)
        assert (call.call_id, call.name, call.arguments) == calls[0]
        result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sun"}
        items = [
            *QUESTION,
            *sdk.responses.create(**RESPONSE, input=QUESTION, **begin).output,
            result,
        ]
        assert sdk.responses.create(**RESPONSE, input=items, **begin).output_text == content


def test_parallel_calls_and_tool_choice_none(sdk):
    extra = {"return_token_ids": True}
    both = sdk.chat.completions.create(**CHAT, extra_body=extra).choices[0]
    one = sdk.chat.completions.create(**CHAT, parallel_tool_calls=False, extra_body=extra).choices[
        0
    ]
    assert (one.message.tool_calls, one.finish_reason) == (
        both.message.tool_calls[:1],
        "tool_calls",
    )
    assert one.token_ids == both.token_ids[:11], "it ends with the first call's marker"
    none = sdk.chat.completions.create(**CHAT, tool_choice="none").choices[0]
    assert (none.message.tool_calls, none.finish_reason) == (None, "stop")
    assert '"Bern"' in none.message.content


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"tool_choice": "required", "tools": None}, "there are no tools"),
        ({"tool_choice": {"type": "function", "function": {"name": "f"}}}, "not among the tools"),
        ({"tool_choice": "any"}, 'tool_choice: expected "auto"'),
        ({"continue_final_message": True, "add_generation_prompt": True}, "cannot both be set"),
        ({"required_prefix_token_ids": "abc"}, "required_prefix_token_ids: expected a list"),
    ],
)
def test_bad_fields_are_named(server, fields, cause):
    assert cause in server.post("/v1/chat/completions", CHAT | fields, status=400)


def test_a_constrained_answer_begins_after_the_reasoning(sdk):
    chat = CHAT | {"tools": openai.omit}
    message = sdk.chat.completions.parse(**chat, response_format=Forecast).choices[0].message
    assert message.reasoning == "I need a forecast." and isinstance(message.parsed, Forecast)
    # A model that does not choose to reason is constrained from its first token.
    unthinking = {"logit_bias": {ID_OF["<think>"]: -100}, "response_format": Forecast}
    message = sdk.chat.completions.parse(**chat, **unthinking).choices[0].message
    assert "reasoning" not in message.to_dict() and isinstance(message.parsed, Forecast)

    # With tools, the model may call one instead of answering.
    either = {"response_format": Forecast, "tools": [openai.pydantic_function_tool(Weather)]}
    message = sdk.chat.completions.parse(**chat | either | {"max_tokens": 200}).choices[0].message
    assert bool(message.tool_calls) != isinstance(message.parsed, Forecast)

    tool = openai.pydantic_function_tool(Forecast)
    named = {"type": "function", "function": {"name": "Forecast"}}
    choice = sdk.chat.completions.parse(
        **chat | {"tools": [tool], "max_tokens": 200}, tool_choice=named
    ).choices[0]
    (call,) = choice.message.tool_calls
    assert choice.message.reasoning and isinstance(call.function.parsed_arguments, Forecast)


def test_front_ends_agree(server, scripted, tmp_path):
    first = server.post("/v1/chat/completions", CHAT | {"return_token_ids": True})
    tokens = first["prompt_token_ids"] + first["choices"][0]["token_ids"]
    later = [*QUESTION, first["choices"][0]["message"], turn("tool", "Sunny")]
    chats = [
        {"messages": QUESTION},
        {"messages": QUESTION, "parallel_tool_calls": False},
        {"messages": QUESTION, "tool_choice": "none"},
        {"messages": [*QUESTION, turn("assistant", "Well,")], "continue_final_message": True},
        {"messages": later, "required_prefix_token_ids": tokens},
    ]
    bodies = [CHAT | chat for chat in chats]
    served = []
    for body in bodies:
        reply = server.post("/v1/chat/completions", body | {"return_token_ids": True})
        (choice,) = reply["choices"]
        served.append((reply["prompt_token_ids"], choice["message"], choice["finish_reason"]))
    for chat, (prompt, _, _) in zip(chats, served, strict=True):
        assert server.post("/tokenize", chat | {"tools": TOOLS})["tokens"] == prompt

    with LLM(scripted) as llm:
        params = SamplingParams(temperature=0, max_tokens=64)
        for chat, expected in zip(chats, served, strict=True):
            (output,) = llm.chat(**chat, sampling_params=params, tools=TOOLS, use_tqdm=False)
            (sample,) = output.outputs
            assert (output.prompt_token_ids, sample.message, sample.finish_reason) == expected

    rows = [{"body": body} for body in bodies] + [body | {"model": None} for body in bodies]
    results = cli.generate(rows, "-m", scripted)
    for row, expected in zip(results, served * 2, strict=True):
        (sample,) = row["outputs"]
        assert (row["prompt_token_ids"], sample["message"], sample["finish_reason"]) == expected
    table = tmp_path / "out.parquet"
    cli.generate(rows[:1], "-m", scripted, "-o", table, env={"LOCKSTEP_PYTHON": sys.executable})
    assert pq.read_table(table)["outputs"].to_pylist()[0][0]["message"] == served[0][1]


def test_the_asyncio_engine_streams_the_same_message(server, scripted):
    async def last_message():
        async with AsyncLLM(scripted) as engine:
            params = SamplingParams(temperature=0, max_tokens=64)
            async for output in engine.chat(QUESTION, params, tools=TOOLS, tool_choice="auto"):
                message = output.outputs[0].message
        return message

    served = server.post("/v1/chat/completions", CHAT)["choices"][0]["message"]
    assert asyncio.run(last_message()) == served


def test_a_job_from_before_the_parsers_is_finished_in_its_own_form(scripted, tmp_path):
    rows, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    rows.write_text(cli.to_jsonl([{"messages": QUESTION, "tools": TOOLS}] * 2))
    job = ["generate", "-m", scripted, "-i", rows, "-o", output, "--temperature", 0]
    cli.lockstep(*job, "--tool-call-parser", "none", "--reasoning-parser", "none")
    whole = output.read_text()
    output.write_text(whole[: whole.index("\n") + 1])
    assert "reasoning_parser was" in cli.lockstep(*job, "--resume", status=2).stderr

    side_file = tmp_path / "out.jsonl.resume"
    manifest, digests = side_file.read_text().split("\n", 1)
    older = {key: value for key, value in json.loads(manifest).items() if "_parser" not in key}
    side_file.write_text(f"{json.dumps(older)}\n{digests}")
    cli.lockstep(*job, "--resume")
    assert output.read_text() == whole and '"message"' not in whole


def lasting(response):
    """Without the ids and times that differ from call to call."""
    items = [
        {key: value for key, value in item.items() if key != "id"} for item in response["output"]
    ]
    return response | {"id": None, "created_at": None, "output": items, "usage": None}


def test_a_tool_loop_through_responses(sdk, server):
    items = list(QUESTION)
    calling = sdk.responses.create(**RESPONSE, input=items, extra_body={"return_token_ids": True})
    Response.model_validate(calling.to_dict())
    reasoning, _, *calls = calling.output
    assert (reasoning.content[0].text, calling.output_text) == (
        "I need a forecast.",
        "Let me look.",
    )
    assert [call.arguments for call in calls] == CITIES
    assert calling.usage.output_tokens_details.reasoning_tokens == 4
    assert calling.usage.output_tokens == len(calling.token_ids)

    results = [
        {"type": "function_call_output", "call_id": c.call_id, "output": "Sun"} for c in calls
    ]
    answering = sdk.responses.create(
        **RESPONSE,
        input=items + calling.output + results,
        instructions="Be brief.",
        extra_body={"return_token_ids": True},
    )
    assert (answering.status, answering.output_text) == ("completed", "It is sunny.")
    message = server.post("/v1/chat/completions", CHAT)["choices"][0]["message"]
    chat = [turn("system", "Be brief."), *QUESTION, message, *[turn("tool", "Sun")] * 2]
    as_chat = server.post("/tokenize", {"messages": chat, "tools": TOOLS})["tokens"]
    assert answering.prompt_token_ids == as_chat


@pytest.mark.parametrize("limit", [2, 9, 64])
def test_a_streamed_response_ends_with_the_whole_one(sdk, server, limit):
    body = RESPONSE | {"input": "Will it rain?", "max_output_tokens": limit}
    whole = server.post("/v1/responses", body)
    assert whole["status"] == ("completed" if limit == 64 else "incomplete")
    events = [event.to_dict() for event in sdk.responses.create(**body, stream=True)]
    for number, event in enumerate(events):
        assert pydantic.TypeAdapter(ResponseStreamEvent).validate_python(event)
        assert event["sequence_number"] == number
    assert events[-1]["type"] == f"response.{whole['status']}"
    assert lasting(events[-1]["response"]) == lasting(whole)
    for index, item in enumerate(whole["output"]):
        deltas = [e["delta"] for e in events if "delta" in e and e["output_index"] == index]
        assert "".join(deltas) == (item.get("arguments") or item["content"][0]["text"])


def test_the_sdks_helpers_for_responses(sdk, server):
    with sdk.responses.stream(**RESPONSE, input="Will it rain?") as stream:
        assert stream.get_final_response().output_text == "Let me look."
    with server.response("POST", "/v1/responses", {"input": "Hi", "stream": True}) as response:
        assert response.readline() == b"event: response.created\n"


def test_a_response_in_a_format(sdk):
    reply = sdk.responses.parse(model="", input="Hi", temperature=0, text_format=Forecast)
    assert reply.output[0].type == "reasoning" and isinstance(reply.output_parsed, Forecast)


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"store": True}, "store"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"max_tool_calls": 1}, "max_tool_calls"),
        ({"n": 2}, '"n"'),
        ({"include": ["message.output_text.logprobs"]}, "include"),
        ({"reasoning": {"summary": "detailed"}}, "reasoning: summary"),
        ({"tools": [{"type": "web_search"}]}, "web_search"),
        ({"input": [{"type": "item_reference", "id": "1"}]}, "input[0]: items of the type"),
    ],
)
def test_what_responses_cannot_honour_is_refused(server, fields, named):
    message = server.post("/v1/responses", {"input": "Hi"} | fields, status=400)
    assert named in message and "not supported" in message


class Weather(pydantic.BaseModel):
    """Tells the weather in a city."""

    city: str = pydantic.Field(max_length=20)


@pytest.mark.long
@pytest.mark.parametrize("name", ["smollm2", TRAINED_MOE, GRANITE_4])
def test_a_tool_loop_with_a_trained_model(default_model, name):
    """SmolLM2 was not trained on tools, so its call is required. Granite calls by itself."""
    if name != "smollm2":
        folder = snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"])
        flags, options = [folder], {}
    else:
        flags = [default_model, "--chat-template", TEMPLATES / "qwen2_5.jinja"]
        options = {"tool_choice": "required", "parallel_tool_calls": False}
    with serving(*flags) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as sdk:
        tools = [openai.pydantic_function_tool(Weather)]
        calling, *_, answering = run_tool_loop(sdk.chat.completions.create, tools, **options)
    print(calling.choices[0].message, answering.choices[0].message)
    (call,) = calling.choices[0].message.tool_calls
    assert "Paris" in Weather.model_validate_json(call.function.arguments).city
    assert answering.choices[0].message.content
