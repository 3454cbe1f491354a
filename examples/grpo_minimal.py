"""The smallest GRPO loop: one process, in which an LLM samples and transformers trains.

python examples/grpo_minimal.py --output policy
"""

import argparse
import random
from typing import Any

import torch
from grpo_task import ANSWER_TOKENS, make_problem, reward
from transformers import AutoModelForCausalLM

from lockstep import LLM, RequestOutput, SamplingParams

PROMPTS_PER_STEP = 8
PARAMS = SamplingParams(n=8, max_tokens=ANSWER_TOKENS, ignore_eos=True)


def group_loss(model: Any, group: RequestOutput, rewards: torch.Tensor) -> torch.Tensor:
    """Favours the samples of one prompt that earned more than the others."""
    prompts = torch.tensor([group.prompt_token_ids] * PARAMS.n)
    answers = torch.tensor([sample.token_ids for sample in group.outputs])
    inputs = torch.cat([prompts, answers[:, :-1]], dim=1)
    logits = model(inputs, logits_to_keep=ANSWER_TOKENS, use_cache=False).logits
    logprobs: torch.Tensor = logits.log_softmax(-1).gather(-1, answers[..., None])[..., 0]
    advantages = (rewards - rewards.mean()) / (rewards.std() + 1e-4)
    return -(advantages[:, None] * logprobs).mean()


def train(llm: LLM, model: Any, steps: int) -> None:
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0, fused=True)
    rng = random.Random(0)
    for step in range(1, steps + 1):
        prompts, answers = zip(*(make_problem(rng) for _ in range(PROMPTS_PER_STEP)), strict=True)
        groups = llm.generate(prompts, PARAMS, use_tqdm=False)
        pairs = zip(groups, answers, strict=True)
        rewards = torch.tensor([[reward(s.text, word) for s in g.outputs] for g, word in pairs])

        llm.sleep(level=2)  # The trainer gets the engine's memory.
        for group, earned in zip(groups, rewards, strict=True):
            if earned.std() > 0:  # Equal rewards give no gradient.
                group_loss(model, group, earned).backward()  # type: ignore[no-untyped-call]
        optimizer.step()
        optimizer.zero_grad()
        llm.update_weights(model.state_dict())
        llm.wake_up()
        print(f"step {step}: {rewards.mean():.0%} right", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--output", required=True, help="the folder for the trained model")
    args = parser.parse_args()

    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.float32)
    with LLM(args.model, seed=0) as llm:
        train(llm, model, args.steps)
        model.save_pretrained(args.output)
        llm.get_tokenizer().save_pretrained(args.output)


if __name__ == "__main__":
    main()
