"""Keys, web pages, limits, and clients that are slow, silent or gone."""

import contextlib
import json
import socket
import time

import pytest
from support import cli
from support.processes import wait_until
from support.server import post_head, read_reply, serving

CONTROL_ROUTES = [
    ("PUT", "/weights"),
    ("DELETE", "/weights"),
    *(
        ("POST", f"/{name}")
        for name in """pause resume abort_request flush_cache reset_prefix_cache sleep wake_up
        release_memory_occupation resume_memory_occupation update_weights_from_disk
        v1/load_lora_adapter v1/unload_lora_adapter pause_generation continue_generation
        update_weight_version init_weights_update_group update_weights_from_distributed
        destroy_weights_update_group init_weight_transfer_engine start_weight_update update_weights
        finish_weight_update""".split()
    ),
]
OTHER_ROUTES = [
    *(("POST", f"/{name}") for name in "generate v1/completions tokenize detokenize".split()),
    ("POST", "/v1/chat/completions"),
    *(
        ("GET", f"/{name}")
        for name in """metrics v1/models tokenizer_info get_world_size get_weight_version
        get_model_commit get_load v1/loads get_model_info model_info
        weights/digest is_sleeping is_paused no_such_route""".split()
    ),
]
PROMPT = {"prompt": "a", "max_tokens": 1}
CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 1}


def head(length, extra=""):
    return post_head("/v1/completions", length, extra)


def request(body):
    text = json.dumps(body).encode()
    return head(len(text)) + text


def test_it_listens_on_loopback_alone(server):
    assert "listening on http://127.0.0.1:" in server.log()
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.2", server.port))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--host", "0.0.0.0", "--port", 0, "--enable-control"], "needs --api-key"),
        (["--api-key", ""], "--api-key is empty"),
        (["--client-memory-bytes", 1024], "--client-memory-bytes must be 1048576 or more"),
        (["--port", 65536], "--port must be from 0 to 65535"),
    ],
)
def test_unsafe_options_are_refused_before_loading(flags, cause):
    env = {"LOCKSTEP_API_KEY": ""}
    assert cause in cli.lockstep("serve", "-m", "/absent", *flags, status=2, env=env).stderr


def test_a_port_that_is_taken_is_named(server):
    log = cli.lockstep("serve", "-m", "/absent", "--port", server.port, status=2).stderr
    assert f"127.0.0.1:{server.port}: Address already in use" in log


@pytest.mark.parametrize("by_flag", [True, False])
def test_every_route_but_health_needs_the_key(model, by_flag):
    flags, env = (["--api-key", "sesame"], {}) if by_flag else ([], {"LOCKSTEP_API_KEY": "sesame"})
    with serving(model, "--enable-control", *flags, env=env) as server:
        assert server.get("/health") == {"status": "ok"}
        for method, path in CONTROL_ROUTES + OTHER_ROUTES:
            assert "API key" in server.call(method, path, status=401)
        for wrong in ["Bearer sesam", "Bearer sesamee", "Bearer", "sesame", "Basic sesame"]:
            server.get("/metrics", status=401, headers={"Authorization": wrong})
        server.post("/pause", headers={"Authorization": "bearer sesame", "Host": "proxy.example"})
        assert "sesame" not in server.log()


def test_control_routes_are_off_by_default(server):
    for method, path in CONTROL_ROUTES:
        assert "--enable-control" in server.call(method, path, status=403)


