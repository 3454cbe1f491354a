"""Real torch, torchrun and mpirun, and a plugin that is built against an installed Lockstep."""

import contextlib
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
from support import llm
from support.cli import lockstep, to_jsonl
from support.paths import BUILD, ROOT
from support.processes import running
from support.ranks import PROGRAM, Rank, ask_all, free_port, job
from torch.distributed import DistStoreError, TCPStore

MINUTE = timedelta(seconds=60)


def run(*command, env=None):
    return llm.run(*command, env=env).stdout.splitlines()


def check_both_see_one_store(ours, theirs):
    theirs.set("from_torch", "one")
    assert ours.ask("store get from_torch") == "ok one"
    assert ours.ask("store set from_us two") == ours.ask("store append from_us three") == "ok"
    assert theirs.get("from_us") == b"twothree"
    assert theirs.add("count", 5) == 5
    assert ours.ask("store add count -7") == "ok -2"
    assert theirs.get("count") == b"-2"
    assert ours.ask("store compare_set from_torch wrong x") == "ok one"
    assert ours.ask("store compare_set from_torch one x") == "ok x"
    assert ours.ask("store compare_set missing y z") == "ok y"
    assert ours.ask("store contains missing") == "ok false"
    assert [ours.ask("store remove from_torch") for _ in range(2)] == ["ok true", "ok false"]
    assert not theirs.check(["from_torch"])
    assert "nobody set the key 'late'" in ours.ask("store get late")
    ours.tell("store get late")
    theirs.set("late", "here")
    assert ours.answer() == "ok here"


def test_torch_is_a_client_of_our_store():
    with job(1) as [ours]:
        port = int(ours.ask("store serve").removeprefix("ok "))
        assert ours.ask(f"store connect {port} 1") == "ok"
        theirs = TCPStore("127.0.0.1", port, is_master=False, timeout=MINUTE)
        check_both_see_one_store(ours, theirs)

        count = theirs.num_keys()
        large = os.urandom(8 << 20)
        theirs.multi_set(["a", "b"], [b"", large])
        theirs.append("a", "tail")
        assert theirs.multi_get(["b", "a"]) == [large, b"tail"]
        assert theirs.num_keys() == count + 2
        assert theirs.compare_set("a", "tail", "new") == b"new"
        assert theirs.delete_key("a") and not theirs.delete_key("a")
        with pytest.raises(DistStoreError):
            theirs.wait(["b", "never"], timedelta(seconds=0.1))
        ours.tell("store set soon 1")
        theirs.wait(["b", "soon"])


def test_we_are_a_client_of_torchs_store():
    port = free_port()
    with job(1) as [ours], ThreadPoolExecutor() as pool:
        # This server doesn't return until one client has announced itself.
        starting = pool.submit(TCPStore, "127.0.0.1", port, 2, True, MINUTE)
        while ours.ask(f"store connect {port} 1") != "ok":
            assert not starting.done()
        check_both_see_one_store(ours, starting.result())


def test_a_stateless_group_uses_a_store_that_is_there_and_leaves_nothing_in_it():
    theirs = TCPStore("127.0.0.1", 0, is_master=True, timeout=MINUTE)
    theirs.add("warm", 1)
    with job(3, port=theirs.port) as ranks:
        counts = []
        for _ in range(2):
            ask_all(ranks, "stateless auto 60")
            assert ask_all(ranks, "all_reduce 1 int32 sum") == ["ok 6"] * 3
            counts.append(theirs.num_keys())
        assert counts[0] == counts[1]


def test_torchrun_restarts_a_job_whose_rank_was_killed():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nproc-per-node=3"]
    where = ["--master-addr=127.0.0.1", f"--master-port={free_port()}", "--max-restarts=1"]
    commands = ["stateless auto 60", "barrier", "die_at_first_attempt 1", "all_reduce 9 int32 sum"]
    lines = run(*torchrun, *where, PROGRAM, *commands)
    for attempt in (0, 1):
        assert all(f"ok torchrun {r}/3 {r}/3 attempt-{attempt}" in lines for r in range(3))
    assert lines.count("ok 6") == 3


# Fails once, before it starts Lockstep, on the host whose folder holds the file "fail".
FLAKY = 'if rm "$1/fail" 2>/dev/null; then exit 1; fi; shift; exec "$@"'


