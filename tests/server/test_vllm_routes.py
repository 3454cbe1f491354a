"""What vLLM's clients call beyond OpenAI's routes. tests/python/trl has TRL call it."""

import math

import pytest
from support.server import serving

ROUTE = "/inference/v1/generate"
PROMPT = [5, 6, 7]


def choices(server, **params):
    params = {"max_tokens": 5, "seed": 3, "logprobs": 0, "ignore_eos": True} | params
    return server.post(ROUTE, {"token_ids": PROMPT, "sampling_params": params})["choices"]


def test_the_server_describes_itself_to_both_kinds_of_client(server, model):
    plain = server.get("/server_info?config_format=json")["vllm_config"]
    assert plain["weight_transfer_config"] is None and plain["lora_config"] is None
    assert plain["model_config"]["logprobs_mode"] == "raw_logprobs"
    assert not plain["model_config"]["return_sampling_mask"]
    assert server.get("/openapi.json")["paths"][ROUTE] == {"post": {}}

    flags = "--enable-control --tp 2 --dtype float32 --logprobs-mode processed_logprobs"
    with serving(model, *flags.split()) as other:
        info = other.get("/server_info")
        assert other.get("/get_server_info") == info
        # No flag is needed for the mask.
        assert [len(ids) for ids in choices(other, top_k=3)[0]["sampling_mask"]] == [3] * 5
        assert choices(other)[0]["sampling_mask"] is None
    assert (info["tp_size"], info["dp_size"], info["pp_size"]) == (2, 1, 1)
    config = info["vllm_config"]
    assert config["weight_transfer_config"] == {"backend": "gloo"}
    assert config["model_config"]["dtype"] == "torch.float32"
    assert config["model_config"]["return_sampling_mask"]


def test_token_ids_give_what_a_completion_gives(server):
    params = {"n": 2, "max_tokens": 5, "seed": 3, "logprobs": 2, "prompt_logprobs": 1}
    reply = server.post(ROUTE, {"token_ids": PROMPT, "sampling_params": params, "request_id": "a"})
    ids = {"return_token_ids": True, "return_tokens_as_token_ids": True}
    wanted = server.post("/v1/completions", {"prompt": PROMPT} | params | ids)["choices"]
    assert reply["request_id"] == "a" and reply["prompt_logprobs"] == wanted[0]["prompt_logprobs"]
    for choice, other in zip(reply["choices"], wanted, strict=True):
        content = choice["logprobs"]["content"]
        assert [at["token_id"] for at in content] == choice["token_ids"] == other["token_ids"]
        assert [at["top_logprobs"][0]["token_id"] for at in content] == choice["token_ids"]
        top = [{best["token"]: best["logprob"] for best in at["top_logprobs"]} for at in content]
        assert top == other["logprobs"]["top_logprobs"]


def test_a_request_may_ask_for_the_distribution_that_was_drawn_from(server):
    [choice] = choices(server, logprobs_mode="processed_logprobs", top_k=4, logprobs=4)
    for at, mask in zip(choice["logprobs"]["content"], choice["sampling_mask"], strict=True):
        assert sorted(best["token_id"] for best in at["top_logprobs"]) == mask
        assert sum(math.exp(best["logprob"]) for best in at["top_logprobs"]) == pytest.approx(1)
    assert choices(server, top_k=4)[0]["sampling_mask"] is None


def test_a_stream_adds_up_to_the_whole_reply(server):
    body = {"token_ids": PROMPT, "sampling_params": {"max_tokens": 9, "seed": 3}}
    with server.stream(ROUTE, body) as stream:
        streamed = [token for event in stream for token in event["choices"][0]["token_ids"]]
    assert streamed == server.post(ROUTE, body)["choices"][0]["token_ids"]


@pytest.mark.parametrize(
    ("path", "fields", "cause"),
    [
        (ROUTE, {"features": {"mm_hashes": {}}}, "data URLs in the field images"),
        ("/v1/chat/completions/render", {}, "data URLs in the field images"),
        (ROUTE, {"sampling_params": {"output_kind": 1}}, "sampling_params: output_kind"),
        (ROUTE, {"sampling_params": {"logprobs_mode": "best"}}, "processed_logprobs"),
        (ROUTE, {"token_ids": "text"}, "token_ids"),
    ],
)
def test_what_cannot_be_honoured_is_refused(server, path, fields, cause):
    assert cause in server.post(path, {"token_ids": PROMPT} | fields, status=400)


def test_the_load_is_also_reported_under_vllms_names(server):
    with server.endless():
        server.wait_for(**{"vllm:num_requests_running 0": 1, "vllm:num_requests_waiting 0": 0})
        metrics = server.metrics()
    assert metrics["vllm:kv_cache_usage_perc 0"] == metrics["kv_cache_usage_ratio"] > 0
    room = server.get("/server_info")["max_total_num_tokens"]
    assert metrics[f"vllm:cache_config_info 0 {room}"] == 1
    server.wait_until_idle()
