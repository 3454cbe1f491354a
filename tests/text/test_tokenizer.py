"""Ids and text are those of `tokenizers`."""

import functools
import json
import random
import unicodedata

import pytest
from huggingface_hub import snapshot_download
from support.paths import DEFAULT_MODEL, LONG, TRAINED_MOE
from text.pipelines import (
    BEHAVIORS,
    DEEPSEEK_V2_SPLITS,
    FAMILIES,
    PIPELINES,
    byte_level,
    isolate,
    train,
)
from text.samples import SAMPLES, characters, random_text
from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

HUB_MODELS = {"smollm2": DEFAULT_MODEL, "gpt2": "openai-community/gpt2", "granite": TRAINED_MOE}
NAMES = [*HUB_MODELS, *PIPELINES]


def sizes(quick, long):
    return [long if LONG else quick]


@pytest.fixture(scope="module")
def prepare(tmp_path_factory):
    @functools.cache
    def prepare(name):
        if name in HUB_MODELS:
            folder = snapshot_download(HUB_MODELS[name], allow_patterns=["tokenizer*.json"])
            return folder, Tokenizer.from_file(f"{folder}/tokenizer.json")
        folder = tmp_path_factory.mktemp(name)
        return folder, train(folder, PIPELINES[name])

    return prepare


@pytest.fixture
def reference(name, prepare, driver):
    """The tokenizer called `name`, which the driver has loaded too."""
    folder, tokenizer = prepare(name)
    assert driver.load(folder=folder)
    return tokenizer


def assert_same_ids(driver, reference, texts, add_special=False):
    for text in texts:
        expected = reference.encode(text, add_special_tokens=add_special).ids
        same = driver.encode(text=text, add_special=add_special) == expected
        assert same, ascii(text[:400])  # pytest would take minutes to compare long lists.


def random_texts(count):
    rng = random.Random(1)
    return SAMPLES + [random_text(rng) for _ in range(count)]


def random_ids(rng, reference):
    """A text's ids, with some lost, and others put in: bytes, added tokens and unknown ids."""
    size = reference.get_vocab_size()
    ids = []
    for token in reference.encode(random_text(rng)).ids:
        if rng.random() < 0.1:
            ids.append(rng.choice([rng.randrange(size), rng.randrange(size - 20, size + 5), 1]))
        if rng.random() < 0.95:
            ids.append(token)
    return ids


@pytest.mark.parametrize("count", sizes(400, 10000))
@pytest.mark.parametrize("name", NAMES)
def test_encoding(driver, reference, count):
    assert_same_ids(driver, reference, random_texts(count))
    assert_same_ids(driver, reference, SAMPLES, add_special=True)


@pytest.mark.parametrize("count", sizes(200, 4000))
@pytest.mark.parametrize("name", NAMES)
def test_decoding_whole_and_streamed(driver, reference, count):
    rng = random.Random(2)
    for _ in range(count):
        ids, skip = random_ids(rng, reference), rng.random() < 0.5
        expected = reference.decode(ids, skip_special_tokens=skip)
        assert driver.decode(ids=ids, skip_special=skip) == expected, ids
        assert "".join(driver.stream(prompt=[], ids=ids, skip_special=skip)) == expected, ids


@pytest.mark.parametrize("name", NAMES)
def test_a_prompt_is_refused_exactly_if_it_is_past_the_limit(driver, reference):
    runs = [run * 300 for run in ["a", " ", "=", "天", "\x04", "\U0010ffff", "<s>"]]
    for text in ["x" + text for text in random_texts(50) + runs]:
        ids = reference.encode(text).ids
        assert driver.encode_prompt(text=text, limit=len(ids)) == ids, ascii(text)
        assert driver.encode_prompt(text=text, limit=len(ids) - 1) is None, ascii(text)


@pytest.mark.parametrize("name", NAMES)
def test_output_continues_the_prompt(driver, reference):
    ids = reference.encode("Why is the sky blue?").ids
    for cut in range(len(ids)):
        pieces = driver.stream(prompt=ids[:cut], ids=ids[cut:], skip_special=True)
        assert reference.decode(ids[:cut]) + "".join(pieces) == reference.decode(ids)


@pytest.mark.parametrize("invert", [False, True])
@pytest.mark.parametrize("behavior", BEHAVIORS)
@pytest.mark.parametrize("pattern", [" ", Regex(r"\d|[^\S\n]+|^\p{Lu}"), Regex("e*")], ids=range(3))
def test_split_behaviors(driver, tmp_path, pattern, behavior, invert):
    # A marker before every word shows where the cuts are.
    steps = [pre_tokenizers.Split(pattern, behavior, invert), pre_tokenizers.Metaspace("¦")]
    reference = load_untrained(driver, tmp_path, byte_level(steps))
    assert_same_ids(driver, reference, random_texts(50))


