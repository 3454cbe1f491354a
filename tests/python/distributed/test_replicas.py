"""One LLM in each process, where every replica holds experts that the others need."""

import json
import signal
import time

import pytest
from support.llm import continuations
from support.paths import LONG
from support.processes import cpu_seconds, family, is_alive, wait_until
from support.ranks import ask_all
from support.replicas import as_json, processes, start_command, started
from support.tiny_models import random_tokens, save_model

from lockstep import LLM

PAIRS = {"tensor_parallel_size": 2, "expert_tensor_parallel_size": 2}
BALANCED = {"enable_eplb": True, "num_redundant_experts": 3, "eplb_interval": 2}


def update_command(version):
    return f"update({str(version.folder)!r})"


def all_pids(replicas):
    return [pid for replica in replicas for pid in family(replica.pid)]


def assert_end_cleanly(replicas):
    pids = all_pids(replicas)
    for replica in replicas:
        replica.tell("sys.exit()")
    assert [replica.finish() for replica in replicas] == [""] * len(replicas)
    assert not any(map(is_alive, pids))


def test_replicas_with_0_1_and_7_prompts_each_get_their_own(moe_a):
    sizes = [[], [(700, 3)], [(1, 200), (2, 1), (33, 60), (400, 2), (5, 5), (64, 120), (3, 17)]]
    shares = [
        ([random_tokens(length, seed=length) for length, _ in share], [new for _, new in share])
        for share in sizes
    ]
    with LLM(moe_a.folder) as llm:
        expected = [as_json(continuations(llm, *share)) for share in shares]
    assert [len(outputs) for outputs in expected] == [0, 1, 7]

    with started(3, moe_a.folder) as replicas:
        for shift in range(3):
            order = [(rank + shift) % 3 for rank in range(3)]
            for replica, index in zip(replicas, order, strict=True):
                replica.tell(f"continuations(llm, *{shares[index]})")
            assert [replica.answer() for replica in replicas] == [expected[i] for i in order]
        assert_end_cleanly(replicas)


def assert_serves_while_waiting(waiter, other, call, version):
    """Returns both answers to the call, which the other makes only after generating."""
    waiter.tell(call)
    assert waiter.is_waiting(seconds=0.1)
    assert other.ask("bits(llm)") == as_json(version.bits)
    assert waiter.is_waiting()
    return [other.ask(call), waiter.answer()]


@pytest.mark.parametrize("waiting_rank", [0, 1])
def test_a_replica_serves_its_experts_while_it_waits_in_a_call(moe_a, moe_b, waiting_rank):
    with started(2, moe_a.folder, **PAIRS) as replicas:
        pair = replicas[waiting_rank], replicas[1 - waiting_rank]
        digests = assert_serves_while_waiting(*pair, "llm.weights_digest()", moe_a)
        assert digests == [moe_a.digest] * 2
        assert assert_serves_while_waiting(*pair, update_command(moe_b), moe_a) == [1, 1]
        assert assert_serves_while_waiting(*pair, "llm.sleep(1)", moe_b) == [None, None]
        assert ask_all(replicas, "llm.is_sleeping()") == [True, True]
        assert ask_all(replicas, "llm.wake_up()") == [None, None]
        assert ask_all(replicas, "bits(llm)") == [as_json(moe_b.bits)] * 2
        assert_end_cleanly(replicas)


@pytest.mark.parametrize("waiting_rank", [0, 1])
@pytest.mark.parametrize("ending", ["llm.shutdown()", "drop()", "sys.exit()"])
def test_a_replica_serves_its_experts_until_all_have_ended(moe_a, ending, waiting_rank):
    with started(2, moe_a.folder, **PAIRS) as replicas:
        waiter, other = replicas[waiting_rank], replicas[1 - waiting_rank]
        pids = all_pids(replicas)
        waiter.tell(ending)
        assert waiter.is_waiting(seconds=0.1)
        assert other.ask("bits(llm)") == as_json(moe_a.bits)
        assert waiter.is_waiting()
        assert (other.finish(), waiter.finish()) == ("", "")
        assert len(pids) == 4 and not any(map(is_alive, pids))


