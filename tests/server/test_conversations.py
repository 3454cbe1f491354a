"""On two replicas, each turn of a conversation finds the KV of the turns before it."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.chats import turn
from support.server import serving

from lockstep import LLM, SamplingParams

BLOCK = 32
CONVERSATIONS, TURNS = 64, 8
SYSTEM = turn("system", "You keep a shop's books, and you answer briefly and with care. " * 16)
SAMPLING = {"temperature": 1.2, "top_k": 50}
MODELS = ["worded", pytest.param("default_model", marks=pytest.mark.long)]


def question(rng):
    return turn("user", " ".join(str(rng.randrange(100)) for _ in range(rng.randint(1, 8))))


def computed_again(tokens, prompt, cached):
    """How many of a conversation's tokens so far the next turn did not find in the cache."""
    assert prompt[: len(tokens)] == tokens
    return len(tokens) - cached


@pytest.mark.parametrize("name", MODELS)
def test_in_rounds(request, name):
    rng = random.Random(1)
    chats, tokens = [[SYSTEM] for _ in range(CONVERSATIONS)], [[]] * CONVERSATIONS
    again = []
    with LLM(request.getfixturevalue(name), data_parallel_size=2, seed=1) as llm:
        for _ in range(TURNS):
            chats = [[*chat, question(rng)] for chat in chats]
            params = [SamplingParams(max_tokens=rng.randint(1, 24), **SAMPLING) for _ in chats]
            outputs = llm.chat(chats, params, use_tqdm=False, required_prefix_token_ids=tokens)
            for before, output in zip(tokens, outputs, strict=True):
                again.append(
                    computed_again(before, output.prompt_token_ids, output.num_cached_tokens)
                )
            tokens = [output.prompt_token_ids + output.outputs[0].token_ids for output in outputs]
            chats = [[*chat, o.outputs[0].message] for chat, o in zip(chats, outputs, strict=True)]
        shares = llm.stats()["requests_per_replica"]
    print(
        f"at most {max(again)} tokens again; {sum(a > BLOCK for a in again)} turns over; {shares}"
    )
    assert max(again) <= BLOCK
    # The faster replica gets more first turns, so replica_router_test.cpp tests the even shares.
    assert min(shares) >= TURNS


@pytest.mark.parametrize("name", MODELS)
def test_each_at_its_own_pace(request, name):
    def converse(number):
        rng, messages, tokens, again = random.Random(number), [SYSTEM], [], []
        for _ in range(TURNS):
            messages.append(question(rng))
            body = {"messages": messages, "max_tokens": rng.randint(1, 24), "seed": number}
            body |= SAMPLING | {"return_token_ids": True, "required_prefix_token_ids": tokens}
            reply = server.post("/v1/chat/completions", body)
            prompt, (choice,) = reply["prompt_token_ids"], reply["choices"]
            cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
            again.append(computed_again(tokens, prompt, cached))
            tokens = prompt + choice["token_ids"]
            messages.append(choice["message"])
        return again

    model = request.getfixturevalue(name)
    with serving(model, "--dp", 2) as server, ThreadPoolExecutor(CONVERSATIONS) as clients:
        again = [
            count for counts in clients.map(converse, range(CONVERSATIONS)) for count in counts
        ]
    print(f"at most {max(again)} tokens again; {sum(a > BLOCK for a in again)} turns over")
    assert max(again) <= BLOCK
