"""Command lines and request fields that were written for `vllm serve`."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest
from support.cli import lockstep
from support.server import serving

BODY = {"prompt": "Once upon a time there was", "max_tokens": 4, "seed": 1}


def text(server, body):
    return server.post("/v1/completions", body)["choices"][0]["text"]


def test_the_command_line_of_trl(model, server):
    flags = """--host 127.0.0.1 -tp 2 --data_parallel_size=1 --gpu-memory-utilization 0.9
        --dtype auto --kv-cache-dtype auto --model-impl vllm --uvicorn-log-level warning
        --max_model_len 512 --enable-prefix-caching --trust-remote-code --enable-scale-out
        --logprobs-mode processed_logprobs --max-logprobs 100 --swap-space 4 --return-sampling-mask
        --disable-custom-all-reduce --no-enable-chunked-prefill --load-format safetensors""".split()
    flags += ["--weight-transfer-config", json.dumps({"backend": "nccl"})]
    flags += ["--speculative-config", json.dumps({"method": "ngram", "num_speculative_tokens": 2})]
    with serving(None, model, *flags) as ported:
        assert text(ported, BODY | {"logprobs": 100}) == text(server, BODY)
        assert "the limit is 100" in ported.post(
            "/v1/completions", BODY | {"logprobs": 101}, status=400
        )
        assert ported.get("/get_world_size")["world_size"] == 2
        assert ported.get("/v1/models")["data"][0]["max_model_len"] == 512
        text(ported, {"prompt": [5, 6] * 9, "logit_bias": {"5": 100}})
        assert ported.metrics()["accepted_drafts_total"] > 0
        assert "/v1/completions 200" not in ported.log()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--cpu-offload-gb 2", "use tensor_parallel_size"),
        ("--kv-cache-dtype fp8_e5m2", "fp8_e4m3"),
        ("--dtype half", "use bfloat16, or float32"),
        ("--enable-log-requests", "never logs a request's text"),
        ("--hf-token secret", "hf_token is not supported; set the variable HF_TOKEN"),
        ("--uvicorn-log-level loud", "loud"),
        ('--speculative-config {"model":"x"}', "the key model is not supported"),
        ('--speculative-config {"method":"eagle"}', "eagle"),
        ("--speculative-config {} --speculative-method mtp", "excludes"),
        ("--model other", "excludes"),
        ("another", "another"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(model, flags, message):
    assert message in lockstep("serve", model, "--port", 0, *flags.split(), status=2).stderr


def test_every_route_truncates(model):
    long = "word " * 500
    with serving(model, "--max-model-len", 64) as server:
        ids = server.post("/tokenize", {"prompt": long})["tokens"]
        cut = {"truncate_prompt_tokens": 9, "max_tokens": 2, "return_token_ids": True}
        echo = server.post("/v1/completions", cut | {"prompt": long, "echo": True})["choices"][0]
        assert echo["prompt_token_ids"] == ids[-9:]
        assert echo["text"].startswith(" word" * 8 + " ") and len(echo["text"]) < 100
        messages = [{"role": "user", "content": long}]
        reply = server.post("/v1/chat/completions", cut | {"messages": messages})
        whole = server.post("/tokenize", {"messages": messages})["tokens"]
        assert reply["prompt_token_ids"] == whole[-9:]
        reply = server.client.generate(long, {"truncate_prompt_tokens": -1, "max_new_tokens": 4})
        assert reply["meta_info"]["prompt_tokens"] == 60


@pytest.mark.parametrize(
    ("route", "body", "urgent"),
    [
        ("/v1/completions", {"prompt": [5], "max_tokens": 1}, -(2**40)),
        ("/generate", {"input_ids": [5], "sampling_params": {"max_new_tokens": 1}}, 1),
    ],
)
def test_an_urgent_request_passes_those_that_wait(model, route, body, urgent):
    endless = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}
    # With one sample at a time, any of the others that went first would never let it run.
    with ThreadPoolExecutor(9) as pool, serving(model, "--max-num-seqs", 1) as server:
        with server.endless():
            for _ in range(8):
                pool.submit(server.post, "/v1/completions", endless)
            server.wait_for(num_requests_waiting=8)
            hurried = pool.submit(server.post, route, body | {"priority": urgent})
            server.wait_for(num_requests_waiting=9)
        assert hurried.result(60) and server.metrics()["num_requests_queued"] == 8
