import json
import shutil

import pytest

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


def tiny_weights():
    import numpy as np

    layer = {"input_layernorm": [16], "post_attention_layernorm": [16]}
    layer |= {f"self_attn.{name}_proj": [16, 16] for name in "qo"}
    layer |= {f"self_attn.{name}_proj": [8, 16] for name in "kv"}
    layer |= {"mlp.gate_proj": [32, 16], "mlp.up_proj": [32, 16], "mlp.down_proj": [16, 32]}
    shapes = {"embed_tokens": [49152, 16], "norm": [16]}
    shapes |= {f"layers.0.{name}": shape for name, shape in layer.items()}
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": random.standard_normal(shape, np.float32) / 2
        for name, shape in shapes.items()
    }


@pytest.fixture(scope="session")
def model(tmp_path_factory, default_model):
    """A folder with a tiny random model and the default model's tokenizer."""
    from safetensors.numpy import save_file

    folder = tmp_path_factory.mktemp("model")
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG))
    save_file(tiny_weights(), folder / "model.safetensors")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(default_model / name, folder)
    return folder


@pytest.fixture
def model_copy(model, tmp_path):
    """The same, for a test to damage."""
    return shutil.copytree(model, tmp_path / "model")


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LOCKSTEP_LOG_LEVEL", raising=False)
