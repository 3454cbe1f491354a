"""Checkpoints in FP8 and MXFP4 as they are published, made with torch and transformers."""

from dataclasses import dataclass
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from support.mtp import Drafter
from support.tiny_models import edit_config, make_model, shape
from transformers import FineGrainedFP8Config
from transformers.integrations.finegrained_fp8 import Fp8Quantize
from transformers.integrations.mxfp4 import FP4_VALUES, convert_moe_packed_tensors

# Those of DeepSeek-V3 and of gpt-oss.
FP8 = {
    "activation_scheme": "dynamic",
    "fmt": "e4m3",
    "quant_method": "fp8",
    "weight_block_size": [128, 128],
}
MXFP4 = {
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
    "quant_method": "mxfp4",
}

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
SKIPPING = {"scale_fmt": "ue8m0", "ignored_layers": ["model.layers.1.mlp.up_proj", "k_proj"]}

# Most matrices have several blocks, of which the last is short, and ranks cut them anywhere.
MODELS = {
    "dense": ("qwen3", shape(135, 300, 6, 3, 46), FP8),
    "skipping": ("qwen3", shape(135, 300, 6, 3, 46), FP8 | SKIPPING),
    "stacked": ("phi3", {"hidden_size": 132, "intermediate_size": 150}, FP8),
    "latent": (
        "deepseek-v3",
        {"hidden_size": 150, "moe_intermediate_size": 139, "kv_lora_rank": 134, "v_head_dim": 37}
        | {"num_attention_heads": 3, "num_key_value_heads": 3}
        | EXPERTS,
        FP8,
    ),
    # transformers dequantises only matrices whose blocks are all alike.
    "whole-blocks": (
        "deepseek-v3",
        {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 128}
        | {"qk_nope_head_dim": 32, "qk_rope_head_dim": 32, "v_head_dim": 32}
        | {"num_attention_heads": 4, "num_key_value_heads": 4}
        | EXPERTS,
        FP8,
    ),
    "gpt-oss": (
        "gpt-oss",
        {"hidden_size": 160, "intermediate_size": 96, "num_local_experts": 4},
        MXFP4,
    ),
}


def to_fp8(matrix, scale_fmt="float"):
    """transformers' codes and scales, and the values that they stand for."""
    rows, columns = matrix.shape
    quantizer = SimpleNamespace(quantization_config=FineGrainedFP8Config(scale_fmt=scale_fmt))
    padded = F.pad(matrix.bfloat16(), (0, -columns % 128, 0, -rows % 128))
    codes, scales = Fp8Quantize(quantizer).convert({"x.weight": padded}).values()
    values = codes.float() * scales.float().repeat_interleave(128, 0).repeat_interleave(128, 1)
    return codes[:rows, :columns], scales, values[:rows, :columns]


def to_mxfp4(fused):
    """The same for gpt-oss's [experts, inputs, outputs]. Ties go to the even code."""
    blocks = fused.bfloat16().float().transpose(1, 2).unflatten(2, (-1, 32))
    exponents = (blocks.abs().amax(-1) / 6).log2().ceil()
    order = torch.tensor([0, 2, 4, 6, 1, 3, 5, 7])
    scaled = (blocks / exponents.exp2()[..., None]).abs()
    codes = order[(scaled[..., None] - torch.tensor(FP4_VALUES)[order]).abs().argmin(-1)]
    codes = (codes + 8 * blocks.signbit()).byte()
    packed, scales = codes[..., ::2] | codes[..., 1::2] << 4, (exponents + 127).byte()
    return packed, scales, convert_moe_packed_tensors(packed, scales, dtype=torch.float32)


def quantize(tensors, config):
    """The tensors of a published checkpoint, and those that it dequantises to."""
    published, dequantized = {}, dict(tensors)
    skipped = ("eh_proj", *config.get("ignored_layers", ()))
    for name, tensor in tensors.items():
        module = name.removesuffix(".weight")
        is_linear = tensor.ndim == 2 and "_proj" in name and not module.endswith(skipped)
        if config["quant_method"] == "fp8" and is_linear:
            coded = to_fp8(tensor, config.get("scale_fmt", "float"))
            published[name], published[f"{name}_scale_inv"], dequantized[name] = coded
        elif config["quant_method"] == "mxfp4" and tensor.ndim == 3:
            coded = to_mxfp4(tensor)
            published[f"{name}_blocks"], published[f"{name}_scales"], dequantized[name] = coded
        else:
            published[name] = tensor
    return published, dequantized


def read_tensors(folder):
    return load_file(folder / "model.safetensors")


def write_tensors(folder, tensors):
    tensors = {name: tensor.contiguous() for name, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@dataclass(frozen=True)
class Checkpoints:
    """One model in three folders. DeepSeek's have a prediction layer."""

    name: str
    root: Path

    original = property(lambda self: self.root / "original")
    published = property(lambda self: self.root / "published")
    dequantized = property(lambda self: self.root / "dequantized")
    config = property(lambda self: MODELS[self.name][2])

    def save(self):
        family, changes, config = MODELS[self.name]
        changes = changes | {"num_hidden_layers": 2}
        if self.name == "latent":
            model = Drafter(family, **changes).save(self.original).model
        else:
            model = make_model(family, **changes)
            model.save_pretrained(self.original)
        forms = quantize(read_tensors(self.original), config)
        for folder, tensors in zip((self.published, self.dequantized), forms, strict=True):
            model.config.save_pretrained(folder)
            model.generation_config.save_pretrained(folder)
            write_tensors(folder, tensors)
        edit_config(self.published, lambda own: own.update(quantization_config=config))
