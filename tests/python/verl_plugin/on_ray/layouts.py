"""The other modes and layouts. Each check starts a job of its own."""

import contextlib
import os
import signal

import numpy
import openai
import pytest
import ray
import requests
import torch
from job import (
    DENSE,
    MOE,
    PROMPT,
    Job,
    assert_a_partial_rollout_goes_on,
    assert_equal,
    assert_serves_the_trainers_weights,
    compose,
    expected,
    send_through,
    take_a_step,
    together,
    whole_tensors,
)
from support import tiny_models
from support.verl_jobs import file_checkpoints, overrides
from verl.experimental.reward_loop.reward_model import RewardModelManager
from verl.single_controller.ray import RayResourcePool
from verl.workers.config import HFModelConfig
from verl.workers.rollout.replica import get_rollout_replica_class

import lockstep


@pytest.fixture
def start():
    """Each job is a new one for Ray too, so its actors' names are free."""
    ray.init()
    with contextlib.ExitStack() as stack:
        stack.callback(ray.shutdown)
        yield lambda *arguments, **keywords: stack.enter_context(
            contextlib.closing(Job(*arguments, **keywords))
        )


GROUPS = []


@pytest.mark.parametrize(
    ("gpus", "layout", "replicas"),
    [
        ((2,), {}, 2),
        ((2,), {"data_parallel_size": 2}, 1),
        ((1, 1), {"tensor_model_parallel_size": 2}, 1),
        ((1, 1), {"pipeline_model_parallel_size": 2}, 1),
    ],
    ids=["two replicas", "data parallel", "two nodes", "a stage on each node"],
)
def test_layouts_hold_the_trainers_weights_and_draw_the_same_groups(start, gpus, layout, replicas):
    if len(gpus) == 2:  # Or Ray could put both workers on the head, which has two GPUs.
        ray.get(ray.util.placement_group([{"GPU": 1, "node:__internal_head__": 0.01}]).ready())
    job = start(DENSE, gpus, **layout)
    nodes = job.on_trainers(lambda _: ray.get_runtime_context().get_node_id())
    assert len(set(nodes)) == len(gpus)
    assert len(job.servers) == replicas
    job.checkpoints.sleep_replicas()
    job.checkpoints.update_weights(0)
    GROUPS.append(job.group(32))
    assert len(set(GROUPS[-1])) == 32 and GROUPS[-1] == GROUPS[0]
    assert all(ray.get(server.stats.remote())["generated_tokens"] for server in job.servers)
    job.checkpoints.sleep_replicas()
    job.on_trainers(take_a_step)
    job.checkpoints.update_weights(1)
    assert_serves_the_trainers_weights(job, 1)

    def devices(actor):
        return actor.__ray_call__.remote(lambda _: os.environ["CUDA_VISIBLE_DEVICES"])

    on_first_node = job.trainer.workers[: gpus[0]]
    assert ",".join(ray.get(list(map(devices, job.servers)))) == ",".join(
        ray.get(list(map(devices, on_first_node)))
    )


def test_standalone_replicas_with_verls_checkpoint_manager(start, tmp_path):
    job = start(DENSE, **file_checkpoints(tmp_path))
    job.on_trainers(take_a_step)
    job.checkpoints.update_weights(1)
    job.checkpoints.sleep_replicas()  # These have their devices to themselves, and stay awake.
    assert_serves_the_trainers_weights(job, 1)

    async def update():
        await job.checkpoints.update_weights(101)

    together(assert_a_partial_rollout_goes_on(job, update))


def test_routed_experts(start):
    eager = "+actor_rollout_ref.model.override_config.experts_implementation=eager"
    job = start(MOE, settings=[eager], enable_rollout_routing_replay=True, load_format="auto")
    assert_serves_the_trainers_weights(job, None)
    job.checkpoints.update_weights(0)
    assert_serves_the_trainers_weights(job, 0)
    output = job.generate()
    assert output.routed_experts.shape == (len(PROMPT) + 12 - 1, 3, 3)
    tokens = torch.tensor([PROMPT + output.token_ids[:-1]])
    logits = tiny_models.load_model(MOE)(tokens, output_router_logits=True).router_logits
    assert numpy.array_equal(output.routed_experts, torch.stack(logits, 1).topk(3).indices)


