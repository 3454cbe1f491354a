"""Batch files, good and bad."""

import contextlib
import json
import lzma
import os
import threading
from pathlib import Path

import pytest
from support.cli import command, from_jsonl, generate, lockstep, to_jsonl
from support.processes import running, wait_until

ROWS = [{"id": "a", "prompt": "Grüße"}, {"prompt_token_ids": [5, 6]}, {"id": 7, "prompt": "b"}]
CLEAN = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def run_file(model, content, *args, name="in.jsonl", status=0):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    common = ["-m", model, "--seed", 1, "--max-tokens", 4]
    return lockstep("generate", *common, "-i", name, *args, status=status)


def test_a_row_has_what_was_asked_for(model):
    rows = [
        {"id": "a", "prompt": "Hi there", "n": 2, "logprobs": 2, "prompt_logprobs": 0},
        {"prompt": "Hi", "temperature": 0, "answer": [4, {"x": None}]},
        {"prompt": "Hi", "max_token": 9, "answer": 1},
    ]
    result = run_file(model, to_jsonl(rows))
    sampled, greedy, _ = from_jsonl(result.stdout)
    assert list(sampled) == ["index", "id", "prompt_token_ids", "prompt_logprobs", "outputs"]
    assert sampled["prompt_logprobs"][0] is None and len(sampled["prompt_logprobs"]) == 2
    first, second = sampled["outputs"]
    assert (second["index"], second["seed"]) == (1, first["seed"] + 1)
    assert (
        len(first["token_logprobs"]) == 4 and [len(at) for at in first["top_logprobs"]] == [2] * 4
    )
    assert list(greedy["outputs"][0]) == [
        "index",
        "text",
        "token_ids",
        "finish_reason",
        "stop_reason",
    ]
    assert greedy["extra"] == {"answer": [4, {"x": None}]}
    (warning,) = (line for line in result.stderr.splitlines() if "extra" in line)
    assert warning.endswith('"answer", "max_token"')


def test_equal_prompts_get_seeds_of_their_own(model):
    common = ["-m", model, "--max-tokens", 8]
    first, second = generate([{"prompt": "a"}] * 2, *common)
    assert first["outputs"][0]["token_ids"] != second["outputs"][0]["token_ids"]
    (again,) = generate([{"prompt": "a", "seed": second["outputs"][0]["seed"]}], *common)
    assert again["outputs"] == second["outputs"]


BAD_ROWS = [
    (b'{"prompt": "a"', "invalid JSON"),
    (b"[1, 2]", "expected an object"),
    (b'{"prompt": "a"} {"prompt": "b"}', "invalid JSON"),
    (b'{"prompt": "\xff"}', "UTF-8"),
    (b'{"prompt": "\\ud800"}', "surrogate"),
    (b'{"prompt": "a"}\0', "NUL"),
    (b'{"id": "kept"}', "needs prompt"),
    (b'{"prompt": 3}', "prompt: expected a string"),
    (b'{"prompt": "a", "messages": []}', "both prompt and messages"),
    (b'{"messages": "hi"}', "messages must be a list"),
    (b'{"messages": [{"content": "hi"}]}', "messages[0] has no role"),
    (b'{"prompt_token_ids": []}', "empty"),
    (b'{"prompt_token_ids": [49152]}', "49152"),
    (b'{"prompt_token_ids": [-1]}', "-1"),
    (b'{"prompt_token_ids": [4294967297]}', "out of range"),
    (b'{"prompt_token_ids": [1.5]}', "expected an integer"),
    (b'{"prompt": "a", "temperature": "hot"}', "temperature: expected a number"),
    (b'{"prompt": "a", "top_p": 1.5}', "top_p"),
    (b'{"prompt": "a", "n": 0}', "n "),
    (b'{"prompt": "a", "n": 2000000000}', "16384"),
    (b'{"prompt": "a", "ignore_eos": 1}', "ignore_eos: expected true or false"),
    (b'{"prompt": "a", "logit_bias": {"x": 1}}', "logit_bias: expected an integer"),
    (b'{"prompt": "a", "logit_bias": {"99999": 1}}', "99999"),
    (b'{"prompt": "a", "images": ["cat.png"]}', "is a text model"),
    (b'{"prompt": "' + b"word " * 100 + b'"}', "max_model_len is 64"),
    (b'{"prompt": "a", "x": ' + b"[" * 100_000, "limit of 64 levels"),
    (b'{"prompt": "' + b"a" * (17 << 20) + b'"}', "limit of 16 MiB"),
]


