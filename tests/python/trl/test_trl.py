"""TRL's stock trainers, in programs of their own. Each check_* function in on_ranks/ is a test."""

import contextlib
import json
import re
import sys
from pathlib import Path

import pytest
from support.environments import environment
from support.llm import run, torchrun_command
from support.paths import ROOT
from support.server import serving
from support.worded_model import save_worded_model

PROGRAMS = Path(__file__).parent / "on_ranks"
SERVERS = {
    "bfloat16": ["--enable-control"],
    "float32": ["--enable-control", "--dtype", "float32"],
    "uncontrolled": [],
}


def checks_in(program):
    return re.findall(r"^def (check_\w+)", (PROGRAMS / program).read_text(), re.MULTILINE)


def outcomes_of(program, folder, processes=1, server_flags=(), path=(), **given):
    """By each check's name, its traceback or "". Its servers start with random weights."""
    env = environment("trl") | {"GLOO_SOCKET_IFNAME": "lo", "HF_HUB_DISABLE_TELEMETRY": "1"}
    env["PYTHONPATH"] = ":".join(map(str, [env["PYTHONPATH"], ROOT / "examples", *path]))
    with contextlib.ExitStack() as stack:
        given |= {"folder": folder, "servers": {}}
        for name, own in SERVERS.items():
            flags = ["--load-format", "dummy", *own, *server_flags]
            server = serving(given["model"], *flags, env={"LOCKSTEP_PYTHON": sys.executable})
            given["servers"][name] = stack.enter_context(server).url
        arguments = [PROGRAMS / program, json.dumps(given, default=str)]
        launcher = [sys.executable] if processes == 1 else torchrun_command(processes)
        result = run(*launcher, *arguments, env=env, timeout=3600)
    print(result.stdout)
    assert "weights will go by HTTP" not in result.stderr  # They are broadcast.
    return json.loads((folder / "outcomes.json").read_text())


def assert_passed(outcomes, checks):
    assert list(outcomes) == checks
    assert not any(outcomes.values()), "\n".join(outcomes.values())


def test_a_trainer_in_one_process(worded, tiny, tmp_path):
    outcomes = outcomes_of("one_process.py", tmp_path, model=worded, experts=tiny("deepseek-v3"))
    assert_passed(outcomes, checks_in("one_process.py"))


def test_a_trainer_in_two_processes(worded, default_model, tmp_path):
    (tmp_path / "deeper").mkdir()
    deeper = save_worded_model(tmp_path / "deeper", default_model, num_hidden_layers=2)
    outcomes = outcomes_of(
        "two_processes.py", tmp_path, 2, ["--tp", 2], model=worded, deeper=deeper
    )
    assert_passed(outcomes, checks_in("two_processes.py"))


@pytest.mark.long
def test_structured_output_tools_and_distillation(worded, default_model, tmp_path):
    checks = [name for name in checks_in("features.py") if name != "check_images"]
    (tmp_path / "teacher").mkdir()
    teacher = save_worded_model(tmp_path / "teacher", default_model, seed=1)
    outcomes = outcomes_of("features.py", tmp_path, model=worded, teacher=teacher, checks=checks)
    assert_passed(outcomes, checks)


@pytest.mark.long
def test_images(vlm, tmp_path):
    checks = ["check_images"]
    assert_passed(outcomes_of("features.py", tmp_path, model=vlm, checks=checks), checks)


@pytest.mark.long
def test_the_asynchronous_trainer_beside_a_broken_vllm(worded, tmp_path):
    (tmp_path / "vllm.py").write_text("raise ImportError('vLLM was imported')")
    flags = ["--logprobs-mode", "processed_logprobs"]
    outcomes = outcomes_of("asynchronous.py", tmp_path, 1, flags, [tmp_path], model=worded)
    assert_passed(outcomes, checks_in("asynchronous.py"))


EVERYTHING = {"chat": True, "temperature": 0.7, "top_k": 50, "lora": True, "learning_rate": 1e-3}
RUNS = {
    "stock": (1, {}),
    "aligned": (1, {"align": True}),
    "everything": (2, EVERYTHING | {"per_device_train_batch_size": 16}),
    "everything_aligned": (2, EVERYTHING | {"per_device_train_batch_size": 16, "align": True}),
}


@pytest.mark.long
@pytest.mark.serial
@pytest.mark.parametrize("mode", ["colocate", "server"])
@pytest.mark.parametrize("name", RUNS)
def test_the_default_model_learns(default_model, tmp_path, mode, name):
    processes, settings = RUNS[name]
    given = {"model": default_model, "mode": mode, "settings": settings}
    assert_passed(
        outcomes_of("learning.py", tmp_path, processes, **given), checks_in("learning.py")
    )
