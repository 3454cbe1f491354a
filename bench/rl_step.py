"""Times the loop of examples/grpo_fsdp.py with the engine's rollouts, then with transformers'.

PYTHONPATH=examples torchrun --standalone --nproc-per-node 2 bench/rl_step.py --steps 4
"""

import argparse
from typing import Any

import torch
import torch.distributed as dist
from grpo_fsdp import (
    Rollout,
    Sample,
    argument_parser,
    engine_rollout,
    gathered,
    sharded_model,
    train,
)
from transformers import AutoTokenizer


def transformers_rollout(args: argparse.Namespace, model: Any) -> Rollout:
    """Each rank samples its share of the prompts. FSDP gathers the weights once a step."""
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model, padding_side="left")

    def sample(prompts: list[list[int]]) -> list[Sample]:
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        output = model.generate(
            **inputs,
            do_sample=True,
            top_k=0,
            num_return_sequences=args.group_size,
            max_new_tokens=args.answer_tokens,
            output_logits=True,
            return_dict_in_generate=True,
        )
        tokens = output.sequences[:, inputs["input_ids"].shape[1] :]
        scores = torch.stack(output.logits, 1).log_softmax(-1).gather(2, tokens[..., None])[..., 0]
        samples = []
        for row, ids in enumerate(tokens.tolist()):
            if tokenizer.eos_token_id in ids:
                del ids[ids.index(tokenizer.eos_token_id) + 1 :]
            text = tokenizer.decode(ids, skip_special_tokens=True)
            prompt = prompts[row // args.group_size]
            samples.append(Sample(prompt, ids, scores[row, : len(ids)].tolist(), text))
        return samples

    def rollout(step: int, prompts: list[list[int]]) -> list[Sample]:
        share = -(-len(prompts) // dist.get_world_size())
        return gathered(sample(prompts[dist.get_rank() * share :][:share]))

    return rollout


def main() -> None:
    args = argument_parser().parse_args()
    dist.init_process_group("gloo")
    for make_rollout in (engine_rollout, transformers_rollout):
        if dist.get_rank() == 0:
            print(make_rollout.__name__, flush=True)
        model = sharded_model(args)
        train(args, model, make_rollout(args, model))
        args.align = False  # An aligned model does not generate.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
