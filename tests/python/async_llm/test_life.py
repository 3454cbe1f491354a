"""However an AsyncLLM ends, nobody goes on waiting and no worker stays."""

import asyncio
import os
import signal

import pytest
from support.async_llm import SlowRequest, last, on_a_loop, stays_pending, until
from support.llm import PROMPTS, finish, script
from support.processes import children, is_alive, is_worker, running, wait_until

from lockstep import AsyncLLM, EngineError, InvalidArgument


def workers():
    return {pid for pid in children(os.getpid()) if is_alive(pid) and is_worker(pid)}


@pytest.mark.parametrize("state", ["running", "paused", "updating"])
@on_a_loop
async def test_a_dead_rank_fails_every_waiter(a, state):
    others = workers()
    async with AsyncLLM(a.folder, tensor_parallel_size=2) as engine:
        waiters = [last((await SlowRequest(engine).start()).outputs)]
        if state == "paused":
            await engine.pause_generation(mode="keep")
        else:
            if state == "updating":
                update = await asyncio.create_task(engine.begin_weight_update(running="keep"))
            waiters += [engine.sleep(), engine.wake_up()]
        waiters += [last(engine.generate(PROMPTS[0])) for _ in range(20)]
        tasks = [asyncio.create_task(waiter) for waiter in waiters]
        assert await stays_pending(*tasks)

        (worker,) = workers() - others
        os.kill(worker, signal.SIGKILL)
        if state == "updating":
            await until(lambda: engine.errored)
            tasks.append(update.commit())
        for error in await asyncio.gather(*tasks, return_exceptions=True):
            assert isinstance(error, EngineError) and "rank 1" in str(error)
        assert engine.errored and engine.get_num_unfinished_requests() == 0
        with pytest.raises(EngineError):
            await engine.check_health()


@on_a_loop
async def test_a_shutdown_aborts_what_runs_and_fails_what_waits(a):
    others = workers()
    engine = await AsyncLLM.start(a.folder, tensor_parallel_size=2)
    slow = await SlowRequest(engine).start()
    await engine.pause_generation(mode="keep")
    waiting = asyncio.create_task(last(engine.generate(PROMPTS[0])))
    await engine.aclose()
    assert (await slow.result()).finish_reason == "abort" and workers() <= others
    for call in (waiting, last(engine.generate(PROMPTS[0])), engine.resume_generation()):
        with pytest.raises(EngineError, match="shut down"):
            await call


@on_a_loop
async def test_dropping_the_engine_ends_its_workers(a):
    others = workers()
    engine = AsyncLLM(a.folder, tensor_parallel_size=2)
    await last(engine.generate(PROMPTS[0]))
    await engine.reset_prefix_cache()
    del engine
    await until(lambda: workers() <= others)


BUSY = """
    import asyncio, sys
    from lockstep import AsyncLLM, SamplingParams

    async def read(outputs):
        async for _ in outputs:
            pass

    async def main():
        params = SamplingParams(n=500, max_tokens=8000, ignore_eos=True)
        outputs = engine.generate("Hi", params)
        await anext(outputs)
        calls = [read(outputs), engine.sleep(), read(engine.generate("Hi"))]
        tasks.extend(map(asyncio.create_task, calls))
        print("waiting")
        await asyncio.sleep(float(sys.argv[2]))

    engine, tasks = AsyncLLM(sys.argv[1], tensor_parallel_size=2), []
    if sys.argv[3] == "run":
        asyncio.run(main())
    else:
        asyncio.new_event_loop().run_until_complete(main())
    sys.stdin.read()
"""


@pytest.mark.parametrize("way", ["ctrl-c", "return", "leave the loop open"])
def test_a_program_ends_with_calls_under_way(worded, way):
    arguments = 600 if way == "ctrl-c" else 0.1, "stop" if way == "leave the loop open" else "run"
    with running(script(BUSY, worded, *arguments)) as process:
        assert process.stdout.readline() == "waiting\n", process.stderr.read()
        (worker,) = children(process.pid)
        if way == "ctrl-c":
            process.send_signal(signal.SIGINT)
        _, log = finish(process, -signal.SIGINT if way == "ctrl-c" else 0)
    assert way != "return" or "Traceback" not in log
    wait_until(lambda: not is_alive(worker))


def test_a_launcher_is_refused(a):
    with pytest.raises(InvalidArgument, match="use LLM there"):
        AsyncLLM(a.folder, distributed_executor_backend="external_launcher")
