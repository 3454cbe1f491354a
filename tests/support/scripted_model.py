"""A tiny model that says what it is told to, and whose markers are all special tokens."""

import itertools
import json

import numpy as np
from safetensors.numpy import save_file
from support.chats import TEMPLATES
from support.worded_model import TINY_CONFIG
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from lockstep import SamplingParams

ENDS = ["<|im_end|>", "<|eot_id|>", "</s>", "<｜end▁of▁sentence｜>", "<|end_of_text|>"]
ENDS += ["<|return|>", "<|user|>", "<|observation|>", "<|endoftext|>"]
MARKERS = ["<tool_response>", "<think>", "</think>", "<tool_call>", "</tool_call>", "<|tool_call|>"]
MARKERS += ["<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", "<|im_start|>"]
MARKERS += [
    f"<｜tool▁{name}｜>" for name in "calls▁begin calls▁end call▁begin call▁end sep".split()
]
MARKERS += ["<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>", "<|call|>"]
MARKERS += ["<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>", "<|/tool_call|>"]
MARKERS += [f"<|tool_call{name}_begin|>" for name in ("s_section", "", "_argument")]
MARKERS += ["<|tool_call_end|>", "<|tool_calls_section_end|>"]
MARKERS += ["<function_calls>", "</function_calls>"]

# Each piece is one token, which the tokenizer never makes of a text unless it is a marker.
CALLING = ["<think>", "\nI need", " a forecast.\n", "</think>", "\n\nLet me", " look.\n"]
CALLING += ["<tool_call>", '\n{"name":"wea', 'ther","arguments":{"city":"Z', 'ürich"}}\n']
CALLING += ["</tool_call>", "\n<tool", '_call>\n{"name": "weather", ', '"arguments": {"city"']
CALLING += [': "Bern"}}\n</tool', "_call>"]
ANSWERING = ["<th", "ink>\nNow I know.\n</", "think>\n\nIt is", " sunny."]
# A logit_bias for its first piece begins this one. As in the first gpt-oss, <|call|> is no EOS.
HARMONY = ["<|channel|>", "analysis", "<|message|>", "I need a", " forecast.", "<|end|>"]
HARMONY += ["<|start|>", "assistant<|chan", "nel|>commentary<|message|>Let me"]
HARMONY += [" look.<|end|><|start|>assistant to", "=functions.weather<|channel|>commentary "]
HARMONY += ["<|constrain|>", 'json<|message|>{"city":', '"Bern"}', "<|call|>", "A made-up result"]


def _tokenizer():
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    pieces = [piece for piece in CALLING + ANSWERING + HARMONY if piece not in MARKERS]
    spellings = sorted(as_bytes.alphabet()) + [as_bytes.pre_tokenize_str(p)[0][0] for p in pieces]
    tokenizer = Tokenizer(models.BPE({text: id for id, text in enumerate(spellings)}, []))
    tokenizer.pre_tokenizer, tokenizer.decoder = as_bytes, decoders.ByteLevel()
    tokenizer.add_special_tokens(ENDS + MARKERS)
    return tokenizer


TOKENIZER = _tokenizer()
SIZE = TOKENIZER.get_vocab_size()
ID_OF = {TOKENIZER.decode([id], skip_special_tokens=False): id for id in range(SIZE)}


def _weights(width):
    """A token of a script is followed by the next. Any other begins a script: ANSWERING if
    attention, which is uniform, finds a tool's response in the prompt, and else CALLING."""
    layer = {f"self_attn.{name}_proj": np.zeros((16, width)) for name in "qkv"}
    layer |= {f"mlp.{name}_proj": np.zeros((16, width)) for name in ("gate", "up")}
    layer |= {name: np.zeros((width, 16)) for name in ("self_attn.o_proj", "mlp.down_proj")}
    layer |= {f"{name}_layernorm": np.ones(width) for name in ("input", "post_attention")}
    layer["self_attn.v_proj"][0, ID_OF["<tool_response>"]] = 1
    layer["self_attn.o_proj"][-1, 0] = 0.1
    head = np.zeros((SIZE, width))
    head[ID_OF[CALLING[0]]], head[ID_OF[ANSWERING[0]]] = 3, 2
    head[ID_OF[ANSWERING[0]], -1] = 20_000
    for script in (CALLING, ANSWERING, HARMONY):
        for piece, following in itertools.pairwise([*script, ENDS[0]]):
            head[ID_OF[following], ID_OF[piece]] = 100_000
    weights = {f"model.layers.0.{name}": value for name, value in layer.items()}
    weights |= {"model.embed_tokens": np.eye(SIZE, width), "model.norm": np.ones(width)}
    weights["lm_head"] = head
    return {f"{name}.weight": value.astype(np.float32) for name, value in weights.items()}


def save_scripted_model(folder):
    """With Qwen3's template."""
    config = {"hidden_size": 352, "head_dim": 16, "num_attention_heads": 1, "vocab_size": SIZE}
    config |= {"intermediate_size": 16, "tie_word_embeddings": False}
    config["eos_token_id"] = [ID_OF[end] for end in ENDS]
    (folder / "config.json").write_text(json.dumps(TINY_CONFIG | config))
    save_file(_weights(config["hidden_size"]), folder / "model.safetensors")
    TOKENIZER.save(str(folder / "tokenizer.json"))
    names = {"bos_token": "<|im_start|>", "eos_token": "</s>"}
    (folder / "tokenizer_config.json").write_text(json.dumps(names))
    (folder / "chat_template.jinja").write_text((TEMPLATES / "qwen3.jinja").read_text())
    return folder


def saying(text, spelled_out=False, end=ENDS[0], **params):
    """Makes the model say this, with its markers as special tokens or else byte by byte."""
    pieces = list(text) if spelled_out else [text]
    return sampling(
        [id for piece in [*pieces, end] for id in TOKENIZER.encode(piece).ids], **params
    )


def sampling(tokens, **params):
    def force(output, logits):
        logits[tokens[len(output)]] = 1e9
        return logits

    settings = {"temperature": 0, "max_tokens": len(tokens), "logits_processors": [force]}
    return SamplingParams(**settings | params)
