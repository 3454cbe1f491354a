"""Dead processes, interrupts and damaged models."""

import json
import os
import signal
from pathlib import Path

import pytest
from safetensors.numpy import load_file, save_file
from support.cli import command, lockstep
from support.mock_hub import MockHub
from support.processes import children, is_alive, running, wait_until

PROMISED_SECONDS = 2
SHORT_ROW = '{"prompt": "a", "max_tokens": 1}\n'
LONG_ROW = '{"prompt": "a", "max_tokens": 8000, "n": 64, "ignore_eos": true}\n'


def start_work(process, busy):
    """Returns the workers of a job that reads a pipe, once it is serving."""
    print(SHORT_ROW + LONG_ROW * (4 if busy else 0), end="", file=process.stdin, flush=True)
    assert process.stdout.readline()
    return children(process.pid)


def all_gone(pids):
    return wait_until(lambda: not any(map(is_alive, pids)), PROMISED_SECONDS)


@pytest.mark.serial
@pytest.mark.parametrize("busy", [False, True])
@pytest.mark.parametrize("layout", [["--tp", 3], ["--dp", 2, "--tp", 2]], ids=["tp3", "dp2-tp2"])
def test_a_dead_worker_ends_the_job_and_is_named(model, layout, busy):
    args = ["generate", "-m", model, "-i", "-", "--stats", "stats", *layout]
    with running(command(*args)) as process:
        workers = start_work(process, busy)
        os.kill(workers[-1], signal.SIGKILL)
        assert process.wait(PROMISED_SECONDS) == 3
        assert all_gone(workers)
        error = process.stderr.read().splitlines()[-1]
    assert f"rank {len(workers)} (pid {workers[-1]}" in error
    assert json.loads(Path("stats").read_text())["rows"] == 1


@pytest.mark.serial
@pytest.mark.parametrize("busy", [False, True])
def test_workers_follow_a_killed_parent(model, busy):
    with running(command("generate", "-m", model, "-i", "-", "--dp", 2, "--tp", 2)) as process:
        workers = start_work(process, busy)
        process.kill()
        assert len(workers) == 3 and all_gone(workers)


@pytest.mark.serial
def test_ctrl_c_on_a_terminal_is_no_failure_of_a_worker(model):
    args = ["generate", "-m", model, "-i", "-", "--tp", 2]
    with running(command(*args), start_new_session=True) as process:
        workers = start_work(process, busy=True)
        os.killpg(process.pid, signal.SIGINT)
        assert process.wait(60) == 130
        assert all_gone(workers)
        assert "error" not in process.stderr.read()


def test_ctrl_c_ends_a_download_which_the_next_run_completes(model, tmp_path):
    args = ["generate", "--max-tokens", 4, "--seed", 1, "a"]
    with MockHub({file.name: file.read_bytes() for file in model.iterdir()}) as hub:
        env = hub.environment(tmp_path)
        hub.faults = ["stall"]
        with running(command(*args, "-m", hub.repo, "-o", "out"), env) as process:
            assert hub.stalled.wait(60)
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 130
        assert not Path("out").exists()
        fetched = lockstep(*args, "-m", hub.repo, "--tp", 2, env=env)
    assert fetched.stdout == lockstep(*args, "-m", model).stdout


def edit_config(**changes):
    def edit(folder):
        config = folder / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | changes))

    return edit


def drop_tensor(folder):
    tensors = load_file(folder / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, folder / "model.safetensors")


def escape_folder(folder):
    (folder / "model.safetensors").rename(folder.parent / "outside.safetensors")
    names = load_file(folder.parent / "outside.safetensors")
    index = {"weight_map": dict.fromkeys(names, "../outside.safetensors")}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))


DAMAGE = {
    "truncated": lambda folder: os.truncate(folder / "model.safetensors", 100_000),
    "model.norm.weight": drop_tensor,
    "outside the model's folder": escape_folder,
    "mlp.": edit_config(intermediate_size=48),
    "MambaForCausalLM": edit_config(architectures=["MambaForCausalLM"], model_type="mamba"),
    "config.json: invalid JSON": lambda folder: os.truncate(folder / "config.json", 30),
    "tokenizer.json: invalid JSON": lambda folder: os.truncate(folder / "tokenizer.json", 30),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_model_is_refused_at_the_start(model_copy, cause):
    DAMAGE[cause](model_copy)
    assert cause in lockstep("generate", "-m", model_copy, "--tp", 2, "a", status=2).stderr


def test_a_model_too_large_for_memory_is_refused_at_the_start(model_copy):
    huge = {"hidden_size": 32768, "num_attention_heads": 256, "intermediate_size": 131072}
    edit_config(**huge, num_hidden_layers=500)(model_copy)
    result = lockstep("generate", "-m", model_copy, "--load-format", "dummy", "a", status=2)
    assert "memory" in result.stderr
