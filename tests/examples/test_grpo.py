"""The FSDP example runs on a tiny model, and in the long tier the default model learns."""

import json

import pytest
from support.llm import run, torchrun_command
from support.paths import PACKAGES, ROOT

ENVIRONMENT = {
    "PYTHONPATH": f"{PACKAGES}:{ROOT / 'examples'}",
    "HF_HUB_DISABLE_TELEMETRY": "1",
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