def test_bad_rows_fail_alone_and_alike_on_every_layout(model):
    content = b"".join(b'{"prompt": "good"}\n\n' + row + b"\n" for row, _ in BAD_ROWS)
    output = run_file(model, content, "--max-model-len", 64, status=1).stdout
    rows = from_jsonl(output)
    assert [row["index"] for row in rows] == list(range(2 * len(BAD_ROWS)))
    assert all(row["outputs"] for row in rows[::2])
    for i, (row, (_, cause)) in enumerate(zip(rows[1::2], BAD_ROWS, strict=True)):
        assert row["error"].startswith(f"line {3 * i + 3}: ") and cause in row["error"]
    assert [row["id"] for row in rows if "id" in row] == ["kept"]
    layout = ["--tp", 2, "--dp", 2, "--max-num-seqs", 2, "--kv-cache-tokens", 256]
    assert run_file(model, content, "--max-model-len", 64, *layout, status=1).stdout == output


def test_files_as_people_save_them(model):
    clean = run_file(model, CLEAN).stdout
    for content in [
        "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
        "\n" + CLEAN.replace("\n", "\n \t\n\ufeff"),
        CLEAN.replace("\n", "\r"),
    ]:
        assert run_file(model, content, name="saved.txt").stdout == clean


def test_plain_text_has_a_prompt_a_line(model):
    prompts = ["{name} is", " indented ", "[INST] x"]
    as_rows = run_file(model, to_jsonl({"prompt": prompt} for prompt in prompts)).stdout
    assert run_file(model, "\r\n\r\n".join(prompts), name="in.txt").stdout == as_rows
    assert run_file(model, "\n".join(prompts), "--input-format", "text").stdout == as_rows

    mixed = run_file(model, b"Title\n" + CLEAN.encode() + b"caf\xe9", name="in.txt", status=1)
    errors = [row.get("error", "") for row in from_jsonl(mixed.stdout)]
    assert "looks like JSON" in errors[1] and "UTF-8" in errors[4]


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("in.jsonl", CLEAN.encode("utf-16"), "is UTF-16"),
        ("in.txt", CLEAN.encode("utf-16-le"), "is UTF-16"),
        ("in.txt", CLEAN.encode("utf-16-be"), "is UTF-16"),
        ("in.jsonl", CLEAN.encode("utf-32"), "is UTF-32"),
        ("in.jsonl.xz", lzma.compress(CLEAN.encode()), "xzcat"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 16 else "",
)
def test_another_kind_of_file_is_refused_before_loading(name, content, cause):
    assert cause in run_file("/no/such/model", content, name=name, status=2).stderr


def test_an_empty_input_gives_an_empty_output(model):
    assert "no rows" in run_file(model, "\n", "-o", "out").stderr
    assert Path("out").read_text() == ""


def test_nothing_is_destroyed_by_mistake(model):
    Path("out").write_text("precious\n")
    os.symlink("in.jsonl", "link")
    assert "out exists" in run_file(model, CLEAN, "-o", "out", status=2).stderr
    assert "side file" in run_file(model, CLEAN, "-o", "out", "--resume", status=2).stderr
    run_file("/no/such/model", CLEAN, "-o", "out", "--overwrite", status=2)
    for flag, value in (("--stop-token-ids", "1,49152"), ("--logit-bias", "49152:1")):
        refusal = run_file(model, CLEAN, "-o", "out", "--overwrite", flag, value, status=2).stderr
        assert f"{flag}: there is no token 49152" in refusal
    piped = ["generate", "-m", model, "-i", "-", "-o", "out", "--overwrite"]
    assert "--prompt-key" in lockstep(*piped, input="question,answer\n", status=2).stderr
    for args in (["-o", "link", "--overwrite"], ["--stats", "link"]):
        assert "both the input and" in run_file(model, CLEAN, *args, status=2).stderr
        assert Path("in.jsonl").read_text() == CLEAN
    assert Path("out").read_text() == "precious\n"

    run_file(model, CLEAN, "-o", "out", "--overwrite")
    assert Path("out").read_text() == run_file(model, CLEAN).stdout