def load_untrained(driver, folder, parts):
    """A tokenizer with no merges, whose ids are the bytes of the normalised and split text."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    for name, part in parts.items():
        setattr(tokenizer, name, part)
    tokenizer.save(str(folder / "tokenizer.json"))
    assert driver.load(folder=folder)
    return tokenizer


@pytest.mark.parametrize("end", sizes(0x32400, 0x110000))
@pytest.mark.parametrize(
    "pattern",
    [
        r"\p{L}",
        r"\p{N}",
        r"\p{M}",
        r"\p{P}",
        r"\p{S}",
        r"\p{Lu}",
        r"\p{Ll}",
        r"\s",
        r"\d",
        r"\p{Lt}\p{Lm}",
        r"\p{Lo}",
        r"\p{Han}",
    ],
)
def test_character_classes_have_the_same_unicode_version(driver, tmp_path, pattern, end):
    keep_matches = normalizers.Replace(Regex(f"[^{pattern}]+"), "")
    reference = load_untrained(driver, tmp_path, byte_level([], normalizer=keep_matches))
    text = "".join(characters(end))
    ours = reference.decode(driver.encode(text=text, add_special=False))
    assert set(ours) ^ set(keep_matches.normalize_str(text)) == set()


@pytest.mark.parametrize("pattern", DEEPSEEK_V2_SPLITS, ids=range(len(DEEPSEEK_V2_SPLITS)))
def test_deepseeks_literal_classes_match_the_same_characters(driver, tmp_path, pattern):
    drop_matches = normalizers.Replace(Regex(pattern), "")
    reference = load_untrained(driver, tmp_path, byte_level([], normalizer=drop_matches))
    assert_same_ids(driver, reference, ["".join(characters(0x1F000)), "a \n b \r\n\u3000\n"])


def test_classes_are_intersected(driver, tmp_path):
    drop_matches = normalizers.Replace(Regex(r"[\p{L}\p{M}&&[^\p{Han}a-c]]+|[!-9&&[3-?]]"), "")
    reference = load_untrained(driver, tmp_path, byte_level([], normalizer=drop_matches))
    assert_same_ids(driver, reference, ["".join(characters(0x32400))])


def test_digits_have_the_same_unicode_version(driver, tmp_path):
    steps = [pre_tokenizers.Digits(), pre_tokenizers.Metaspace("¦")]
    reference = load_untrained(driver, tmp_path, byte_level(steps))
    assert_same_ids(driver, reference, ["".join(characters(0x20000))])


@pytest.mark.parametrize("everything", sizes(False, True))
@pytest.mark.parametrize("form", ["NFC", "NFD", "NFKC", "NFKD"])
def test_normal_forms_have_the_same_unicode_version(driver, tmp_path, form, everything):
    def may_change(c):
        is_recent = (
            unicodedata.category(c) == "Cn" and c < "\U0001f000" and ord(c) % 0x10000 < 0x2000
        )
        return unicodedata.combining(c) or unicodedata.decomposition(c) or is_recent

    normalizer = getattr(normalizers, form)()
    reference = load_untrained(driver, tmp_path, byte_level([], normalizer=normalizer))
    # Each character between marks that it might pass, and taken apart so that it might compose.
    cases = [
        f"a\u0345{c}\u0334 {unicodedata.normalize('NFD', c)}"
        for c in characters()
        if c != "\n" and (everything or may_change(c))
    ]
    ours = reference.decode(driver.encode(text="\n".join(cases), add_special=False))
    pairs = zip(cases, ours.split("\n"), strict=True)
    assert [ascii(case) for case, text in pairs if text != normalizer.normalize_str(case)] == []


RUNS = [" ", "a", "\n", " \n", "7", "!", "天", "\u0301\u0323", "[R] "]


@pytest.mark.parametrize("name", ["smollm2", *FAMILIES])
def test_runs(driver, reference):
    assert_same_ids(driver, reference, [f"x{run * 1500}x" for run in RUNS])


@pytest.mark.parametrize("run", [" ", "a", "\u0301\u0323"], ids=ascii)
@pytest.mark.parametrize(
    "name",
    [
        "llama2",
        "qwen",
        *(["smollm2", "deepseek-v2", "deepseek-v3", "o200k", "kimi"] if LONG else []),
    ],
)
def test_a_run_of_a_megabyte_survives(driver, reference, name, run):
    # `tokenizers` is itself quadratic on some of these.
    text = f"x{run * (2**20 // len(run.encode()))}x"
    ids = driver.encode(text=text, add_special=False)
    expected = reference.normalizer.normalize_str(text) if name == "qwen" else text
    same = driver.decode(ids=ids, skip_special=False) == expected
    assert same


def test_a_repeated_group_outgrows_the_jit_stack(driver, tmp_path):
    reference = load_untrained(driver, tmp_path, byte_level(isolate("(?:a|bc)+")))
    assert_same_ids(driver, reference, ["abc" * 50000])


def test_tokens_that_only_the_config_lists(driver, tmp_path):
    from transformers import PreTrainedTokenizerFast

    size = train(tmp_path, FAMILIES["qwen"]).get_vocab_size()
    extra = {size + 1: {"content": "<b>", "special": True}, size: {"content": "<a>"}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"added_tokens_decoder": extra}))
    reference = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    assert driver.load(folder=tmp_path)
    ids = driver.encode(text="x<b> <a>", add_special=True)
    assert ids == reference.encode("x<b> <a>")
    assert driver.decode(ids=ids, skip_special=True) == "x <a>"
