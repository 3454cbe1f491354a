"""Writes a random model for llama.cpp with the shape of a config.json."""

import math
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as TensorType
from numpy.typing import NDArray

Config = dict[str, Any]
Shapes = Iterator[tuple[str, tuple[int, ...]]]

POOL_BLOCKS = 131071  # A prime, so that a matrix cut from the pool repeats no row for long.
BLOCK_VALUES = 32  # As in Q8_0.


def is_deepseek(config: Config) -> bool:
    return bool(config["model_type"] == "deepseek_v2")


def attention_shapes(config: Config) -> Shapes:
    hidden = config["hidden_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    for name, rows in (("q", hidden), ("k", kv), ("v", kv)):
        yield f"attn_{name}.weight", (rows, hidden)
        if config["model_type"] == "qwen2":
            yield f"attn_{name}.bias", (rows,)
    yield "attn_output.weight", (hidden, hidden)


def latent_attention_shapes(config: Config) -> Shapes:
    hidden, heads = config["hidden_size"], config["num_attention_heads"]
    plain, rotary = config["qk_nope_head_dim"], config["qk_rope_head_dim"]
    latent, value = config["kv_lora_rank"], config["v_head_dim"]
    yield "attn_q.weight", (heads * (plain + rotary), hidden)
    yield "attn_kv_a_mqa.weight", (latent + rotary, hidden)
    yield "attn_kv_a_norm.weight", (latent,)
    # Only with kv_b split in two does llama.cpp use the compressed cache.
    yield "attn_k_b.weight", (heads, latent, plain)
    yield "attn_v_b.weight", (heads, value, latent)
    yield "attn_output.weight", (hidden, heads * value)


def mlp_shapes(hidden: int, width: int, suffix: str = "") -> Shapes:
    yield f"ffn_gate{suffix}.weight", (width, hidden)
    yield f"ffn_up{suffix}.weight", (width, hidden)
    yield f"ffn_down{suffix}.weight", (hidden, width)


def expert_shapes(config: Config) -> Shapes:
    hidden, width = config["hidden_size"], config["moe_intermediate_size"]
    experts = config["n_routed_experts"]
    yield "ffn_gate_inp.weight", (experts, hidden)
    yield "ffn_gate_up_exps.weight", (experts, 2 * width, hidden)
    yield "ffn_down_exps.weight", (experts, hidden, width)
    yield from mlp_shapes(hidden, width * config["n_shared_experts"], "_shexp")


def layer_shapes(config: Config, layer: int) -> Shapes:
    hidden = config["hidden_size"]
    yield "attn_norm.weight", (hidden,)
    yield from latent_attention_shapes(config) if is_deepseek(config) else attention_shapes(config)
    yield "ffn_norm.weight", (hidden,)
    if is_deepseek(config) and layer >= config["first_k_dense_replace"]:
        yield from expert_shapes(config)
    else:
        yield from mlp_shapes(hidden, config["intermediate_size"])


def tensor_shapes(config: Config) -> Shapes:
    embedding = (config["vocab_size"], config["hidden_size"])
    yield "token_embd.weight", embedding
    if not config["tie_word_embeddings"]:
        yield "output.weight", embedding
    yield "output_norm.weight", (config["hidden_size"],)
    for layer in range(config["num_hidden_layers"]):
        for name, shape in layer_shapes(config, layer):
            yield f"blk.{layer}.{name}", shape


def describe_latent_attention(writer: gguf.GGUFWriter, config: Config) -> None:
    latent, rotary = config["kv_lora_rank"], config["qk_rope_head_dim"]
    writer.add_head_count_kv(1)
    writer.add_q_lora_rank(0)
    writer.add_kv_lora_rank(latent)
    writer.add_key_length(latent + rotary)
    writer.add_value_length(latent)
    writer.add_key_length_mla(config["qk_nope_head_dim"] + rotary)
    writer.add_value_length_mla(config["v_head_dim"])
    writer.add_rope_dimension_count(rotary)
    yarn = config["rope_scaling"]
    writer.add_rope_scaling_type(gguf.RopeScalingType.YARN)
    writer.add_rope_scaling_factor(yarn["factor"])
    writer.add_rope_scaling_orig_ctx_len(yarn["original_max_position_embeddings"])
    writer.add_rope_scaling_yarn_log_mul(0.1 * yarn["mscale_all_dim"])


def describe_experts(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_leading_dense_block_count(config["first_k_dense_replace"])
    writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
    writer.add_expert_count(config["n_routed_experts"])
    writer.add_expert_used_count(config["num_experts_per_tok"])
    writer.add_expert_shared_count(config["n_shared_experts"])
    writer.add_expert_weights_scale(config["routed_scaling_factor"])


def describe(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")
    if is_deepseek(config):
        describe_latent_attention(writer, config)
        describe_experts(writer, config)
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])


@cache
def random_pool(kind: TensorType) -> NDArray[np.uint8]:
    """Blocks of random values. Drawing and converting every weight would take minutes."""
    values = np.random.default_rng(0).standard_normal((POOL_BLOCKS, BLOCK_VALUES), np.float32)
    return np.asarray(gguf.quantize(values * np.float32(0.02), kind)).view(np.uint8)


def tensor_data(name: str, shape: tuple[int, ...], kind: TensorType, seed: int) -> NDArray[Any]:
    if len(shape) == 1:
        return np.full(shape, 0 if "bias" in name else 1, np.float32)
    first = np.random.default_rng(seed).integers(POOL_BLOCKS)
    blocks = (first + np.arange(math.prod(shape) // BLOCK_VALUES)) % POOL_BLOCKS
    return random_pool(kind).take(blocks, axis=0)


def write_gguf(config: Config, matrix_type: str, path: Path) -> None:
    """Holds one tensor at a time. Vectors and routers stay float32, as in converted models."""
    writer = gguf.GGUFWriter(path, "deepseek2" if is_deepseek(config) else config["model_type"])
    describe(writer, config)
    tensors = []
    for name, shape in tensor_shapes(config):
        is_float32 = len(shape) == 1 or "ffn_gate_inp" in name
        kind = TensorType.F32 if is_float32 else TensorType[matrix_type]
        byte_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, byte_shape, np.dtype(np.uint8), math.prod(byte_shape), kind)
        tensors.append((name, shape, kind))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for seed, (name, shape, kind) in enumerate(tensors):
        writer.write_tensor_data(tensor_data(name, shape, kind, seed))
    writer.close()
