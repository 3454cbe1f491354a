"""Small tokenizers, trained on the spot, with the pipelines of the families that we support."""

import itertools
import json
import random
import unicodedata

from text.samples import characters, random_text
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, processors, trainers
from tokenizers import normalizers as norm
from tokenizers import pre_tokenizers as pre

BEHAVIORS = ["removed", "isolated", "merged_with_previous", "merged_with_next", "contiguous"]
LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
DEEPSEEK_V3_WORDS = (
    r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+"""
    r"| ?[\p{P}\p{S}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

QWEN3_5_WORDS = (
    LLAMA3_WORDS.replace("{1,3}", "")
    .replace(r"?\p{L}+", r"?[\p{L}\p{M}]+")
    .replace(r"[^\s\p{L}", r"[^\s\p{L}\p{M}")
)


def cased_words(among="", ending="", digits="{1,3}", after_signs="/"):
    """The patterns of o200k's kind, which cut a word where its case changes."""
    upper = rf"[\p{{Lu}}\p{{Lt}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]"
    lower = rf"[\p{{Ll}}\p{{Lm}}\p{{Lo}}\p{{M}}{among}]"
    words = [
        rf"[^\r\n\p{{L}}\p{{N}}]?{word}{ending}"
        for word in (f"{upper}*{lower}+", f"{upper}+{lower}*")
    ]
    signs = rf" ?[^\s\p{{L}}\p{{N}}]+[\r\n{after_signs}]*"
    return "|".join([*words, rf"\p{{N}}{digits}", signs, r"\s*[\r\n]+|\s+(?!\S)|\s+"])


CONTRACTION = "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_WORDS = r"[\p{Han}]+|" + cased_words(r"&&[^\p{Han}]", CONTRACTION, after_signs="")


def cased_letters():
    """Hundreds of literal characters and ranges, as in V2's class of letters."""

    def is_cased(character):
        return unicodedata.category(character) in ("Lu", "Ll", "Lt")

    runs = [list(run) for cased, run in itertools.groupby(characters(0x1F000), is_cased) if cased]
    return "".join(f"{run[0]}-{run[-1]}" if len(run) > 2 else "".join(run) for run in runs)


DEEPSEEK_V2_SPLITS = [
    "[\r\n]",
    rf"\s?[{cased_letters()}]+",
    r"\s?[!-/:-~！-／：-～‘-‟　-。]+",
    r"\s+$",
    "[一-龥ࠀ-一가-퟿]+",
]
ADDED_TOKENS = [
    AddedToken("<|im_end|>", special=True),
    AddedToken("<｜User｜>", normalized=False),
    AddedToken("<think>", normalized=False),
    AddedToken("<th", normalized=False),
    AddedToken("[L]", lstrip=True, normalized=False),
    AddedToken("[R]", rstrip=True, normalized=False),
    AddedToken("[LR]", lstrip=True, rstrip=True, special=True),
    AddedToken("[W]", single_word=True, normalized=False),
    AddedToken("[N]", normalized=True),
    AddedToken("e\u0301t", normalized=True),
    AddedToken("<|endoftext|>", normalized=True, special=True),
]


def add_specials(template):
    return processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])


def isolate(*patterns):
    return [pre.Split(Regex(pattern), "isolated") for pattern in patterns]


def byte_level(splits, **parts):
    to_bytes = pre.ByteLevel(add_prefix_space=False, use_regex=False)
    return {
        "pre_tokenizer": pre.Sequence([*splits, to_bytes]),
        "decoder": decoders.ByteLevel(),
        **parts,
    }


def byte_fallback(**parts):
    to_text = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    return {
        "model": {"byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"},
        "post_processor": add_specials("<s> $A"),
        "decoder": decoders.Sequence([*to_text, decoders.Strip(" ", left=1)]),
        **parts,
    }


def metaspace(scheme, **model):
    return {
        "model": model,
        "pre_tokenizer": pre.Metaspace(prepend_scheme=scheme),
        "decoder": decoders.Metaspace(prepend_scheme=scheme),
    }


FAMILIES = {
    "llama2": byte_fallback(normalizer=norm.Sequence([norm.Prepend("▁"), norm.Replace(" ", "▁")])),
    "llama2-metaspace": byte_fallback(
        pre_tokenizer=pre.Metaspace(prepend_scheme="first", split=False)
    ),
    "llama3": byte_level(
        isolate(LLAMA3_WORDS),
        model={"ignore_merges": True},
        post_processor=processors.Sequence([processors.ByteLevel(), add_specials("<s> $A")]),
    ),
    "qwen": byte_level(isolate(LLAMA3_WORDS.replace("{1,3}", "")), normalizer=norm.NFC()),
    "qwen3.5": byte_level(isolate(QWEN3_5_WORDS), normalizer=norm.NFC()),
    "gemma": byte_fallback(
        normalizer=norm.Replace(" ", "▁"),
        pre_tokenizer=pre.Split(" ", "merged_with_previous"),
        decoder=decoders.Sequence(
            [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
        ),
    ),
    "o200k": byte_level(isolate(cased_words(ending=CONTRACTION)), model={"ignore_merges": True}),
    "kimi": byte_level(isolate(KIMI_WORDS), model={"ignore_merges": True}),
    "olmo": byte_level([pre.Split(Regex(LLAMA3_WORDS), "removed", invert=True)]),
    "deepseek-v2": byte_level([*isolate(*DEEPSEEK_V2_SPLITS), pre.Digits(individual_digits=True)]),
    "deepseek-v3": byte_level(
        isolate(r"\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+", DEEPSEEK_V3_WORDS), normalizer=norm.Sequence([])
    ),
}

PIPELINES = {
    **FAMILIES,
    "metaspace-always": metaspace("always", unk_token="<unk>", fuse_unk=True),
    "metaspace-first": metaspace("first", unk_token="<unk>"),
    "metaspace-never": metaspace("never"),
    "prefix-space": {
        "normalizer": norm.Sequence([norm.NFKC(), norm.Replace(Regex(r" {2,}"), " ")]),
        "pre_tokenizer": pre.Sequence([pre.Digits(), pre.ByteLevel(add_prefix_space=True)]),
        "post_processor": add_specials("<s> <s> $A </s>"),
    },
}


def train(folder, parts):
    """Writes folder/tokenizer.json, and returns it as `tokenizers` reads it."""
    tokenizer = Tokenizer(models.BPE())
    for name in parts.keys() - {"model"}:
        setattr(tokenizer, name, parts[name])
    is_byte_level = isinstance(parts.get("decoder"), decoders.ByteLevel)
    trainer = trainers.BpeTrainer(
        vocab_size=1000,
        special_tokens=["<unk>", "<s>", "</s>"],
        initial_alphabet=pre.ByteLevel.alphabet() if is_byte_level else [],
        limit_alphabet=256,
        show_progress=False,
    )
    rng = random.Random(0)
    tokenizer.train_from_iterator([random_text(rng) for _ in range(300)], trainer)

    file = json.loads(tokenizer.to_str())
    model = file["model"]
    model.update(parts.get("model", {}))
    if model["byte_fallback"]:
        for byte in range(256):
            model["vocab"].setdefault(f"<0x{byte:02X}>", len(model["vocab"]))
    if model["ignore_merges"]:
        del model["merges"][-300:]  # Leaves tokens that only the look-up of whole words reaches.
    tokenizer = Tokenizer.from_str(json.dumps(file))
    tokenizer.add_tokens(ADDED_TOKENS)
    tokenizer.save(str(folder / "tokenizer.json"))
    return Tokenizer.from_file(str(folder / "tokenizer.json"))
