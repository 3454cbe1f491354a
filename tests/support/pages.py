"""Runs the code of a Markdown page, as a reader would who follows it from top to bottom.

The blocks run in order, in a folder that looks like the repository's root:

    ```bash                        Runs with `set -euo pipefail`. Later bash blocks keep its
                                   variables and its working directory.
    ```python                      Runs in the page's one Python process and namespace.
    ```json title="rows.jsonl"     Is written to that file, whatever its language.
    ```text                        Shows output.
    <!-- not run: REASON -->       Before a block that cannot run here, such as one for a GPU.
    <!-- long only: REASON -->     Before a block that is too slow for the quick tier.

Any other block is an error, and so is indented code. Nothing compares the output with a text
block, since the quick tier's models are tiny and a CPU's rounding changes the text.

A bash block with a line that starts `lockstep serve` runs in the background, until the next such
block or the end of the page. Pages run side by side, so none may use a fixed port. The server takes
a free one, which replaces the 8000 of `127.0.0.1:8000` in the blocks that follow. Each of the
numbers 29500 to 29509 stands for another free port. Give torchrun `--standalone` or one of those.
"""

import contextlib
import os
import re
import select
import shutil
import signal
import subprocess
import sys
import urllib.request
from dataclasses import dataclass
from pathlib import Path

from markdown_it import MarkdownIt
from support.paths import BUILD, LONG, ROOT
from support.processes import wait_until
from support.ranks import free_port

SECONDS_PER_BLOCK = 900
MARK = re.compile(r"<!-- (not run|long only): \S.* -->")
FENCE = re.compile(r'(\w+)(?: title="([\w./-]+)")?')
SERVE = re.compile(r"^((?:\w+=\S+ )*)lockstep serve\b", re.MULTILINE)
SERVER_ADDRESS = re.compile(r"\b(?:127\.0\.0\.1|localhost):8000\b")
# Client() without a URL means port 8000.
FIXED_PORT = re.compile(r"\b(127\.0\.0\.1:|localhost:|port[ =])(?!0\b|2950\d\b)\d+|\bClient\(\)")
OTHER_PORT = re.compile(r"\b2950\d\b")

# Runs each file that is named on one descriptor, and answers on another.
PYTHON_LOOP = """
def loop(requests, replies):
    for path in requests:
        with open(path.strip()) as file:
            exec(compile(file.read(), file.name, "exec"), globals())
        print("done", file=replies, flush=True)
globals().pop("loop")(open({requests}), open({replies}, "w"))
"""


class PageError(Exception):
    pass


@dataclass
class Block:
    line: int
    language: str
    title: str | None
    code: str


def blocks_to_run(markdown, long=LONG):
    tokens = MarkdownIt().parse(markdown)
    for before, token in zip([None, *tokens], tokens, strict=False):
        if token.type == "code_block":
            raise PageError(f"line {token.map[0] + 1}: indented code needs a fence")
        if token.type != "fence":
            continue
        mark = before and before.type == "html_block" and MARK.fullmatch(before.content.strip())
        if mark and not (long and mark[1] == "long only"):
            continue
        line, fence = token.map[0] + 1, FENCE.fullmatch(token.info)
        if fence and (fence[2] or fence[1] in ("bash", "python")):
            yield Block(line, fence[1], fence[2], token.content)
        elif token.info != "text":
            raise PageError(f"line {line}: this block is neither run nor marked")


def make_checkout(folder):
    """`scripts/run` is the built program here, since a page must not build it again."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    for name in ("bench", "include", "plugins"):
        (folder / name).symlink_to(ROOT / name)
    (folder / "build").symlink_to(BUILD)
    (folder / "scripts").mkdir()
    (folder / "scripts/run").symlink_to(BUILD / "bin/lockstep")


def install_command(folder):
    """The `lockstep` command that pip installs. Returns a PATH with it and the tests' Python."""
    folder.mkdir()
    (folder / "lockstep").write_text(f'#!/bin/sh\nexec "{sys.executable}" -m lockstep "$@"\n')
    (folder / "lockstep").chmod(0o755)
    return os.pathsep.join([str(folder), str(Path(sys.executable).parent), os.environ["PATH"]])


def ending(process):
    """None while it runs. It is not reaped, so that no other group can get its id."""
    return os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)


def kill_group(process):
    os.killpg(process.pid, signal.SIGKILL)
    process.wait()


