"""Whatever a message tells the user to pass, set, install or run exists, and helps."""

import ast
import re

from support.cli import lockstep
from support.mock_cuda import MOCK_GPU
from support.paths import ROOT

CPP_STRING = r'"((?:[^"\\\n]|\\.)*)"'
COMMANDS = ["generate", "serve", "info", "bench engine", "bench comm"]


def strings_of(file):
    source = file.read_text()
    if file.suffix == ".py":
        constants = (node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Constant))
        return [node.value for node in constants if isinstance(node.value, str)]
    code = re.sub(r"^\s*(//|#include).*|'\\?\"'", "", source, flags=re.MULTILINE)
    runs = re.finditer(rf"(?:{CPP_STRING}\s*)+", code)
    return ["".join(re.findall(CPP_STRING, run[0])) for run in runs]


STRINGS = [
    text
    for folder in ("src", "plugins", "python")
    for file in (ROOT / folder).rglob("*")
    if file.suffix in (".cpp", ".h", ".py")
    for text in strings_of(file)
]


def named(pattern):
    """What sentences name, outside the commands of other programs that they quote."""
    sentences = (re.sub(r"`(?!lockstep ).*?`", "", text) for text in STRINGS if " " in text)
    return {name for sentence in sentences for name in re.findall(pattern, sentence)}


def test_flags():
    flag = r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]"
    helps = "".join(lockstep(*command.split(), "--help").stdout for command in COMMANDS)
    helps = re.sub(r"--\[no-\](\S+)", r"--\1 --no-\1", helps)
    assert "--resume" in named(flag)
    assert named(flag) - set(re.findall(flag, helps)) == set()


def test_variables():
    variables = named(r"\b(?:LOCKSTEP|HF|VLLM|MASTER|CUDA)_[A-Z_]*[A-Z]\b")
    assert "LOCKSTEP_JOB_SECRET" in variables
    assert variables - set(STRINGS) == set()  # A variable that is read is a string of its own.


def test_packages():
    listed = "".join(file.read_text() for file in (ROOT / "scripts/packages").iterdir()).split()
    packages = named(r"\blib[\w.-]+-dev\b")
    assert packages and packages - set(listed) == set()


def test_scripts_and_pages():
    paths = named(r"\b(?:scripts|docs|examples)/[\w./-]*\w")
    assert paths and [path for path in paths if not (ROOT / path).exists()] == []


def test_the_advised_cache_still_fits_when_a_little_memory_has_gone(model):
    def info(tokens, memory, status):
        env = MOCK_GPU | {"LOCKSTEP_MOCK_GPU_BYTES": str(memory)}
        flags = ["-m", model, "--platform", "cuda", "--kv-cache-tokens", tokens]
        return lockstep("info", *flags, env=env, status=status)

    refusal = info(10**10, 4000 << 20, status=2).stderr
    info(re.search(r"set kv_cache_tokens to (\d+)", refusal)[1], 3950 << 20, status=0)
