"""Every front end makes the same ids of a text or a chat, and refuses the same ones."""

import contextlib
import datetime
import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support import cli, replicas
from support.chats import TEMPLATES, TOOLS, call, parts, turn
from support.processes import running
from support.ranks import free_port
from support.server import serving
from support.worded_model import save_worded_model

from lockstep import LLM, InvalidArgument, SamplingParams

MAX_LENGTH = 512
BOS = "<|im_start|>"
ONE_TOKEN = SamplingParams(max_tokens=1)
DATED = "{{ strftime_now('%Y-%m-%d %H:%M:%S') }} {{ messages[0].content }}"
# A day apart, so that no moment has one date in both.
WEST, EAST = {"TZ": "AAA12"}, {"TZ": "BBB-13"}


@pytest.fixture(scope="module")
def model(tmp_path_factory, default_model):
    """Its tokenizer puts a BOS before each text, as Llama 3's does."""
    from tokenizers import Tokenizer, processors

    folder = tmp_path_factory.mktemp("model")
    save_worded_model(folder, default_model, max_position_embeddings=MAX_LENGTH)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.post_processor = processors.TemplateProcessing(f"{BOS} $A", special_tokens=[(BOS, 1)])
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


@pytest.fixture(scope="module")
def llm(model):
    with LLM(model) as engine:
        yield engine


@pytest.fixture(scope="module")
def reference(model):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(model)


# Each of these gives a prompt's ids, or the cause of its refusal.


def by_job(model, rows, *flags):
    done = subprocess.run(
        cli.command("generate", "-m", model, "-i", "-", "--max-tokens", 1, *flags),
        input=cli.to_jsonl(rows),
        capture_output=True,
        encoding="utf-8",
    )
    assert done.returncode in (0, 1), done.stderr
    return [row.get("error") or row["prompt_token_ids"] for row in cli.from_jsonl(done.stdout)]


def by_route(server, path, body, ids_in):
    with server.response("POST", path, body) as response:
        reply = json.loads(response.read())
    assert response.status in (200, 400), reply
    return ids_in(reply) if response.status == 200 else reply["error"]["message"]


def by_call(outputs):
    return [output.error or output.prompt_token_ids for output in outputs]


def chat_everywhere(model, llm, template, chats):
    flags = ["--chat-template", template, "--chat-template-time", "2024-07-26"]
    rows = by_job(model, chats + [{"body": chat | {"max_tokens": 1}} for chat in chats], *flags)
    found = {"generate": rows[: len(chats)], "OpenAI's batch format": rows[len(chats) :]}
    dated = {"date_string": "26 Jul 2024"}
    options = {"chat_template": template, "chat_template_kwargs": dated, "return_errors": True}
    found["LLM"] = by_call(
        llm.chat(**chat, sampling_params=ONE_TOKEN, use_tqdm=False, **options)[0] for chat in chats
    )
    with serving(model, *flags) as server:
        for path, fields, key in [
            (
                "/v1/chat/completions",
                {"max_tokens": 1, "return_token_ids": True},
                "prompt_token_ids",
            ),
            ("/tokenize", {}, "tokens"),
        ]:
            found[path] = [
                by_route(server, path, chat | fields, lambda reply, key=key: reply[key])
                for chat in chats
            ]
    return found


def check(found, wanted):
    """`wanted` has ids, or a part of the cause."""
    for front_end, results in found.items():
        for result, expected in zip(results, wanted, strict=True):
            is_refusal = isinstance(expected, str) and isinstance(result, str)
            assert (expected in result) if is_refusal else (result == expected), (front_end, result)


CITY = {"city": "Łódź"}
ASK = turn("user", "Hi")


def tool_use(arguments, content=""):
    return [ASK, turn("assistant", content, tool_calls=[call(arguments)]), turn("tool", "Sun")]


def spellings(arguments):
    """Pairs of what a client may send, and of what transformers needs to make the right prompt."""
    as_the_sdk_dumps_it = turn("assistant", "Yes", tool_calls=None, refusal=None, audio=None)
    return [
        ([turn("user", parts("Hi"))], [ASK]),
        ([turn("user", [*parts("a"), "b"])], [turn("user", "a\nb")]),
        ([turn("developer", "Be brief"), ASK], [turn("system", "Be brief"), ASK]),
        ([ASK, as_the_sdk_dumps_it, ASK], [ASK, turn("assistant", "Yes"), ASK]),
        ([ASK, turn("assistant", "Yes", tool_calls=[]), ASK], [ASK, turn("assistant", "Yes"), ASK]),
        (tool_use(json.dumps(CITY, ensure_ascii=False), None), tool_use(arguments)),
        (tool_use(CITY), tool_use(arguments)),
    ]


def leaving_out(what):
    return f"the chat template would leave out {what}; remove that, or give a template with"


