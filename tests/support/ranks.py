"""Drives processes of comm_rank (tests/comm/rank_main.cpp), one command at a time."""

import contextlib
import select
import socket

from support.paths import BIN
from support.processes import running

PROGRAM = str(BIN / "comm_rank")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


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
