"""Tiny random models, made and saved by transformers.

No width is a multiple of a vector or a tile, and norms and biases are random: at transformers' own
initialisation an engine could ignore them and still match.
"""

import copy
import json

import torch
import transformers

VOCABULARY = 203
EOS = 2

COMMON = {
    "vocab_size": VOCABULARY,
    "num_hidden_layers": 3,
    "max_position_embeddings": 1024,
    "eos_token_id": EOS,
    "bos_token_id": 1,
}

# torch's grouped product takes only rows that are multiples of 16 bytes.
ANY_WIDTH = {"experts_implementation": "eager"}

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5000.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def shape(hidden, mlp, heads, kv_heads, head_dim):
    return {
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
    }


def yarn(**fields):
    """The tests' longer prompts go well past its original length."""
    rope = {"rope_type": "yarn", "rope_theta": 900.0, "original_max_position_embeddings": 128}
    return {"rope_parameters": rope | {"factor": 8.0} | fields}


def deepseek(heads, q_rank, experts, top_k, **fields):
    return {
        "hidden_size": 15 * heads,
        "intermediate_size": 107,
        "num_attention_heads": heads,
        "num_key_value_heads": heads,
        "q_lora_rank": q_rank,
        # transformers' V2 views the rotary parts as complex numbers, so these two must be even.
        "kv_lora_rank": 38,
        "qk_nope_head_dim": 14,
        "qk_rope_head_dim": 10,
        "v_head_dim": 19,
        "first_k_dense_replace": 1,
        "moe_intermediate_size": 71,
        "n_routed_experts": experts,
        "num_experts_per_tok": top_k,
        **fields,
    }


def qwen3_moe(experts, top_k, **fields):
    routing = {"moe_intermediate_size": 43, "num_experts": experts, "num_experts_per_tok": top_k}
    return shape(59, 83, 6, 2, 22) | routing | fields


GRANITE = {
    "num_local_experts": 7,
    "num_experts_per_tok": 3,
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}

DENSE = {
    "llama": ("llama", shape(135, 173, 9, 3, 14) | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", shape(45, 67, 3, 3, 6) | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", shape(52, 101, 4, 2, 34) | {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear": (
        "llama",
        shape(34, 33, 2, 1, 18)
        | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0}},
    ),
    "mistral": ("mistral", shape(58, 91, 6, 2, 26) | {"sliding_window": None}),
    # A group of 14 is more than one bundle of queries.
    "qwen2": ("qwen2", shape(84, 131, 14, 1, 6) | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", shape(77, 165, 6, 2, 70) | {"rms_norm_eps": 1e-3}),
    "llama-yarn": ("llama", shape(34, 33, 2, 1, 18) | yarn()),
    "qwen3-yarn": (
        "qwen3",
        shape(34, 33, 2, 1, 18) | yarn(attention_factor=0.9, beta_fast=8.0, truncate=False),
    ),
}

MOE = {
    "deepseek-v2": (
        "deepseek_v2",
        deepseek(5, None, 11, 3, n_shared_experts=2) | yarn(mscale=0.707, mscale_all_dim=0.707),
    ),
    # The norms of the two latents keep an epsilon of 1e-6, whatever rms_norm_eps is.
    "deepseek-v2-groups": (
        "deepseek_v2",
        deepseek(3, 29, 15, 4, n_group=5, topk_group=2, topk_method="group_limited_greedy")
        | {"routed_scaling_factor": 3.5, "first_k_dense_replace": 0, "rms_norm_eps": 1e-3},
    ),
    "deepseek-v3": (
        "deepseek_v3",
        deepseek(5, 29, 15, 4, n_group=5, topk_group=2) | yarn(mscale=1.0, mscale_all_dim=0.6),
    ),
    "deepseek-v3-halves": (
        "deepseek_v3",
        deepseek(3, None, 7, 2, n_group=1, topk_group=1)
        | {"rope_interleave": False, "norm_topk_prob": False, "routed_scaling_factor": 1.3},
    ),
    "qwen3-moe": ("qwen3_moe", qwen3_moe(13, 3, norm_topk_prob=True)),
    # Only layers 1 and 5 have experts.
    "qwen3-moe-sparse": (
        "qwen3_moe",
        qwen3_moe(5, 2, num_hidden_layers=6, decoder_sparse_step=2, mlp_only_layers=[3]),
    ),
    "granite-moe": ("granitemoe", shape(84, 39, 6, 2, 14) | GRANITE),
}

CONFIGS = DENSE | MOE


@torch.no_grad()
def randomize(module):
    for name, parameter in module.named_parameters():
        if parameter.ndim >= 2:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            parameter.normal_(mean=0 if name.endswith("bias") else 1, std=0.3)
    for bias in router_biases(module):
        bias.normal_(mean=-1, std=0.15)  # Negative, so that masking a group with 0 would show.


def router_biases(module):
    return [bias for name, bias in module.named_buffers() if name.endswith("correction_bias")]


def make_model(name, **changes):
    model_type, fields = CONFIGS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(COMMON | fields | changes)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **ANY_WIDTH).eval()
    randomize(model)
    return model


def save_model(name, folder, **changes):
    model = make_model(name, **changes)
    model.save_pretrained(folder)
    return model


def load_model(folder, dtype=torch.float32):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **ANY_WIDTH)


def edit_config(folder, edit):
    config = json.loads((folder / "config.json").read_text())
    edit(config)
    (folder / "config.json").write_text(json.dumps(config))


def random_tokens(length, seed):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(VOCABULARY, (length,), generator=generator).tolist()


def logits_of(model, token_ids):
    """[positions, vocabulary], in float64."""
    with torch.no_grad():
        return model(torch.tensor([token_ids])).logits[0].double()


def dense(top_logprobs, vocabulary=VOCABULARY):
    """Lists of (id, log-probability) as a [positions, vocabulary] tensor; -inf where absent."""
    result = torch.full((len(top_logprobs), vocabulary), -torch.inf, dtype=torch.float64)
    for position, pairs in enumerate(top_logprobs):
        ids, values = zip(*pairs, strict=True)
        result[position, list(ids)] = torch.tensor(values, dtype=torch.float64)
    return result
