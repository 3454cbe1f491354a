"""AsyncLLM gives LLM's outputs, in any of its three forms, and frees what nobody waits for."""

import asyncio
import dataclasses
import os
import random
import threading

import numpy as np
import pytest
from support.async_llm import SlowRequest, bits, last, on_a_loop, until
from support.llm import PROMPTS
from support.worded_model import save_worded_adapter

from lockstep import (
    LLM,
    AsyncEngineArgs,
    AsyncLLM,
    Error,
    InvalidArgument,
    LoRARequest,
    RequestOutputKind,
    SamplingParams,
)

CHAT = [{"role": "user", "content": "Why is the sky blue?"}]


def lasting(output):
    """Without what depends on the other requests."""
    return dataclasses.replace(output, request_id="", num_cached_tokens=0)


def random_params(rng):
    return SamplingParams(
        n=rng.randint(1, 3),
        max_tokens=rng.choice([0, 1, 9, 40]),
        seed=rng.choice([None, None, 5]),
        temperature=rng.choice([0, 1.0, 1.5]),
        logprobs=rng.choice([None, 0, 30]),
        prompt_logprobs=rng.choice([None, 2]),
        stop=rng.choice([None, ["e t", "ing"]]),
        output_kind=rng.choice(list(RequestOutputKind)),
    )


def add_up(deltas):
    samples = {}
    for news in (sample for delta in deltas for sample in delta.outputs):
        if old := samples.get(news.index):
            assert not old.finished()
            names = ["text", "token_ids", "token_weight_versions"]
            names += ["logprobs"] * (news.logprobs is not None)
            joined = {name: getattr(old, name) + getattr(news, name) for name in names}
            news = dataclasses.replace(news, **joined)
        samples[news.index] = news
    whole = [samples[index] for index in sorted(samples)]
    return dataclasses.replace(deltas[0], outputs=whole, finished=True)


@on_a_loop
async def test_every_form_adds_up_to_the_output_of_llm(worded):
    rng = random.Random(0)
    prompts = [f"Story {i} " * rng.randint(1, 20) for i in range(60)]
    each = [random_params(rng) for _ in prompts]
    with LLM(worded, seed=11) as llm:
        expected = llm.generate(prompts, each, use_tqdm=False)
        expected += llm.chat(CHAT, each[1], use_tqdm=False, add_generation_prompt=False)

    async def read(outputs):
        return [output async for output in outputs]

    async with await AsyncLLM.start(worded, seed=11, data_parallel_size=2) as engine:
        calls = [engine.generate(p, params, p) for p, params in zip(prompts, each, strict=True)]
        calls.append(engine.chat(CHAT, each[1], "chat", add_generation_prompt=False))
        streams = await asyncio.gather(*map(read, calls))

    names, kinds = [*prompts, "chat"], [params.output_kind for params in [*each, each[1]]]
    for stream, name, kind, wanted in zip(streams, names, kinds, expected, strict=True):
        assert {output.request_id for output in stream} == {name}
        assert [output.finished for output in stream] == [False] * (len(stream) - 1) + [True]
        whole = add_up(stream) if kind is RequestOutputKind.DELTA else stream[-1]
        assert lasting(whole) == lasting(wanted)
        assert kind is not RequestOutputKind.FINAL_ONLY or len(stream) == 1


@on_a_loop
async def test_a_cumulative_output_is_a_prefix_that_never_changes(engine):
    slow = SlowRequest(engine, tokens=4)
    outputs = [output.outputs[0] async for output in slow.outputs]
    assert len(outputs) > 1 and outputs[-1].finish_reason == "length"
    for earlier in outputs[:-1]:
        assert earlier.finish_reason is None and len(earlier.token_ids) < 4
        assert earlier.logprobs == outputs[-1].logprobs[: len(earlier.token_ids)]


@on_a_loop
async def test_routes_and_masks_are_streamed_too(moe_a):
    def dawdle(output, logits):
        threading.Event().wait(0.01)
        return logits

    params = SamplingParams(
        seed=1,
        top_k=4,
        max_tokens=5,
        ignore_eos=True,
        return_routed_experts=True,
        return_sampling_mask=True,
        logits_processors=[dawdle],
    )
    with LLM(moe_a.folder, enable_return_routed_experts=True) as llm:
        expected = llm.generate(PROMPTS[0], params, use_tqdm=False)[0].outputs[0]
    arguments = AsyncEngineArgs(model=moe_a.folder, enable_return_routed_experts=True)
    async with AsyncLLM.from_engine_args(arguments) as engine:
        sample = (await last(engine.generate(PROMPTS[0], params))).outputs[0]
    assert np.array_equal(sample.routed_experts, expected.routed_experts)
    assert sample.sampling_mask == expected.sampling_mask


