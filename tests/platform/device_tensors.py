"""device_tensors.py PLATFORM MODEL: an engine and groups that take tensors on a device.

A program of its own, since torch allows one kind of accelerator in a process. It runs on the mock
accelerator, and on a real one.
"""

import os
import sys
import types
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from support.platforms import assert_close, rollouts, start
from support.ranks import free_port

import lockstep
from lockstep.distributed import stateless_init_process_group

PLATFORM, MODEL = sys.argv[1], Path(sys.argv[2])
KIND = PLATFORM.removeprefix("torch:")


def join(port, rank, size, **options):
    return stateless_init_process_group("127.0.0.1", port, rank, size, platform=PLATFORM, **options)


def bytes_copied_to_host(action):
    """Only the mock accelerator tells."""
    log = Path(os.environ["LOCKSTEP_MOCK_TRANSFERS"])
    log.write_text("")
    action()
    return sum(map(int, log.read_text().split()))


def check_the_device_catches_a_misplaced_tensor():
    """The ops' tests on the mock accelerator rest on this."""
    with pytest.raises(RuntimeError, match="cpu"):
        torch.ones(2).to(KIND) + torch.ones(2)


def check_refusals(llm, tensors):
    name = next(name for name in tensors if "mlp" in name)
    with pytest.raises(lockstep.InvalidArgument, match="holds NaN or infinity"):
        llm.update_weights(tensors | {name: tensors[name] / 0})
    with pytest.raises(lockstep.InvalidArgument, match="in the update they differ"):
        llm.update_weights(tensors | {"lm_head.weight": -tensors["model.embed_tokens.weight"]})
    if KIND != "cuda":  # The platform cuda reads those.
        with pytest.raises(lockstep.InvalidArgument, match="a digest reads host memory"):
            lockstep.digest(tensors)


def check_updates(on_host, wanted, tp):
    tensors = {name: value.to(KIND) for name, value in on_host.items()}
    with start(MODEL, PLATFORM, tp=tp) as llm:
        check_refusals(llm, tensors)
        llm.sleep(level=2)
        # A tied twin on the host is compared with one on the device.
        twin = {"lm_head.weight": on_host["model.embed_tokens.weight"]}
        llm.update_weights(tensors | twin)
        llm.sleep(level=1)
        assert llm.weights_digest() == lockstep.digest(on_host, "float32")
        llm.wake_up()
        assert_close(rollouts(llm), wanted, f"{PLATFORM} at TP {tp}, updated from the device")
        if KIND == "mock" and tp == 1:
            size = sum(value.nbytes for value in tensors.values())
            assert bytes_copied_to_host(lambda: llm.update_weights(tensors)) <= 16 * len(tensors)
            assert bytes_copied_to_host(lambda: llm.sleep(level=1)) >= size
    with start(MODEL) as llm, pytest.raises(lockstep.InvalidArgument, match="runs on the host"):
        llm.update_weights(tensors)


def check_sleep_gives_memory_back(level):
    tokens = 1 << 15
    with start(MODEL, PLATFORM, kv_cache_tokens=tokens) as llm:
        (rank,) = llm.plan()["ranks"]
        kv_bytes = tokens * rank["kv_bytes_per_token"]
        rollouts(llm, [[7]])
        allocated = torch.accelerator.memory_allocated()
        reserved = torch.accelerator.memory_reserved()
        llm.sleep(level)
        assert allocated - torch.accelerator.memory_allocated() >= rank["weight_bytes"] + kv_bytes
        # Weights this small may share a segment of the allocator with other tensors.
        assert reserved - torch.accelerator.memory_reserved() >= kv_bytes


def check_sender(on_host, devices):
    """With one device, the two members can only meet through torch's Gloo."""
    port = free_port()
    options = {"backend": "auto" if devices > 1 else "torch-gloo"}

    def send():
        with join(port, 0, 2, device=devices - 1, **options) as group:
            place = torch.device(KIND, devices - 1)
            lockstep.send_weights(group, {name: value.to(place) for name, value in on_host.items()})

    with start(MODEL, PLATFORM) as llm, ThreadPoolExecutor(1) as pool:
        sent = pool.submit(send)
        with join(port, 1, 2, device=0, **options) as group:
            llm.receive_weights(group)
        sent.result()
        assert llm.weights_digest() == lockstep.digest(on_host, "float32")


def check_group(devices):
    port = free_port()

    def member(rank):
        backend = "auto" if devices > 1 else "torch-gloo"
        with join(port, rank, 2, device=rank % devices, backend=backend) as group:
            x = torch.tensor([[1.0, 2.0], [3.0, 4.0]]).mul(rank + 1).to(f"{KIND}:{rank % devices}")
            total = group.all_reduce(x.t())
            assert total.device == x.device
            return total.cpu().tolist(), group.broadcast(x, src=1).cpu().tolist()

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(member, range(2))) == [([[3, 9], [6, 12]], [[2, 4], [6, 8]])] * 2


def main():
    join(0, 0, 1).destroy()  # This loads the platform, and with it the mock accelerator.
    if KIND == "mock":
        torch._register_device_module(KIND, types.SimpleNamespace(is_available=lambda: True))
    devices = 2 if KIND == "mock" else min(torch.accelerator.device_count(), 2)
    check_the_device_catches_a_misplaced_tensor()

    on_host = {name: -value for name, value in load_file(MODEL / "model.safetensors").items()}
    with start(MODEL) as llm:
        llm.update_weights(on_host)
        wanted = rollouts(llm)
    for tp in range(1, devices + 1):
        check_updates(on_host, wanted, tp)
    for level in (1, 2):
        check_sleep_gives_memory_back(level)
    check_sender(on_host, devices)
    check_group(devices)


main()
