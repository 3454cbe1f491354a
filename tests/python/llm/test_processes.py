"""Signals, forks, exits, launchers and leaks."""

import json
import os
import signal
import sys

import pytest
from support import tiny_models
from support.cli import from_jsonl
from support.llm import bits, finish, press_ctrl_c_when_blocked, ranks, run, script, torchrun
from support.paths import ROOT
from support.processes import children, is_alive, running, wait_until
from support.ranks import free_port
from support.replicas import replica_variables

from lockstep import LLM, EngineError, InvalidArgument

QUIET = {"LOCKSTEP_LOG_LEVEL": "warning"}

ENGINE = """
    import os, sys, threading, time
    from lockstep import LLM, InvalidArgument, SamplingParams

    llm = LLM(sys.argv[1], tensor_parallel_size=2, max_num_seqs=4)
    endless = SamplingParams(n=4000, max_tokens=1000, ignore_eos=True)

    def tokens():
        return llm.generate([1], SamplingParams(seed=1), use_tqdm=False)[0].outputs[0].token_ids

    def keep_busy(params=endless):
        steps = llm.stats()["steps"]
        threading.Thread(target=llm.generate, args=([1], params, False), daemon=True).start()
        while llm.stats()["steps"] == steps:
            time.sleep(0.01)

    before = tokens()
"""


def test_ctrl_c_aborts_generate_and_gives_up_a_control_call(a):
    source = """
    try:
        print("waiting")
        llm.generate([[1], [2]], endless, use_tqdm=False)
    except KeyboardInterrupt:
        llm.sleep()  # It would wait for the requests, had they not been aborted.
        llm.wake_up()
    assert tokens() == before and "torch" not in sys.modules and "numpy" not in sys.modules

    keep_busy()
    try:
        print("waiting")
        llm.sleep(level=2)
    except KeyboardInterrupt:
        print(llm.is_sleeping())
    """
    with running(script(ENGINE + source, a.folder)) as process:
        press_ctrl_c_when_blocked(process)
        press_ctrl_c_when_blocked(process)
        assert finish(process)[0] == "False\n"


def test_ctrl_c_ends_a_start_that_waits_for_another_replica(a):
    source = """
    import sys
    from lockstep import LLM
    try:
        LLM(sys.argv[1], tensor_parallel_size=2)
    except KeyboardInterrupt:
        sys.exit(7)
    """
    with running(script(source, a.folder), replica_variables(0, 2, free_port())) as process:
        (worker,) = wait_until(lambda: children(process.pid))
        process.send_signal(signal.SIGINT)
        finish(process, 7)
    wait_until(lambda: not is_alive(worker))


@pytest.mark.parametrize(
    "ending",
    [
        "pass",
        "keep_busy()",
        "keep_busy(SamplingParams(n=4000, logits_processors=[lambda output, logits: logits]))",
        "llm.sleep(2)",
        "update = llm.weight_update().__enter__()",
        "llm.cycle = llm",
    ],
)
def test_the_interpreter_exits_quietly_with_a_live_engine(a, ending):
    source = f"""
    {ending}
    print("waiting")
    input()
    """
    with running(script(ENGINE + source, a.folder), QUIET) as process:
        assert process.stdout.readline() == "waiting\n"
        (worker,) = children(process.pid)
        assert process.communicate("\n", timeout=60) == ("", "")
        assert process.returncode == 0 and not is_alive(worker)


def test_a_forked_child_is_refused_and_harms_nothing(a):
    source = """
    from lockstep.distributed import stateless_init_process_group
    group = stateless_init_process_group("127.0.0.1", 0, 0, 1)
    for ending in ("sys.exit()", "llm.shutdown(); group.destroy()", "del llm, group", "own()"):
        if os.fork() == 0:
            try:
                tokens()
            except InvalidArgument as error:
                print("forked" in str(error))

            def own():
                global llm
                llm = LLM(sys.argv[1], tensor_parallel_size=2)
                assert tokens() == before

            exec(ending)
            sys.exit()
        assert os.wait()[1] == 0 and tokens() == before
        group.barrier()
    """
    result = run(*script(ENGINE + source, a.folder), env=QUIET | {"PYTHONWARNINGS": "ignore"})
    assert (result.stdout, result.stderr) == ("True\n" * 4, "")


@pytest.mark.filterwarnings("ignore:.*fork")
def test_data_loader_workers_come_and_go(llm, a):
    from torch.utils.data import DataLoader

    for _ in DataLoader(range(2), num_workers=2, multiprocessing_context="fork"):
        assert bits(llm) == a.bits
    assert bits(llm) == a.bits


def test_a_dead_worker_is_named(a):
    others = set(children(os.getpid()))
    with LLM(a.folder, tensor_parallel_size=2) as llm:
        (worker,) = set(children(os.getpid())) - others
        os.kill(worker, signal.SIGKILL)
        for call in (lambda: bits(llm), lambda: llm.update_weights(a.tensors), llm.sleep):
            with pytest.raises(EngineError, match=f"pid {worker}"):
                call()