def test_agents_that_count_restarts_differently_meet_again(tmp_path):
    (tmp_path / "fail").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--no-python", "--nnodes=2"]
    torchrun += ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{free_port()}"]
    torchrun += ["--local-addr=127.0.0.1", "--max-restarts=1"]

    def agent(folder):
        ours = [PROGRAM, "stateless auto 30", "all_reduce 9 int32 sum"]
        return run(*torchrun, "sh", "-c", FLAKY, "sh", folder, *ours)

    with ThreadPoolExecutor() as pool:
        steady, flaky = pool.map(agent, [tmp_path / "other", tmp_path])
    assert steady[-2].endswith("attempt-0") and flaky[-2].endswith("attempt-1")
    assert steady[-1] == flaky[-1] == "ok 3"


def test_tasks_that_are_confined_to_their_own_gpus_each_take_their_first(tmp_path):
    """As under Slurm, where all have CUDA_VISIBLE_DEVICES=0. Other devices stand in for GPUs."""
    allowed = [{0: "null"}, {1: "zero"}, {0: "null"}, {0: "zero"}]
    env = {"WORLD_SIZE": "4", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        ranks = []
        for rank, devices in enumerate(allowed):
            (folder := tmp_path / str(rank)).mkdir()
            for number in range(2):
                (folder / f"nvidia{number}").symlink_to("/dev/" + devices.get(number, "denied"))
            own = {"RANK": str(rank), "CUDA_VISIBLE_DEVICES": "0", "LOCKSTEP_DEV_DIR": str(folder)}
            ranks.append(Rank(stack.enter_context(running([PROGRAM], env | own))))
        assert ask_all(ranks, "join auto 60") == ["ok 4 local"] * 4
        assert ask_all(ranks, "device") == ["ok 0", "ok 0", "ok 1", "ok 1"]


def test_mpirun_gives_each_job_a_random_secret():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 2]
    show = [*mpirun, "printenv", "OMPI_MCA_orte_precondition_transports"]
    first, second = (set(run(*show, env={"OMPI_MCA_oob_tcp_if_include": "lo"})) for _ in range(2))
    assert len(first) == len(second) == 1 and first != second


def test_mpirun():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-np", 3]
    env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    env["OMPI_MCA_oob_tcp_if_include"] = "lo"
    lines = run(*mpirun, PROGRAM, "stateless auto 60", "all_reduce 9 int32 sum", env=env)
    assert all(f"ok mpirun {rank}/3 {rank}/3 attempt-0" in lines for rank in range(3))
    assert lines.count("ok 6") == 3


def test_a_backend_built_outside_the_tree_conforms(tiny, tmp_path):
    prefix, plugin = tmp_path / "installed", tmp_path / "plugin"
    run("cmake", "--install", BUILD, "--prefix", prefix)
    source = ROOT / "examples/store_backend"
    run("cmake", "-GNinja", "-S", source, "-B", plugin, f"-DCMAKE_PREFIX_PATH={prefix}")
    run("cmake", "--build", plugin)
    env = {"LOCKSTEP_PLUGIN_PATH": str(plugin)}
    info = run(prefix / "bin/lockstep", "info", "--json", env=env)
    assert {"store", "gloo"} <= set(json.loads("".join(info))["backends"])
    with job(3, env=env) as ranks:
        assert ask_all(ranks, "join store 60") == ["ok 3 local"] * 3
        assert ask_all(ranks, "conformance 5") == ["ok"] * 3

    # The example's platform hands the same backend to an engine, through its hook.
    rows = [{"prompt_token_ids": [1, 2, 3], "max_tokens": 4, "logprobs": 1, "seed": 1}]
    (tmp_path / "rows.jsonl").write_text(to_jsonl(rows))
    args = ["generate", "-m", tiny("llama"), "-i", tmp_path / "rows.jsonl", "--tp", 2]
    relayed = run(prefix / "bin/lockstep", *args, "--platform=relay", "--backend=relay", env=env)
    assert relayed == lockstep(*args).stdout.splitlines()
    assert "the known ones" in lockstep(*args, "--backend=relay", env=env, status=2).stderr


def test_bench_comm():
    report = json.loads(lockstep("bench", "comm", "--ranks=3", "--bytes=4,4096", "--json").stdout)
    assert report["ranks"] == 3
    assert [row["bytes"] for row in report["results"]] == [4, 4096]
    assert all(row["all_reduce_us"] > 0 and row["all_gather_us"] > 0 for row in report["results"])
    assert "the known ones are" in lockstep("bench", "comm", "--backend=nccl", status=2).stderr
    assert "multiples of 4" in lockstep("bench", "comm", "--bytes=5", status=2).stderr
