"""The one budget for all that the server holds for its clients."""

import contextlib
import json
import re
import socket
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.processes import wait_until
from support.server import post_head, read_reply, serving

MIB = 1 << 20
BUDGET = 16 * MIB
FLAG = "--client-memory-bytes"
ROUTE = "/v1/completions"
PROMPT = {"prompt": "a", "max_tokens": 1}
# Its reply takes 15 MiB.
ECHO = {"prompt": "<|endoftext|>" * 1200, "n": 1024, "max_tokens": 0, "echo": True}


@pytest.fixture(scope="module")
def tight(model):
    """Only a lack of memory can make it drop a client."""
    flags = [FLAG, BUDGET, "--client-timeout", 600, "--enable-control", "--max-logprobs", -1]
    with serving(model, *flags) as server:
        yield server


@pytest.fixture
def stack(tight):
    """For connections. Once they are closed, all memory must have come back."""
    with contextlib.ExitStack() as connections:
        yield connections
    wait_until(lambda: tight.metrics()["client_memory_bytes"] < 16 << 10)


def resident_bytes(server):
    status = Path(f"/proc/{server.process.pid}/status").read_text()
    return int(re.search(r"VmRSS:\s*(\d+)", status)[1]) << 10


def send(server, stack, body, path=ROUTE):
    connection = stack.enter_context(server.connect())
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 64 << 10)
    text = json.dumps(body).encode()
    connection.sendall(post_head(path, len(text)) + text)
    return connection


def test_unfinished_bodies_wait_for_room_and_hold_up_nobody(tight, stack):
    slow = [stack.enter_context(tight.connect()) for _ in range(6)]
    for connection in slow:
        connection.sendall(post_head(ROUTE, 3 * MIB) + b" " * 1000)
    tight.wait_for(num_requests_waiting_for_memory=3)
    assert 9 * MIB < tight.metrics()["client_memory_bytes"] < 10 * MIB
    tight.post(ROUTE, PROMPT)
    assert tight.client.reset_prefix_cache() and tight.client.status() == "ok"

    status, text = read_reply(slow[0])
    assert status == 408 and FLAG in text


def test_more_bodies_than_fit_at_once_are_all_served(tight, stack):
    body = json.dumps(PROMPT).encode().ljust(256 << 10)
    with ThreadPoolExecutor(24) as pool:
        replies = pool.map(lambda i: tight.post(ROUTE, iter([body]) if i % 2 else body), range(96))
        assert [reply["usage"]["completion_tokens"] for reply in replies] == [1] * 96


def test_a_reply_that_waits_is_printed_only_as_it_is_read(tight, stack):
    before = resident_bytes(tight)
    unread = [send(tight, stack, ECHO) for _ in range(3)]
    for connection in unread:
        assert connection.recv(1, socket.MSG_PEEK)
    assert resident_bytes(tight) - before < BUDGET
    for connection in unread:
        status, text = read_reply(connection)
        choices = json.loads(text)["choices"]
        assert status == 200 and [choice["index"] for choice in choices] == list(range(1024))
        assert {choice["text"] for choice in choices} == {ECHO["prompt"]}


def test_unread_replies_make_way_for_a_client_that_reads(tight, stack):
    for _ in range(8):
        send(tight, stack, ECHO)
    wait_until(lambda: tight.metrics()["num_requests_waiting_for_memory"] > 0)
    wait_until(lambda: f"POST {ROUTE} 499" in tight.log())
    assert len(tight.post(ROUTE, ECHO)["choices"]) == 1024


@pytest.mark.parametrize(
    ("path", "body"),
    [
        (ROUTE, PROMPT | {"user": "a" * 3 * MIB}),
        (ROUTE, PROMPT | {"user": [0] * 200_000}),
        (ROUTE, {"prompt": ["a"] * 200, "cache_salt": "a" * 100_000}),
        (ROUTE, PROMPT | {"n": 1024, "stop": ["a" * 4096] * 16}),
        (ROUTE, PROMPT | {"prompt": [1] * 100, "prompt_logprobs": 20_000}),
        (ROUTE, PROMPT | {"max_tokens": 400, "logprobs": 20_000, "ignore_eos": True}),
        ("/tokenize", {"prompt": "a" * MIB}),
    ],
    ids=["text", "values", "copies", "samples", "scores", "outputs", "tokens"],
)
def test_a_request_that_cannot_fit_alone_is_refused_by_name(tight, stack, path, body):
    assert FLAG in tight.post(path, body, status=413)
    tight.wait_until_idle()


def test_a_job_that_is_larger_than_its_body_gets_more_memory(tight, stack):
    body = {"text": ["a"] * 2000, "sampling_params": {"max_new_tokens": 0}}
    assert len(tight.post("/generate", body)) == 2000


def test_an_unread_stream_holds_up_no_control_call(tight, stack):
    sampling = {"max_new_tokens": 0, "n": 1024}
    body = {"input_ids": [1] * 1000, "sampling_params": sampling, "stream": True}
    send(tight, stack, body | {"return_logprob": True, "logprob_start_len": 0}, "/generate").recv(1)
    tight.client.pause(running="finish")
    tight.client.resume()
    tight.wait_until_idle()
    assert tight.metrics()["client_memory_bytes"] > MIB
