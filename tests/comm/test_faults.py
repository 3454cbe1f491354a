"""Real processes that die, stop, never come or make the wrong call."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import time
from pathlib import Path

import pytest
from support.paths import LONG
from support.processes import wait_until
from support.ranks import ask_all, free_port, job, joined

pytestmark = pytest.mark.serial

TIMEOUT = 1.5
both_backends = pytest.mark.parametrize("backend", ["shm", "gloo"])


def name_of(ranks, rank):
    return f"rank {rank} (pid {ranks[rank].pid} on {socket.gethostname()})"


def others(ranks, rank):
    return ranks[:rank] + ranks[rank + 1 :]


@both_backends
@pytest.mark.parametrize("victim", range(4))
def test_every_survivor_names_a_killed_rank_within_two_seconds(backend, victim):
    with joined(4, backend) as ranks:
        assert ask_all(ranks, "barrier") == ["ok"] * 4
        idle, *waiting = others(ranks, victim)
        for rank in waiting:
            rank.tell("all_gather 8 int32 sum")
        time.sleep(0.1)
        killed = time.monotonic()
        ranks[victim].process.kill()
        answers = [rank.answer() for rank in waiting] + [idle.ask("all_gather 8 int32 sum")]
        assert time.monotonic() - killed < 2
        cause = f"{name_of(ranks, victim)} died of SIGKILL"
        assert answers == [f"error all_gather #2 on group tp:0: {cause}"] * 3
        for rank in others(ranks, victim):
            assert "  barrier #1\n  all_gather #2 (int32 [8], dim 0)\n" in rank.finish()


@both_backends
@pytest.mark.parametrize("work", ["flood 1000000 int32 sum", "churn"])
@pytest.mark.parametrize("delay", [0.013 * step for step in range(1, 40 if LONG else 5)])
def test_a_death_in_the_middle_of_traffic_or_of_making_groups(backend, work, delay):
    with joined(3, backend) as ranks:
        for rank in ranks:
            rank.tell(work)
        time.sleep(delay)
        ranks[1].process.kill()
        for rank in others(ranks, 1):
            assert f"{name_of(ranks, 1)} died of SIGKILL" in rank.answer(seconds=2)
            rank.finish()


@both_backends
def test_a_death_shows_although_a_forked_child_keeps_the_sockets(backend):
    with joined(2, backend) as ranks:
        assert ranks[0].ask("fork") == "ok"
        ranks[1].tell("read")
        ranks[0].process.kill()
        assert f"{name_of(ranks, 0)} died of SIGKILL" in ranks[1].answer(seconds=2)


def test_a_forked_child_does_not_keep_the_port_of_a_closed_store():
    with joined(2, "auto") as ranks:
        assert ranks[0].ask("fork") == "ok"
        assert ask_all(ranks, "close") == ["ok"] * 2
        assert ask_all(ranks, "join auto 10") == ["ok 2 local"] * 2


@both_backends
def test_a_stopped_rank_is_named_at_the_timeout(backend):
    with joined(4, backend, TIMEOUT) as ranks:
        ranks[2].process.send_signal(signal.SIGSTOP)
        stopped = time.monotonic()
        for rank, command in ((0, "barrier"), (1, "barrier"), (3, "read")):
            ranks[rank].tell(command)
        for rank in others(ranks, 2):
            assert f"{name_of(ranks, 2)} is stopped or cut off" in rank.answer()
            assert TIMEOUT * 0.9 < time.monotonic() - stopped < TIMEOUT + 2
        assert f"rank 0 has waited 0.75 s for {name_of(ranks, 2)} in barrier" in ranks[0].finish()


@both_backends
def test_a_stopped_reader_does_not_hold_the_writer_for_ever(backend):
    with joined(2, backend, TIMEOUT) as ranks:
        ranks[1].process.send_signal(signal.SIGSTOP)
        answers = [ranks[0].ask("write message") for _ in range(7)]
        assert answers[:6] == ["ok"] * 6
        assert f"{name_of(ranks, 1)} is stopped or cut off" in answers[6]


@pytest.mark.parametrize("absent", range(3))
def test_a_rank_that_never_connects_is_named_at_the_timeout(absent):
    with job(3) as ranks:
        started = time.monotonic()
        for answer in ask_all(others(ranks, absent), f"join auto {TIMEOUT}"):
            assert f": rank {absent} did not connect within 1.5 s" in answer
        assert TIMEOUT <= time.monotonic() - started < TIMEOUT + 2


@both_backends
def test_an_idle_or_suspended_job_outlives_the_timeout(backend):
    with joined(2, backend, timeout=1) as ranks:
        ranks[1].tell("read")
        time.sleep(1.5)
        for sent, pause in ((signal.SIGSTOP, 1.5), (signal.SIGCONT, 0.1)):  # Ctrl-Z, then fg.
            for rank in ranks:
                rank.process.send_signal(sent)
            time.sleep(pause)
        assert ranks[0].ask("write hello") == "ok"
        assert ranks[1].answer() == "ok hello"
        assert ask_all(ranks, "all_reduce 1 int32 sum") == ["ok 3"] * 2


@both_backends
@pytest.mark.parametrize(
    ("odd_call", "shown"),
    [
        ("all_gather 4 int32 sum", "all_gather #1 (int32 [4], dim 0)"),
        ("all_reduce 900000 int32 sum", "all_reduce #1 (int32 [900000], sum)"),
        ("all_reduce 4 float32 sum", "all_reduce #1 (float32 [4], sum)"),
        ("all_reduce 4 int32 max", "all_reduce #1 (int32 [4], max)"),
    ],
)
def test_a_mismatch_shows_both_calls_on_every_rank(backend, odd_call, shown):
    with joined(3, backend) as ranks:
        for number, rank in enumerate(ranks):
            rank.tell(odd_call if number == 1 else "all_reduce 4 int32 sum")
        for rank in ranks:
            answer = rank.answer()
            assert "ranks 0, 2: all_reduce #1 (int32 [4], sum)" in answer
            assert f"rank 1: {shown}" in answer


@both_backends
def test_a_rank_that_has_closed_may_be_killed(backend):
    with joined(3, backend) as ranks:
        assert ranks[2].ask("close") == "ok"
        ranks[2].process.kill()
        ranks[2].process.wait()
        assert ranks[0].ask("close") == "ok"
        assert ranks[1].ask("read") == "ok (end)"


def listening_addresses(pid):
    table = subprocess.check_output(["ss", "-Hltnp"], text=True)
    return [line.split()[3] for line in table.splitlines() if f"pid={pid}," in line]


def test_stray_connections_do_not_disturb_the_start():
    with job(2) as ranks, contextlib.ExitStack() as strays:
        ranks[0].tell("join auto 60")
        # The store, and rank 0's own listener.
        wait_until(lambda: len(listening_addresses(ranks[0].pid)) == 2)
        for address in listening_addresses(ranks[0].pid):
            host, port = address.split(":")
            assert host == "127.0.0.1"
            for noise in (b"", b"\0", b"GET / HTTP/1.1\r\n\r\n", b"\xff" * 64, b"\1" + b"\0" * 63):
                strays.enter_context(socket.create_connection((host, port))).sendall(noise)
        assert ranks[1].ask("join auto 60") == ranks[0].answer() == "ok 2 local"
        assert ask_all(ranks, "all_reduce 1 int32 sum") == ["ok 3"] * 2


def test_a_port_that_is_no_store_is_named():
    port = free_port()
    with socket.create_server(("127.0.0.1", port)), job(2, port=port) as ranks:
        for answer in ask_all(ranks, "join auto 0.5"):
            assert f"127.0.0.1:{port}" in answer and "no store has answered there" in answer


def test_no_socket_is_inherited_by_programs_that_a_rank_starts():
    with joined(2, "gloo") as ranks:
        folder = Path(f"/proc/{ranks[0].pid}")
        sockets = [fd.name for fd in (folder / "fd").iterdir() if "socket" in os.readlink(fd)]
        assert len(sockets) > 3
        for fd in sockets:
            flags = re.search(r"flags:\s*(\d+)", (folder / "fdinfo" / fd).read_text())[1]
            assert int(flags, 8) & os.O_CLOEXEC


def test_a_job_on_one_host_does_not_load_gloo():
    for backend in ("auto", "gloo"):
        with joined(2, backend) as ranks:
            loaded = "libgloo" in Path(f"/proc/{ranks[0].pid}/maps").read_text()
            assert loaded == (backend == "gloo")
