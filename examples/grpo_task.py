"""A task that a 135M model can learn in minutes: to name the last word of a list."""

import random
import re
from typing import Any

WORDS = """
    apple river stone cloud horse table green music bread window tiger garden paper chair ocean
    candle forest silver doctor winter bottle market engine yellow island pencil castle coffee
    monkey bridge flower rocket
""".split()  # noqa: SIM905

ANSWER_TOKENS = 2

Conversation = list[dict[str, str]]


def make_problem(rng: random.Random) -> tuple[str, str]:
    """A prompt and its answer. There are 863,040 prompts, so a run hardly sees one twice."""
    words = rng.sample(WORDS, 4)
    return f'In "{" ".join(words)}", the last word is "', words[-1]


def as_conversation(prompt: str) -> Conversation:
    """Without the example, the model almost never earns a reward to learn from."""
    return [
        {"role": "system", "content": "Repeat the last word."},
        {"role": "user", "content": "red blue"},
        {"role": "assistant", "content": "blue"},
        {"role": "user", "content": prompt.split('"')[1]},
    ]


def encode(tokenizer: Any, prompt: str | Conversation) -> list[int]:
    if isinstance(prompt, str):
        return list(tokenizer(prompt)["input_ids"])
    return list(tokenizer.apply_chat_template(prompt, add_generation_prompt=True)["input_ids"])


def group_seed(seed: int, step: int, row: int) -> int:
    """It does not depend on which engine takes the row, so neither does the run."""
    return random.Random(f"{seed} {step} {row}").getrandbits(62)


def reward(completion: str, answer: str) -> float:
    return float(re.findall(r"\w+", completion)[:1] == [answer])
