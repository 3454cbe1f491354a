"""SGLang's /generate. test_front_ends_agree.py compares its replies with VerlEngine's."""

import pytest
from support.server import last, lasting

SEEDED = {"sampling_seed": 3, "max_new_tokens": 5, "temperature": 0.7}
SCORED = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7, 9]}


def test_each_event_has_all_of_its_sample_so_far(server):
    body = {"text": "Hello", "sampling_params": SEEDED, **SCORED}
    with server.stream("/generate", body) as stream:
        assert lasting(last(stream)) == lasting(server.post("/generate", body))

    body = {"text": ["a", "b"], "sampling_params": SEEDED | {"n": 2}, "rid": ["x", "y"]}
    with server.stream("/generate", body) as stream:
        latest = {event.pop("index"): event for event in stream}
    replies = server.post("/generate", body)
    assert lasting([latest[index] for index in range(4)]) == lasting(replies)
    assert [reply["meta_info"]["id"] for reply in replies] == ["x_0", "x_1", "y_0", "y_1"]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ({}, "give either text or input_ids"),
        ({"text": [1]}, "text cannot hold [1]"),
        ({"text": ["a", "b"], "sampling_params": [{}]}, "1 items for 2 prompts"),
        ({"text": "a", "sampling_params": {"regex": "a("}}, "regex"),
        ({"text": "a", "sampling_params": {"seed": 1, "sampling_seed": 2}}, "mean the same"),
        ({"text": "a", "custom_logit_processor": "gASV"}, "no request may run code"),
        ({"text": "a", "top_logprobs_num": 1}, "needs return_logprob"),
        ({"text": "a", "return_logprob": True, "logprob_start_len": 1}, "at most 1 tokens"),
        ({"input_ids": [[1], [49152]]}, "49152 in the prompt is out of range"),
    ],
)
def test_a_bad_request_is_refused_whole(server, body, cause):
    assert cause in server.post("/generate", body, status=400)
    server.wait_until_idle()
