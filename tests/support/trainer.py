"""For checks that run on every rank of a torchrun job."""

import os
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import load_file
from torch.distributed.device_mesh import init_device_mesh

from lockstep import VerlEngine

PROMPTS = [[5, 9, 33, 7], list(range(10, 50))]


def make_mesh(**extents):
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    extents = extents or {"tp": dist.get_world_size()}
    return init_device_mesh("cpu", tuple(extents.values()), mesh_dim_names=tuple(extents))


def folder(model):
    return Path(os.environ["MODELS"]) / model


def start(mesh, model="llama", **options):
    return VerlEngine(mesh, model_path=folder(model), **{"timeout": 60} | options)


def checkpoint(model="llama"):
    return load_file(folder(model) / "model.safetensors")


def scaled(tensors, factor):
    return {name: tensor * factor for name, tensor in tensors.items()}


def load_model(model="llama"):
    from transformers import AutoModelForCausalLM  # Takes seconds, and not every job needs it.

    return AutoModelForCausalLM.from_pretrained(folder(model), dtype=torch.float32)


def with_fsdp(model, mesh):
    from torch.distributed.fsdp import fully_shard  # This takes seconds too.

    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh)
    return model


def bits(engine):
    """Sampled tokens and their log-probabilities."""
    params = {"n": 2, "sampling_seed": 7, "max_new_tokens": 6, "ignore_eos": True}
    replies = engine.generate(input_ids=PROMPTS, sampling_params=params, return_logprob=True)
    return [reply["meta_info"]["output_token_logprobs"] for reply in replies]


def identity(engine):
    return engine.weights_digest(), bits(engine)


def identity_from_disk(mesh, model="llama"):
    with start(mesh, model) as engine:
        return identity(engine)


def of_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def failing_at(index, tensors, rank):
    """A stream of the tensors, which on that rank raises in place of one."""
    for position, item in enumerate(tensors.items()):
        if position == index and dist.get_rank() == rank:
            raise OSError("the disk is gone")
        yield item
