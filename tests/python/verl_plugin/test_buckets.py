import os
import pickle
import random

import pytest
import torch

from lockstep.integrations.verl.buckets import Packer, Unpacker


@pytest.mark.parametrize("seed", range(20))
def test_any_tensors_arrive_whole_through_buckets_of_any_size(seed):
    draw = random.Random(seed)
    sent = {}
    for index in range(30):
        shape = [draw.randrange(12) for _ in range(draw.randrange(4))]
        tensor = torch.randn(shape).to(draw.choice([torch.float64, torch.float32, torch.bfloat16]))
        sent[str(index)] = tensor.mT if len(shape) > 1 and draw.random() < 0.5 else tensor

    files = os.listdir("/proc/self/fd")
    packer, unpacker, received = (
        Packer(draw.choice([0, 1, 77, 999, 1 << 20]), False),
        Unpacker(),
        {},
    )

    def send():
        bucket = pickle.loads(pickle.dumps(packer.take()))
        received.update((name, tensor.clone()) for name, tensor in unpacker.tensors(bucket))

    for name, tensor in sent.items():
        if not packer.has_room_for(tensor):
            send()
        packer.add(name, tensor)
    send()
    unpacker.close()
    packer.close()
    torch.testing.assert_close(received, sent, atol=0, rtol=0)
    assert os.listdir("/proc/self/fd") == files
