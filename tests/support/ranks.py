"""Drives processes of comm_rank (tests/comm/rank_main.cpp), one command at a time."""

import contextlib
import itertools
import os
import random
import select
import socket

from support.paths import BIN, WORKER
from support.processes import running

PROGRAM = str(BIN / "comm_rank")

# The kernel hands out none of these, so no other socket gets one before the test has bound it. Each
# worker has its own, and their random order keeps two runs on one machine apart.
_own = range(20000 + (WORKER or 0), 29000, int(os.getenv("PYTEST_XDIST_WORKER_COUNT", "1")))
_PORTS = itertools.cycle(random.Random().sample(_own, len(_own)))


def free_port():
    for port in itertools.islice(_PORTS, len(_own)):
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError("all of the tests' ports are taken")


class Rank:
    def __init__(self, process):
        self.process = process
        self.pid = process.pid

    def tell(self, command):
        print(command, file=self.process.stdin, flush=True)

    def answer(self, seconds=60):
        assert select.select([self.process.stdout], [], [], seconds)[0], "the rank hangs"
        return self.process.stdout.readline().strip()

    def ask(self, command):
        self.tell(command)
        return self.answer()

    def finish(self):
        """Lets it end by itself, and returns its log."""
        log = self.process.communicate(timeout=60)[1]
        assert self.process.returncode == 0, log
        return log


def ask_all(ranks, command):
    for rank in ranks:
        rank.tell(command)
    return [rank.answer() for rank in ranks]


@contextlib.contextmanager
def job(size, hosts=None, port=None, env=None):
    """Ranks that have yet to join. `hosts` has one entry for each."""
    shared = (
        ({"LOCKSTEP_JOB_SECRET": "for tests"} if hosts else {})
        | (env or {})
        | {
            "WORLD_SIZE": str(size),
            "MASTER_ADDR": hosts[0].address if hosts else "127.0.0.1",
            "MASTER_PORT": str(port or free_port()),
        }
    )
    with contextlib.ExitStack() as stack:
        commands = [host.command(PROGRAM) for host in hosts] if hosts else [[PROGRAM]] * size
        yield [
            Rank(stack.enter_context(running(command, shared | {"RANK": str(rank)})))
            for rank, command in enumerate(commands)
        ]


@contextlib.contextmanager
def joined(size, backend, timeout=60, **options):
    with job(size, **options) as ranks:
        answers = ask_all(ranks, f"join {backend} {timeout}")
        assert all(answer.startswith("ok") for answer in answers), answers
        yield ranks