CRITIC = {"messages": [ASK, turn("critic", "No")]}
NO_CRITIC = (CRITIC, leaving_out('messages[1].content, whose role is "critic"'))
REFUSED = {
    "qwen2_5": [NO_CRITIC],
    "qwen3": [NO_CRITIC],
    "llama3_2": [
        (
            {"messages": tool_use(CITY, "Let me see")},
            leaving_out('messages[1].content, whose role is "assistant"'),
        )
    ],
    "deepseekv3": [NO_CRITIC, ({"messages": [ASK], "tools": TOOLS}, leaving_out("tools[0]"))],
}


@pytest.mark.parametrize("name", REFUSED)
def test_chats_give_the_ids_of_transformers(model, llm, reference, name):
    template = TEMPLATES / f"{name}.jinja"
    takes_text = name == "deepseekv3"
    pairs = spellings(json.dumps(CITY, ensure_ascii=False) if takes_text else CITY)
    cases = [({"messages": sent}, {"conversation": plain}) for sent, plain in pairs]
    if not takes_text:
        cases.append(({"messages": [ASK], "tools": TOOLS}, {"conversation": [ASK], "tools": TOOLS}))
    options = {"chat_template": template.read_text(), "date_string": "26 Jul 2024"}
    wanted = [
        reference.apply_chat_template(**plain, add_generation_prompt=True, **options)["input_ids"]
        for _, plain in cases
    ]
    refused = [*REFUSED[name], ({"messages": [turn("user", [{"type": "file"}])]}, "text or images")]
    found = chat_everywhere(model, llm, template, [chat for chat, _ in cases + refused])
    check(found, wanted + [cause for _, cause in refused])


def test_the_default_models_template_takes_no_tools(model, llm):
    chats = [{"messages": [ASK], "tools": TOOLS}, {"messages": tool_use(CITY)}]
    found = chat_everywhere(model, llm, TEMPLATES / "smollm2.jinja", chats)
    check(found, [leaving_out("tools[0]"), leaving_out("messages[1].tool_calls[0]")])
    with pytest.raises(InvalidArgument, match="--chat-template, or chat_template in Python"):
        llm.chat([ASK], tools=TOOLS)


def test_chat_takes_what_pandas_reads_from_parquet(llm, tmp_path):
    import pandas

    chats = [
        [turn("user", parts("a", "b"))],
        [turn("system", parts("c")), turn("user", parts("d"))],
    ]
    pandas.DataFrame({"prompt": chats, "tools": [TOOLS, [{"type": "x", "y": 1}]]}).to_parquet(
        tmp_path / "rows.parquet"
    )
    table = pandas.read_parquet(tmp_path / "rows.parquet")[::-1]
    options = {"sampling_params": ONE_TOKEN, "chat_template": TEMPLATES / "qwen3.jinja"}
    wanted = by_call(llm.chat(chats[::-1], **options))
    for column in (table["prompt"], table["prompt"].to_numpy(), list(table["prompt"])):
        assert by_call(llm.chat(column, **options)) == wanted
    assert by_call(llm.chat(table["prompt"][1], **options)) == wanted[:1]
    with_tools = [
        llm.chat(chats[0], tools=tools, **options) for tools in (table["tools"][0], TOOLS)
    ]
    assert with_tools[0][0].prompt == with_tools[1][0].prompt


VERL_ENGINE = """
import json, sys
import torch.distributed as dist
from lockstep import VerlEngine

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
engine = VerlEngine(dist.device_mesh.init_device_mesh("cpu", (1,)), model_path=sys.argv[1])
scored = {"return_logprob": True, "logprob_start_len": 0, "return_errors": True}
for reply in engine.generate(json.load(sys.stdin), {"max_new_tokens": 1}, **scored):
    about = reply["meta_info"]
    ids = [token for _, token, _ in about.get("input_token_logprobs", [])]
    print(json.dumps(about["finish_reason"].get("message") or ids))
engine.shutdown()
"""


def by_verl_engine(model, texts):
    with running([sys.executable, "-c", VERL_ENGINE, model], {"GLOO_SOCKET_IFNAME": "lo"}) as rank:
        output, log = rank.communicate(json.dumps(texts), timeout=300)
    assert rank.returncode == 0, log
    return cli.from_jsonl(output)


def test_a_text_gets_one_bos_and_is_refused_if_it_cannot_fit(model, llm, reference):
    once = reference.encode("user\nHi")
    assert once[0] == 1 != once[1]
    cases = {
        "user\nHi": once,
        f"{BOS}user\nHi": once,
        f"{BOS}{BOS}user\nHi": [1, *once],
        " a" * MAX_LENGTH: f"the prompt has {MAX_LENGTH + 1} tokens; max_model_len is {MAX_LENGTH}",
        "A" * 2**20: f"the prompt has more than {2 * MAX_LENGTH} tokens",
    }
    texts = list(cases)
    found = {
        "generate": by_job(model, [{"prompt": text} for text in texts]),
        "OpenAI's batch format": by_job(model, [{"body": {"prompt": text}} for text in texts]),
        "LLM": by_call(llm.generate(texts, ONE_TOKEN, return_errors=True)),
        "VerlEngine": by_verl_engine(model, texts),
    }
    openai = {"max_tokens": 1, "return_token_ids": True}
    sglang = {
        "sampling_params": {"max_new_tokens": 1},
        "return_logprob": True,
        "logprob_start_len": 0,
    }

    def scored_ids(reply):
        return [token for _, token, _ in reply["meta_info"]["input_token_logprobs"]]

    with serving(model) as server:
        for path, key, fields, ids_in in [
            ("/v1/completions", "prompt", openai, lambda r: r["choices"][0]["prompt_token_ids"]),
            ("/generate", "text", sglang, scored_ids),
        ]:
            found[path] = [by_route(server, path, {key: text} | fields, ids_in) for text in texts]
        long_chat = {"messages": [turn("user", texts[-1])]}
        refusals = [server.post("/v1/chat/completions", long_chat, status=400)]
    check(found, cases.values())
    refusals += by_job(model, [long_chat]) + by_call(llm.chat(**long_chat, return_errors=True))
    check({"chats": refusals}, [cases[texts[-1]]] * 3)


