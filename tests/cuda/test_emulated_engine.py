"""What an engine on the emulator asks of its device, and how it meets trouble."""

import os
import signal
from collections import Counter

import pytest
from safetensors.torch import load_file
from support import tiny_models
from support.cli import generate, lockstep, plan
from support.llm import request_running
from support.platforms import rollouts, start
from support.processes import children, is_worker

import lockstep as package

MODEL = "qwen3-yarn"


def calls_of_a_job(model, tokens, log, *flags):
    """What the emulator logs, less the start's own check."""
    log.unlink(missing_ok=True)
    rows = [{"prompt_token_ids": [5, 6, 7], "n": 3}]
    sampling = ("--max-tokens", tokens, "--ignore-eos", "--top-p", 0.9, "--logprobs", 2)
    generate(rows, "-m", model, *sampling, *flags, env={"LOCKSTEP_EMULATOR_LOG": str(log)})
    return Counter(log.read_text().splitlines())


def calls_of_a_decode_step(model, folder, *flags):
    """The difference between two jobs, in which the longer also takes another KV block."""
    short, long = (calls_of_a_job(model, n, folder / "log", *flags) for n in (15, 35))
    assert not short - long
    return {call: count / 20 for call, count in (long - short).items()}


def kernels_in(calls):
    return sum(int(call[6:]) * count for call, count in calls.items() if call.startswith("graph"))


@pytest.mark.parametrize(("name", "per_layer"), [(MODEL, 9), ("qwen3-moe", 13)])
def test_a_decode_step_is_two_graphs_and_waits_only_for_the_step_before(
    name, per_layer, emulator, tmp_path
):
    layers = 2
    tiny_models.save_model(name, tmp_path / "model", num_hidden_layers=layers)
    calls = calls_of_a_decode_step(tmp_path / "model", tmp_path, *emulator)
    print(f"{name}: {calls}")
    graphs = [call for call in calls if call.startswith("graph")]
    assert sum(calls[call] for call in graphs) == 2
    # Besides the layers, the body has six kernels and the head five.
    assert kernels_in(calls) <= per_layer * layers + 11
    # Nothing else happens, and each wait has the next step's two graphs queued behind it.
    # The experts' load is read before the head, and so has three.
    assert set(calls) - set(graphs) - {"wait 3"} == {"wait 2"}


def test_a_hybrid_model_copies_no_columns(tiny, emulator, tmp_path):
    calls = calls_of_a_decode_step(tiny("qwen3-next"), tmp_path, *emulator)
    # Two delta nets of 7 kernels, each with 12 for its experts, and a dense layer with a gate.
    assert kernels_in(calls) <= 2 * (7 + 12) + 10 + 11


def test_collectives_are_inside_the_graphs(tiny, emulator, tmp_path):
    calls = calls_of_a_decode_step(tiny(MODEL), tmp_path, *emulator, "--tp", 2)
    assert {call for call in calls if not call.startswith("graph")} == {"wait 2"}


def test_updates_and_sleep_keep_the_graphs(tiny, emulator, tmp_path, monkeypatch):
    log = tmp_path / "log"
    monkeypatch.setenv("LOCKSTEP_EMULATOR_LOG", str(log))
    tensors = load_file(tiny(MODEL) / "model.safetensors")
    negated = {name: -value for name, value in tensors.items()}
    prompts = [[5, 9, 33, 7]]
    with start(tiny(MODEL), "cuda-emulator", dtype="bfloat16") as llm:
        before = rollouts(llm, prompts)
        captures = log.read_text().count("capture")
        llm.sleep(level=1)
        llm.wake_up()
        assert rollouts(llm, prompts) == before
        llm.update_weights(negated)
        assert llm.weights_digest() == package.digest(negated)
        assert rollouts(llm, prompts) != before
        llm.sleep(level=2)
        llm.update_weights(tensors)
        llm.wake_up()
        assert rollouts(llm, prompts) == before
    assert log.read_text().count("capture") == captures


