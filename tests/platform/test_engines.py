"""Engines on torch:cpu, or on LOCKSTEP_TEST_PLATFORM, against the built-in platform."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file
from support import tiny_adapters, tiny_models, tiny_vlm
from support.llm import request_running
from support.mtp import FEW_TOKENS, Drafter
from support.paths import LONG
from support.platforms import assert_close, rollouts, rollouts_of, start
from support.processes import children, is_worker

import lockstep
from lockstep import SamplingParams

PLATFORM = os.getenv("LOCKSTEP_TEST_PLATFORM", "torch:cpu")
FAMILIES = ["llama-biases", "qwen2", "qwen3", "deepseek-v2-groups", "qwen3-moe", "granite-moe"]
FAMILIES += ["gemma2", "gpt-oss", "qwen3-next"]


def test_the_default_model_on_one_rank_and_on_two(default_model):
    prompts = ["The capital of France is", "def fibonacci(n):\n    " * 12]
    with start(default_model) as llm:
        wanted = rollouts(llm, prompts)
    for tp in (1, 2):
        with start(default_model, PLATFORM, tp=tp) as llm:
            assert_close(rollouts(llm, prompts), wanted, f"SmolLM2 at TP {tp}")


@pytest.mark.parametrize("name", tiny_models.CONFIGS if LONG else FAMILIES)
def test_each_family(name, tiny):
    assert_close(rollouts_of(tiny(name), PLATFORM), rollouts_of(tiny(name)), name)


BALANCING = {"enable_eplb": True, "eplb_interval": 2, "num_redundant_experts": 3}


@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"dp": 2, "tp": 2, "etp": 2} | BALANCING,
        {"pp": 2, "tp": 2},
        pytest.param({"tp": 3}, marks=pytest.mark.long),
        pytest.param({"tp": 6, "etp": 3}, marks=pytest.mark.long),
        pytest.param({"dp": 3} | BALANCING, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_deepseek_with_parallel_experts(layout, tiny):
    with start(tiny("deepseek-v3"), PLATFORM, **layout) as llm:
        assert_close(rollouts(llm), rollouts_of(tiny("deepseek-v3")), f"DeepSeek-V3 on {layout}")
        assert (llm.stats()["moved_experts"] > 0) == ("enable_eplb" in layout)


def test_updates_sleep_and_wake_on_two_ranks(tiny):
    folder = tiny("deepseek-v2")
    tensors = {name: -value for name, value in load_file(folder / "model.safetensors").items()}
    with start(folder) as llm:
        before = rollouts(llm)
        llm.update_weights(tensors)
        after = rollouts(llm)
    assert after != before

    with start(folder, PLATFORM, tp=2) as llm:
        llm.sleep(level=1)
        llm.wake_up()
        assert_close(rollouts(llm), before)
        llm.sleep(level=2)
        llm.wake_up()
        with pytest.raises(lockstep.NotServing):
            rollouts(llm)
        llm.update_weights(tensors)
        assert llm.weights_digest() == lockstep.digest(tensors, "float32")
        assert_close(rollouts(llm), after)


@pytest.mark.parametrize("options", [{}, {"quantization": "int8"}], ids=str)
def test_bfloat16_and_int8_store_the_same_weights_and_come_close(options, tiny):
    scores, digests = [], []
    for platform in ("cpu", PLATFORM):
        with start(tiny("qwen3"), platform, dtype="bfloat16", **options) as llm:
            scores.append(prompt_scores(llm))
            digests.append(llm.weights_digest())
    with start(tiny("qwen3")) as llm:
        exact = prompt_scores(llm)
    built_in, own = ((found - exact).abs().mean() for found in scores)
    assert digests[0] == digests[1]
    assert own < 1.5 * built_in


def prompt_scores(llm):
    scoring = SamplingParams(max_tokens=0, logprobs=0, prompt_logprobs=0)
    return torch.tensor([value for _, value in rollouts(llm, params=scoring)])


def on_both(folder, run, **options):
    results = []
    for platform in (PLATFORM, "cpu"):
        with start(folder, platform, **options) as llm:
            results.append(run(llm))
    assert_close(*results)


def test_drafts_penalties_and_a_processor(tmp_path):
    Drafter().save(tmp_path)
    common = {"max_tokens": 20, "ignore_eos": True, "logprobs": 0, "prompt_logprobs": 0, "seed": 1}
    params = [
        SamplingParams(temperature=0, logit_bias=FEW_TOKENS, **common),
        SamplingParams(repetition_penalty=1.3, frequency_penalty=0.5, top_k=9, **common),
        SamplingParams(logits_processors=[lambda output, logits: -logits], **common),
        SamplingParams(min_p=0.1, **common),
    ]

    def run(llm):
        scores = rollouts(llm, params=params)
        assert llm.stats()["accepted_drafts"] > 0
        return scores

    on_both(tmp_path, run, speculative_method="mtp", num_speculative_tokens=2)


def test_adapters_in_one_batch(tiny, tmp_path):
    configs = {name: tiny_adapters.CONFIGS[name] for name in ("all-linear", "patterns")}
    tiny_adapters.save_adapters(tiny_models.load_model(tiny("qwen2")), tmp_path, configs)
    choices = ["patterns", None, "all-linear", "patterns"]
    modules = {name: str(tmp_path / name) for name in configs}
    on_both(tiny("qwen2"), lambda llm: rollouts(llm, lora_request=choices), lora_modules=modules)


def test_an_image(tmp_path):
    tiny_vlm.save_vlm(tmp_path)
    prompt = {"prompt": "<image>Hi", "multi_modal_data": {"image": tiny_vlm.random_image(60, 50)}}
    on_both(tmp_path, lambda llm: rollouts(llm, [prompt]), max_model_len=None)


def test_a_dead_rank_is_named_and_nothing_hangs(tiny):
    with start(tiny("qwen2"), PLATFORM, tp=2) as llm:
        (worker,) = (pid for pid in children(os.getpid()) if is_worker(pid))
        with request_running(llm, tokens=100) as future:
            os.kill(worker, signal.SIGKILL)
        with pytest.raises(lockstep.EngineError, match=f"rank 1 .*{worker}.* died of SIGKILL"):
            future.result(timeout=30)