def test_get_tokenizer_agrees_with_tokenize(model, llm, reference):
    ours = llm.get_tokenizer()
    for text in ["x =  1", "\n\n1.", f"{BOS}a  12<|im_end|>"]:
        assert ours.encode(text) == llm.tokenize(text)
    # The class that the config names has no step for digits, while the model's own file has.
    assert llm.tokenize("x =  1", add_special_tokens=False) == [104, 446, 256, 33]
    assert reference.encode("x =  1", add_special_tokens=False) == [104, 446, 216, 216, 33]
    with LLM(model, chat_template=TEMPLATES / "qwen3.jinja") as other:
        for engine in (llm, other):
            wanted = engine.get_tokenizer().apply_chat_template([ASK], add_generation_prompt=True)
            assert by_call(engine.chat([ASK], ONE_TOKEN)) == [wanted["input_ids"]]


@pytest.fixture
def dated_job(model, tmp_path, monkeypatch):
    """Of two equal rows, cut after the first."""
    monkeypatch.chdir(tmp_path)
    Path("dated.jinja").write_text(DATED)
    Path("in.jsonl").write_text(cli.to_jsonl([{"messages": [ASK]}] * 2))
    job = ["generate", "-m", model, "-i", "in.jsonl", "-o", "out", "--chat-template", "dated.jinja"]
    cli.lockstep(*job, env=WEST)
    whole = Path("out").read_text()
    Path("out").write_text(whole[: whole.index("\n") + 1])
    return [*job, "--resume"], whole


def test_a_resumed_job_keeps_its_time_and_its_template(dated_job):
    resume, whole = dated_job
    refusal = cli.lockstep(*resume, "--chat-template-time", "2020-01-01", status=2).stderr
    assert re.search('chat_template_time was ".*" and is now "2020-01-01T00:00:00"', refusal)
    refusal = cli.lockstep(*resume, "--chat-template", DATED + "!", status=2).stderr
    assert "chat_template was" in refusal
    refusal = cli.lockstep(*resume[:-1], "-o", "dated.jinja", "--overwrite", status=2).stderr
    assert "cannot be both the chat template and the output" in refusal
    cli.lockstep(*resume, env=EAST)
    assert Path("out").read_text() == whole


def test_a_job_whose_side_file_has_no_time_resumes(dated_job):
    resume, whole = dated_job
    first, rest = Path("out.resume").read_text().split("\n", 1)
    manifest = json.loads(first)
    time = manifest.pop("chat_template_time")
    Path("out.resume").write_text(f"{json.dumps(manifest)}\n{rest}")
    cli.lockstep(*resume, "--chat-template-time", time, env=EAST)
    assert Path("out").read_text() == whole


REPLICA = f"""
import sys
from lockstep import LLM

with LLM(sys.argv[1], chat_template={DATED!r}) as llm:
    print(llm.chat([{ASK}], use_tqdm=False)[0].prompt)
"""


def test_replicas_in_other_zones_share_the_first_ones_time(model):
    command, port = [sys.executable, "-c", REPLICA, model], free_port()
    with contextlib.ExitStack() as stack:
        ranks = [
            stack.enter_context(running(command, replicas.replica_variables(rank, 2, port) | zone))
            for rank, zone in enumerate([WEST, EAST])
        ]
        first, second = (rank.communicate(timeout=120)[0] for rank in ranks)
    assert first == second
    printed = datetime.datetime.fromisoformat(first.removesuffix(" Hi\n") + "-12:00")
    assert abs(printed - datetime.datetime.now(datetime.UTC)) < datetime.timedelta(hours=1)


def test_options_for_chats_are_checked_at_the_start(model):
    with LLM(model, chat_template=DATED, chat_template_time=datetime.date(2024, 2, 29)) as llm:
        assert llm.chat([ASK], ONE_TOKEN)[0].prompt == "2024-02-29 00:00:00 Hi"
    for options, cause in [
        ({"chat_template_time": "tomorrow"}, 'chat_template_time: "tomorrow" is not a time'),
        ({"chat_template": "lost.jinja"}, 'chat_template: "lost.jinja" is neither a file nor'),
    ]:
        with pytest.raises(InvalidArgument, match=cause):
            LLM(model, **options)
