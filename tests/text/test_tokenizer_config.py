"""What tokenizer_config.json changes of tokenizer.json, against AutoTokenizer."""

import json
import random

import pytest
from support.worded_model import save_worded_model
from text.pipelines import FAMILIES, train
from text.samples import SAMPLES, random_text
from transformers import AutoTokenizer

from lockstep import LLM

LLAMA = {"tokenizer_class": "LlamaTokenizerFast"}
QWEN = {"tokenizer_class": "Qwen2Tokenizer"}
GENERIC = {"tokenizer_class": "PreTrainedTokenizerFast"}
SPACED = {"content": "<pad>", "lstrip": True, "normalized": False, "__type": "AddedToken"}
REFLAGGED = {"1002": {"content": "<think>", "lstrip": True, "normalized": False, "special": True}}
TEXTS = [*SAMPLES, "x =  1", "\n\n1.", "a</s>b</s> c", " a <pad> <b>the<a><img> the"]


def save(folder, family, config, token_map=None):
    train(folder, FAMILIES[family])
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    if token_map:
        (folder / "special_tokens_map.json").write_text(json.dumps(token_map))


@pytest.mark.parametrize(
    ("family", "config", "token_map"),
    [
        ("llama2", LLAMA, None),
        ("llama2", LLAMA | {"legacy": False}, None),
        ("llama2", LLAMA | {"legacy": True, "add_bos_token": False}, None),
        ("llama2-metaspace", LLAMA | {"legacy": True, "add_prefix_space": None}, None),
        ("llama2-metaspace", LLAMA | {"add_prefix_space": False}, None),
        ("llama2", GENERIC | {"legacy": False, "add_prefix_space": False}, None),
        ("llama3", LLAMA | {"legacy": True}, None),
        ("qwen", QWEN | {"add_prefix_space": False, "split_special_tokens": False}, None),
        ("qwen", QWEN | {"extra_special_tokens": ["<b>", "<a>", "7"]}, None),
        ("llama3", GENERIC | {"additional_special_tokens": ["<b>"], "pad_token": SPACED}, None),
        ("llama3", GENERIC | {"extra_special_tokens": {"image_token": "<img>"}}, None),
        (
            "llama3",
            GENERIC | {"image_token": "<img>", "pad_token": "<a>", "eos_token": "<b>"},
            None,
        ),
        ("llama3", GENERIC, {"pad_token": "<pad>", "additional_special_tokens": ["<a>"]}),
        ("llama3", GENERIC | {"added_tokens_decoder": {}}, {"pad_token": "<pad>"}),
        ("llama3", GENERIC | {"added_tokens_decoder": REFLAGGED}, None),
    ],
    ids=str,
)
def test_settings_are_honoured(driver, tmp_path, family, config, token_map):
    save(tmp_path, family, config, token_map)
    reference = AutoTokenizer.from_pretrained(tmp_path)
    assert driver.load(folder=tmp_path)
    rng = random.Random(5)
    for text in TEXTS + [random_text(rng) for _ in range(50)]:
        ids = reference.encode(text)
        assert driver.encode(text=text, add_special=True) == ids, ascii(text)
        decoded = reference.decode(ids, skip_special_tokens=True)
        assert driver.decode(ids=ids, skip_special=True) == decoded, ascii(text)


@pytest.mark.parametrize("key", ["split_special_tokens", "add_prefix_space"])
def test_other_settings_are_refused_by_name(driver, tmp_path, key):
    save(tmp_path, "qwen", QWEN | {key: True})
    with pytest.raises(driver.Error, match=f"{key} .*in tokenizer_config.json"):
        driver.load(folder=tmp_path)


def test_get_tokenizer_has_the_same_settings(default_model, tmp_path):
    save_worded_model(tmp_path, default_model)
    save(tmp_path, "llama2", LLAMA | {"legacy": False, "extra_special_tokens": ["<a>"]})
    with LLM(tmp_path) as llm:
        tokenizer = llm.get_tokenizer()
        assert tokenizer(TEXTS)["input_ids"] == [llm.tokenize(text) for text in TEXTS]
