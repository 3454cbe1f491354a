"""Four ranks, with tensors whose mesh is wider than an engine's."""

import itertools

import pytest
import torch
import torch.distributed as dist
from support import trainer
from support.trainer import PROMPTS, checkpoint, failing_at, identity, load_model, start
from torch.distributed.tensor import Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import _StridedShard

import lockstep
from lockstep._verl import shards

WORLD = trainer.make_mesh()
GRID = trainer.make_mesh(dp=2, tp=2)
RANK = dist.get_rank()


@pytest.fixture(scope="module")
def from_disk():
    return trainer.identity_from_disk(GRID["tp"])


@pytest.fixture(scope="module")
def state():
    return trainer.with_fsdp(load_model(), WORLD).state_dict()


@pytest.fixture
def engine():
    with start(GRID["tp"], load_format="dummy", random_seed=1) as engine:
        yield engine


@pytest.mark.parametrize("form", [dict, iter])
def test_fsdp_over_all_ranks(engine, state, from_disk, form):
    engine.update_weights_from_tensor(form(state.items()))
    assert trainer.of_all_ranks(identity(engine)) == [from_disk] * 4


def test_one_engine_of_two_stages_takes_the_shards_of_all_ranks(state, from_disk):
    with pytest.raises(lockstep.InvalidArgument, match="is 3, which must divide the mesh's 4"):
        start(WORLD, pp_size=3)
    with start(WORLD, load_format="dummy", pp_size=2) as engine:
        engine.release_memory_occupation()
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(state)
        assert trainer.of_all_ranks(identity(engine)) == [from_disk] * 4


def test_unseeded_rollouts_differ_between_engines_and_calls(engine, state):
    engine.update_weights_from_tensor(state)
    params = {"max_new_tokens": 12, "ignore_eos": True}
    first, second = (
        engine.generate(input_ids=PROMPTS[0], sampling_params=params)["output_ids"]
        for _ in range(2)
    )
    a, b, c, d = trainer.of_all_ranks(first)
    assert a == b != c == d
    assert first != second


@pytest.mark.parametrize("form", [dict, iter])
def test_fsdp_over_tensor_parallelism(engine, form):
    model = load_model()
    plan = {"self_attn.q_proj": ColwiseParallel(), "self_attn.o_proj": RowwiseParallel()}
    plan |= {"mlp.up_proj": ColwiseParallel()}  # Its 173 rows give uneven strided shards.
    for layer in model.model.layers:
        parallelize_module(layer, GRID["tp"], plan)
    state = trainer.with_fsdp(model, GRID["dp"]).state_dict()
    assert isinstance(state["model.layers.0.mlp.up_proj.weight"].placements[0], _StridedShard)
    engine.update_weights_from_tensor(form(state.items()))
    assert engine.weights_digest() == lockstep.digest(checkpoint())


def test_hybrid_sharding_into_engines_across_the_grid():
    state = trainer.with_fsdp(load_model("qwen3"), GRID).state_dict()
    with start(GRID["dp"], "qwen3", load_format="dummy") as engine:
        engine.update_weights_from_tensor(state)
        assert engine.weights_digest() == lockstep.digest(checkpoint("qwen3"))


def test_boxes_are_where_torch_puts_the_values():
    kinds = [Replicate(), Shard(0), Shard(1), _StridedShard(0, split_factor=2)]
    empty_shards = 0
    for rows, placements in itertools.product(range(1, 12), itertools.product(kinds, repeat=2)):
        whole = torch.arange(rows * 3.0).view(rows, 3)
        tensor = distribute_tensor(whole, GRID, placements, src_data_rank=None)
        pieces = list(shards._pieces_of_dtensor("x", tensor))
        assert sum(values.numel() for values, _ in pieces) == tensor.to_local().numel()
        for values, (row, column) in pieces:
            assert torch.equal(values, whole[row:, column:][: len(values), : values.shape[1]])
        empty_shards += not pieces
    assert sum(trainer.of_all_ranks(empty_shards)) > 0


def test_nan_in_one_shard_leaves_both_engines_as_they_were(engine, state, from_disk):
    engine.update_weights_from_tensor(state)
    spoiled = trainer.scaled(state, 2)
    if RANK == 3:
        spoiled["model.norm.weight"].to_local()[-1] = torch.nan
    with pytest.raises(lockstep.InvalidArgument, match="model.norm.weight"):
        engine.update_weights_from_tensor(spoiled)
    assert identity(engine) == from_disk


@pytest.mark.parametrize("index", [0, 5])
def test_an_iterator_that_raises_reaches_the_other_engine(engine, state, from_disk, index):
    with pytest.raises(OSError, match="the disk is gone"):
        engine.update_weights_from_tensor(failing_at(index, state, rank=3))
    engine.update_weights_from_tensor(state)
    assert identity(engine) == from_disk


@pytest.fixture
def single():
    """An engine on each rank, whose timeout would outlast the test."""
    with start(trainer.make_mesh(dp=4, tp=1)["tp"], load_format="dummy", timeout=3600) as engine:
        yield engine


@pytest.mark.parametrize("failing_rank", [0, 3])
def test_an_engine_that_fails_before_it_has_seen_a_tensor(single, state, from_disk, failing_rank):
    """It tries again at once, which must not complete the others' first attempt."""
    for version in (1, 2):  # Before the ranks have ever met, and after.
        with pytest.raises(OSError, match="the disk is gone"):
            single.update_weights_from_tensor(failing_at(0, trainer.scaled(state, 2), failing_rank))
        assert single.update_weights_from_tensor(state) == version
        assert identity(single) == from_disk
        dist.barrier()


@pytest.mark.parametrize("index", [0, 5])
def test_a_plain_tensor_that_one_engine_refuses(single, state, from_disk, index):
    pairs = [pair for pair in state.items() if pair[0] != "model.norm.weight"]
    norm = checkpoint()["model.norm.weight"]
    pairs.insert(index, ("model.norm.weight", norm * torch.nan if RANK == 2 else norm))
    with pytest.raises(lockstep.InvalidArgument, match="model.norm.weight holds NaN"):
        single.update_weights_from_tensor(iter(pairs))
    single.update_weights_from_tensor(state)
    assert identity(single) == from_disk


def test_an_engine_waits_for_one_that_never_updates_only_until_the_timeout(state):
    with start(GRID["tp"], timeout=5) as engine:
        if RANK < 2:
            with pytest.raises(lockstep.CommError, match="did not join"):
                engine.update_weights_from_tensor(state)
        dist.barrier()
    with start(GRID["tp"]) as engine:
        assert engine.update_weights_from_tensor(state) == 1