def test_the_log_stays_out_of_the_output_when_standard_error_is_closed(model):
    Path("out").touch()
    args = ["generate", "-m", model, "--max-tokens", 1, "-o", "out", "--overwrite", "a"]
    lockstep(*args, preexec_fn=lambda: os.close(2))
    assert [row["index"] for row in from_jsonl(Path("out").read_text())] == [0]


def test_a_pipe_gets_each_answer_before_its_next_row(model):
    with running(command("generate", "-m", model, "--max-tokens", 2, "-i", "-")) as process:
        for index in range(3):
            print('{"prompt": "a"}', file=process.stdin, flush=True)
            assert json.loads(process.stdout.readline())["index"] == index
        process.stdin.close()
        assert process.wait(60) == 0


def test_an_endless_input_is_read_only_so_far_ahead(model):
    row = to_jsonl([{"prompt": "a", "max_tokens": 1, "padding": "x" * (1 << 20)}])
    sent = []

    def feed(pipe):
        with contextlib.suppress(BrokenPipeError), pipe:
            while len(sent) < 1000:
                sent.append(pipe.write(row))

    with running(command("generate", "-m", model, "-i", "-")) as process:
        feeder = threading.Thread(target=feed, args=(process.stdin,))
        feeder.start()
        for read in range(200):
            assert process.stdout.readline()
            assert len(sent) - read < 70
        process.stdout.close()
        assert process.wait(60) == 3
        assert "Broken pipe" in process.stderr.read()
        feeder.join()


def test_rows_behind_a_slow_one_go_on(model):
    slow = {"prompt": "a", "max_tokens": 8000, "ignore_eos": True}
    # Far more than the engine runs at once, or than a pipe holds.
    quick = [{"prompt": "b", "max_tokens": 1, "padding": "x" * 20_000}] * 100
    args = ["generate", "-m", model, "--max-num-seqs", 4, "--threads", 1, "-i", "-", "-o", "out"]
    with running(command(*args)) as process:
        print(to_jsonl([slow, *quick]), file=process.stdin, flush=True)
        assert Path("out").read_text() == ""


def test_rows_that_may_hold_gigabytes_of_logprobs_run_two_at_a_time(model):
    # The bias ends each row at its first token, which the job cannot foresee.
    row = {"prompt": "a", "max_tokens": 2700, "logprobs": -1, "logit_bias": {2: 100}}
    assert len(generate([row] * 12, "-m", model, "--stats", "stats.json")) == 12
    assert json.loads(Path("stats.json").read_text())["steps"] >= 6


def test_stats_count_the_job(model):
    rows = [{"prompt_token_ids": [7] * 40, "max_tokens": 3, "ignore_eos": True}] * 2
    flags = ("--max-num-seqs", 1, "--speculative-method", "none")
    generate([*rows, {}], "-m", model, *flags, "--stats", "stats.json", status=1)
    stats = json.loads(Path("stats.json").read_text())
    assert (stats["rows"], stats["failed_rows"], stats["requests_per_replica"]) == (3, 1, [2])
    assert (stats["steps"], stats["prompt_tokens"], stats["generated_tokens"]) == (6, 80, 6)
    assert stats["cached_tokens"] > 0 and stats["preemptions"] == 0
    assert stats["accepted_drafts"] == stats["rejected_drafts"] == stats["rebalances"] == 0


def test_two_jobs_cannot_write_one_file(model):
    args = ["generate", "-m", model, "--max-tokens", 1, "-i", "-", "-o", "out"]
    with running(command(*args)) as first:
        print("a", file=first.stdin, flush=True)
        wait_until(lambda: Path("out").exists() and Path("out").stat().st_size)
        assert "another job" in lockstep(*args, "--overwrite", status=2).stderr


def test_overwrite_spares_what_another_job_wrote_before_its_first_row(model):
    Path("out").write_text("old\n")
    args = ["generate", "-m", model, "--max-tokens", 1, "-o", "out", "--overwrite"]
    with running(command(*args, "-i", "-")) as first:
        assert any("the seed is" in line for line in first.stderr)
        lockstep(*args, "b")
        written = Path("out").read_text()
        print("a", file=first.stdin, flush=True)
        assert first.wait(60) == 2 and "another program wrote out" in first.stderr.read()
    assert Path("out").read_text() == written
