"""A tiny random model with the default model's tokenizer. It is made without torch."""

import json
import shutil

import numpy as np
from safetensors.numpy import save_file

TINY_CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "intermediate_size": 32,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
    "max_position_embeddings": 8192,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000,
    "eos_token_id": 2,
}


def tiny_weights(seed=0):
    layer = {"input_layernorm": [16], "post_attention_layernorm": [16]}
    layer |= {f"self_attn.{name}_proj": [16, 16] for name in "qo"}
    layer |= {f"self_attn.{name}_proj": [8, 16] for name in "kv"}
    layer |= {"mlp.gate_proj": [32, 16], "mlp.up_proj": [32, 16], "mlp.down_proj": [16, 32]}
    shapes = {"embed_tokens": [49152, 16], "norm": [16]}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(seed)
    return {
        f"model.{name}.weight": random.standard_normal(shape, np.float32) / 2
        for name, shape in shapes.items()
    }


def save_worded_adapter(folder, seed=0, **config):
    random = np.random.default_rng(seed)
    prefix = "base_model.model.model.layers.0.self_attn.q_proj.lora_"
    shapes = {f"{prefix}A.weight": [2, 16], f"{prefix}B.weight": [16, 2]}
    folder.mkdir()
    (folder / "adapter_config.json").write_text(json.dumps({"r": 2, "lora_alpha": 4} | config))
    matrices = {name: random.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    save_file(matrices, folder / "adapter_model.safetensors")
    return folder


def save_worded_model(folder, default_model, seed=0, **changes):
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | changes))
    save_file(tiny_weights(seed), folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(default_model / name, folder)
    return folder