def test_a_web_page_cannot_drive_it(controlled):
    as_browsers_send = [
        {"Origin": "https://page.example"},
        {"Origin": "null"},
        {"Sec-Fetch-Site": "cross-site"},
        {"Referer": "http://page.example/"},
        {"Content-Type": "text/plain;charset=UTF-8"},
        {"Host": f"rebound.example:{controlled.port}"},
        {"Host": "127.0.0.1.rebound.example"},
    ]
    for method, path in CONTROL_ROUTES:
        controlled.call("PATCH", path, status=405)
        for headers in as_browsers_send:
            controlled.call(method, path, status=403, headers=headers)
    for headers in as_browsers_send[:4]:
        controlled.post("/v1/completions", PROMPT, status=403, headers=headers)
        controlled.get("/weights/digest", status=403, headers=headers)
        controlled.get("/flush_cache", status=403, headers=headers)
    controlled.get("/v1/models", headers={"Sec-Fetch-Site": "none"})
    with controlled.response("OPTIONS", "/pause", headers=as_browsers_send[0]) as preflight:
        assert preflight.getheader("Access-Control-Allow-Origin") is None
    assert controlled.client.status() == "ok"
    for host in ["localhost", "localhost:1", "[::1]", "[::1]:1"]:
        controlled.post("/resume", headers={"Host": host})


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"n": 1025}, "the limit of 1024"),
        ({"prompt": ["a"] * 4097}, "the limit is 4096 prompts"),
        ({"prompt": ["a"] * 17, "n": 1024}, "limit of 16384 (--max-queued-requests)"),
        ({"logprobs": 21}, "the limit is 20 (max_logprobs)"),
        ({"prompt_logprobs": -1}, "the limit is 20 (max_logprobs)"),
        ({"logprobs": 20, "n": 100, "max_tokens": 8000}, "limit of 8388608 log-probabilities"),
        ({"user": json.loads("[" * 65 + "]" * 65)}, "limit of 64 levels"),
        ({"prompt": [1] * 131073}, "max_model_len is 131072"),
        ({"prompt": [1] * 131072, "echo": True}, "fills max_model_len (131072)"),
    ],
)
def test_a_limit_is_named(server, fields, limit):
    assert limit in server.post("/v1/completions", PROMPT | fields, status=400)


@pytest.mark.parametrize(
    ("path", "body", "field", "neutral", "other"),
    [
        ("/v1/completions", PROMPT, "suffix", "", "end"),
        ("/v1/completions", PROMPT, "best_of", 1, 2),
        ("/v1/completions", PROMPT, "length_penalty", 1.0, 2),
        ("/v1/completions", PROMPT, "guided_decoding_backend", None, "outlines"),
        ("/v1/chat/completions", CHAT, "response_format", {"type": "text"}, {"type": "json"}),
        ("/v1/chat/completions", CHAT, "function_call", "none", "auto"),
        ("/v1/chat/completions", CHAT, "chat_template", None, "{{ 1 }}"),
        ("/generate", {"text": "a"}, "return_hidden_states", False, True),
    ],
)
def test_an_unsupported_field_must_be_neutral(server, path, body, field, neutral, other):
    server.post(path, body | {field: neutral})
    message = server.post(path, body | {field: other}, status=400)
    assert field in message and "not supported" in message


@pytest.mark.parametrize(
    ("sent", "status", "cause"),
    [
        (head(1 << 40), 413, "limit of 33554432 bytes (--max-body-bytes)"),
        (head(0, f"X: {'x' * 20000}\r\n"), 431, "limit of 16384 bytes"),
        (b"\x16\x03\x01\x02\x00\r\n\r\n", 400, "head is broken"),
        (head(2, "Transfer-Encoding: chunked\r\n") + b"{}", 400, "head is broken"),
        (b"POST /generate HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\nzz\r\n", 400, "is broken"),
        (head(1) + b"{", 400, "invalid JSON"),
        (head(15) + b'{"prompt":"\xff\xfe"}', 400, "invalid JSON"),
        (head(2) + b"[]", 400, "must be a JSON object"),
    ],
)
def test_broken_http_gets_an_answer(server, sent, status, cause):
    with server.connect() as connection:
        connection.sendall(sent)
        found, body = read_reply(connection)
    assert found == status and cause in body


def test_a_body_past_the_limit_is_answered_however_it_comes(model):
    with serving(model, "--max-body-bytes", 1000) as server:
        for body in [b" " * (8 << 20), iter([b" " * 999] * 100)]:
            assert "limit of 1000 bytes" in server.post("/generate", body, status=413)
        server.post("/v1/completions", iter([json.dumps(PROMPT).encode().ljust(1000)]))


