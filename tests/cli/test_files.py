"""A job destroys no file, notices one that changes, and waits for no reader."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import socket
import time
import urllib.request
from pathlib import Path

import pytest
from support.cli import command, lockstep, to_jsonl
from support.processes import children, running, wait_until

from lockstep import LLM, InvalidArgument

PROMISED_SECONDS = 2
# A job holds few of these at a time, and a pipe fewer.
WIDE_ROWS = to_jsonl([{"prompt": "a", "max_tokens": 1, "note": "x" * 40_000}] * 40)


def cut(path):
    os.truncate(path, len(WIDE_ROWS) // 2)


def replace(path):
    Path("new").write_text(WIDE_ROWS.replace('"a"', '"b"'))
    os.replace("new", path)


def edit_and_keep_the_time(path):
    before = os.stat(path)
    with open(path, "r+") as file:
        file.seek(len(WIDE_ROWS) - 100)
        file.write("y")
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        (cut, 3, "in.jsonl changed while"),
        (edit_and_keep_the_time, 3, "in.jsonl changed while"),
        (replace, 3, "in.jsonl was replaced"),
        (os.remove, 0, "rows: 40"),
    ],
)
def test_an_input_that_changes_fails_the_job(model, change, status, cause):
    Path("in.jsonl").write_text(WIDE_ROWS)
    with running(command("generate", "-m", model, "-i", "in.jsonl", "--max-num-seqs", 1)) as job:
        assert select.select([job.stdout], [], [], 60)[0]
        change("in.jsonl")
        _, log = job.communicate(timeout=60)
    assert job.returncode == status and cause in log


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("-o out --trace out", "both --trace and the output"),
        ("-o out --trace out.resume", "both --trace and the side file"),
        ("-o out --trace dangling", "both --trace and the output"),
        ("--stats out --trace out", "both --trace and --stats"),
        ("--trace in.jsonl", "both the input and --trace"),
        ("--trace pipe", "not a regular file"),
        ("--trace model/config.json", "is not a trace"),
        ("--stats model/config.json", "is not a job's statistics"),
        ("-o model/config.json --overwrite", "both a file of the model and the output"),
        ("-o model/tokenizer.json --overwrite", "both a file of the model and the output"),
        ("-o cat.png --overwrite", "only text files"),
        ("-o notes", "is not a job's side file"),
        ("-o piped", "not a regular file"),
    ],
)
def test_no_written_file_replaces_another(model_copy, flags, cause):
    def contents():
        return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}

    Path("in.jsonl").write_text('{"prompt": "a"}\n')
    Path("notes.resume").write_text("precious\n")
    Path("cat.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    os.symlink("out", "dangling")
    os.mkfifo("pipe")
    os.mkfifo("piped.resume")
    before = contents()
    job = ["generate", "-m", model_copy, "-i", "in.jsonl", *flags.split()]
    assert re.search(cause, lockstep(*job, status=2).stderr)
    assert contents() == before


def test_reports_replace_earlier_ones_through_a_link(model):
    os.symlink("kept", "trace")
    for _ in range(2):
        lockstep("generate", "-m", model, "--max-tokens=1", "--trace=trace", "--stats=stats", "a")
    assert Path("trace").is_symlink() and json.loads(Path("kept").read_text())["traceEvents"]


def test_pythons_trace_spares_a_file_that_appears_meanwhile(model):
    with LLM(str(model), trace="trace"):
        Path("trace").write_text("precious")
    assert Path("trace").read_text() == "precious"
    with pytest.raises(InvalidArgument, match="is not a trace"):
        LLM(str(model), trace="trace")


@contextlib.contextmanager
def unread(kind):
    """The writing end of a stream, and the end that nobody reads."""
    pairs = {"pipe": os.pipe, "terminal": pty.openpty}
    pairs["socket"] = lambda: [end.detach() for end in socket.socketpair()]
    ours, theirs = pairs[kind]()
    try:
        yield theirs, ours
    finally:
        os.close(ours)
        os.close(theirs)


@pytest.mark.serial
@pytest.mark.parametrize("kind", ["pipe", "terminal", "socket"])
def test_unread_streams_delay_no_failure(model, kind):
    Path("in.jsonl").write_text(WIDE_ROWS)
    args = ["generate", "-m", model, "-i", "in.jsonl", "--tp", 2, "--stats", "-"]
    with unread(kind) as (stream, _), running(command(*args), stdout=stream, stderr=stream) as job:
        wait_until(lambda: not select.select([], [stream], [], 0)[1])
        os.kill(children(job.pid)[0], signal.SIGKILL)
        assert job.wait(PROMISED_SECONDS) == 3


@pytest.mark.parametrize("kind", ["pipe", "terminal", "socket"])
def test_an_unread_log_does_not_stop_the_server(model, kind):
    with (
        unread(kind) as (stream, log),
        running(command("serve", "-m", model, "--port", 0), stderr=stream),
    ):

        def read_until(marker):
            text = b""
            while not text.partition(marker)[2].count(b"\n"):
                assert select.select([log], [], [], 60)[0], text
                text += os.read(log, 1)
            return text.decode().split()[-1]

        url = read_until(b"listening on")

        def ask(times):
            for _ in range(times):
                assert urllib.request.urlopen(f"{url}/v1/models", timeout=10).status == 200

        # A terminal also has no room while the server is in a write to it.
        while select.select([], [stream], [], 0.5)[1]:
            os.write(stream, b"." * 64)
        ask(400)
        # The last reply is logged after it was sent, so its line may already bring the notice.
        text, deadline = b"", time.monotonic() + 60
        while b"messages were dropped" not in text:
            assert time.monotonic() < deadline, text[-200:]
            if select.select([log], [], [], 0.1)[0]:
                text += os.read(log, 1 << 16)
            else:
                ask(1)
