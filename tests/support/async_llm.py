"""For tests of AsyncLLM."""

import asyncio
import functools
import threading

from support.llm import PROMPTS, scores

from lockstep import SamplingParams


def on_a_loop(test):
    """Runs an `async def` test. It fails if it hangs, or if asyncio has anything to complain of."""

    @functools.wraps(test)
    def run(*args, **keywords):
        complaints = []

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, it: complaints.append(it))
            async with asyncio.timeout(300):
                await test(*args, **keywords)

        asyncio.run(main())
        assert not complaints

    return run


async def last(outputs):
    return [output async for output in outputs][-1]


async def until(condition):
    while not condition():
        await asyncio.sleep(0.002)


async def bits(engine):
    """As support.llm.bits()."""
    params = SamplingParams(n=2, seed=7, max_tokens=6, ignore_eos=True, logprobs=0)
    outputs = await asyncio.gather(*(last(engine.generate(one, params)) for one in PROMPTS))
    return [scores(sample) for output in outputs for sample in output.outputs]


async def stays_pending(*tasks):
    await asyncio.sleep(0.05)
    return not any(task.done() for task in tasks)


class SlowRequest:
    """It outlasts any test, until it is told to hurry."""

    def __init__(self, engine, tokens=200, request_id="slow", **options):
        self._hurry = threading.Event()
        self.params = SamplingParams(seed=3, max_tokens=tokens, ignore_eos=True, logprobs=0)
        slowed = self.params.clone()
        slowed.logits_processors = [self._dawdle]
        self.outputs = engine.generate(PROMPTS[0], slowed, request_id, **options)

    def _dawdle(self, output, logits):
        if output:
            self._hurry.wait(0.1)
        return logits

    async def start(self):
        await anext(self.outputs)
        return self

    def hurry(self):
        self._hurry.set()

    async def result(self):
        self.hurry()
        return (await last(self.outputs)).outputs[0]
