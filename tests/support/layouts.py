"""Runs one batch job on several layouts, and compares the output files byte for byte."""

import filecmp
import json
import random
from dataclasses import dataclass

from support.cli import from_jsonl, generate, lockstep, to_jsonl
from support.kernel_sets import using
from support.paths import BUILD
from support.tiny_models import random_tokens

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
    etp: int = 1
    eplb_interval: int = 0
    redundant_experts: int = 0
    speculation: str = ""  # The default, `auto`, whose drafts depend on the times of the steps.
    drafts: int = 1
    pp: int = 1

    def always_drafts(self):
        return self.speculation in ("mtp", "ngram")

    def flags(self):
        yield from ("--tp", self.tp, "--dp", self.dp, "--pp", self.pp, "--etp", self.etp)
        yield from ("--max-num-seqs", self.batch, "--max-num-batched-tokens", self.chunk)
        yield from ("--platform", self.platform, "--threads", self.threads)
        if not self.prefix_cache:
            yield "--no-enable-prefix-caching"
        if self.cramped:
            yield from ("--kv-cache-tokens", 384)
        if self.eager:
            yield "--enforce-eager"
        if self.eplb_interval:
            yield from ("--enable-eplb", "--eplb-interval", self.eplb_interval)
            yield from ("--num-redundant-experts", self.redundant_experts)
        if self.speculation:
            yield from ("--speculative-method", self.speculation)
        if self.always_drafts():
            yield from ("--num-speculative-tokens", self.drafts)

    def check_counters(self, stats):
        """What the layout is meant to provoke really happened, and nothing else did."""
        assert (stats["preemptions"] > 0) == (self.cramped and self.batch > 1)
        assert (stats["cached_tokens"] > 0) == self.prefix_cache
        # A prompt is also cut where a state is kept, where a window's blocks run short, and to fill
        # the stages of a pipeline.
        is_short = stats["peak_window_tokens"] and self.cramped
        if not (stats["peak_recurrent_states"] or is_short or self.pp > 1):
            assert (stats["prefill_chunks"] > 0) == (self.chunk < 4096)
        assert len(stats["requests_per_replica"]) == self.dp
        assert min(stats["requests_per_replica"]) > 0
        if self.speculation:
            assert (stats["accepted_drafts"] > 0) == self.always_drafts()
            assert (stats["rejected_drafts"] > 0) == self.always_drafts()
        assert (stats["rebalances"] > 0) == bool(self.eplb_interval)
        assert (stats["moved_experts"] > 0) == bool(self.eplb_interval)
        if self.batch == 1:
            assert stats["steps"] >= stats["generated_tokens"] - stats["accepted_drafts"]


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


def check_layouts(model, dtype, kernel_set, layouts, folder, rows=None, flags=()):
    rows = rows or varied_rows(ROWS)
    (folder / "in.jsonl").write_text(to_jsonl(rows))
    env = using(kernel_set) | {"LOCKSTEP_PLUGIN_PATH": str(BUILD / "tests/platforms")}

    def run(layout, name):
        files = ("-i", folder / "in.jsonl", "-o", folder / name, "--stats", folder / "stats.json")
        options = ("-m", model, "--dtype", dtype, "--seed", 5, *layout.flags(), *flags)
        lockstep("generate", *files, *options, "--overwrite", env=env, timeout=900)
        layout.check_counters(json.loads((folder / "stats.json").read_text()))
        return folder / name

    first = run(Layout(speculation="none"), "first.jsonl")
    assert len(from_jsonl(first.read_text())) == len(rows)
    for layout in layouts:
        assert filecmp.cmp(first, run(layout, "other.jsonl"), shallow=False), layout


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
