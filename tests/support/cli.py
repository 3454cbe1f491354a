"""Runs the built `lockstep` program."""

import json
import os
import subprocess

from support.paths import BIN


def command(*args):
    return [str(BIN / "lockstep"), *map(str, args)]


def lockstep(*args, status=0, env=None, input="", timeout=300, **popen):
    """Runs it to the end, and checks its exit status. `env` adds to the environment."""
    result = subprocess.run(
        command(*args),
        input=input,
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (env or {}),
        timeout=timeout,
        **popen,
    )
    assert result.returncode == status, f"status {result.returncode}:\n{result.stderr}"
    return result


def to_jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def from_jsonl(text):
    # Not splitlines(), which also splits at U+2028 inside a string.
    return [json.loads(line) for line in text.split("\n")[:-1]]


def generate(rows, *args, **options):
    """The output rows of a batch job."""
    return from_jsonl(
        lockstep("generate", "-i", "-", *args, input=to_jsonl(rows), **options).stdout
    )


def generate_with_stats(rows, folder, *args):
    output = generate(rows, *args, "--stats", folder / "stats.json")
    return output, json.loads((folder / "stats.json").read_text())


def plan(model, *args):
    return json.loads(lockstep("info", "--json", "-m", model, *args).stdout)["plan"]
