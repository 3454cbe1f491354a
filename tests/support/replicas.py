"""Drives one LLM per replica, each in a process of replica_main.py."""

import contextlib
import json
import select
import sys

from support.paths import ROOT
from support.processes import running
from support.ranks import Rank, ask_all, free_port


def replica_variables(rank, size, port):
    values = {"RANK": rank, "SIZE": size, "MASTER_IP": "127.0.0.1", "MASTER_PORT": port}
    return {f"VLLM_DP_{name}": str(value) for name, value in values.items()}


class Replica(Rank):
    """A command is a Python expression. Its answer is its value, or {"error": message}."""

    def answer(self, seconds=60):
        line = super().answer(seconds)
        assert line, self.process.stderr.read()
        return json.loads(line)

    def is_waiting(self, seconds=0):
        return not select.select([self.process.stdout], [], [], seconds)[0]


def as_json(value):
    """The form in which a replica would answer with it."""
    return json.loads(json.dumps(value))


def start_command(folder, **options):
    return f"start({str(folder)!r}, **{options})"


@contextlib.contextmanager
def processes(size):
    """Replicas that have yet to start their engines."""
    command, port = [sys.executable, "-m", "support.replica_main"], free_port()
    quiet = {"LOCKSTEP_LOG_LEVEL": "warning"}  # Nobody drains the log's pipe.
    with contextlib.ExitStack() as stack:
        replicas = []
        for rank in range(size):
            env = replica_variables(rank, size, port) | quiet
            replicas.append(Replica(stack.enter_context(running(command, env, cwd=ROOT / "tests"))))
        ask_all(replicas, "None")  # Imports must not count against a short timeout.
        yield replicas


@contextlib.contextmanager
def started(size, folder, **options):
    with processes(size) as replicas:
        assert ask_all(replicas, start_command(folder, **options)) == [None] * size
        yield replicas
