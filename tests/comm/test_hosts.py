"""Groups and queues that span two hosts."""

import time

import pytest
from support.hosts import two_hosts
from support.ranks import ask_all, job, joined


@pytest.fixture
def hosts():
    with two_hosts() as pair:
        yield pair


@pytest.mark.parametrize("placement", ["01", "0011", "0110", "0111"])
def test_auto_shares_memory_within_each_host_and_conforms(hosts, placement):
    with job(len(placement), [hosts[int(host)] for host in placement]) as ranks:
        local = [f"ok {placement.count(host)} local" for host in placement]
        assert ask_all(ranks, "join auto 60") == local
        assert ask_all(ranks, "conformance 15") == ["ok"] * len(ranks)
        total = sum(range(len(ranks) + 1))
        assert ask_all(ranks, "all_reduce 3000000 int32 sum") == [f"ok {total}"] * len(ranks)
        for message in range(10):
            assert ranks[0].ask(f"write {message}") == "ok"
            assert ask_all(ranks[1:], "read") == [f"ok {message}"] * (len(ranks) - 1)


def test_a_stateless_group_spans_hosts(hosts):
    with job(3, [hosts[0], hosts[1], hosts[1]]) as ranks:
        assert all(answer.startswith("ok") for answer in ask_all(ranks, "stateless auto 60"))
        assert ask_all(ranks, "conformance 10") == ["ok"] * 3


def test_shm_is_refused_between_hosts(hosts):
    with job(2, hosts) as ranks:
        for answer in ask_all(ranks, "join shm 60"):
            assert "shares no memory with" in answer


@pytest.mark.serial
def test_a_death_on_the_other_host_is_named_within_two_seconds(hosts):
    with joined(2, "auto", hosts=hosts) as ranks:
        ranks[0].tell("barrier")
        ranks[1].process.kill()
        assert f"rank 1 (pid {ranks[1].pid} on" in ranks[0].answer(seconds=2)


@pytest.mark.serial
def test_a_cut_link_is_an_error_by_the_timeout(hosts):
    with joined(4, "auto", timeout=2, hosts=[hosts[0]] * 2 + [hosts[1]] * 2) as ranks:
        for rank in ranks:
            rank.tell("flood 100000 int32 sum")
        time.sleep(0.1)
        hosts[1].cut_link()
        cut = time.monotonic()
        for number, rank in enumerate(ranks):
            answer = rank.answer()
            assert "is stopped or cut off" in answer
            assert any(f": rank {far} (pid" in answer for far in ((2, 3), (0, 1))[number // 2])
        assert time.monotonic() - cut < 4
        for rank in ranks:
            rank.finish()


NO_SECRET = {"LOCKSTEP_JOB_SECRET": ""}


@pytest.mark.serial
def test_without_a_secret_no_rank_of_another_host_gets_in(hosts):
    with job(3, [hosts[0], hosts[0], hosts[1]], env=NO_SECRET) as ranks:
        answers = ask_all(ranks, "join auto 1")
        assert "rank 2 did not connect" in answers[0]  # Rank 1 needs none.
        assert "turned this process away" in answers[2] and "LOCKSTEP_JOB_SECRET" in answers[2]
        assert "turned away a process that lacks the job's secret" in ranks[0].finish()


@pytest.mark.parametrize(
    "variable", ["TORCHELASTIC_RUN_ID", "OMPI_MCA_orte_precondition_transports", "SLURM_JOB_ID"]
)
def test_a_launchers_ranks_get_in_and_those_of_its_other_job_do_not(hosts, variable):
    own, other = (NO_SECRET | {variable: name} for name in ("4711", "4712"))
    with job(2, hosts, 29500, own) as ranks, job(2, hosts, 29500, other) as [_, intruder]:
        ranks[0].tell("join auto 60")
        assert "have no secret in common" in intruder.ask("join auto 60")
        assert ranks[1].ask("join auto 60") == ranks[0].answer() == "ok 1 local"
        assert ask_all(ranks, "all_reduce 1 int32 sum") == ["ok 3"] * 2
