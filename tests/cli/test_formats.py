"""Each kind of data set gives the results of the clean JSON Lines file."""

import csv
import datetime
import gzip
import io
import json
import os
import subprocess
import sys
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.cli import from_jsonl, lockstep, to_jsonl
from support.paths import ROOT
from support.server import serving

ASKED = [{"role": "user", "content": "Name a river."}]
ANSWERED = [*ASKED, {"role": "assistant", "content": "The Nile.", "name": "guide"}]
ROWS = [
    {"id": "007", "prompt": ' Grüße, "du"\n}] ', "max_tokens": 3, "answer": "4;2"},
    {"id": "b", "messages": ASKED, "ignore_eos": True, "stop": ["x", "y"], "answer": ""},
    {"id": "c", "prompt_token_ids": [5, 6], "temperature": 0.5, "logprobs": 1, "answer": "\\"},
    {"id": "d", "messages": ANSWERED, "add_generation_prompt": False, "n": 2, "answer": "d"},
]
COLUMNS = list(dict.fromkeys(key for row in ROWS for key in row))
WITH_PYARROW = {"LOCKSTEP_PYTHON": sys.executable}


def table_of(rows, **dialect):
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, **dialect)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in row.items()})
    return text.getvalue().encode()


def parquet_of(columns):
    file = io.BytesIO()
    pq.write_table(pa.table(columns), file, row_group_size=3)
    return file.getvalue()


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


CLEAN = to_jsonl(ROWS).encode()
FILES = {
    "in.jsonl.gz": gzip.compress(CLEAN[:50]) + gzip.compress(CLEAN[50:]),
    "in.jsonl.zst": zstd(CLEAN[:50]) + zstd(CLEAN[50:]),
    "array.json": json.dumps(ROWS).encode(),
    "indented.json": json.dumps(ROWS, indent=2).encode("utf-8-sig"),
    "objects.json": "\r\n".join(json.dumps(row, indent=2) for row in ROWS).encode(),
    "in.csv": table_of(ROWS),
    "excel.CSV": b"\xef\xbb\xbfsep=;\r\n" + table_of(ROWS, delimiter=";") + b";;\r\n",
    "in.tsv.gz": gzip.compress(table_of(ROWS, delimiter="\t", lineterminator="\n")),
    "in.parquet": parquet_of({key: [row.get(key) for row in ROWS] for key in COLUMNS}),
}


def run(model, *args, **options):
    common = ["-m", model, "--seed", 1, "--max-tokens", 4]
    return lockstep("generate", *common, *args, **{"env": WITH_PYARROW} | options)


def run_file(model, name, content, *args, **options):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return run(model, "-i", name, *args, **options)


def rows_of(model, rows, *args, **options):
    return from_jsonl(run(model, "-i", "-", *args, input=to_jsonl(rows), **options).stdout)


@pytest.fixture(scope="module")
def clean(model):
    return run(model, "-i", "-", input=CLEAN.decode()).stdout


