"""Each front end reaches the same constraint under each of its names."""

import json
import shutil
from typing import Literal

import openai
import pydantic
import pytest
from support.cli import from_jsonl, generate, lockstep, to_jsonl
from support.llm import run
from support.paths import BUILD, ROOT
from support.server import serving

from lockstep import SamplingParams, StructuredOutputsParams

SCHEMA = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 3, "maxItems": 3}
GBNF = 'root ::= [0-9]{3} "!"'
REGEX = "[a-f]{3}[0-9]"
CHOICE = ["yes", "no"]
SAMPLING = {"seed": 4, "max_tokens": 40, "return_drawn_logprobs": True}

# vLLM's object, the flags, and then the other names.
SPELLINGS = [
    (
        {"json": SCHEMA},
        ["--json-schema", json.dumps(SCHEMA)],
        {"guided_json": SCHEMA},
        {"json_schema": json.dumps(SCHEMA)},
        {
            "response_format": {
                "type": "json_schema",
                "json_schema": {"name": "a", "schema": SCHEMA},
            }
        },
    ),
    (
        {"json_object": True},
        ["--structured-outputs", '{"json_object": true}'],
        {"response_format": {"type": "json_object"}},
    ),
    ({"regex": REGEX}, ["--regex", REGEX], {"guided_regex": REGEX}, {"regex": REGEX}),
    ({"choice": CHOICE}, ["--choice", "yes", "--choice", "no"], {"guided_choice": CHOICE}),
    ({"grammar": GBNF}, ["--grammar", GBNF], {"guided_grammar": GBNF}, {"ebnf": GBNF}),
]


class Pet(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat", "dog"]
    is_tame: bool | None


class Person(pydantic.BaseModel, extra="forbid"):
    name: str = pydantic.Field(max_length=12)
    age: int = pydantic.Field(ge=0, le=120)
    pets: list[Pet] = pydantic.Field(min_length=1, max_length=2)


@pytest.fixture(scope="module")
def server(worded):
    with serving(worded, "--served-model-name", "tiny", "--threads", 1) as running:
        yield running


def drawn(sample):
    return sample["text"], sample["drawn_logprobs"]


@pytest.mark.parametrize("spellings", SPELLINGS, ids=lambda names: next(iter(names[0])))
def test_all_names_agree(llm, server, worded, spellings):
    structure, flags, *others = spellings
    params = SamplingParams(structured_outputs=StructuredOutputsParams(**structure), **SAMPLING)
    [sample] = llm.generate("Hi", params, use_tqdm=False)[0].outputs
    wanted = (sample.text, sample.drawn_logprobs)
    plain = llm.generate("Hi", SamplingParams(**SAMPLING), use_tqdm=False)[0].outputs[0]
    assert plain.text != sample.text

    names = [SAMPLING | fields for fields in ({"structured_outputs": structure}, *others)]
    for fields in names:
        assert (
            drawn(server.post("/v1/completions", {"prompt": "Hi"} | fields)["choices"][0]) == wanted
        )
        reply = server.post("/generate", {"text": "Hi", "sampling_params": fields})
        assert drawn(reply | reply["meta_info"]) == wanted
    rows = [{"prompt": "Hi"} | fields for fields in names]
    rows += [{"body": row} for row in rows]
    for row in generate(rows, "-m", worded, "--regex", "replaced"):
        assert drawn(row["outputs"][0]) == wanted and "extra" not in row
    [row] = generate([{"prompt": "Hi"} | SAMPLING], "-m", worded, *flags)
    assert drawn(row["outputs"][0]) == wanted


def test_the_sdk_parses_a_pydantic_model(llm, server):
    messages = [{"role": "user", "content": "Invent someone."}]
    call = {"model": "tiny", "messages": messages, "response_format": Person, "seed": 1}
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0) as sdk:
        choices = sdk.chat.completions.parse(**call, n=4).choices
        with sdk.chat.completions.stream(**call) as stream:
            streamed = stream.get_final_completion().choices[0].message.parsed
    people = [choice.message.parsed for choice in choices]
    assert all(isinstance(person, Person) for person in people) and people[0] != people[1]
    assert streamed == people[0]
    params = SamplingParams(
        seed=1, max_tokens=500, structured_outputs=StructuredOutputsParams(Person)
    )
    Person.model_validate_json(llm.chat(messages, params, use_tqdm=False)[0].outputs[0].text)


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"regex": "(a"}, "the regex cannot be used"),
        ({"regex": "a", "guided_regex": "b"}, "says otherwise"),
        ({"regex": "a", "response_format": {"type": "json_object"}}, "one of"),
        ({"response_format": {"type": "json_schema", "json_schema": {"name": "a"}}}, "no schema"),
    ],
)
def test_the_server_refuses(server, fields, cause):
    assert cause in server.post("/v1/completions", {"prompt": "Hi"} | fields, status=400)


def test_a_table_may_hold_constraints(worded):
    table = 'prompt,regex,guided_choice\nHi,123,\nHi,,"[""a""]"\n'
    rows = from_jsonl(lockstep("generate", "-m", worded, "-i", "-", input=table).stdout)
    assert [row["outputs"][0]["text"] for row in rows] == ["123", "a"]


def test_resume_sees_the_flags_and_an_older_job_keeps_such_keys_as_data(worded, tmp_path):
    source, output = tmp_path / "in.jsonl", tmp_path / "out.jsonl"
    source.write_text(to_jsonl([{"prompt": "Hi", "regex": "1", "bad_words": 3}]))
    job = ("generate", "-m", worded, "-i", source, "-o", output, "--max-tokens", 3)
    lockstep(*job, status=1)
    output.write_text("")
    assert "structured_outputs was" in lockstep(*job, "--resume", "--regex", "2", status=2).stderr

    side_file = tmp_path / "out.jsonl.resume"
    manifest = json.loads(side_file.read_text().splitlines()[0])
    del manifest["structured_outputs"], manifest["bad_words"]
    side_file.write_text(json.dumps(manifest) + "\n")
    lockstep(*job, "--resume")
    [row] = from_jsonl(output.read_text())
    assert row["extra"] == {"regex": "1", "bad_words": 3}
    assert row["outputs"][0]["finish_reason"] == "length"


def test_an_empty_flag_is_refused(worded):
    assert (
        "--regex is empty"
        in lockstep("generate", "-m", worded, "--regex", "", "a", status=2).stderr
    )


def test_without_the_library_the_refusal_names_the_command(worded, tmp_path):
    (tmp_path / "bin").mkdir()
    program = shutil.copy(BUILD / "bin/lockstep", tmp_path / "bin")
    folder = tmp_path / "lib/lockstep/grammar"
    folder.mkdir(parents=True)
    shutil.copy(BUILD / "lib/lockstep/grammar/host.so", folder)
    for library in (BUILD / "lib").glob("liblockstep*.so.0"):
        shutil.copy(library, tmp_path / "lib")
    env = {"LD_PRELOAD": ":".join(map(str, (tmp_path / "lib").glob("*.so.0")))}
    job = (program, "generate", "-m", worded, "--max-tokens", 2, "Hi")
    run(*job, "--bad-words", "a", env=env)
    refusal = run(*job, "--regex", "a", env=env, status=1).stderr
    command = refusal[refusal.index("pip install") :].partition("`")[0].split()
    assert command[command.index("--target") + 1] == str(folder)
    assert f'"{command[6]}"' in (ROOT / "pyproject.toml").read_text()
