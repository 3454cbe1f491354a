"""Writes a random BF16 model for llama.cpp with the shape of a config.json."""

import hashlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np


def tensor_shapes(config: dict[str, Any]) -> Iterator[tuple[str, tuple[int, ...]]]:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    kv = hidden // config["num_attention_heads"] * config["num_key_value_heads"]
    yield "token_embd.weight", (config["vocab_size"], hidden)  # Also the output layer.
    yield "output_norm.weight", (hidden,)
    for layer in range(config["num_hidden_layers"]):
        for name, rows in (("q", hidden), ("k", kv), ("v", kv)):
            yield f"blk.{layer}.attn_{name}.weight", (rows, hidden)
            if config["model_type"] == "qwen2":
                yield f"blk.{layer}.attn_{name}.bias", (rows,)
        yield f"blk.{layer}.attn_norm.weight", (hidden,)
        yield f"blk.{layer}.attn_output.weight", (hidden, hidden)
        yield f"blk.{layer}.ffn_norm.weight", (hidden,)
        yield f"blk.{layer}.ffn_gate.weight", (mlp, hidden)
        yield f"blk.{layer}.ffn_up.weight", (mlp, hidden)
        yield f"blk.{layer}.ffn_down.weight", (hidden, mlp)


def write_gguf(config: dict[str, Any], path: Path) -> None:
    writer = gguf.GGUFWriter(path, config["model_type"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_vocab_size(config["vocab_size"])
    writer.add_tokenizer_model("none")

    random = np.random.default_rng(0)
    bf16 = gguf.GGMLQuantizationType.BF16
    for name, shape in tensor_shapes(config):
        if len(shape) == 1:
            writer.add_tensor(name, np.full(shape, 0 if "bias" in name else 1, np.float32))
        else:
            values = random.standard_normal(shape, np.float32) * np.float32(shape[1] ** -0.5)
            writer.add_tensor(name, gguf.quantize(values, bf16), raw_dtype=bf16)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def cached_gguf(shape_folder: Path, cache: Path) -> Path:
    text = (shape_folder / "config.json").read_bytes()
    path = cache / f"{shape_folder.name}-{hashlib.sha256(text).hexdigest()[:8]}.gguf"
    if not path.exists():
        cache.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".tmp")
        write_gguf(json.loads(text), draft)
        draft.rename(path)
    return path
