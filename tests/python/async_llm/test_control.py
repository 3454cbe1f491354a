"""Pauses, sleep and updates, among requests on one event loop."""

import asyncio
import contextlib
import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.async_llm import SlowRequest, bits, last, on_a_loop, stays_pending, until
from support.llm import PROMPTS, scores
from support.paths import LONG
from support.ranks import free_port
from support.worded_model import save_worded_adapter

from lockstep import AsyncLLM, CommError, InvalidArgument, NotServing, SamplingParams, send_weights
from lockstep.distributed import stateless_init_process_group


def buckets(tensors, size=5):
    pairs = list(tensors.items())
    return [pairs[i : i + size] for i in range(0, len(pairs), size)]


@pytest.mark.parametrize("mode", ["abort", "wait", "keep"])
@on_a_loop
async def test_a_request_waits_through_a_pause(engine, b, mode):
    slow = await SlowRequest(engine).start()
    pause = asyncio.create_task(engine.pause_generation(mode=mode))
    late = asyncio.create_task(bits(engine))
    if mode == "wait":
        assert await stays_pending(pause)
        slow.hurry()
    await pause
    assert await engine.is_paused()
    await engine.sleep(level=2)
    assert await engine.update_weights(b.tensors) == 1
    await engine.wake_up()
    if mode != "keep":
        await engine.wait_for_requests_to_drain()
    assert await stays_pending(late)
    await engine.resume_generation()

    sample = await slow.result()
    assert sample.finish_reason == ("abort" if mode == "abort" else "length")
    assert set(sample.token_weight_versions) == ({0, 1} if mode == "keep" else {0})
    assert await late == b.bits


@on_a_loop
async def test_a_request_that_waits_can_be_aborted_or_cancelled(engine, a):
    await engine.pause_generation()
    calls = [engine.generate(PROMPTS[0], SamplingParams(n=2), name) for name in "ab"]
    aborted, cancelled = (asyncio.create_task(last(call)) for call in calls)
    assert await stays_pending(aborted, cancelled)
    cancelled.cancel()
    await until(cancelled.done)
    assert await engine.abort_all() == ["a"]
    output = await aborted
    assert output.finished and output.prompt_token_ids == PROMPTS[0]
    assert [(one.token_ids, one.finish_reason) for one in output.outputs] == [([], "abort")] * 2
    await engine.resume_generation()
    assert engine.stats()["prompt_tokens"] == 0 and await bits(engine) == a.bits


@on_a_loop
async def test_a_sleeping_engine_refuses(engine, a):
    await engine.sleep()
    assert await engine.is_sleeping()
    with pytest.raises(NotServing, match="asleep"):
        await last(engine.generate(PROMPTS[0]))
    await engine.wake_up()
    assert await bits(engine) == a.bits


@on_a_loop
async def test_a_call_finds_earlier_requests_in_the_engine_and_later_ones_wait(engine, b):
    before = [asyncio.create_task(last(engine.generate(PROMPTS[1]))) for _ in range(50)]
    update = asyncio.create_task(engine.update_weights(b.tensors))
    after = [asyncio.create_task(last(engine.generate(PROMPTS[1]))) for _ in range(50)]
    outputs = await asyncio.gather(*before, *after)
    assert [output.outputs[0].weight_version for output in outputs] == [0] * 50 + [1] * 50
    assert await update == 1


@on_a_loop
async def test_buckets_from_separate_tasks_are_one_transaction(engine, b):
    update = await asyncio.create_task(engine.begin_weight_update())
    waiting = [asyncio.create_task(call) for call in (bits(engine), engine.weights_digest())]
    for bucket in buckets(b.tensors):
        copies = [(name, tensor.clone()) for name, tensor in bucket]
        await asyncio.create_task(update.put_all(copies))
        for _, tensor in copies:
            tensor.fill_(float("nan"))
    assert await stays_pending(*waiting) and engine.weight_version == 0
    assert await asyncio.create_task(update.commit()) == 1
    assert await asyncio.gather(*waiting) == [b.bits, b.digest]
    with pytest.raises(InvalidArgument, match="is over"):
        await update.put_all(b.tensors)


