"""One engine over processes that a launcher started, on one host and on two."""

import contextlib
import os
import re
import signal
import sys
import time

import pytest
from support.cli import command, lockstep, to_jsonl
from support.hosts import two_hosts
from support.processes import children, is_alive, running, wait_until
from support.ranks import free_port
from support.tiny_models import random_tokens, save_model

ROWS = [{"prompt_token_ids": random_tokens(5 + 9 * i, seed=i), "n": 2} for i in range(8)]


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    """The arguments of a batch job, less its output."""
    folder = tmp_path_factory.mktemp("job")
    save_model("llama", folder)
    (folder / "in.jsonl").write_text(to_jsonl(ROWS))
    sampling = "--seed 1 --top-p 0.9 --logprobs 2 --max-tokens 12 --ignore-eos".split()
    return ["generate", "-m", folder, "-i", folder / "in.jsonl", *sampling]


@pytest.fixture(scope="module")
def expected(job):
    return lockstep(*job).stdout


@contextlib.contextmanager
def on_two_hosts(*args, second_args=(), second_env=None):
    """One process on each, as srun would start them."""
    with two_hosts() as hosts, contextlib.ExitStack() as stack:
        env = {"SLURM_NTASKS": "2", "MASTER_ADDR": hosts[0].address, "MASTER_PORT": "29500"}
        env["SLURM_JOB_ID"] = "4711"
        words = command(*args, "--external-launcher")
        first = running(hosts[0].command(*words), env | {"SLURM_PROCID": "0"})
        env |= {"SLURM_PROCID": "1"} | (second_env or {})
        second = running(hosts[1].command(*words, *second_args), env)
        yield hosts, [stack.enter_context(first), stack.enter_context(second)]


def results(processes):
    return [(*process.communicate(timeout=120), process.returncode) for process in processes]


@pytest.mark.parametrize(("tp", "dp", "pp"), [(2, 1, 1), (2, 2, 1), (4, 1, 1), (2, 1, 2)])
def test_two_hosts_write_the_bytes_of_one_process(job, expected, tp, dp, pp):
    with on_two_hosts(*job, "--tp", tp, "--dp", dp, "--pp", pp) as (_, processes):
        first, second = results(processes)
    assert first[0] == expected, first[1]
    assert (first[2], second[0], second[2]) == (0, "", 0), second[1]


def test_unlike_hosts_agree_on_a_kernel_set(job):
    portable = {"LOCKSTEP_CPU_ISA": "portable"}
    with on_two_hosts(*job, "--tp", 2, second_env=portable) as (_, processes):
        (printed, errors, _), _ = results(processes)
    assert printed == lockstep(*job, env=portable).stdout, errors


@pytest.mark.parametrize(
    ("second_args", "cause"),
    [
        (("--dtype", "float32"), "dtype is bfloat16 on rank 0 and float32 on rank 2"),
        (("-m", "/no/such/model"), "on rank 2: "),
    ],
)
def test_a_host_that_disagrees_or_cannot_start_ends_both(job, second_args, cause):
    with on_two_hosts(*job, "--tp", 4, second_args=second_args) as (_, processes):
        for _, errors, status in results(processes):
            assert cause in errors
            assert status == 2


@pytest.mark.serial
@pytest.mark.parametrize(
    ("dp", "far_ranks"), [pytest.param(1, "1", marks=pytest.mark.long), (2, "[23]")]
)
def test_a_cut_link_is_an_error_by_the_timeout(job, dp, far_ranks):
    timeout = 4
    endless = [*job[:3], "-i", "-", "--tp", 2, "--dp", dp, "--timeout", timeout]
    with on_two_hosts(*endless) as (hosts, processes):
        driver = processes[0]
        driver.stdin.write(to_jsonl(ROWS[:1]))
        driver.stdin.flush()
        assert driver.stdout.readline()
        workers = [pid for process in processes for pid in children(process.pid)]
        hosts[1].cut_link()
        cut = time.monotonic()
        driver.stdin.write(to_jsonl(ROWS))
        driver.stdin.flush()
        assert [process.wait(timeout + 10) for process in processes] == [3, 3]
        assert time.monotonic() - cut < timeout + 3
        assert re.search(rf"rank {far_ranks} \(pid", driver.stderr.read())
    wait_until(lambda: not any(map(is_alive, workers)), seconds=2)


@pytest.mark.serial
@pytest.mark.parametrize("killed", [0, 1])
def test_a_killed_stage_is_named_within_two_seconds(job, killed):
    flags = ["-i", "-", "--pp", 2, "--ignore-eos", "--max-tokens", 900]
    with on_two_hosts(*job[:3], *flags) as (hosts, processes):
        for host in hosts:
            host.limit_link("1gbit")
        driver, survivor = processes[0], processes[1 - killed]
        driver.stdin.write(to_jsonl([ROWS[0] | {"max_tokens": 9}, *ROWS * 40]))
        driver.stdin.flush()
        assert driver.stdout.readline()
        processes[killed].kill()
        start = time.monotonic()
        assert survivor.wait(10) == 3
        assert time.monotonic() - start < 2
        assert f"rank {killed} (pid {processes[killed].pid} " in survivor.stderr.read()


def test_a_pipeline_on_a_saturated_link_gives_the_same_bytes(job):
    """A step's results have 64 x 203 log-probabilities, and take longer than any step."""
    scoring = [*job, "--prompt-logprobs", 203, "--max-num-batched-tokens", 64]
    with on_two_hosts(*scoring, "--pp", 2) as (hosts, processes):
        for host in hosts:
            host.limit_link("20mbit")
        (printed, errors, _), _ = results(processes)
    assert printed == lockstep(*scoring).stdout, errors


def test_gloo_on_one_host_gives_the_same_bytes(job, expected):
    assert lockstep(*job, "--tp", 3, "--backend", "gloo").stdout == expected


def test_mpirun(job, expected):
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", "2"]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["OMPI_MCA_oob_tcp_if_include"] = "lo"
    with running(mpirun + command(*job, "--external-launcher", "--tp", 4), env) as launcher:
        ((printed, errors, status),) = results([launcher])
    assert (printed, status) == (expected, 0), errors


def test_a_job_that_torchrun_restarts_resumes_to_the_same_bytes(job, tmp_path):
    slow = [*job, "--max-tokens", 400, "--max-num-seqs", 1]
    output = tmp_path / "out.jsonl"
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=2"]
    torchrun += ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    ours = command(*slow, "-o", output, "--resume", "--external-launcher", "--tp", 2)
    with running(torchrun + ours) as launcher:
        wait_until(lambda: output.exists() and output.stat().st_size > 0)
        os.kill(children(launcher.pid)[-1], signal.SIGKILL)
        ((_, errors, status),) = results([launcher])
    assert status == 0, errors
    assert "the engine failed" in errors
    assert output.read_text() == lockstep(*slow).stdout