def test_a_lora_adapter(start):
    sizes = {"checkpoint_engine.update_weights_bucket_megabytes": 0}
    job = start(DENSE, settings=["actor_rollout_ref.model.lora_rank=4"], **sizes)
    base = tiny_models.load_model(DENSE).state_dict()
    for step in (0, 1):
        job.checkpoints.sleep_replicas()
        job.on_trainers(take_a_step)
        job.checkpoints.update_weights(step)
        (adapter,) = job.on_trainers(whole_tensors)
        assert job.digests() == {lockstep.digest(base, "float32", adapters={"policy": adapter})}
        output = job.generate()
        assert_equal(output, expected(DENSE, adapter=adapter))
        assert output.token_ids != expected(DENSE).outputs[0].token_ids


def dying(tensors):
    yield from list(tensors)[:-1]
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_lost_trainer_leaves_no_hang_and_the_next_one_is_served(start):
    sizes = {"checkpoint_engine.update_weights_bucket_megabytes": 0}
    job = start(DENSE, **sizes, **{"engine_kwargs.lockstep.timeout": 20})
    ray.get(job.servers[0].begin_update.remote(os.getpid(), None))
    with pytest.raises(lockstep.NotServing, match="has sent nothing for 20 s"):
        job.generate()

    job.checkpoints.update_weights(0)
    job.checkpoints.abort_replicas()
    job.on_trainers(send_through, dying)
    with pytest.raises(ray.exceptions.RayActorError):
        job.checkpoints.update_weights(1)
    with pytest.raises(lockstep.NotServing, match="the trainer's process has ended"):
        job.generate()
    job.start_trainer()
    job.checkpoints.actor_wg = job.trainer
    job.checkpoints.update_weights(2)
    job.checkpoints.resume_generation_replicas()
    assert_serves_the_trainers_weights(job, 2)


def test_a_colocated_teacher_scores_prompts(start):
    config = compose(*overrides(DENSE)).actor_rollout_ref.rollout
    teacher = get_rollout_replica_class("lockstep")(
        0, config, HFModelConfig(path=str(MOE)), 1, is_teacher_model=True
    )
    together(teacher.init_colocated(RayResourcePool([1], max_colocate_count=3)))
    together(teacher.sleep())
    together(teacher.wake_up())
    wanted = tiny_models.logits_of(tiny_models.load_model(MOE), PROMPT).log_softmax(-1)[:-1]

    def scores(count):
        params = {
            "max_tokens": 1,
            "temperature": 1.0,
            "prompt_logprobs": count,
            "detokenize": False,
        }
        fields = ray.get(teacher.server_handle.generate.remote(PROMPT, params, "id")).extra_fields
        assert len(fields["prompt_ids"]) == len(fields["prompt_logprobs"]) == len(PROMPT)
        ids, values = (torch.tensor(fields[key][:-1]) for key in ("prompt_ids", "prompt_logprobs"))
        torch.testing.assert_close(values, wanted.gather(1, ids).float(), atol=1e-4, rtol=0)
        return ids.tolist()

    assert scores(0) == [[token] for token in PROMPT[1:]]
    assert scores(3) == wanted.topk(3).indices.tolist()


def test_verls_reward_model_manager_reaches_a_judge_over_http(start):
    judge = {"name": "lockstep", "tensor_model_parallel_size": 1, "dtype": "float32"}
    settings = [f"reward.reward_model.rollout.{key}={value}" for key, value in judge.items()]
    config = compose(
        *settings, f"reward.reward_model.model_path={MOE}", "reward.reward_model.n_gpus_per_node=1"
    )
    manager = RewardModelManager(
        config.reward.reward_model, RayResourcePool([1], max_colocate_count=3)
    )
    manager.wake_up()
    client = openai.OpenAI(base_url=f"http://{manager.get_router_address()}/v1", api_key="none")
    messages = [{"role": "user", "content": "Is it right?"}]
    reply = client.chat.completions.create(
        model=str(MOE), messages=messages, temperature=0, max_tokens=30
    )
    with lockstep.LLM(MOE, dtype="float32", threads=1) as llm:
        (wanted,) = llm.chat(messages, lockstep.SamplingParams(temperature=0, max_tokens=30), False)
    assert reply.choices[0].message.content == wanted.outputs[0].text != ""
    control = requests.post(f"http://{manager.server_addresses[0]}/sleep")
    assert control.status_code == 403