def test_resetting_the_prefix_cache_is_local(moe_a):
    def newly_cached(replica):
        before = replica.ask("llm.stats()")["cached_tokens"]
        replica.ask(f"continuations(llm, [{list(range(100))}], [1])")
        return replica.ask("llm.stats()")["cached_tokens"] > before

    with started(2, moe_a.folder) as replicas:
        assert list(map(newly_cached, replicas)) == [False, False]
        replicas[1].ask("llm.reset_prefix_cache()")
        assert list(map(newly_cached, replicas)) == [True, False]


@pytest.mark.serial
def test_idle_and_waiting_replicas_use_no_cpu_and_outlive_the_timeout(moe_a):
    def assert_at_rest(replicas):
        pids = all_pids(replicas)
        before = sum(map(cpu_seconds, pids))
        time.sleep(2.5)
        assert sum(map(cpu_seconds, pids)) - before < 0.1

    with started(2, moe_a.folder, timeout=2, **PAIRS | BALANCED) as replicas:
        first, second = replicas
        assert first.ask("bits(llm)") == as_json(moe_a.bits)
        assert_at_rest(replicas)
        first.tell("llm.weights_digest()")
        assert_at_rest(replicas)
        assert second.ask("bits(llm)") == as_json(moe_a.bits)
        assert second.ask("llm.weights_digest()") == first.answer() == moe_a.digest


@pytest.mark.parametrize("other_call", ["llm.sleep(2)", "llm.weights_digest()", "update"])
def test_different_calls_are_an_error_on_every_replica(moe_a, moe_b, other_call):
    with started(2, moe_a.folder) as (first, second):
        first.tell("llm.sleep(1)")
        second.tell(update_command(moe_b) if other_call == "update" else other_call)
        for replica in (first, second):
            assert "different calls" in replica.answer()["error"]


def test_sleep_against_shutdown_is_an_error_and_both_can_end(moe_a):
    with started(2, moe_a.folder) as (first, second):
        first.tell("llm.shutdown()")
        assert "different calls" in second.ask("llm.sleep(1)")["error"]
        second.finish()
        first.finish()


def test_different_tensors_are_refused_and_the_old_version_serves(moe_a, moe_b):
    with started(2, moe_a.folder) as replicas:
        for replica, version in zip(replicas, (moe_a, moe_b), strict=True):
            replica.tell(update_command(version))
        for replica in replicas:
            assert "different values" in replica.answer()["error"]
        assert ask_all(replicas, "bits(llm)") == [as_json(moe_a.bits)] * 2


def test_different_checkpoints_are_refused_at_the_start_and_in_an_update(moe_a, moe_b):
    with processes(2) as replicas:
        for replica, version in zip(replicas, (moe_a, moe_b), strict=True):
            replica.tell(start_command(version.folder))
        for replica in replicas:
            assert "disagree on the checkpoint" in replica.answer()["error"]

    with started(2, moe_a.folder) as replicas:
        for replica, version in zip(replicas, (moe_a, moe_b), strict=True):
            replica.tell(f"llm.update_weights_from_disk({str(version.folder)!r})")
        for replica in replicas:
            assert "disagree on the checkpoint" in replica.answer()["error"]
        assert ask_all(replicas, "bits(llm)") == [as_json(moe_a.bits)] * 2


def test_a_call_that_one_replica_refuses_fails_on_the_other(moe_a, moe_b):
    bad_calls = {
        "llm.update_weights_from_disk('/no/such/folder')": "/no/such/folder",
        "llm.update_weights([1])": "expected pairs",
        "llm.sleep(tags=['graphs'])": "graphs",
    }
    with started(2, moe_a.folder) as (first, second):
        for call, cause in bad_calls.items():
            first.tell(f"llm.update_weights_from_disk({str(moe_b.folder)!r})")
            assert cause in second.ask(call)["error"]
            assert cause in first.answer()["error"]
        assert first.ask("bits(llm)") == as_json(moe_a.bits)


def test_an_idle_replica_reports_the_load_too_and_each_has_its_own_trace(moe_a, tmp_path):
    with started(2, moe_a.folder, trace=str(tmp_path / "trace.json")) as (first, second):
        first.ask("bits(llm)")
        load = first.ask("llm.stats()")["expert_load_per_rank"]
        wait_until(lambda: second.ask("llm.stats()")["expert_load_per_rank"] == load)
        ask_all([first, second], "llm.shutdown()")
    for rank in (0, 1):
        events = json.loads((tmp_path / f"trace.dp{rank}.json").read_text())["traceEvents"]
        assert {event["pid"] for event in events} == {rank}


