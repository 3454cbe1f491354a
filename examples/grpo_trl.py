"""TRL's own GRPOTrainer, with Lockstep in the place of vLLM. See docs/guides/trl.md.

python examples/grpo_trl.py [--server http://127.0.0.1:8000]
"""

import argparse
import random
from typing import Any

import torch
from datasets import Dataset
from grpo_task import ANSWER_TOKENS, as_conversation, make_problem, reward
from trl import GRPOConfig, GRPOTrainer  # type: ignore[attr-defined]

import lockstep.integrations.trl


def problems(chat: bool) -> Dataset:
    rng = random.Random(0)
    prompts, answers = zip(*(make_problem(rng) for _ in range(1000)), strict=True)
    asked = [as_conversation(prompt) if chat else prompt for prompt in prompts]
    return Dataset.from_dict({"prompt": asked, "answer": answers})


def names_last_word(
    completions: list[Any], answer: list[str], **columns: Any
) -> list[float | None]:
    texts = [own if isinstance(own, str) else own[-1]["content"] for own in completions]
    return [reward(text, word) for text, word in zip(texts, answer, strict=True)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--output-dir", default="grpo-trl")
    parser.add_argument("--server", help="the URL of a `lockstep serve --enable-control`")
    parser.add_argument("--chat", action="store_true", help="ask each question as a user's message")
    parser.add_argument("--temperature", type=float, default=1.0)
    parser.add_argument("--top-k", type=int, default=0)
    parser.add_argument("--top-p", type=float, default=1.0)
    args = parser.parse_args()

    lockstep.integrations.trl.enable()
    config = GRPOConfig(
        use_vllm=True,
        vllm_mode="server" if args.server else "colocate",
        vllm_server_base_url=args.server,
        output_dir=args.output_dir,
        max_steps=args.steps,
        learning_rate=1e-4,
        per_device_train_batch_size=64,
        num_generations=8,
        max_completion_length=ANSWER_TOKENS,
        temperature=args.temperature,
        top_k=args.top_k,
        top_p=args.top_p,
        gradient_checkpointing=False,
        use_cpu=not torch.cuda.is_available(),
        logging_steps=1,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=args.model,
        args=config,
        train_dataset=problems(args.chat),
        reward_funcs=names_last_word,
    )
    lockstep.integrations.trl.align(trainer)  # Optional. It closes the gap to the engine.
    trainer.train()


if __name__ == "__main__":
    main()
