"""The replicas on one host hold one copy of the weights between them."""

import ctypes
import mmap
import os
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from support.llm import assert_serves, bits, run, script
from support.processes import family

from lockstep import LLM, InvalidArgument, ModelError, NotServing


def shared_copies():
    """For each file of weights, the addresses at which each process of ours maps it."""
    copies = defaultdict(dict)
    for pid in family(os.getpid()):
        for line in Path(f"/proc/{pid}/maps").read_text().splitlines():
            if "memfd:lockstep-weights" in line:
                addresses, _, _, _, inode, *_ = line.split()
                copies[inode][pid] = [int(address, 16) for address in addresses.split("-")]
    return copies


def pages_in_first_ranks_copy():
    """Those that the file holds, whether or not any process has them mapped."""
    ((start, end),) = (
        copy[os.getpid()] for copy in shared_copies().values() if os.getpid() in copy
    )
    pages = ctypes.create_string_buffer((end - start) // mmap.PAGESIZE)
    assert (
        ctypes.CDLL(None).mincore(ctypes.c_void_p(start), ctypes.c_size_t(end - start), pages) == 0
    )
    return sum(page & 1 for page in pages.raw)


def assert_both_serve(llm, version):
    before = llm.stats()["requests_per_replica"]
    assert_serves(llm, version)
    after = llm.stats()["requests_per_replica"]
    assert all(new > old for old, new in zip(before, after, strict=True))


@pytest.mark.parametrize(("tp", "pp"), [(1, 1), (2, 1), (1, 2)])
def test_replicas_map_one_copy_through_updates_and_sleep(a, b, tp, pp):
    layout = {"tensor_parallel_size": tp, "pipeline_parallel_size": pp}
    with LLM(a.folder, data_parallel_size=2, **layout) as llm:
        assert [len(copy) for copy in shared_copies().values()] == [2] * (tp * pp)
        assert_both_serve(llm, a)
        llm.update_weights(b.tensors)
        llm.sleep(level=1)
        llm.wake_up()
        assert_both_serve(llm, b)

        for version, update in [
            (a, lambda: llm.update_weights_from_disk(a.folder)),
            (b, lambda: llm.update_weights(iter(b.tensors.items()))),
        ]:
            assert pages_in_first_ranks_copy() > 0
            llm.sleep(level=2)
            llm.sleep(level=2)
            assert pages_in_first_ranks_copy() == 0
            update()
            llm.wake_up()
            assert_both_serve(llm, version)
    assert not shared_copies()


def test_a_failed_update_leaves_no_replica_with_a_mixture(a, b, tmp_path):
    from safetensors.torch import save_file

    with LLM(a.folder, data_parallel_size=2) as llm:
        # Each sharer checks only the tensors that it is to write.
        for name, tensor in b.tensors.items():
            save_file(b.tensors | {name: tensor * torch.nan}, tmp_path / "model.safetensors")
            with pytest.raises(ModelError, match=f"{name} holds NaN"):
                llm.update_weights_from_disk(tmp_path)
        assert_both_serve(llm, a)

        *good, (name, tensor) = b.tensors.items()
        with pytest.raises(InvalidArgument, match="NaN"):
            llm.update_weights(iter([*good, (name, tensor * torch.nan)]))
        with pytest.raises(NotServing):
            bits(llm)
        llm.update_weights(b.tensors)
        assert_both_serve(llm, b)


@pytest.mark.parametrize("quantization", [None, "int8", "fp8"])
def test_sharers_fill_and_count_the_weights_once(a, quantization):
    found = []
    for dp in (1, 3):
        with LLM(
            a.folder, data_parallel_size=dp, load_format="dummy", quantization=quantization
        ) as llm:
            planned = sum(rank["weight_bytes"] for rank in llm.plan()["ranks"])
            found.append((llm.weights_digest(), planned))
    assert found[1] == (found[0][0], pytest.approx(found[0][1], abs=2))


def test_replicas_with_experts_keep_their_own(moe_a):
    with LLM(moe_a.folder, data_parallel_size=2) as llm:
        assert not shared_copies()
        assert_serves(llm, moe_a)


UNDER_A_LIMIT = """
    import resource, sys
    from pathlib import Path
    from lockstep import LLM

    resource.setrlimit(resource.RLIMIT_FSIZE, (2**30, 2**30))
    with LLM(sys.argv[1], data_parallel_size=2) as llm:
        print(llm.weights_digest(), "lockstep-weights" in Path("/proc/self/maps").read_text())
"""


def test_replicas_keep_their_own_under_a_limit_on_the_size_of_files(a):
    assert run(*script(UNDER_A_LIMIT, a.folder)).stdout.split() == [a.digest, "False"]