@pytest.mark.parametrize("end", ["error", "exception", "abandon", "drop"])
@on_a_loop
async def test_half_an_update_is_never_served(engine, b, end):
    update = await engine.begin_weight_update()
    await update.put_all(buckets(b.tensors)[0])
    waiting = asyncio.create_task(last(engine.generate(PROMPTS[0])))
    with pytest.raises(InvalidArgument, match="would wait for itself"):
        await last(engine.generate(PROMPTS[0]))
    if end == "error":
        with pytest.raises(InvalidArgument, match="nonsense"):
            await update.put("nonsense", b.tensors["model.norm.weight"])
    elif end == "exception":
        await update.__aexit__(KeyError, KeyError(), None)
    elif end == "abandon":
        await update.abandon("the trainer left")
    else:
        del update
    with pytest.raises(NotServing, match="weights are missing"):
        await waiting

    async def arriving():
        for pair in b.tensors.items():
            yield pair

    assert await engine.update_weights(arriving()) == 1
    assert await bits(engine) == b.bits


@pytest.mark.parametrize("call", ["update_weights", "begin_weight_update", "sleep"])
@on_a_loop
async def test_a_cancelled_call_that_waits_changes_nothing(engine, a, b, call):
    slow = await SlowRequest(engine).start()
    arguments = [b.tensors] if call == "update_weights" else []
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(getattr(engine, call)(*arguments), 0.05)
    assert engine.get_num_unfinished_requests() == 1
    assert (await slow.result()).finish_reason == "length"
    assert await bits(engine) == a.bits


@on_a_loop
async def test_weights_from_a_group_and_from_disk(engine, a, b):
    port = free_port()
    with ThreadPoolExecutor(2) as pool:
        ours, theirs = pool.map(
            lambda rank: stateless_init_process_group("127.0.0.1", port, rank, 2), (1, 0)
        )
    with ours, theirs:
        sent = asyncio.to_thread(send_weights, theirs, b.tensors)
        assert await asyncio.gather(engine.receive_weights(ours), sent) == [1, None]
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(engine.receive_weights(ours), 0.05)
        with pytest.raises(CommError, match="rank 1.* was interrupted"):
            await asyncio.to_thread(send_weights, theirs, a.tensors)
    assert await bits(engine) == b.bits
    assert await engine.update_weights_from_disk(a.folder) == 2
    assert await bits(engine) == a.bits


@on_a_loop
async def test_adapters_come_and_go(worded, tmp_path):
    from safetensors.numpy import load_file

    folder = save_worded_adapter(tmp_path / "adapter")
    params = SamplingParams(seed=1, logprobs=0, max_tokens=3)
    async with AsyncLLM(worded) as engine:

        async def sample(lora):
            return (await last(engine.generate("Hi", params, lora_request=lora))).outputs[0]

        await engine.load_adapter("disk", folder)
        tensors = load_file(folder / "adapter_model.safetensors")
        await engine.update_adapter("sent", tensors, {"r": 2, "lora_alpha": 4})
        base, disk, sent = [scores(await sample(name)) for name in (None, "disk", "sent")]
        assert base != disk == sent
        await engine.remove_adapter("disk")
        assert list(engine.adapters()) == ["sent"]


@pytest.mark.parametrize("seed", range(40 if LONG else 2))
@on_a_loop
async def test_random_schedules_mix_no_weights_and_leave_nothing_behind(engine, a, b, seed):
    """Version v has the weights of `a` if v is even. Any task may be cancelled at any time."""
    rng, versions = random.Random(seed), (a, b)
    params = SamplingParams(n=2, seed=7, max_tokens=6, ignore_eos=True, logprobs=0)
    checked = []

    async def request():
        output = await last(engine.generate(PROMPTS[0], params))
        for sample in output.outputs:
            wanted = versions[sample.weight_version % 2].bits[sample.index]
            assert scores(sample) == wanted[: len(sample.token_ids)]
            checked.append(sample)

    async def update():
        async with engine.weight_update(running=rng.choice(["finish", "abort"])) as opened:
            # An update that is cancelled once it has written leaves the weights missing.
            for bucket in buckets(versions[(engine.weight_version + 1) % 2].tensors, 20):
                await opened.put_all(bucket)

    async def pause():
        try:
            await engine.pause_generation(mode=rng.choice(["abort", "wait"]))
        finally:
            resumed.append(asyncio.create_task(engine.resume_generation()))

    tasks, resumed = [], []
    for _ in range(150):
        (action,) = rng.choices([request, update, pause, engine.abort_all], [20, 2, 2, 1])
        tasks.append(asyncio.create_task(action()))
        await asyncio.sleep(rng.choice([0, 0, 0.002]))
        if rng.random() < 0.2:
            rng.choice(tasks[-5:]).cancel()
    for task in tasks:
        with contextlib.suppress(asyncio.CancelledError, NotServing):
            await task
    await asyncio.gather(*resumed)
    await engine.update_weights(a.tensors)
    assert checked and await bits(engine) == a.bits
    assert engine.get_num_unfinished_requests() == engine.stats()["kv_tokens_in_use"] == 0
