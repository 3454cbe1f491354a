"""For tests of the Python package."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from support.processes import running, wait_until
from support.ranks import free_port

from lockstep import SamplingParams

# The second is longer than two blocks of the prefix cache.
PROMPTS = [[5, 9, 33, 7], list(range(10, 90))]


def scores(sample):
    return [
        (token, found[token].logprob)
        for token, found in zip(sample.token_ids, sample.logprobs, strict=True)
    ]


def bits(llm):
    """Sampled tokens and their log-probabilities."""
    params = SamplingParams(n=2, seed=7, max_tokens=6, ignore_eos=True, logprobs=0)
    outputs = llm.generate(PROMPTS, params, use_tqdm=False)
    return [scores(sample) for output in outputs for sample in output.outputs]


def continuations(llm, prompts, lengths):
    """Each prompt, with that many sampled tokens and their log-probabilities."""
    params = [SamplingParams(seed=1, max_tokens=n, ignore_eos=True, logprobs=0) for n in lengths]
    outputs = llm.generate(prompts, params, use_tqdm=False)
    return [(output.prompt_token_ids, scores(output.outputs[0])) for output in outputs]


def assert_serves(llm, version):
    assert bits(llm) == version.bits
    assert llm.weights_digest() == version.digest


@contextlib.contextmanager
def request_running(llm, tokens, seconds_per_token=0.01):
    """Yields the future of another thread's request, which is slow until the block ends."""
    started, hurry = threading.Event(), threading.Event()

    def dawdle(output, logits):
        if output:
            started.set()
        hurry.wait(seconds_per_token)
        return logits

    params = SamplingParams(
        seed=3, max_tokens=tokens, ignore_eos=True, logprobs=0, logits_processors=[dawdle]
    )
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(lambda: llm.generate(PROMPTS[0], params, False)[0].outputs[0])
        try:
            wait_until(lambda: started.is_set() or future.done())
            yield future
        finally:
            hurry.set()


def script(source, *args):
    """The command that runs it, with no `if __name__` guard."""
    return [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, args)]


def run(*command, env=None, status=0, timeout=120, **options):
    result = subprocess.run(
        list(map(str, command)),
        capture_output=True,
        encoding="utf-8",
        env=os.environ | (env or {}),
        timeout=timeout,
        **options,
    )
    assert result.returncode == status, result.stdout + result.stderr
    return result


def torchrun_command(processes, *args):
    launcher = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1"]
    launcher += [f"--master-port={free_port()}", f"--nproc-per-node={processes}"]
    return [*launcher, *map(str, args)]


def torchrun(processes, *args):
    return run(*torchrun_command(processes, *args))


def finish(process, status=0):
    """Its remaining output and its log."""
    output, log = process.communicate(timeout=60)
    assert process.returncode == status, log
    return output, log


def press_ctrl_c_when_blocked(process):
    """The process prints "waiting" just before the call that is to be interrupted."""
    assert process.stdout.readline() == "waiting\n", process.stderr.read()
    stat = Path(f"/proc/{process.pid}/stat")
    wait_until(lambda: stat.read_text().rpartition(")")[2].split()[0] == "S")
    process.send_signal(signal.SIGINT)


@contextlib.contextmanager
def ranks(size, source, *args):
    """Processes with torchrun's variables, which start much sooner than torchrun does."""
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(running(script(source, *args), shared | {"RANK": str(rank)}))
            for rank in range(size)
        ]
