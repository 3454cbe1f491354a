"""Weights that a trainer broadcasts over torch.distributed, in slime's sequence of calls."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from support.processes import children, is_alive, wait_until
from support.ranks import free_port
from support.server import last, serving
from support.slime import GROUP, buckets, receiving, slime
from support.worded_model import tiny_weights

from lockstep import digest

OLD, NEW = tiny_weights(0), tiny_weights(1)
FIRST, *LATER = buckets(NEW)
HEAD = {"lm_head.weight": NEW["model.embed_tokens.weight"]}
PROMPT = {"input_ids": [5, 6], "sampling_params": {"sampling_seed": 7, "max_new_tokens": 8}}


def rollout(server):
    meta_info = server.post("/generate", PROMPT | {"return_logprob": True})["meta_info"]
    return meta_info["output_token_logprobs"], meta_info["weight_version"]


def refusal(server):
    return server.post("/generate", PROMPT, status=409)


def assert_holds(server, weights, version):
    assert server.client.weights_digest() == digest(weights)
    assert server.get("/get_weight_version")["weight_version"] == rollout(server)[1] == version


@pytest.fixture
def pool():
    with ThreadPoolExecutor() as threads:
        yield threads


@pytest.fixture(scope="module")
def connected(model):
    with receiving(model) as server, slime(server) as trainer:
        trainer.connect()
        yield server, trainer


@pytest.fixture
def pair(connected):
    """A server that holds OLD as the version "old", and a trainer in its group."""
    connected[1].update(OLD, "old")
    return connected


def test_two_servers_in_one_group_get_each_step(model, other_model, pool):
    with serving(other_model) as fresh:
        new_bits = rollout(fresh)[0]
    with receiving(model) as one, receiving(model, "--tp", 2) as two, slime(one, two) as trainer:
        old_bits = rollout(one)[0]
        assert old_bits != new_bits
        trainer.connect()
        for step, (weights, bits) in enumerate([(NEW, new_bits), (OLD, old_bits)], 1):
            trainer.pause()
            held = [pool.submit(rollout, server) for server in (one, two)]
            for bucket in buckets(weights):
                reply = trainer.send(bucket, weight_version=f"step {step}")
                assert reply["status"] == "updating" and not any(call.done() for call in held)
            assert two.get("/health_generate")["status"] == "paused"
            trainer.post("/continue_generation")
            assert [call.result(60) for call in held] == [(bits, f"step {step}")] * 2
            for server in (one, two):
                assert_holds(server, weights, f"step {step}")
                assert server.client.weight_version == step
        trainer.disconnect()
        assert not children(one.process.pid)


def die_within_a_bucket(trainer):
    calls = trainer.announce(LATER[0], status=409)
    trainer.tell("broadcast", GROUP, list(LATER[0].values())[:1], "float32", False)
    trainer.kill()
    assert "has gone" in calls[0].result(60)


def die_between_buckets(trainer):
    trainer.kill()


def test_a_dead_trainer_leaves_a_server_that_says_so_and_takes_the_next(model, pool):
    with receiving(model) as server:
        with slime(server) as trainer:
            trainer.meet()
        wait_until(lambda: "has gone" in server.log() and not children(server.process.pid))
        assert_holds(server, OLD, 0)

        for die in (die_within_a_bucket, die_between_buckets):
            with slime(server) as trainer:
                trainer.connect()
                trainer.update(OLD, die.__name__)
                assert_holds(server, OLD, die.__name__)
                trainer.pause()
                held = pool.submit(refusal, server)
                trainer.send(FIRST, weight_version="lost")
                die(trainer)
                for message in (held.result(60), refusal(server)):
                    assert "weights are missing" in message and "has gone" in message
                assert server.get("/health_generate")["status"] == "missing_weights"
                assert "has gone" in trainer.announce(FIRST, status=409)[0].result(60)

        with slime(server) as trainer:
            trainer.post("/destroy_weights_update_group", {"group_name": GROUP})
            trainer.connect()
            trainer.update(NEW, "1")
            assert_holds(server, NEW, "1")


def test_a_trainer_that_never_listens_holds_up_nobody(model):
    body = {"master_address": "127.0.0.1", "master_port": free_port(), "backend": "gloo"}
    with receiving(model, "--client-timeout", 0.3) as server:
        body |= {"rank_offset": 1, "world_size": 2}
        assert "did not listen" in server.post("/init_weights_update_group", body, status=409)
        assert not children(server.process.pid)
        assert_holds(server, OLD, 0)


def test_a_pause_that_ends_on_some_of_the_tensors_serves_none(pair):
    server, trainer = pair
    trainer.pause()
    trainer.send(FIRST)
    assert "still lacked model.layers.0.mlp" in trainer.post("/continue_generation", status=409)[0]
    assert "the pause ended" in refusal(server)
    assert "the update failed" in trainer.send(LATER[0], status=409)


def test_a_second_pause_does_not_add_to_the_first(pair):
    server, trainer = pair
    trainer.pause()
    trainer.send(FIRST)
    trainer.pause()
    for bucket in LATER:
        trainer.send(bucket)
    trainer.post("/continue_generation", status=409)
    assert "weights are missing" in refusal(server)


@pytest.mark.parametrize(
    ("tensor", "cause"),
    [({"z.weight": np.ones(1)}, "no tensor z.weight"), ({"model.norm.weight": np.ones(3)}, "[16]")],
)
def test_a_wrong_first_bucket_frees_the_trainer_and_leaves_the_old_weights(pair, tensor, cause):
    server, trainer = pair
    trainer.pause()
    assert cause in trainer.send(FIRST | tensor, status=400)
    assert cause in trainer.send(LATER[0], status=409)
    trainer.post("/continue_generation")
    assert_holds(server, OLD, "old")


def test_without_a_pause_an_update_ends_with_its_last_tensor(pair, pool):
    server, trainer = pair
    trainer.send(FIRST)
    held = pool.submit(rollout, server)
    server.wait_for(num_requests_waiting=1)
    assert trainer.send(LATER[0])["status"] == "updating"
    assert trainer.send(LATER[1], weight_version="new")["status"] == "ok"
    assert held.result(60)[1] == "new"
    assert "tied head" in trainer.send(HEAD, status=409)
    assert_holds(server, NEW, "new")


def test_what_cannot_act_in_an_open_update_is_refused(pair):
    server, trainer = pair
    trainer.send(FIRST)
    assert "first bucket" in trainer.send(LATER[0], abort_all_requests=True, status=409)
    naming = {"new_version": "new", "abort_all_requests": True}
    assert "/abort_request" in server.post("/update_weight_version", naming, status=400)
    for bucket in LATER:
        trainer.send(bucket, weight_version="new")
    assert_holds(server, NEW, "new")


def test_the_rest_of_a_failed_update_does_not_join_the_next(pair):
    server, trainer = pair
    trainer.send(FIRST)
    spoilt = {name: array * np.nan for name, array in LATER[0].items()}
    assert "NaN" in trainer.send(spoilt, status=400)
    for bucket in [LATER[1], *buckets(OLD)[:2]]:
        trainer.send(bucket, status=409)
    assert "NaN" in refusal(server)


def test_a_call_that_waits_for_a_whole_update_ends_it(pair):
    server, trainer = pair
    trainer.pause()
    trainer.send(NEW)
    trainer.post("/update_weight_version", {"new_version": "late"})
    assert server.client.weights_digest() == digest(NEW)
    trainer.post("/continue_generation")
    assert_holds(server, NEW, "late")


def test_kept_requests_go_on_under_the_broadcast_weights(pair):
    server, trainer = pair
    with server.endless(return_token_ids=True) as stream:
        trainer.pause("retract")
        trainer.send(NEW)
        version = trainer.post("/continue_generation")[0]["weight_version"]
        assert any(version in event["choices"][0]["token_weight_versions"] for event in stream)


@pytest.mark.parametrize("seed", range(8))
def test_any_order_of_buckets_serves_all_of_a_version_or_nothing(pair, seed):
    import torch

    server, trainer = pair
    rng = random.Random(seed)
    pairs = list((NEW | (HEAD if seed % 4 < 2 else {})).items())
    rng.shuffle(pairs)
    if is_partial := seed % 3 == 0:
        pairs.remove(rng.choice([pair for pair in pairs if "layers" in pair[0]]))
    dtype = rng.choice(["bfloat16", "float16", "float32", "float64"])
    trainer.pause()
    for bucket in buckets(dict(pairs), rng.randint(1, 5)):
        flat = {"load_format": "flattened_bucket"} if rng.random() < 0.5 else {}
        trainer.send(bucket, dtype=dtype, weight_version=seed, **flat)
    trainer.post("/continue_generation", status=409 if is_partial else 200)
    if is_partial:
        assert "weights are missing" in refusal(server)
    else:
        sent = {name: torch.tensor(array).to(getattr(torch, dtype)) for name, array in pairs}
        assert_holds(server, sent, str(seed))


@pytest.mark.parametrize(
    ("change", "status", "cause"),
    [
        ({"world_size": 2}, 400, "takes 2 ranks"),
        ({"rank_offset": 0}, 400, "trainer is rank 0"),
        ({"master_port": 70000}, 400, "master_port"),
        ({"backend": "mpi"}, 400, "nccl or gloo"),
        ({}, 409, "python -m lockstep serve"),
    ],
)
def test_a_group_that_cannot_work_is_refused(controlled, change, status, cause):
    body = {"master_address": "127.0.0.1", "master_port": free_port()}
    body |= {"rank_offset": 1, "world_size": 3} | change
    assert cause in controlled.post("/init_weights_update_group", body, status=status)
    wait_until(lambda: cause in controlled.log())


@pytest.mark.long
def test_a_bucket_that_cannot_be_received_fails_the_trainers_broadcast(model):
    with receiving(model) as server, slime(server) as trainer:
        trainer.connect()
        assert "its dtype" in trainer.announce(FIRST, 400, "float8_e5m2")[0].result(60)
        with pytest.raises(RuntimeError):
            trainer.tell("broadcast", GROUP, list(FIRST.values()), "float32", False)
        assert_holds(server, OLD, 0)


@pytest.mark.long
def test_pipeline_stages_each_have_a_group(model):
    groups = ["slime-pp_0", "slime-pp_1"]
    with receiving(model, "--dp", 2) as server, slime(server) as first, slime(server) as second:
        stages = list(zip((first, second), groups, strict=True))
        for trainer, group in stages:
            trainer.connect(group)
        first.pause()
        for index, bucket in enumerate(buckets(NEW, 2)):
            trainer, group = stages[index % 2]
            trainer.send(bucket, group=group, weight_version="1")
        first.post("/continue_generation")
        assert_holds(server, NEW, "1")
        early, late, *_ = buckets(OLD, 2)
        first.send(early, group=groups[0])
        assert "need a pause" in second.send(late, group=groups[1], status=409)


@pytest.mark.long
def test_the_default_model_comes_in_one_bucket_of_many_batches(default_model):
    from safetensors.torch import load_file

    rng = np.random.default_rng(0)
    weights = {
        name: tensor.float().numpy() * np.float32(rng.uniform(0.9, 1.1))
        for name, tensor in load_file(default_model / "model.safetensors").items()
    }
    with receiving(default_model, "--tp", 2) as server, slime(server) as trainer:
        trainer.connect()
        trainer.pause()
        trainer.send(weights, dtype="bfloat16", weight_version="1")
        trainer.post("/continue_generation")
        assert_holds(server, weights, "1")


@pytest.mark.long
@pytest.mark.parametrize("is_within_a_bucket", [False, True])
def test_a_trainer_that_stalls_is_given_up(model, is_within_a_bucket):
    with receiving(model, "--trainer-timeout", 30) as server, slime(server) as trainer:
        trainer.connect()
        with server.endless() as kept:
            trainer.pause("in_place")
            trainer.send(FIRST)
            os.kill(trainer.trainer.pid, signal.SIGSTOP)
            if is_within_a_bucket:
                assert "--trainer-timeout" in trainer.announce(LATER[0], 409)[0].result(60)
            assert "--trainer-timeout" in last(kept)["error"]["message"]
        assert "--trainer-timeout" in refusal(server)


@pytest.mark.long
@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_receivers_end_with_their_server(model, stop):
    with receiving(model) as server, slime(server) as trainer:
        trainer.connect()
        (receiver,) = children(server.process.pid)
        trainer.send(FIRST)
        (call,) = trainer.announce(LATER[0], status=409)
        server.wait_for(num_control_calls_waiting=0)
        with pytest.raises(TimeoutError):
            call.result(0.5)
        server.process.send_signal(stop)
        if stop == signal.SIGTERM:
            assert "shutting down" in call.result(60) and server.exit_status() == 0
        wait_until(lambda: not is_alive(receiver))


@pytest.mark.long
def test_an_update_is_whole_with_experts_fused_or_one_by_one(tiny):
    from safetensors.torch import load_file
    from transformers import AutoModelForCausalLM

    folder = tiny("deepseek-v3")
    fused = AutoModelForCausalLM.from_pretrained(folder).state_dict()
    apart = load_file(folder / "model.safetensors")
    assert len(fused) < len(apart)
    with receiving(folder, "--tp", 2) as server, slime(server) as trainer:
        trainer.connect()
        for scale, tensors in enumerate([fused, apart], 2):
            weights = {name: scale * tensor.float().numpy() for name, tensor in tensors.items()}
            trainer.update(weights, str(scale))
            assert server.client.weights_digest() == digest(weights)
        trainer.pause()
        del weights[last_expert := max(name for name in weights if ".experts." in name)]
        trainer.send(weights)
        assert last_expert in trainer.post("/continue_generation", status=409)[0]
