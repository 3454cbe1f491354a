"""LoRA adapters with random values, made and saved by peft."""

import copy

import peft
import torch

ATTENTION = ["q_proj", "k_proj", "v_proj", "o_proj"]
MLP = ["gate_proj", "up_proj", "down_proj"]

# No rank is a multiple of a vector, and one is more than a tile.
CONFIGS = {
    "attention": {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"]},
    "all-linear": {"r": 37, "lora_alpha": 5, "target_modules": "all-linear", "use_rslora": True},
    # Of two patterns that match, the first counts, and "p_proj" is no whole name.
    "patterns": {
        "r": 5,
        "lora_alpha": 4,
        "target_modules": [*ATTENTION, *MLP, "lm_head"],
        "rank_pattern": {"^model.layers.1.mlp.up_proj": 1, "p_proj": 2, "up_proj": 9},
        "alpha_pattern": {r"layers\.[02]\.self_attn\.[kv]_proj": 0.5, "k_proj": 3, "lm_head": 2},
    },
    "some-layers": {
        "r": 7,
        "target_modules": ["k_proj", "gate_proj", "model.layers.1.mlp.down_proj"],
        "layers_to_transform": [0, 2],
        "exclude_modules": ["layers.2.self_attn.k_proj"],
    },
    "regex": {"r": 2, "lora_alpha": 3, "target_modules": r".*\.[12]\..*\.(o|up)_proj"},
}


@torch.no_grad()
def adapt(model, seed=0, strength=0.5, **config):
    """A copy of the model, with an adapter whose B is not 0."""
    torch.manual_seed(seed)
    adapted = peft.get_peft_model(copy.deepcopy(model), peft.LoraConfig(**config)).eval()
    for name, matrix in adapted.named_parameters():
        if "lora_B" in name:
            matrix.normal_(std=strength * matrix.shape[-1] ** -0.5)
    return adapted


def save_adapters(model, folder, configs=CONFIGS, **options):
    """Saves each under its name, and returns the flags that load them."""
    for seed, (name, config) in enumerate(configs.items()):
        adapt(model, seed, **options, **config).save_pretrained(folder / name)
    return ["--lora-modules", *(f"{name}={folder / name}" for name in configs)]


def load_adapted(model, folder):
    return peft.PeftModel.from_pretrained(copy.deepcopy(model), folder).eval()
