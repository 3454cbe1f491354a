"""Generating, and the options."""

import gc
import re
import threading
import weakref

import numpy as np
import pytest
import torch
import transformers
from support import cli, tiny_models
from support.llm import PROMPTS, bits, scores
from support.paths import BUILD
from support.processes import wait_until

import lockstep
from lockstep import LLM, InvalidArgument, SamplingParams, TokensPrompt
from lockstep._convert.options import engine_options

GREEDY = SamplingParams(temperature=0, max_tokens=8)


@pytest.fixture(scope="module")
def real(default_model):
    with LLM(default_model, tensor_parallel_size=2, trust_remote_code=True) as engine:
        yield engine


def test_gives_the_bits_of_the_command_line(real, default_model):
    fields = {"n": 2, "seed": 4, "temperature": 0.7, "top_p": 0.9, "max_tokens": 6, "logprobs": 2}
    prompts = ["The capital of France is", "def f(x):"]
    rows = cli.generate([{"prompt": prompt} | fields for prompt in prompts], "-m", default_model)
    outputs = real.generate(prompts, SamplingParams(**fields))
    assert [output.prompt for output in outputs] == prompts
    for row, output in zip(rows, outputs, strict=True):
        assert output.prompt_token_ids == row["prompt_token_ids"]
        for wanted, sample in zip(row["outputs"], output.outputs, strict=True):
            for name in ("index", "text", "token_ids", "finish_reason", "stop_reason", "seed"):
                assert getattr(sample, name) == wanted[name]
            values = np.float32(wanted["token_logprobs"]).tolist()
            assert [logprob for _, logprob in scores(sample)] == values
            assert sample.cumulative_logprob == sum(values)


def test_chat_and_token_texts_match_transformers(real):
    tokenizer = real.get_tokenizer()
    messages = [{"role": "user", "content": "Naïve: 2+2?"}]
    in_parts = [{"role": "user", "content": [{"type": "text", "text": "Naïve: 2+2?"}]}]
    params = SamplingParams(temperature=0, max_tokens=4, logprobs=3)
    (one,), both = real.chat(messages, params), real.chat([messages, in_parts], params)
    wanted = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert [output.prompt_token_ids for output in (one, *both)] == [wanted] * 3
    assert one.prompt == tokenizer.decode(wanted)
    for token, found in one.outputs[0].logprobs[0].items():
        assert found.decoded_token == tokenizer.decode([token])
    with pytest.raises(InvalidArgument, match="must be text or images"):
        real.chat([{"role": "user", "content": [{"type": "audio_url", "audio_url": {}}]}])
    with pytest.raises(InvalidArgument, match="is a text model"):
        real.chat([{"role": "user", "content": [{"type": "image_url", "image_url": "a.png"}]}])


def test_stop_strings_and_detokenize(real):
    stopped = SamplingParams(temperature=0, stop="5")
    silent = SamplingParams(temperature=0, detokenize=False, max_tokens=2)
    first, second = (o.outputs[0] for o in real.generate(["1, 2, 3,"] * 2, [stopped, silent]))
    assert (first.text, first.finish_reason, first.stop_reason) == (" 4, ", "stop", "5")
    assert (second.text, real.detokenize(second.token_ids)) == ("", " 4")


def test_logprobs_and_ranks_match_transformers(a):
    model = transformers.AutoModelForCausalLM.from_pretrained(a.folder)
    params = SamplingParams(seed=1, max_tokens=5, ignore_eos=True, logprobs=3, prompt_logprobs=3)
    with LLM(a.folder, dtype=torch.float32) as llm:
        (output,) = llm.generate(PROMPTS[0], params)
    tokens = PROMPTS[0] + output.outputs[0].token_ids
    first, *positions = output.prompt_logprobs + output.outputs[0].logprobs
    assert first is None
    wanted = tiny_models.logits_of(model, tokens[:-1]).log_softmax(-1)
    for token, found, row in zip(tokens[1:], positions, wanted, strict=True):
        assert set(found) == {token, *row.topk(3).indices.tolist()}
        for other, entry in found.items():
            assert entry.logprob == pytest.approx(row[other].item(), abs=1e-4)
            assert entry.rank == 1 + (row > row[other]).sum()


