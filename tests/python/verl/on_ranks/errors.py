"""What goes wrong on one rank is raised on all, and the engine goes on where it can."""

import gc
import os
import time

import pytest
import torch
import torch.distributed as dist
from support import trainer
from support.processes import wait_until
from support.trainer import PROMPTS, checkpoint, failing_at, identity, scaled, start
from torch.distributed.tensor import DTensor, Partial, Shard

import lockstep
from lockstep import InvalidArgument

MESH = trainer.make_mesh()
LAST = MESH.size() - 1
IS_LAST = dist.get_rank() == LAST
NORM = "model.norm.weight"
ONES = torch.ones(135)


@pytest.fixture(scope="module")
def shared_engine():
    with start(MESH) as engine:
        yield engine, identity(engine)


@pytest.fixture
def engine(shared_engine):
    """It must serve the checkpoint after each test."""
    engine, before = shared_engine
    yield engine
    assert identity(engine) == before


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"prompt": "and ids"}, "either prompt or input_ids"),
        ({"input_ids": [[1], "two"]}, 'input_ids cannot hold "two"'),
        ({"input_ids": [[1], [999]]}, "999"),
        ({"input_ids": [2**40]}, "input_ids: 1099511627776 is out of range"),
        ({"sampling_params": {"temprature": 1}}, "temprature.*temperature"),
        ({"sampling_params": {"top_p": 2}}, "top_p"),
        ({"sampling_params": {"n": "3"}}, 'n: expected an integer, not "3"'),
        ({"sampling_params": {"max_new_tokens": 1, "max_tokens": 2}}, "mean the same, but differ"),
        ({"sampling_params": [{}] * 3}, "3 items for 2 prompts"),
        ({"return_logprob": True, "logprob_start_len": 4}, "prompt of at most 4 tokens"),
        ({"top_logprobs_num": 2}, "needs return_logprob"),
        ({"lora_path": "missing"}, "missing"),
        ({"image_data": ["a.png", None]}, "is a text model"),
        ({"custom_logit_processor": '{"callable": "8004"}'}, "never unpickled"),
        ({"custom_logit_processor": "Other"}, "one of DisallowedTokensLogitsProcessor"),
        ({"custom_logit_processor": "DisallowedTokensLogitsProcessor"}, "token_ids"),
    ],
)
def test_a_bad_request(engine, arguments, cause):
    with pytest.raises(InvalidArgument, match=cause):
        engine.generate(**{"input_ids": PROMPTS} | arguments)


@pytest.mark.parametrize(
    ("processor", "cause"),
    [
        (lambda logits, params: 1 / 0, "ZeroDivisionError"),
        (lambda logits, params: None, "returned None"),
        (lambda logits, params: logits[:, :5], r"returned \[\d, 5\]"),
    ],
)
def test_a_callback_that_fails(engine, processor, cause):
    with pytest.raises(lockstep.Error, match=cause):
        engine.generate(input_ids=PROMPTS, custom_logit_processor=processor)


@pytest.mark.parametrize(
    ("spoiled", "cause"),
    [
        ({NORM: ONES * torch.inf}, NORM),
        ({NORM: ONES[1:]}, NORM),
        ({NORM: "text"}, NORM),
        ({"model.nothing": ONES}, "model.nothing"),
        ({NORM: DTensor.from_local(ONES, MESH, [Partial()])}, "Partial"),
        (
            {NORM: DTensor.from_local(ONES, MESH, [Shard(0)], shape=(135,), stride=(1,))},
            "placements",
        ),
    ],
)
def test_a_bad_tensor_on_one_rank_changes_nothing(engine, spoiled, cause):
    with pytest.raises(InvalidArgument, match=cause):
        engine.update_weights_from_tensor(scaled(checkpoint(), 2) | (spoiled if IS_LAST else {}))


def test_other_bad_updates_change_nothing(engine):
    tensors = scaled(checkpoint(), 2)
    for nothing in ({}, iter([])):
        with pytest.raises(InvalidArgument):
            engine.update_weights_from_tensor(nothing)
    with pytest.raises(InvalidArgument, match="load_format"):
        engine.update_weights_from_tensor(tensors, "flattened_bucket" if IS_LAST else None)
    with pytest.raises(InvalidArgument, match="pairs"):
        engine.update_weights_from_tensor(list(tensors.values()) if IS_LAST else tensors)
    with pytest.raises(OSError, match="the disk is gone"):
        engine.update_weights_from_tensor(failing_at(0, tensors, LAST))


