"""Talks to a C++ program that is built on support/driver.h."""

import json
import os
import subprocess
from contextlib import contextmanager

from support.paths import BIN


class Driver:
    """A running driver: `driver.encode(text=...)` sends the command "encode"."""

    class Error(Exception):
        pass

    def __init__(self, process):
        self.process = process

    def __getattr__(self, command):
        return lambda **fields: self.ask({"command": command, **fields})

    def ask(self, request):
        self.process.stdin.write(json.dumps(request, default=str).encode() + b"\n")
        self.process.stdin.flush()
        line = self.process.stdout.readline()
        assert line, f"the driver died with status {self.process.wait()}"
        reply = json.loads(line)
        if "error" in reply:
            raise Driver.Error(reply["error"])
        return reply["result"]


@contextmanager
def running_driver(name, **env):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([BIN / name], env=os.environ | env, **pipes) as process:
        try:
            yield Driver(process)
        finally:
            process.kill()
