"""Programs that use LLM on a test's Ray cluster: `drivers.py NAME MODEL`. See test_executor.py."""

import asyncio
import os
import signal
import sys
import threading

import psutil
import pytest
import ray
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy
from support.processes import is_alive, wait_until
from support.ray_cluster import workers_under
from support.worded_model import tiny_weights

from lockstep import LLM, AsyncLLM, EngineError, InvalidArgument, ModelError, SamplingParams

ON_RAY = {"distributed_executor_backend": "ray"}
ENDLESS = SamplingParams(max_tokens=8000, ignore_eos=True, n=64)


def workers():
    """For each node, its workers' pids."""
    return [workers_under(int(pid)) for pid in os.environ["NODE_PIDS"].split()]


def free(resource):
    return ray.available_resources().get(resource, 0)


def await_idle():
    """Ray's figures lag a little."""
    total = ray.cluster_resources()
    wait_until(lambda: all(free(name) == total[name] for name in ("CPU", "GPU")))


def bits(llm):
    params = SamplingParams(n=2, seed=1, max_tokens=8, logprobs=0)
    outputs = llm.generate(["Once upon a time", "1, 2,"], params, use_tqdm=False)
    return [(one.token_ids, one.cumulative_logprob) for each in outputs for one in each.outputs]


def bits_alone(model, **options):
    with LLM(model, **options) as llm:
        return bits(llm)


def fails_when(llm, strike, cause):
    steps = llm.stats()["steps"]

    def strike_in_mid_run():
        wait_until(lambda: llm.stats()["steps"] > steps + 2)
        strike()

    threading.Thread(target=strike_in_mid_run).start()
    with pytest.raises(EngineError, match=cause) as failure:
        llm.generate("a", ENDLESS, use_tqdm=False)
    print(failure.value, flush=True)


def update_and_killed_actor(model):
    weights = tiny_weights(seed=5)
    with LLM(model) as llm:
        before = bits(llm)
        llm.update_weights(weights)
        after, digest = bits(llm), llm.weights_digest()
    assert before != after
    with LLM(model, tp=2, **ON_RAY) as llm:  # It joins the cluster by itself.
        near, (far,) = workers()
        assert not near and bits(llm) == before
        wait_until(lambda: free("CPU") == 2)
        llm.update_weights(weights)
        assert (bits(llm), llm.weights_digest()) == (after, digest)
        actor = psutil.Process(far).parent()
        fails_when(llm, actor.kill, r"rank 1 .*Ray node 10\.0\.0\.2")
        wait_until(lambda: not is_alive(far))
    await_idle()


def killed_worker(model):
    with LLM(model, tp=2, dp=2, **ON_RAY) as llm:
        assert bits(llm) == bits_alone(model)
        pid = workers()[1][-1]
        cause = rf"rank \d \(pid {pid}\) died of SIGKILL on the Ray node 10\.0\.0\.2"
        fails_when(llm, lambda: os.kill(pid, signal.SIGKILL), cause)
    assert workers() == [[], []]


def dead_node(model):
    """The test ends the node, or cuts its link, when it reads our line."""
    with LLM(model, tp=2, **ON_RAY) as llm:
        fails_when(llm, lambda: print("running", flush=True), r"rank 1 .*Ray node 10\.0\.0\.2")


def left_open(model):
    global llm
    llm = LLM(model, tp=2, **ON_RAY)
    print("running", flush=True)
    sys.stdin.read()


def after_ray_has_shut_down(model):
    with LLM(model, tp=2, **ON_RAY) as llm:
        fails_when(llm, ray.shutdown, "rank 1")
    assert not ray.is_initialized()


def busy_cluster(model):
    ray.init()
    await_idle()
    others = ray.util.placement_group([{"CPU": 3}])
    assert others.wait(60)
    wait_until(lambda: free("CPU") == 1)
    with pytest.raises(InvalidArgument, match=r"wait of 1 s, .* free room for 1 on 10\.0\.0\.1$"):
        LLM(model, tp=2, timeout=1, **ON_RAY)
    threading.Timer(1, ray.util.remove_placement_group, [others]).start()
    assert bits_alone(model, tp=2, **ON_RAY) == bits_alone(model)


