"""scripts/gpu-check, rehearsed without a GPU, and the baseline that it compares with."""

import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from support.paths import BUILD, ROOT
from support.processes import is_alive, wait_until

PLUGIN = BUILD / "lib/lockstep/plugins/cuda.so"
NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}


def gpu_check(*args, status=0, env=None):
    result = subprocess.run(
        [ROOT / "scripts/gpu-check", *map(str, args)],
        capture_output=True,
        text=True,
        env=os.environ | {"PYTHON": sys.executable} | NO_GPU | (env or {}),
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def verdicts(logs):
    """For each row of the table, its stage and its verdict."""
    rows = (logs / "summary.txt").read_text().splitlines()[1:]
    return [(row[:12].strip(), row[48:58].strip()) for row in rows]


def program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def test_with_no_gpu_it_says_so_and_fails():
    assert "no GPU here, so nothing was checked" in gpu_check(status=2).stderr


def test_a_rehearsal(tmp_path):
    stages = ["build", "conformance", "same-bits", "sanitizer"]
    gpu_check("--platform", "cuda-emulator", "--build", BUILD, "--logs", tmp_path, *stages)
    assert set(verdicts(tmp_path)) == {(stage, "holds") for stage in stages}
    assert "OK ]" in (tmp_path / "conformance.log").read_text()
    assert "tiny-tp3] PASSED" in (tmp_path / "same-bits.log").read_text()


def test_a_failure_a_hang_and_a_missing_program_stop_no_later_stage(tmp_path):
    program(tmp_path / "path/nvidia-smi", "echo 'Mock GPU, 1.0'")
    # It refuses the kernels' tests, and hangs in the first engine.
    hang = f"sleep 600 & echo $! > {tmp_path}/pid; wait"
    program(
        tmp_path / "path/compute-sanitizer",
        f'case "$*" in *_test) echo a race; exit 1;; *memcheck*qwen3*) {hang};; esac',
    )
    program(tmp_path / "build/bin/lockstep", "exit 1")
    env = {"PATH": f"{tmp_path / 'path'}:{os.environ['PATH']}", "CUDA_VISIBLE_DEVICES": "0"}
    flags = ["--build", tmp_path / "build", "--logs", tmp_path, "--seconds", 5]
    printed = gpu_check(*flags, "sanitizer", "build", status=1, env=env).stdout
    found = [verdict for _, verdict in verdicts(tmp_path)]
    memcheck, racecheck = ["FAILED", "holds", "TIMED OUT", "holds"], ["FAILED", *["holds"] * 3]
    assert found == ["FAILED", *memcheck, *racecheck]
    assert "1 x Mock GPU" in printed and "a race" in printed
    wait_until(lambda: not is_alive(int((tmp_path / "pid").read_text())))

    gpu_check("--build", tmp_path / "none", "--logs", tmp_path, "build", status=1, env=env)
    assert verdicts(tmp_path) == [("build", "NOT RUN")]


@pytest.fixture
def pack(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return importlib.import_module("gpu_check.pack")


def of_system_libraries(headers):
    """The headers that dpkg gives to a package which a GPU machine need not have."""
    listing = subprocess.run(["dpkg", "--search", *headers], capture_output=True, text=True).stdout
    owners = dict(reversed(line.split(": ")) for line in listing.splitlines())
    assert any(owner.startswith("libc6-dev") for owner in owners.values())
    runtime = re.compile(r"libc6|linux-libc|libcrypt|libstdc\+\+|libgcc|libclang|libpython")
    return {Path(header) for header, owner in owners.items() if not runtime.match(owner)}


@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="it asks dpkg")
def test_a_pack_has_the_headers_and_archives_that_the_binding_needs(pack, tmp_path):
    pack.add_binding_inputs(BUILD, tmp_path / "binding")
    needed = of_system_libraries(pack.included_headers(BUILD))
    packed = {path for path in (tmp_path / "binding/include").rglob("*") if path.is_file()}
    as_installed = {"/usr" / path.relative_to(tmp_path / "binding") for path in packed}
    assert Path("/usr/include/fmt/core.h") in needed <= as_installed
    assert of_system_libraries([*as_installed, "/usr/include/stdio.h"]) == as_installed
    archives = {path.name for path in (tmp_path / "binding").glob("*.a")}
    assert archives >= {f"liblockstep_{name}.a" for name in ("base", "fields", "protocol")}

    # CMake turns a target that only the real build has into a flag such as -llockstep_fields.
    interpreter = f"-DLOCKSTEP_PYTHON={sys.executable}"
    source = ROOT / "scripts/gpu_check/binding"
    subprocess.run(["cmake", "-GNinja", "-S", source, "-B", tmp_path, interpreter], check=True)
    commands = pack.output_of("ninja", "-C", tmp_path, "-t", "commands", "_core")
    assert all(name in commands for name in archives) and "-llockstep" not in commands


@pytest.mark.long
@pytest.mark.skipif(not Path("/etc/debian_version").exists(), reason="it asks dpkg")
def test_the_python_package_builds_from_a_pack_alone(pack, tiny, tmp_path):
    without_cuda = [name for name in pack.BINARIES if "cuda" not in name and "_test" not in name]
    pack.make_pack(BUILD, tmp_path / "pack", without_cuda)
    flags = ["--pack-folder", tmp_path / "pack", "--work", tmp_path, "--seconds", 3600]
    gpu_check("--platform", "cpu", *flags, "build", env={"PYTHONPATH": ""})
    build = tmp_path / "from-pack"
    assert of_system_libraries(pack.included_headers(build)) == set()
    assert not [word for word in pack.link_inputs(build) if re.match(r"/usr/.*\.(a|so)", word)]

    job = "import sys, lockstep; print(lockstep.LLM(sys.argv[1], seed=0).generate([1])[0].outputs)"
    outputs = [
        subprocess.check_output(
            [sys.executable, "-c", job, tiny("llama")],
            env=os.environ | {"PYTHONPATH": f"{folder}/python", "LD_LIBRARY_PATH": f"{folder}/lib"},
        )
        for folder in (build, BUILD)
    ]
    assert outputs[0] == outputs[1]


@pytest.mark.long
@pytest.mark.skipif(not PLUGIN.exists(), reason="a pack holds the plugin, which needs nvcc")
def test_every_stage_from_a_pack_on_the_emulator(tmp_path):
    pack = ["--pack-folder", tmp_path / "pack"]
    gpu_check("--pack", "--build", BUILD, *pack)
    assert sum(file.stat().st_size for file in (tmp_path / "pack").iterdir()) < 45 << 20
    flags = ["--work", tmp_path / "work", "--logs", tmp_path, "--seconds", 3600]
    gpu_check("--platform", "cuda-emulator", *pack, *flags)
    assert len({stage for stage, _ in verdicts(tmp_path)}) == 5
    assert "rollout over the baseline" in (tmp_path / "benchmark.log").read_text()


@pytest.mark.long
def test_the_baseline_matches_transformers_in_tritons_interpreter():
    pytest.importorskip("triton", reason="only torch's builds for CUDA bring Triton")
    command = [sys.executable, ROOT / "bench/gpu_baseline.py", "--check"]
    env = os.environ | NO_GPU | {"TRITON_INTERPRET": "1"}
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stdout.count("last logits off by") == 2
