"""Each family's files, with the config.json beside them, against AutoTokenizer."""

import base64
import json
import random
import shutil
import subprocess
import sys

import pytest
import tiktoken
from safetensors.numpy import save_file
from support.chats import text_files_of
from support.environments import environment, folder_of
from support.paths import GRANITE_3_3, GRANITE_4, LONG, SMOLLM3
from support.worded_model import TINY_CONFIG, tiny_weights
from text.pipelines import FAMILIES, KIMI_WORDS, train
from text.samples import SAMPLES, random_text
from transformers import AutoTokenizer

from lockstep import LLM, InvalidArgument

TEXTS = [*SAMPLES, "x =  1", "a</s>b</s> c", "camelCase HTTPServer/\n/", "漢字かなKanji漢々、〆"]


def random_texts():
    rng = random.Random(6)
    return TEXTS + [random_text(rng) for _ in range(5000 if LONG else 100)]


def assert_agrees_with_transformers(driver, folder):
    reference = AutoTokenizer.from_pretrained(folder)
    assert driver.load(folder=folder)
    added = list(reference.added_tokens_encoder)[:200]
    for text in [*random_texts(), "a".join(added), " \n".join(added)]:
        ids = reference.encode(text)
        assert driver.encode(text=text, add_special=True) == ids, ascii(text)
        for skip in (False, True):
            decoded = reference.decode(ids, skip_special_tokens=skip)
            assert driver.decode(ids=ids, skip_special=skip) == decoded, ascii(text)


def save_configs(folder, model_type, tokenizer_class, **settings):
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    settings |= {"tokenizer_class": tokenizer_class}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize("repository", [SMOLLM3, GRANITE_3_3, GRANITE_4])
def test_published_files(driver, repository):
    assert_agrees_with_transformers(driver, text_files_of(repository))


GEMMA_TOKENS = {f"{name}_token": "<unk>" for name in ("bos", "eos", "pad", "mask")}


@pytest.mark.parametrize(
    ("family", "model_type", "tokenizer_class", "settings"),
    [
        ("qwen3.5", "qwen3_5", "Qwen2Tokenizer", {"add_prefix_space": False}),
        ("qwen", "qwen3_next", "Qwen2Tokenizer", {}),
        ("gemma", "gemma2", "GemmaTokenizer", GEMMA_TOKENS),
        (
            "gemma",
            "gemma3",
            "GemmaTokenizer",
            GEMMA_TOKENS | {"extra_special_tokens": {"boi_token": "<img>"}},
        ),
        ("llama2", "mixtral", "LlamaTokenizer", {"legacy": False}),
        (
            "llama2-metaspace",
            "mistral",
            "LlamaTokenizer",
            {"legacy": True, "add_prefix_space": True},
        ),
        ("llama3", "mistral", "LlamaTokenizerFast", {}),
        ("llama2-metaspace", "mistral", "LlamaTokenizer", {"fix_mistral_regex": True}),
        ("llama2", "phi3", "LlamaTokenizer", {"legacy": False}),
        ("o200k", "phi3", "GPT2Tokenizer", {"add_prefix_space": False}),
        ("o200k", "gpt_oss", "PreTrainedTokenizerFast", {}),
        ("llama3", "glm4_moe", "PreTrainedTokenizer", {}),
        ("olmo", "olmo2", "GPT2Tokenizer", {}),
        ("olmo", "olmo3", "GPT2Tokenizer", {"bos_token": "<s>", "add_bos_token": True}),
        ("deepseek-v3", "deepseek_v3", "LlamaTokenizerFast", {"legacy": True}),
    ],
    ids=str,
)
def test_stand_ins(driver, tmp_path, family, model_type, tokenizer_class, settings):
    train(tmp_path, FAMILIES[family])
    save_configs(tmp_path, model_type, tokenizer_class, **settings)
    assert_agrees_with_transformers(driver, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("model_type", ["mistral", "smollm3"])
def test_only_mistrals_pattern_is_mended(driver, tmp_path, model_type):
    # transformers mends only a large vocabulary, and this one has the pattern in question.
    shutil.copy(f"{text_files_of(SMOLLM3)}/tokenizer.json", tmp_path)
    save_configs(tmp_path, model_type, "PreTrainedTokenizerFast", fix_mistral_regex=True)
    assert_agrees_with_transformers(driver, tmp_path)


@pytest.mark.long
@pytest.mark.parametrize(
    "name",
    ["tokenizer.model.v1", "mistral_instruct_tokenizer_240323.model.v3", "tekken_240911.json"],
)
def test_mistrals_own_vocabularies(driver, tmp_path, name):
    source = folder_of("mistral") / "mistral_common/data" / name
    if name.startswith("tekken"):
        # Without this list, transformers would need all that mistral-common imports.
        specials = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]"]
        listed = [{"rank": rank, "token_str": text} for rank, text in enumerate(specials)]
        file = json.loads(source.read_text()) | {"special_tokens": listed}
        (tmp_path / "tekken.json").write_text(json.dumps(file))
    else:
        shutil.copy(source, tmp_path / "tokenizer.model")
    save_configs(tmp_path, "mistral", "LlamaTokenizer")
    convert = "from transformers import AutoTokenizer; AutoTokenizer"
    convert += ".from_pretrained('.').save_pretrained('.')"
    subprocess.run(
        [sys.executable, "-c", convert], cwd=tmp_path, env=environment("sentencepiece"), check=True
    )
    assert_agrees_with_transformers(driver, tmp_path)


# The attributes of Kimi's own class that the advice reads.
KIMI_CLASS = """
from transformers import PreTrainedTokenizer

class TikTokenTokenizer(PreTrainedTokenizer):
    vocab_file, pat_str, special_tokens = "tiktoken.model", {pattern!r}, {specials!r}
    def get_vocab(self):
        return {{}}
"""


@pytest.mark.long
def test_the_advice_for_kimi_gives_tiktokens_ids(tmp_path, monkeypatch):
    pieces = [bytes([byte]) for byte in range(256)]
    for word in " ".join(TEXTS).encode().split(b" "):
        pieces += [(b" " + word)[start:end] for start in (0, 1) for end in range(2, 9)]
    ranks = {piece: rank for rank, piece in enumerate(dict.fromkeys(filter(None, pieces)))}
    specials = {"[BOS]": len(ranks), "<|im_end|>": len(ranks) + 1}
    lines = [f"{base64.b64encode(piece).decode()} {rank}\n" for piece, rank in ranks.items()]
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    (tmp_path / "kimi.py").write_text(KIMI_CLASS.format(pattern=KIMI_WORDS, specials=specials))
    save_configs(
        tmp_path,
        "",
        "TikTokenTokenizer",
        auto_map={"AutoTokenizer": ["kimi.TikTokenTokenizer", None]},
    )
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    save_file(tiny_weights(), tmp_path / "model.safetensors")

    with LLM(tmp_path) as llm, pytest.raises(InvalidArgument, match=r"no tokenizer\.json") as error:
        llm.tokenize("a")
    monkeypatch.setenv("HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", "")
    advice = str(error.value).split("in Python: ")[1]
    subprocess.run([sys.executable, "-c", advice], cwd=tmp_path, check=True)
    reference = tiktoken.Encoding(
        "kimi", pat_str=KIMI_WORDS, mergeable_ranks=ranks, special_tokens=specials
    )
    with LLM(tmp_path) as llm:
        for text in TEXTS:
            assert llm.tokenize(text) == reference.encode(text, allowed_special="all"), ascii(text)
