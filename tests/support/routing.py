"""What transformers' routers choose."""

import torch
from support.tiny_models import logits_of, make_model, router_biases

SKEWED_EXPERTS = 16


def expert_load(model, sequences):
    """[MoE layers, experts]: how many of the tokens go to each."""
    blocks = [module for name, module in model.named_modules() if name.endswith(".experts")]
    load = torch.zeros(len(blocks), blocks[0].num_experts, dtype=torch.int64)

    def count(block, inputs):
        chosen = inputs[1].flatten()
        load[blocks.index(block)] += chosen.bincount(minlength=block.num_experts)

    hooks = [block.register_forward_pre_hook(count) for block in blocks]
    for tokens in sequences:
        logits_of(model, tokens)
    for hook in hooks:
        hook.remove()
    return load


def skewed_model():
    """Its routers favour the first quarter of the experts."""
    routing = {"n_routed_experts": SKEWED_EXPERTS, "n_group": 1, "topk_group": 1}
    model = make_model("deepseek-v3", **routing, num_experts_per_tok=2)
    for bias in router_biases(model):
        bias.zero_()
        bias[: SKEWED_EXPERTS // 4] = torch.tensor([0.4, 0.25, 0.2, 0.15])
    return model
