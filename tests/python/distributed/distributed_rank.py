"""One of four ranks under torchrun. It compares lockstep.distributed with torch.distributed."""

import array
import os

import ml_dtypes
import numpy as np
import pytest
import torch
import torch.distributed as dist

from lockstep import CommError, InvalidArgument
from lockstep import distributed as ours

DTYPES = "float32 float64 float16 bfloat16 int8 uint8 int32 int64"


def assert_same(found, wanted):
    assert type(found) is type(wanted) and found.dtype == wanted.dtype
    assert found.shape == wanted.shape and (found == wanted).all()


def as_numpy(tensor):
    name = str(tensor.dtype).removeprefix("torch.")
    return tensor.double().numpy().astype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


def check_collectives(group, dtype, kind):
    rank, size = group.rank_in_group, group.world_size
    given = (torch.arange(24).reshape(6, 4) + rank).remainder(3).to(dtype).t()
    everybody = [torch.empty_like(given.contiguous()) for _ in range(size)]
    dist.all_gather(everybody, given.contiguous())
    for op in (dist.ReduceOp.MIN, dist.ReduceOp.MAX, dist.ReduceOp.PRODUCT, dist.ReduceOp.SUM):
        total = given.contiguous()
        dist.all_reduce(total, op)
        assert_same(group.all_reduce(kind(given), op), kind(total))

    x = kind(given)
    assert_same(group.all_gather(x), kind(torch.cat(everybody, -1)))
    assert_same(group.reduce_scatter(x), kind(total.tensor_split(size, -1)[rank]))
    assert_same(group.all_to_all(x), kind(torch.cat([t[rank, None] for t in everybody], -1)))
    sizes = list(range(size))
    uneven = torch.cat([tensor[:length] for length, tensor in enumerate(everybody)])
    assert_same(group.all_gatherv(x[:rank], sizes=sizes), kind(uneven))
    assert_same(group.reduce_scatterv(x, sizes=sizes), kind(total.split(sizes, -1)[rank]))
    if rank == 2:
        assert_same(group.gather(x, dst=2, dim=0), kind(torch.cat(everybody)))
    else:
        assert group.gather(x, dst=2, dim=0) is None
    if rank % 2 == 0:
        group.send(x)
    else:
        assert_same(group.recv(x.shape, x.dtype), kind(everybody[rank - 1]))
    assert group.broadcast(x, src=1) is x
    assert_same(x, kind(everybody[1]))


def check_objects(group):
    rank, size = group.rank_in_group, group.world_size
    for src in (0, size - 1):
        assert group.broadcast_object({"from": rank}, src) == {"from": src}
    assert group.broadcast_object_list([rank, None]) == [0, None]
    assert group.all_gather_object(rank) == list(range(size))
    assert group.gather_object(rank, 1) == (list(range(size)) if rank == 1 else None)
    assert group.all_reduce(array.array("i", [1, 2])) == array.array("i", [size, 2 * size])
    assert group.all_reduce(memoryview(b"\1\2")).tolist() == [size, 2 * size]
    assert group.all_reduce(torch.tensor(1.0, requires_grad=True)).item() == size

    def values(member):
        return {"z": torch.full((2, member), 1.5).bfloat16(), 1: np.arange(3) + member, "n": member}

    def check(found, member):
        assert list(found) == ["z", 1, "n"] and found["n"] == member
        for key in ("z", 1):
            assert_same(found[key], values(member)[key])

    check(group.broadcast_tensor_dict(values(1) if rank == 1 else None, src=1), 1)
    gathered = group.gather_tensor_dict(values(rank))
    for member in range(size if rank == 0 else 0):
        check(gathered[member], member)
    if rank % 2 == 0:
        group.send_tensor_dict(values(rank))
    else:
        check(group.recv_tensor_dict(), rank - 1)


def check_mesh(rank):
    with pytest.raises(InvalidArgument, match="the world has 4 ranks"):
        ours.initialize_model_parallel(3)
    ours.initialize_model_parallel(2, expert_tensor_parallel_size=2)
    ours.ensure_model_parallel_initialized(2)
    row, column = [rank // 2 * 2, rank // 2 * 2 + 1], [rank % 2, rank % 2 + 2]
    axes = {"tp": row, "dp": column, "ep": column, "etp": row, "mc2": [0, 1, 2, 3]}
    for name, members in axes.items():
        group = getattr(ours, f"get_{name}_group")()
        assert group.ranks == group.all_gather(np.array([rank])).tolist() == members
    tp = ours.get_tp_group()
    assert (tp.next_rank, tp.is_first_rank) == (rank ^ 1, rank % 2 == 0)
    check_objects(tp)

    assert tp.suspend() and not tp.suspend()
    with pytest.raises(CommError, match="suspended"):
        tp.device_group.barrier()
    assert tp.cpu_group.all_reduce(np.ones(1)) == ours.get_etp_group().all_reduce(np.ones(1)) == 2
    assert tp.resume() and not tp.resume()
    assert tp.all_reduce(np.ones(1)) == 2
    ours.destroy_model_parallel()
    with pytest.raises(CommError, match="closed"):
        tp.barrier()
    return tp.unique_name


def check_stages(rank):
    ours.initialize_model_parallel(2, 2)
    assert ours.get_pp_group().ranks == [rank % 2, rank % 2 + 2]
    assert ours.get_mc2_group().ranks == ours.get_tp_group().ranks
    ours.destroy_model_parallel()


def main():
    dist.init_process_group("gloo")
    rank, port = dist.get_rank(), int(os.environ["MASTER_PORT"])
    ours.init_distributed_environment()
    for backend in ("shm", "gloo"):
        with ours.stateless_init_process_group("127.0.0.1", port, rank, 4, backend) as group:
            check_objects(group)
            check_collectives(group, torch.float32, torch.clone)
    for name in DTYPES.split():
        for kind in (torch.clone, as_numpy):
            check_collectives(ours.get_world_group(), getattr(torch, name), kind)
    assert [check_mesh(rank), check_mesh(rank)] == ["tp:0", "tp:1"]
    check_stages(rank)

    hosts_only = ours.GroupCoordinator([[0, 3], [1, 2]], rank, "auto", False)
    assert (hosts_only.unique_name, hosts_only.device_group) == ("anonymous:0", None)
    assert hosts_only.cpu_group.all_reduce(np.array([rank])) == 3
    ours.destroy_distributed_environment()
    dist.destroy_process_group()
    os.write(1, b"passed\n")


main()
