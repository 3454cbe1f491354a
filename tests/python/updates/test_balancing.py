"""Expert load balancing evens the ranks' load, and changes nothing else."""

import pytest
import torch
from support.llm import assert_serves, request_running, scores
from support.processes import wait_until
from support.routing import skewed_model

from lockstep import LLM, SamplingParams


def balancing(folder, interval, redundant=4):
    options = {"eplb_interval": interval, "num_redundant_experts": redundant}
    return LLM(folder, tensor_parallel_size=4, enable_eplb=True, **options)


def rollout(llm, seed):
    """The samples of 40 steps, and the busiest rank's share of them relative to the mean."""
    before = torch.tensor(llm.stats()["expert_load_per_rank"])
    params = SamplingParams(seed=seed, max_tokens=40, ignore_eos=True, logprobs=0)
    outputs = llm.generate([[token] for token in range(64)], params, use_tqdm=False)
    load = torch.tensor(llm.stats()["expert_load_per_rank"]) - before
    assert len(load) == 4
    return [scores(output.outputs[0]) for output in outputs], load.max() / load.double().mean()


def test_skewed_load_is_evened_with_the_same_bits_before_during_and_after(tmp_path):
    skewed_model().save_pretrained(tmp_path)
    with LLM(tmp_path, tensor_parallel_size=4) as llm:
        expected, unbalanced = zip(*(rollout(llm, seed) for seed in range(3)), strict=True)
    assert min(unbalanced) >= 2

    # The first moves fall in the middle of the second rollout.
    with balancing(tmp_path, interval=60) as llm:
        assert rollout(llm, 0)[0] == expected[0]
        assert llm.stats()["rebalances"] == llm.stats()["moved_experts"] == 0
        assert rollout(llm, 1)[0] == expected[1]
        assert llm.stats()["rebalances"] == 1 and llm.stats()["moved_experts"] > 0
        samples, balanced = rollout(llm, 2)
    print(f"the busiest rank: {unbalanced[2]:.2f} times the mean, and balanced {balanced:.2f}")
    assert samples == expected[2]
    assert balanced <= 1.15


@pytest.mark.parametrize("interval", [1, 4])
def test_updates_and_sleep_reach_every_copy_of_a_moving_expert(moe_a, moe_b, interval):
    with balancing(moe_a.folder, interval, redundant=5) as llm:
        for number in range(6):
            target = (moe_b, moe_a)[number % 2]
            moved = llm.stats()["moved_experts"]
            with request_running(llm, tokens=900, seconds_per_token=0.002) as request:
                wait_until(lambda moved=moved: llm.stats()["moved_experts"] > moved)
                if level := number % 3:
                    llm.sleep(level, running="abort")
                llm.update_weights(target.tensors, running="abort")
                assert request.result().finish_reason == "abort"
            llm.wake_up()
            assert_serves(llm, target)
