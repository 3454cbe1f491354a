"""GRPO with an FSDP2 trainer and a VerlEngine on the same ranks. See docs/guides/training.md.

torchrun --standalone --nproc-per-node 2 examples/grpo_fsdp.py
"""

import argparse
import json
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from grpo_task import ANSWER_TOKENS, make_problem, reward
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

from lockstep import VerlEngine


@dataclass
class Sample:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str


Rollout = Callable[[list[list[int]]], list[Sample]]
"""Gives every rank a group of samples for each prompt, from the trainer's present weights."""


def engine_rollout(args: argparse.Namespace, mesh: DeviceMesh, model: Any) -> Rollout:
    # The weights come from the trainer, so the engine need not read them.
    engine = VerlEngine(mesh, model_path=args.model, load_format="dummy", random_seed=args.seed)
    params = {"n": args.group_size, "max_new_tokens": args.answer_tokens}

    def rollout(prompts: list[list[int]]) -> list[Sample]:
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(model.state_dict())
        replies = engine.generate(input_ids=prompts, sampling_params=params, return_logprob=True)
        engine.release_memory_occupation()
        samples = []
        for index, reply in enumerate(replies):
            logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
            prompt = prompts[index // args.group_size]
            samples.append(Sample(prompt, reply["output_ids"], logprobs, reply["text"]))
        return samples

    return rollout


def sharded_model(name: str, mesh: DeviceMesh) -> Any:
    # On a CPU without bfloat16 instructions, torch trains ten times faster in float32.
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, reshard_after_forward=False)
    return model


def score(model: Any, samples: list[Sample]) -> torch.Tensor:
    """The trainer's log-probabilities of all samples' tokens, end to end."""
    inputs = [torch.tensor(sample.prompt + sample.tokens[:-1]) for sample in samples]
    first = min(len(sample.prompt) for sample in samples) - 1
    batch = pad_sequence(inputs, batch_first=True)  # On the right, where no token attends to it.
    logits = model(batch, logits_to_keep=batch.shape[1] - first, use_cache=False).logits
    rows: list[int] = []
    positions: list[int] = []
    tokens: list[int] = []
    for row, sample in enumerate(samples):
        start = len(sample.prompt) - 1 - first
        rows += [row] * len(sample.tokens)
        positions += range(start, start + len(sample.tokens))
        tokens += sample.tokens
    logprobs: torch.Tensor = logits[rows, positions].float().log_softmax(-1)
    return logprobs[range(len(tokens)), tokens]


def learn(
    model: Any, optimizer: torch.optim.Optimizer, samples: list[Sample], rewards: torch.Tensor
) -> torch.Tensor:
    """One step on rewards [prompts, group]. Returns this rank's log-probability gaps."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    samples = samples[mine]
    lengths = torch.tensor([len(sample.tokens) for sample in samples])
    logprobs = score(model, samples)
    # With one step per rollout the policy ratio is 1, so there is nothing to clip.
    loss = -(logprobs * advantages.flatten()[mine].repeat_interleave(lengths)).mean()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    optimizer.zero_grad()
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    return (logprobs.detach() - sampled).abs()


def train(args: argparse.Namespace, model: Any, rollout: Rollout) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    rng = random.Random(args.seed)
    for step in range(1, args.steps + 1):
        started = time.perf_counter()
        prompts, answers = zip(*(make_problem(rng) for _ in range(args.prompts)), strict=True)
        samples = rollout(tokenizer(list(prompts))["input_ids"])
        sampled = time.perf_counter()
        scores = [reward(s.text, answers[i // args.group_size]) for i, s in enumerate(samples)]
        rewards = torch.tensor(scores).view(args.prompts, args.group_size)
        gaps = learn(model, optimizer, samples, rewards)
        report = {
            "step": step,
            "reward": rewards.mean().item(),
            "mean_logprob_gap": gaps.mean().item(),
            "max_logprob_gap": gaps.max().item(),
            "rollout_seconds": sampled - started,
            "step_seconds": time.perf_counter() - started,
        }
        if dist.get_rank() == 0:
            print(json.dumps({name: round(value, 4) for name, value in report.items()}), flush=True)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=8, help="per step")
    parser.add_argument("--group-size", type=int, default=8, help="samples per prompt")
    parser.add_argument("--answer-tokens", type=int, default=ANSWER_TOKENS)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    args = argument_parser().parse_args()
    dist.init_process_group("gloo")
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    model = sharded_model(args.model, mesh)
    train(args, model, engine_rollout(args, mesh, model))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
