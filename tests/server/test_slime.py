"""What slime asks of a server besides broadcasts, directly and through SGLang's router."""

import base64
import json
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support import cli
from support.environments import environment
from support.processes import running, wait_until
from support.ranks import free_port
from support.server import ENDLESS, last, serving
from support.worded_model import tiny_weights

# All that slime's default rollout sends.
SAMPLING = {
    "temperature": 0.8,
    "top_p": 0.5,
    "top_k": 20,
    "max_new_tokens": 6,
    "stop": None,
    "stop_token_ids": None,
    "skip_special_tokens": False,
    "no_stop_trim": True,
    "spaces_between_special_tokens": False,
    "sampling_seed": 3,
    "custom_params": {"return_top_p_token_ids": True},
}
ROLLOUT = {"input_ids": [5, 6], "sampling_params": SAMPLING, "return_logprob": True}

ROUTER = """
import sys
from sglang_router.router import Router
from sglang_router.router_args import RouterArgs

port, metrics_port = map(int, sys.argv[1:])
hosts = {"host": "127.0.0.1", "prometheus_host": "127.0.0.1"}
arguments = RouterArgs(port=port, prometheus_port=metrics_port, log_level="warn", **hosts)
Router.from_args(arguments).start()
"""


def unpacked(text):
    return np.frombuffer(base64.b64decode(text), "<i4")


def requests_left(server):
    (load,) = server.get("/v1/loads?include=core,disagg,queues")["loads"]
    assert server.get("/get_load")[0].keys() == load.keys()
    assert load["num_reqs"] == load["num_running_reqs"] + load["num_waiting_reqs"]
    return load["num_reqs"]


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def test_top_p_tokens_are_those_that_the_logprobs_are_normalised_over(server):
    reply = server.post("/generate", ROLLOUT)
    meta_info = reply["meta_info"]
    ids, offsets = (unpacked(meta_info[f"top_p_token_{key}"]) for key in ("ids", "offsets"))
    assert (offsets[0], offsets[-1], len(offsets)) == (0, len(ids), 7)

    plain = ROLLOUT | {"sampling_params": SAMPLING | {"custom_params": None}}
    unfiltered = server.post("/generate", plain | {"top_logprobs_num": 20})
    assert unfiltered["output_ids"] == reply["output_ids"]
    for index, best in enumerate(unfiltered["meta_info"]["output_top_logprobs"]):
        shares = np.exp([logprob for logprob, _, _ in best])
        count = np.searchsorted(np.cumsum(shares) / shares.sum(), 0.5) + 1
        kept = [token for _, token, _ in best[:count]]
        assert list(ids[offsets[index] : offsets[index + 1]]) == sorted(kept)
        logprob, token, _ = meta_info["output_token_logprobs"][index]
        expected = np.log(shares[kept.index(token)] / shares[:count].sum())
        assert logprob == pytest.approx(expected, abs=1e-5)

    other = ROLLOUT | {"sampling_params": {"custom_params": {"bias": 1}}}
    assert "custom_params" in server.post("/generate", other, status=400)


def test_after_an_abort_the_load_empties_and_all_have_partial_outputs(controlled, pool):
    body = ROLLOUT | {"sampling_params": SAMPLING | ENDLESS}
    begun = pool.submit(controlled.post, "/generate", body)
    wait_until(lambda: controlled.metrics()["generation_tokens_total"] > 0)
    controlled.post("/pause_generation", {"mode": "retract"})
    held = pool.submit(controlled.post, "/generate", body)
    wait_until(lambda: requests_left(controlled) == 2)

    controlled.post("/abort_request", {"abort_all": True})
    wait_until(lambda: requests_left(controlled) == 0)
    for call, has_tokens in ((begun, True), (held, False)):
        meta_info = call.result(60)["meta_info"]
        assert (meta_info["finish_reason"], meta_info["prompt_tokens"]) == ({"type": "abort"}, 2)
        count = len(meta_info["output_token_logprobs"])
        assert (count > 0, len(unpacked(meta_info["top_p_token_offsets"]))) == (
            has_tokens,
            count + 1,
        )


def test_the_trainer_names_versions(controlled, other_model):
    def version():
        named = controlled.post("/generate", ROLLOUT)["meta_info"]["weight_version"]
        assert controlled.get("/get_weight_version")["weight_version"] == named
        assert controlled.get("/get_model_info")["weight_version"] == named
        return named, controlled.client.weight_version

    def from_disk(path, name, status):
        body = {"model_path": str(path), "weight_version": name, "flush_cache": False}
        controlled.post("/update_weights_from_disk", body, status=status)

    assert version() == (0, 0)
    from_disk(other_model, "17", 200)
    assert version() == ("17", 1)
    from_disk("/absent", "18", 400)
    from_disk(other_model, "x" * 257, 400)
    assert version() == ("17", 1)
    controlled.client.update_weights(tiny_weights())
    assert version() == (2, 2)
    with controlled.endless() as stream:
        controlled.post("/update_weight_version", {"new_version": "best"})
        assert last(stream)["choices"][0]["finish_reason"] == "abort"
    assert version() == ("best", 2)


def test_trusted_clients_need_no_key(model):
    def trusting(*networks):
        flags = [f"--trusted-clients={network}" for network in networks]
        return ["--enable-control", "--api-key", "sesame", *flags]

    with serving(model, *trusting("10.0.0.0/8", "127.0.0.0/31")) as server:
        server.post("/pause_generation", {}, headers={"Host": "rollouts.example"})
        server.post("/continue_generation", {}, status=403, headers={"Origin": "null"})
    with serving(model, *trusting("127.0.0.2/31", "127.0.0.3", "::1")) as server:
        server.post("/pause_generation", {}, status=401)
        server.get("/health_generate")
    for flags in (["--trusted-clients", "::1"], trusting("10.0.0.0/33"), trusting("localhost")):
        assert "--trusted-clients" in cli.lockstep("serve", "-m", model, *flags, status=2).stderr


def test_sglangs_router_takes_it_as_a_worker(controlled, pool):
    def call(path, body=None):
        data = body and json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "X-SMG-Routing-Key": "one"}
        request = urllib.request.Request(f"http://127.0.0.1:{port}{path}", data, headers)
        with opener.open(request, timeout=60) as response:
            return json.load(response)

    def workers():
        assert router.poll() is None
        try:
            return call("/workers")["workers"]
        except OSError:
            return None

    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    port = free_port()
    command = [sys.executable, "-c", ROUTER, str(port), str(free_port())]
    env = environment("sglang-router") | {"HF_HUB_OFFLINE": "1"}
    with running(command, env, stdout=None, stderr=None) as router:
        wait_until(lambda: workers() == [])
        call("/workers", {"url": controlled.url, "worker_type": "regular"})
        wait_until(lambda: [worker["is_healthy"] for worker in workers()] == [True])
        # This release of the router drops custom_params.
        body = ROLLOUT | {"sampling_params": SAMPLING | {"custom_params": None}}
        expected = controlled.post("/generate", body)["meta_info"]

        controlled.post("/pause_generation", {})
        held = pool.submit(call, "/generate", body)
        wait_until(lambda: held.done() or requests_left(controlled) == 1)
        controlled.post("/continue_generation", {})
        routed = held.result(60)["meta_info"]
        for key in ("output_token_logprobs", "weight_version"):
            assert routed[key] == expected[key]
        (model,) = controlled.get("/v1/models")["data"]
        assert call("/v1/completions", {"model": model["id"], "prompt": "a"})["choices"]
        assert " 404 " not in controlled.log()
