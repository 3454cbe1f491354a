"""lockstep.distributed."""

import signal
import threading
from pathlib import Path

import numpy as np
import pytest
from support.llm import finish, press_ctrl_c_when_blocked, ranks, script, torchrun
from support.paths import BUILD
from support.processes import running
from support.ranks import free_port
from support.threads import on_two_threads

from lockstep import CommError, InvalidArgument, distributed
from lockstep.distributed import parallel_state, stateless_init_process_group


def test_against_torch_under_torchrun():
    assert torchrun(4, Path(__file__).with_name("distributed_rank.py")).stdout == "passed\n" * 4


def test_uneven_all_to_all():
    calls = [([1, 2, 3], [1, 2], [1, 3]), ([4, 5, 6, 7], [3, 1], [2, 1])]

    def body(group):
        values, scatter, gather = calls[group.rank]
        return group.all_to_all(np.array(values), 0, -1, scatter, gather).tolist()

    assert on_two_threads(body) == [[1, 4, 5, 6], [2, 3, 7]]


def test_a_bad_argument_sends_nothing_and_a_mismatch_fails_all():
    def body(group):
        with pytest.raises(InvalidArgument, match="one of sum, min, max, product"):
            group.all_reduce(np.ones(1), "mean")
        with pytest.raises(InvalidArgument, match="its dtype is complex128"):
            group.all_reduce(np.ones(1, complex))
        with pytest.raises(InvalidArgument, match="read-only"):
            group.recv(b"immutable")
        assert group.all_reduce(np.ones(1)) == 2
        with pytest.raises(CommError, match=r"rank 0: .*\[1\].*\n.*rank 1: .*\[2\]"):
            group.all_reduce(np.ones(1 + group.rank))

    on_two_threads(body)


def test_platforms_and_backends_come_from_plugins(monkeypatch):
    folders = [BUILD / "tests/platforms", BUILD / "tests/comm/plugins/example"]
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", ":".join(map(str, folders)))
    options = {"platform": "strict", "backend": "store"}
    both_done = threading.Barrier(2)

    def body(group):
        total = group.all_reduce(np.ones(1))
        both_done.wait(60)  # This backend needs the store, which ends with the first rank.
        return total

    assert on_two_threads(body, **options) == [2, 2]
    for wrong in ({"platform": "abacus"}, {"backend": "abacus"}, {"options": {"abacus": 1}}):
        with pytest.raises(InvalidArgument, match="abacus"):
            stateless_init_process_group("127.0.0.1", 0, 0, 1, **wrong)


def test_the_environment_can_be_destroyed_at_any_time():
    for _ in range(2):
        parallel_state.destroy_model_parallel()
        parallel_state.destroy_distributed_environment()
        with pytest.raises(InvalidArgument, match="init_distributed_environment"):
            distributed.initialize_model_parallel()
        distributed.init_distributed_environment(1, 0, f"tcp://127.0.0.1:{free_port()}")
        with pytest.raises(InvalidArgument, match="initialize_model_parallel"):
            distributed.get_tp_group()
        distributed.initialize_model_parallel()
        group, x = distributed.get_tp_group(), np.ones(2)
        assert group.all_reduce(x) is x and group.all_to_all(x) is x
        distributed.destroy_distributed_environment()
        with pytest.raises(CommError, match="closed"):
            group.barrier()


WAITER = """
    import sys
    from lockstep import CommError, distributed
    distributed.init_distributed_environment(backend=sys.argv[1])
    group = distributed.get_world_group()
    try:
        if group.rank == 2:
            input()
        print("waiting")
        group.barrier()
    except (KeyboardInterrupt, CommError) as error:
        print(repr(error))
"""


@pytest.mark.parametrize("backend", ["shm", "gloo"])
def test_ctrl_c_ends_a_collective_and_tells_the_peers(backend):
    with ranks(3, WAITER, backend) as (first, second, _):
        assert second.stdout.readline() == "waiting\n"
        press_ctrl_c_when_blocked(first)
        assert finish(first)[0] == "KeyboardInterrupt()\n"
        seen = finish(second)[0]
        assert f"rank 0 (pid {first.pid}" in seen and "was interrupted" in seen


def test_a_killed_peer_is_named():
    with ranks(3, WAITER, "auto") as (first, second, third):
        assert first.stdout.readline() == second.stdout.readline() == "waiting\n"
        third.kill()
        for survivor in (first, second):
            assert f"rank 2 (pid {third.pid}" in finish(survivor)[0]


@pytest.mark.parametrize("rank", [0, 1])
def test_ctrl_c_ends_a_wait_for_peers_that_never_come(rank):
    source = f"""
    from lockstep.distributed import stateless_init_process_group
    print("waiting")
    stateless_init_process_group("127.0.0.1", {free_port()}, {rank}, 2)
    """
    with running(script(source)) as process:
        press_ctrl_c_when_blocked(process)
        assert finish(process, -signal.SIGINT)[1].endswith("KeyboardInterrupt\n")