def test_a_stream_that_breaks_off_is_never_served(engine):
    tensors = scaled(checkpoint(), 2)
    shorter = list(tensors.items())[: 5 if IS_LAST else None]
    for stream, cause in (
        (failing_at(5, tensors, LAST), "disk is gone"),
        (iter(shorter), "end of"),
    ):
        with pytest.raises((OSError, InvalidArgument), match=cause):
            engine.update_weights_from_tensor(stream)
        with pytest.raises(lockstep.NotServing):
            trainer.bits(engine)
        engine.update_weights_from_tensor(checkpoint())


CALLS = {
    "generate": trainer.bits,
    "update_weights_from_tensor": lambda engine: engine.update_weights_from_tensor({NORM: ONES}),
    "release_memory_occupation": lambda engine: engine.release_memory_occupation(),
    "resume_memory_occupation": lambda engine: engine.resume_memory_occupation(),
    "weights_digest": lambda engine: engine.weights_digest(),
}


@pytest.mark.parametrize("last", CALLS)
def test_ranks_that_make_different_calls(engine, last):
    for others in sorted(CALLS.keys() - {last}):
        with pytest.raises(InvalidArgument, match=f"0 is in {others}.* rank {LAST} in {last}"):
            CALLS[last if IS_LAST else others](engine)


def test_bad_tags_on_one_rank(engine):
    for tags, cause in ((["cuda_graph"], "cuda_graph"), (["weights"], "different tags")):
        with pytest.raises(InvalidArgument, match=cause):
            engine.release_memory_occupation(tags if IS_LAST else None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"lora_paths": [3]}, "path cannot be 3"),
        ({"attention_backend": "triton"}, "attention_backend"),
        ({"tp_size": 7}, "the mesh makes"),
        ({"nnodes": 0}, "nnodes"),
        ({"mem_fraction_static": 1e-9}, "available memory"),
        ({"context_length": 64}, "max_model_len"),
    ],
)
def test_a_bad_option_on_one_rank(options, cause):
    with pytest.raises(lockstep.Error, match=cause):
        start(MESH, **options if IS_LAST else {})


def test_a_model_that_one_rank_cannot_find():
    with pytest.raises(lockstep.Error, match="missing"):
        start(MESH, "missing" if IS_LAST else "llama")


def test_sglang_options():
    options = {"mem_fraction_static": 0.5, "enable_memory_saver": True, "base_gpu_id": 0}
    options |= {"random_seed": 3, "context_length": 48, "lora_paths": None}
    outputs = []
    for _ in range(2):
        with start(MESH, **options) as engine:
            params = {"ignore_eos": True}
            outputs.append(engine.generate(None, params, PROMPTS[1])["output_ids"])
    assert len(outputs[0]) == 48 - len(PROMPTS[1]) and outputs[0] == outputs[1]


def test_generating_has_no_deadline_but_a_rank_that_never_calls_has():
    def slow(logits, params):
        time.sleep(0.5)
        return logits

    dist.barrier()
    with start(MESH, timeout=3) as engine:
        params = {"max_new_tokens": 8, "ignore_eos": True}
        engine.generate(None, params, PROMPTS[0], custom_logit_processor=slow)
        if not IS_LAST:
            with pytest.raises(lockstep.CommError, match=f"rank {LAST}"):
                trainer.bits(engine)
        dist.barrier()


def test_a_rank_that_has_shut_down():
    with start(MESH) as engine:
        if IS_LAST:
            engine.shutdown()
        with pytest.raises((lockstep.EngineError, lockstep.CommError)):
            trainer.bits(engine)


def test_engines_leave_no_threads_or_descriptors():
    def held():
        return [len(os.listdir(f"/proc/self/{kind}")) for kind in ("fd", "task")]

    gc.collect()  # The tracebacks of earlier tests refer to their engines.
    before = held()
    for _ in range(8):
        with start(MESH) as engine:
            trainer.bits(engine)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)), 10)
