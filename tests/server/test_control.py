"""Pauses, aborts, sleep and weights, over HTTP and through Client."""

import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import save
from support.processes import wait_until
from support.server import ENDLESS, last, post_head, read_reply, serving
from support.worded_model import save_worded_adapter, tiny_weights

from lockstep import Client, CommError, InvalidArgument, NotServing, digest

OLD, NEW = tiny_weights(0), tiny_weights(1)
SEEDED = {"sampling_seed": 7, "max_new_tokens": 8, "ignore_eos": True}


def rollout(client, prompt=(5, 6), **sampling):
    return client.generate(input_ids=prompt, sampling_params=SEEDED | sampling, return_logprob=True)


def bits(reply):
    return reply["meta_info"]["output_token_logprobs"]


@pytest.fixture(scope="module")
def old_bits(server):
    return bits(rollout(server.client))


@pytest.fixture(scope="module")
def new_bits(other_model, old_bits):
    with serving(other_model) as server:
        found = bits(rollout(server.client))
    assert found != old_bits
    return found


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


def in_flight(server, pool, **arguments):
    """The future of an endless request that has some tokens."""
    before = server.metrics()["generation_tokens_total"]
    sampling = SEEDED | ENDLESS
    future = pool.submit(
        server.client.generate, None, sampling, [5, 6], return_logprob=True, **arguments
    )
    wait_until(lambda: server.metrics()["generation_tokens_total"] > before)
    return future


def assert_serves(client, weights, expected, version):
    reply = rollout(client)
    assert (bits(reply), reply["meta_info"]["weight_version"]) == (expected, version)
    assert (client.weights_digest(), client.weight_version) == (digest(weights), version)


def send_head(connection, length, query=""):
    connection.sendall(f"PUT /weights{query} HTTP/1.1\r\nContent-Length: {length}\r\n\r\n".encode())


def test_an_aborted_request_resumes_as_if_unbroken(controlled, pool):
    client = controlled.client
    future = in_flight(controlled, pool, rid="mine")
    with controlled.endless(request_id="theirs") as other:
        assert (client.abort("nobody"), client.abort("mine")) == (0, 1)
        partial = future.result(60)
        assert client.abort() == 1
        assert last(other)["choices"][0]["finish_reason"] == "abort"
    assert partial["meta_info"]["finish_reason"] == {"type": "abort"}

    done = partial["output_ids"]
    rest = rollout(client, [5, 6, *done], max_new_tokens=20)
    unbroken = rollout(client, max_new_tokens=len(done) + 20)
    assert done and bits(partial) + bits(rest) == bits(unbroken)


def test_a_pause_aborts_by_default(controlled, pool):
    future = in_flight(controlled, pool)
    assert controlled.post("/pause")["status"] == "paused"
    assert future.result(60)["meta_info"]["finish_reason"] == {"type": "abort"}
    assert controlled.client.is_paused() and controlled.client.status() == "paused"


def test_a_wait_for_a_pause_ends_with_its_client_a_drain_or_its_time(model, pool):
    with serving(model, "--enable-control", "--trainer-timeout", 0.2) as server:
        server.client.pause()
        assert "--trainer-timeout" in server.post("/generate", {"text": "a"}, status=503)
    with serving(model, "--enable-control") as server:
        server.client.pause()
        with server.connect() as connection:
            connection.sendall(post_head("/generate", 12) + b'{"text":"a"}')
            server.wait_for(num_requests_queued=1)
        server.wait_for(num_requests_queued=0)
        held = pool.submit(rollout, server.client)
        server.wait_for(num_requests_queued=1)
        server.process.terminate()
        assert held.result(60)["meta_info"]["finish_reason"] == {"type": "abort"}
        assert server.exit_status() == 0


def test_a_request_that_waits_for_a_pause_can_be_aborted(controlled, pool):
    controlled.client.pause()
    held = pool.submit(controlled.client.generate, "a", {"n": 2}, rid="held")
    refused = pool.submit(controlled.post, "/v1/completions", {"prompt": "a"}, status=410)
    controlled.wait_for(num_requests_queued=3)
    assert (controlled.client.abort("held_2"), controlled.client.abort("held_1")) == (0, 1)
    assert [reply["output_ids"] for reply in held.result(60)] == [[], []]
    assert controlled.client.abort() == 1 and "was aborted" in refused.result(60)


