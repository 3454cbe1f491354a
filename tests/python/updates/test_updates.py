"""An engine serves exactly the old weights, exactly the new ones, or refuses."""

import random
import signal
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch
import transformers
from support.llm import assert_serves, bits, finish, script
from support.paths import LONG
from support.processes import running
from support.ranks import free_port

from lockstep import LLM, CommError, InvalidArgument, ModelError, NotServing, digest
from lockstep.distributed import stateless_init_process_group

LAYOUTS = [(1, 1), (2, 1), (3, 2), *([(1, 3), (5, 1), (2, 2)] if LONG else [])]
NORM = "model.norm.weight"


def with_gaps(tensor):
    return torch.stack([tensor, tensor * torch.nan], -1)[..., 0]


def read_only(tensor):
    array = tensor.numpy().copy()
    array.flags.writeable = False
    return array


FORMS = [
    torch.Tensor.bfloat16,
    torch.Tensor.half,
    torch.Tensor.double,
    torch.nn.Parameter,
    with_gaps,
    read_only,
    lambda tensor: tensor.bfloat16().t().contiguous().t(),
    lambda tensor: torch._neg_view(-tensor),
    lambda tensor: tensor.numpy()[::-1].copy()[::-1],
    lambda tensor: tensor.numpy().astype(ml_dtypes.bfloat16),
    lambda tensor: memoryview(tensor.numpy()),
]


@pytest.mark.parametrize(("tp", "dp"), LAYOUTS)
def test_updating_equals_starting_from_there(a, b, tp, dp):
    draw = random.Random(tp * 10 + dp)
    with LLM(a.folder, tensor_parallel_size=tp, data_parallel_size=dp) as llm:
        for number, bucket in enumerate([1, 2, 7, len(a.tensors)], 1):
            bits(llm)
            cached = llm.stats()["cached_tokens"]
            for _ in range(dp):
                bits(llm)
            assert llm.stats()["cached_tokens"] > cached

            target = b if number % 2 else a
            pairs = [(name, draw.choice(FORMS)(tensor)) for name, tensor in target.tensors.items()]
            draw.shuffle(pairs)
            with llm.weight_update() as update:
                for start in range(0, len(pairs), bucket):
                    update.put_all(pairs[start : start + bucket])
            assert update.version == llm.weight_version == number
            assert_serves(llm, target)
            assert digest(pairs) == target.digest


def test_every_form_of_array_and_of_collection(llm, a, b):
    collections = [dict, list, iter, lambda pairs: dict(pairs).items()]
    for number, form in enumerate(FORMS, 1):
        target = b if number % 2 else a
        pairs = [(name, form(tensor)) for name, tensor in target.tensors.items()]
        assert llm.update_weights(collections[number % 4](pairs)) == number
        assert_serves(llm, target)
    assert llm.generate([1])[0].outputs[0].weight_version == len(FORMS)


def test_a_stream_may_reuse_one_buffer(llm, b):
    buffer = torch.empty(max(tensor.numel() for tensor in b.tensors.values()))
    with llm.weight_update() as update:
        for name, tensor in b.tensors.items():
            update.put(name, buffer[: tensor.numel()].view_as(tensor).copy_(tensor))
    assert_serves(llm, b)


def test_from_a_transformers_model_and_from_disk(llm, a, b, tmp_path):
    model = transformers.AutoModelForCausalLM.from_pretrained(b.folder)
    assert "lm_head.weight" in model.state_dict()
    assert digest(model.state_dict(), torch.bfloat16) == b.digest
    for source in (model.state_dict(), model.named_parameters(prefix="module._orig_mod")):
        llm.update_weights(source)
        assert_serves(llm, b)
        llm.update_weights_from_disk(a.folder)
        with pytest.raises(ModelError):
            llm.update_weights_from_disk(tmp_path)
        assert_serves(llm, a)
    llm.update_weights({NORM: b.tensors[NORM]})
    assert llm.weights_digest() == digest(a.tensors | {NORM: b.tensors[NORM]})


def with_last_value(value):
    def spoil(name, tensor):
        spoilt = tensor.clone()
        spoilt.view(-1)[-1] = value
        return name, spoilt

    return spoil


FAULTS = [
    (with_last_value(torch.nan), "NaN"),
    (with_last_value(-torch.inf), "infinity"),
    (lambda name, tensor: (name + "s", tensor), "has no tensor"),
    (lambda name, tensor: (name, tensor[1:]), "has the shape"),
    (lambda name, tensor: (name, tensor.int()), "int32"),
    (lambda name, tensor: (name, tensor.bool()), "its dtype is torch.bool"),
    (lambda name, tensor: (name, tensor.to("meta")), "on the device meta"),
    (lambda name, tensor: (name, tensor.to_sparse()), "to_dense"),
    (lambda name, tensor: (name, tensor.tolist()), "this list offers no numbers"),
    (lambda name, tensor: (name, tensor.numpy().astype(">f4")), "offers no numbers"),
    (lambda name, tensor: (None, tensor), "name must be a str"),
    (lambda name, tensor: tensor, "expected pairs"),
]


