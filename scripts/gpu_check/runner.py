"""Runs a stage's checks side by side, under one time limit."""

import contextlib
import os
import shlex
import shutil
import signal
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

ROOT = Path(__file__).resolve().parents[2]
HOLDS, FAILED, TIMED_OUT, NOT_RUN = "holds", "FAILED", "TIMED OUT", "NOT RUN"

Command = Sequence[object]


@dataclass(frozen=True)
class Check:
    name: str
    commands: Sequence[Command]  # Each runs if those before it have succeeded.
    env: dict[str, str] = field(default_factory=dict)
    needs: Sequence[Path | str] = ()  # Files, and programs by name.


@dataclass(frozen=True)
class Result:
    name: str
    verdict: str
    seconds: float = 0
    output: str = ""

    @property
    def last_line(self) -> str:
        return self.output.strip().rpartition("\n")[2].strip(" =")


def missing_need(check: Check) -> str | None:
    for need in check.needs:
        if not (need.exists() if isinstance(need, Path) else shutil.which(need)):
            return f"{need} is missing"
    return None


def script_of(check: Check) -> str:
    return " && ".join(shlex.join(map(str, command)) for command in check.commands)


@contextlib.contextmanager
def started(check: Check, env: dict[str, str], log: IO[str]) -> Iterator[subprocess.Popen[bytes]]:
    """In a process group of its own, which ends with the block: a stuck kernel must not stay."""
    process = subprocess.Popen(
        ["bash", "-c", script_of(check)],
        cwd=ROOT,
        env=env | check.env,
        stdin=subprocess.DEVNULL,
        stdout=log,
        stderr=log,
        start_new_session=True,
    )
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        # A process that is stuck in the driver outlasts even that signal.
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(1)


def wait_for(processes: Sequence[subprocess.Popen[bytes]], limit: float) -> list[float | None]:
    """The seconds that each took, or None if it is still running."""
    start = time.monotonic()
    ends: list[float | None] = [None] * len(processes)
    while None in ends and (now := time.monotonic() - start) < limit:
        ends = [
            now if end is None and process.poll() is not None else end
            for process, end in zip(processes, ends, strict=True)
        ]
        time.sleep(0.05)
    return ends


def run_checks(checks: Sequence[Check], env: dict[str, str], limit: float) -> list[Result]:
    gaps = {check.name: gap for check in checks if (gap := missing_need(check))}
    results = {name: Result(name, NOT_RUN, output=gap) for name, gap in gaps.items()}
    ready = [check for check in checks if check.name not in gaps]
    with contextlib.ExitStack() as stack:
        logs = [stack.enter_context(tempfile.TemporaryFile("a+", errors="replace")) for _ in ready]
        pairs = list(zip(ready, logs, strict=True))
        processes = [stack.enter_context(started(check, env, log)) for check, log in pairs]
        ends = wait_for(processes, limit)
        for (check, log), process, end in zip(pairs, processes, ends, strict=True):
            log.seek(0)
            verdict = TIMED_OUT if end is None else FAILED if process.returncode else HOLDS
            output = f"$ {script_of(check)}\n{log.read()}"
            results[check.name] = Result(check.name, verdict, limit if end is None else end, output)
    return [results[check.name] for check in checks]