def test_one_connection_serves_requests_in_order(server):
    text = json.dumps(PROMPT).encode()
    with server.connect() as connection, connection.makefile("rb") as replies:
        connection.sendall(head(len(text), "Expect: 100-continue\r\n"))
        assert replies.readline() + replies.readline() == b"HTTP/1.1 100 Continue\r\n\r\n"
        old_style = request(PROMPT | {"stream": True}).replace(b"HTTP/1.1", b"HTTP/1.0")
        connection.sendall(text + b"\r\nHEAD /health HTTP/1.1\r\n\r\n" + old_style)
        _, whole, health, stream = replies.read().split(b"HTTP/1.1 200 OK\r\n")
    assert b'"usage"' in whole and health.endswith(b"\r\n\r\n")
    assert b"chunked" not in stream and stream.endswith(b"}\n\ndata: [DONE]\n\n")


@pytest.mark.serial
def test_slow_clients_time_out_and_hold_up_nobody(model):
    with serving(model, "--client-timeout", 1) as server, contextlib.ExitStack() as stack:
        silent, headless, bodiless, trickling, deaf = (
            stack.enter_context(server.connect()) for _ in range(5)
        )
        headless.sendall(b"POST /gen")
        bodiless.sendall(head(10) + b"{")
        sampling = {"max_new_tokens": 100_000, "ignore_eos": True, "n": 4}
        body = {"text": "a", "sampling_params": sampling, "stream": True, "return_logprob": True}
        deaf.sendall(request(body).replace(b"/v1/completions", b"/generate"))
        trickling.sendall(b"GET /health HTTP/1.1\r\n")
        for _ in range(7):
            server.post("/v1/completions", PROMPT)
            trickling.sendall(b"X: y\r\n")
            time.sleep(0.2)

        assert silent.recv(1) == b""
        for connection in (headless, bodiless, trickling):
            status, text = read_reply(connection)
            assert status == 408 and "--client-timeout" in text
        server.wait_until_idle()
        assert "POST /generate 499" in server.log()


def test_silent_clients_cannot_use_up_the_connections(model):
    few_files = ["prlimit", "--nofile=128"]
    with serving(model, launcher=few_files) as server, contextlib.ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(server.connect())
        server.post("/v1/completions", PROMPT)


def test_stalled_clients_cannot_use_up_the_connections(model):
    few_files = ["prlimit", "--nofile=128"]
    with (
        serving(model, "--client-timeout", 600, launcher=few_files) as server,
        contextlib.ExitStack() as stack,
    ):
        for _ in range(70):
            stack.enter_context(server.connect()).sendall(head(10) + b"{")
        assert server.client.status() == "ok"


@pytest.mark.parametrize("last_words", [b"", b"\r\n", request(PROMPT)], ids=["", "crlf", "request"])
@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_frees_the_kv(server, stream, last_words):
    before = server.metrics()["generation_tokens_total"]
    with server.connect() as connection:
        body = {"prompt": "a", "max_tokens": 100_000, "ignore_eos": True, "stream": stream}
        connection.sendall(request(body))
        wait_until(lambda: server.metrics()["kv_cache_tokens_in_use"] > 0)
        connection.sendall(last_words)
        assert server.metrics()["num_requests_running"] == 1
    server.wait_until_idle()
    assert server.metrics()["generation_tokens_total"] - before < body["max_tokens"]


def test_a_chat_without_max_tokens_fits_a_small_cache(model):
    with serving(model, "--kv-cache-tokens", 256) as server:
        body = CHAT | {"max_tokens": None, "ignore_eos": True}
        assert server.post("/v1/chat/completions", body)["usage"]["completion_tokens"] == 128


def test_a_full_queue_says_so(model):
    with serving(model, "--max-queued-requests", 3) as server:
        with server.endless(n=3):
            message = server.post("/v1/completions", PROMPT, status=429)
            assert "limit of 3 (--max-queued-requests)" in message
        server.wait_until_idle()
        server.post("/v1/completions", PROMPT | {"n": 3})
