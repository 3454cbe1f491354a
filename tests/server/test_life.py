"""What an operator sees: metrics, the log, signals and failures."""

import contextlib
import os
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import llm
from support.processes import children, is_alive, wait_until
from support.server import ENDLESS, last, serving


def test_metrics_count_and_the_log_has_no_prompt(controlled):
    prompt = "xyzzy " * 60
    for _ in range(2):
        usage = controlled.post("/v1/completions", {"prompt": prompt, "max_tokens": 5})["usage"]
    controlled.post("/v1/completions", {"prompt": "a", "n": "xyzzy"}, status=400)
    controlled.get("/xyzzy?xyzzy", status=404)

    metrics = controlled.metrics()
    assert metrics["prompt_tokens_total"] == 2 * usage["prompt_tokens"]
    assert metrics["generation_tokens_total"] == 10
    cached = usage["prompt_tokens_details"]["cached_tokens"]
    assert metrics["prefix_cache_hit_tokens_total"] == cached > 0
    assert metrics["collective_seconds_total"] > 0
    assert metrics["time_to_first_token_seconds_count"] == 2
    assert metrics["inter_token_latency_seconds_bucket +Inf"] == 8
    assert metrics["e2e_request_latency_seconds_sum"] > metrics["time_to_first_token_seconds_sum"]
    assert metrics["http_requests_total /v1/completions 200"] == 2
    assert metrics["http_requests_total unknown 404"] == 1

    log = controlled.log()
    assert log.count(" POST /v1/completions ") == 3 and "xyzzy" not in log
    assert log.count("completion_tokens=5 weight_version=0\n") == 2


def test_sigterm_lets_requests_finish(model):
    with serving(model, "--tp", 2) as server:
        workers = children(server.process.pid)
        with server.endless(max_tokens=1500, stream_options={"include_usage": True}) as stream:
            server.process.terminate()
            assert last(stream)["usage"]["completion_tokens"] == 1500
        assert server.exit_status() == 0
    assert workers and not any(map(is_alive, workers))


@pytest.mark.parametrize("is_paused", [False, True])
def test_a_drain_that_cannot_finish_gives_partial_outputs(model, is_paused):
    flags = ["--enable-control", "--drain-timeout", 600 if is_paused else 0.5]
    with serving(model, *flags) as server, server.endless() as stream, server.connect():
        if is_paused:
            server.client.pause(running="keep")
        server.process.terminate()
        wait_until(lambda: "draining" in server.log())
        assert last(stream)["choices"][0]["finish_reason"] == "abort"
        with pytest.raises(ConnectionRefusedError):
            server.connect()
        assert server.exit_status() == 0


@contextlib.contextmanager
def stopped_worker(server):
    """It must have gone by the end."""
    (worker,) = children(server.process.pid)
    handle = os.pidfd_open(worker)
    try:
        signal.pidfd_send_signal(handle, signal.SIGSTOP)
        yield
        wait_until(lambda: not is_alive(worker))
    finally:
        with contextlib.suppress(ProcessLookupError):
            signal.pidfd_send_signal(handle, signal.SIGKILL)
        os.close(handle)


def test_a_drain_does_not_wait_for_a_stuck_rank(model):
    flags = ["--tp", 2, "--drain-timeout", 0, "--timeout", 3600]
    with serving(model, *flags) as server, stopped_worker(server), ThreadPoolExecutor() as pool:
        stuck = pool.submit(server.post, "/generate", {"text": "a"}, status=503)
        server.wait_for(num_requests_queued=1)
        server.process.terminate()
        assert "has not ended this request" in stuck.result(60)
        assert server.exit_status() == 3 and "--drain-timeout" in server.log()


def test_sigint_does_not_wait_and_leaves_no_worker(model):
    with serving(model, "--tp", 2) as server, server.endless(), stopped_worker(server):
        server.process.send_signal(signal.SIGINT)
        assert server.exit_status() == 130


@pytest.mark.parametrize("rank_dies", [False, True])
def test_an_unread_stream_delays_neither_a_drain_nor_a_failure(model, rank_dies):
    flags = ["--tp", 2, "--client-timeout", 3600, "--drain-timeout", 3600 if rank_dies else 0]
    body = {"prompt": "<|endoftext|>" * 1200, "n": 1024, "max_tokens": 0, "echo": True}
    with serving(model, *flags) as server, server.stream("/v1/completions", body):
        server.wait_until_idle()
        if rank_dies:
            os.kill(children(server.process.pid)[0], signal.SIGKILL)
        else:
            server.process.terminate()
        assert server.exit_status() == (3 if rank_dies else 0)
        assert "POST /v1/completions 499" in server.log()


@pytest.mark.parametrize("layout", ["--tp=2", "--dp=2"])
def test_requests_fail_with_the_cause_when_a_rank_dies(model, layout):
    with serving(model, layout) as server, server.endless() as stream, ThreadPoolExecutor() as pool:
        body = {"text": "a", "sampling_params": ENDLESS}
        whole = pool.submit(server.post, "/generate", body, status=500)
        server.wait_for(num_requests_running=2)
        os.kill(children(server.process.pid)[0], signal.SIGKILL)
        for cause in (last(stream)["error"]["message"], whole.result(60)):
            assert "rank 1" in cause and "SIGKILL" in cause
        assert server.exit_status() == 3
        assert "SIGKILL" in server.log()


def test_an_idle_server_exits_when_a_rank_dies(controlled):
    os.kill(children(controlled.process.pid)[0], signal.SIGKILL)
    assert controlled.exit_status() == 3


def test_it_serves_and_drains_under_torchrun(model, server):
    body = {"text": "a", "sampling_params": {"sampling_seed": 1, "max_new_tokens": 5}}
    launcher = llm.torchrun_command(2, "--no-python", "--")
    with serving(model, "--external-launcher", "--tp", 2, launcher=launcher) as launched:
        try:
            assert launched.get("/get_world_size") == {"world_size": 2}
            assert (
                launched.post("/generate", body)["text"] == server.post("/generate", body)["text"]
            )
            with launched.endless(max_tokens=1500) as stream:
                launched.process.terminate()
                assert last(stream)["choices"][0]["finish_reason"] == "length"
        finally:
            launched.process.terminate()  # Killed, it would leave its ranks behind.
            launched.exit_status()
