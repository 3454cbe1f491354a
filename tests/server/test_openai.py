"""OpenAI's routes, through its own SDK."""

import base64
import io
import itertools
import json
import shutil

import openai
import pytest
from support import cli
from support.server import serving
from tokenizers import Tokenizer, normalizers, processors

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # The SDK, of completions.

HELLO = [{"role": "user", "content": "Hello"}]
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


@pytest.fixture(scope="module")
def tokenizer(model):
    return Tokenizer.from_file(str(model / "tokenizer.json"))


def only(tokens):
    """A logit_bias that leaves these tokens, all about as likely."""
    return dict.fromkeys(map(str, tokens), 100)


def test_completions_have_the_bits_of_a_batch_file(sdk, model):
    prompts = ["Once upon a time", "Zażółć gęślą"]
    sampling = {"n": 2, "seed": 5, "max_tokens": 9, "logprobs": 2, "temperature": 0.9}
    extra = {"return_token_ids": True, "return_tokens_as_token_ids": True, "top_k": 50}
    reply = sdk.completions.create(model="tiny", prompt=prompts, **sampling, extra_body=extra)

    rows = cli.generate(
        [{"prompt": text, "top_k": 50, **sampling} for text in prompts], "-m", model
    )
    expected = [(row, sample) for row in rows for sample in row["outputs"]]
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    for choice, (row, sample) in zip(reply.choices, expected, strict=True):
        assert (choice.text, choice.finish_reason) == (sample["text"], sample["finish_reason"])
        assert (choice.token_ids, choice.seed) == (sample["token_ids"], sample["seed"])
        assert choice.prompt_token_ids == row["prompt_token_ids"]
        assert choice.logprobs.token_logprobs == sample["token_logprobs"]
        for top, pairs in zip(choice.logprobs.top_logprobs, sample["top_logprobs"], strict=True):
            assert {f"token_id:{token}": value for token, value in pairs}.items() <= top.items()
    assert reply.usage.prompt_tokens == sum(len(row["prompt_token_ids"]) for row in rows)
    assert reply.usage.completion_tokens == 36
    assert (reply.model, reply.weight_version) == ("tiny", 0)


