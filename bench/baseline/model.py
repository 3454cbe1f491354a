"""A dense Qwen model with random weights, on torch's default device."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import torch
from torch import Tensor

ON_GPU = torch.cuda.is_available()
DTYPE = torch.bfloat16 if ON_GPU else torch.float32
EPSILON, ROPE_THETA = 1e-6, 1e6
SHAPES = [
    Path(__file__).resolve().parents[1] / "shapes" / name
    for name in ("qwen2.5-0.5b", "qwen3-0.6b", "qwen3-8b")
]


def set_up_torch() -> None:
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    torch.set_default_device("cuda" if ON_GPU else "cpu")


@dataclass(frozen=True)
class Shape:
    family: str  # qwen2 has a bias on QKV; qwen3 normalises queries and keys.
    hidden: int
    layers: int
    heads: int
    kv_heads: int
    head_dim: int
    mlp: int
    vocab: int
    tied: bool

    @classmethod
    def read(cls, folder: Path) -> Self:
        config = json.loads((folder / "config.json").read_text())
        hidden, heads = config["hidden_size"], config["num_attention_heads"]
        return cls(
            family=config["model_type"],
            hidden=hidden,
            layers=config["num_hidden_layers"],
            heads=heads,
            kv_heads=config["num_key_value_heads"],
            head_dim=config.get("head_dim", hidden // heads),
            mlp=config["intermediate_size"],
            vocab=config["vocab_size"],
            tied=config["tie_word_embeddings"],
        )

    @property
    def qkv_widths(self) -> list[int]:
        return [heads * self.head_dim for heads in (self.heads, self.kv_heads, self.kv_heads)]


def random_matrix(rows: int, columns: int) -> Tensor:
    return torch.empty(rows, columns, dtype=DTYPE).normal_(std=columns**-0.5)


def random_vector(size: int, centre: float) -> Tensor:
    return torch.empty(size, dtype=DTYPE).uniform_(centre - 0.25, centre + 0.25)


class Layer:
    def __init__(self, s: Shape) -> None:
        self.attention_norm, self.mlp_norm = random_vector(s.hidden, 1), random_vector(s.hidden, 1)
        self.qkv = random_matrix(sum(s.qkv_widths), s.hidden)
        self.bias = random_vector(sum(s.qkv_widths), 0) if s.family == "qwen2" else None
        self.head_norms = random_vector(2 * s.head_dim, 1) if s.family == "qwen3" else None
        self.out = random_matrix(s.hidden, s.qkv_widths[0])
        self.gate_up, self.down = random_matrix(2 * s.mlp, s.hidden), random_matrix(s.hidden, s.mlp)


class Model:
    def __init__(self, s: Shape) -> None:
        self.shape = s
        self.embedding = random_matrix(s.vocab, s.hidden)
        self.layers = [Layer(s) for _ in range(s.layers)]
        self.norm = random_vector(s.hidden, 1)
        self.head = self.embedding if s.tied else random_matrix(s.vocab, s.hidden)

    def named_tensors(self) -> dict[str, Tensor]:
        """Views of the weights, as a checkpoint names them. A tied head is left out."""
        s = self.shape
        tensors = {"model.embed_tokens.weight": self.embedding, "model.norm.weight": self.norm}
        if not s.tied:
            tensors["lm_head.weight"] = self.head
        for index, layer in enumerate(self.layers):
            parts: list[tuple[str, Sequence[str], Tensor | None, int | list[int]]] = [
                ("input_layernorm.weight", [""], layer.attention_norm, s.hidden),
                ("post_attention_layernorm.weight", [""], layer.mlp_norm, s.hidden),
                ("self_attn.{}_proj.weight", "qkv", layer.qkv, s.qkv_widths),
                ("self_attn.{}_proj.bias", "qkv", layer.bias, s.qkv_widths),
                ("self_attn.{}_norm.weight", "qk", layer.head_norms, s.head_dim),
                ("self_attn.o_proj.weight", [""], layer.out, s.hidden),
                ("mlp.{}_proj.weight", ["gate", "up"], layer.gate_up, s.mlp),
                ("mlp.down_proj.weight", [""], layer.down, s.hidden),
            ]
            for pattern, names, fused, sizes in parts:
                if fused is not None:
                    keys = [f"model.layers.{index}.{pattern.format(name)}" for name in names]
                    tensors.update(zip(keys, torch.split(fused, sizes), strict=True))
        return tensors