def test_two_threads_that_send_weights_take_turns(llm, a, b):
    first, *others = b.tensors.items()
    senders = [
        lambda: llm.update_weights(a.tensors),
        lambda: llm.update_weights(iter(a.tensors.items())),
        lambda: llm.update_weights_from_disk(a.folder),
    ]
    with ThreadPoolExecutor() as pool:
        for turn, sender in enumerate(senders):
            with llm.weight_update() as update:
                update.put(*first)
                second = pool.submit(sender)
                with pytest.raises(TimeoutError):
                    second.result(0.2)
                update.put_all(others)
            assert (update.version, second.result(60)) == (2 * turn + 1, 2 * turn + 2)
            assert (bits(llm), llm.weights_digest()) == (a.bits, a.digest)


def test_a_fault_at_each_tensor_in_turn_never_mixes_versions(llm, a, b):
    good = list(b.tensors.items())
    for index in range(len(good)):
        spoil, message = FAULTS[index % len(FAULTS)]
        pairs = [*good[:index], spoil(*good[index]), *good[index + 1 :]]
        with pytest.raises(InvalidArgument, match=message):
            llm.update_weights(pairs)
        assert bits(llm) == a.bits

        with pytest.raises(InvalidArgument, match=message):
            llm.update_weights(iter(pairs))
        if index > 0:
            with pytest.raises(NotServing):
                bits(llm)
            llm.update_weights(good[index:])
            with pytest.raises(NotServing):
                bits(llm)
            llm.update_weights(a.tensors)
        assert bits(llm) == a.bits


def test_an_empty_update_is_an_error(llm, a):
    for nothing in ({}, iter([])):
        with pytest.raises(InvalidArgument, match="empty"):
            llm.update_weights(nothing)
    assert llm.weight_version == 0
    assert_serves(llm, a)


def test_an_exception_in_the_block_ends_the_update_even_if_it_is_caught(llm, b):
    with pytest.raises(KeyError), llm.weight_update() as update:
        update.put(NORM, b.tensors[NORM])
        raise KeyError
    with pytest.raises(NotServing):
        bits(llm)

    with pytest.raises(InvalidArgument, match="over"), llm.weight_update() as update:
        update.put_all(b.tensors)
        with pytest.raises(InvalidArgument):
            update.put(NORM, None)
    assert update.version is None and llm.weight_version == 0


def test_generating_inside_an_update_is_an_error_and_no_deadlock(llm, b):
    with llm.weight_update() as update:
        update.put_all(b.tensors)
        with pytest.raises(InvalidArgument, match="wait for itself"):
            bits(llm)
    assert_serves(llm, b)


def test_a_dtensor_is_refused(llm, a):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Shard, distribute_tensor

    torch.distributed.init_process_group("fake", rank=0, world_size=2)
    try:
        sharded = distribute_tensor(a.tensors[NORM], init_device_mesh("cpu", (2,)), [Shard(0)])
        with pytest.raises(InvalidArgument, match=f"{NORM}.* DTensor; give it to VerlEngine"):
            llm.update_weights({NORM: sharded})
    finally:
        torch.distributed.destroy_process_group()


TRAINER = """
    import ctypes, mmap, sys
    import numpy as np
    from safetensors.numpy import load_file
    from lockstep import send_weights
    from lockstep.distributed import stateless_init_process_group

    port, folder, plan = sys.argv[1:]
    tensors = load_file(folder + "/model.safetensors")
    name = "model.layers.1.mlp.up_proj.weight"
    if plan == "crash":
        # The end of this tensor cannot be read, so the process dies while it sends it.
        pages = mmap.mmap(-1, tensors[name].nbytes)
        tensors[name] = np.frombuffer(pages, np.float32).reshape(tensors[name].shape)
        end = ctypes.c_void_p(tensors[name].ctypes.data + 8 * mmap.PAGESIZE)
        assert ctypes.CDLL(None).mprotect(end, mmap.PAGESIZE, 0) == 0
    if plan == "nan":
        tensors[name][3, 3] = np.nan
    if plan == "list":
        tensors[name] = []
    options = {"buffer_size": 4096}
    with stateless_init_process_group("127.0.0.1", int(port), 1, 2, options=options) as group:
        send_weights(group, tensors)
"""


def test_a_trainer_that_dies_or_errs_can_join_again(llm, b):
    port = free_port()

    def receive(plan, status):
        with running(script(TRAINER, port, b.folder, plan)) as trainer:
            options = {"buffer_size": 4096}
            with stateless_init_process_group("127.0.0.1", port, 0, 2, options=options) as group:
                try:
                    return llm.receive_weights(group, src=1)
                finally:
                    logs.append(finish(trainer, status)[1])

    logs = []
    failures = [
        ("crash", -signal.SIGSEGV, CommError, "rank 1"),
        ("nan", 1, InvalidArgument, "up_proj.weight holds NaN"),
        ("list", 1, InvalidArgument, "the sender abandoned the update"),
    ]
    for plan, status, error, message in failures:
        with pytest.raises(error, match=message):
            receive(plan, status)
        with pytest.raises(NotServing):
            bits(llm)
    assert "holds NaN" in logs[1]
    assert receive("well", 0) == 1
    assert_serves(llm, b)


def test_digest_tells_dtypes_and_single_values_apart(a):
    changed = a.tensors | {NORM: np.roll(a.tensors[NORM].numpy(), 1)}
    assert len({a.digest, digest(a.tensors, "float32"), digest(changed)}) == 3
    with LLM(a.folder, dtype="float32", tensor_parallel_size=2) as llm:
        assert llm.weights_digest() == digest(a.tensors, "float32")
