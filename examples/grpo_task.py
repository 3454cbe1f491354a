"""A task that a 135M model can learn in minutes: to name the last word of a list."""

import random
import re

WORDS = """
    apple river stone cloud horse table green music bread window tiger garden paper chair ocean
    candle forest silver doctor winter bottle market engine yellow island pencil castle coffee
    monkey bridge flower rocket
""".split()  # noqa: SIM905

ANSWER_TOKENS = 2


def make_problem(rng: random.Random) -> tuple[str, str]:
    """A prompt and its answer. There are 863,040 prompts, so a run hardly sees one twice."""
    words = rng.sample(WORDS, 4)
    return f'In "{" ".join(words)}", the last word is "', words[-1]


def reward(completion: str, answer: str) -> float:
    return float(re.findall(r"\w+", completion)[:1] == [answer])
