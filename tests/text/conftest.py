import json
import subprocess

import pytest
from support.paths import BIN


class Driver:
    """A running text_driver: `driver.encode(text=...)` sends the command "encode"."""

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


@pytest.fixture
def driver():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([BIN / "text_driver"], **pipes) as process:
        yield Driver(process)
        process.kill()