def test_every_form_of_prompt(llm):
    ids = PROMPTS[0]
    forms = [TokensPrompt(prompt_token_ids=ids), {"prompt_token_ids": np.array(ids)}, ids]
    outputs = llm.generate([*forms, torch.tensor(ids)], GREEDY)
    outputs += [llm.generate(form, GREEDY)[0] for form in forms]
    assert all(output.outputs == outputs[0].outputs for output in outputs)
    assert llm.generate([]) == []
    assert len(llm.generate(ids, SamplingParams(ignore_eos=True))[0].outputs[0].token_ids) == 16


@pytest.mark.parametrize(
    ("prompts", "params", "message"),
    [
        ([[1], []], None, "request 1: the prompt is empty"),
        ([[1], [203]], None, "request 1: the token id 203"),
        ([[2**40]], None, "out of range"),
        ([[1.5]], None, "a prompt is a str or"),
        (None, None, "a prompt is a str or"),
        (b"bytes", None, "must be a str"),
        ("\ud800", None, "not valid Unicode"),
        ("text", None, "no tokenizer.json"),
        ({"prompt_token_ids": [1], "multi_modal_data": {"video": []}}, None, "multi_modal_data"),
        ([[1], [2]], [GREEDY], "2 prompts, but 1 SamplingParams"),
        ([[1]], {"temperature": 0}, "must be a SamplingParams"),
    ],
)
def test_a_bad_batch_is_refused(llm, a, prompts, params, message):
    with pytest.raises(InvalidArgument, match=message):
        llm.generate(prompts, params)
    assert bits(llm) == a.bits


def test_sampling_params_are_checked_when_made_and_when_used(llm):
    for bad in ({"top_p": 0}, {"n": "2"}, {"seed": 2**70}, {"stop": "x", "detokenize": False}):
        with pytest.raises(ValueError, match=next(iter(bad))):
            SamplingParams(**bad)
    with pytest.raises(TypeError, match="best_of"):
        SamplingParams(best_of=2)
    params = SamplingParams()
    params.max_token = 3
    with pytest.raises(InvalidArgument, match="did you mean max_tokens"):
        llm.generate([1], params)


def test_max_tokens_none_runs_to_the_length_limit(a):
    with LLM(a.folder, max_model_len=40) as llm:
        (output,) = llm.generate([1], SamplingParams(max_tokens=None, ignore_eos=True))
    assert len(output.outputs[0].token_ids) == 39


def test_the_progress_bar_is_optional(llm, capsys):
    llm.generate(PROMPTS, use_tqdm=False)
    assert capsys.readouterr() == ("", "")
    llm.generate(PROMPTS)
    output, shown = capsys.readouterr()
    assert output == "" and "2/2" in shown


def test_logits_processors_see_the_history_and_run_in_order(llm):
    kept = []

    def count_up(prompt, output, logits):
        kept.append(logits)
        return torch.eye(len(logits))[prompt[0] + len(output)]

    def shift(output, logits):
        return logits.roll(100)

    params = SamplingParams(temperature=0, max_tokens=3, logits_processors=[count_up, shift])
    outputs = llm.generate(PROMPTS, params)
    assert [o.outputs[0].token_ids for o in outputs] == [[105, 106, 107], [110, 111, 112]]
    llm.shutdown()
    assert sorted(row.argmax().item() for row in kept) == [105, 106, 107, 110, 111, 112]


