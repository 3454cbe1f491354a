"""One FSDP worker and one replica on its device, which is verl's default mode."""

import contextlib
import subprocess
import sys
from importlib.metadata import entry_points

import pytest
import ray
import torch
from job import (
    DENSE,
    GREEDY,
    PROMPT,
    Job,
    assert_a_partial_rollout_goes_on,
    assert_serves_the_trainers_weights,
    take_a_step,
    together,
)
from support.verl_jobs import WORDS

import lockstep


@pytest.fixture(scope="module")
def started():
    ray.init()
    # With buckets of no size, each is as large as the largest tensor so far.
    sizes = {"checkpoint_engine.update_weights_bucket_megabytes": 0}
    with contextlib.closing(Job(DENSE, full_determinism=True, limit_images=1, **sizes)) as job:
        yield job


@pytest.fixture
def job(started):
    started.checkpoints.update_weights(1)
    started.checkpoints.resume_generation_replicas()
    return started


def test_the_entry_point_alone_has_registered_the_plugin():
    (point,) = entry_points(group="verl.plugins")
    assert point.dist.name == "lockstep-engine" and point.module in sys.modules


def test_dummy_weights_never_serve(started):
    with pytest.raises(lockstep.NotServing, match="weights are missing"):
        started.generate()


def test_sleep_train_update_and_generate(job):
    digests = set()
    for step in (2, 3):
        job.checkpoints.sleep_replicas()
        with pytest.raises(lockstep.NotServing, match="asleep.*weights are missing"):
            job.generate()
        job.on_trainers(take_a_step)
        job.checkpoints.update_weights(step)
        assert_serves_the_trainers_weights(job, step)
        digests |= job.digests()
    assert len(digests) == 2


def test_no_seed_makes_a_groups_samples_equal(job):
    groups = [job.group(), job.group(), job.group(seed=7)]
    # verl's own trainer sends this id for every sample.
    same_id = {"request_id": "det-0", "prompt_ids": PROMPT, "sampling_params": {"ignore_eos": True}}
    outputs = together(*(job.client.generate(**same_id) for _ in range(8)))
    groups.append([tuple(output.token_ids) for output in outputs])
    samples = {sample for group in groups for sample in group}
    assert len(samples) == 32
    assert max(map(max, samples)) < len(WORDS)


def test_a_partial_rollout_spans_a_sleep(job):
    async def update():
        await job.checkpoints.abort_replicas()
        await job.checkpoints.sleep_replicas()
        await job.checkpoints.update_weights(101)
        await job.checkpoints.resume_generation_replicas()

    together(assert_a_partial_rollout_goes_on(job, update))


def test_after_an_abort_requests_wait_or_are_rejected(job):
    (server,) = job.servers

    def ask():
        request = server.generate.remote(PROMPT, GREEDY, "id")
        ray.get(server.stats.remote())  # An actor starts one caller's calls in order.
        return request

    job.checkpoints.abort_replicas()
    held = ask()
    job.checkpoints.sleep_replicas()
    job.checkpoints.abort_replicas()
    job.checkpoints.update_weights(2)
    assert not ray.wait([held], timeout=0.2)[0]
    job.checkpoints.resume_generation_replicas()
    assert ray.get(held).extra_fields["global_steps"] == 2 and len(ray.get(held).token_ids) == 12

    job.checkpoints.abort_replicas()
    held = ask()
    job.checkpoints.abort_replicas(reject_request=True)
    for output in ray.get([held, ask()]):
        assert (output.token_ids, output.stop_reason) == ([], "aborted")


def in_one_reused_buffer(tensors):
    """As a checkpoint engine yields them: at odd offsets, and gone when the next one comes."""
    dtypes = [torch.float32, torch.bfloat16, torch.float16]
    buffer = torch.empty(1 << 20, dtype=torch.uint8)
    for index, (name, tensor) in enumerate(tensors):
        dtype = dtypes[index % 3]
        buffer.fill_(255)
        place = buffer[3 * dtype.itemsize :][: tensor.numel() * dtype.itemsize]
        yield name, place.view(dtype).view(tensor.shape).copy_(tensor)


def test_tensors_of_mixed_dtypes_in_a_reused_buffer(job):
    sent = {name: tensor.clone() for name, tensor in in_one_reused_buffer(job.tensors().items())}
    with job.sending(in_one_reused_buffer):
        job.checkpoints.update_weights(2)
    assert job.digests() == {lockstep.digest(sent, "float32")}


def skipping(tensors):
    return (pair for pair in tensors if pair[0] != "model.norm.weight")


def with_a_nan(tensors):
    return ((n, t * torch.nan if n == "model.norm.weight" else t) for n, t in tensors)


def raising(tensors):
    yield from list(tensors)[:-1]
    raise OSError("model.norm.weight is lost")


@pytest.mark.parametrize("fault", [skipping, with_a_nan, raising])
def test_a_bad_update_fails_the_trainer_and_never_serves(job, fault):
    job.on_trainers(take_a_step)
    job.checkpoints.abort_replicas()  # So a request would wait for a resume that never comes.
    with job.sending(fault), pytest.raises(Exception, match="model.norm.weight"):
        job.checkpoints.update_weights(2)  # Without a sleep, so the old values were at hand.
    with pytest.raises(lockstep.NotServing, match="model.norm.weight"):
        job.generate()
    job.checkpoints.update_weights(3)
    job.checkpoints.resume_generation_replicas()
    assert_serves_the_trainers_weights(job, 3)


def test_requests_do_not_outlive_the_sender_of_an_update(job):
    (server,) = job.servers
    job.checkpoints.abort_replicas()
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE) as sender:
        ticket, _ = ray.get(server.begin_update.remote(sender.pid, None))
        held = server.generate.remote(PROMPT, GREEDY, "id")
    with pytest.raises(lockstep.NotServing, match="the trainer's process has ended"):
        ray.get(held, timeout=120)
    with pytest.raises(lockstep.InvalidArgument, match="the update is over: the trainer's process"):
        ray.get(server.commit_update.remote(ticket, 2))


def test_lengths_follow_verls_budget(job):
    def length(prompt=PROMPT, **params):
        return len(job.generate(GREEDY | params, prompt=prompt).token_ids)

    assert [length(), length(max_tokens=20), length(max_new_tokens=3)] == [12, 20, 3]
    assert [length([5] * 70), length([5] * 99)] == [6, 1]
    assert job.generate({"temperature": 0}, session_id="a").log_probs is None


@pytest.mark.parametrize(
    ("params", "others", "message"),
    [
        ({"top_a": 1}, {}, "unknown keys: top_a"),
        ({"n": 2}, {}, "rollout.n"),
        ({"max_tokens": 1, "max_new_tokens": 2}, {}, "contradicts"),
        ({}, {"video_data": ["x"]}, "video_data"),
        ({}, {"mm_processor_kwargs": {"size": 1}}, "mm_processor_kwargs"),
        ({}, {"image_data": ["a", "b"]}, "limit_images"),
    ],
)
def test_requests_are_honoured_or_refused(started, params, others, message):
    with pytest.raises(lockstep.InvalidArgument, match=message):
        started.generate(params, **others)


def test_held_requests_do_not_outlive_the_engine(job):
    """It ends the engine, and so comes last."""
    (server,) = job.servers
    job.checkpoints.abort_replicas()
    held = server.generate.remote(PROMPT, GREEDY, "id")
    ray.get(server.__ray_call__.remote(lambda actor: actor._engine.shutdown()))
    with pytest.raises(lockstep.EngineError):
        ray.get(held, timeout=120)
