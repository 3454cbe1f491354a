"""SGLang's /generate, whose replies must be VerlEngine's."""

import json

import pytest
from support import llm
from support.server import last

SEEDED = {"sampling_seed": 3, "max_new_tokens": 5, "temperature": 0.7}
SCORED = {"return_logprob": True, "top_logprobs_num": 2, "token_ids_logprob": [7, 9]}
CALLS = [
    {"prompt": "Hello", "sampling_params": SEEDED},
    {"prompt": ["Hello"], "sampling_params": SEEDED | {"logit_bias": {"2": 100}}},
    {"prompt": "Hello", "sampling_params": SEEDED | {"n": 2}, **SCORED},
    {"input_ids": [4, 5, 6], "sampling_params": {"max_new_tokens": 0}, "logprob_start_len": 0}
    | SCORED,
    {
        "input_ids": [[4, 5, 6, 7], [8, 9]],
        "sampling_params": [
            SEEDED | {"logit_bias": {"9": 100}, "stop_token_ids": [9], "min_new_tokens": 2},
            SEEDED | {"logit_bias": {"81": 100}, "stop": "aa", "no_stop_trim": True},
        ],
        "return_logprob": [True, False],
        "logprob_start_len": [1, None],
        "token_ids_logprob": [[3], None],
    },
]

ON_VERL_ENGINE = """
    import json, sys
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from lockstep import VerlEngine

    dist.init_process_group("gloo")
    engine = VerlEngine(init_device_mesh("cpu", (1,)), model_path=sys.argv[1])
    print(json.dumps([engine.generate(**call) for call in json.loads(sys.argv[2])]))
"""


def lasting(reply):
    """Without what differs from call to call."""
    if isinstance(reply, list):
        return list(map(lasting, reply))
    varying = {name: type(reply["meta_info"][name]) for name in ("id", "e2e_latency")}
    return reply | {"meta_info": reply["meta_info"] | varying}


def test_replies_equal_verl_engines(server, model):
    with llm.ranks(1, ON_VERL_ENGINE, model, json.dumps(CALLS)) as (process,):
        expected = json.loads(llm.finish(process)[0])
    assert lasting([server.client.generate(**call) for call in CALLS]) == lasting(expected)
    assert [reply["meta_info"]["finish_reason"]["matched"] for reply in expected[-1]] == [9, "aa"]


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
        ({"text": "a", "sampling_params": {"regex": "a+"}}, '"regex" is not supported'),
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
