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
    "embedding_multiplier": 5.0,
    "attention_multiplier": 0.15,
    "residual_multiplier": 0.6,
    "logits_scaling": 1.7,
    "tie_word_embeddings": True,
}
GRANITE4 = {
    "layer_types": ["attention"] * 3,
    "num_local_experts": 0,
    "num_experts_per_tok": 0,
    "shared_intermediate_size": 51,
    "position_embedding_type": "rope",
    "mamba_n_heads": 6,
}

# No window is a multiple of a block, and the tests' prompts go well past each.
WINDOW = {"sliding_window": 45}
ALTERNATING = {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}
GEMMA = shape(54, 91, 6, 2, 26) | WINDOW | {"query_pre_attn_scalar": 20, "pad_token_id": 0}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 4.0, "rope_theta": 9000.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 300.0},
}
OLMO_ROPES = GEMMA_ROPES | {"full_attention": yarn()["rope_parameters"]}
LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 800.0,
    "partial_rotary_factor": 0.5,
    "short_factor": [1.0, 1.1, 1.3, 1.4, 1.7],
    "long_factor": [1.0, 2.0, 3.5, 6.0, 9.0],
}
HYBRID = shape(61, 83, 6, 2, 24) | {
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 18,
    "linear_value_head_dim": 38,
}
HYBRID_EXPERTS = {
    "moe_intermediate_size": 43,
    "shared_expert_intermediate_size": 37,
    "num_experts": 9,
    "num_experts_per_tok": 3,
}
GLM = {"moe_intermediate_size": 43, "n_routed_experts": 8, "num_experts_per_tok": 3}


def phi(**fields):
    """Its heads are always hidden_size / num_attention_heads wide."""
    sizes = {"hidden_size": 120, "intermediate_size": 77, "pad_token_id": 0}
    return sizes | {"num_attention_heads": 6, "num_key_value_heads": 2} | fields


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
    # Longer than a span of the CPU's attention, so that whole spans leave the window.
    "mistral-window": ("mistral", shape(58, 91, 6, 2, 26) | {"sliding_window": 70}),
    "qwen2-window": (
        "qwen2",
        shape(36, 33, 2, 1, 18) | WINDOW | {"use_sliding_window": True, "max_window_layers": 2},
    ),
    "qwen3.5": ("qwen3_5_text", HYBRID),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 1.5, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA | ALTERNATING | {"rope_parameters": GEMMA_ROPES}),
    "olmo2": ("olmo2", shape(66, 91, 6, 2, 22)),
    "olmo3": (
        "olmo3",
        shape(66, 91, 3, 3, 22) | WINDOW | ALTERNATING | {"rope_parameters": OLMO_ROPES},
    ),
    "phi3": ("phi3", phi(**WINDOW)),
    "phi4": (
        "phi3",
        phi(rope_parameters=LONG_ROPE, max_position_embeddings=4096)
        | {"original_max_position_embeddings": 1024, "tie_word_embeddings": True},
    ),
    "smollm3": (
        "smollm3",
        shape(52, 67, 4, 2, 18) | {"no_rope_layer_interval": 2, "pad_token_id": 0},
    ),
    "granite": ("granite", shape(84, 39, 6, 2, 14) | GRANITE | {"mlp_bias": True}),
    "granite4": ("granitemoehybrid", shape(84, 39, 6, 2, 14) | GRANITE | GRANITE4),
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
    "granite-moe": (
        "granitemoe",
        shape(84, 39, 6, 2, 14) | GRANITE | {"num_local_experts": 7, "num_experts_per_tok": 3},
    ),
    "mixtral": ("mixtral", shape(58, 47, 6, 2, 26) | {"num_local_experts": 5}),
    "glm4-moe": (
        "glm4_moe",
        shape(58, 91, 6, 2, 28) | GLM | {"attention_bias": True, "use_qk_norm": True},
    ),
    "gpt-oss": (
        "gpt_oss",
        shape(59, 47, 6, 2, 22)
        | WINDOW
        | yarn(truncate=False)
        | {"num_local_experts": 7, "num_experts_per_tok": 3, "swiglu_limit": 1.5},
    ),
    "qwen3-next": ("qwen3_next", HYBRID | HYBRID_EXPERTS | {"mlp_only_layers": [1]}),
    "qwen3.5-moe": ("qwen3_5_moe_text", HYBRID | HYBRID_EXPERTS | {"linear_num_key_heads": 4}),
}

CONFIGS = DENSE | MOE


@torch.no_grad()
def randomize(module):
    for name, parameter in module.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(-5, 0)  # Some heads remember for a hundred tokens.
        elif parameter.ndim >= 2:
            parameter.normal_(std=parameter.shape[-1] ** -0.5)
        else:
            # Some families centre a norm's weight on 0, and add 1 to it.
            centre = 0 if name.endswith("bias") else round(parameter.mean().item())
            parameter.normal_(mean=centre, std=0.3)
    for bias in router_biases(module):
        bias.normal_(mean=-1, std=0.15)  # Negative, so that masking a group with 0 would show.


def router_biases(module):
    return [bias for name, bias in module.named_buffers() if name.endswith("correction_bias")]


def exact(model_type):
    """torch's fused attention has no soft cap, and transformers then leaves it out in silence."""
    return ANY_WIDTH | ({"attn_implementation": "eager"} if model_type == "gemma2" else {})


def make_model(name, **changes):
    model_type, fields = CONFIGS[name]
    config = transformers.AutoConfig.for_model(
        model_type, **copy.deepcopy(COMMON | fields | changes)
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, **exact(model_type)).eval()
    randomize(model)
    return model


def save_model(name, folder, **changes):
    model = make_model(name, **changes)
    model.save_pretrained(folder)
    return model


def load_model(folder, dtype=torch.float32):
    options = exact(transformers.AutoConfig.from_pretrained(folder).model_type)
    return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **options)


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
