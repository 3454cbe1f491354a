"""Tiny random models, made and saved by transformers.

No width is a multiple of a vector or a tile, and norms and biases are random: at transformers' own
initialisation an engine could ignore them and still match.
"""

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


CONFIGS = {
    "llama": ("llama", shape(135, 173, 9, 3, 14) | {"tie_word_embeddings": True}),
    "llama-biases": ("llama", shape(45, 67, 3, 3, 6) | {"attention_bias": True, "mlp_bias": True}),
    "llama3": ("llama", shape(52, 101, 4, 2, 34) | {"rope_parameters": LLAMA3_ROPE}),
    "llama-linear": (
        "llama",
        shape(34, 33, 2, 1, 18)
        | {"rope_parameters": {"rope_type": "linear", "factor": 3.0, "rope_theta": 700.0}},
    ),
    # A group of 14 is more than one tile of queries.
    "qwen2": ("qwen2", shape(84, 131, 14, 1, 6) | {"tie_word_embeddings": True}),
    "qwen3": ("qwen3", shape(77, 165, 6, 2, 70) | {"rms_norm_eps": 1e-3}),
}


def make_model(name):
    model_type, fields = CONFIGS[name]
    config = transformers.AutoConfig.for_model(model_type, **COMMON | fields)
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for parameter_name, parameter in model.named_parameters():
            if parameter.ndim == 2:
                parameter.normal_(std=parameter.shape[1] ** -0.5)
            else:
                parameter.normal_(mean=0 if parameter_name.endswith("bias") else 1, std=0.3)
    return model


def save_model(name, folder):
    model = make_model(name)
    model.save_pretrained(folder)
    return model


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
