"""verl's own workers, replica manager and checkpoint manager, put together as its trainer does."""

import asyncio
import contextlib
import math
import os
from pathlib import Path

import hydra
import ray
import torch
from support import tiny_models, verl_jobs
from verl.checkpoint_engine import CheckpointEngineManager
from verl.single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from verl.utils.config import omega_conf_to_dataclass
from verl.workers.engine_workers import ActorRolloutRefWorker
from verl.workers.rollout.llm_server import FullyAsyncLLMServerClient, LLMServerManager

import lockstep

MODELS = Path(os.environ["MODELS"])
DENSE, MOE = MODELS / "llama-biases", MODELS / "qwen3-moe"
PADDING = dict.fromkeys(range(len(verl_jobs.WORDS), tiny_models.VOCABULARY), -math.inf)
PROMPT = [1, 40, 41, 42, 43]
GREEDY = {"temperature": 0, "logprobs": True, "ignore_eos": True}
STOPS = [10, 11]
# It goes on for minutes, unless the weights are those of stop_at_once().
ENDLESS = {"max_tokens": 60000, "ignore_eos": True, "logprobs": True, "stop_token_ids": STOPS}
ENDLESS["logit_bias"] = dict.fromkeys(STOPS, -100)


def compose(*overrides):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose("ppo_trainer", list(overrides))


def together(*calls):
    async def gather():
        return await asyncio.wait_for(asyncio.gather(*calls), 300)

    return asyncio.run(gather())


def whole_tensors(worker):
    tensors, config = worker.actor.engine.get_per_tensor_param(base_sync_done=True)
    return {name: tensor.detach().clone() for name, tensor in tensors}, config


@torch.no_grad()
def take_a_step(worker):
    for parameter in worker.actor.engine.module.parameters():
        if parameter.requires_grad:
            parameter.to_local().add_(torch.randn_like(parameter.to_local()) / 20)


def stop_at_once(tensors):
    """Whatever the hidden state, one of the two stop tokens wins."""
    for name, tensor in tensors:
        if name == "lm_head.weight":
            tensor = tensor.clone()
            tensor[STOPS[0]], tensor[STOPS[1]] = 1e8, -1e8
        yield name, tensor


def send_through(worker, change):
    engine = worker.actor.engine

    def changed(**keywords):
        tensors, config = type(engine).get_per_tensor_param(engine, **keywords)
        return change(tensors), config

    engine.get_per_tensor_param = changed


class Job:
    """A trainer on each list item's number of a node's GPUs, and the replicas of `rollout`."""

    def __init__(self, model, gpus=(1,), settings=(), **rollout):
        self.model = model
        self.config = compose(*verl_jobs.overrides(model, gpus[0], **rollout), *settings)
        is_standalone = self.config.actor_rollout_ref.rollout.nnodes > 0
        self.pool = RayResourcePool(list(gpus), max_colocate_count=3)
        self.role = "actor" if is_standalone else "actor_rollout"
        self.start_trainer()
        self.manager = LLMServerManager.create(self.config, None if is_standalone else self.trainer)
        self.servers = self.manager.server_handles
        self.client = self.manager.get_client()
        transfer = omega_conf_to_dataclass(self.config.actor_rollout_ref.rollout.checkpoint_engine)
        self.checkpoints = CheckpointEngineManager(
            transfer, self.trainer, self.manager.get_replicas()
        )

    def start_trainer(self):
        worker = ray.remote(ActorRolloutRefWorker)
        arguments = RayClassWithInitArgs(worker, self.config.actor_rollout_ref, self.role)
        self.trainer = RayWorkerGroup(
            self.pool, arguments, device_name="cpu", name_prefix=os.urandom(4).hex()
        )
        self.trainer.init_model()

    def on_trainers(self, function, *arguments):
        return ray.get([w.__ray_call__.remote(function, *arguments) for w in self.trainer.workers])

    @contextlib.contextmanager
    def sending(self, change):
        """Passes the trainer's stream of tensors through a generator."""
        self.on_trainers(send_through, change)
        try:
            yield
        finally:
            self.on_trainers(send_through, iter)

    def tensors(self):
        return self.on_trainers(whole_tensors)[0][0]

    def digests(self):
        return {ray.get(server.weights_digest.remote()) for server in self.servers}

    def request(self, params, prompt=PROMPT, client=None, **others):
        name = os.urandom(8).hex()
        client = client or self.client
        return client.generate(name, prompt_ids=prompt, sampling_params=params, **others)

    def generate(self, params=GREEDY, **others):
        return together(self.request(params, **others))[0]

    def group(self, size=8, **params):
        outputs = together(*(self.request({"ignore_eos": True} | params) for _ in range(size)))
        return sorted(tuple(output.token_ids) for output in outputs)

    def generated_tokens(self):
        return sum(ray.get(server.stats.remote())["generated_tokens"] for server in self.servers)

    def close(self):
        others = [worker for replica in self.manager.get_replicas() for worker in replica.workers]
        for actor in (*self.servers, *self.trainer.workers, *others):
            ray.kill(actor)
        for pool in (
            self.pool,
            *(replica.resource_pool for replica in self.manager.get_replicas()),
        ):
            for group in pool.pgs if pool else ():
                ray.util.remove_placement_group(group)


def expected(model, tensors=None, adapter=None, prompt=PROMPT, **params):
    """What a plain LLM with these weights gives for GREEDY."""
    options = {"dtype": "float32", "logprobs_mode": "processed_logprobs", "threads": 1}
    options["enable_return_routed_experts"] = params.get("return_routed_experts")
    with lockstep.LLM(model, **options) as llm:
        if tensors:
            llm.update_weights(tensors)
        if adapter:
            llm.update_adapter("a", *adapter)
        params = GREEDY | {"logprobs": 0, "max_tokens": 12, "logit_bias": PADDING} | params
        lora = "a" if adapter else None
        return llm.generate([prompt], lockstep.SamplingParams(**params), False, lora_request=lora)[
            0
        ]


def assert_equal(output, wanted):
    (sample,) = wanted.outputs
    assert output.token_ids == sample.token_ids
    pairs = zip(sample.logprobs, sample.token_ids, strict=True)
    assert output.log_probs == [position[token].logprob for position, token in pairs]


def assert_serves_the_trainers_weights(job, step):
    tensors = job.tensors()
    assert job.digests() == {lockstep.digest(tensors, "float32")}
    output = job.generate()
    assert_equal(output, expected(job.model, tensors))
    assert output.extra_fields["global_steps"] == step and output.stop_reason == "completed"


async def assert_a_partial_rollout_goes_on(job, update):
    """`update` aborts, sends step 101 and resumes. verl's client puts the pieces together."""
    await job.checkpoints.update_weights(100)
    before = job.generated_tokens()
    client = job.manager.get_client(FullyAsyncLLMServerClient)
    rollout = asyncio.create_task(job.request(ENDLESS, client=client))
    while job.generated_tokens() < before + 5:
        assert not rollout.done(), rollout.result()
        await asyncio.sleep(0.01)
    with job.sending(stop_at_once):
        await update()
    output = await rollout
    *old, last = output.token_ids
    assert len(old) >= 5 and last in STOPS and not set(old) & set(STOPS)
    assert len(output.log_probs) == len(old) + 1 and output.log_probs[-1] == 0
    steps = [output.extra_fields[f"{end}_global_steps"] for end in ("min", "max")]
    assert steps == [100, 101] and output.stop_reason == "completed"
