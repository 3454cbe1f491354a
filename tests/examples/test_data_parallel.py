"""examples/data_parallel.py under torchrun."""

import pytest
from support.cli import from_jsonl
from support.llm import finish, torchrun, torchrun_command
from support.paths import ROOT
from support.processes import children, family, is_alive, running, wait_until
from support.tiny_models import save_model
from text.pipelines import FAMILIES, train

from lockstep import LLM, SamplingParams

EXAMPLE = ROOT / "examples/data_parallel.py"


def assert_prints_what_one_rank_generates(printed, model, prompts, replicas):
    with LLM(model) as llm:
        outputs = llm.generate(prompts, SamplingParams(temperature=0.8, top_p=0.95, seed=0))
    assert sorted(from_jsonl(printed), key=lambda row: prompts.index(row["prompt"])) == [
        {"rank": index % replicas, "prompt": output.prompt, "text": output.outputs[0].text}
        for index, output in enumerate(outputs)
    ]


def test_a_dense_model_with_an_empty_share(worded):
    prompts = ["The capital of France is", "One, two,"]
    printed = torchrun(3, EXAMPLE, "--model", worded, "--tp", 2, *prompts).stdout
    assert_prints_what_one_rank_generates(printed, worded, prompts, replicas=3)


def wait_for_ranks(launcher, count):
    seen = set()

    def all_seen_or_ended():
        seen.update(pid for leader in children(launcher.pid) for pid in family(leader))
        return len(seen) >= count or launcher.poll() is not None

    wait_until(all_seen_or_ended)
    return seen


@pytest.mark.parametrize(
    "mode", [[], pytest.param(["--enforce-eager"], marks=pytest.mark.long)], ids=["graph", "eager"]
)
def test_deepseek_on_eight_ranks_ends_cleanly(mode, tmp_path):
    size = train(tmp_path, FAMILIES["deepseek-v2"]).get_vocab_size()
    save_model("deepseek-v2", tmp_path, vocab_size=size)
    prompts = ["Why is the sky blue?", "天空为什么是蓝色的？" * 20, "1 12 123"]
    arguments = ["--model", tmp_path, "--tp", 4, "--etp", 2, *mode, *prompts]
    with running(torchrun_command(2, EXAMPLE, *arguments)) as launcher:
        ranks = wait_for_ranks(launcher, 8)
        printed, log = finish(launcher)
    assert len(ranks) >= 8 and not any(map(is_alive, ranks))
    assert "error" not in log
    assert_prints_what_one_rank_generates(printed, tmp_path, prompts, replicas=2)