@pytest.mark.parametrize(
    ("model", "options"),
    [
        ({"num_experts_per_tok": 2}, {}),
        ({"n_routed_experts": 10}, {}),
        ({}, {"tensor_parallel_size": 2}),
        ({}, {"expert_tensor_parallel_size": 2}),
        ({}, {"dtype": "float32"}),
        ({}, {"enable_eplb": True}),
    ],
    ids=str,
)
def test_replicas_that_disagree_are_refused_at_the_start(moe_a, model, options, tmp_path):
    if model:
        save_model("deepseek-v3", tmp_path, **model)
    with processes(2) as (first, second):
        first.tell(start_command(moe_a.folder))
        second.tell(start_command(tmp_path if model else moe_a.folder, **options))
        for replica in (first, second):
            assert "disagree" in replica.answer()["error"]


@pytest.mark.parametrize("victim_rank", [0, 1])
@pytest.mark.parametrize("call", ["generate_without_end()", "llm.sleep(1)"])
def test_a_killed_replica_is_named_and_no_process_stays(moe_a, call, victim_rank):
    with started(2, moe_a.folder, **PAIRS) as replicas:
        victim, survivor = replicas[victim_rank], replicas[1 - victim_rank]
        pids, lost = all_pids(replicas), family(victim.pid)
        survivor.tell(call)
        assert survivor.is_waiting(seconds=0.2)
        victim.process.kill()
        error = survivor.answer()["error"]
        assert any(f"pid {pid}" in error for pid in lost), error
        survivor.finish()
        wait_until(lambda: not any(map(is_alive, pids)), seconds=10)


@pytest.mark.parametrize("call", ["llm.weights_digest()", "update", "llm.shutdown()"])
def test_ctrl_c_in_a_wait_for_replicas_ends_every_rank(moe_a, call):
    with started(2, moe_a.folder, timeout=3600, **PAIRS) as (other, waiter):
        pids = all_pids([other, waiter])
        other.tell("generate_without_end()")
        call = update_command(moe_a) if call == "update" else call
        waiter.tell(f"print('null', flush=True) or {call}")
        assert waiter.answer() is None and waiter.is_waiting(seconds=0.5)
        waiter.process.send_signal(signal.SIGINT)
        assert waiter.answer() == "interrupted"
        error = other.answer()["error"]
        assert f"pid {waiter.pid}" in error and "was interrupted" in error
        other.finish()
        waiter.finish()
        wait_until(lambda: not any(map(is_alive, pids)))


def test_replicas_of_a_dense_model_never_wait_for_each_other(a, b):
    with started(2, a.folder) as (first, second):
        assert first.ask("llm.sleep(2)") is None
        assert second.ask("bits(llm)") == as_json(a.bits)
        assert first.ask(update_command(b)) == 1
        assert first.ask("llm.wake_up()") is None
        assert first.ask("bits(llm)") == as_json(b.bits)
        first.finish()
        assert second.ask("bits(llm)") == as_json(a.bits)
        second.finish()


@pytest.mark.serial
@pytest.mark.parametrize(("size", "options"), [(3, BALANCED), (2, PAIRS)], ids=["eplb", "etp"])
def test_rounds_of_sleep_update_wake_and_generate_at_random_times(moe_a, moe_b, size, options):
    rounds, batch = (500 if LONG else 25), 25
    versions = (moe_b, moe_a)
    folders = [str(version.folder) for version in versions]
    with started(size, moe_a.folder, **options) as replicas:
        for start in range(0, rounds, batch):
            numbers = range(start, start + batch)
            for seed, replica in enumerate(replicas):
                replica.tell(f"soak({numbers}, {folders}, {seed})")
            for replica in replicas:
                outcomes = replica.answer()
                assert isinstance(outcomes, list) and any(outcomes), outcomes
                for number, found in zip(numbers, outcomes, strict=True):
                    assert found in (None, as_json(versions[number % 2].bits)), number
        assert ask_all(replicas, "llm.weight_version") == [rounds] * size
        assert_end_cleanly(replicas)
