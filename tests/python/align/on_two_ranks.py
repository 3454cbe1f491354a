"""Run by torchrun: an aligned model under FSDP2 and DDP. Its arguments are models' folders."""

import sys

import pytest
import torch
import torch.distributed as dist
from support.aligned import Sample, assert_same_bits, score
from support.tiny_models import load_model, random_tokens
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import lockstep
from lockstep import InvalidArgument, VerlEngine

PROMPTS = [random_tokens(length, length) for length in (3, 40, 17, 35)]


def sharded(folder, mesh, more=lambda model: [], **policy):
    model = load_model(folder).train()
    for module in (*more(model), *model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(**policy))
    lockstep.align(model)
    return model


def roll_out(engine, model):
    engine.update_weights_from_tensor(model.state_dict())
    params = {"max_new_tokens": 5, "ignore_eos": True}
    replies = engine.generate(input_ids=PROMPTS, sampling_params=params, return_logprob=True)
    scores = [[entry[0] for entry in r["meta_info"]["output_token_logprobs"]] for r in replies]
    return [
        Sample(prompt, reply["output_ids"], torch.tensor(own))
        for prompt, reply, own in zip(PROMPTS, replies, scores, strict=True)
    ]


def check_two_steps(engine, model, whole):
    """`whole` is the same model without FSDP, which gives the gradients to expect."""
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    samples = roll_out(engine, model)
    assert_same_bits(model, samples[dist.get_rank() :: 2], chunk_tokens=4).sum().backward()
    whole.zero_grad()
    (score(whole, samples).sum() / 2).backward()
    for own, wanted in zip(model.parameters(), whole.parameters(), strict=True):
        assert (own.grad.full_tensor() - wanted.grad).norm() <= 0.02 * wanted.grad.norm()
    optimizer.step()
    assert_same_bits(model, roll_out(engine, model)[dist.get_rank() :: 2], "left").sum().backward()


def check(folder, mesh):
    whole = load_model(folder)
    for parameter in whole.parameters():  # As FSDP's backward pass sees them.
        parameter.data = parameter.data.bfloat16().float()
    lockstep.align(whole)
    with VerlEngine(mesh, model_path=folder, load_format="dummy", max_model_len=64) as engine:
        check_two_steps(engine, sharded(folder, mesh, param_dtype=torch.bfloat16), whole)
        tied = whole.config.tie_word_embeddings
        ends = lambda m: [m.model.norm, *([] if tied else [m.model.embed_tokens, m.lm_head])]  # noqa: E731
        model = sharded(folder, mesh, ends, param_dtype=torch.bfloat16)
        model.gradient_checkpointing_enable()
        check_two_steps(engine, model, whole)
        samples = roll_out(engine, whole)
    assert_same_bits(torch.nn.parallel.DistributedDataParallel(whole), samples).sum().backward()


def check_refusals(folder, mesh):
    ids = torch.tensor([PROMPTS[0]])
    with pytest.raises(InvalidArgument, match="param_dtype=torch.float16"):
        sharded(folder, mesh, param_dtype=torch.float16)(ids)
    with pytest.raises(InvalidArgument, match="q_proj.weight still sharded"):
        sharded(folder, mesh, lambda model: [model.model.layers[0].self_attn])(ids)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (2,))
    for folder in sys.argv[1:]:
        check(folder, mesh)
    check_refusals(sys.argv[1], mesh)
    dist.destroy_process_group()
