"""DeepSeek-V3's multi-token-prediction layer in torch, since transformers' model leaves it out."""

import torch
from safetensors.torch import load_file, save_file
from support import tiny_models
from torch import nn
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3DecoderLayer

# Three tokens dwarf the others, so that even a random model's drafts are often right.
FEW_TOKENS = dict.fromkeys((5, 6, 7), 30.0)


class MtpLayer(DeepseekV3DecoderLayer):
    """Its tensors have the names that checkpoints give them."""

    def __init__(self, config):
        super().__init__(config, config.num_hidden_layers)
        width, eps = config.hidden_size, config.rms_norm_eps
        self.embed_tokens = nn.Embedding(config.vocab_size, width)
        self.enorm = nn.RMSNorm(width, eps)
        self.hnorm = nn.RMSNorm(width, eps)
        self.eh_proj = nn.Linear(2 * width, width, bias=False)
        self.shared_head = nn.Module()
        self.shared_head.norm = nn.RMSNorm(width, eps)
        self.shared_head.head = nn.Linear(width, config.vocab_size, bias=False)


class Drafter:
    """A tiny model with a random layer of that kind."""

    def __init__(self, name="deepseek-v3", **changes):
        self.model = tiny_models.make_model(name, **changes)
        self.layer = MtpLayer(self.model.config).eval()
        tiny_models.randomize(self.layer)

    def layer_tensors(self):
        prefix = f"model.layers.{self.model.config.num_hidden_layers}."
        return per_expert(self.layer.state_dict(prefix=prefix))

    def save(self, folder):
        self.model.save_pretrained(folder)
        path = folder / "model.safetensors"
        tensors = load_file(path) | self.layer_tensors()
        save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
        return self

    @torch.no_grad()
    def logprobs(self, tokens):
        """Row t predicts token t + 2."""
        outputs = self._outputs(tokens[1:], self._hidden_states(tokens[:-1]))
        return self.layer.shared_head.head(outputs).double().log_softmax(-1)

    @torch.no_grad()
    def greedy_drafts(self, tokens, count, logit_bias):
        hidden, drafts = self._hidden_states(tokens[:-1]), []
        for _ in range(count):
            last = self._outputs(tokens[1:] + drafts, hidden)[-1]
            logits = self.layer.shared_head.head(last)
            logits[list(logit_bias)] += torch.tensor(list(logit_bias.values()))
            drafts.append(int(logits.argmax()))
            hidden = torch.cat([hidden, last[None]])
        return drafts

    def _hidden_states(self, tokens):
        return self.model.model(torch.tensor([tokens])).last_hidden_state[0]

    def _outputs(self, next_tokens, hidden):
        layer, length = self.layer, len(next_tokens)
        embeddings = layer.embed_tokens(torch.tensor(next_tokens))
        joined = layer.eh_proj(torch.cat([layer.enorm(embeddings), layer.hnorm(hidden)], -1))[None]
        rotation = self.model.model.rotary_emb(joined, torch.arange(length)[None])
        causal = torch.full((1, 1, length, length), -torch.inf).triu(1)
        outputs = layer(joined, attention_mask=causal, position_embeddings=rotation)
        return layer.shared_head.norm(outputs[0])


def per_expert(tensors):
    """A state dict's fused experts, in the spelling of checkpoints."""
    result = {}
    for name, tensor in tensors.items():
        stem, _, leaf = name.rpartition(".")
        if not stem.endswith(".experts"):
            result[name] = tensor
            continue
        parts = ["gate_proj", "up_proj"] if leaf == "gate_up_proj" else [leaf]
        for expert, matrix in enumerate(tensor):
            for part, rows in zip(parts, matrix.chunk(len(parts)), strict=True):
                result[f"{stem}.{expert}.{part}.weight"] = rows
    return result