@pytest.mark.parametrize("count", [1000, pytest.param(20_000, marks=pytest.mark.long)])
@on_a_loop
async def test_thousands_of_calls_take_no_thread_each(a, count):
    params = SamplingParams(max_tokens=2, ignore_eos=True)
    prompts = [[1 + i % 50, 1 + i % 7] for i in range(count)]
    with LLM(a.folder, seed=1) as llm:
        expected = [one.outputs[0].token_ids for one in llm.generate(prompts, params, False)]
    async with AsyncLLM(a.folder, seed=1) as engine:
        before, most = len(os.listdir("/proc/self/task")), 0
        calls = asyncio.gather(*(last(engine.generate(prompt, params)) for prompt in prompts))
        while not calls.done():
            most = max(most, len(os.listdir("/proc/self/task")))
            await asyncio.sleep(0.005)
    assert most <= before + 16
    assert [one.outputs[0].token_ids for one in calls.result()] == expected


@on_a_loop
async def test_an_abort_gives_the_partial_output(engine):
    slow = await SlowRequest(engine).start()
    with pytest.raises(InvalidArgument, match="the id 'slow' has not ended"):
        await last(engine.generate(PROMPTS[0], request_id="slow"))
    await engine.abort(["slow", "unknown"])
    assert engine.stats()["kv_tokens_in_use"] == engine.get_num_unfinished_requests() == 0
    part = await slow.result()
    whole = (await last(engine.generate(PROMPTS[0], slow.params, "slow"))).outputs[0]
    assert part.finish_reason == "abort" and 0 < len(part.token_ids) < 200
    assert part.logprobs == whole.logprobs[: len(part.token_ids)]


@pytest.mark.parametrize("way", ["cancel", "drop", "close"])
@on_a_loop
async def test_a_request_that_nobody_reads_frees_its_kv(engine, way):
    slow = await SlowRequest(engine).start()
    assert engine.stats()["kv_tokens_in_use"] > 0
    if way == "cancel":
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(last(slow.outputs), 0.01)
    elif way == "drop":
        del slow.outputs
    else:
        await slow.outputs.aclose()
    await until(lambda: engine.stats()["kv_tokens_in_use"] == 0)
    assert engine.stats()["generated_tokens"] < 200 and engine.get_num_unfinished_requests() == 0


@on_a_loop
async def test_a_bad_request_fails_alone(engine, a):
    def broken(output, logits):
        raise KeyError("mine")

    good = asyncio.create_task(bits(engine))
    for arguments, message in [
        ({"prompt": [10**6]}, "out of range"),
        ({"prompt": PROMPTS}, "takes one prompt, not 2"),
        ({"prompt": [1], "lora_request": "absent"}, "absent"),
        ({"prompt": [1], "request_id": 7}, "request_id must be a str"),
        ({"prompt": [1], "priority": 0.5}, "priority must be an integer"),
    ]:
        with pytest.raises(InvalidArgument, match=message):
            await last(engine.generate(**arguments))
    with pytest.raises(Error, match="KeyError") as raised:
        await last(engine.generate([1], SamplingParams(logits_processors=[broken])))
    assert isinstance(raised.value.__cause__, KeyError)
    assert await good == a.bits and engine.get_num_unfinished_requests() == 0


@on_a_loop
async def test_each_call_gets_the_adapter_that_it_names(worded, tmp_path):
    folders = [save_worded_adapter(tmp_path / str(seed), seed) for seed in range(3)]
    loras = [None, *(LoRARequest("one", 1, str(folder)) for folder in folders)]
    params = SamplingParams(seed=1, max_tokens=6, logprobs=0)
    with LLM(worded) as llm:
        alone = [llm.generate("Hi", params, False, lora_request=lora)[0] for lora in loras]
    expected = [output.outputs[0].logprobs for output in alone]
    assert len(set(map(str, expected))) == len(loras)
    async with AsyncLLM(worded) as engine:
        calls = [engine.generate("Hi", params, lora_request=lora) for lora in loras * 10]
        outputs = await asyncio.gather(*map(last, calls))
    assert [output.outputs[0].logprobs for output in outputs] == expected * 10


def test_one_loop_may_follow_another(engine, a):
    async def leave_requests_behind():
        tasks = [asyncio.create_task(last(SlowRequest(engine, 200, None).outputs)) for _ in "ab"]
        await asyncio.sleep(0)
        return tasks

    assert asyncio.run(bits(engine)) == a.bits
    asyncio.run(leave_requests_behind())
    assert asyncio.run(engine.weights_digest()) == a.digest
    assert asyncio.run(bits(engine)) == a.bits
