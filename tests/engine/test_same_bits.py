"""Output files are equal, byte for byte, however the work is laid out."""

import filecmp
import itertools
import json
import random
from dataclasses import dataclass

import pytest
from support.cli import from_jsonl, generate, lockstep, to_jsonl
from support.kernel_sets import KERNEL_SETS, using
from support.paths import BUILD
from support.tiny_models import random_tokens, save_model

ROWS = 70


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    dp: int = 1
    threads: int = 1
    batch: int = 64
    chunk: int = 4096
    prefix_cache: bool = True
    cramped: bool = False
    eager: bool = False
    platform: str = "cpu"

    def flags(self):
        yield from ("--tp", self.tp, "--dp", self.dp, "--threads", self.threads)
        yield from ("--max-num-seqs", self.batch, "--max-num-batched-tokens", self.chunk)
        yield from ("--platform", self.platform)
        if not self.prefix_cache:
            yield "--no-enable-prefix-caching"
        if self.cramped:
            yield from ("--kv-cache-tokens", 384)
        if self.eager:
            yield "--enforce-eager"

    def check_counters(self, stats):
        """What the layout is meant to provoke really happened, and nothing else did."""
        assert (stats["preemptions"] > 0) == (self.cramped and self.batch > 1)
        assert (stats["cached_tokens"] > 0) == self.prefix_cache
        assert (stats["prefill_chunks"] > 0) == (self.chunk < 4096)
        assert len(stats["requests_per_replica"]) == self.dp
        assert min(stats["requests_per_replica"]) > 0
        if self.batch == 1:
            assert stats["steps"] >= stats["generated_tokens"]


LAYOUTS = [
    Layout(threads=2, batch=1, prefix_cache=False),
    Layout(threads=3, chunk=7, eager=True),
    Layout(tp=2, cramped=True),
    Layout(tp=3, threads=2, chunk=50, prefix_cache=False, cramped=True),
    Layout(tp=4, eager=True, platform="strict"),
    Layout(tp=5, chunk=33),
    Layout(dp=2, batch=1),
    Layout(tp=2, dp=2, chunk=20, cramped=True, platform="strict"),
]


def every_layout():
    """All sizes together, each with a seeded draw of the other options."""
    draw = random.Random(0)
    for tp, dp, threads in itertools.product(range(1, 6), (1, 2), (1, 2, 3)):
        switches = (draw.random() < 0.5 for _ in range(3))
        yield Layout(tp, dp, threads, draw.choice((1, 64)), draw.choice((13, 4096)), *switches)


def varied_rows(count):
    draw = random.Random(1)
    shared = random_tokens(70, seed=0)
    styles = [
        {"temperature": 0, "logprobs": 3},
        {"n": 3, "top_p": 0.9, "logprobs": 0},
        {"top_k": 20, "min_p": 0.02, "logprobs": 0, "prompt_logprobs": 2},
        {
            "repetition_penalty": 1.3,
            "frequency_penalty": 0.5,
            "logit_bias": {"5": 2},
            "logprobs": 1,
        },
        {"min_tokens": 3, "stop_token_ids": [11, 12, 13], "logprobs": 0},
    ]
    rows = [{"prompt_token_ids": random_tokens(250, seed=1), "max_tokens": 40, "logprobs": 0}]
    for index in range(1, count):
        prefix = shared[: draw.choice((0, 32, 70))]
        prompt = prefix + random_tokens(draw.randint(1, 30), seed=index + 1)
        rows.append(
            {"prompt_token_ids": prompt, "max_tokens": draw.randint(3, 24)} | styles[index % 5]
        )
    return rows


def check_layouts(model, dtype, kernel_set, layouts, folder, rows=ROWS):
    (folder / "in.jsonl").write_text(to_jsonl(varied_rows(rows)))
    env = using(kernel_set) | {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/platforms")}

    def run(layout, name):
        files = ("-i", folder / "in.jsonl", "-o", folder / name, "--stats", folder / "stats.json")
        options = ("-m", model, "--dtype", dtype, "--seed", 5, *layout.flags())
        lockstep("generate", *files, *options, "--overwrite", env=env, timeout=900)
        layout.check_counters(json.loads((folder / "stats.json").read_text()))
        return folder / name

    first = run(Layout(), "first.jsonl")
    assert len(from_jsonl(first.read_text())) == rows
    for layout in layouts:
        assert filecmp.cmp(first, run(layout, "other.jsonl"), shallow=False), layout


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize(("name", "dtype"), [("llama", "bfloat16"), ("qwen3", "float32")])
def test_tiny_models(name, dtype, kernel_set, tmp_path):
    save_model(name, tmp_path / "model")
    check_layouts(tmp_path / "model", dtype, kernel_set, LAYOUTS, tmp_path)


def test_the_default_model(default_model, tmp_path):
    layout = Layout(tp=2, chunk=100, cramped=True)
    check_layouts(default_model, "bfloat16", KERNEL_SETS[-1], [layout], tmp_path, rows=12)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize(("name", "dtype"), [("llama", "float32"), ("qwen2", "bfloat16")])
def test_tiny_models_on_every_layout(name, dtype, kernel_set, tmp_path):
    save_model(name, tmp_path / "model")
    check_layouts(tmp_path / "model", dtype, kernel_set, every_layout(), tmp_path)


@pytest.mark.long
@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
def test_the_default_model_on_many_layouts(default_model, kernel_set, tmp_path):
    check_layouts(default_model, "bfloat16", kernel_set, LAYOUTS, tmp_path, rows=12)


def check_scoring(model, *flags, **options):
    rows = [{"prompt_token_ids": random_tokens(length, seed=3)} for length in (1, 40, 240)]
    sampling = (
        "-n 2 --temperature 0.7 --top-p 0.9 --max-tokens 30 --ignore-eos --logprobs 0".split()
    )
    sampled = generate(rows, "-m", model, *sampling, *flags, **options)
    samples = [(row["prompt_token_ids"], output) for row in sampled for output in row["outputs"]]

    whole = [{"prompt_token_ids": prompt + output["token_ids"]} for prompt, output in samples]
    scoring = "--tp 3 --max-num-batched-tokens 77 --max-tokens 0 --prompt-logprobs 0".split()
    scored = generate(whole, "-m", model, *scoring, *flags, **options)
    for (prompt, output), row in zip(samples, scored, strict=True):
        assert len(output["token_logprobs"]) == 30
        assert row["prompt_logprobs"][len(prompt) :] == output["token_logprobs"]


@pytest.mark.parametrize("kernel_set", KERNEL_SETS)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
def test_scoring_returns_the_sampled_logprobs_exactly(dtype, kernel_set, tmp_path):
    save_model("qwen2", tmp_path)
    check_scoring(tmp_path, "--dtype", dtype, env=using(kernel_set))


def test_scoring_is_exact_on_the_default_model(default_model):
    check_scoring(default_model)


def test_dummy_weights_are_the_same_on_every_layout(tmp_path):
    save_model("qwen2", tmp_path)
    (tmp_path / "model.safetensors").unlink()
    flags = ("-m", tmp_path, "--load-format", "dummy", "--seed", 1)
    assert generate(varied_rows(5), *flags, "--tp", 3) == generate(varied_rows(5), *flags)
