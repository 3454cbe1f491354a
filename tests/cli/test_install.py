"""An installed tree works by itself, wherever it is moved, and scripts/run works from anywhere."""

import re
from pathlib import Path

from support.cli import lockstep
from support.llm import run
from support.paths import BUILD, ROOT


def test_another_project_builds_against_an_installed_tree(model, tmp_path):
    run("cmake", "--install", BUILD, "--prefix", "installed")
    prefix = Path("installed").rename(tmp_path / "moved here")
    run("cmake", "-GNinja", "-S", ROOT / "examples/cpp", "-B", "b", f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", "b")
    assert str(BUILD) not in run("ldd", "b/stream_and_abort", prefix / "bin/lockstep").stdout

    args = ["generate", "-m", model, "--temperature", 0, "--max-tokens", 32]
    answer = run(prefix / "bin/lockstep", *args, "--tp", 2, "--chat", "Why is the sky blue?").stdout
    printed = run("b/stream_and_abort", model).stdout
    assert re.fullmatch(re.escape(answer) + r"aborted after \d+ tokens\n", printed)


def test_scripts_run_keeps_the_directory_and_input_and_says_nothing(model):
    args = ["generate", "-m", model, "--seed", 1, "--max-tokens", 4, "-i", "-"]
    env = {"LOCKSTEP_BUILD_DIR": str(BUILD), "LOCKSTEP_LOG_LEVEL": "warning"}
    result = run(ROOT / "scripts/run", *args, "-o", "out", input="a\n", env=env)
    assert result.stdout == result.stderr == ""
    assert Path("out").read_text() == lockstep(*args, input="a\n").stdout
