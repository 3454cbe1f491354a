"""What an aligned model cannot do exactly, it refuses by name."""

import pytest
import torch
import transformers
from support import tiny_adapters, tiny_vlm
from support.tiny_models import load_model

import lockstep
from lockstep import InvalidArgument, ModelError

IDS = torch.tensor([[5, 6, 7, 8]])


@pytest.fixture
def model(tiny):
    model = load_model(tiny("qwen3-moe")).train()
    lockstep.align(model)
    return model


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"position_ids": IDS}, "count up from 0"),
        ({"position_ids": torch.tensor([[0, 1, 3, 4]])}, "count up from 0"),
        ({"attention_mask": torch.ones(1, 1, 4, 4)}, "attention_mask of the shape"),
        ({"attention_mask": torch.tensor([[1, 1, 2, 2]])}, "only 0 and 1"),
        ({"inputs_embeds": torch.zeros(1, 4, 59)}, "inputs_embeds"),
        ({"output_hidden_states": True}, "output_hidden_states"),
        ({"output_router_logits": True}, "load-balancing loss"),
        ({"cu_seq_lens_q": torch.tensor([0, 2, 4])}, "position_ids"),
        ({"seq_idx": torch.tensor([[0, 0, 1, 1]])}, "position_ids"),
        ({"use_cache": True}, "KV cache"),
        ({"fused_lm_head": True}, "integrations.trl.align"),
    ],
)
def test_arguments(model, arguments, cause):
    with pytest.raises(InvalidArgument, match=cause):
        model(IDS, **arguments)


def test_calls_that_would_go_round_the_engines_kernels(model):
    with pytest.raises(InvalidArgument, match="generate"):
        model.generate(IDS, max_new_tokens=2)
    with pytest.raises(InvalidArgument, match="backbone"):
        model.model(IDS)
    model.config.attention_dropout = 0.1
    with pytest.raises(InvalidArgument, match="attention_dropout"):
        model(IDS)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"lora_dropout": 0.1}, "lora_dropout"),
        ({"use_dora": True}, "DoRA"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save"),
        ({"target_modules": ["embed_tokens"]}, "adapter on model.embed_tokens"),
    ],
)
def test_adapters_that_the_engine_does_not_serve(model, config, cause):
    adapted = tiny_adapters.adapt(model, **{"target_modules": ["q_proj"]} | config).train()
    with pytest.raises(InvalidArgument, match=cause):
        adapted(IDS)


def test_models_that_the_engine_does_not_run(vlm):
    config = transformers.GPT2Config(n_layer=1, n_embd=8, n_head=1)
    with pytest.raises(ModelError, match="gpt2"):
        lockstep.align(transformers.GPT2LMHeadModel(config))
    with pytest.raises(InvalidArgument, match="vision encoder"):
        lockstep.align(tiny_vlm.load_vlm(vlm))
    with pytest.raises(InvalidArgument, match="not a causal language model"):
        lockstep.align(torch.nn.Linear(1, 1))


def test_bad_scoring(model, tiny):
    with pytest.raises(InvalidArgument, match="top_p"):
        lockstep.token_logprobs(model, IDS, top_p=1.5)
    with pytest.raises(InvalidArgument, match="greedy"):
        lockstep.token_logprobs(model, IDS, temperature=0, sampling_mask=IDS[..., None])
    with pytest.raises(InvalidArgument, match="mask has the shape"):
        lockstep.token_logprobs(model, IDS, mask=IDS[:, 1:])
    with pytest.raises(InvalidArgument, match="call lockstep.align first"):
        lockstep.token_logprobs(load_model(tiny("llama")), IDS)


@pytest.mark.parametrize("name", ["qwen3-moe", "deepseek-v3"])
@pytest.mark.parametrize("empty", ["mask", "attention_mask"])
def test_a_batch_with_nothing_to_score_has_zero_gradients(name, empty, tiny):
    model = load_model(tiny(name))
    lockstep.align(model)
    found = lockstep.token_logprobs(model, IDS, **{empty: torch.zeros_like(IDS)}, entropy=True)
    found.logprobs.sum().backward()
    assert not found.logprobs.any() and not found.entropy.any()
    assert not any(parameter.grad.any() for parameter in model.parameters())