def folder_on_one_host(model):
    """The test shows it to this process alone."""
    with pytest.raises(ModelError, match=rf"rank 1 .* has no folder {model}"):
        LLM(model, tp=2, **ON_RAY)


def hub_name(model):
    with LLM(model, dp=2, tokenizer="org/words", **ON_RAY) as llm:
        assert bits(llm) == bits_alone(model)


def asynchronous(model):
    async def texts(**options):
        async with await AsyncLLM.start(model, **options) as engine:
            params = SamplingParams(seed=1, max_tokens=8)
            return [output.outputs[0].text async for output in engine.generate("a", params)][-1]

    assert asyncio.run(texts(tp=2, **ON_RAY)) == asyncio.run(texts())


def in_group(group, bundle, function, **resources):
    strategy = PlacementGroupSchedulingStrategy(group, bundle)
    task = ray.remote(scheduling_strategy=strategy, max_calls=1, **resources)(function)
    return ray.get(task.remote())


def callers_group(model):
    ray.init()
    await_idle()
    group = ray.util.placement_group([{"CPU": 1, "node:10.0.0.1": 0.1}, {"CPU": 1}, {"CPU": 1}])
    assert group.wait(60)
    groups = len(ray.util.placement_group_table())

    def task():
        with pytest.raises(InvalidArgument, match=r"group has room for 1 on .*, 2 on 10\.0\.0\.2"):
            LLM(model, tp=4, **ON_RAY)
        os.environ["VLLM_RAY_BUNDLE_INDICES"] = "0,2"
        with LLM(model, tp=2, **ON_RAY) as llm:  # Rank 0 has this task's CPU.
            wait_until(lambda: free(f"CPU_group_2_{group.id.hex()}") == 0)
            assert free(f"CPU_group_1_{group.id.hex()}") == 1 and free("CPU") == 1
            assert llm.plan()["threads"] == 1
            return bits(llm)

    assert in_group(group, 0, task, num_cpus=1) == bits_alone(model)
    assert len(ray.util.placement_group_table()) == groups
    assert ray.util.placement_group_table(group)["state"] == "CREATED"


def visible_devices(pid):
    return psutil.Process(pid).environ()["CUDA_VISIBLE_DEVICES"].split(",")


def gpus(model):
    """Each node has two, and the platform is a mock."""
    from lockstep._ray.placement import Seat, seated

    ray.init()
    await_idle()
    on_gpu = ON_RAY | {"platform": "cuda", "gpu_memory_utilization": 0.1}
    with LLM(model, tp=2, dp=2, **on_gpu) as llm:
        wait_until(lambda: free("GPU") == 0)
        (near,), far = workers()
        assert sorted(visible_devices(near)) == ["0", "1"]
        assert sorted(map(visible_devices, far)) == [["0", "1"], ["1", "0"]]
        assert bits(llm) == bits_alone(model)
    await_idle()

    # Rank 0 must take the GPU that Ray gives it, which is not the first if another holds that.
    holder = ray.remote(num_gpus=1, resources={"node:10.0.0.1": 0.1})(
        type("Holder", (), {})
    ).remote()
    wait_until(lambda: free("GPU") == 3)
    os.environ["CUDA_VISIBLE_DEVICES"] = "0"
    with pytest.raises(InvalidArgument, match=r"the device 1 to rank 0, .* is '0' here"):
        LLM(model, **on_gpu)
    ray.kill(holder)
    await_idle()

    ids = {node["NodeManagerAddress"]: node["NodeID"] for node in ray.nodes() if node["Alive"]}
    with seated([Seat(ids["10.0.0.1"], "0"), Seat(ids["10.0.0.2"], "1")]):
        llm = LLM(model, tp=2, **on_gpu)
    with llm:
        assert visible_devices(workers()[1][0]) == ["1"] and free("GPU") == 4


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2])