@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_two_ranks_sleep_and_run_a_logits_processor(axis, tiny, emulator):
    params = package.SamplingParams(
        logits_processors=[lambda output, logits: -logits],
        seed=1,
        max_tokens=4,
        logprobs=0,
        prompt_logprobs=0,
    )
    with start(tiny(MODEL), "cuda-emulator", dtype="bfloat16") as llm:
        wanted = rollouts(llm, params=params)
    with start(tiny(MODEL), "cuda-emulator", dtype="bfloat16", **{axis: 2}) as llm:
        assert rollouts(llm, params=params) == wanted
        llm.sleep(level=1)
        llm.wake_up()
        assert rollouts(llm, params=params) == wanted


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--quantization", "int8"), "has no int8"),
        (("--dtype", "float32"), "has no float32"),
        (("--tp", 2, "--backend", "shm"), "needs its own backend, nccl"),
        (("--trace", "trace.json"), "times no ops"),
        (("--first-device", 9), "needs device 9"),
        (("--gpu-memory-utilization", 0.001), "does not fit in memory"),
    ],
)
def test_what_it_lacks_is_refused_by_name(flags, cause, tiny, emulator):
    assert cause in lockstep("generate", "-m", tiny(MODEL), *emulator, *flags, "x", status=2).stderr


@pytest.mark.parametrize(
    ("name", "key", "limit"),
    [
        (MODEL, "head_dim", 256),
        ("qwen3.5", "linear_key_head_dim", 128),
        ("qwen3.5", "linear_conv_kernel_dim", 8),
    ],
)
def test_sizes_that_are_too_large_are_refused(name, key, limit, emulator, tmp_path):
    tiny_models.save_model(name, tmp_path, **{key: limit + 4})
    refusal = lockstep("generate", "-m", tmp_path, *emulator, "x", status=2).stderr
    assert f"{key} up to {limit}" in refusal


@pytest.fixture
def endless(tmp_path):
    """A model whose KV cache would fill any device."""
    tiny_models.save_model("qwen3", tmp_path, max_position_embeddings=1 << 24)
    return ("-m", tmp_path)


def test_a_share_of_the_memory_must_hold_one_whole_sequence(endless, emulator):
    flags = (*endless, *emulator, "--max-model-len", 800_000)
    assert plan(*flags[1:])["kv_cache_tokens"] >= 800_000
    refusal = lockstep("generate", *flags, "--gpu-memory-utilization", 0.5, "x", status=2).stderr
    assert "set max_model_len to" in refusal


def test_the_largest_plan_starts_and_takes_no_memory_later(
    endless, emulator, tmp_path, monkeypatch
):
    monkeypatch.setenv("LOCKSTEP_EMULATOR_DEVICES", "1")
    flags = (*emulator, "--max-model-len", 100_000, "--gpu-memory-utilization", 1)
    alone, shared = (plan(endless[1], *flags, "--dp", dp)["kv_cache_tokens"] for dp in (1, 2))
    assert shared < alone / 2
    log = tmp_path / "log"
    biased = {"prompt_token_ids": [5], "n": 200, "logit_bias": dict.fromkeys(range(203), 1)}
    generate([biased], *endless, *flags, "--max-tokens", 1, env={"LOCKSTEP_EMULATOR_LOG": str(log)})
    calls = log.read_text().splitlines()
    # The job's one step is the last two graphs.
    job = calls[[i for i, call in enumerate(calls) if call.startswith("graph")][-2] :]
    assert not {"map", "capture"} & set(job)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(signal.SIGKILL, "rank 1 .* died of SIGKILL"), (signal.SIGSTOP, "rank 1 |member 1 ")],
    ids=["dead", "stopped"],
)
@pytest.mark.parametrize("axis", ["tp", "pp"])
def test_a_lost_rank_is_named_and_nothing_hangs(axis, fault, cause, tiny, emulator):
    with start(tiny(MODEL), "cuda-emulator", dtype="bfloat16", timeout=8, **{axis: 2}) as llm:
        (worker,) = (pid for pid in children(os.getpid()) if is_worker(pid))
        with request_running(llm, tokens=100) as future:
            os.kill(worker, fault)
        with pytest.raises(package.EngineError, match=cause):
            future.result(timeout=60)