def test_a_call_whose_client_leaves_before_its_turn_is_not_made(controlled, pool):
    with controlled.endless():
        pausing = pool.submit(controlled.client.pause)
        with pytest.raises(TimeoutError):
            pausing.result(0.3)
        with pytest.raises(CommError, match="timed out"):
            Client(controlled.url, timeout=0.3).sleep()
        wait_until(lambda: "POST /sleep 499" in controlled.log())
    pausing.result(60)
    assert controlled.get("/flush_cache")["status"] == "paused"


def test_a_pause_can_wait_for_requests_and_hold_new_ones(controlled, pool, old_bits):
    running = in_flight(controlled, pool, rid="running")
    pausing = pool.submit(controlled.post, "/pause?mode=wait")
    with pytest.raises(TimeoutError):
        pausing.result(0.3)
    controlled.client.abort("running")
    assert pausing.result(60)["status"] == "paused" and running.result(60)

    held = pool.submit(rollout, controlled.client)
    controlled.wait_for(num_requests_queued=1)
    controlled.client.resume()
    assert bits(held.result(60)) == old_bits


def test_a_pause_whose_client_has_left_is_given_up(controlled):
    with controlled.endless():
        with pytest.raises(CommError, match="timed out"):
            Client(controlled.url, timeout=0.3).pause(running="finish")
        assert controlled.client.reset_prefix_cache() and not controlled.client.is_paused()


def test_kept_requests_go_on_under_the_new_weights(controlled):
    with controlled.endless(return_token_ids=True) as stream:
        controlled.post("/pause?mode=keep&clear_cache=false")
        assert controlled.client.update_weights(NEW) == 1
        controlled.post("/resume")
        versions = (event["choices"][0]["token_weight_versions"] for event in stream)
        assert next(found for found in versions if 1 in found)[-1] == 1
        assert set(next(versions)) == {1}


def test_generate_says_which_tokens_had_which_weights(controlled, pool):
    future = in_flight(controlled, pool)
    controlled.client.update_weights(NEW, running="keep")
    before = controlled.metrics()["generation_tokens_total"]
    wait_until(lambda: controlled.metrics()["generation_tokens_total"] > before)
    controlled.client.abort()
    reply = future.result(60)
    versions = reply["meta_info"]["token_weight_versions"]
    assert (versions[0], versions[-1], len(versions)) == (0, 1, len(reply["output_ids"]))


def test_replies_say_which_tokens_had_which_adapter(controlled, pool, tmp_path):
    old, new = (save_worded_adapter(tmp_path / str(seed), seed) for seed in (1, 2))
    controlled.client.load_adapter("policy", old)
    future = in_flight(controlled, pool, lora_path=str(old))
    with controlled.endless(model="policy", return_token_ids=True) as stream:
        controlled.client.load_adapter("policy", new, running="keep")
        versions = (event["choices"][0]["token_adapter_versions"] for event in stream)
        assert next(found for found in versions if 2 in found)[-1] == 2
        controlled.client.abort()
    reply = future.result(60)
    versions = reply["meta_info"]["token_adapter_versions"]
    assert (versions[0], versions[-1], len(versions)) == (1, 2, len(reply["output_ids"]))


def test_kept_requests_fail_if_an_update_loses_the_weights(controlled):
    with controlled.endless() as stream:
        controlled.call("PUT", "/weights?mode=keep", save(NEW)[:-10], status=400)
        assert "an update failed" in last(stream)["error"]["message"]


def test_asleep_it_says_so_and_wakes_with_the_same_bits(controlled, old_bits):
    assert controlled.post("/sleep?level=1")["status"] == "asleep"
    assert controlled.client.is_sleeping() and controlled.metrics()["sleeping"] == 1
    assert "asleep" in controlled.post("/v1/completions", {"prompt": "a"}, status=409)
    controlled.post("/wake_up?tags=weights&tags=kv_cache")
    assert_serves(controlled.client, OLD, old_bits, 0)


