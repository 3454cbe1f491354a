"""The models of scripts/gpu-check. Their heads and rows have the sizes that real models have."""

import os

from support.tiny_models import shape

PLATFORM = os.getenv("LOCKSTEP_TEST_PLATFORM", "cuda")
IS_REHEARSAL = PLATFORM != "cuda"

LATENT = {"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
WIDE = {"hidden_size": 256, "intermediate_size": 512, "moe_intermediate_size": 128}
DELTA = {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_value_heads": 8}
MANY_EXPERTS = {"num_experts": 512, "num_experts_per_tok": 10, "moe_intermediate_size": 32}

# A family of tiny_models, and what differs from it.
MODELS = {
    "heads-of-64": ("qwen2", shape(384, 1216, 14, 2, 64) | {"vocab_size": 151936}),
    "heads-of-128": ("qwen3", shape(1024, 3072, 16, 8, 128)),
    "experts": ("qwen3-moe", WIDE | {"head_dim": 128}),
    "latent-attention": ("deepseek-v3", WIDE | LATENT | {"q_lora_rank": 192}),
    "delta-net": ("qwen3-next", shape(256, 512, 16, 2, 256) | DELTA | MANY_EXPERTS),
    "wide-window": ("gemma3", shape(256, 512, 4, 2, 256) | {"sliding_window": 300}),
    "sinks": ("gpt-oss", shape(256, 128, 16, 2, 64) | {"sliding_window": 128}),
    "heads-of-96": ("phi3", {"hidden_size": 384, "num_attention_heads": 4}),
}
if IS_REHEARSAL:
    MODELS = {"tiny": ("qwen2", shape(32, 48, 3, 1, 16) | {"num_hidden_layers": 2})}

ROUTED = {"experts", "latent-attention", "delta-net", "sinks"}
RECURRENT = {"delta-net"}  # A state cannot go back to before a rejected draft.
