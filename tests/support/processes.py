"""Starts, watches and ends real processes."""

import contextlib
import os
import pty
import subprocess
import time
from pathlib import Path


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {seconds} s"
        time.sleep(0.005)
    return result


@contextlib.contextmanager
def running(command, env=None, **popen):
    """A process with pipes for its three streams, which is killed on the way out."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    env = os.environ | (env or {})
    with subprocess.Popen(command, env=env, encoding="utf-8", **pipes | popen) as process:
        try:
            yield process
        finally:
            process.kill()


def terminal_output(command, env=None):
    """What a command shows on a terminal that is its standard error."""
    ours, theirs = pty.openpty()
    shown = b""
    with running(command, (env or {}) | {"TERM": "xterm"}, stderr=theirs) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, contextlib.suppress(OSError):
            while chunk := terminal.read(4096):  # EIO once the command has ended.
                shown += chunk
        assert process.wait() == 0, shown
    return shown.decode()


def _stat(pid):
    """The fields after the process's name."""
    return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()


def cpu_seconds(pid):
    user, system = _stat(pid)[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def _state_and_parent(pid):
    try:
        state, parent = _stat(pid)[:2]
    except OSError:
        return "gone", 0
    return state, int(parent)


def is_alive(pid):
    return _state_and_parent(pid)[0] not in ("gone", "Z", "X")


def children(pid):
    pids = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return [child for child in pids if _state_and_parent(child)[1] == pid]


def family(pid):
    """A process and its children."""
    return [pid, *children(pid)]


def is_worker(pid):
    return os.readlink(f"/proc/{pid}/exe").endswith("lockstep-worker")
