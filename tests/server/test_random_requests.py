"""Seeded mixes of fields and values. Each gets a reply or a refusal, and none harms the server."""

import json
import random

import pytest
from support.paths import LONG
from support.server import events

ODD_VALUES = [None, True, False, -2, -1, 0, 1, 2, 3, 0.5, 2**31, 1e300, "", "a", "\x00", [], {}]
ODD_VALUES += [[None], [0, 1], [[0], [1]], ["a", "b"], {"1": 1}]
SAMPLING = "n temperature top_p top_k min_p seed min_tokens stop stop_token_ids logit_bias"
OPENAI = f"{SAMPLING} logprobs prompt_logprobs stream stream_options return_token_ids request_id"
ROUTES = {
    "/v1/completions": (
        {"prompt": "a b c", "max_tokens": 2, "logprobs": 1, "echo": True},
        f"{OPENAI} prompt echo add_special_tokens return_tokens_as_token_ids",
    ),
    "/v1/chat/completions": (
        {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2, "logprobs": True},
        f"{OPENAI} messages top_logprobs tools chat_template_kwargs add_generation_prompt",
    ),
    "/generate": (
        {"text": ["a b c", "d"], "sampling_params": {"max_new_tokens": 2}, "return_logprob": True},
        """text input_ids sampling_params return_logprob logprob_start_len top_logprobs_num
        token_ids_logprob image_data lora_path rid stream""",
    ),
}


def status_of(server, path, body):
    with server.response("POST", path, body) as response:
        is_stream = response.getheader("Content-Type") == "text/event-stream"
        replies = list(events(response)) if is_stream else [json.load(response)]
    assert replies and any("error" in reply for reply in replies) == (response.status != 200), body
    return response.status


@pytest.mark.parametrize("path", ROUTES)
def test_any_mix_of_fields_is_answered_or_refused(server, path):
    rng = random.Random(path)
    body, names = ROUTES[path]
    statuses = set()
    for _ in range(5000 if LONG else 400):
        changed = rng.sample(names.split(), rng.randint(1, 3))
        odd_body = body | {name: rng.choice(ODD_VALUES) for name in changed}
        statuses.add(status_of(server, path, odd_body))
        assert statuses <= {200, 400}, odd_body
    assert statuses == {200, 400}
    server.wait_until_idle()
