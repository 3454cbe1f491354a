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


def fsdp_run(*arguments):
    """The reward of each step, and the digest at the end. Every gap must be 0."""
    *steps, digest = output_of(2, "examples/grpo_fsdp.py", *arguments).splitlines()
    reports = [json.loads(line) for line in steps if line.startswith("{")]
    assert [report["max_logprob_gap"] for report in reports] == [0] * len(reports)
    assert digest.startswith("the weights' digest")
    return [report["reward"] for report in reports], digest


def test_the_fsdp_example_scores_what_the_engine_sampled(worded):
    shape = "--chat --temperature 0.7 --top-k 50 --top-p 0.9 --tp 1".split()
    assert len(fsdp_run("--model", worded, "--steps", 2, *shape)[0]) == 2


@pytest.mark.long
@pytest.mark.serial
def test_the_fsdp_example_learns_the_same_weights_on_every_layout(default_model):
    (rewards, digest), other = (fsdp_run("--model", default_model, "--tp", tp) for tp in (2, 1))
    print(f"rewards: {rewards}; {digest}")
    assert len(rewards) == 20 and sum(rewards[-5:]) / 5 > max(0.8, rewards[0] + 0.4)
    assert other == (rewards, digest)


@pytest.mark.long
def test_the_benchmark_runs_both_rollouts(worded):
    reports = fsdp_reports("--model", worded, "--steps", 2, script="bench/rl_step.py")
    assert [report["step"] for report in reports] == [1, 2, 1, 2]


def trl_rewards(ranks, model, steps, folder, *arguments):
    options = ["--model", model, "--steps", steps, "--output-dir", folder, *arguments]
    output = output_of(ranks, "examples/grpo_trl.py", *options)
    gaps = re.findall(r"max_logprob_gap': '?([^',]+)", output)
    assert list(map(float, gaps)) == [0] * steps
    return [float(value) for value in re.findall(r"last_word/mean': '?([\d.]+)", output)]


def trl_rewards_with_a_server(model, steps, folder):
    with serving(model, "--enable-control", "--load-format", "dummy", "--seed", 0) as server:
        rewards = trl_rewards(1, model, steps, folder, "--server", server.url)
        assert server.client.weight_version == steps
    return rewards


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.long)])
def test_the_trl_example_trains(worded, tmp_path, ranks):
    assert (
        len(trl_rewards(ranks, worded, 2, tmp_path, *"--chat --temperature 0.7 --top-k 9".split()))
        == 2
    )


def test_the_trl_example_trains_against_the_server(worded, tmp_path):
    assert len(trl_rewards_with_a_server(worded, 2, tmp_path)) == 2


@pytest.mark.long
def test_the_trl_example_learns_against_the_server(tmp_path):
    rewards = trl_rewards_with_a_server(DEFAULT_MODEL, 20, tmp_path)
    print(f"rewards: {rewards}")
    assert sum(rewards[-3:]) / 3 > rewards[0] + 0.2
