"""What bench/compare.py asks of its peers, and how it reports. No peer is installed here."""

import json
import random
import subprocess
import sys
from collections import Counter
from dataclasses import astuple
from importlib import import_module
from pathlib import Path

import pytest
from support.paths import BIN, ROOT


@pytest.fixture
def module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    return import_module


def test_the_jobs_of_the_other_benchmarks_are_the_programs(module):
    workloads = module("harness.workloads")
    listed = workloads.read_workloads(BIN / "lockstep")
    for name, job in (workloads.JOBS | workloads.GPU_JOBS).items():
        assert astuple(listed[name])[:4] == astuple(job)


def play(steps, ubatch):
    """Follows a script as llama.cpp would. Returns the tokens that each sequence drew."""
    held, drawn = Counter(), Counter()
    for step in steps:
        assert 0 < step.rows <= ubatch
        if not step.is_prefill:
            assert [chunk.sequence for chunk in step.chunks] == list(range(step.rows))
        for chunk in step.chunks:
            assert chunk.position == held[chunk.sequence]
            held[chunk.sequence] += chunk.rows
            drawn[chunk.sequence] += chunk.draws
        for verb, *sequences in map(str.split, step.afterwards):
            source, target = int(sequences[0]), int(sequences[-1])
            if verb == "copy":
                held[target], drawn[target] = held[source], drawn[source]
            else:
                del held[source]
    return drawn


@pytest.mark.parametrize("seed", range(4))
def test_llama_cpps_scripts_do_each_job_and_nothing_twice(module, seed):
    script, draw = module("comparison.llama_script"), random.Random(seed)
    scale = draw.uniform(0.01, 0.5) if seed else 1
    for work in module("harness.workloads").read_workloads(BIN / "lockstep", scale).values():
        ubatch = draw.choice([256, 512, 1024])
        steps = script.steps_of(work, ubatch)
        assert sorted(play(steps, ubatch).values()) == sorted(work.turns * n for n in work.lengths)
        turn = work.prompts * work.prompt_tokens + sum(work.lengths)
        rows = work.system_tokens + work.turns * turn - work.streams
        assert sum(step.rows for step in steps) == rows

        # A pilot's steps stand for all the rows that count.
        whole, pilot = script.counted(work, steps), script.sampled(work, steps)
        weighed = sum(steps[i].rows * weight for i, weight in pilot.items())
        assert weighed == pytest.approx(sum(steps[i].rows for i in whole))
        assert set(pilot) <= set(whole) and len(pilot) <= 24


@pytest.mark.parametrize(
    ("workload", "variant", "features", "ratio", "verdict"),
    [
        ("rollout", "bf16", "AVX2, AVX512F, AVX512_BF16", 3, "3.5x, missed"),
        ("rollout", "avx2", "AVX2, AVX512F, AVX512_BF16", 3, "2.2x, met"),
        ("agent", "bf16", "AVX2", 3, "3x, met"),
        ("agent", "bf16", "AVX2, AVX512F", 3, ""),
        ("long", "int8", "AVX2", 3, ""),
        ("start", "bf16", "AVX2", 2, "1.5x, missed"),
    ],
)
def test_a_ratio_is_judged_by_its_cpus_target(module, workload, variant, features, ratio, verdict):
    results = module("comparison.results")
    ours = results.Side("Lockstep", "", "", [ratio], None)
    peer = results.Side("llama.cpp", "", "", [1], None)
    result = results.Result("smollm2-135m", variant, workload, ours, peer, f"CPU ({features})")
    assert module("comparison.cpu_targets").verdict(result) == verdict


def test_it_saves_a_small_comparison_and_reports_it_again():
    config = json.loads((ROOT / "bench/shapes/smollm2-135m/config.json").read_text())
    Path("config.json").write_text(json.dumps(config | {"num_hidden_layers": 1, "vocab_size": 500}))
    command = [sys.executable, ROOT / "bench/compare.py", "--results", "results.json"]
    flags = ["--lockstep", BIN / "lockstep", "--shapes", ".", "--scale", "0.02", "--rounds", "1"]
    flags += ["--threads", "1", "--layouts", "neighbour", "--precisions", "bf16", "--peers"]
    table = subprocess.check_output([*command, *flags], text=True, timeout=120)
    [result] = json.loads(Path("results.json").read_text())
    assert (result["workload"], result["scale"]) == ("rollout", 0.02)
    assert f"| {result['ours']['roofline_share']:.0%} |" in table
    assert subprocess.check_output([*command, "--redraw"], text=True, timeout=120) == table