def test_a_launchers_variables_change_nothing(a, monkeypatch):
    for name, value in {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    with LLM(a.folder, tensor_parallel_size=2) as llm:
        assert bits(llm) == a.bits


def test_bad_replica_variables_are_named(a, monkeypatch):
    for variables, message in [
        ({"VLLM_DP_RANK": "1"}, "VLLM_DP_SIZE is not set"),
        (replica_variables(2, 2, 1), "VLLM_DP_RANK is '2'"),
        (replica_variables(0, 2, ""), "VLLM_DP_MASTER_PORT is not set"),
        (replica_variables(0, 3, 1), "data_parallel_size is 2, but VLLM_DP_SIZE is 3"),
    ]:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        with pytest.raises(InvalidArgument, match=message):
            LLM(a.folder, data_parallel_size=2)


def test_replicas_with_uneven_shares_draw_different_unseeded_rollouts(a):
    source = """
    import os, sys
    from lockstep import LLM, SamplingParams
    llm = LLM(sys.argv[1], seed=1)
    prompts = [[1]] * (1 + 30 * int(os.environ["VLLM_DP_RANK"]))
    for output in llm.generate(prompts, SamplingParams(ignore_eos=True), use_tqdm=False):
        print(output.outputs[0].token_ids)
    """
    command, port = script(source, a.folder), free_port()
    with (
        running(command, replica_variables(0, 2, port)) as first,
        running(command, replica_variables(1, 2, port)) as second,
    ):
        assert len(set((finish(first)[0] + finish(second)[0]).splitlines())) == 32


def test_under_an_external_launcher_every_process_gets_each_outcome(a, b):
    source = """
    import json, sys
    sys.path.append(sys.argv[3])
    from safetensors.numpy import load_file
    from support.llm import bits
    from lockstep import LLM, NotServing

    llm = LLM(sys.argv[1], tensor_parallel_size=4, distributed_executor_backend="external_launcher")
    seen = [bits(llm)]
    llm.sleep(2)
    try:
        bits(llm)
    except NotServing:
        llm.wake_up()
    with llm.weight_update() as update:
        update.put_all(load_file(sys.argv[2] + "/model.safetensors"))
    print(json.dumps([*seen, bits(llm), update.version]))
    """
    with ranks(2, source, a.folder, b.folder, ROOT / "tests") as processes:
        for process in processes:
            output, log = finish(process)
            assert output == json.dumps([a.bits, b.bits, 1]) + "\n"
            assert "error" not in log


def test_launched_processes_that_each_ask_for_one_rank_each_get_an_engine(a):
    source = """
    import os, sys
    from lockstep import LLM, SamplingParams

    rank = int(os.environ["RANK"])
    with LLM(sys.argv[1], distributed_executor_backend="external_launcher") as llm:
        outputs = llm.generate([[5 + rank]] * (1 + rank), SamplingParams(max_tokens=1), False)
    os.write(1, f"{[output.prompt_token_ids for output in outputs]}\\n".encode())
    """
    output = torchrun(2, "--no-python", *script(source, a.folder)).stdout
    assert sorted(output.splitlines()) == ["[[5]]", "[[6], [6]]"]


def test_fifty_engines_leak_nothing(a):
    source = """
    import json, os, sys
    from pathlib import Path
    from safetensors.numpy import load_file
    from lockstep import LLM

    tensors = load_file(sys.argv[1] + "/model.safetensors")

    def live(index):
        llm = LLM(sys.argv[1], tensor_parallel_size=1 + index % 3, threads=2)
        llm.generate([1], use_tqdm=False)
        llm.sleep(2)
        llm.update_weights(tensors)
        if index % 2:  # The others are only dropped.
            llm.shutdown()

    def held():
        try:
            child = os.waitpid(-1, os.WNOHANG)
        except ChildProcessError:
            child = None
        maps = [line.split() for line in Path("/proc/self/maps").read_text().splitlines()]
        spans = [line[0].split("-") for line in maps if line[-1] != "[heap]"]
        return {
            "descriptors": len(os.listdir("/proc/self/fd")),
            "threads": len(os.listdir("/proc/self/task")),
            "child": child,
            "mapped_mib": sum(int(end, 16) - int(start, 16) for start, end in spans) >> 20,
            "shared": [line[-2:] for line in maps if line[1].endswith("s")],
        }

    for engines in (6, 50):
        for index in range(engines):
            live(index)
        print(json.dumps(held()))
    """
    # Or the C library's own caches of arenas and stacks would hide a leaked mapping.
    tunables = "glibc.malloc.arena_max=1:glibc.pthread.stack_cache_size=0"
    # And Python's own allocator maps a MiB whenever it likes.
    env = {"GLIBC_TUNABLES": tunables, "PYTHONMALLOC": "malloc"}
    result = run(*script(source, a.folder), env=env)
    before, after = from_jsonl(result.stdout)
    assert before == after and after["child"] is None


def assert_sleep_returns_memory(model, cycles, *args):
    benchmark = ROOT / "bench/weight_cycle.py"
    result = run(sys.executable, benchmark, "memory", model, "--cycles", cycles, *args, timeout=900)
    for figures in from_jsonl(result.stdout):
        assert figures["share"] >= 0.95
        # The allocator's own pages vary by less than this.
        assert figures[f"cycle_{cycles}_mib"] < figures["cycle_2_mib"] + 1


def test_sleep_returns_memory_to_the_system(tmp_path):
    config = tiny_models.COMMON | tiny_models.shape(512, 128, 8, 8, 64)
    config |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": 24000}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_sleep_returns_memory(tmp_path, 10, "--tp", 2)


@pytest.mark.long
def test_sleep_returns_memory_for_a_hundred_cycles(default_model):
    assert_sleep_returns_memory(default_model, 100)
