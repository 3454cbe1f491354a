"""What a pipeline must do besides keeping the bits, which the tests of layouts show."""

import os
import signal

import pytest
from safetensors.torch import load_file
from support.llm import bits, request_running
from support.mtp import Drafter
from support.paths import BUILD
from support.platforms import PROMPTS, rollouts, start
from support.processes import children, is_worker
from support.tiny_models import save_model

import lockstep
from lockstep import SamplingParams

each_platform = pytest.mark.parametrize("platform", ["cpu", "strict"])


@pytest.fixture(autouse=True)
def _platforms(monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))


@each_platform
def test_an_update_reaches_both_copies_of_a_tied_matrix(platform, tmp_path):
    save_model("llama", tmp_path, tie_word_embeddings=True)
    tensors = {name: -value for name, value in load_file(tmp_path / "model.safetensors").items()}
    with start(tmp_path) as llm:
        before = bits(llm)
        llm.update_weights(tensors)
        after = bits(llm)
    with start(tmp_path, platform, pp=3) as llm:
        llm.sleep(level=1)
        llm.wake_up()
        assert bits(llm) == before != after
        llm.sleep(level=2)
        llm.update_weights(tensors)
        llm.wake_up()
        assert bits(llm) == after
        assert llm.weights_digest() == lockstep.digest(tensors, "float32")


def test_an_update_finds_each_stages_experts_where_they_have_moved(tiny):
    model = tiny("deepseek-v3")
    tensors = {name: -value for name, value in load_file(model / "model.safetensors").items()}
    with start(model) as llm:
        llm.update_weights(tensors)
        wanted = bits(llm), llm.weights_digest()
    with start(
        model, dp=2, pp=3, enable_eplb=True, eplb_interval=2, num_redundant_experts=3
    ) as llm:
        rollouts(llm)
        assert llm.stats()["moved_experts"] > 0
        llm.update_weights(tensors)
        assert (bits(llm), llm.weights_digest()) == wanted


@each_platform
def test_a_logits_processor_runs_in_the_callers_process_beside_other_requests(platform, tiny):
    callers = set()

    def negate(output, logits):
        callers.add(os.getpid())
        return -logits

    common = {"n": 4, "seed": 1, "max_tokens": 9, "logprobs": 0, "prompt_logprobs": 0}
    params = [SamplingParams(logits_processors=[negate], **common), SamplingParams(**common)] * 2
    results = []
    for layout in ({}, {"pp": 3, "tp": 2}):
        with start(tiny("qwen3"), platform, **layout) as llm:
            results.append(rollouts(llm, params=params))
    assert results[0] == results[1]
    assert callers == {os.getpid()}


def test_every_stage_reports_its_experts_routes_and_loads(tiny):
    params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, return_routed_experts=True)
    results = []
    for layout in ({"speculative_method": "none"}, {"pp": 3, "dp": 2}):
        options = {"enable_return_routed_experts": True, "enable_prefix_caching": False} | layout
        with start(tiny("deepseek-v3"), **options) as llm:
            assert len(llm.stats()["expert_load"]) == 2
            outputs = llm.generate(PROMPTS, params, use_tqdm=False)
            routes = [output.outputs[0].routed_experts.tolist() for output in outputs]
            results.append((routes, llm.stats()["expert_load"]))
    assert results[0] == results[1]


@pytest.mark.serial
@pytest.mark.parametrize("stage", [1, 2])
def test_a_stopped_stage_is_named_by_the_timeout(stage, tiny):
    with start(tiny("qwen2"), pp=3, timeout=2) as llm:
        worker = [pid for pid in children(os.getpid()) if is_worker(pid)][stage - 1]
        with request_running(llm, tokens=100) as future:
            os.kill(worker, signal.SIGSTOP)
        with pytest.raises(lockstep.EngineError, match=f"rank {stage} .pid {worker} .* stopped"):
            future.result(timeout=30)


def test_what_does_not_go_with_stages_is_refused_by_name(tiny, tmp_path):
    Drafter().save(tmp_path)
    with pytest.raises(lockstep.InvalidArgument, match="mtp does not go with pipeline_parallel"):
        start(tmp_path, pp=2, speculative_method="mtp")
    with pytest.raises(lockstep.InvalidArgument, match="is 4, but the model has only 3 layers"):
        start(tiny("llama"), pp=4)