@pytest.mark.parametrize("include_stop", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_streamed_pieces_add_up(sdk, tokenizer, chat, include_stop):
    """The model can only draw letters and the two halves of a character, in any order."""
    halves = tokenizer.encode("ǅ").ids
    assert len(halves) == 2
    request = {"model": "tiny", "n": 24, "seed": 1, "max_tokens": 40, "temperature": 4}
    request |= {"logit_bias": only(halves + [tokenizer.token_to_id(c) for c in "ab"])}
    request |= {"stop": ["ǅa", "abba"], "extra_body": {"include_stop_str_in_output": include_stop}}
    request |= {"messages": HELLO} if chat else {"prompt": "Hello"}
    create = sdk.chat.completions.create if chat else sdk.completions.create

    whole = create(**request)
    texts, reasons = [""] * 24, [[] for _ in range(24)]
    *chunks, final = create(**request, stream=True, stream_options={"include_usage": True})
    for chunk in chunks:
        (choice,) = chunk.choices
        texts[choice.index] += choice.delta.content if chat else choice.text
        reasons[choice.index] += [choice.finish_reason] if choice.finish_reason else []

    assert texts == [choice.message.content if chat else choice.text for choice in whole.choices]
    assert reasons == [[choice.finish_reason] for choice in whole.choices]
    assert final.choices == [] and final.usage.total_tokens == whole.usage.total_tokens
    assert {choice.stop_reason for choice in whole.choices} == {"ǅa", "abba", None}
    assert any("ǅ" in text[:-2] for text in texts)


def test_the_sdks_own_accumulator_rebuilds_a_chat(sdk):
    request = {"model": "tiny", "messages": HELLO, "seed": 2, "logprobs": True, "top_logprobs": 3}
    request |= {"max_completion_tokens": 7}
    whole = sdk.chat.completions.create(**request).choices[0]
    with sdk.chat.completions.stream(**request) as stream:
        rebuilt = stream.until_done().current_completion_snapshot.choices[0]
    assert (rebuilt.message.role, rebuilt.message.content) == ("assistant", whole.message.content)
    assert rebuilt.logprobs == whole.logprobs
    assert [len(entry.top_logprobs) for entry in whole.logprobs.content] == [3] * 7
    spelled = b"".join(bytes(entry.bytes) for entry in whole.logprobs.content)
    assert spelled.decode(errors="replace") == whole.message.content


def test_a_chat_is_not_cut_at_sixteen_tokens(sdk):
    reply = sdk.chat.completions.create(
        model="tiny", messages=HELLO, logit_bias=only([2]), extra_body={"min_tokens": 30}
    )
    assert (reply.usage.completion_tokens, reply.choices[0].finish_reason) == (31, "stop")


@pytest.mark.parametrize("max_tokens", [0, 1])
def test_echo_scores_the_prompt_and_keeps_tokens_apart(sdk, tokenizer, model, max_tokens):
    """The prompt has parts of characters, which all decode to U+FFFD."""
    prompt = tokenizer.encode("aǅ𝔘b").ids
    request = {"model": "tiny", "prompt": [prompt], "echo": True, "logprobs": 1, "temperature": 0}
    (choice,) = sdk.completions.create(**request, max_tokens=max_tokens).choices
    (row,) = cli.generate([{"prompt_token_ids": prompt, "prompt_logprobs": 1}], "-m", model)

    found = choice.logprobs
    assert choice.text.startswith("aǅ𝔘b") and found.tokens[1] == r"bytes:\xc7"
    assert len(found.token_logprobs) == len(prompt) + max_tokens
    assert found.token_logprobs[: len(prompt)] == row["prompt_logprobs"]
    assert found.top_logprobs[0] is None and found.text_offset[len(prompt) - 1] == 3
    for at in range(1, len(prompt)):
        assert found.top_logprobs[at][found.tokens[at]] == found.token_logprobs[at]
        assert max(found.top_logprobs[at].values()) == row["prompt_top_logprobs"][at][0][1]


def assert_tokens_stand_at_their_offsets(choice, absent):
    places = zip(choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"], strict=True)
    for token, offset in places:
        if token not in absent and not token.startswith("bytes:"):
            assert choice["text"].startswith(token, offset), (token, offset, choice["text"])


def test_text_offsets_count_only_what_is_in_the_text(model, tokenizer, tmp_path):
    """The tokenizer adds a BOS and composes accents, and the model draws a BOS and stray bytes."""
    folder = shutil.copytree(model, tmp_path / "model")
    adding = Tokenizer.from_file(str(model / "tokenizer.json"))
    adding.normalizer = normalizers.NFC()
    adding.post_processor = processors.TemplateProcessing(
        single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
    )
    adding.save(str(folder / "tokenizer.json"))
    prompt = "The e\u0301 of ǅ<|endoftext|> is long"
    body = {"prompt": prompt, "logprobs": 0, "n": 8, "seed": 1, "max_tokens": 20, "temperature": 9}
    body["logit_bias"] = dict.fromkeys(map(str, [1, *tokenizer.encode("ǅa").ids]), 1000)
    with serving(folder) as server:
        for echo in (True, False):
            for choice in server.post("/v1/completions", body | {"echo": echo})["choices"]:
                assert_tokens_stand_at_their_offsets(choice, absent=["<|im_start|>", " é"])
                first_drawn = choice["logprobs"]["text_offset"][-20]
                assert first_drawn == (len(prompt) if echo else 0)
        shown = body | {"prompt": [1, 81], "echo": True, "skip_special_tokens": False}
        for choice in server.post("/v1/completions", shown)["choices"]:
            assert_tokens_stand_at_their_offsets(choice, absent=[])


def test_plain_calls_of_the_sdk(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "a+b model")
    (folder / "chat_template.jinja").write_text("{{ reasoning_effort }}{{ messages[0].content }}")
    with serving(folder) as server, openai.OpenAI(base_url=f"{server.url}/v1", api_key="-") as sdk:
        assert sdk.models.retrieve(str(folder)) == sdk.models.list().data[0]
        with pytest.raises(openai.NotFoundError, match='"gpt" does not exist'):
            sdk.models.retrieve("gpt")
        reply = sdk.chat.completions.create(
            model=str(folder),
            messages=HELLO,
            max_completion_tokens=1,
            parallel_tool_calls=False,
            reasoning_effort="low",
            service_tier="flex",
            extra_body={"return_token_ids": True},
        )
        prompt = server.post("/detokenize", {"tokens": reply.prompt_token_ids})["prompt"]
        assert prompt == "lowHello"
        twice = {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "high"}}
        assert "differs" in server.post("/tokenize", {"messages": HELLO} | twice, status=400)


def test_tools_and_their_calls_reach_the_template_as_in_transformers(model, tmp_path):
    from transformers import AutoTokenizer

    folder = shutil.copytree(model, tmp_path / "model")
    (folder / "chat_template.jinja").write_text(
        "{{ tools | tojson }}{{ mood }}{% for m in messages %}{{ m.role }}:{{ m.content }}"
        "{% for c in m.tool_calls %}{{ c.function.name }}{{ c.function.arguments | tojson }}"
        "{% endfor %}{% endfor %}"
    )

    def conversation(question, content, arguments):
        call = {"id": "1", "type": "function", "function": {"name": "w", "arguments": arguments}}
        return [
            {"role": "user", "content": question},
            {"role": "assistant", "content": content, "tool_calls": [call]},
            {"role": "tool", "content": "sunny", "tool_call_id": "1"},
        ]

    expected = AutoTokenizer.from_pretrained(folder).apply_chat_template(
        conversation("a\nb", "", {"city": "Łódź"}), tools=[WEATHER], mood="calm"
    )["input_ids"]
    parts = [{"type": "text", "text": text} for text in "ab"]
    chat = {"messages": conversation(parts, None, json.dumps({"city": "Łódź"})), "tools": [WEATHER]}
    chat["chat_template_kwargs"] = {"mood": "calm"}
    with serving(folder) as server:
        body = chat | {"max_tokens": 1, "return_token_ids": True, "tool_choice": "auto"}
        assert server.post("/v1/chat/completions", body)["prompt_token_ids"] == expected
        assert server.post("/tokenize", chat)["tokens"] == expected


def test_errors_become_the_sdks_exceptions(sdk):
    with pytest.raises(openai.NotFoundError, match='"gpt" does not exist'):
        sdk.completions.create(model="gpt", prompt="a")
    with pytest.raises(openai.BadRequestError, match="temperature is -1") as error:
        sdk.completions.create(model="tiny", prompt="a", temperature=-1, stream=True)
    assert error.value.type == "invalid_request_error"


def test_inline_images_give_what_files_give(vlm, tmp_path):
    from support.tiny_vlm import random_image

    random_image(60, 45).save(png := io.BytesIO(), "PNG")
    (tmp_path / "image.png").write_bytes(png.getvalue())
    encoded = base64.b64encode(png.getvalue()).decode()

    def chat(url):
        content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "Hm"}]
        return {"messages": [{"role": "user", "content": content}], "seed": 1, "max_tokens": 5}

    flags = ["-m", vlm, "--allowed-local-media-path", tmp_path]
    (row,) = cli.generate([chat(str(tmp_path / "image.png")) | {"logprobs": 0}], *flags)
    with serving(vlm) as server:
        body = chat(f"data:image/png;base64,{encoded}") | {"logprobs": True}
        (choice,) = server.post("/v1/chat/completions", body)["choices"]
        scores = [entry["logprob"] for entry in choice["logprobs"]["content"]]
        assert scores == row["outputs"][0]["token_logprobs"]

        reply = server.client.generate("<image>Hm", {"max_new_tokens": 1}, image_data=encoded)
        assert reply["meta_info"]["prompt_tokens"] > 9
        start = server.get("/v1/models")["data"][0]["max_model_len"] - 1
        body = {"text": "<image>", "image_data": encoded, "return_logprob": True}
        server.post("/generate", body | {"logprob_start_len": start}, status=400)
        for place in [f"file://{tmp_path}/image.png", str(tmp_path / "image.png"), server.url]:
            assert "opens no file" in server.post("/v1/chat/completions", chat(place), status=400)
            body = {"text": "<image>", "image_data": [{"url": place}]}
            assert "opens no file" in server.post("/generate", body, status=400)

        # This path is valid base64 too, and a text part may carry an image's key.
        server.post("/generate", {"text": "<image>", "image_data": "/proc/self/exe"}, status=400)
        part = {"type": "text", "text": "Hm", "image_url": str(tmp_path / "image.png")}
        body = {"messages": [{"role": "user", "content": [part]}], "max_tokens": 1}
        assert server.post("/v1/chat/completions", body)["usage"]["prompt_tokens"] < len(
            row["prompt_token_ids"]
        )


