"""Runs other programs, and stops with their own message if they fail."""

import os
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

BENCH = Path(__file__).resolve().parents[1]


@contextmanager
def running(
    command: list[Any], env: dict[str, str] | None = None
) -> Iterator[subprocess.Popen[str]]:
    """A process with pipes. At the end of the block its input is closed, and it must succeed."""
    words = [str(word) for word in command]
    environment = {**os.environ, **(env or {})}
    pipe = subprocess.PIPE
    with tempfile.TemporaryFile("w+", errors="replace") as log:
        with subprocess.Popen(
            words, stdin=pipe, stdout=pipe, stderr=log, env=environment, text=True
        ) as process:
            try:
                yield process
                process.communicate()
            except EOFError:  # The process ended early, and its log says why.
                failed = True
            except BaseException:
                process.kill()
                raise
            else:
                failed = process.returncode != 0
        if failed:
            log.seek(0)
            sys.exit(f"{shlex.join(words)} failed:\n{log.read()[-3000:]}")


def output_of(command: list[Any], env: dict[str, str] | None = None) -> str:
    with running(command, env) as process:
        assert process.stdout is not None
        return process.stdout.read()


def read_until(process: subprocess.Popen[str], marker: str) -> str:
    """The next line of output that holds the marker."""
    assert process.stdout is not None
    for line in process.stdout:
        if marker in line:
            return line
    raise EOFError


def seconds_until(marker: str, command: list[Any]) -> float:
    """From the start of a process until it prints the marker, with a warm page cache."""
    output_of(command)
    start = time.perf_counter()
    with running(command) as process:
        read_until(process, marker)
        return time.perf_counter() - start


@contextmanager
def busy_neighbour() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def process_kilobytes(pid: int | str, field: str) -> int:
    """A figure of /proc/PID/status, such as VmHWM. It is 0 for a process that has ended."""
    with suppress(OSError):
        if found := re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{pid}/status").read_text()):
            return int(found[1])
    return 0


def installed(program: Path) -> Path:
    if not program.exists():
        sys.exit(f"{program} is missing: run bench/install_peers, or leave it out of --peers")
    return program