@pytest.mark.parametrize("name", FILES)
def test_a_format_gives_the_clean_results_and_resumes(model, clean, name):
    run_file(model, name, FILES[name], "-o", "out")
    assert Path("out").read_text() == clean
    os.truncate("out", len(clean) // 2)
    run(model, "-i", name, "-o", "out", "--resume")
    assert Path("out").read_text() == clean


@pytest.mark.parametrize(("name", "rows"), [("prompts.csv", 4), ("openai_batch.jsonl", 3)])
def test_the_examples_run(model, name, rows):
    assert len(from_jsonl(run(model, "-i", ROOT / "examples" / name).stdout)) == rows


@pytest.mark.parametrize("name", ["array.json", "in.csv", "in.jsonl.zst", "in.tsv.gz"])
def test_a_pipe_needs_no_name(model, clean, name):
    Path(name).write_bytes(FILES[name])
    with subprocess.Popen(["cat", name], stdout=subprocess.PIPE) as cat:
        assert run(model, "-i", "-", input=None, stdin=cat.stdout).stdout == clean


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("cut.jsonl.gz", gzip.compress(CLEAN)[:-3], "cut short"),
        ("cut.jsonl.zst", zstd(CLEAN)[:-3], "cut short"),
        ("bad.jsonl.gz", gzip.compress(CLEAN)[:-8] + bytes(8), "damaged"),
        ("cut.json", json.dumps(ROWS)[:-1], "array is never closed"),
        ("cut-row.json", json.dumps(ROWS, indent=1)[:-6], "is never closed"),
        ("note.json", "// exported\n[]", 'line 1: expected a JSON object, not "// exported"'),
        ("cut.csv", 'prompt\n"a\nb\n', "line 2: a quoted cell is never closed"),
        ("stray.tsv", 'prompt\n"Hi" she said\nb\n', "line 2: a cell that starts with a quote"),
        ("pasted.tsv", 'id\tprompt\n1\t"Go on\n2\tb\n3\t6 ft 2"\n', "--input-format unquoted-tsv"),
        ("title.csv", "Report\n\nid,prompt\n1,a\n", '["Report"] has no column "prompt"'),
        ("twice.csv", "prompt,Prompt\na,b\n", '"prompt" twice'),
        ("gsm8k", "question,answer\na,b\n", "--prompt-key"),
        ("cut.parquet", FILES["in.parquet"][:-9], "Parquet magic bytes not found"),
        ("in.parquet.gz", gzip.compress(FILES["in.parquet"]), "not piped or compressed"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_a_damaged_file_is_refused_before_loading(name, content, cause):
    refusal = run_file("/no/such/model", name, content, status=2).stderr
    assert name in refusal and cause in refusal


def test_a_bad_row_of_a_table_fails_alone(model):
    lines = [
        b"Prompt ,Top P",
        b"a,b,c",
        b"a",
        b'a,"0,5"',
        b"caf\xe9,1",
        b"\"[{'role': 'user'}]\",1",
    ]
    content = b"\n".join([*lines, b'a 5" nail,1'])
    *bad, good = from_jsonl(run_file(model, "in.csv", content, "--keep-prompt", status=1).stdout)
    causes = ["has 3 cells", "has 1 cells", 'not "0,5"', "is not UTF-8", "json.dumps"]
    for line, (row, cause) in enumerate(zip(bad, causes, strict=True), 2):
        assert row["error"].startswith(f"line {line}: ") and cause in row["error"]
    assert good["extra"] == {"prompt": 'a 5" nail'}


@pytest.mark.parametrize(
    ("name", "content", "flags", "prompts"),
    [
        (
            "haiku",
            "On email, messages, and all the calls\nb",
            "",
            ["On email, messages, and all the calls", "b"],
        ),
        ("padded", "id, prompt, Top P\n1, a, 1\n", "", ["a"]),
        (
            "pasted.tsv",
            'id\tprompt\n1\t"Go on\n2\t2"\n',
            "--input-format unquoted-tsv",
            ['"Go on', '2"'],
        ),
        ("joined.csv", '\ufeff"prompt"\na\n\ufeff"prompt"\nprompt\n', "", ["a", "prompt"]),
        ("joined.csv", "prompt,answer\na,1\nprompt,answer\nb,2\n", "", ["a", "b"]),
    ],
    ids=["a sentence", "a padded header", "quotes as text", "one column twice", "two twice"],
)
def test_no_line_is_taken_for_what_it_is_not(model, name, content, flags, prompts):
    rows = from_jsonl(run_file(model, name, content, "--keep-prompt", *flags.split()).stdout)
    assert [row["extra"]["prompt"] for row in rows] == prompts


def test_an_empty_prompt_keeps_its_place_in_a_table(model):
    rows = from_jsonl(run_file(model, "in.csv", 'prompt\na\n""\n\nb\n', status=1).stdout)
    assert ["error" in row for row in rows] == [False, True, False]


def test_overwriting_spares_a_file_that_only_has_a_side_files_name(model):
    Path("out").write_text("notes")
    Path("out.resume").write_text("mine")
    assert "out.resume" in run(model, "Hi", "-o", "out", "--overwrite", status=2).stderr
    assert (Path("out").read_text(), Path("out.resume").read_text()) == ("notes", "mine")


def test_numbers_stay_as_they_were_written(model):
    labels = f'"id":{2**127 + 1},"extra":{{"answer":[1.10,0.{"3" * 40},1e999,NaN,{"9" * 400}]}}'
    row = "{" + labels.replace('"extra":{', "")[:-1] + ',"prompt":"a"}'
    assert labels in run(model, "-i", "-", input=row).stdout


def test_a_config_may_hold_infinity_where_it_is_not_read(model_copy):
    config = json.loads((model_copy / "config.json").read_text())
    (model_copy / "config.json").write_text(json.dumps(config | {"some_limit": [0, float("inf")]}))
    run(model_copy, "a")
    (model_copy / "config.json").write_text(json.dumps(config | {"rms_norm_eps": float("nan")}))
    assert "not NaN" in run(model_copy, "a", status=2).stderr


def test_a_prompt_key_makes_all_other_columns_data(model):
    data = {"n": 3, "seed": 5, "prompt": "other", "lora": "none"}
    rows = [{"id": 1, "question": "Why?", **data}, {"id": 2, "question": ASKED, **data}]
    wanted = rows_of(model, [{"id": 1, "prompt": "Why?"}, {"id": 2, "messages": ASKED}])
    assert rows_of(model, rows, "--prompt-key", "question") == [
        row | {"extra": data} for row in wanted
    ]
    table = run_file(model, "in.csv", "Question,n\nWhy?,3\n", "--prompt-key", "question")
    assert from_jsonl(table.stdout)[0]["outputs"] == wanted[0]["outputs"]
    (unkeyed,) = rows_of(model, [{"question": "Why?"}], status=1)
    assert "--prompt-key" in unkeyed["error"]


def test_a_finished_conversation_is_scored_as_it_is(model):
    row = {"messages": ANSWERED, "max_tokens": 0}
    opened, closed = rows_of(model, [row, row | {"add_generation_prompt": False}])
    tokens = closed["prompt_token_ids"]
    assert opened["prompt_token_ids"][: len(tokens)] == tokens != opened["prompt_token_ids"]
    assert rows_of(model, [row], "--no-add-generation-prompt")[0]["prompt_token_ids"] == tokens


def openai_row(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "hosted", **body}}


def test_openai_rows_get_the_servers_replies_and_the_jobs_flags(model):
    chat = {"messages": ASKED, "max_completion_tokens": 3, "seed": 7}
    rows = [
        openai_row("chat", "/v1/chat/completions", **chat),
        openai_row("text", "/v1/completions", prompt="a", logprobs=0),
        openai_row("other", "/v1/embeddings", input="a"),
        openai_row("unknown", "/v1/completions", prompt="a", max_token=1),
        openai_row("several", "/v1/completions", prompt=["a", "b"]),
    ]
    own = [{"id": "chat", "messages": ASKED, "max_tokens": 3, "seed": 7}]
    own += [{"id": "text", "prompt": "a", "logprobs": 0}]
    results = rows_of(model, rows, "--temperature", 0.5, status=1)
    assert results[:2] == rows_of(model, own, "--temperature", 0.5)
    for row, cause in zip(results[2:], ["/v1/embeddings", "max_token", "one prompt"], strict=True):
        assert cause in row["error"]
    with serving(model) as server:
        reply = server.post("/v1/chat/completions", chat | {"temperature": 0.5})
    assert reply["choices"][0]["message"]["content"] == results[0]["outputs"][0]["text"]


def test_verls_parquet_runs_as_it_is(model):
    extra = {"reward_model": [{"ground_truth": Decimal("0." + "3" * 30), "style": None}]}
    extra |= {"made": [datetime.date(2026, 1, 2)], "blob": [b"\xff"]}
    printed = run_file(model, "train.parquet", parquet_of({"prompt": [ASKED]} | extra)).stdout
    assert (
        f'{{"ground_truth":0.{"3" * 30},"style":null}},"made":"2026-01-02","blob":"/w=="' in printed
    )
    assert from_jsonl(printed)[0]["outputs"] == rows_of(model, [{"messages": ASKED}])[0]["outputs"]


def test_parquet_needs_the_packages_command(model, clean):
    native = {"env": {"LOCKSTEP_PYTHON": ""}, "status": 2}
    assert (
        "python -m lockstep" in run_file(model, "in.parquet", FILES["in.parquet"], **native).stderr
    )
    assert "python -m lockstep" in run(model, "a", "-o", "out.parquet", **native).stderr
    args = ["generate", "-m", model, "--seed", "1", "--max-tokens", "4", "-i", "in.parquet"]
    assert subprocess.check_output([sys.executable, "-m", "lockstep", *args], text=True) == clean


def test_parquet_output_has_one_type_for_each_column_and_resumes(model):
    forced = {"prompt": "a", "logit_bias": {"70": 100}, "logprobs": 2, "prompt_logprobs": 1}
    rows = [
        forced | {"id": 1, "stop_token_ids": [70], "score": 1, "answer": 2**70, "tags": []},
        forced | {"id": "b", "stop": "V", "score": 0.5, "answer": 3, "tags": [{"x": True}]},
        {"prompt": "c", "n": 0},
    ]
    job = ["-o", "out.parquet", "--keep-prompt"]
    run_file(model, "in.jsonl", to_jsonl(rows), *job, status=1)
    table = pq.read_table("out.parquet")
    by_token, by_text, failed = table.to_pylist()
    (lines, *_) = from_jsonl(Path("out.parquet.jsonl").read_text())

    assert table["id"].to_pylist() == ["1", '"b"', None]
    assert by_token["extra"] == {"prompt": "a", "score": 1.0, "answer": str(2**70), "tags": []}
    assert by_text["extra"] == {"prompt": "a", "score": 0.5, "answer": "3", "tags": [{"x": True}]}
    stops = [row["outputs"][0] for row in (by_token, by_text)]
    assert [(s["stop_reason"], s["stop_token_id"]) for s in stops] == [(None, 70), ("V", None)]
    for key in ("text", "token_ids", "token_logprobs", "finish_reason", "seed"):
        assert stops[0][key] == lines["outputs"][0][key]
    best = [[entry["token_id"], entry["logprob"]] for entry in stops[0]["top_logprobs"][0]]
    assert best == lines["outputs"][0]["top_logprobs"][0]
    assert failed["outputs"] is None and failed["error"].startswith("line 3: ")

    assert "exists" in run(model, "-i", "in.jsonl", *job, status=2).stderr
    os.remove("out.parquet")
    os.truncate("out.parquet.jsonl", 500)
    run(model, "-i", "in.jsonl", *job, "--resume", status=1)
    assert pq.read_table("out.parquet") == table
    os.remove("out.parquet.jsonl")
    assert "--overwrite" in run(model, "-i", "in.jsonl", *job, "--resume", status=2).stderr
