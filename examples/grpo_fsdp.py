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
from grpo_task import ANSWER_TOKENS, as_conversation, encode, group_seed, make_problem, reward
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoModelForCausalLM, AutoTokenizer

import lockstep


@dataclass
class Sample:
    prompt: list[int]
    tokens: list[int]
    logprobs: list[float]
    text: str


Rollout = Callable[[int, list[list[int]]], list[Sample]]
"""Takes the step and its prompts, and gives every rank a group of samples for each prompt."""


def distribution(args: argparse.Namespace) -> dict[str, Any]:
    """The engine samples with these settings, and the trainer scores with them."""
    return {name: getattr(args, name) for name in ("temperature", "top_k", "top_p", "min_p")}


def engine_rollout(args: argparse.Namespace, model: Any) -> Rollout:
    """Each engine has `--tp` of the ranks, and samples its share of the prompts."""
    tp = args.tp or dist.get_world_size()
    mesh = init_device_mesh("cpu", (dist.get_world_size() // tp, tp), mesh_dim_names=("dp", "tp"))
    engines, index = mesh["dp"].size(), mesh["dp"].get_local_rank()
    # The weights come from the trainer, so the engine need not read them.
    engine = lockstep.VerlEngine(
        mesh["tp"], model_path=args.model, load_format="dummy", logprobs_mode="processed_logprobs"
    )
    params = {"n": args.group_size, "max_new_tokens": args.answer_tokens} | distribution(args)

    def rollout(step: int, prompts: list[list[int]]) -> list[Sample]:
        rows = range(len(prompts) * index // engines, len(prompts) * (index + 1) // engines)
        seeded = [params | {"sampling_seed": group_seed(args.seed, step, row)} for row in rows]
        engine.resume_memory_occupation()
        engine.update_weights_from_tensor(model.state_dict())
        replies = engine.generate(
            input_ids=[prompts[row] for row in rows], sampling_params=seeded, return_logprob=True
        )
        engine.release_memory_occupation()
        samples = []
        for number, reply in enumerate(replies):
            logprobs = [entry[0] for entry in reply["meta_info"]["output_token_logprobs"]]
            prompt = prompts[rows[number // args.group_size]]
            samples.append(Sample(prompt, reply["output_ids"], logprobs, reply["text"]))
        return gathered(samples, mesh["dp"].get_group())

    return rollout


def gathered(items: list[Any], group: Any = None) -> list[Any]:
    shares: list[Any] = [None] * dist.get_world_size(group)
    dist.all_gather_object(shares, items, group)
    return [item for share in shares for item in share]


def sharded_model(args: argparse.Namespace) -> Any:
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    mesh = init_device_mesh("cpu", (dist.get_world_size(),))
    policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16, reduce_dtype=torch.float32)
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=mesh, mp_policy=policy, reshard_after_forward=False)
    lockstep.align(model, enabled=args.align)
    return model


def score(args: argparse.Namespace, model: Any, samples: list[Sample]) -> torch.Tensor:
    """The trainer's log-probabilities of all samples' tokens, end to end."""
    ids = pad_sequence([torch.tensor(s.prompt + s.tokens) for s in samples], batch_first=True)
    columns = torch.arange(ids.shape[1])
    is_token = columns < torch.tensor([[len(s.prompt) + len(s.tokens)] for s in samples])
    is_sampled = is_token & (columns >= torch.tensor([[len(s.prompt)] for s in samples]))
    if args.align:
        scores = lockstep.token_logprobs(
            model, ids, is_token, mask=is_sampled, **distribution(args)
        )
        return scores.logprobs[is_sampled]
    if (args.top_k, args.top_p, args.min_p) != (0, 1, 0):
        raise SystemExit("with --no-align, this trainer cannot follow --top-k, --top-p or --min-p")
    logits = model(ids, is_token, use_cache=False).logits[:, :-1][is_sampled[:, 1:]]
    logprobs: torch.Tensor = (logits.float() / args.temperature).log_softmax(-1)
    return logprobs.gather(1, ids[is_sampled][:, None])[:, 0]


def learn(
    args: argparse.Namespace,
    model: Any,
    optimizer: Any,
    samples: list[Sample],
    rewards: torch.Tensor,
) -> torch.Tensor:
    """One step on rewards [prompts, group]. Returns all ranks' log-probability gaps."""
    advantages = (rewards - rewards.mean(1, keepdim=True)) / (rewards.std(1, keepdim=True) + 1e-4)
    mine = slice(dist.get_rank(), None, dist.get_world_size())
    samples = samples[mine]
    lengths = torch.tensor([len(sample.tokens) for sample in samples])
    logprobs = score(args, model, samples)
    # With one step per rollout the policy ratio is 1, so there is nothing to clip.
    loss = -(logprobs * advantages.flatten()[mine].repeat_interleave(lengths)).mean()
    loss.backward()  # type: ignore[no-untyped-call]
    optimizer.step()
    optimizer.zero_grad()
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    return torch.tensor(gathered((logprobs.detach() - sampled).abs().tolist()))


def train(args: argparse.Namespace, model: Any, rollout: Rollout) -> None:
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0, fused=True)
    rng = random.Random(args.seed)
    for step in range(1, args.steps + 1):
        started = time.perf_counter()
        prompts, answers = zip(*(make_problem(rng) for _ in range(args.prompts)), strict=True)
        asked = [as_conversation(prompt) if args.chat else prompt for prompt in prompts]
        samples = rollout(step, [encode(tokenizer, prompt) for prompt in asked])
        sampled = time.perf_counter()
        scores = [reward(s.text, answers[i // args.group_size]) for i, s in enumerate(samples)]
        rewards = torch.tensor(scores).view(args.prompts, args.group_size)
        gaps = learn(args, model, optimizer, samples, rewards)
        report = {
            "step": step,
            "reward": rewards.mean().item(),
            "mean_logprob_gap": gaps.mean().item(),
            "max_logprob_gap": gaps.max().item(),
            "rollout_seconds": round(sampled - started, 2),
            "step_seconds": round(time.perf_counter() - started, 2),
        }
        if dist.get_rank() == 0:
            print(json.dumps(report), flush=True)


def argument_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument("--prompts", type=int, default=8, help="per step")
    parser.add_argument("--group-size", type=int, default=8, help="samples per prompt")
    parser.add_argument("--answer-tokens", type=int, default=ANSWER_TOKENS)
    parser.add_argument("--chat", action="store_true", help="ask each question as a user's message")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    parser.add_argument("--min-p", type=float, default=0.0)
    parser.add_argument("--tp", type=int, help="ranks of each engine; by default all")
    parser.add_argument("--align", action=argparse.BooleanOptionalAction, default=True)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--seed", type=int, default=0)
    return parser


def main() -> None:
    args = argument_parser().parse_args()
    dist.init_process_group("gloo")
    model = sharded_model(args)
    train(args, model, engine_rollout(args, model))
    digest = lockstep.digest({name: p.full_tensor() for name, p in model.named_parameters()})
    if dist.get_rank() == 0:
        print(f"the weights' digest: {digest}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
