"""What a device adds, on torch:mock or LOCKSTEP_TEST_PLATFORM; and the plugin's groups."""

import json
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from support import cli
from support.llm import finish, ranks, run
from support.paths import BIN
from support.platforms import assert_close, rollouts, rollouts_of, start
from support.processes import children, running, wait_until
from support.ranks import free_port
from support.threads import on_two_threads

from lockstep import CommError, InvalidArgument
from lockstep.distributed import stateless_init_process_group

DEVICE = os.getenv("LOCKSTEP_TEST_PLATFORM", "torch:mock")


@pytest.mark.parametrize("platform", ["torch:cpu", DEVICE])
def test_the_conformance_suite(platform):
    env = {"LOCKSTEP_TEST_PLATFORM": platform, "OMP_NUM_THREADS": "1"}
    run(BIN / "platform_test", "--gtest_brief=1", env=env, timeout=900)


def test_updates_sleep_and_groups_with_tensors_on_a_device(tiny, tmp_path):
    program = Path(__file__).with_name("device_tensors.py")
    env = {"LOCKSTEP_MOCK_TRANSFERS": str(tmp_path / "log"), "PYTHONPATH": ":".join(sys.path)}
    run(sys.executable, program, DEVICE, tiny("qwen2"), env=env, timeout=600)


def test_a_step_reads_back_the_same_for_one_row_as_for_many(tiny, tmp_path):
    def reads_per_step(prompts):
        log = tmp_path / f"{prompts}.log"
        rows = [{"prompt_token_ids": [3 + i] * (1 + i), "logprobs": 2} for i in range(prompts)]
        flags = ["-m", tiny("deepseek-v3"), "--platform", "torch:mock", "--max-model-len", 64]
        flags += ["--max-num-seqs", 16, "--max-tokens", 4, "--ignore-eos", "--top-p", 0.9]
        stats = tmp_path / "stats.json"
        cli.generate(rows, *flags, "--stats", stats, env={"LOCKSTEP_MOCK_TRANSFERS": str(log)})
        return len(log.read_text().split()) / json.loads(stats.read_text())["steps"]

    # The samples and their lists, the counts of two layers of experts, and the statistics.
    assert 1 <= reads_per_step(1) <= 6
    assert 1 <= reads_per_step(12) <= 6


def test_a_stateless_group_gets_the_platforms_backend():
    def body(group):
        return group.backend, group.all_reduce(torch.tensor([group.rank + 1.0])).item()

    assert on_two_threads(body, platform="torch:cpu") == [("torch-gloo", 3)] * 2
    assert on_two_threads(body, platform="torch:cpu", backend="shm") == [("shm", 3)] * 2
    with pytest.raises(InvalidArgument, match="torch-gloo has no option abacus"):
        stateless_init_process_group("", 0, 0, 1, platform="torch:cpu", options={"abacus": 1})


def gloo_backends():
    """Each of c10d's has one thread of this name."""
    names = [path.read_text() for path in Path("/proc/self/task").glob("*/comm")]
    return names.count("pt_gloo_runloop\n")


def test_equal_device_groups_share_a_backend_and_sleep_releases_it(tiny):
    with start(tiny("deepseek-v3"), "torch:cpu", tp=2, etp=2) as llm:
        assert gloo_backends() == 2  # One for tp and etp, and one for mc2.
        llm.sleep(level=1)
        assert gloo_backends() == 0
        llm.wake_up()
        assert_close(rollouts(llm), rollouts_of(tiny("deepseek-v3")))
        assert gloo_backends() == 2


def test_a_host_backend_serves_torch_on_the_cpu_and_the_engine_says_that_bits_vary(tiny):
    flags = ["-m", tiny("qwen2"), "--dtype", "float32", "--temperature", 0, "--max-tokens", 6]
    row = cli.to_jsonl([{"prompt_token_ids": [5, 9, 33]}])
    built_in = cli.lockstep("generate", *flags, "-i", "-", input=row)
    flags += ["--platform", "torch:cpu", "--tp", 2, "--backend", "shm"]
    found = cli.lockstep("generate", *flags, "-i", "-", input=row)
    assert found.stdout == built_in.stdout
    assert "the platform torch:cpu does not keep the same bits" in found.stderr
    assert "same bits" not in built_in.stderr


def test_a_member_that_never_calls_ends_the_wait_at_the_timeout():
    with ThreadPoolExecutor(1) as pool:
        port, options = free_port(), {"platform": "torch:cpu", "timeout": 3}
        idle = pool.submit(stateless_init_process_group, "127.0.0.1", port, 1, 2, **options)
        group = stateless_init_process_group("127.0.0.1", port, 0, 2, **options)
        with group, pytest.raises(CommError, match=r"all_reduce #1.*Timed out"):
            group.all_reduce(torch.ones(1))
        idle.result().destroy()


@pytest.mark.parametrize(
    ("fault", "timeout", "cause"),
    [
        (signal.SIGKILL, 300, "died of SIGKILL"),
        (signal.SIGSTOP, 8, "is stopped or cut off"),
        pytest.param(signal.SIGCONT, 8, "have not connected within 8 s", marks=pytest.mark.long),
    ],
)
def test_no_rank_stays_in_a_vendors_set_up(tiny, tmp_path, fault, timeout, cause):
    (log := tmp_path / "stuck").touch()
    flags = ["-m", tiny("qwen2"), "--platform", "torch:mock", "--tp", 2, "--timeout", timeout]
    words = cli.command("generate", *flags, "-i", "-")
    with running(words, {"LOCKSTEP_MOCK_STUCK": str(log)}) as driver:
        wait_until(lambda: len(log.read_text().split()) == 2)
        [worker] = children(driver.pid)
        os.kill(worker, fault)
        errors = driver.communicate("", timeout=60)[1]
    assert driver.returncode == 3 and cause in errors, errors
    assert fault == signal.SIGCONT or f"rank 1 (pid {worker}" in errors


DEVICE_OF_RANK = """
import os, sys
os.environ["SOME_VISIBLE_DEVICES"] = sys.argv[1 + int(os.environ["RANK"])]
from lockstep import _core
world = _core.World(_core.read_launch_environment().world)
_core.Group(world, range(world.size), "all", _core.GroupOptions()).barrier()
print(world.device_index())
"""


def test_devices_are_counted_among_the_ranks_that_see_the_same():
    with ranks(5, DEVICE_OF_RANK, "0,1", "0,1", "2,3", "4", "2,3") as processes:
        assert [int(finish(process)[0]) for process in processes] == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--first-device 3 --tp 2", "on rank 1: this rank needs device 4 of the platform"),
        ("--backend shm --tp 2", "this backend moves host memory only"),
    ],
)
def test_what_a_device_cannot_do_is_refused(flags, cause, tiny):
    options = ["-m", tiny("qwen2"), "--platform", "torch:mock", *flags.split()]
    assert cause in cli.lockstep("generate", *options, "-i", "-", input="", status=2).stderr
