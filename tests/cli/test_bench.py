"""`bench engine` on the CPU."""

import json
import math
from pathlib import Path
from statistics import NormalDist, median

import pytest
from support.cli import lockstep
from support.paths import ROOT

HIDDEN, MLP, VOCABULARY = 32, 48, 500
BODY = HIDDEN * (32 + 16 + 16 + 32 + 3 * MLP) + 3 * HIDDEN
HEAD = VOCABULARY * HIDDEN
LONG_JOBS = ["decode4096", "reasoning", "agent", "long"]


@pytest.fixture
def tiny_shape():
    """One layer, with two query heads and one KV head of 16."""
    config = json.loads((ROOT / "bench/shapes/smollm2-135m/config.json").read_text())
    config |= {"hidden_size": HIDDEN, "intermediate_size": MLP, "vocab_size": VOCABULARY}
    config |= {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    Path("config.json").write_text(json.dumps(config))
    return ["-m", ".", "--repeats", 1]


def bench(*args):
    report = lockstep("bench", "engine", "--load-format", "dummy", "--json", *args).stdout
    return json.loads(report)


def test_the_samples_of_reasoning_have_log_normal_lengths():
    lengths = bench("--list")["reasoning"]["lengths"]
    deviations = [NormalDist().inv_cdf((i + 0.5) / 64) for i in range(64)]
    sigma = math.log(4096 / 512) / deviations[-1]
    assert sorted(lengths) == [round(512 * math.exp(sigma * z)) for z in deviations]
    assert (median(lengths), max(lengths)) == (512, 4096)
    assert all(min(lengths[i : i + 8]) < 512 < max(lengths[i : i + 8]) for i in range(0, 64, 8))


def least_seconds(job, limits):
    """It follows each stream, and names a token by who shares it, so that sets do the sharing."""
    streams = [[("system", i) for i in range(job["system_tokens"])] for _ in job["lengths"]]
    known, seconds = set(), 0

    def step(running):
        rows = {token for tokens in running for token in tokens} - known
        cached = {token for tokens in running for token in tokens} & known
        known.update(rows)
        flops = 2 * len(rows) * BODY + 2 * len({tokens[-1] for tokens in running}) * HEAD
        flops += 4 * 32 * sum(position + 1 for _, position in rows)
        read = 2 * (BODY + HEAD) + len(cached) * 2 * 16 * 2
        return max(flops / limits["flops"], read / limits["bytes_per_second"])

    for _ in range(job["turns"]):
        for i, tokens in enumerate(streams):
            prompt = f"prompt {i // job['samples']}"
            tokens += [(prompt, len(tokens) + j) for j in range(job["prompt_tokens"])]
        for drawn in range(job["new_tokens"]):
            running = [i for i, length in enumerate(job["lengths"]) if length > drawn]
            taken = step([streams[i] for i in running])
            seconds += taken if drawn or not job["times_only_decoding"] else 0
            for i in running:
                streams[i].append((i, len(streams[i])))
    return seconds


def test_the_long_workloads_do_their_work_beside_its_roofline(tiny_shape):
    flags = ["--workloads", ",".join(LONG_JOBS), "--scale", 0.25]
    jobs, report = bench("--list", *flags), bench(*tiny_shape, *flags)
    results = report["workloads"]
    assert list(jobs) == list(results) == LONG_JOBS and report["speculative_method"] == "none"
    for name, job in jobs.items():
        result = results[name]
        assert result["generated_tokens"] == job["turns"] * sum(job["lengths"])
        least = least_seconds(job, report["roofline"])
        # The program leaves out the half of a token by which a prompt's row attends to itself.
        assert result["roofline_seconds"] == pytest.approx(least, rel=0.005)
        if not job["times_only_decoding"]:
            assert result["roofline_share"] == pytest.approx(least / result["seconds"], rel=0.005)

    # Each turn's prompt holds the earlier replies, and the cache spares it all but a block of them.
    agent = results["agent"]
    assert agent["prompt_tokens"] == 32 * sum(256 + 32 + turn * (32 + 16) for turn in range(6))
    assert agent["computed_tokens"] <= 256 + 32 * 6 * (32 + 16 + 32)
    reasoning = results["reasoning"]
    assert reasoning["computed_tokens"] - reasoning["generated_tokens"] <= 8 * (64 + 7 * 32)
    assert results["decode4096"]["computed_tokens"] <= 8 * (32 + 32)
    ops = {(op["phase"], op["op"]): op for op in results["decode4096"]["ops"]}
    assert ops["decode", "attention"]["roofline_share"] > 0


def test_it_speculates_with_a_method_that_is_named(tiny_shape):
    flags = ["--workloads", "prefill", "--no-roofline", "--speculative-method", "ngram"]
    assert bench(*tiny_shape, *flags)["speculative_method"] == "ngram"


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--scale", 0], "--scale must be above 0"),
        (["--workloads", "prefill,agent", "--max-model-len", 2000], "agent needs 2176 tokens"),
    ],
)
def test_it_refuses_before_any_workload_runs(tiny_shape, flags, cause):
    result = lockstep("bench", "engine", "--load-format", "dummy", *tiny_shape, *flags, status=2)
    assert cause in result.stderr and "tokens/s" not in result.stderr
