"""What a sample that moves takes along: its text, its reply, its grammar and its images."""

import json
import sys

import pytest
from support.chats import TOOLS, turn
from support.llm import run
from support.paths import BIN, ROOT
from support.tiny_vlm import IMAGE_TOKEN, random_image
from support.worded_model import TINY_CONFIG

from lockstep import LLM, SamplingParams

LONG = {"n": 48, "seed": 3, "min_tokens": 100, "max_tokens": 200, "logprobs": 1}


def moved_samples(model, ask, **options):
    """Checks that they are those of one replica. A request may end before its replica is asked."""
    with LLM(model, threads=1, **options) as llm:
        (expected,) = ask(llm)
    with LLM(model, threads=1, data_parallel_size=2, **options) as llm:
        for _ in range(20):
            (output,) = ask(llm)
            assert output.outputs == expected.outputs
            if llm.stats()["moved_samples"] > 0:
                return output.outputs
    pytest.fail("no sample has moved")


def test_text_stop_strings_and_replies(scripted):
    """With dummy weights it says random bytes and markers."""
    params = SamplingParams(**LONG, stop=["<|end|>", "\nI need", "ab"])
    chat = [turn("user", "Rain?")]
    samples = moved_samples(
        scripted, lambda llm: llm.chat(chat, params, False, tools=TOOLS), load_format="dummy"
    )
    assert {sample.stop_reason for sample in samples} >= {"<|end|>", "\nI need", None}
    assert all(sample.parsed for sample in samples)


def test_a_grammar(scripted):
    params = SamplingParams(**LONG, structured_outputs={"regex": "([a-c]{7}é[0-9]){20}"})
    samples = moved_samples(
        scripted, lambda llm: llm.generate("Go", params, False), load_format="dummy"
    )
    assert all(sample.text[7::9] == "é" * 20 for sample in samples)


def test_an_image(vlm):
    params = SamplingParams(**LONG, ignore_eos=True, logit_bias={IMAGE_TOKEN: -100})
    prompt = {"prompt": "<image>What?", "multi_modal_data": {"image": random_image(30, 30)}}
    moved_samples(vlm, lambda llm: llm.generate(prompt, params, False))


@pytest.fixture
def shape(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(TINY_CONFIG))
    return ["--shape", tmp_path, "--rounds", 1]


def test_the_benchmark_of_stragglers_moves_samples_and_gets_equal_bytes(shape):
    small = ["--groups", 1, "--tokens", 128, "--lockstep", BIN / "lockstep"]
    assert (
        "Samples that moved"
        in run(sys.executable, ROOT / "bench/stragglers.py", *shape, *small).stdout
    )


def test_the_benchmark_of_scheduling_finds_it_to_be_a_part_of_the_time(shape):
    table = run(sys.executable, ROOT / "bench/scheduling.py", *shape, "--requests", 1000).stdout
    (row,) = (line for line in table.splitlines() if "in scheduling" in line)
    assert 0 < float(row.split("|")[2]) < 100