def test_a_failing_processor_raises_and_the_engine_goes_on(llm, a):
    cases = {
        "ZeroDivisionError: division by zero": lambda output, logits: 1 / 0,
        "must return the logits": lambda output, logits: None,
        "must not call the engine": lambda output, logits: llm.sleep(),
    }
    for message, processor in cases.items():
        with pytest.raises(lockstep.Error, match=f"request 1 failed: .*{message}") as raised:
            llm.generate(PROMPTS, [GREEDY, SamplingParams(logits_processors=[processor])])
        assert raised.value.__cause__ is not None
        assert bits(llm) == a.bits


def test_a_processor_is_released_after_its_request(llm):
    def processor(output, logits):
        return logits

    reference = weakref.ref(processor)
    llm.generate([1], SamplingParams(logits_processors=[processor]))
    del processor
    gc.collect()
    wait_until(lambda: reference() is None)


def test_threads_share_an_engine(llm, a):
    results = []
    threads = [threading.Thread(target=lambda: results.append(bits(llm))) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [a.bits] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tensor_paralel_size": 2}, "did you mean tensor_parallel_size"),
        ({"tensor_parallel_size": "2"}, "tensor_parallel_size cannot be '2'"),
        ({"tensor_parallel_size": 0}, "tensor_parallel_size is 0"),
        ({"tp": 2, "tensor_parallel_size": 3}, "tp contradicts"),
        ({"pipeline_parallel_size": 99}, "pipeline_parallel_size is 99, but the model has only"),
        ({"cpu_offload_gb": 2}, "cpu_offload_gb=2 is not supported"),
        ({"quantization": "awq"}, "quantization is 'awq'"),
        ({"dtype": torch.float16}, "float16"),
        ({"load_format": "pt"}, "one of auto, dummy"),
        ({"compilation_config": 3}, re.escape("0 (eager) or 1 (graph)")),
        ({"compilation_config": 1, "enforce_eager": True}, "contradicts"),
        ({"gpu_memory_utilization": 1e-9}, "weights and scratch memory alone"),
        ({"gpu_memory_utilization": 2}, "gpu_memory_utilization is 2"),
        ({"platform": "abacus"}, "these are known: cpu"),
        ({"device": "cuda", "platform": "cpu"}, "device contradicts"),
    ],
)
def test_a_bad_option_is_refused(a, options, message):
    with pytest.raises(InvalidArgument, match=message):
        LLM(a.folder, **options)


@pytest.mark.serial
def test_options_reach_the_engine(a, tmp_path):
    assert engine_options(compilation_config=0, enforce_eager=False).enforce_eager
    assert not engine_options(compilation_config={"level": 1}).enforce_eager
    platforms = [engine_options(device=name).platform for name in ("cuda", "npu")]
    assert platforms == ["cuda", "torch:npu"]
    with LLM(a.folder, dp=2, threads=1, enable_prefix_caching=False, kv_cache_tokens=512) as llm:
        assert bits(llm) == bits(llm) == a.bits
        stats, plan = llm.stats(), llm.plan()
    assert (stats["cached_tokens"], len(stats["requests_per_replica"])) == (0, 2)
    assert (plan["threads"], plan["kv_cache_tokens"]) == (1, 512)
    budget = 16 * 2**20
    share = budget / lockstep._core.available_memory_bytes()
    with LLM(a.folder, gpu_memory_utilization=share) as llm:
        (rank,), tokens = llm.plan()["ranks"], llm.plan()["kv_cache_tokens"]
    planned = rank["weight_bytes"] + rank["scratch_bytes"] + tokens * rank["kv_bytes_per_token"]
    assert planned == pytest.approx(budget, rel=0.2)
    with pytest.raises(lockstep.ModelError, match="config.json"):
        LLM(tmp_path)


def test_a_plugin_platform(a, monkeypatch):
    monkeypatch.setenv("LOCKSTEP_PLUGIN_PATH", str(BUILD / "tests/platforms"))
    with LLM(a.folder, platform="strict", tensor_parallel_size=2) as llm:
        assert bits(llm) == a.bits
