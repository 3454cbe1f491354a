"""One replica. It evaluates each line of its input, and prints the outcome as JSON."""

import json
import random
import sys
import time

from safetensors.numpy import load_file
from support.llm import bits, continuations  # noqa: F401  Commands use them.

from lockstep import LLM, Error, SamplingParams

llm = None


def start(folder, **options):
    global llm
    llm = LLM(folder, **options)


def drop():
    global llm
    del llm


def update(folder):
    return llm.update_weights(load_file(f"{folder}/model.safetensors"))


def generate_without_end():
    llm.generate([1], SamplingParams(n=4000, max_tokens=1000, ignore_eos=True), use_tqdm=False)


def soak_round(number, folder, seed):
    """Sleeps, takes the folder's weights and wakes. Returns its bits, or None if it idles."""
    common, own = random.Random(number), random.Random(f"{number} {seed}")
    level = common.choice((1, 2))
    calls = [lambda: update(folder), llm.wake_up]
    common.shuffle(calls)
    for call in (lambda: llm.sleep(level), *calls):
        time.sleep(own.choice((0, 0, 0.001, 0.02)) * own.random())
        call()
    time.sleep(own.choice((0, 0.02)) * own.random())
    return bits(llm) if own.random() < 0.6 else None


def soak(numbers, folders, seed):
    return [soak_round(number, folders[number % len(folders)], seed) for number in numbers]


if __name__ == "__main__":
    for line in sys.stdin:
        try:
            # From a string, even a KeyboardInterrupt that is caught would set the exit status.
            outcome = eval(compile(line, "<command>", "eval"))
        except Error as error:
            outcome = {"error": str(error)}
        except KeyboardInterrupt:
            outcome = "interrupted"
        print(json.dumps(outcome), flush=True)
