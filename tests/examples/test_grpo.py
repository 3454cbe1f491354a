"""The trainers in examples/ run on a tiny model, and in the long tier the default model learns."""

import json
import re

import pytest
from support.llm import run, torchrun_command
from support.paths import DEFAULT_MODEL, PACKAGES, ROOT
from support.server import serving

ENVIRONMENT = {
    "PYTHONPATH": f"{PACKAGES}:{ROOT / 'examples'}",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "TRL_EXPERIMENTAL_SILENCE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}


def output_of(ranks, script, *arguments):
    command = torchrun_command(ranks, ROOT / script, *arguments)
    return run(*command, env=ENVIRONMENT, timeout=1800).stdout


def fsdp_reports(*arguments, script="examples/grpo_fsdp.py"):
    lines = output_of(2, script, *arguments).splitlines()
    return [json.loads(line) for line in lines if line.startswith("{")]


def test_the_fsdp_example_scores_what_the_engine_sampled(worded):
    reports = fsdp_reports("--model", worded, "--steps", 2)
    assert [report["step"] for report in reports] == [1, 2]
    # bfloat16 weights have 8 bits; other weights or positions would be off by about 1.
    assert all(0 < report["mean_logprob_gap"] < 0.05 for report in reports)


@pytest.mark.long
def test_the_fsdp_example_learns(default_model):
    rewards = [report["reward"] for report in fsdp_reports("--model", default_model)]
    print(f"rewards: {rewards}")
    assert sum(rewards[-5:]) / 5 > max(0.8, rewards[0] + 0.4)


@pytest.mark.long
def test_the_benchmark_runs_both_rollouts(worded):
    reports = fsdp_reports("--model", worded, "--steps", 2, script="bench/rl_step.py")
    assert [report["step"] for report in reports] == [1, 2, 1, 2]


def trl_rewards(ranks, model, steps, folder, *arguments):
    options = ["--model", model, "--steps", steps, "--output-dir", folder, *arguments]
    output = output_of(ranks, "examples/grpo_trl.py", *options)
    return [float(value) for value in re.findall(r"last_word/mean': '?([\d.]+)", output)]


def trl_rewards_with_a_server(model, steps, folder):
    with serving(model, "--enable-control", "--load-format", "dummy", "--seed", 0) as server:
        rewards = trl_rewards(1, model, steps, folder, "--server", server.url)
        assert server.client.weight_version == steps
    return rewards


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_trl_example_trains(worded, tmp_path, ranks):
    assert len(trl_rewards(ranks, worded, 2, tmp_path)) == 2


def test_the_trl_example_trains_against_the_server(worded, tmp_path):
    assert len(trl_rewards_with_a_server(worded, 2, tmp_path)) == 2


@pytest.mark.long
def test_the_trl_example_learns_against_the_server(tmp_path):
    rewards = trl_rewards_with_a_server(DEFAULT_MODEL, 10, tmp_path)
    print(f"rewards: {rewards}")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.2
