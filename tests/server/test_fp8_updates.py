"""Tensors in FP8 reach a server as slime broadcasts them, and as an upload."""

import pytest
import torch
from support.quantized import FP8, quantize
from support.slime import receiving, slime
from support.worded_model import tiny_weights

from lockstep import digest


def in_fp8(seed):
    tensors = {name: torch.from_numpy(array) for name, array in tiny_weights(seed).items()}
    published, dequantized = quantize(tensors, FP8)
    return published, digest(dequantized)


@pytest.mark.long
def test_a_server_takes_codes_and_scales(model):
    with receiving(model, "--quantization", "fp8") as server, slime(server) as trainer:
        tensors, wanted = in_fp8(1)
        trainer.connect()
        trainer.pause()
        for name, tensor in tensors.items():
            dtype = str(tensor.dtype).removeprefix("torch.")
            trainer.send({name: tensor.float().numpy()}, dtype=dtype)
        trainer.post("/continue_generation")
        assert server.client.weights_digest() == wanted

        tensors, wanted = in_fp8(2)
        server.client.update_weights(tensors)
        assert server.client.weights_digest() == wanted
