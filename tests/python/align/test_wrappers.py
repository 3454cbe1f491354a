"""Aligning, copying and undoing, among the wrappers that trainers put round a forward method."""

import copy
import pickle

import torch
import transformers
from accelerate import Accelerator
from accelerate.state import AcceleratorState
from support.tiny_models import load_model

import lockstep

IDS = torch.tensor([[5, 6, 7, 8]])


def prepared(model):
    """accelerate keeps its settings in the process, which other tests share."""
    AcceleratorState._reset_state(reset_partial_state=True)
    try:
        return Accelerator(mixed_precision="bf16", cpu=True).prepare(model)
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)


def test_a_copy_has_weights_of_its_own(tiny):
    model = load_model(tiny("llama"))
    lockstep.align(model)
    before = model(IDS).logits
    copies = [pickle.loads(pickle.dumps(model)), copy.deepcopy(prepared(model))]
    with torch.no_grad():
        model.model.norm.weight *= 2
    assert not torch.equal(model(IDS).logits, before)
    assert all(torch.equal(other(IDS).logits, before) for other in copies)


def test_undoing_under_a_wrapper_gives_back_the_earlier_method(tiny):
    model = load_model(tiny("llama"))
    model.forward = lambda *args, **kwargs: "earlier"
    lockstep.align(model)
    aligned = prepared(model)(IDS).logits
    for _ in range(2):
        lockstep.align(model, enabled=False)
        assert model(IDS) == "earlier"
        lockstep.align(model)
        assert torch.equal(model(IDS).logits, aligned)


def test_the_batches_of_transformers_packing_collator(tiny):
    model = load_model(tiny("llama"))
    lockstep.align(model)
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    packed = model(**collate([{"input_ids": [9, 4, 3]}, {"input_ids": IDS[0].tolist()}]))
    assert torch.equal(packed.logits[:, 3:], model(IDS).logits)