class Reader(contextlib.ExitStack):
    """One page's folder and processes. All that they print goes to the test's own output."""

    def __init__(self, folder, env):
        super().__init__()
        self.folder, self.checkout = folder, folder / "checkout"
        make_checkout(self.checkout)
        self.env = os.environ | env | {"PATH": install_command(folder / "bin")}
        self.env |= {"LOCKSTEP_LOG_LEVEL": "info", "LOCKSTEP_API_KEY": "", "no_proxy": "127.0.0.1"}
        self.ports = {}
        self.python = self.server = self.server_address = None

    def run(self, block):
        print(f"--- line {block.line}", flush=True)
        is_server = block.language == "bash" and not block.title and SERVE.search(block.code)
        code = self.with_free_ports(re.sub(r" --port 8000\b", "", block.code), block.line)
        if block.title:
            (self.checkout / block.title).parent.mkdir(parents=True, exist_ok=True)
            (self.checkout / block.title).write_text(code)
        elif is_server:
            self.start_server(code, block.line)
        elif block.language == "bash":
            self.wait(self.start_bash(code), f"line {block.line}: the block")
        else:
            self.run_python(code, block.line)

    def finish(self):
        if self.python:
            self.requests.close()
            self.wait(self.python, "at the end of the page, Python")
        self.stop_server()

    def with_free_ports(self, code, line):
        rest = SERVER_ADDRESS.sub("", code) if self.server else code
        if fixed := FIXED_PORT.search(rest):
            raise PageError(f"line {line}: {fixed[0]} may reach another program")
        code = OTHER_PORT.sub(lambda port: self.ports.setdefault(port[0], str(free_port())), code)
        return SERVER_ADDRESS.sub(lambda _: self.server_address, code)

    def start(self, command, **popen):
        popen |= {"cwd": self.checkout, "env": self.env, "stdin": subprocess.DEVNULL}
        process = subprocess.Popen(command, start_new_session=True, **popen)
        self.callback(kill_group, process)
        return process

    def wait(self, process, name):
        if status := wait_until(lambda: ending(process), SECONDS_PER_BLOCK).si_status:
            raise PageError(f"{name} ended with status {status}")

    def start_bash(self, code, **popen):
        state = self.folder / "state.sh"
        state.touch()
        save = f'{{ export -p; printf "cd %q" "$PWD"; }} >"{state}"'
        return self.start(
            ["bash", "-c", f'set -aeuo pipefail; . "{state}"\n{code}\n{save}'], **popen
        )

    def start_server(self, code, line):
        self.stop_server()
        log = self.folder / f"server{line}.log"
        self.callback(lambda: print(log.read_text()))
        with log.open("w") as stderr:
            code = SERVE.sub(r"\1exec lockstep serve --port 0", code)
            self.server = self.start_bash(code, stderr=stderr)

        def listening():
            if ending(self.server):
                raise PageError(f"line {line}: the server did not start")
            return re.search(r"listening on (https?)://\S+:(\d+)\n", log.read_text())

        scheme, port = wait_until(listening, SECONDS_PER_BLOCK).groups()
        self.server_address = f"127.0.0.1:{port}"
        if scheme == "http":  # With TLS, only the page knows the certificate.
            direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            direct.open(f"http://{self.server_address}/health", timeout=SECONDS_PER_BLOCK).close()

    def stop_server(self):
        if self.server:
            os.kill(self.server.pid, signal.SIGTERM)
            self.wait(self.server, "the server")

    def start_python(self):
        (their_requests, requests), (replies, their_replies) = os.pipe(), os.pipe()
        loop = PYTHON_LOOP.format(requests=their_requests, replies=their_replies)
        theirs = (their_requests, their_replies)
        self.python = self.start([sys.executable, "-u", "-c", loop], pass_fds=theirs)
        for descriptor in theirs:
            os.close(descriptor)
        self.requests = self.enter_context(os.fdopen(requests, "wb", buffering=0))
        self.replies = self.enter_context(os.fdopen(replies, "rb", buffering=0))

    def run_python(self, code, line):
        if not self.python:
            self.start_python()
        path = self.folder / f"block{line}.py"
        path.write_text("\n" * line + code)  # A traceback then shows the page's line numbers.
        self.requests.write(f"{path}\n".encode())
        if not select.select([self.replies], [], [], SECONDS_PER_BLOCK)[0]:
            raise PageError(f"line {line}: the block did not end")
        if not self.replies.readline():
            raise PageError(f"line {line}: the block ended Python")


def run_page(markdown, folder, env=None):
    blocks = list(blocks_to_run(markdown))
    with Reader(folder, env or {}) as reader:
        for block in blocks:
            reader.run(block)
        reader.finish()