def test_released_memory_needs_weights_again(controlled, other_model, new_bits):
    controlled.post("/release_memory_occupation", {})
    assert controlled.post("/resume_memory_occupation", {})["status"] == "missing_weights"
    with pytest.raises(NotServing, match="weights are missing"):
        rollout(controlled.client)
    controlled.post("/update_weights_from_disk", {"model_path": "/absent"}, status=400)
    reply = controlled.post("/update_weights_from_disk", {"model_path": str(other_model)})
    assert reply["success"] and reply["status"] == "ok"
    assert_serves(controlled.client, NEW, new_bits, 1)


def test_client_sends_every_kind_of_array(controlled):
    import ml_dtypes
    import torch

    def of_every_kind():
        kinds = [
            lambda values: torch.tensor(values).bfloat16(),
            lambda values: torch.tensor(values.T.copy()).half().transpose(0, -1),
            lambda values: torch.nn.Parameter(torch.tensor(values)),
            lambda values: values.astype(ml_dtypes.bfloat16),
            lambda values: np.asfortranarray(values, np.float64),
        ]
        weights = {name: kinds[i % 5](values) for i, (name, values) in enumerate(NEW.items())}
        return weights | {"model.norm.weight": array.array("f", range(16))}

    client, weights = controlled.client, of_every_kind()
    for version, given in enumerate([weights, OLD, iter(weights.items())], 1):
        assert client.update_weights(given) == version
        assert client.weights_digest() == digest(OLD if given is OLD else weights)


def test_what_safetensors_saves_can_come_in_parts(controlled, pool, new_bits):
    first, *others = NEW.items()
    opened = controlled.call("PUT", "/weights?more=1", save(dict([first])))
    assert (opened["status"], opened["weight_version"]) == ("updating", 0)
    held = pool.submit(rollout, controlled.client)
    controlled.wait_for(num_requests_waiting=1)
    digesting = pool.submit(controlled.client.weights_digest)
    controlled.wait_for(num_control_calls_waiting=1)

    data = save(dict(others))
    in_chunks = (data[start : start + 1000] for start in range(0, len(data), 1000))
    rest = f"/weights?update_id={opened['update_id']}"
    assert controlled.call("PUT", rest, in_chunks)["weight_version"] == 1
    assert (bits(held.result(60)), digesting.result(60)) == (new_bits, digest(NEW))


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        (b"", "the body is empty"),
        (b"not safetensors", "header"),
        (save(NEW | {"z.weight": np.zeros(1, np.float32)}), "z.weight"),
        (save(NEW | {"model.norm.weight": np.zeros(3, np.float32)}), "model.norm.weight"),
        (save(NEW | {"model.norm.weight": np.zeros((), np.float32)}), "model.norm.weight"),
    ],
    ids=["empty", "garbage", "name", "shape", "scalar"],
)
def test_a_bad_header_leaves_the_old_weights(controlled, old_bits, body, cause):
    assert cause in controlled.call("PUT", "/weights", body, status=400)
    assert_serves(controlled.client, OLD, old_bits, 0)


@pytest.mark.serial
@pytest.mark.parametrize("stalls", [False, True])
@pytest.mark.parametrize("kept", [2000, -10])
def test_a_cut_upload_never_mixes_weights(model, old_bits, new_bits, kept, stalls):
    """The first cut is within the first tensor, so nothing has been written."""
    data = save(NEW)
    with serving(model, "--enable-control", "--dp", 2, "--client-timeout", 1) as server:
        with server.connect() as connection:
            send_head(connection, len(data))
            connection.sendall(data[:kept])
            assert not stalls or read_reply(connection)[0] == 408
        wait_until(lambda: "was abandoned" in server.log() and "PUT /weights" in server.log())
        if kept > 0:
            assert_serves(server.client, OLD, old_bits, 0)
        else:
            assert "weights are missing" in server.post("/generate", {"text": "a"}, status=409)
        assert server.client.update_weights(NEW) == 1
        assert_serves(server.client, NEW, new_bits, 1)


@pytest.mark.serial
def test_a_trainer_that_dies_between_parts_holds_up_nobody(model, new_bits):
    part = save(dict([next(iter(NEW.items()))]))
    with serving(model, "--enable-control", "--client-timeout", 1) as server:
        stale = server.call("PUT", "/weights?more=1", part)["update_id"]
        assert "weights are missing" in server.post("/generate", {"text": "a"}, status=409)
        late = server.call("PUT", f"/weights?update_id={stale}", save(NEW), status=409)
        assert "did not come in time" in late

        server.call("PUT", "/weights?more=1&begin=1", part)
        assert server.client.update_weights(NEW) == 1
        assert_serves(server.client, NEW, new_bits, 1)