def test_an_image_counts_as_its_pixels(vlm):
    from PIL import Image
    from support.image_files import in_base64, saved

    with serving(vlm, "--client-memory-bytes", 16 << 20) as server:
        for kind, (side, status) in itertools.product(
            ["PNG", "JPEG", "WEBP"], [(100, 200), (1500, 413)]
        ):
            url = "data:;base64," + in_base64(saved(Image.new("RGB", (side, side)), kind))
            message = {
                "role": "user",
                "content": [{"type": "image_url", "image_url": {"url": url}}],
            }
            chat = {"messages": [message], "max_tokens": 1}
            server.post("/v1/chat/completions", chat, status=status)
            server.post("/generate", {"text": "<image>", "image_data": url}, status=status)


def test_each_adapter_is_a_model(tmp_path):
    from support import tiny_adapters, tiny_models

    base = tiny_models.save_model("llama", tmp_path / "base")
    configs = {name: tiny_adapters.CONFIGS[name] for name in ("attention", "regex")}
    flags = tiny_adapters.save_adapters(base, tmp_path, configs)
    request = {"seed": 1, "max_tokens": 4, "logprobs": 0}
    rows = [{"prompt_token_ids": [5, 6], "lora": name, **request} for name in ["", *configs]]
    outputs = cli.generate(rows, "-m", tmp_path / "base", *flags)
    expected = [row["outputs"][0]["token_logprobs"] for row in outputs]

    with serving(
        tmp_path / "base", *flags[:2], "--served-model-name=b", "--enable-control"
    ) as server:
        assert server.client.load_adapter("regex", tmp_path / "regex") == 1
        names = [card["id"] for card in server.get("/v1/models")["data"]]
        assert names == ["b", *configs]
        for name, scores in zip(names, expected, strict=True):
            reply = server.post("/v1/completions", {"model": name, "prompt": [5, 6], **request})
            assert reply["choices"][0]["logprobs"]["token_logprobs"] == scores
        by_path = server.client.generate(input_ids=[5], lora_path=str(tmp_path / "regex"))
        assert by_path["meta_info"]["adapter_version"] == 1

        server.client.remove_adapter("regex")
        server.post("/v1/completions", {"model": "regex", "prompt": [5]}, status=404)
        body = {"input_ids": [5], "lora_path": str(tmp_path / "regex")}
        assert "no adapter" in server.post("/generate", body, status=400)
