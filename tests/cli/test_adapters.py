"""The flags and the key for adapters. tests/models/test_lora.py checks their arithmetic."""

import shutil
from pathlib import Path

import pytest
from support import tiny_adapters, tiny_models
from support.cli import from_jsonl, generate, lockstep, to_jsonl

GREEDY = "--temperature 0 --max-tokens 4 --logprobs 0".split()


@pytest.fixture(scope="module")
def adapters(model, tmp_path_factory):
    """A folder with the adapters "a" and "b"."""
    folder = tmp_path_factory.mktemp("adapters")
    config = tiny_adapters.CONFIGS["attention"]
    tiny_adapters.save_adapters(tiny_models.load_model(model), folder, {"a": config, "b": config})
    return folder


def test_a_row_or_the_flag_picks_one(model, adapters):
    flags = ["-m", model, *GREEDY, "--lora-modules", f"a={adapters}/a", f"b={adapters}/b"]
    rows = [{"prompt": "Hi", "lora": name} for name in (None, "a", "b", "", "c", 1)]

    def outputs(*more):
        *good, unknown, mistyped = generate(rows, *flags, *more, status=1)
        assert "line 5" in unknown["error"] and "a, b" in unknown["error"]
        assert "lora: expected a string" in mistyped["error"]
        return [row["outputs"] for row in good]

    base, a, b, empty = outputs()
    assert base == empty and base != a != b != base
    assert outputs("--lora", "b") == [b, a, b, base]
    (one_off,) = from_jsonl(lockstep("generate", "--lora", "a", *flags, "--", "Hi").stdout)
    assert one_off["outputs"] == a


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--lora-modules folder", "expected NAME=PATH"),
        ("--lora-modules a=", "expected NAME=PATH"),
        ("--lora-modules a=x --lora-modules a=y", "the name a is given twice"),
        ("--lora-modules a=./nowhere", "nowhere"),
        ("--lora a", "there is no adapter a"),
    ],
)
def test_bad_flags(model, flags, cause):
    assert cause in lockstep("generate", "Hi", "-m", model, *flags.split(), status=2).stderr


def test_resuming_notices_a_changed_adapter_but_not_a_moved_one(model, adapters):
    Path("in.jsonl").write_text(to_jsonl([{"prompt": "Hi", "lora": "a"}] * 3))
    shutil.copytree(adapters / "a", "mine")
    job = ["generate", "-m", model, "-i", "in.jsonl", "-o", "out", "--resume", "--max-tokens", 4]
    lockstep(*job, "--lora-modules", "a=mine")
    whole = Path("out").read_bytes()
    Path("out").write_bytes(whole[:-10])

    shutil.copy(adapters / "b/adapter_model.safetensors", "mine")
    for flags, cause in [
        (["--lora-modules", "a=mine"], "the adapter a is another"),
        (["--lora-modules", f"a={adapters}/a", "b=mine"], "the adapter b is new"),
        (["--lora-modules", f"a={adapters}/a", "--lora", "a"], 'lora was "" and is now "a"'),
        ([], "an adapter is missing"),
    ]:
        assert cause in lockstep(*job, *flags, status=2).stderr
    lockstep(*job, "--lora-modules", f"a={adapters}/a")
    assert Path("out").read_bytes() == whole