@pytest.mark.serial
def test_a_part_without_its_id_is_not_taken_for_a_whole_update(model):
    first, *others = NEW.items()
    with serving(model, "--enable-control", "--client-timeout", 1) as server:
        server.call("PUT", "/weights?more=1", save(dict([first])))
        assert "update_id" in server.call("PUT", "/weights", save(dict(others)), status=409)
        assert server.client.weight_version == 0


def in_a_pause(client):
    client.pause()
    version = client.update_weights(iter(OLD.items()))
    client.resume()
    return version


SENDERS = {
    "dict": lambda server, _: server.client.update_weights(OLD),
    "iterator": lambda server, _: server.client.update_weights(iter(OLD.items())),
    "curl": lambda server, _: server.call("PUT", "/weights", save(OLD))["weight_version"],
    "disk": lambda server, folder: server.client.update_weights_from_disk(folder),
    "paused": lambda server, _: in_a_pause(server.client),
}


def test_two_senders_take_turns(controlled, model, pool, old_bits):
    def interrupted_by(sender, second):
        for index, pair in enumerate(NEW.items()):
            yield pair
            if index == 3:
                second += [pool.submit(controlled.client.weights_digest)]
                controlled.wait_for(num_control_calls_waiting=1)
                second += [pool.submit(sender, controlled, model)]
                controlled.wait_for(num_control_calls_waiting=2)

    for turn, sender in enumerate(SENDERS.values()):
        second = []
        assert controlled.client.update_weights(interrupted_by(sender, second)) == 2 * turn + 1
        assert [call.result(60) for call in second] == [digest(NEW), 2 * turn + 2]
        assert_serves(controlled.client, OLD, old_bits, 2 * turn + 2)


def test_an_upload_whose_client_leaves_before_its_turn_is_not_made(controlled, new_bits):
    update_id = controlled.call("PUT", "/weights?more=1", save(NEW))["update_id"]
    with pytest.raises(CommError, match="timed out"):
        Client(controlled.url, timeout=0.3).update_weights({"model.norm.weight": np.ones(16)})
    wait_until(lambda: "PUT /weights 499" in controlled.log())
    controlled.call("PUT", f"/weights?update_id={update_id}")
    assert_serves(controlled.client, NEW, new_bits, 1)


def test_a_part_with_a_bad_query_ends_its_update(controlled, new_bits):
    first, *others = NEW.items()
    controlled.call("PUT", "/weights?more=1", save(dict([first])))
    controlled.call("PUT", "/weights?update_id=1&mor=1", save(dict(others)), status=400)
    assert "uploads failed" in controlled.call("PUT", "/weights?update_id=1", status=409)

    controlled.call("PUT", "/weights?more=1", save(NEW))
    controlled.call("PUT", "/weights?update_id=7&mor=1", status=400)  # Another's.
    controlled.call("PUT", "/weights?update_id=2", iter([]))  # Chunked, and empty.
    assert_serves(controlled.client, NEW, new_bits, 1)


def test_an_iterator_that_raises_abandons_its_update(controlled, new_bits):
    def failing():
        yield next(iter(NEW.items()))
        raise MemoryError

    client = controlled.client
    with pytest.raises(MemoryError):
        client.update_weights(failing())
    assert client.status() == "missing_weights"
    with pytest.raises(InvalidArgument, match="NaN"):
        client.update_weights(NEW | {"model.norm.weight": np.full(16, np.nan)})
    assert client.update_weights(iter(NEW.items())) == 1
    assert_serves(client, NEW, new_bits, 1)


def test_client_has_a_key_and_outlives_its_server(model):
    with serving(model, "--enable-control", "--api-key", "sesame") as server:
        with pytest.raises(InvalidArgument, match="API key"):
            server.client.update_weights(NEW)
        client = Client(f"{server.url}/v1/", api_key="sesame")
        client.wait_until_ready()
        client.sleep(2, ["weights"])
        client.wake_up()
        assert client.update_weights(NEW) == 1
    with pytest.raises(CommError, match=f"127.0.0.1:{server.port}.*refused"):
        client.wait_until_ready(0.2)
