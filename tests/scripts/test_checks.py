"""The lint scripts can fail, and for the right files."""

import json
import shutil
import subprocess
import sys

import pytest
from support.paths import ROOT


def script(name, *args):
    command = [sys.executable, ROOT / "scripts" / name, *args]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("source", "include", "allowed"),
    [
        ("src/layers/a.cpp", "tensor/x.h", True),
        ("src/tensor/a.cpp", "layers/x.h", False),
        ("src/tensor/a.cpp", "../layers/x.h", False),
        ("src/sched/a.cpp", "tensor/x.h", False),
        ("src/cli/a.cpp", "base/x.h", True),
        ("src/cli/a.cpp", "layers/x.h", False),
        ("src/cli/a.cpp", "server/x.h", True),
        ("src/server/a.cpp", "layers/x.h", False),
        ("src/cpu/a.cpp", "cpu/kernels/x.h", True),
        ("src/cpu/kernels/a.cpp", "cpu/x.h", False),
        ("python/binding/a.cpp", "base/x.h", True),
        ("python/binding/a.cpp", "layers/x.h", False),
        ("src/engine/setup/platforms.cpp", "cpu/x.h", True),
        ("src/engine/a.cpp", "cpu/x.h", False),
        ("plugins/gloo/a.cpp", "base/x.h", False),
        ("include/lockstep/a.h", "base/x.h", False),
    ],
)
def test_layers(tmp_path, source, include, allowed):
    folders = "base tensor cpu cpu/kernels layers server".split()
    files = {f"src/{folder}/x.h": "" for folder in folders}
    for name, text in (files | {source: f'#include "{include}"\n'}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    result = script("check_layers.py", tmp_path)
    assert (result.returncode == 0) == allowed
    assert (f"{source}:1: may not include" in result.stdout) != allowed


def test_tidy_sees_every_file_of_a_unit_and_every_change(tmp_path):
    shutil.copy(ROOT / ".clang-tidy", tmp_path)
    folder = tmp_path / "src"
    folder.mkdir()
    clean, faulty = "int* {}() {{ return nullptr; }}\n", "int* {}() {{ return 0; }}\n"
    sources = [folder / f"{name}.cpp" for name in "abc"]
    commands = [{"file": str(file), "command": f"c++ -o x.o -c {file}"} for file in sources]
    (tmp_path / "compile_commands.json").write_text(json.dumps(commands))

    def tidy(a, header):
        (folder / "x.h").write_text("inline " + header.format("x"))
        sources[0].write_text('#include "x.h"\n' + a.format("a"))
        sources[1].write_text(clean.format("b"))
        sources[2].write_text(clean.format("c"))
        return script("tidy.py", "--build", tmp_path, "--cache", tmp_path / "cache", *sources)

    assert tidy(clean, clean).returncode == 0
    assert "a.cpp:2:19: error: use nullptr" in tidy(faulty, clean).stdout
    assert "x.h:1:26: error: use nullptr" in tidy(clean, faulty).stdout
    clashing = clean.format("c").replace("{", "{{").replace("}", "}}")
    assert tidy(clashing, clean).returncode == 0
    assert tidy(clashing + faulty, clean).returncode == 1
